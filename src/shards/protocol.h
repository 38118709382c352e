/* What the owner of shards sends to a follower. Each message is an ordinary push, and each lane of
 * the owner sends to the same lane of the follower.
 *
 * A worker's push is passed on as it came, in its own application. Its extension has the worker's
 * sequence, and names the worker as its origin. Every other message is of FOLLOWER_APP, and has a
 * `follower_command`.
 *
 * The messages of one lane form a stream. In place of an epoch, each has its position in the
 * stream, so that a follower which has missed or refused one takes no later one. */
#ifndef PSLITE_SHARDS_PROTOCOL_H
#define PSLITE_SHARDS_PROTOCOL_H

#include "shards/keeper.h"
#include "shards/ledger.h"

#define FOLLOWER_APP UINT32_C(0xfffff011)

enum follower_command {
  FOLLOW_CHANGE = 1, /* a `struct change_message` */
  FOLLOW_NOTES,      /* notes of the ledger, each a `struct note_head` and the bits of its shards */
  FOLLOW_CLEAR       /* a plan's version, and the bits of the shards whose copy is about to come */
};

struct note_head {
  uint64_t client, sequence;
  uint32_t lane;
  uint32_t shard; /* SEVERAL_SHARDS if bits follow */
};
#define SEVERAL_SHARDS UINT32_MAX

/* A position has the stream's generation above a count from 0, which may wrap. The bits above the
 * position describe a worker's push: how many shards its keys have, or 0 if that is not said, and
 * whether the owner's handler has rejected it. */
#define POSITION_COUNT_BITS 24
#define POSITION_BITS 51
#define POSITION_MOST_SHARDS 4095
#define POSITION_WAS_REJECTED (UINT64_C(1) << 63)

static inline uint64_t position_of_epoch(uint64_t epoch) {
  return epoch & ((UINT64_C(1) << POSITION_BITS) - 1);
}

static inline uint32_t shards_of_epoch(uint64_t epoch) {
  return epoch >> POSITION_BITS & POSITION_MOST_SHARDS;
}

static inline uint64_t position_generation(uint64_t position) {
  return position >> POSITION_COUNT_BITS;
}

static inline uint64_t position_first(uint64_t generation) {
  return generation << POSITION_COUNT_BITS;
}

static inline uint64_t position_next(uint64_t position) {
  uint64_t mask = position_first(1) - 1;
  return position_first(position_generation(position)) | ((position + 1) & mask);
}

/* The client of a change is a node or a name. A node has its rank in the low 32 bits, and its
 * incarnation above. An origin is never 0. */
#define CLIENT_IS_NODE (UINT64_C(1) << 62)
#define CLIENT_IS_NAME (UINT64_C(1) << 63)

/* A change of one source. A decoded one points into the encoded bytes. */
struct change_message {
  enum source_kind kind;
  uint32_t app;
  const char *name;
  const char *declaration, *state; /* names and values in turn, each ending in a zero */
  size_t declaration_size, state_size;
  const void *extra;
  size_t extra_size;
  struct records records;
  const uint64_t *removed_keys;
  size_t removed_count;
  struct change_id id;
  const uint64_t *bits; /* the shards that have had `id`, if it has a sequence */
};

/* What change_encode writes. Without `filter` it takes every key. */
struct change_parts {
  const struct source *source;
  const struct source_change *change;
  uint32_t shard_count;
  const uint64_t *filter;
  struct change_id id;
  const uint64_t *bits;
  bool declares; /* it has the source's declaration */
};

/* Returns the size of the message, and writes it unless `out` is NULL. Returns 0 if it would say
 * nothing. */
size_t change_encode(const struct change_parts *parts, char *out);

/* Returns false if the message is malformed. */
bool change_decode(const void *bytes, size_t size, uint32_t shard_count,
                   struct change_message *message);

/* Completes the records of a decoded message. Returns false if they lack the source's layout. */
bool change_fit(const void *bytes, const struct source *source, struct records *records);

/* Returns false if the text is malformed. */
bool change_read_fields(const char *text, size_t size, struct fields *fields);

#endif
