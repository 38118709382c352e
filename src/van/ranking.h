/* Orders the rails that a van has found, the best for this node first. A van's `find_rails` calls
 * it. docs/rdma.md gives the rules. */
#ifndef PSLITE_VAN_RANKING_H
#define PSLITE_VAN_RANKING_H

#include "topology/topology.h"
#include "van/van.h"

/* Writes the best of the `found` rails to `rails`. A port that has several addresses may be in
 * `found` once for each; the address that suits the node best is kept. If DMLC_INTERFACE names
 * several interfaces, only those are written, in its order, so `*count` may be 0. A rail's `device`
 * or `interface` should be a name that topology/topology.h knows. It may block briefly. */
pslite_status ranking_choose(const struct van_config *config, const struct van_rail *found,
                             size_t found_count, struct van_rail rails[VAN_MAX_RAILS],
                             unsigned *count, struct error *error);

/* Whether two addresses belong to one rail. */
bool ranking_is_same_rail(const struct settings *settings, const struct van_rail *a,
                          const struct van_rail *b);

/* Finds the rail's adapter in the topology, by its device or else by its interface. */
struct nearness ranking_locate(struct topology *topology, const struct van_rail *rail);

/* Tells `config->observer`, if there is one, why the node does not take a rail first. */
void ranking_pass_over(const struct van_config *config, const struct van_rail *rail,
                       const char *format, ...) PRINTF_LIKE(3, 4);

#endif
