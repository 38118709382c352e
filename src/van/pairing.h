/* Decides which of this node's rails talks to which of a listener's. Any thread may call. */
#ifndef PSLITE_VAN_PAIRING_H
#define PSLITE_VAN_PAIRING_H

#include "van/van.h"

#define PAIRING_NONE VAN_MAX_RAILS

/* Sets `partners[i]` to the listener's rail for `own[i]`, or to PAIRING_NONE. No rail is used
 * twice. Rails in one subnet pair first, then rails with a route, and the rest by position. */
void pairing_match(const struct van_ops *van, const struct van_rail *const *own, unsigned count,
                   const struct van_address *listener, unsigned *partners);

/* Returns the listener's rail for a node that has only the rail `own`, which may be NULL. If
 * several are equally good, successive values of `turn` give each in turn. A spare rail is
 * taken only if `own` reaches it better than the others, or has a route to none. */
unsigned pairing_choose(const struct van_ops *van, const struct van_rail *own,
                        const struct van_address *listener, unsigned turn);

#endif
