/* Makes message links and ends them, and is the sink through which a van reports on them. */
#ifndef PSLITE_TRANSPORT_MESSAGE_LIFECYCLE_H
#define PSLITE_TRANSPORT_MESSAGE_LIFECYCLE_H

#include "transport/message/message_link.h"

extern const struct van_sink lifecycle_sink;

/* Starts one attempt at a link. The side's `connected` or `ended` follows, unless this fails. */
pslite_status lifecycle_connect(struct lane_endpoint *endpoint, const struct van_address *address,
                                struct link **link, struct error *error);

/* Frees the lane's stopped links, before its endpoints are closed. */
void lifecycle_free_stopped_links(struct lane *lane);

#endif
