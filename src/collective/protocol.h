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
 *   an abort     the call's number, and a rank    the id                    the kind
 *
 * Each piece is summed by one server, which owns the shard that piece_shard names. If it is on
 * another host, the workers of a host first sum their pieces on one of their own host's servers, so
 * that the host sends each byte once. One of those workers is the piece's leader. It receives the
 * partial sum, forwards it to the piece's server, and hands the result back for the other workers.
 * A broadcast takes the same steps, and its "partial sum" is empty unless the root is on the host.
 *
 * Hosts sum first only under the job's first shard map. When that changes, their servers return the
 * pieces that they hold. If a leader has its partial sum by then, it relays the result to the other
 * workers of its host through the piece's server. They learn that from STATUS_ANSWER_MOVED.
 *
 * A large all-reduce may begin with exchanges (see worker_gpu.h). An exchange is sent like
 * a piece, and the pieces take the numbers after it. */
#ifndef PSLITE_COLLECTIVE_PROTOCOL_H
#define PSLITE_COLLECTIVE_PROTOCOL_H

#include "base/util.h"
#include "cluster/shard_map.h"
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
  KIND_ABORT_UP_TO,  /* the same, but every earlier call counts as failed too */
  KIND_ROUND_KEYS,   /* the keys and values of a share */
  KIND_ROUND_COUNT,  /* tells a server, in 8 bytes, how many keys of the share it will receive */
  KIND_ROUND_ABORT,  /* the same as KIND_ABORT, for a round */
  KIND_ROUND_COMMIT, /* tells a server that every server has accepted every share */
  KIND_RELAY /* a broadcast of one piece's result, from its leader to the workers of its host */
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
static inline uint64_t piece_turn(uint64_t key) {
  return (key >> PIECE_BITS) + low_bits(key, PIECE_BITS);
}

/* Each lap of turns goes far from the previous lap's shards, so that a few pieces reach many owners
 * when shards have moved. The step is odd, and near 64 divided by the square of the golden ratio.
 */
#define PIECE_SHARD_STEP 25

static inline uint32_t piece_shard(uint64_t key, uint32_t shard_count) {
  uint64_t turn = piece_turn(key), first_count = shard_count / SHARDS_PER_SERVER;
  return (uint32_t)(turn % first_count * SHARDS_PER_SERVER +
                    turn / first_count * PIECE_SHARD_STEP % SHARDS_PER_SERVER);
}

/* The owner of that shard in the first map of a job that starts with `server_count` servers. */
static inline int piece_server(uint64_t key, int server_count) {
  return (int)(piece_turn(key) % (uint64_t)server_count);
}

/* The type names that the server can compare between the workers of a broadcast. */
static const char *const broadcast_labels[16] = {
    "",      "bool",   "int8",    "uint8",    "int16",   "uint16",  "int32",     "uint32",
    "int64", "uint64", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"};

enum piece_stage {
  STAGE_FINAL,  /* to the piece's server: one worker's values, or a host's partial sum */
  STAGE_MEMBER, /* to a server of the worker's host: the worker's values, for the result */
  STAGE_LEADER, /* the same, but the answer is the partial sum */
  STAGE_RESULT  /* the leader's push of the result to that server */
};

/* A server of the host may decline all the requests for a piece, with one of these statuses. Each
 * worker then sends its own values to the piece's server. */
#define DECLINED_ALWAYS PSLITE_REFUSED   /* the server sums in the order of all workers' ranks */
#define DECLINED_ONCE PSLITE_VALUES_LOST /* the partial sum for an average has overflowed */

#define MAX_HOST_WORKERS 64

struct piece_command {
  enum request_kind kind;
  enum piece_stage stage;
  /* How many other workers take part on the sender's host. In STAGE_FINAL, it is 0 unless the
   * values are a partial sum. */
  int other_workers;

  /* These are for an all-reduce. */
  pslite_type type;
  bool averages;
  unsigned block_shift; /* 0 for a dense piece; a packed one has blocks of 32 << this bytes */
  bool is_exchange;     /* the values are added as int32, whatever the call's type and rule are */
  bool offers_partial_sums; /* of an exchange, which a server with a fixed order then declines */

  /* These are for a broadcast. */
  unsigned label; /* an index into broadcast_labels */
  int root;
  bool is_relay; /* it travels as KIND_RELAY, and only 1 + `other_workers` take part */
};

/* From its lowest bit, a command has the kind (4 bits), the stage (2) and `other_workers` (6). Then
 * follow either the type (3), `averages` (1), `block_shift` (4), `is_exchange` (1) and
 * `offers_partial_sums` (1), or the label (4) and the root (16). */
static inline int32_t piece_command_encode(const struct piece_command *command) {
  uint32_t rest = command->kind == KIND_BROADCAST
                      ? command->label | (uint32_t)command->root << 4
                      : command->type | (uint32_t)command->averages << 3 |
                            command->block_shift << 4 | (uint32_t)command->is_exchange << 8 |
                            (uint32_t)command->offers_partial_sums << 9;
  enum request_kind kind = command->is_relay ? KIND_RELAY : command->kind;
  return (int32_t)(kind | command->stage << 4 | (uint32_t)command->other_workers << 6 | rest << 12);
}

static inline struct piece_command piece_command_decode(int32_t encoded) {
  uint32_t bits = (uint32_t)encoded, rest = bits >> 12;
  struct piece_command command = {.kind = kind_of(encoded),
                                  .stage = (enum piece_stage)(bits >> 4 & 3),
                                  .other_workers = (int)(bits >> 6 & 63)};
  command.is_relay = command.kind == KIND_RELAY;
  if (command.kind == KIND_BROADCAST || command.is_relay) {
    command.kind = KIND_BROADCAST;
    command.label = rest & 15;
    command.root = (int)(rest >> 4);
  } else {
    command.type = (pslite_type)(rest & 7);
    command.averages = rest >> 3 & 1;
    command.block_shift = rest >> 4 & 15;
    command.is_exchange = rest >> 8 & 1;
    command.offers_partial_sums = rest >> 9 & 1;
  }
  return command;
}

#endif
