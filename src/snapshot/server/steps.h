/* What a server does for each step of protocol.h. One thread runs the steps of a session. */
#ifndef PSLITE_SNAPSHOT_SERVER_STEPS_H
#define PSLITE_SNAPSHOT_SERVER_STEPS_H

#include "snapshot/server/load.h"
#include "snapshot/server/protocol.h"
#include "snapshot/server/save.h"

/* Starts zeroed. */
struct steps {
  bool has_begun;
  enum step last;
  struct commit commit;
  struct save save;
  struct load load;
};

/* Whether a session begins with the step. */
bool step_is_first(enum step step, bool is_first_owner);

/* `request` is the command's JSON, or NULL. The caller frees `*result`, also after a failure. No
 * step may follow a failure. */
pslite_status steps_run(struct steps *steps, struct work *work, enum step step, json_t *request,
                        json_t **result, struct error *error);

void steps_end(struct steps *steps, struct work *work);

#endif
