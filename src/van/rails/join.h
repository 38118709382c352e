/* Joins the vans of several rails into one van, which meets van.h itself. It stripes large bodies
 * over the rails, and keeps a link going while any of its rails works. rails.h has the design. */
#ifndef PSLITE_VAN_RAILS_JOIN_H
#define PSLITE_VAN_RAILS_JOIN_H

#include "van/van.h"

/* Vans of one kind, each open on its rail. They do not lend bodies, and if they have a `reach` they
 * deliver every body through `place`. They take heads of at least 16 bytes more than VAN_MIN_HEAD.
 * The rails outlive the vans. */
struct opened_rails {
  struct van *vans[VAN_MAX_RAILS];
  const struct van_rail *rails[VAN_MAX_RAILS];
  unsigned count;
};

/* Takes over the vans, even if it fails. The result has their name and their traits. */
pslite_status rails_join(const struct van_config *config, const struct opened_rails *rails,
                         struct van **joined, struct error *error);

#endif
