/* Starts the nodes: their environment, their descriptors and their programs. */
#include "run/run.h"

#include <pslite/pslite.h>

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

/* As shells have them. */
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127

#define TOKEN_BYTES 32
#define JOB_ID_BYTES 8

static bool set_number(const char *name, int number) {
  char text[16];
  snprintf(text, sizeof text, "%d", number);
  return setenv(name, text, 1) == 0;
}

static bool set_random(const char *name, size_t size) {
  unsigned char bytes[TOKEN_BYTES];
  char text[2 * TOKEN_BYTES + 1] = "";
  if (getrandom(bytes, size, 0) != (ssize_t)size)
    return false;
  for (size_t i = 0; i < size; i++)
    snprintf(text + 2 * i, 3, "%02x", bytes[i]);
  return setenv(name, text, 1) == 0;
}

/* While this socket is bound the kernel hands its port to nobody else, and because it never
 * listens, the scheduler can still bind the port by number. Returns the port, or -1. */
static int reserve_port(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t size = sizeof address;
  int holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (holder < 0 || setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
      bind(holder, (struct sockaddr *)&address, size) != 0 ||
      getsockname(holder, (struct sockaddr *)&address, &size) != 0)
    return -1;
  return ntohs(address.sin_port);
}

bool launch_prepare(const struct run_options *options) {
  /* These describe one node of some other job. */
  static const char *const stale[] = {
      "PSLITE_TOKEN_FILE", "PSLITE_RANK",          "DMLC_RANK",
      "DMLC_WORKER_ID",    "BYTEPS_ORDERED_HOSTS", "PSLITE_EMBED_SCHEDULER"};
  for (size_t i = 0; i < sizeof stale / sizeof stale[0]; i++)
    unsetenv(stale[i]);
  int port = reserve_port();
  if (port < 0)
    return run_cannot("find a free port on 127.0.0.1");
  bool set = setenv("DMLC_PS_ROOT_URI", "127.0.0.1", 1) == 0 &&
             set_number("DMLC_PS_ROOT_PORT", port) &&
             set_number("DMLC_NUM_SERVER", options->servers + options->joints) &&
             set_number("DMLC_NUM_WORKER", options->workers + options->joints) &&
             set_random("PSLITE_TOKEN", TOKEN_BYTES) && set_random("PSLITE_JOB_ID", JOB_ID_BYTES);
  return set || run_cannot("set the job's environment");
}

/* In the new process. */
static bool become_node(const struct job_node *node, pid_t keeper) {
  if (setpgid(0, 0) != 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != keeper)
    return false;
  if (dup2(node->output->sink, STDOUT_FILENO) < 0 || dup2(node->errors->sink, STDERR_FILENO) < 0)
    return false;
  return setenv("DMLC_ROLE", node->role, 1) == 0 &&
         (node->rank < 0 || set_number("PSLITE_RANK", node->rank));
}

static int be_scheduler(struct job *job) {
  for (size_t i = 0; i < job->stream_count; i++)
    relay_close(&job->streams[i].sink);
  prctl(PR_SET_NAME, "pslite-schedule");
  signal(SIGNAL_NOBODY_COMES, SIG_DFL);
  sigdelset(&job->signal_mask, SIGNAL_NOBODY_COMES);
  sigprocmask(SIG_SETMASK, &job->signal_mask, NULL);

  pslite_node *node;
  pslite_status status = pslite_start(NULL, &node);
  signal(SIGNAL_NOBODY_COMES, SIG_IGN);
  if (status == PSLITE_OK)
    status = pslite_finish(node);
  if (status == PSLITE_OK)
    return EXIT_SUCCESS;
  fprintf(stderr, "%s\n", pslite_last_error());
  return EXIT_FAILURE;
}

/* In the new process. `report` is closed once the node runs; before that it takes an errno. */
static _Noreturn void run_node(struct job *job, const struct job_node *node, pid_t keeper,
                               int report) {
  if (become_node(node, keeper)) {
    if (node->rank < 0) {
      close(report);
      _exit(be_scheduler(job));
    }
    setrlimit(RLIMIT_NOFILE, &job->file_limit);
    sigprocmask(SIG_SETMASK, &job->signal_mask, NULL);
    execvp(job->options.command[0], job->options.command);
  }
  int error = errno;
  _exit(write(report, &error, sizeof error) < 0 ? EXIT_FAILURE : EXIT_CANNOT_RUN);
}

/* Returns 0 or an errno. */
static int spawn(struct job *job, struct job_node *node) {
  int report[2];
  if (pipe2(report, O_CLOEXEC) != 0)
    return errno;
  pid_t keeper = getpid();
  pid_t pid = fork();
  if (pid == 0) {
    close(report[0]);
    run_node(job, node, keeper, report[1]);
  }
  int error = pid < 0 ? errno : 0;
  close(report[1]);
  if (pid > 0 && read(report[0], &error, sizeof error) <= 0)
    node->pid = pid;
  close(report[0]);
  return error;
}

int launch_node(struct job *job, struct job_node *node) {
  int error = spawn(job, node);
  relay_close(&node->output->sink);
  relay_close(&node->errors->sink);
  if (!error)
    return 0;
  const char *program = node->rank < 0 ? "pslite" : job->options.command[0];
  fprintf(stderr, "pslite run: cannot start \"%s\" as %s: %s\n", program, node->name,
          strerror(error));
  if (error == ENOENT && !strchr(program, '/'))
    fputs("  It is not on PATH: give its path, such as ./program.\n", stderr);
  return error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}
