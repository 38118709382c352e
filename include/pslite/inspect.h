/* Looking at a job and at the settings, from a program that need not be a node. The library makes
 * these structs, and later releases add fields at their ends. Their text is safe to print. */
#ifndef PSLITE_INSPECT_H
#define PSLITE_INSPECT_H

#include "pslite/node.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum pslite_phase {
  PSLITE_PHASE_JOINING = 0,
  PSLITE_PHASE_LINKING = 1, /* every node has joined */
  PSLITE_PHASE_RUNNING = 2,
  PSLITE_PHASE_FINISHING = 3, /* a node is in pslite_finish, or the job has ended */
  PSLITE_PHASE_LOST = 4       /* of a node only */
} pslite_phase;

typedef struct pslite_node_report {
  unsigned roles;
  int server_rank; /* -1 without that role, or until the scheduler has chosen */
  int worker_rank;
  uint32_t incarnation;
  pslite_phase phase;
  const char *address;
  const char *host_name;
  int process_id;
  const char *version;
  const char *loss;  /* why it was lost, or NULL */
  unsigned barriers; /* has the bit 1 << roles for each barrier that it waits at */
  double waited;     /* at a barrier, or in pslite_finish */
  double silence;    /* 0 if it answered; otherwise for how long it has not */

  /* The rest is the node's own answer. It is zero where there is none, as for the scheduler. */
  const pslite_stats *stats;
  const pslite_stats *earlier_stats; /* for rates: from `interval` ago, about a second */
  double interval;
  double worker_idle; /* the time since a request of its worker began, moved or ended */
  double server_idle;
  size_t van_count;
  const char *const *vans;
  const uint32_t *van_peers; /* how many peers it reaches over each */
  size_t step_count;
  const char *const *steps; /* what pslite_get_step gives for each step, NULL included */
} pslite_node_report;

typedef struct pslite_job_report {
  const char *scheduler; /* "HOST:PORT" */
  const char *job_id;
  pslite_phase phase;
  double age;
  int server_count;
  int worker_count;
  size_t node_count;                      /* of those that have joined */
  const pslite_node_report *const *nodes; /* the scheduler, then workers and servers by rank */
} pslite_job_report;

/* Asks the scheduler that the settings name, with their token, and it asks every node. That takes
 * about a second if one doesn't answer. `options` may be NULL. PSLITE_PEER_LOST means that no
 * scheduler is there, and PSLITE_TIMED_OUT that it did not answer within `seconds`. */
PSLITE_API pslite_status pslite_inspect_job(const pslite_options *options, double seconds,
                                            pslite_job_report **report);

/* NULL is allowed. */
PSLITE_API void pslite_free_report(pslite_job_report *report);

typedef struct pslite_setting {
  const char *name;
  const char *value; /* as it could be typed; "" if it is unset, and "(hidden)" for a token */
  /* "default", "options", "environment" or "launcher". */
  const char *source;
  const char *origin;  /* the launcher, or another variable that gave the value; or NULL */
  const char *meaning; /* of the default, where it is in force and its value doesn't say; or NULL */
  const char *help;
  const char *accepts;
  int required;
} pslite_setting;

/* Reads the settings as pslite_start would, and calls `visit` with each, which is valid during the
 * call. Fails for a wrong value, but not for a missing one. `options` may be NULL. */
PSLITE_API pslite_status pslite_inspect_settings(const pslite_options *options,
                                                 void (*visit)(void *context,
                                                               const pslite_setting *setting),
                                                 void *context);

#define PSLITE_FINGERPRINT_SIZE 33

/* Writes a digest of the token that pslite_start would use, as text; "" for a job that is open to
 * anyone. Nodes can compare these without showing their tokens. Like pslite_start, it makes the
 * user's own token file if that is needed and missing. `options` may be NULL. */
PSLITE_API pslite_status pslite_get_token_fingerprint(const pslite_options *options,
                                                      char fingerprint[PSLITE_FINGERPRINT_SIZE]);

#ifdef __cplusplus
}
#endif
#endif
