/* A job of the real scheduler and real clients, with no sockets or threads, on a clock of the
 * test's. Its servers hold no values: they only report what the test lets them. Every function that
 * acts returns when no message is on its way any more. */
#ifndef PSLITE_TESTS_CONTROL_SCRIPTED_JOB_H
#define PSLITE_TESTS_CONTROL_SCRIPTED_JOB_H

#include "control/client/shards.h"
#include "control/scheduler/scheduler.h"
#include "pslite/inspect.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define SCRIPTED_PEER_TIMEOUT (20 * SECOND)

struct scripted_node {
  /* The test may set these. */
  bool is_frozen;
  bool withholds_copies, withholds_seal, withholds_epoch;

  struct settings settings;
  struct hosts hosts;
  struct cluster *cluster;
  struct client client;
  const struct control_job *job;
  struct shard_plan *plan; /* the latest, or NULL */
  int resumptions, losses; /* the second counts CHANGE_LOST */
  char drain_refusal[ERROR_CAPACITY];

  struct connection connection;
  bool is_connected, is_dead;
  struct list inbox;
};

extern struct scripted_job {
  struct scripted_node *servers[8], *workers[2]; /* the first holders of the ranks */
  struct scripted_node *nodes[24];
  size_t node_count;
  struct scripted_node *own; /* the scheduler's */
  struct scheduler *scheduler;
  struct settings settings;
  struct log *log;
  int64_t now;
  pslite_job_report *report;
} scripted;

/* The job has two workers. */
void scripted_start(int server_count, int replicas);
int scripted_end(void **state);

/* The test may change a node's settings between these two. */
struct scripted_node *scripted_make(unsigned roles);
struct scripted_node *scripted_join(struct scripted_node *node);
struct scripted_node *scripted_add_server(void);

void scripted_settle(void);
void scripted_wait(int64_t duration);
void scripted_kill(struct scripted_node *node);

/* What the old scheduler had sent to frozen nodes never arrives. They thaw. */
void scripted_restart_scheduler(void);

/* A report on the server's latest plan. */
void scripted_report(struct scripted_node *server, enum shard_report_kind kind, uint32_t follower,
                     const char *text);
void scripted_drain(struct scripted_node *server);
void scripted_cut(struct scripted_node *reporter, unsigned role, int rank);

/* Returns the failure of the declaration, or NULL. */
const char *scripted_declare(struct scripted_node *worker, uint32_t app, const char *placement);

/* Valid until the next call. */
const pslite_job_report *scripted_status(void);

#endif
