/* A worker's side of one save or load: it sends the steps of server/protocol.h, and gathers the
 * answers. One thread calls the functions, and they block. */
#ifndef PSLITE_SNAPSHOT_LEADER_H
#define PSLITE_SNAPSHOT_LEADER_H

#include "snapshot/format/manifest.h"
#include "snapshot/server/protocol.h"

/* What one server has been asked, and has answered. */
struct server_answer {
  bool has_session;
  pslite_ticket *step, *poll; /* of the step and of the STEP_PROGRESS that are in flight */
  /* The leader's lock guards these. */
  uint64_t done, total;
  json_t *result; /* of the latest step, or NULL */
};

struct leader {
  struct work work;
  struct progress_report report;
  atomic_bool is_cancelled; /* any thread may set it */
  int server_count;         /* the ranks of the work's map, of which only the owners are asked */
  struct server_answer *answers;

  pthread_mutex_t lock; /* guards the failure while a step runs, against the callback thread */
  struct failure failure;
};

/* Begins an attempt by the node's latest shard map. `work` and `report` are filled in, and the rest
 * is zeroed. leader_end follows a success, and another attempt may follow that. */
pslite_status leader_begin(struct leader *leader, struct error *error);

/* Sends a step to the servers that it is for, and waits for the answers. `request` may be NULL. It
 * returns at the first failure or a cancel, except from the steps that change what is stored:
 * STEP_COMMIT and STEP_REPLACE. */
pslite_status leader_run(struct leader *leader, enum step step, const json_t *request,
                         struct error *error);

/* Ends the servers' sessions. */
void leader_end(struct leader *leader);

#endif
