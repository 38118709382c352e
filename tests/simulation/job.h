/* One simulated job. Each node is a process of the world that runs the whole library through its
 * public calls. faults.c disturbs the job, and the workers check every answer. */
#ifndef PSLITE_TESTS_SIMULATION_JOB_H
#define PSLITE_TESTS_SIMULATION_JOB_H

#include "simulation/network.h"

#include <pslite/pslite.h>

#define MAX_WORKERS 3
#define KEY_COUNT 48
#define PEER_TIMEOUT (2 * SECOND)
#define SCHEDULER_HOST 1

/* What holds the workers' counters. */
enum store_kind {
  STORE_MODEL, /* model.c, which also notices a push that comes out of order */
  STORE_SUMS,  /* the library's summing server */
  STORE_TABLE  /* an embedding table */
};

struct node {
  struct process process;
  struct thread *thread;
  unsigned role;
  bool joins;        /* it is a server that comes after the start */
  int64_t starts_at; /* the time of its pslite_start */
  pslite_node *node; /* NULL before its start has succeeded, and after its end */
  int rank;
  bool has_ended;
  bool may_fail;  /* a fault allows the job to turn it away or to expel it */
  bool may_drain; /* it has been asked to, since the job last settled */
  struct thread *drainer;
  struct event thaw;
  struct model *model; /* of a server with STORE_MODEL */
};

extern struct job {
  /* The seed chooses these. */
  enum store_kind store;
  bool has_collectives; /* the workers also run rounds, and all-reduces */
  int server_count, worker_count, replicas, lanes;
  size_t width; /* the 32-bit numbers in a value */

  struct node nodes[MAX_HOSTS];
  unsigned node_count;
  bool may_lose_servers; /* a fault may have taken a server away */
  bool may_lose_shards;  /* a fault may have destroyed every copy of a shard */
  bool is_stopping;      /* the workers issue nothing new */
  bool may_finish;
} job;

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name being declared
#define EACH_NODE(name)                                                                            \
  for (struct node *name = job.nodes; (name) < job.nodes + job.node_count; (name)++)
// NOLINTEND(bugprone-macro-parentheses)

/* What the runs so far have done, to show that they reach what they are meant to. */
extern struct totals {
  unsigned requests, collectives, joins, drains, losses, restarts, resets, lost_keys;
} totals;

/* Runs the job of one seed, and returns the hash of its course. */
uint64_t job_run(unsigned seed);

/* Starts a node on a new host, or the scheduler on its own. */
struct node *job_add_node(unsigned role, bool joins, int64_t delay);
/* The options of a program that is no node. */
const pslite_options *job_operator_options(void);

static inline bool node_is_alive(const struct node *node) {
  return !node->has_ended && !node->process.is_killed;
}

#endif
