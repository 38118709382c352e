/* A request or a reply on its way out of a link, or in. Its lane's lock guards it. */
#ifndef PSLITE_TRANSPORT_MESSAGE_H
#define PSLITE_TRANSPORT_MESSAGE_H

#include "base/heap.h"
#include "base/list.h"
#include "memory/region.h"
#include "transport/wire.h"

/* Values lie in one or more pieces, none empty, each beginning at the start of a value. */
struct piece {
  char *address;
  size_t size;
};

/* A position among pieces. It only moves forward. */
struct cursor {
  const struct piece *piece;
  uint64_t start; /* of that piece, in the values */
};

/* What is contiguous from `offset`, which lies within the values. */
static inline struct piece cursor_at(struct cursor *cursor, uint64_t offset) {
  while (offset - cursor->start >= cursor->piece->size)
    cursor->start += cursor->piece++->size;
  size_t skipped = offset - cursor->start;
  return (struct piece){cursor->piece->address + skipped, cursor->piece->size - skipped};
}

#define CUT_UNIT 64

/* Finds the places where values may be cut into chunks: at multiples of CUT_UNIT from the start of
 * a value. */
struct cutter {
  const uint64_t *length; /* of the value at `start`; NULL: every value has `each` bytes */
  uint64_t each;
  uint64_t start;
};

/* The last such place at or before `offset`, which lies within the values. */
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

/* Whether `count` lengths add up to `size` exactly. */
static inline bool lengths_add_up(const uint64_t *lengths, size_t count, uint64_t size) {
  for (size_t i = 0; i < count; i++) {
    if (lengths[i] > size)
      return false;
    size -= lengths[i];
  }
  return size == 0;
}

enum outgoing_state {
  OUTGOING_IDLE,
  OUTGOING_GATED,
  OUTGOING_QUEUED,
  OUTGOING_SENDING,
  OUTGOING_SENT
};

/* An owner whose peer may want the values on a GPU sets IPC_POSSIBLE. */
enum ipc_state { IPC_NEVER, IPC_POSSIBLE, IPC_TO_OFFER, IPC_TO_CONFIRM };

struct outgoing {
  /* The owner fills these in. */
  struct wire_message wire;
  const uint64_t *keys;
  const uint64_t *lengths;
  struct cursor values;
  struct region *region; /* of the values, where they are in a buffer of the pool */
  bool chunked;          /* the peer takes the values piece by piece */
  enum ipc_state ipc;
  struct gate *gate;                  /* that it must pass, or NULL */
  const struct device_values *device; /* where the values are on a GPU, and not empty */

  enum outgoing_state state;
  unsigned exposed;       /* bodies in the owner's memory that the peer has yet to take */
  struct region *staying; /* held: the peer may read the values in place until it replies */
  uint64_t sent;
  struct cutter cutter;
  struct heap_entry queued;
  struct list sending; /* or gated */
};

enum destination {
  TO_UNDECIDED,
  TO_NOWHERE,
  TO_PIECES,
  TO_CHUNKS,
  TO_VIEW /* read where the van has them */
};

struct incoming {
  struct wire_message wire;
  struct list open;
  uint64_t index_size;
  uint64_t total;
  uint64_t placed; /* how much of the payload has been given somewhere to go */
  uint64_t arrived;
  unsigned landings; /* that the van may be writing to */
  const char *view;
  uint64_t fetched; /* bytes copied from the sender's GPU, which it has yet to confirm */

  /* The owner fills these in. */
  char *index; /* NULL: dropped */
  enum destination destination;
  struct cursor values;               /* TO_PIECES */
  struct region *region;              /* TO_PIECES, where they are a buffer of the pool */
  struct cutter cutter;               /* TO_CHUNKS */
  const struct device_values *device; /* TO_PIECES, where they are on a GPU */
};

#endif
