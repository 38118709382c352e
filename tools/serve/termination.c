/* Turns SIGTERM into a drain. A thread waits for the signal, since a signal handler may not call
 * the library. */
#include "serve/serve.h"
#include "subcommands.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The lock protects the next three variables, and keeps the node from being freed. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static enum { NOT_JOINED, PREPARING, SERVING, ENDED } stage;
static pslite_node *server;
static bool is_drain_wanted;

static char refusal[2048];
static atomic_bool is_refused; /* set after `refusal` has been written */

static sigset_t only_sigterm(void) {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGTERM);
  return set;
}

/* It must not block, so it leaves the printing to the thread that waits for SIGTERM. */
static void note_refusal(void *context, const char *reason) {
  (void)context;
  (void)snprintf(refusal, sizeof refusal, "%s", reason);
  is_refused = true;
  kill(getpid(), SIGTERM);
}

static void drain_if_due(void) {
  if (stage == SERVING && is_drain_wanted &&
      pslite_begin_drain(server, note_refusal, NULL) != PSLITE_OK)
    note_refusal(NULL, pslite_last_error());
}

/* Returns false if there is no server to drain yet. */
static bool ask_for_drain(void) {
  pthread_mutex_lock(&lock);
  bool has_joined = stage != NOT_JOINED;
  is_drain_wanted = true;
  drain_if_due();
  pthread_mutex_unlock(&lock);
  return has_joined;
}

/* `pslite run` sends SIGTERM only to stop the whole job, so no server would stay to take shards. */
static bool is_from_supervisor(pid_t sender) {
  char path[64], name[32] = "";
  (void)snprintf(path, sizeof path, "/proc/%d/comm", (int)sender);
  FILE *file = fopen(path, "re");
  bool matches = file && fgets(name, sizeof name, file) && !strcmp(name, SUPERVISOR_NAME "\n");
  if (file)
    (void)fclose(file);
  return matches;
}

static pid_t await_sigterm(void) {
  sigset_t set = only_sigterm();
  siginfo_t info = {0};
  (void)TEMP_FAILURE_RETRY(sigwaitinfo(&set, &info));
  return info.si_pid;
}

static void *watch(void *unused) {
  if (!is_from_supervisor(await_sigterm()) && ask_for_drain()) {
    fputs("pslite serve: draining. A second SIGTERM ends this server at once.\n", stderr);
    await_sigterm();
  }
  if (is_refused)
    fprintf(stderr, "pslite serve: ending without a drain: %s\n", refusal);
  sigset_t set = only_sigterm();
  pthread_sigmask(SIG_UNBLOCK, &set, NULL);
  (void)raise(SIGTERM);
  _exit(128 + SIGTERM); /* the first process of a container survives its own signal */
  return unused;
}

void termination_watch(void) {
  struct sigaction action;
  if (sigaction(SIGTERM, NULL, &action) != 0 || action.sa_handler == SIG_IGN)
    return;
  sigset_t set = only_sigterm();
  pthread_sigmask(SIG_BLOCK, &set, NULL);
  pthread_t thread;
  int error = pthread_create(&thread, NULL, watch, NULL);
  if (!error) {
    pthread_detach(thread);
    return;
  }
  pthread_sigmask(SIG_UNBLOCK, &set, NULL);
  fprintf(stderr,
          "pslite serve: cannot start a thread: %s. SIGTERM will end this server without a drain, "
          "so use `pslite drain` instead.\n",
          strerror(error));
}

static void forget_server(void *unused) {
  (void)unused;
  pthread_mutex_lock(&lock);
  stage = ENDED;
  pthread_mutex_unlock(&lock);
}

pslite_status termination_set_server(pslite_node *node) {
  pthread_mutex_lock(&lock);
  server = node;
  stage = PREPARING;
  pthread_mutex_unlock(&lock);
  return pslite_at_end(node, forget_server, NULL);
}

void termination_allow_drain(void) {
  pthread_mutex_lock(&lock);
  stage = SERVING;
  drain_if_due();
  pthread_mutex_unlock(&lock);
}
