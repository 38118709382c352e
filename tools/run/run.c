/* The front of `pslite run`: lays out the job, starts the keeper, and stands between the job and
 * the user. */
#include "run/run.h"
#include "subcommands.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile sig_atomic_t keeper_pid;
static volatile sig_atomic_t interruption; /* the first signal that asked for the end */

bool run_cannot(const char *what) {
  int error = errno;
  fprintf(stderr, "pslite run: cannot %s: %s\n", what, strerror(error));
  if (error == EMFILE)
    fputs("  It needs four descriptors for each node: raise the hard limit (ulimit -Hn).\n",
          stderr);
  return false;
}

static bool add_nodes(struct job *job, const char *role, int first_rank, int count) {
  for (int rank = first_rank; rank < first_rank + count; rank++) {
    struct job_node *node = &job->nodes[job->node_count++];
    *node = (struct job_node){.role = role, .rank = rank};
    if (rank < 0)
      snprintf(node->name, sizeof node->name, "%s", role);
    else
      snprintf(node->name, sizeof node->name, "%s %d", role, rank);
    node->output = &job->streams[job->stream_count++];
    node->errors = &job->streams[job->stream_count++];
    if (!relay_open(node->output, STDOUT_FILENO, isatty(STDOUT_FILENO) ? node->name : NULL) ||
        !relay_open(node->errors, STDERR_FILENO, node->name))
      return false;
  }
  return true;
}

/* Joint nodes take the first ranks, so that each has the same one in both of its roles. */
static bool lay_out(struct job *job) {
  const struct run_options *options = &job->options;
  size_t count = 1 + (size_t)options->joints + (size_t)options->servers + (size_t)options->workers;
  job->nodes = calloc(count, sizeof *job->nodes);
  job->streams = calloc(1 + 2 * count, sizeof *job->streams);
  bool done = job->nodes && job->streams &&
              relay_open(&job->streams[job->stream_count++], STDERR_FILENO, NULL) &&
              add_nodes(job, "scheduler", -1, 1) && add_nodes(job, "joint", 0, options->joints) &&
              add_nodes(job, "server", options->joints, options->servers) &&
              add_nodes(job, "worker", options->joints, options->workers);
  return done || run_cannot("make pipes for the nodes' output");
}

static bool prepare_process(struct job *job) {
  /* A pipe must not get the number of a standard stream that was closed. */
  for (int standard = STDIN_FILENO; standard <= STDERR_FILENO; standard++)
    if (fcntl(standard, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
      return run_cannot("open /dev/null");
  if (getrlimit(RLIMIT_NOFILE, &job->file_limit) != 0)
    return run_cannot("read the limit on open files");
  setrlimit(RLIMIT_NOFILE, &(struct rlimit){job->file_limit.rlim_max, job->file_limit.rlim_max});
  signal(SIGCHLD, SIG_DFL);
  job->front = getpid();
  return prctl(PR_SET_CHILD_SUBREAPER, 1) == 0 || run_cannot("adopt the job's orphans");
}

static void pass_on_signal(int number) {
  int saved = errno;
  if (keeper_pid > 0)
    kill(keeper_pid, number);
  if (number == SIGTSTP) {
    raise(SIGSTOP);
  } else if (number != SIGCONT) {
    if (interruption)
      relay_give_up();
    else
      interruption = number;
  }
  errno = saved;
}

static void catch_signals(void) {
  static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGCONT};
  for (size_t i = 0; i < sizeof numbers / sizeof numbers[0]; i++) {
    struct sigaction action;
    if (sigaction(numbers[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
      sigaction(numbers[i], &(struct sigaction){.sa_handler = pass_on_signal}, NULL);
  }
  signal(SIGPIPE, SIG_IGN);
}

static bool start_keeper(struct job *job) {
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, &job->signal_mask);
  pid_t pid = fork();
  if (pid == 0)
    _exit(keeper_main(job));
  if (pid < 0)
    return run_cannot("start a process");
  keeper_pid = pid;
  catch_signals();
  sigprocmask(SIG_SETMASK, &job->signal_mask, NULL);
  for (size_t i = 0; i < job->stream_count; i++)
    relay_close(&job->streams[i].sink);
  return true;
}

/* A job whose output nobody takes is stopped, as any program in a pipeline would be. */
static void lose_output(void) {
  if (errno != EPIPE && !interruption)
    run_cannot("pass on the nodes' output");
  kill(keeper_pid, SIGTERM);
}

/* Until the keeper has ended. Returns whether all output was taken. */
static bool relay_output(struct job *job) {
  struct pollfd *polled = calloc(job->stream_count, sizeof *polled);
  if (!polled) {
    lose_output();
    return false;
  }
  bool taken = true;
  while (job->streams[0].source >= 0) {
    for (size_t i = 0; i < job->stream_count; i++)
      polled[i] = (struct pollfd){.fd = job->streams[i].source, .events = POLLIN};
    poll(polled, job->stream_count, -1);
    /* Backwards, so that the keeper's word on a node follows the node's own last words. */
    for (size_t i = job->stream_count; i-- > 0;) {
      if (polled[i].revents && relay_pump(&job->streams[i]) < 0 && taken) {
        lose_output();
        taken = false;
      }
    }
  }
  free(polled);
  return taken;
}

static int await_keeper(void) {
  pid_t pid = keeper_pid;
  keeper_pid = 0;
  int status = 0;
  (void)TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
  if (!WIFSIGNALED(status))
    return WEXITSTATUS(status);
  /* A child in our own session is not the job's: a shell left it to us. */
  descendants_kill(getsid(0));
  fprintf(stderr, "pslite run: the process that watches the job was killed by signal %d (%s)\n",
          WTERMSIG(status), strsignal(WTERMSIG(status)));
  return 128 + WTERMSIG(status);
}

static int run_job(struct job *job) {
  if (!prepare_process(job) || !launch_prepare(&job->options) || !lay_out(job) ||
      !start_keeper(job))
    return EXIT_FAILURE;
  bool taken = relay_output(job);
  int status = await_keeper();
  for (size_t i = 0; i < job->stream_count; i++)
    taken = relay_finish(&job->streams[i]) && taken;
  return status == EXIT_SUCCESS && !taken ? EXIT_FAILURE : status;
}

static int run_main(int argc, char **argv) {
  struct job job = {0};
  int status;
  if (!options_parse(argc, argv, &job.options, &status))
    return status;
  status = run_job(&job);
  free(job.nodes);
  free(job.streams);
  if (!interruption)
    return status;
  /* Dying of the signal tells a calling script that it should stop too. */
  signal(interruption, SIG_DFL);
  if (interruption != SIGQUIT)
    raise(interruption);
  return 128 + interruption;
}

const struct subcommand run_subcommand = {"run", run_main, "start a whole job on this host", {0}};
