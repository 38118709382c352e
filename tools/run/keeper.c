/* The keeper: starts the nodes, watches them, and leaves none of their processes behind. */
#include "run/run.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SIGNAL_FRONT_DIED SIGUSR1
#define TERMINATION_SECONDS 2.0 /* from SIGTERM to SIGKILL */
#define LAST_WORD_SECONDS 30.0  /* for the scheduler to end once all others have succeeded */

enum phase {
  PHASE_RUNNING,
  PHASE_GRACE,       /* the nodes may end by themselves until the deadline */
  PHASE_TERMINATING, /* they have had SIGTERM */
  PHASE_OVER
};

struct keeper {
  struct job *job;
  enum phase phase;
  double deadline;
  size_t running;
  bool interrupted;
  int command_status; /* of the first that failed */
  int scheduler_status;
};

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void signal_nodes(const struct keeper *keeper, int number) {
  for (size_t i = 0; i < keeper->job->node_count; i++) {
    pid_t pid = keeper->job->nodes[i].pid;
    if (pid && kill(-pid, number) != 0)
      kill(pid, number);
  }
}

static void begin_grace(struct keeper *keeper, double seconds) {
  if (keeper->phase != PHASE_RUNNING)
    return;
  keeper->phase = PHASE_GRACE;
  keeper->deadline = now() + seconds;
}

static void pass_deadline(struct keeper *keeper) {
  if (keeper->phase != PHASE_GRACE) {
    keeper->phase = PHASE_OVER;
    return;
  }
  fprintf(stderr, "pslite run: stopping %zu node%s still running\n", keeper->running,
          keeper->running == 1 ? " that is" : "s that are");
  signal_nodes(keeper, SIGTERM);
  keeper->phase = PHASE_TERMINATING;
  keeper->deadline = now() + TERMINATION_SECONDS;
}

static void report_failure(const struct job_node *node, int status) {
  if (WIFSIGNALED(status))
    fprintf(stderr, "pslite run: %s was killed by signal %d (%s)\n", node->name, WTERMSIG(status),
            strsignal(WTERMSIG(status)));
  else
    fprintf(stderr, "pslite run: %s exited with status %d\n", node->name, WEXITSTATUS(status));
}

static void node_failed(struct keeper *keeper, const struct job_node *node, int status) {
  int *first = node->rank < 0 ? &keeper->scheduler_status : &keeper->command_status;
  if (!*first) {
    *first = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    if (!keeper->interrupted && keeper->phase < PHASE_TERMINATING)
      report_failure(node, status);
  }
  begin_grace(keeper, keeper->job->options.grace);
}

static void node_ended(struct keeper *keeper, struct job_node *node, int status) {
  const struct job_node *scheduler = &keeper->job->nodes[0];
  node->pid = 0;
  keeper->running--;
  bool dismissed =
      node == scheduler && WIFSIGNALED(status) && WTERMSIG(status) == SIGNAL_NOBODY_COMES;
  /* What we have killed ourselves must not hide the scheduler's failure. */
  bool consequence = keeper->phase >= PHASE_TERMINATING && keeper->scheduler_status;
  if (status != 0 && !dismissed && !consequence)
    node_failed(keeper, node, status);
  if (keeper->running == 1 && scheduler->pid) {
    kill(scheduler->pid, SIGNAL_NOBODY_COMES);
    begin_grace(keeper, LAST_WORD_SECONDS);
  }
}

static void reap(struct keeper *keeper) {
  int status;
  for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
    for (size_t i = 0; i < keeper->job->node_count; i++)
      if (keeper->job->nodes[i].pid == pid)
        node_ended(keeper, &keeper->job->nodes[i], status);
}

static void interrupt(struct keeper *keeper, int number) {
  if (keeper->interrupted) {
    if (number == SIGINT)
      keeper->phase = PHASE_OVER;
    return;
  }
  keeper->interrupted = true;
  signal_nodes(keeper, number);
  begin_grace(keeper, keeper->job->options.grace);
}

static void handle_signal(struct keeper *keeper, int number) {
  switch (number) {
  case SIGCHLD:
    reap(keeper);
    break;
  case SIGINT:
  case SIGTERM:
  case SIGHUP:
  case SIGQUIT:
    interrupt(keeper, number);
    break;
  case SIGTSTP:
    signal_nodes(keeper, SIGSTOP);
    break;
  case SIGCONT:
    signal_nodes(keeper, SIGCONT);
    break;
  default:
    if (getppid() != keeper->job->front)
      keeper->phase = PHASE_OVER;
  }
}

static void watch(struct keeper *keeper) {
  sigset_t all;
  sigfillset(&all);
  while (keeper->running > 0 && keeper->phase != PHASE_OVER) {
    double left = keeper->phase == PHASE_RUNNING ? 3600 : keeper->deadline - now();
    if (left <= 0) {
      pass_deadline(keeper);
      continue;
    }
    struct timespec timeout = {(time_t)left, (long)((left - (double)(time_t)left) * 1e9)};
    handle_signal(keeper, sigtimedwait(&all, NULL, &timeout));
  }
}

/* Leaves the front's terminal and descriptors, so that what ends the front spares the keeper. */
static bool detach(struct job *job) {
  for (size_t i = 0; i < job->stream_count; i++)
    relay_close(&job->streams[i].source);
  int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
  if (nothing < 0 || dup2(nothing, STDIN_FILENO) < 0 || dup2(nothing, STDOUT_FILENO) < 0 ||
      dup2(job->streams[0].sink, STDERR_FILENO) < 0)
    return run_cannot("open /dev/null");
  close(nothing);
  prctl(PR_SET_NAME, "pslite-keeper");
  if (setsid() < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) != 0 ||
      prctl(PR_SET_PDEATHSIG, SIGNAL_FRONT_DIED) != 0)
    return run_cannot("take charge of the job's processes");
  return getppid() == job->front;
}

int keeper_main(struct job *job) {
  if (!detach(job))
    return EXIT_FAILURE;
  struct keeper keeper = {.job = job};
  while (keeper.running < job->node_count && !keeper.command_status)
    keeper.command_status = launch_node(job, &job->nodes[keeper.running++]);
  if (!keeper.command_status)
    watch(&keeper);
  signal_nodes(&keeper, SIGKILL);
  descendants_kill(0);
  if (keeper.command_status || keeper.scheduler_status)
    return keeper.command_status ? keeper.command_status : keeper.scheduler_status;
  return keeper.running ? EXIT_FAILURE : EXIT_SUCCESS;
}
