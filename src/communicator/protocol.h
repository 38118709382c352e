/* The requests between the members of a communicator. They are ordinary pushes and pulls of one key
 * in the application PSLITE_COMMUNICATOR_APP. The tag of each is the hash of the communicator's
 * name.
 *
 * Each member numbers its collectives from 0, so a collective has the same number on all members.
 * A sender numbers its messages separately. */
#ifndef PSLITE_COMMUNICATOR_PROTOCOL_H
#define PSLITE_COMMUNICATOR_PROTOCOL_H

#include "base/util.h"
#include "cluster/cluster.h"
#include "pslite/communicator.h"
#include "pslite/server.h"

/* The values of the first four start with a `struct announcement`. */
enum request_type {
  /* The sender has started a collective. If it has few bytes for the receiver, those follow. */
  REQUEST_ANNOUNCE = 1,
  REQUEST_ABORT, /* a collective has failed; the message follows */
  /* The sender has started a send. A small message follows. The answer comes when a receive has
   * taken the offer. */
  REQUEST_OFFER,
  REQUEST_WITHDRAW, /* a send has failed; the message follows */
  /* A pull of an int32_t: the worker for which the receiver has waited longest, or -1. */
  REQUEST_PROBE,
  REQUEST_NOTHING, /* a node sends this to itself, to learn when a GPU stream's work is done */
  REQUEST_COPY,    /* a piece of a block, for the receiver's output */
  REQUEST_OPERAND, /* a piece of a block, for the receiver to reduce */
  REQUEST_MESSAGE  /* a piece of a message */
};

#define TYPE_NAME_CAPACITY 32

/* Describes one member's call to one other member. */
struct announcement {
  uint64_t number;
  uint64_t members_hash;
  uint64_t size;           /* of the call's buffers, for error messages */
  uint64_t sends, expects; /* how many bytes go to the receiver, and how many come from it */
  /* A hash of each size that the member sends, minus a hash of each size that it expects. If all
   * pairs of members agree on their sizes, the balances of all members add up to 0. */
  uint64_t balance;
  /* 0 unless the member offers to use the group (see group_sum.h). Then it is 1, except that worker
   * 0 gives the number of the group's call. */
  uint64_t group_call;
  int32_t rank, kind, reduction;
  int32_t root, tag;
  int32_t status;      /* of a failure */
  int32_t piece_shift; /* the member takes pieces of at most 2 to the power of this many bytes */
  int32_t unused;
  char type[TYPE_NAME_CAPACITY];
};

#define MIN_PIECE_SHIFT 12
#define MAX_PIECE_SHIFT (MIN_PIECE_SHIFT + 15)
#define NUMBER_MASK ((UINT32_C(1) << 24) - 1)

/* From its lowest bit, a command has the type (4 bits). That of a piece goes on with the size of
 * the pieces (4), and the low bits of the operation's number (24). */
static inline int32_t piece_command(enum request_type type, int piece_shift, uint64_t number) {
  return (int32_t)(type | (uint32_t)(piece_shift - MIN_PIECE_SHIFT) << 4 | (uint32_t)number << 8);
}

static inline enum request_type request_type_of(const pslite_request *request) {
  return (enum request_type)(request->command & 15);
}

static inline int piece_shift_of(const pslite_request *request) {
  return MIN_PIECE_SHIFT + (request->command >> 4 & 15);
}

static inline bool piece_has_number(const pslite_request *request, uint64_t number) {
  return (uint32_t)request->command >> 8 == (number & NUMBER_MASK);
}

/* From its lowest bit, a key has the rank of the receiving server (16 bits), a block (16) and a
 * piece (32). Requests that are no pieces have 0 for both, so they arrive in order. */
_Static_assert(MAX_RANKS <= 1 << 16, "a rank has 16 bits in a key");

static inline uint64_t request_key(int server, int block, size_t piece) {
  return (uint64_t)server | (uint64_t)block << 16 | (uint64_t)piece << 32;
}

static inline int server_of_key(uint64_t key) {
  return (uint16_t)key;
}

static inline int block_of_key(uint64_t key) {
  return (uint16_t)(key >> 16);
}

static inline size_t piece_of_key(uint64_t key) {
  return key >> 32;
}

/* Returns a hash of a series of words, given the hash of all but the last. */
static inline uint64_t hash_next(uint64_t hash, uint64_t word) {
  hash = (hash + 1 + word) * UINT64_C(0x9e3779b97f4a7c15);
  hash = (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
  return hash ^ hash >> 32;
}

#endif
