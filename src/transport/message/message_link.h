/* A link together with what this folder needs in order to carry whole messages over it. Every link
 * of a transport is one. Each part of the struct belongs to the file that its comment names, and
 * every function in this folder needs the lane's lock. */
#ifndef PSLITE_TRANSPORT_MESSAGE_MESSAGE_LINK_H
#define PSLITE_TRANSPORT_MESSAGE_MESSAGE_LINK_H

#include "transport/link/link.h"

/* send.c */
struct sender {
  struct heap queue;   /* messages that have not begun, the most urgent first */
  struct list waiting; /* the same messages, except those that passing.c has allowed to pass */
  size_t allowance;    /* passing.c owns this */
  struct list sending; /* messages that have begun and not ended, the most urgent last */
  unsigned sending_count;
  unsigned abort_count;
  uint32_t aborts[WIRE_MAX_NESTING]; /* the ids for which an ABORT is due */
};

/* held.c */
struct held_messages {
  struct list messages; /* in the order issued */
  struct timer timer;
  int64_t since;
};

/* body.c: the bodies that have been sent, and that the peer has yet to read. */
struct sent_bodies {
  struct sent_body *ring; /* indexed by the two counts */
  uint32_t capacity;
  uint32_t sent_count, read_count;
};

/* A part of a body that the van is putting in place. */
struct landing {
  struct incoming *message;
  uint64_t offset; /* in the payload */
  struct span span;
  enum { LANDING_DIRECT, LANDING_STAGED, LANDING_CHUNK, LANDING_GPU_CHUNK } kind;
  struct gpu_chunk *gpu_chunk;
  char *target;           /* to which the bytes are copied afterwards, or NULL */
  struct frame_debt debt; /* if this is the last part of its frame */
};

/* landing.c */
struct landings {
  struct incoming *message; /* of the frame whose body is being placed, or NULL */
  uint64_t end;             /* of that body, in the payload */
  struct frame_debt debt;
  unsigned made, done;
  struct landing ring[VAN_MAX_LANDINGS];
};

struct message_link {
  struct link link;
  struct sender sender;
  struct held_messages held;
  struct sent_bodies bodies;
  struct landings landings;
};

static inline struct message_link *message_link_of(const struct link *link) {
  return CONTAINER_OF(link, struct message_link, link);
}

/* Tells the side that the link no longer uses an outgoing message. */
static inline void message_link_release(struct link *link, struct outgoing *message) {
  if (link->side->sent)
    link->side->sent(link, message);
}

#endif
