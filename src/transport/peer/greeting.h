/* The first frame in each direction of a link. A greeting proves that its sender has the job's
 * secret, without showing the secret to whoever may be at the other end. */
#ifndef PSLITE_TRANSPORT_PEER_GREETING_H
#define PSLITE_TRANSPORT_PEER_GREETING_H

#include "transport/link/window.h"

/* The number by which this process is known to its peers. Any thread may call. */
uint64_t this_process(void);

/* Sends a HELLO or a WELCOME. A failure breaks the link. */
void greeting_send(struct link *link, enum wire_type type, const struct wire_link_name *name,
                   uint32_t window, uint32_t window_bound);

/* Sends a REFUSAL, and breaks the link. */
void greeting_refuse(struct link *link, const char *reason);

/* Reads a greeting of `type` into `name` and `terms`. Returns what is wrong with it, or NULL. */
const char *greeting_read(const struct link *link, const struct van_frame *frame,
                          enum wire_type type, struct wire_link_name *name,
                          struct link_terms *terms);

/* Returns true, and breaks the link with the peer's reason, if the frame is a REFUSAL. */
bool greeting_take_refusal(struct link *link, const struct van_frame *frame);

#endif
