/* These functions describe a running job and the settings. The calling program need not be a node
 * of the job. The library creates the structs of this header, and later releases add fields at
 * their ends. The text in them is safe to print. */
#ifndef PSLITE_INSPECT_H
#define PSLITE_INSPECT_H

#include "pslite/node.h"

#ifdef __cplusplus
extern "C" {
#endif

/* How far a job or a node has come. */
typedef enum pslite_phase {
  PSLITE_PHASE_JOINING = 0,
  PSLITE_PHASE_LINKING = 1, /* every node has joined, and workers are connecting to servers */
  PSLITE_PHASE_RUNNING = 2,
  PSLITE_PHASE_FINISHING = 3, /* a node is in pslite_finish, or the job has ended */
  PSLITE_PHASE_LOST = 4       /* the node is lost; a job never has this phase */
} pslite_phase;

typedef enum pslite_server_state {
  PSLITE_SERVER_SERVING = 0,  /* also for a node that is no server */
  PSLITE_SERVER_JOINING = 1,  /* it has not been given its first shards yet */
  PSLITE_SERVER_DRAINING = 2, /* it gives its shards away, and will then leave */
  PSLITE_SERVER_VACANT = 3    /* it was drained, or lost without harm; `loss` says which */
} pslite_server_state;

typedef enum pslite_move_stage {
  PSLITE_MOVE_COPYING = 0,     /* the owner copies the shards while it serves them */
  PSLITE_MOVE_HANDING_OVER = 1 /* the owner pauses until the copies are exact */
} pslite_move_stage;

/* Shards that are on their way from one server to another. */
typedef struct pslite_move_report {
  int from; /* these two are ranks of servers */
  int to;
  uint32_t shard_count;
  int makes_replicas; /* non-zero: `from` stays the owner, and `to` will hold the replicas */
  pslite_move_stage stage;
} pslite_move_report;

/* What the scheduler knows about one node, and what the node reported about itself. */
typedef struct pslite_node_report {
  unsigned roles;
  /* A rank is -1 if the node lacks that role, or if the scheduler has not chosen the rank yet. */
  int server_rank;
  int worker_rank;
  uint32_t incarnation;
  pslite_phase phase;
  const char *address;
  const char *host_name;
  int process_id;
  const char *version;
  const char *loss;  /* why the node was lost, or NULL */
  unsigned barriers; /* has the bit 1 << roles set for each barrier at which the node waits */
  double waited;     /* how long the node has waited at a barrier or in pslite_finish */
  double silence;    /* 0 if the node answered; otherwise how long it has been silent */

  /* The following fields come from the node's own answer. They are zero if there is no answer, as
   * is the case for the scheduler. */
  const pslite_stats *stats;
  /* The counters from `interval` seconds earlier, which is about a second. Use them for rates. */
  const pslite_stats *earlier_stats;
  double interval;
  /* The time since a request of the node's worker, or of its server, began, moved or ended. */
  double worker_idle;
  double server_idle;
  size_t van_count;
  const char *const *vans;
  const uint32_t *van_peers; /* how many peers the node reaches over each of `vans` */
  size_t step_count;
  const char *const *steps; /* the result of pslite_get_step for each step, which may be NULL */

  /* The following fields come from the scheduler, and describe a server. */
  pslite_server_state server_state;
  uint32_t owned_shards;
  uint32_t followed_shards; /* of which it holds a replica, or is receiving a copy */
  const char *copy_failure; /* why it cannot copy its shards to another server, or NULL */
} pslite_node_report;

typedef struct pslite_job_report {
  const char *scheduler; /* "HOST:PORT" */
  const char *job_id;
  pslite_phase phase;
  double age;
  int server_count;
  int worker_count;
  size_t node_count; /* how many nodes have joined */
  /* The scheduler comes first, and then the workers and servers in the order of their ranks. */
  const pslite_node_report *const *nodes;
  /* The guests, in the order of their ranks, which are given as `worker_rank`. Guests are not asked
   * for their counters. */
  size_t guest_count;
  const pslite_node_report *const *guests;

  uint64_t map_epoch; /* starts at 0, and rises whenever shards get new owners */
  uint32_t shard_count;
  int replicas;                 /* the job's PSLITE_REPLICAS */
  uint32_t unreplicated_shards; /* have only one complete copy, although `replicas` is 2 */
  uint32_t lost_shards;         /* have no copy, and wait for a replacement of their server */
  size_t move_count;
  const pslite_move_report *const *moves;
} pslite_job_report;

/* Asks a job's scheduler for a report, and blocks until it comes. The settings give the scheduler's
 * address and the job's token. The scheduler then asks every node, which takes about a second if a
 * node doesn't answer. `options` may be NULL. Free the report with pslite_free_report.
 *
 * PSLITE_PEER_LOST means that no scheduler is at that address. PSLITE_TIMED_OUT means that the
 * scheduler did not answer within `seconds`. */
PSLITE_API pslite_status pslite_inspect_job(const pslite_options *options, double seconds,
                                            pslite_job_report **report);

/* Frees a report from pslite_inspect_job. `report` may be NULL. */
PSLITE_API void pslite_free_report(pslite_job_report *report);

/* Does what pslite_drain does, for a program that is not a node of the job. The settings and the
 * other failures are those of pslite_inspect_job. After PSLITE_TIMED_OUT the drain may go on. */
PSLITE_API pslite_status pslite_request_drain(const pslite_options *options, int rank,
                                              double seconds);

typedef struct pslite_setting {
  const char *name;
  /* The value, as a user could type it. It is "" if unset, and "(hidden)" for a token. */
  const char *value;
  /* Where the value comes from: "default", "options", "environment" or "launcher". */
  const char *source;
  /* The name of the launcher, or of another variable, that gave the value. Otherwise NULL. */
  const char *origin;
  /* What the default means, if the default is in force and `value` doesn't say. Otherwise NULL. */
  const char *meaning;
  const char *help;
  const char *accepts;
  int required;
} pslite_setting;

/* Reads the settings as pslite_start would, and calls `visit` with each one. A setting is valid
 * during the call. The function fails if a value is wrong, but not if a required value is missing.
 * `options` may be NULL. */
PSLITE_API pslite_status pslite_inspect_settings(const pslite_options *options,
                                                 void (*visit)(void *context,
                                                               const pslite_setting *setting),
                                                 void *context);

#define PSLITE_FINGERPRINT_SIZE 33

/* Writes a fingerprint of the token that pslite_start would use. The fingerprint is a digest in
 * text form, so nodes can compare fingerprints without revealing their tokens. It is "" for a job
 * that is open to anyone. Like pslite_start, the function creates the user's token file if that
 * file is needed and missing. `options` may be NULL. */
PSLITE_API pslite_status pslite_get_token_fingerprint(const pslite_options *options,
                                                      char fingerprint[PSLITE_FINGERPRINT_SIZE]);

#ifdef __cplusplus
}
#endif
#endif
