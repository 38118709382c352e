/* The frontend of `pslite run`: lists the job's nodes, starts the supervisor, and then relays
 * output to the user and signals to the supervisor. */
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

static volatile sig_atomic_t supervisor_pid;
static volatile sig_atomic_t interruption; /* the first signal that asked to end the job */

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
static bool create_nodes(struct job *job) {
  const struct run_options *options = &job->options;
  size_t count = 1 + (size_t)options->joints + (size_t)options->servers + (size_t)options->workers;
  job->nodes = calloc(count, sizeof *job->nodes);
  job->streams = calloc(1 + 2 * count, sizeof *job->streams);
  bool done = job->nodes && job->streams &&
              relay_open(&job->streams[job->stream_count++], STDERR_FILENO, NULL) &&
              add_nodes(job, "scheduler", -1, 1) && add_nodes(job, "joint", 0, options->joints) &&
              add_nodes(job, "server", options->joints, options->servers) &&
              add_nodes(job, "worker", options->joints, options->workers);
  return done || print_system_error("make pipes for the nodes' output");
}

static bool prepare_process(struct job *job) {
  /* A pipe must not get the number of a standard stream that was closed. */
  for (int standard = STDIN_FILENO; standard <= STDERR_FILENO; standard++)
    if (fcntl(standard, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
      return print_system_error("open /dev/null");
  if (getrlimit(RLIMIT_NOFILE, &job->file_limit) != 0)
    return print_system_error("read the limit on open files");
  setrlimit(RLIMIT_NOFILE, &(struct rlimit){job->file_limit.rlim_max, job->file_limit.rlim_max});
  signal(SIGCHLD, SIG_DFL);
  job->frontend_pid = getpid();
  return prctl(PR_SET_CHILD_SUBREAPER, 1) == 0 || print_system_error("adopt the job's orphans");
}

static void forward_signal(int number) {
  int saved = errno;
  if (supervisor_pid > 0)
    kill(supervisor_pid, number);
  if (number == SIGTSTP) {
    raise(SIGSTOP);
  } else if (number != SIGCONT) {
    if (interruption)
      relay_stop_retrying();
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
      sigaction(numbers[i], &(struct sigaction){.sa_handler = forward_signal}, NULL);
  }
  signal(SIGPIPE, SIG_IGN);
}

static bool start_supervisor(struct job *job) {
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, &job->signal_mask);
  pid_t pid = fork();
  if (pid == 0)
    _exit(supervisor_main(job));
  if (pid < 0)
    return print_system_error("start a process");
  supervisor_pid = pid;
  catch_signals();
  sigprocmask(SIG_SETMASK, &job->signal_mask, NULL);
  for (size_t i = 0; i < job->stream_count; i++)
    relay_close(&job->streams[i].sink);
  return true;
}

/* Stops the job because its output cannot be written, as happens to any program in a pipeline. */
static void stop_after_write_error(void) {
  if (errno != EPIPE && !interruption)
    print_system_error("pass on the nodes' output");
  kill(supervisor_pid, SIGTERM);
}

/* Relays output until the supervisor has ended. Returns whether all of it was written. */
static bool relay_output(struct job *job) {
  struct pollfd *polled = calloc(job->stream_count, sizeof *polled);
  if (!polled) {
    stop_after_write_error();
    return false;
  }
  bool all_written = true;
  while (job->streams[0].source >= 0) {
    for (size_t i = 0; i < job->stream_count; i++)
      polled[i] = (struct pollfd){.fd = job->streams[i].source, .events = POLLIN};
    poll(polled, job->stream_count, -1);
    /* Go backwards, so that the supervisor's message about a node follows that node's output. */
    for (size_t i = job->stream_count; i-- > 0;) {
      if (polled[i].revents && relay_read(&job->streams[i]) < 0 && all_written) {
        stop_after_write_error();
        all_written = false;
      }
    }
  }
  free(polled);
  return all_written;
}

static int await_supervisor(void) {
  pid_t pid = supervisor_pid;
  supervisor_pid = 0;
  int status = 0;
  (void)TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
  if (!WIFSIGNALED(status))
    return WEXITSTATUS(status);
  /* A child in this process's session was inherited from a shell, and is not part of the job. */
  descendants_kill(getsid(0));
  fprintf(stderr, "pslite run: the process that watches the job was killed by signal %d (%s)\n",
          WTERMSIG(status), strsignal(WTERMSIG(status)));
  return 128 + WTERMSIG(status);
}

static int run_job(struct job *job) {
  if (!prepare_process(job) || !environment_set_job(&job->options) || !create_nodes(job) ||
      !start_supervisor(job))
    return EXIT_FAILURE;
  bool all_written = relay_output(job);
  int status = await_supervisor();
  for (size_t i = 0; i < job->stream_count; i++)
    all_written = relay_finish(&job->streams[i]) && all_written;
  return status == EXIT_SUCCESS && !all_written ? EXIT_FAILURE : status;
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
  /* Exit by the same signal, so that a calling script knows that it should stop too. */
  signal(interruption, SIG_DFL);
  if (interruption != SIGQUIT)
    raise(interruption);
  return 128 + interruption;
}

const struct subcommand run_subcommand = {"run", run_main, "start a whole job on this host", {0}};
