/* The bodies of outgoing frames. A body is sent from where it lies if the van can reach that
 * memory or it can be pinned for the transfer, and is otherwise staged in the van's transit slab.
 * Its memory is kept until the peer has read it. */
#ifndef PSLITE_TRANSPORT_MESSAGE_BODY_H
#define PSLITE_TRANSPORT_MESSAGE_BODY_H

#include "transport/message/message_link.h"

struct sent_body {
  enum { BODY_NONE, BODY_DIRECT, BODY_STAGED, BODY_STAGED_FROM_GPU } kind;
  struct outgoing *message; /* of a direct body, until the link stops */
  struct span span;         /* a direct body holds a reference to its region, if it has one */
};

/* Chooses the message's next body, from `offset` in its payload. Returns false if the link must
 * wait for the peer. If it returns true with BODY_NONE, the bytes must travel in heads. */
bool body_choose(struct link *link, struct outgoing *message, uint64_t offset,
                 struct sent_body *body);

/* One of these two follows the choice of a body. The first also fills a staged body. */
void body_commit(struct link *link, struct outgoing *message, uint64_t offset,
                 const struct sent_body *body);
void body_cancel(struct link *link, const struct sent_body *body);

/* Takes the peer's count of the bodies that it has read. Returns false if that is impossible. */
bool bodies_take_count(struct link *link, uint32_t read_count);

/* After the van has stopped: gives the messages their bodies back, and quarantines that memory. If
 * a handler is still reading a request's values in place, it won't see the owner's later writes. */
void bodies_detach(struct link *link);

/* The same for the values of a request that has a `lent_region`, which this clears. */
void bodies_detach_lent(struct link *link, struct outgoing *request);

/* After the peer has closed its end of a stopped link. */
void bodies_release_all(struct link *link);

#endif
