#include "collective/server_piece.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static bool has_fixed_order(const struct summing_server *server) {
  return server->options.flags & PSLITE_FIXED_ORDER;
}

static enum addend addend_of(const struct piece_command *command) {
  return command->stage == STAGE_FINAL && command->other_workers && command->kind == KIND_REDUCE
             ? ADDEND_PARTIAL_SUM
             : ADDEND_NUMBERS;
}

static uint64_t divisor_of(const struct summing_server *server,
                           const struct piece_command *command) {
  return command->averages && !command->is_exchange ? (uint64_t)server->worker_count : 1;
}

static const struct type_loops *type_of(const struct summing_server *server,
                                        const struct piece_command *command) {
  return sum_choose_loops(server->loops, command->is_exchange ? PSLITE_INT32 : command->type,
                          divisor_of(server, command));
}

struct pending_piece *piece_create(const struct summing_server *server,
                                   struct sum_buffer_pool *buffers,
                                   const struct chunked_request *first) {
  size_t requests_size = (size_t)server->worker_count * sizeof(struct chunked_request *);
  struct pending_piece *piece = malloc(sizeof *piece + requests_size);
  if (!piece)
    return NULL;
  piece->server = server;
  piece->buffers = buffers;
  piece->state = PIECE_GATHERING;
  piece->command = command_of(first);
  piece->tensor_size = low_bits(first->request->tag, NUMBER_BITS);
  piece->first_worker = first->request->worker;
  piece->leader = -1;
  piece->added_count = 0;
  piece->buffer = NULL;
  memset(piece->requests, 0, requests_size);
  return piece;
}

void piece_free(struct pending_piece *piece) {
  if (piece->buffer)
    sum_destroy(&piece->sum);
  sum_buffer_release(piece->buffer);
  free(piece);
}

void piece_reject(struct pending_piece *piece, pslite_status status, const char *message) {
  piece->state = PIECE_ANSWERED;
  for (int rank = 0; rank < piece->server->worker_count; rank++) {
    struct chunked_request *chunked = piece->requests[rank];
    if (!chunked)
      continue;
    failure_record(&chunked->refusal, status, message);
    chunked->piece = NULL;
    if (chunked->has_arrived)
      chunked_reject(chunked);
  }
}

/* ---- Matching the requests of the workers ---- */

static pslite_status refuse_mismatch(const struct pending_piece *piece,
                                     const struct chunked_request *chunked, const char *what,
                                     struct error *error) {
  return FAIL(error, PSLITE_INVALID,
              "the calls of workers %d and %d differ in %s. Every worker must make the same calls "
              "on its group, in the same order",
              piece->first_worker, chunked->request->worker, what);
}

/* Fails, with a few words that name the difference, unless the request belongs to the same kind of
 * call as the piece. The first worker to give a broadcast a label sets the label of the piece. */
static pslite_status compare_calls(struct pending_piece *piece,
                                   const struct chunked_request *chunked, struct error *error) {
  static const char *const rules[] = {"sum", "average"};
  const struct type_loops *types = piece->server->loops->types;
  struct piece_command first = piece->command, second = command_of(chunked);
  uint64_t tensor_size = low_bits(chunked->request->tag, NUMBER_BITS);
  if (first.kind != second.kind)
    return FAIL(error, PSLITE_INVALID, "kind: one is a broadcast, and one an all-reduce");
  if (first.type != second.type)
    return FAIL(error, PSLITE_INVALID, "type: %s and %s", types[first.type].name,
                types[second.type].name);
  if (first.averages != second.averages)
    return FAIL(error, PSLITE_INVALID, "rule: %s and %s", rules[first.averages],
                rules[second.averages]);
  if (first.label && second.label && first.label != second.label)
    return FAIL(error, PSLITE_INVALID, "type: %s and %s", broadcast_labels[first.label],
                broadcast_labels[second.label]);
  if (first.root != second.root)
    return FAIL(error, PSLITE_INVALID, "root");
  if (piece->tensor_size != tensor_size)
    return FAIL(error, PSLITE_INVALID, "size: %" PRIu64 " and %" PRIu64 " bytes",
                piece->tensor_size, tensor_size);
  if (second.label && !first.label) {
    piece->command.label = second.label;
    piece->first_worker = chunked->request->worker;
  }
  return PSLITE_OK;
}

static pslite_status refuse_malformed(const struct chunked_request *chunked, struct error *error) {
  return FAIL(error, PSLITE_PROTOCOL,
              "worker %d sent a request that no group would. Applications from 2^31 on belong to "
              "pslite_aggregate",
              chunked->request->worker);
}

static bool is_well_formed(const struct summing_server *server, const pslite_request *request,
                           const struct piece_command *command) {
  if (request->key_count != 1 || command->type >= TYPE_COUNT ||
      (command->stage != STAGE_FINAL && !command->other_workers))
    return false;
  if (command->stage == STAGE_RESULT)
    return request->operation == PSLITE_PUSH && !command->block_shift;
  if (command->kind == KIND_BROADCAST)
    return true;
  if (command->kind != KIND_REDUCE || request->operation != (PSLITE_PUSH | PSLITE_PULL))
    return false;
  if (command->block_shift)
    return request->values_size;
  return command->stage == STAGE_LEADER ||
         request->values_size ==
             request->pull_size * addend_widening(addend_of(command), type_of(server, command));
}

pslite_status piece_check_request(const struct summing_server *server,
                                  const struct chunked_request *chunked, struct error *error) {
  struct piece_command command = command_of(chunked);
  if (!is_well_formed(server, chunked->request, &command))
    return refuse_malformed(chunked, error);
  if (has_fixed_order(server) && (command.stage != STAGE_FINAL || command.offers_partial_sums))
    return FAIL(error, DECLINED_ALWAYS, "it sums in a fixed order");
  if (has_fixed_order(server) && addend_of(&command) == ADDEND_PARTIAL_SUM)
    return FAIL(error, PSLITE_INVALID,
                "it sums in a fixed order, but a server on the host of worker %d does not. Give "
                "all servers of an application the same options",
                chunked->request->worker);
  return PSLITE_OK;
}

/* The first worker to give the size of the piece allocates its buffer. The others must give the
 * same size. */
static pslite_status set_or_check_size(struct pending_piece *piece,
                                       const struct chunked_request *chunked, size_t size,
                                       struct error *error) {
  if (piece->buffer)
    return size == piece->sum.size ? PSLITE_OK : refuse_mismatch(piece, chunked, "size", error);
  const struct type_loops *type = type_of(piece->server, &piece->command);
  if (size > MAX_PIECE_SIZE || (piece->command.kind == KIND_REDUCE && size % type->size))
    return refuse_malformed(chunked, error);
  piece->buffer =
      sum_buffer_take(piece->buffers, size * addend_widening(ADDEND_PARTIAL_SUM, type), error);
  if (!piece->buffer)
    return PSLITE_NO_MEMORY;
  sum_init(&piece->sum, piece->server->loops, type, divisor_of(piece->server, &piece->command),
           size, piece->buffer->bytes);
  return PSLITE_OK;
}

/* Whether the request is of the stage that the piece has reached. */
static bool is_due(const struct pending_piece *piece, const struct piece_command *command,
                   int worker) {
  if (command->is_exchange != piece->command.is_exchange)
    return false;
  if (command->stage == STAGE_RESULT || piece->state == PIECE_AWAITS_RESULT)
    return command->stage == STAGE_RESULT && piece->state == PIECE_AWAITS_RESULT &&
           worker == piece->leader;
  if (command->stage == STAGE_FINAL || piece->command.stage == STAGE_FINAL)
    return command->stage == piece->command.stage;
  return command->other_workers == piece->command.other_workers &&
         (command->stage == STAGE_MEMBER || piece->leader < 0);
}

pslite_status piece_join(struct pending_piece *piece, struct chunked_request *chunked,
                         struct error *error) {
  const pslite_request *request = chunked->request;
  struct piece_command command = command_of(chunked);
  if (piece->requests[request->worker])
    return FAIL(error, PSLITE_INVALID,
                "worker %d has two groups for one application. Open only one", request->worker);
  piece->requests[request->worker] = chunked;
  chunked->piece = piece;
  if (compare_calls(piece, chunked, error) != PSLITE_OK)
    return refuse_mismatch(piece, chunked, error->text, error);
  if (!is_due(piece, &command, request->worker))
    return refuse_malformed(chunked, error);
  if (command.stage == STAGE_LEADER)
    piece->leader = request->worker;
  /* A leader does not say how large an answer it expects, and a result may be empty. */
  bool is_unsized =
      command.stage >= STAGE_LEADER && command.kind == KIND_BROADCAST && !request->values_size;
  if (command.is_relay)
    is_unsized = request->worker != command.root && !request->pull_size;
  if (command.block_shift || is_unsized)
    return PSLITE_OK;
  size_t size = addend_of(&command) == ADDEND_PARTIAL_SUM
                    ? request->pull_size
                    : max_size(request->values_size, request->pull_size);
  return set_or_check_size(piece, chunked, size, error);
}

/* ---- Summing ---- */

/* Adds a chunk of a request's values to the piece. Packed values must be passed all at once. */
static pslite_status add_values(const struct chunked_request *chunked, size_t offset,
                                const char *bytes, size_t size, struct error *error) {
  struct pending_piece *piece = chunked->piece;
  struct piece_command command = command_of(chunked);
  enum addend addend = addend_of(&command);
  if (command.kind == KIND_BROADCAST || command.stage == STAGE_RESULT) {
    memcpy(piece->buffer->bytes + offset, bytes, size);
    piece->sum.filled = offset + size;
    return PSLITE_OK;
  }
  if (!command.block_shift) {
    sum_add(&piece->sum, addend, offset, bytes, size);
    return PSLITE_OK;
  }
  struct blocks blocks;
  const char *set =
      blocks_read(&blocks, (size_t)32 << command.block_shift,
                  addend_widening(addend, type_of(piece->server, &command)), bytes, size);
  pslite_status status = set ? set_or_check_size(piece, chunked, blocks.size, error)
                             : refuse_malformed(chunked, error);
  if (status != PSLITE_OK)
    return status;
  if (piece->sum.has_blocks && piece->sum.any.block_size != blocks.block_size)
    return refuse_mismatch(piece, chunked, "block size", error);
  sum_add_blocks(&piece->sum, addend, &blocks, set);
  return PSLITE_OK;
}

static bool adds_in_rank_order(const struct pending_piece *piece) {
  return has_fixed_order(piece->server) && piece->command.kind == KIND_REDUCE;
}

/* A chunk cannot be added at once if a lower rank must be added first, or if it is only a part of a
 * packed piece. */
static bool must_save(const struct chunked_request *chunked, size_t size) {
  return chunked->saved_values ||
         (adds_in_rank_order(chunked->piece) &&
          chunked->piece->added_count != chunked->request->worker) ||
         (command_of(chunked).block_shift && size != chunked->request->values_size);
}

pslite_status piece_take_chunk(struct chunked_request *chunked, size_t offset, const void *bytes,
                               size_t size, struct error *error) {
  if (!must_save(chunked, size))
    return add_values(chunked, offset, bytes, size, error);
  chunked_save(chunked, offset, bytes, size);
  return failure_report(&chunked->refusal, error);
}

/* Counts a request that has arrived, and adds its saved values. In fixed order, it does that for
 * each request whose turn has now come. */
static pslite_status add_arrived(struct pending_piece *piece, struct chunked_request *chunked,
                                 struct error *error) {
  bool in_rank_order = adds_in_rank_order(piece);
  if (in_rank_order)
    chunked = piece->requests[piece->added_count];
  pslite_status status = PSLITE_OK;
  while (status == PSLITE_OK && chunked && chunked->has_arrived) {
    struct piece_command command = command_of(chunked);
    if (chunked->saved_values)
      status = add_values(chunked, 0, chunked->saved_values, chunked->request->values_size, error);
    piece->added_count +=
        command.stage == STAGE_FINAL && !command.is_relay ? 1 + command.other_workers : 1;
    chunked = in_rank_order && piece->added_count < piece->server->worker_count
                  ? piece->requests[piece->added_count]
                  : NULL;
  }
  return status;
}

/* ---- Answering ---- */

static void answer(pslite_request *request, struct sum_buffer *buffer, size_t size) {
  if (!(request->operation & PSLITE_PULL)) {
    (void)pslite_reply(request, NULL);
    return;
  }
  atomic_fetch_add(&buffer->references, 1);
  pslite_answer sum = {.struct_size = sizeof sum,
                       .values = buffer->bytes,
                       .values_size = size,
                       .released = sum_buffer_release,
                       .context = buffer};
  if (pslite_reply(request, &sum) != PSLITE_OK)
    sum_buffer_release(buffer);
}

/* Answers the requests of the ranks from `first` up to `end` with the finished sum. A packed
 * request gets a packed answer. */
static pslite_status answer_ranks(struct pending_piece *piece, int first, int end,
                                  enum addend result, struct error *error) {
  size_t dense_size = piece->sum.filled * addend_widening(result, piece->sum.type);
  size_t packed_size = sum_packed_size(&piece->sum, result);
  struct sum_buffer *packed =
      packed_size ? sum_buffer_take(piece->buffers, packed_size, error) : NULL;
  if (packed_size && !packed)
    return PSLITE_NO_MEMORY;
  if (packed)
    sum_pack(&piece->sum, result, packed->bytes);
  for (int rank = first; rank < end; rank++) {
    struct chunked_request *chunked = piece->requests[rank];
    if (!chunked)
      continue;
    if (packed && command_of(chunked).block_shift)
      answer(chunked->request, packed, packed_size);
    else
      answer(chunked->request, piece->buffer, dense_size);
    chunked_free(chunked);
    piece->requests[rank] = NULL;
  }
  sum_buffer_release(packed);
  return PSLITE_OK;
}

static pslite_status answer_workers(struct pending_piece *piece, struct error *error) {
  if (piece->sum.overflow.lacks_memory)
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  if (piece->command.kind == KIND_BROADCAST && piece->sum.filled != piece->sum.size)
    return FAIL(error, PSLITE_INVALID, "no worker is the root of the broadcast");
  if (piece->state == PIECE_AWAITS_RESULT)
    sum_adopt_result(&piece->sum);
  else if (piece->command.kind == KIND_REDUCE)
    sum_finish(&piece->sum, ADDEND_NUMBERS);
  piece->state = PIECE_ANSWERED;
  return answer_ranks(piece, 0, piece->server->worker_count, ADDEND_NUMBERS, error);
}

/* The result will overwrite the partial sum. That is safe, because the leader sends the result only
 * after it has read all of this answer. */
static pslite_status answer_leader(struct pending_piece *piece, struct error *error) {
  if (piece->sum.overflow.is_scaled || piece->sum.overflow.lacks_memory) {
    piece_reject(piece, DECLINED_ONCE, "the partial sum has overflowed");
    return PSLITE_OK;
  }
  sum_finish(&piece->sum, ADDEND_PARTIAL_SUM);
  piece->state = PIECE_AWAITS_RESULT;
  return answer_ranks(piece, piece->leader, piece->leader + 1, ADDEND_PARTIAL_SUM, error);
}

pslite_status piece_take_request(struct chunked_request *chunked, struct error *error) {
  struct pending_piece *piece = chunked->piece;
  chunked->has_arrived = true;
  if (piece->state == PIECE_AWAITS_RESULT)
    return answer_workers(piece, error);
  bool is_final = piece->command.stage == STAGE_FINAL;
  int expected = is_final && !piece->command.is_relay ? piece->server->worker_count
                                                      : 1 + piece->command.other_workers;
  pslite_status status = add_arrived(piece, chunked, error);
  if (status != PSLITE_OK || piece->added_count < expected)
    return status;
  if (piece->added_count > expected || !piece->buffer || (!is_final && piece->leader < 0))
    return refuse_malformed(chunked, error);
  return is_final ? answer_workers(piece, error) : answer_leader(piece, error);
}
