/* The requests that groups send to the summing server. They are ordinary pushes and pulls, whose
 * application number has GROUP_APP_BIT set. This file defines their keys, tags and commands.
 *
 * Each call on a group has an id. The high bits of the id are the group's epoch (see membership.h),
 * and the low bits count the group's calls. Neither part wraps, so a later call has a greater id.
 * Rounds are counted separately from the other calls.
 *
 *   request of   key                              tag                       command
 *   a piece      the call's and piece's numbers   the epoch, tensor's size  a piece_command
 *   a round      the caller's keys, or a rank     the id                    the kind
 *   an abort     as for a piece                   the id                    the kind */
#ifndef PSLITE_COLLECTIVE_PROTOCOL_H
#define PSLITE_COLLECTIVE_PROTOCOL_H

#include "base/util.h"
#include "pslite/aggregate.h"
#include "pslite/server.h"

#define GROUP_APP_BIT (UINT32_C(1) << 31)

/* The low KIND_BITS of a request's command. A server refuses a value that is not listed here. The
 * kinds start at 1, so that a push that sets no command is refused too. A "share" is all that one
 * worker pushes in one round. */
enum request_kind {
  KIND_REDUCE = 1, /* a push-pull of one piece of an all-reduce */
  KIND_BROADCAST,  /* the root's push of one piece, or another worker's pull of it */
  /* Tells a server that an all-reduce or a broadcast has failed. The values are one byte with the
   * worker's status, followed by its message. */
  KIND_ABORT,
  KIND_ABORT_UP_TO, /* the same, but every earlier call counts as failed too */
  KIND_ROUND_KEYS,  /* the keys and values of a share */
  KIND_ROUND_COUNT, /* tells a server, in 8 bytes, how many keys of the share it will receive */
  KIND_ROUND_ABORT, /* the same as KIND_ABORT, for a round */
  KIND_ROUND_COMMIT /* tells a server that every server has accepted every share */
};

#define KIND_BITS 4
#define EPOCH_BITS 22
#define NUMBER_BITS (64 - EPOCH_BITS)
#define PIECE_BITS (64 - NUMBER_BITS)

static inline uint64_t low_bits(uint64_t number, unsigned bits) {
  return number & ((UINT64_C(1) << bits) - 1);
}

static inline enum request_kind kind_of(int32_t command) {
  return (enum request_kind)low_bits((uint32_t)command, KIND_BITS);
}

/* Makes a call's id from its number, or a piece's tag from the tensor's size. */
static inline uint64_t with_epoch(uint64_t epoch, uint64_t number) {
  return epoch << NUMBER_BITS | number;
}

static inline uint64_t epoch_of(uint64_t id) {
  return id >> NUMBER_BITS;
}

static inline uint64_t piece_key(uint64_t id, uint64_t piece) {
  return low_bits(id, NUMBER_BITS) << PIECE_BITS | piece;
}

/* Returns the id of the call that a piece or an abort belongs to. */
static inline uint64_t call_id_of(const pslite_request *request) {
  return with_epoch(epoch_of(request->tag), request->keys[0] >> PIECE_BITS);
}

/* The pieces of a call go to the servers in turn. Each call starts at the next server, so that
 * calls of a single piece are spread out too. */
static inline int piece_server(uint64_t key, int server_count) {
  return (int)(((key >> PIECE_BITS) + low_bits(key, PIECE_BITS)) % (uint64_t)server_count);
}

/* The type names that the server can compare between the workers of a broadcast. */
static const char *const broadcast_labels[16] = {
    "",      "bool",   "int8",    "uint8",    "int16",   "uint16",  "int32",     "uint32",
    "int64", "uint64", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"};

union piece_command {
  int32_t command;
  struct {
    uint32_t kind : KIND_BITS;
    uint32_t type : 3;
    uint32_t averages : 1;
    uint32_t block_shift : 4; /* 0 for a dense piece; a packed one has blocks of 32 << this bytes */
    uint32_t label : 4;       /* in a broadcast: an index into broadcast_labels */
    uint32_t root : 16;
  };
};

#endif
