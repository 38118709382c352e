/* Starts the process of one node. The scheduler runs in a fork of `pslite`, and every other node
 * runs the user's command. */
#include "run/run.h"

#include <pslite/pslite.h>

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

/* The exit statuses that shells use for these two errors. */
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127

/* Runs in the child process, and sets its process group, its output and its environment. */
static bool prepare_child(const struct job_node *node, pid_t supervisor) {
  if (setpgid(0, 0) != 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != supervisor)
    return false;
  if (dup2(node->output->sink, STDOUT_FILENO) < 0 || dup2(node->errors->sink, STDERR_FILENO) < 0)
    return false;
  return environment_set_node(node);
}

static int run_scheduler(struct job *job) {
  for (size_t i = 0; i < job->stream_count; i++)
    relay_close(&job->streams[i].sink);
  prctl(PR_SET_NAME, "pslite-schedule");
  signal(SIGNAL_CANCEL_START, SIG_DFL);
  sigdelset(&job->signal_mask, SIGNAL_CANCEL_START);
  sigprocmask(SIG_SETMASK, &job->signal_mask, NULL);

  pslite_node *node;
  pslite_status status = pslite_start(NULL, &node);
  signal(SIGNAL_CANCEL_START, SIG_IGN);
  if (status == PSLITE_OK)
    status = pslite_finish(node);
  if (status == PSLITE_OK)
    return EXIT_SUCCESS;
  fprintf(stderr, "%s\n", pslite_last_error());
  return EXIT_FAILURE;
}

/* Runs in the child process. If the node cannot start, it writes an errno to the pipe `report`.
 * Otherwise the pipe is closed without data. */
static _Noreturn void run_node(struct job *job, const struct job_node *node, pid_t supervisor,
                               int report) {
  if (prepare_child(node, supervisor)) {
    if (node->rank < 0) {
      close(report);
      _exit(run_scheduler(job));
    }
    setrlimit(RLIMIT_NOFILE, &job->file_limit);
    sigprocmask(SIG_SETMASK, &job->signal_mask, NULL);
    execvp(job->options.command[0], job->options.command);
  }
  int error = errno;
  _exit(write(report, &error, sizeof error) < 0 ? EXIT_FAILURE : EXIT_CANNOT_RUN);
}

/* Forks the node's process and waits until it runs. Returns 0 or an errno. */
static int spawn(struct job *job, struct job_node *node) {
  int report[2];
  if (pipe2(report, O_CLOEXEC) != 0)
    return errno;
  pid_t supervisor = getpid();
  pid_t pid = fork();
  if (pid == 0) {
    close(report[0]);
    run_node(job, node, supervisor, report[1]);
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
