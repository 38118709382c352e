/* A request or a reply on its way out of a link or into one. Its lane's lock guards it. */
#ifndef PSLITE_TRANSPORT_LINK_MESSAGE_H
#define PSLITE_TRANSPORT_LINK_MESSAGE_H

#include "base/clock.h"
#include "base/heap.h"
#include "base/trace.h"
#include "memory/region.h"
#include "transport/link/wire.h"

/* A message's values lie in one or more pieces. No piece is empty, and each begins with a value. */
struct piece {
  char *address;
  size_t size;
};

/* A position among pieces. It only moves forward. */
struct cursor {
  const struct piece *piece;
  uint64_t start; /* the offset of that piece in the values */
};

/* Returns the contiguous bytes from `offset`, which lies within the values. */
static inline struct piece cursor_at(struct cursor *cursor, uint64_t offset) {
  while (offset - cursor->start >= cursor->piece->size)
    cursor->start += cursor->piece++->size;
  size_t skipped = offset - cursor->start;
  return (struct piece){cursor->piece->address + skipped, cursor->piece->size - skipped};
}

/* A run of values with fewer bytes than this costs less to copy than to send in a frame of its own.
 */
#define LONG_RUN (32 * KIB)

/* The lengths of values that follow each other in one buffer. */
struct lengths {
  const uint64_t *array; /* if this is NULL, every length is `each` */
  uint64_t each;
};

static inline struct lengths lengths_of(const uint64_t *array, uint64_t size, size_t count) {
  return (struct lengths){array, array ? 0 : size / count};
}

static inline uint64_t length_at(struct lengths lengths, size_t index) {
  return lengths.array ? lengths.array[index] : lengths.each;
}

#define CUT_UNIT 64

/* Finds the offsets at which values may be cut into chunks for a handler. Those are the multiples
 * of CUT_UNIT from the start of a value. */
struct cutter {
  const uint64_t *length; /* of the value at `start`; NULL if every value has `each` bytes */
  uint64_t each;
  uint64_t start;
};

/* Returns the last such offset at or before `offset`, which lies within the values. */
static inline uint64_t cutter_cut(struct cutter *cutter, uint64_t offset) {
  if (cutter->length) {
    while (offset < cutter->start)
      cutter->start -= *--cutter->length;
    while (offset - cutter->start >= *cutter->length)
      cutter->start += *cutter->length++;
  } else {
    cutter->start = offset - offset % cutter->each;
  }
  return cutter->start + round_down(offset - cutter->start, CUT_UNIT);
}

static inline struct cutter cutter_for(const struct wire_message *wire, const uint64_t *lengths) {
  return (struct cutter){lengths, lengths ? 0 : wire->value_size / wire->key_count, 0};
}

static inline bool lengths_add_up(const uint64_t *lengths, size_t count, uint64_t size) {
  for (size_t i = 0; i < count; i++) {
    if (lengths[i] > size)
      return false;
    size -= lengths[i];
  }
  return size == 0;
}

/* Describes a request for the trace, as far as both ends see it alike. `keys` may be NULL. */
static inline struct trace_span wire_trace_span(const struct wire_message *request,
                                                const uint64_t *keys, int64_t began) {
  return (struct trace_span){.operation = request->head.flags & (WIRE_PUSH | WIRE_PULL),
                             .app = request->app,
                             .priority = request->priority,
                             .first_key = keys ? keys[0] : 0,
                             .key_count = request->key_count,
                             .pushed_bytes = request->value_size,
                             .began = began,
                             .ended = clock_now()};
}

/* ---- Outgoing ---- */

enum outgoing_state {
  OUTGOING_IDLE,
  OUTGOING_HELD, /* it waits for a GPU stream, or behind a message that does */
  OUTGOING_QUEUED,
  OUTGOING_SENDING,
  OUTGOING_SENT,
  OUTGOING_CUT_SHORT /* its link stopped while it was being sent */
};

/* The owner sets IPC_POSSIBLE if the peer may want the values on a GPU. gpu/ipc.c does the rest. */
enum ipc_state { IPC_NEVER, IPC_POSSIBLE, IPC_TO_OFFER, IPC_TO_CONFIRM };

struct outgoing {
  /* The owner fills these in. */
  struct wire_message wire;
  const uint64_t *keys;
  const uint64_t *request_keys; /* of a reply, which does not send them; NULL if they are unknown */
  const uint64_t *lengths;
  struct cursor values;
  struct region *region; /* that holds the values, if the owner knows it */
  bool is_chunked;       /* the peer's handler takes the values chunk by chunk */
  bool is_for_gpu;       /* set only in a reply: the peer copies the values to a GPU */
  enum ipc_state ipc;
  struct stream_wait *stream_wait; /* that must end before it is sent, or NULL */
  const struct gpu_values *gpu;    /* NULL unless the values are on a GPU and not empty */

  /* The link keeps these. */
  enum outgoing_state state;
  unsigned exposed;           /* bodies in the owner's memory that the peer has yet to read */
  struct region *lent_region; /* holds values that the peer may read in place until it replies */
  struct region *transient;   /* see memory_pin_transient; only while it is queued or being sent */
  uint64_t sent;              /* bytes of the payload */
  struct cutter cutter;
  struct heap_entry queued;
  struct list entry; /* among the link's held, waiting or sending messages */
};

/* The size of the message's payload. */
static inline uint64_t outgoing_size(const struct outgoing *message) {
  return wire_index_size(&message->wire) + message->wire.value_size;
}

/* Returns at most `limit` contiguous bytes from `offset` in the values, ending where the values may
 * be cut. */
static inline struct piece outgoing_cut(struct outgoing *message, struct cursor *values,
                                        uint64_t offset, size_t limit) {
  struct piece piece = cursor_at(values, offset);
  if (piece.size > limit)
    piece.size = message->is_chunked ? cutter_cut(&message->cutter, offset + limit) - offset
                                     : round_down(limit, CUT_UNIT);
  return piece;
}

/* The same from `offset` in the whole payload. */
static inline struct piece outgoing_payload(struct outgoing *message, uint64_t offset,
                                            size_t limit) {
  uint64_t array_size = message->wire.key_count * sizeof(uint64_t);
  const uint64_t *arrays[] = {message->keys, message->lengths};
  for (size_t i = 0; i < COUNT_OF(arrays); i++) {
    if (!arrays[i])
      continue;
    if (offset < array_size)
      return (struct piece){(char *)arrays[i] + offset, min_size(array_size - offset, limit)};
    offset -= array_size;
  }
  return outgoing_cut(message, &message->values, offset, limit);
}

/* ---- Incoming ---- */

/* Where the values of an incoming message go. */
enum destination {
  TO_UNDECIDED,
  TO_NOWHERE,
  TO_PIECES,
  TO_CHUNKS, /* to the handler, a chunk at a time */
  TO_VIEW    /* nowhere else: they are read where the van has them */
};

struct incoming {
  /* The link keeps these. Sizes and offsets are bytes of the payload. */
  struct wire_message wire;
  struct list entry; /* among the link's open messages */
  uint64_t index_size;
  uint64_t total;
  uint64_t placed; /* has been given somewhere to go */
  uint64_t arrived;
  unsigned landings;        /* that the van may be writing to */
  struct region *transient; /* see memory_pin_transient */
  const char *view;
  uint64_t fetched; /* has been copied from the sender's GPU, and awaits WIRE_FETCHED */

  /* The owner fills these in. */
  char *index; /* NULL if the index is to be dropped */
  enum destination destination;
  struct cursor values;         /* for TO_PIECES */
  struct region *region;        /* for TO_PIECES, if the owner knows it */
  const struct gpu_values *gpu; /* for TO_PIECES, if they are on a GPU */
  struct cutter cutter;         /* for TO_CHUNKS */
};

#endif
