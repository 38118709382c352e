/* Checks the frames that arrive on a link, and finds the message that each belongs to. Every
 * function here needs the lane's lock, and has broken the link if it fails. */
#ifndef PSLITE_TRANSPORT_LINK_FRAME_READER_H
#define PSLITE_TRANSPORT_LINK_FRAME_READER_H

#include "transport/link/credit.h"

/* A frame's head, copied out of the van's buffer, where the peer could still change it. */
struct frame {
  union {
    struct wire_head head;
    struct wire_message message;
    struct wire_data data;
    struct wire_open open;
  };
  const char *inline_bytes; /* the part of the payload that follows the struct in the head */
  size_t inline_size;
  uint32_t cost;
};

/* Copies a frame's head, and checks its sizes. */
bool frame_read(struct link *link, const struct van_frame *from, struct frame *frame);

/* Checks the ordinal of a frame that has one. */
bool frame_is_next(struct link *link, const struct wire_head *head);

/* Returns the open message that a frame continues, or NULL. */
struct incoming *frame_find_message(struct link *link, const struct wire_head *head);

/* Accepts a frame that carries payload. Returns the message that it begins or continues, or NULL.
 */
struct incoming *frame_accept(struct link *link, const struct frame *frame, size_t body_size);

/* Takes a message out of the link's open ones. */
static inline void frame_close_message(struct link *link, struct incoming *message) {
  list_remove(&message->entry);
  link->reader.open_count--;
  memory_drop_transient(&message->transient);
}

static inline struct frame_debt frame_debt_of(const struct frame *frame, size_t body_size) {
  return (struct frame_debt){frame->cost, body_size != 0, frame->head.flags & WIRE_WANTS_ACK};
}

#endif
