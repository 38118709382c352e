/* What only the worker that leads a save or a load can tell about its items: which servers have
 * each, and how the workers place their keys. `given` is the placement in the call's options. */
#ifndef PSLITE_SNAPSHOT_ITEMS_H
#define PSLITE_SNAPSHOT_ITEMS_H

#include "snapshot/leader.h"

/* Joins the servers' answers to STEP_WRITE, and appends the manifest's items to `items`. */
pslite_status items_join(const struct leader *leader, pslite_placement given, json_t *items,
                         struct error *error);

/* `placements` maps each application to the placement with which it was saved. This changes them to
 * the placements with which the applications are to be loaded. */
pslite_status items_choose_placements(const struct work *work, pslite_placement given,
                                      json_t *placements, struct error *error);

/* Declares those placements, so that no worker can later look for a key on another server. */
pslite_status items_declare_placements(pslite_node *node, json_t *placements, struct error *error);

#endif
