/* What groups and the summing server say to each other: ordinary requests, on the application's
 * number with the top bit set, whose keys and commands are laid out here.
 *
 * A call's `id` is its number in the group, under the group's epoch: the count of workers that had
 * been replaced when the group was opened. Neither wraps, so later calls have greater ids. */
#ifndef PSLITE_COLLECTIVE_PROTOCOL_H
#define PSLITE_COLLECTIVE_PROTOCOL_H

#include "base/util.h"
#include "pslite/aggregate.h"
#include "pslite/server.h"
#include "reduce/blocks.h"

#define GROUP_APP_BIT (UINT32_C(1) << 31)

enum kind {
  KIND_REDUCE = 1,  /* a push-pull of one piece */
  KIND_BROADCAST,   /* the root's push of one piece, or another worker's pull */
  KIND_ABORT,       /* to every server: an all-reduce or a broadcast failed; pushes the reason */
  KIND_ROUND_KEYS,  /* the caller's own keys and values */
  KIND_ROUND_COUNT, /* to every server: pushes how many of those keys are its, in 8 bytes */
  KIND_ROUND_ABORT, /* as KIND_ABORT */
  KIND_ROUND_COMMIT /* to each of several servers, once all have every share */
};

/* An abort's values are one byte with the worker's status, and then its message. */

#define KIND_BITS 3
#define EPOCH_BITS 22
#define NUMBER_BITS (64 - EPOCH_BITS)

static inline uint64_t low_bits(uint64_t number, unsigned bits) {
  return number & ((UINT64_C(1) << bits) - 1);
}

static inline enum kind kind_of(int32_t command) {
  return (enum kind)low_bits((uint32_t)command, KIND_BITS);
}

/* Makes an id, or a piece's tag. */
static inline uint64_t with_epoch(uint64_t epoch, uint64_t number) {
  return epoch << NUMBER_BITS | number;
}

static inline uint64_t epoch_of(uint64_t id) {
  return id >> NUMBER_BITS;
}

/* ---- Rounds: the keys are the caller's, the tag is the id, and the command the kind ---- */

/* ---- Pieces: the key holds the call's number, the tag the epoch and the tensor's size, and the
 * command the rest ---- */

#define PIECE_BITS (64 - NUMBER_BITS)

static inline uint64_t piece_key(uint64_t id, uint64_t piece) {
  return low_bits(id, NUMBER_BITS) << PIECE_BITS | piece;
}

static inline uint64_t piece_id(const pslite_request *request) {
  return with_epoch(epoch_of(request->tag), request->keys[0] >> PIECE_BITS);
}

/* A call's pieces go round the servers, and small calls take turns. */
static inline int piece_server(uint64_t key, int server_count) {
  return (int)(((key >> PIECE_BITS) + low_bits(key, PIECE_BITS)) % (uint64_t)server_count);
}

static const char *const broadcast_labels[16] = {
    "",      "bool",   "int8",    "uint8",    "int16",   "uint16",  "int32",     "uint32",
    "int64", "uint64", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"};

union piece_command {
  int32_t command;
  struct {
    uint32_t kind : KIND_BITS;
    uint32_t type : 3;
    uint32_t averages : 1;
    uint32_t block_shift : 4; /* 0: dense; else packed, in blocks of 32 bytes shifted by this */
    uint32_t and_earlier : 1; /* of an abort: every earlier call counts as failed too */
    uint32_t label : 4;       /* of a broadcast: an index into broadcast_labels */
    uint32_t root : 16;
  };
};

#endif
