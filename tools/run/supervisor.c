/* The supervisor process: starts the nodes, waits for them, and makes sure that none of their
 * processes outlives the job. */
#include "run/run.h"
#include "subcommands.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SIGNAL_FRONTEND_DIED SIGUSR1
#define TERMINATION_SECONDS 2.0     /* from SIGTERM to SIGKILL */
#define SCHEDULER_EXIT_SECONDS 30.0 /* how long it may outlive all other nodes */

enum phase {
  PHASE_RUNNING,
  PHASE_GRACE,       /* the nodes may end by themselves until the deadline */
  PHASE_TERMINATING, /* the nodes have been sent SIGTERM */
  PHASE_OVER
};

struct supervisor {
  struct job *job;
  enum phase phase;
  double deadline;
  size_t running;
  bool interrupted;
  int command_status; /* of the first server or worker that failed */
  int scheduler_status;
};

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void signal_nodes(const struct supervisor *supervisor, int number) {
  for (size_t i = 0; i < supervisor->job->node_count; i++) {
    pid_t pid = supervisor->job->nodes[i].pid;
    if (pid && kill(-pid, number) != 0)
      kill(pid, number);
  }
}

static void begin_grace(struct supervisor *supervisor, double seconds) {
  if (supervisor->phase != PHASE_RUNNING)
    return;
  supervisor->phase = PHASE_GRACE;
  supervisor->deadline = now() + seconds;
}

static void handle_deadline(struct supervisor *supervisor) {
  if (supervisor->phase != PHASE_GRACE) {
    supervisor->phase = PHASE_OVER;
    return;
  }
  fprintf(stderr, "pslite run: stopping %zu node%s still running\n", supervisor->running,
          supervisor->running == 1 ? " that is" : "s that are");
  signal_nodes(supervisor, SIGTERM);
  supervisor->phase = PHASE_TERMINATING;
  supervisor->deadline = now() + TERMINATION_SECONDS;
}

static void report_failure(const struct job_node *node, int status) {
  if (WIFSIGNALED(status))
    fprintf(stderr, "pslite run: %s was killed by signal %d (%s)\n", node->name, WTERMSIG(status),
            strsignal(WTERMSIG(status)));
  else
    fprintf(stderr, "pslite run: %s exited with status %d\n", node->name, WEXITSTATUS(status));
}

static void node_failed(struct supervisor *supervisor, const struct job_node *node, int status) {
  int *first = node->rank < 0 ? &supervisor->scheduler_status : &supervisor->command_status;
  if (!*first) {
    *first = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    if (!supervisor->interrupted && supervisor->phase < PHASE_TERMINATING)
      report_failure(node, status);
  }
  begin_grace(supervisor, supervisor->job->options.grace);
}

/* If the scheduler has ended meanwhile, its exit status tells whether a killed server was covered.
 * Any other failure at that stage is the program's own. */
static bool job_outlives(const struct supervisor *supervisor, const struct job_node *node,
                         int status) {
  if (supervisor->phase != PHASE_RUNNING || strcmp(node->role, "server") != 0)
    return false;
  enum loss_outcome outcome = loss_find_outcome(node->rank);
  return outcome == LOSS_COVERED ||
         (outcome == LOSS_TOO_LATE && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

static void node_ended(struct supervisor *supervisor, struct job_node *node, int status) {
  const struct job_node *scheduler = &supervisor->job->nodes[0];
  node->pid = 0;
  supervisor->running--;
  bool was_cancelled =
      node == scheduler && WIFSIGNALED(status) && WTERMSIG(status) == SIGNAL_CANCEL_START;
  /* The status of a node that the supervisor killed must not hide the scheduler's failure. */
  bool was_killed_here = supervisor->phase >= PHASE_TERMINATING && supervisor->scheduler_status;
  if (status != 0 && job_outlives(supervisor, node, status)) {
    report_failure(node, status);
    fprintf(stderr, "pslite run: the job goes on with the replicas of %s\n", node->name);
  } else if (status != 0 && !was_cancelled && !was_killed_here) {
    node_failed(supervisor, node, status);
  }
  if (supervisor->running == 1 && scheduler->pid) {
    kill(scheduler->pid, SIGNAL_CANCEL_START);
    begin_grace(supervisor, SCHEDULER_EXIT_SECONDS);
  }
}

static void reap(struct supervisor *supervisor) {
  int status;
  for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
    for (size_t i = 0; i < supervisor->job->node_count; i++)
      if (supervisor->job->nodes[i].pid == pid)
        node_ended(supervisor, &supervisor->job->nodes[i], status);
}

static void interrupt(struct supervisor *supervisor, int number) {
  if (supervisor->interrupted) {
    if (number == SIGINT)
      supervisor->phase = PHASE_OVER;
    return;
  }
  supervisor->interrupted = true;
  signal_nodes(supervisor, number);
  begin_grace(supervisor, supervisor->job->options.grace);
}

static void handle_signal(struct supervisor *supervisor, int number) {
  switch (number) {
  case SIGCHLD:
    reap(supervisor);
    break;
  case SIGINT:
  case SIGTERM:
  case SIGHUP:
  case SIGQUIT:
    interrupt(supervisor, number);
    break;
  case SIGTSTP:
    signal_nodes(supervisor, SIGSTOP);
    break;
  case SIGCONT:
    signal_nodes(supervisor, SIGCONT);
    break;
  default:
    if (getppid() != supervisor->job->frontend_pid)
      supervisor->phase = PHASE_OVER;
  }
}

static void supervise(struct supervisor *supervisor) {
  sigset_t all;
  sigfillset(&all);
  while (supervisor->running > 0 && supervisor->phase != PHASE_OVER) {
    double left = supervisor->phase == PHASE_RUNNING ? 3600 : supervisor->deadline - now();
    if (left <= 0) {
      handle_deadline(supervisor);
      continue;
    }
    struct timespec timeout = {(time_t)left, (long)((left - (double)(time_t)left) * 1e9)};
    handle_signal(supervisor, sigtimedwait(&all, NULL, &timeout));
  }
}

/* Leaves the frontend's terminal and descriptors, so that a signal or a hangup that ends the
 * frontend does not also end the supervisor. */
static bool detach(struct job *job) {
  for (size_t i = 0; i < job->stream_count; i++)
    relay_close(&job->streams[i].source);
  int null_device = open("/dev/null", O_RDWR | O_CLOEXEC);
  if (null_device < 0 || dup2(null_device, STDIN_FILENO) < 0 ||
      dup2(null_device, STDOUT_FILENO) < 0 || dup2(job->streams[0].sink, STDERR_FILENO) < 0)
    return print_system_error("open /dev/null");
  close(null_device);
  prctl(PR_SET_NAME, SUPERVISOR_NAME);
  if (setsid() < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) != 0 ||
      prctl(PR_SET_PDEATHSIG, SIGNAL_FRONTEND_DIED) != 0)
    return print_system_error("take charge of the job's processes");
  return getppid() == job->frontend_pid;
}

int supervisor_main(struct job *job) {
  if (!detach(job))
    return EXIT_FAILURE;
  struct supervisor supervisor = {.job = job};
  while (supervisor.running < job->node_count && !supervisor.command_status)
    supervisor.command_status = launch_node(job, &job->nodes[supervisor.running++]);
  if (!supervisor.command_status)
    supervise(&supervisor);
  signal_nodes(&supervisor, SIGKILL);
  descendants_kill(0);
  if (supervisor.command_status || supervisor.scheduler_status)
    return supervisor.command_status ? supervisor.command_status : supervisor.scheduler_status;
  return supervisor.running ? EXIT_FAILURE : EXIT_SUCCESS;
}
