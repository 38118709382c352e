/* Decides from the node's cluster whether every worker can still take part in a group's calls. A
 * group's epoch is the cluster's epoch in which the newest worker had joined when the group was
 * opened. So replacing a worker makes the group useless, and replacing a server does not. Any
 * thread may call. */
#ifndef PSLITE_COLLECTIVE_MEMBERSHIP_H
#define PSLITE_COLLECTIVE_MEMBERSHIP_H

#include "node/node.h"

/* Fails with the reason if a call of a group with this epoch can never complete. It takes no lock
 * if the epoch is the current one and no worker is missing. */
pslite_status membership_check(pslite_node *node, uint64_t epoch, struct error *error);

/* The same for a call that needs nothing more from any worker but this one. */
pslite_status membership_check_worker(pslite_node *node, uint64_t epoch, int rank,
                                      struct error *error);

/* Returns the failure of a call whose group was opened before a worker was replaced. */
static inline pslite_status membership_refuse_old_group(struct error *error) {
  return FAIL(error, PSLITE_PEER_LOST,
              "a worker was lost and has been replaced. Meet it at a barrier, and then open a new "
              "group on every worker");
}

#endif
