/* Chooses the rails on which a node opens a van, and opens it there.
 *
 * If DMLC_INTERFACE lists several interfaces, the node uses all of them. Otherwise it uses the
 * first rail that works. An RDMA server also listens on its other rails of that speed, so that each
 * worker can reach it from the worker's own first rail, and on the rail of its advertised address.
 */
#ifndef PSLITE_VAN_RAIL_CHOICE_H
#define PSLITE_VAN_RAIL_CHOICE_H

#include "van/van.h"

struct rail_choice {
  struct van *van;     /* on all the chosen rails; NULL until it is open */
  struct van *dialing; /* for the endpoints that do not listen: `van`, or its first rail alone */
  const struct van_rail *first; /* NULL for a van without rails */
  struct van_rail found[VAN_MAX_RAILS];
};

/* Fails only if no rail works, with the message of the best one. Close only `choice->van`. */
pslite_status rail_choice_open(struct rail_choice *choice, const struct van_ops *ops,
                               struct van_config config, struct error *error);

/* Cuts the address of a listener down to one rail, unless `dialing` has several rails itself. */
void rail_choice_narrow(const struct rail_choice *choice, const struct van_ops *ops, unsigned turn,
                        struct van_address *address);

#endif
