/* `pslite run` is two processes. The frontend is the process that the user started. It relays the
 * nodes' output and forwards signals. Its child, the supervisor (`pslite-keeper` in a list of
 * processes), runs in a session of its own, starts the nodes and adopts their orphans. If either
 * process is killed, the other ends the job. */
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

/* A pipe or pseudo-terminal that carries a node's stdout or stderr to the frontend. The node writes
 * to `sink` and the frontend reads from `source`. A closed end is -1. */
struct stream {
  int source;
  int sink;
  int target;     /* the frontend's stdout or stderr */
  char label[32]; /* put before each line; may be "" */
  char *line;     /* the bytes read since the last complete line */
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
  struct stream *streams; /* the supervisor's stderr first */
  size_t stream_count;
  pid_t frontend_pid;
  /* The values that the frontend started with. They are restored for each node. */
  struct rlimit file_limit;
  sigset_t signal_mask;
};

/* The supervisor sends this signal to the scheduler when all other nodes have exited. It ends a
 * scheduler that still waits for nodes to join. A scheduler whose job has started ignores it. */
#define SIGNAL_CANCEL_START SIGUSR2

/* Parses the command line. If there is nothing to run, it prints the help or an error, sets
 * `exit_status` and returns false. */
bool options_parse(int argc, char **argv, struct run_options *options, int *exit_status);

/* Prints "pslite run: cannot WHAT: " and errno's text. Returns false. */
bool print_system_error(const char *what);

/* Puts what all nodes share in the environment: the counts, the scheduler's address, a token and a
 * job id. The port stays reserved until this process ends. On failure it prints why and returns
 * false. */
bool environment_set_job(const struct run_options *options);

/* Puts one node's role and rank in the environment. Returns false with errno set on failure. */
bool environment_set_node(const struct job_node *node);

/* Starts a node, as a child of the caller. Returns 0, or an exit status after printing why. */
int launch_node(struct job *job, struct job_node *node);

/* The main function of the supervisor process. Call it with all signals blocked. Returns the job's
 * exit status. */
int supervisor_main(struct job *job);

enum loss_outcome {
  LOSS_FAILS_JOB,
  LOSS_COVERED, /* the job goes on with the replicas of the server's shards */
  LOSS_TOO_LATE /* the job has replicas, but its scheduler has ended */
};

/* Finds out what a server's death means for its job. In a job with replicas it asks the scheduler,
 * which can block for a few seconds. */
enum loss_outcome loss_find_outcome(int rank);

/* Kills and reaps all descendants of the caller, which must be a subreaper. Children in the session
 * `spared_session` are left alone. */
void descendants_kill(pid_t spared_session);

/* Opens a stream whose lines go to the descriptor `target`. `label` may be NULL. Returns false with
 * errno set on failure. */
bool relay_open(struct stream *stream, int target, const char *label);

/* Closes one end of a stream, if it is open, and sets it to -1. */
void relay_close(int *end);

/* Reads once from the source, and writes the complete lines to the target. At the end of the stream
 * it writes the rest and closes the source. Returns the number of bytes read, or -1 if writing
 * failed. */
ssize_t relay_read(struct stream *stream);

/* Makes writes to the targets fail, rather than resume, when a signal interrupts them. May be
 * called from a signal handler. */
void relay_stop_retrying(void);

/* Writes all that can be read without waiting, and frees the stream. Returns false if writing
 * failed. */
bool relay_finish(struct stream *stream);

#endif
