/* How surely a rail reaches an address, by this host's routes. Nothing here sends a packet. Any
 * thread may call. */
#ifndef PSLITE_VAN_AFFINITY_H
#define PSLITE_VAN_AFFINITY_H

#include "van/van.h"

/* From worst to best. */
enum affinity {
  AFFINITY_OTHER_FAMILY,
  AFFINITY_NO_ROUTE,
  AFFINITY_DEFAULT_ROUTE, /* which matches any address, so it says little about this one */
  AFFINITY_ROUTE,
  AFFINITY_SUBNET,
  AFFINITY_SAME_ADDRESS
};

enum affinity affinity_of(const struct van_rail *rail, const union ip_address *to);

/* Returns the best affinity to any of the peer's addresses. */
enum affinity affinity_to_peer(const struct van_rail *rail, const struct van_address *peer);

/* Ports are not compared. */
bool affinity_is_own(const struct van_rail *rail, const union ip_address *address);

#endif
