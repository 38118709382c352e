/* `pslite run` is two processes. The front, which the user started, relays the nodes' output and
 * passes on signals. Its child, the keeper, starts the nodes and adopts their orphans, in a session
 * of its own. If either is killed, the other ends the job. */
#ifndef PSLITE_TOOLS_RUN_H
#define PSLITE_TOOLS_RUN_H

#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/resource.h>
#include <sys/types.h>

struct run_options {
  int servers; /* the joint nodes are not counted in these two */
  int workers;
  int joints;
  double grace;
  char **command;
};

/* Carries one of a node's output streams to the front. A closed end is -1. */
struct stream {
  int source;
  int sink;
  int target;     /* the front's stdout or stderr */
  char label[32]; /* put before each line; may be "" */
  char *line;     /* what has come since the last whole line */
  size_t used;
  size_t capacity;
};

struct job_node {
  const char *role; /* as in DMLC_ROLE */
  int rank;         /* -1 for the scheduler */
  char name[24];
  struct stream *output;
  struct stream *errors;
  pid_t pid; /* also its process group; 0 when it is not running */
};

struct job {
  struct run_options options;
  struct job_node *nodes; /* the scheduler first */
  size_t node_count;
  struct stream *streams; /* the keeper's own messages first */
  size_t stream_count;
  pid_t front;
  /* As the front found them, and as the nodes get them. */
  struct rlimit file_limit;
  sigset_t signal_mask;
};

/* Ends a scheduler whose job has not started. One whose job has started ignores it. */
#define SIGNAL_NOBODY_COMES SIGUSR2

/* Returns false if there is nothing to run, with the exit status, after printing why. */
bool options_parse(int argc, char **argv, struct run_options *options, int *exit_status);

/* Prints "pslite run: cannot WHAT: " and errno's text. Returns false. */
bool run_cannot(const char *what);

/* Puts what all nodes share in the environment: counts, address, token and job id. The port stays
 * reserved until the process ends. */
bool launch_prepare(const struct run_options *options);

/* Starts a node, as a child of the caller. Returns 0, or an exit status after printing why. */
int launch_node(struct job *job, struct job_node *node);

/* The keeper's whole life, begun with all signals blocked. Returns the job's exit status. */
int keeper_main(struct job *job);

/* Kills and reaps all descendants of the caller, a subreaper, but for its children in
 * `spared_session`. */
void descendants_kill(pid_t spared_session);

/* `label` may be NULL. */
bool relay_open(struct stream *stream, int target, const char *label);

/* Closes one end, if it is open. */
void relay_close(int *end);

/* Passes on the whole lines that have come. At the end of the stream it passes on the rest and
 * closes the source. Returns the bytes read, or -1 if the target takes no more. */
ssize_t relay_pump(struct stream *stream);

/* Makes writes to the targets fail, rather than resume, when a signal interrupts them. May be
 * called from a signal handler. */
void relay_give_up(void);

/* Passes on all that is left, without waiting for more, and frees the stream. Returns false if the
 * target takes no more. */
bool relay_finish(struct stream *stream);

#endif
