/* What groups and the summing server say to each other: ordinary requests, on the application's
 * number with the top bit set, whose keys and commands are laid out here.
 *
 * A call's `id` holds its number in the group, under the group's epoch: the count of workers that
 * had been replaced when it was opened. */
#ifndef PSLITE_AGGREGATE_PROTOCOL_H
#define PSLITE_AGGREGATE_PROTOCOL_H

#include "base/util.h"
#include "pslite/aggregate.h"

#define GROUP_APP_BIT (UINT32_C(1) << 31)

/* A tensor travels in pieces of at most this size, which stay in cache from end to end. */
#define MAX_PIECE_SIZE (512 * KIB)
#define MIN_BLOCK_SIZE ((size_t)64)
#define MAX_BLOCK_SIZE (64 * KIB)

/* Every message about a lost node has these words, so its status can be restored. */
#define LOSS_WORDS " was lost"

enum kind {
  KIND_REDUCE = 1,  /* a push-pull of one piece */
  KIND_BROADCAST,   /* the root's push of one piece, or another worker's pull */
  KIND_ABORT,       /* to every server: an all-reduce or a broadcast failed; pushes the reason */
  KIND_ROUND_KEYS,  /* the caller's own keys and values */
  KIND_ROUND_COUNT, /* to every server: pushes how many of those keys are its, in 8 bytes */
  KIND_ROUND_ABORT  /* as KIND_ABORT */
};

#define KIND_BITS 3
#define EPOCH_BITS 8

static inline uint64_t low_bits(uint64_t number, unsigned bits) {
  return number & ((UINT64_C(1) << bits) - 1);
}

/* Of two counters that wrap round. */
static inline bool is_before(uint64_t a, uint64_t b, unsigned bits) {
  return low_bits(a - b, bits) >> (bits - 1);
}

static inline enum kind kind_of(int32_t command) {
  return (enum kind)low_bits((uint32_t)command, KIND_BITS);
}

/* ---- Pieces: the key holds the id, the tag the tensor's size, and the command the rest ---- */

#define PIECE_BITS 22
#define SEQUENCE_BITS (64 - PIECE_BITS - EPOCH_BITS)

static inline uint64_t piece_id(uint64_t epoch, uint64_t sequence) {
  return low_bits(epoch, EPOCH_BITS) << SEQUENCE_BITS | low_bits(sequence, SEQUENCE_BITS);
}

static inline uint64_t piece_key(uint64_t id, uint64_t piece) {
  return id << PIECE_BITS | piece;
}

/* A call's pieces go round the servers, and small calls take turns. */
static inline int piece_server(uint64_t key, int server_count) {
  return (int)(((key >> PIECE_BITS) + low_bits(key, PIECE_BITS)) % (uint64_t)server_count);
}

union piece_command {
  int32_t command;
  struct {
    uint32_t kind : KIND_BITS;
    uint32_t type : 3;
    uint32_t averages : 1;
    uint32_t block_shift : 4; /* 0: dense; else packed, in blocks of 32 bytes shifted by this */
    uint32_t root : 21;
  };
};

/* ---- Rounds: the keys are the caller's, so the command holds the id ---- */

#define ROUND_BITS (32 - KIND_BITS - EPOCH_BITS)

union round_command {
  int32_t command;
  struct {
    uint32_t kind : KIND_BITS;
    uint32_t sequence : ROUND_BITS;
    uint32_t epoch : EPOCH_BITS;
  };
};

#endif
