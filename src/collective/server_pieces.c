/* The server's side of all-reduce and broadcast. A piece is pending from the first byte that any
 * worker sends for it, until the last worker's request has arrived. The server then answers all
 * workers from one buffer. */
#include "base/hash_table.h"
#include "collective/server.h"
#include "collective/server_buffers.h"
#include "collective/server_failed_calls.h"
#include "reduce/sum.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct pending_piece {
  struct thread_pieces *thread;
  struct list entry;
  uint64_t id, key;
  /* What `first_worker` sent. The other workers must agree, except on `block_shift`. */
  union piece_command command;
  uint64_t tensor_size;
  int first_worker;
  /* How many workers' values are in the sum. In fixed order, this is also the next rank to add. */
  int added_count;
  struct sum_buffer *buffer; /* NULL until the piece's size is known */
  struct sum sum;
  struct chunked_request *requests[]; /* indexed by rank */
};

/* The unanswered pieces of one of the server's threads. */
struct thread_pieces {
  pthread_mutex_t lock;     /* guards the pieces and their requests */
  struct hash_table by_key; /* holds a pointer to each piece */
  struct list all;          /* allows a walk that removes pieces */
};

struct pieces {
  struct summing_server *server;
  struct sum_buffer_pool buffers;
  struct thread_pieces threads[MAX_SERVER_THREADS];
  struct failed_calls failed_calls;
};

static union piece_command command_of(const struct chunked_request *chunked) {
  return (union piece_command){chunked->request->command};
}

static struct thread_pieces *lock_thread(struct pieces *pieces,
                                         const struct chunked_request *chunked) {
  struct thread_pieces *thread = &pieces->threads[thread_of(chunked->request)];
  pthread_mutex_lock(&thread->lock);
  return thread;
}

static void free_piece(struct pending_piece *piece) {
  hash_table_remove(&piece->thread->by_key, piece->key);
  list_remove(&piece->entry);
  if (piece->buffer)
    sum_destroy(&piece->sum);
  sum_buffer_release(piece->buffer);
  free(piece);
}

/* ---- Failing ---- */

/* Fails with the reason if the call can never complete. */
static pslite_status check_call(struct pieces *pieces, uint64_t id, struct error *error) {
  pslite_status status = membership_check(pieces->server->node, epoch_of(id), error);
  return status == PSLITE_OK ? failed_calls_check(&pieces->failed_calls, id, error) : status;
}

/* Records that the call has failed with `status` and the message in `error`. If the call had failed
 * before, that first failure replaces both. Returns the status that the workers should get. */
static pslite_status fail_call(struct pieces *pieces, uint64_t id, pslite_status status,
                               struct error *error) {
  pslite_status earlier = check_call(pieces, id, error);
  if (earlier != PSLITE_OK)
    return earlier;
  failed_calls_add(&pieces->failed_calls, id, status, error->text);
  return status;
}

/* Rejects the piece's requests, and frees the piece. The workers then abort the call, which fails
 * its other pieces. */
static void fail_piece(struct pieces *pieces, struct pending_piece *piece, pslite_status status,
                       struct error *error) {
  status = fail_call(pieces, piece->id, status, error);
  for (int rank = 0; rank < pieces->server->worker_count; rank++) {
    struct chunked_request *chunked = piece->requests[rank];
    if (!chunked)
      continue;
    failure_record(&chunked->refusal, status, error->text);
    chunked->piece = NULL;
    if (chunked->has_arrived)
      chunked_reject(chunked);
  }
  free_piece(piece);
}

void pieces_recheck(struct pieces *pieces) {
  struct error error;
  for (size_t i = 0; i < MAX_SERVER_THREADS; i++) {
    pthread_mutex_lock(&pieces->threads[i].lock);
    LIST_EACH (entry, &pieces->threads[i].all) {
      struct pending_piece *piece = CONTAINER_OF(entry, struct pending_piece, entry);
      pslite_status status = check_call(pieces, piece->id, &error);
      if (status != PSLITE_OK)
        fail_piece(pieces, piece, status, &error);
    }
    pthread_mutex_unlock(&pieces->threads[i].lock);
  }
}

static void save_chunk(struct summing_server *server, struct chunked_request *chunked,
                       size_t offset, const void *bytes, size_t size) {
  (void)server;
  chunked_save(chunked, offset, bytes, size);
}

static void abort_call(struct summing_server *server, struct chunked_request *chunked) {
  struct pieces *pieces = server->pieces;
  uint64_t id = call_id_of(chunked->request);
  struct error error;
  fail_call(pieces, id, chunked_read_abort(chunked, &error), &error);
  if (command_of(chunked).kind == KIND_ABORT_UP_TO)
    failed_calls_add_earlier(&pieces->failed_calls, id);
  pieces_recheck(pieces);
  (void)pslite_reply(chunked->request, NULL);
  chunked_free(chunked);
}

const struct request_ops abort_ops = {.chunk = save_chunk, .arrived = abort_call};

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
static pslite_status compare_calls(const struct pieces *pieces, struct pending_piece *piece,
                                   const struct chunked_request *chunked, struct error *error) {
  static const char *const rules[] = {"sum", "average"};
  const struct type_loops *types = pieces->server->loops->types;
  union piece_command first = piece->command, second = command_of(chunked);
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

/* The first worker to give the size of the piece allocates its buffer. The others must give the
 * same size. */
static pslite_status set_or_check_size(struct pieces *pieces, struct pending_piece *piece,
                                       const struct chunked_request *chunked, size_t size,
                                       struct error *error) {
  if (piece->buffer)
    return size == piece->sum.size ? PSLITE_OK : refuse_mismatch(piece, chunked, "size", error);
  uint64_t divisor = piece->command.averages ? (uint64_t)pieces->server->worker_count : 1;
  const struct type_loops *type =
      sum_choose_loops(pieces->server->loops, (pslite_type)piece->command.type, divisor);
  if (size > MAX_PIECE_SIZE || (piece->command.kind == KIND_REDUCE && size % type->size))
    return refuse_malformed(chunked, error);
  piece->buffer = sum_buffer_take(&pieces->buffers, size * (type->sum_size / type->size), error);
  if (!piece->buffer)
    return PSLITE_NO_MEMORY;
  sum_init(&piece->sum, type, divisor, size, piece->buffer->bytes);
  return PSLITE_OK;
}

/* Adds the request to the piece, and checks that the worker's call agrees with the earlier ones. */
static pslite_status join_piece(struct pieces *pieces, struct pending_piece *piece,
                                struct chunked_request *chunked, struct error *error) {
  const pslite_request *request = chunked->request;
  if (piece->requests[request->worker])
    return FAIL(error, PSLITE_INVALID,
                "worker %d has two groups for one application. Open only one", request->worker);
  piece->requests[request->worker] = chunked;
  chunked->piece = piece;
  if (compare_calls(pieces, piece, chunked, error) != PSLITE_OK)
    return refuse_mismatch(piece, chunked, error->text, error);
  if (command_of(chunked).block_shift)
    return PSLITE_OK;
  return set_or_check_size(pieces, piece, chunked,
                           max_size(request->values_size, request->pull_size), error);
}

/* Finds the request's piece, or creates it. */
static pslite_status find_piece(struct pieces *pieces, struct thread_pieces *thread,
                                const struct chunked_request *chunked, struct pending_piece **found,
                                struct error *error) {
  uint64_t key = chunked->request->keys[0], id = call_id_of(chunked->request);
  struct pending_piece **known = hash_table_find(&thread->by_key, key);
  if (known && (*known)->id == id) {
    *found = *known;
    return PSLITE_OK;
  }
  pslite_status status = check_call(pieces, id, error);
  if (status != PSLITE_OK)
    return status;
  /* The same key in two epochs shows that a worker has been replaced, perhaps before this server
   * has been told. The older group's call cannot complete. */
  if (known) {
    status = membership_refuse_old_group(error);
    if (id < (*known)->id)
      return status;
    fail_piece(pieces, *known, status, error);
  }
  size_t requests_size = (size_t)pieces->server->worker_count * sizeof(struct chunked_request *);
  struct pending_piece *piece = malloc(sizeof *piece + requests_size);
  if (!piece || !hash_table_put(&thread->by_key, key, &piece)) {
    free(piece);
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  }
  piece->thread = thread;
  piece->id = id;
  piece->key = key;
  piece->command = command_of(chunked);
  piece->first_worker = chunked->request->worker;
  piece->tensor_size = low_bits(chunked->request->tag, NUMBER_BITS);
  piece->added_count = 0;
  piece->buffer = NULL;
  memset(piece->requests, 0, requests_size);
  list_append(&thread->all, &piece->entry);
  *found = piece;
  return PSLITE_OK;
}

static bool is_well_formed(const struct chunked_request *chunked) {
  const pslite_request *request = chunked->request;
  union piece_command command = command_of(chunked);
  if (request->key_count != 1 || command.type >= TYPE_COUNT)
    return false;
  if (command.kind == KIND_BROADCAST)
    return !command.block_shift;
  return command.kind == KIND_REDUCE && request->operation == (PSLITE_PUSH | PSLITE_PULL) &&
         (command.block_shift ? request->values_size : request->values_size == request->pull_size);
}

static void begin(struct summing_server *server, struct chunked_request *chunked) {
  struct pieces *pieces = server->pieces;
  struct thread_pieces *thread = lock_thread(pieces, chunked);
  struct pending_piece *piece = NULL;
  struct error error;
  pslite_status status = is_well_formed(chunked)
                             ? find_piece(pieces, thread, chunked, &piece, &error)
                             : refuse_malformed(chunked, &error);
  if (status == PSLITE_OK)
    status = join_piece(pieces, piece, chunked, &error);
  if (status != PSLITE_OK) {
    failure_record(&chunked->refusal, status, error.text);
    if (piece)
      fail_piece(pieces, piece, status, &error);
  }
  pthread_mutex_unlock(&thread->lock);
}

/* ---- Summing ---- */

/* Adds a chunk of a worker's values to the piece. Packed values must be passed all at once. */
static pslite_status add_values(struct pieces *pieces, const struct chunked_request *chunked,
                                size_t offset, const char *bytes, size_t size,
                                struct error *error) {
  struct pending_piece *piece = chunked->piece;
  union piece_command command = command_of(chunked);
  if (command.kind == KIND_BROADCAST) {
    memcpy(piece->buffer->bytes + offset, bytes, size);
    piece->sum.filled = offset + size;
    return PSLITE_OK;
  }
  if (!command.block_shift) {
    sum_add(&piece->sum, offset, bytes, size);
    return PSLITE_OK;
  }
  struct blocks blocks;
  const char *set = blocks_read(&blocks, (size_t)32 << command.block_shift, bytes, size);
  pslite_status status = set ? set_or_check_size(pieces, piece, chunked, blocks.size, error)
                             : refuse_malformed(chunked, error);
  if (status != PSLITE_OK)
    return status;
  if (piece->sum.has_blocks && piece->sum.any.block_size != blocks.block_size)
    return refuse_mismatch(piece, chunked, "block size", error);
  sum_add_blocks(&piece->sum, &blocks, set);
  return PSLITE_OK;
}

static bool adds_in_rank_order(const struct pieces *pieces, const struct pending_piece *piece) {
  return (pieces->server->options.flags & PSLITE_FIXED_ORDER) && piece->command.kind == KIND_REDUCE;
}

/* A chunk cannot be added at once if a lower rank must be added first, or if it is only a part of a
 * packed piece. */
static bool must_save(const struct pieces *pieces, const struct chunked_request *chunked,
                      size_t size) {
  return chunked->saved_values ||
         (adds_in_rank_order(pieces, chunked->piece) &&
          chunked->piece->added_count != chunked->request->worker) ||
         (command_of(chunked).block_shift && size != chunked->request->values_size);
}

static void take_chunk(struct summing_server *server, struct chunked_request *chunked,
                       size_t offset, const void *bytes, size_t size) {
  struct pieces *pieces = server->pieces;
  struct thread_pieces *thread = lock_thread(pieces, chunked);
  if (chunked->piece) {
    struct error error;
    pslite_status status;
    if (must_save(pieces, chunked, size)) {
      chunked_save(chunked, offset, bytes, size);
      status = failure_report(&chunked->refusal, &error);
    } else {
      status = add_values(pieces, chunked, offset, bytes, size, &error);
    }
    if (status != PSLITE_OK)
      fail_piece(pieces, chunked->piece, status, &error);
  }
  pthread_mutex_unlock(&thread->lock);
}

/* Counts a request that has arrived, and adds its saved values. In fixed order, it does that for
 * each request whose turn has now come. */
static pslite_status add_arrived(struct pieces *pieces, struct pending_piece *piece,
                                 struct chunked_request *chunked, struct error *error) {
  bool in_rank_order = adds_in_rank_order(pieces, piece);
  if (in_rank_order)
    chunked = piece->requests[piece->added_count];
  pslite_status status = PSLITE_OK;
  while (status == PSLITE_OK && chunked && chunked->has_arrived) {
    if (chunked->saved_values)
      status = add_values(pieces, chunked, 0, chunked->saved_values, chunked->request->values_size,
                          error);
    piece->added_count++;
    chunked = in_rank_order && piece->added_count < pieces->server->worker_count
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

/* Finishes the sum, answers every worker, and frees the piece. A failure leaves the piece to the
 * caller. */
static pslite_status answer_workers(struct pieces *pieces, struct pending_piece *piece,
                                    struct error *error) {
  size_t packed_size = 0;
  if (piece->sum.overflow.lacks_memory)
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  if (piece->command.kind == KIND_REDUCE)
    packed_size = sum_finish(&piece->sum);
  else if (piece->sum.filled != piece->sum.size)
    return FAIL(error, PSLITE_INVALID, "no worker is the root of the broadcast");
  struct sum_buffer *packed =
      packed_size ? sum_buffer_take(&pieces->buffers, packed_size, error) : NULL;
  if (packed_size && !packed)
    return PSLITE_NO_MEMORY;
  if (packed)
    sum_pack(&piece->sum, packed->bytes);
  for (int rank = 0; rank < pieces->server->worker_count; rank++) {
    struct chunked_request *chunked = piece->requests[rank];
    if (packed && command_of(chunked).block_shift)
      answer(chunked->request, packed, packed_size);
    else
      answer(chunked->request, piece->buffer, piece->sum.size);
    chunked_free(chunked);
  }
  sum_buffer_release(packed);
  free_piece(piece);
  return PSLITE_OK;
}

static void arrived(struct summing_server *server, struct chunked_request *chunked) {
  struct pieces *pieces = server->pieces;
  struct thread_pieces *thread = lock_thread(pieces, chunked);
  struct pending_piece *piece = chunked->piece;
  if (piece) {
    struct error error;
    chunked->has_arrived = true;
    pslite_status status = add_arrived(pieces, piece, chunked, &error);
    if (status == PSLITE_OK && piece->added_count == pieces->server->worker_count)
      status = answer_workers(pieces, piece, &error);
    if (status != PSLITE_OK)
      fail_piece(pieces, piece, status, &error);
  } else {
    chunked_reject(chunked);
  }
  pthread_mutex_unlock(&thread->lock);
}

static void abandoned(struct summing_server *server, struct chunked_request *chunked,
                      struct error *error) {
  struct thread_pieces *thread = lock_thread(server->pieces, chunked);
  if (chunked->piece)
    fail_piece(server->pieces, chunked->piece, PSLITE_LINK_BROKEN, error);
  pthread_mutex_unlock(&thread->lock);
}

const struct request_ops piece_ops = {begin, take_chunk, arrived, abandoned};

struct pieces *pieces_create(struct summing_server *server) {
  struct pieces *pieces = calloc(1, sizeof *pieces);
  if (!pieces)
    return NULL;
  pieces->server = server;
  sum_buffer_pool_init(&pieces->buffers, server->node);
  failed_calls_init(&pieces->failed_calls, server->loss.server_rank);
  for (size_t i = 0; i < MAX_SERVER_THREADS; i++) {
    pthread_mutex_init(&pieces->threads[i].lock, NULL);
    pieces->threads[i].by_key = HASH_TABLE_OF(struct pending_piece *);
    list_init(&pieces->threads[i].all);
  }
  return pieces;
}

void pieces_destroy(struct pieces *pieces) {
  if (!pieces)
    return;
  for (size_t i = 0; i < MAX_SERVER_THREADS; i++) {
    LIST_EACH (entry, &pieces->threads[i].all) {
      struct pending_piece *piece = CONTAINER_OF(entry, struct pending_piece, entry);
      for (int rank = 0; rank < pieces->server->worker_count; rank++)
        if (piece->requests[rank])
          chunked_free(piece->requests[rank]);
      free_piece(piece);
    }
    hash_table_clear(&pieces->threads[i].by_key);
    pthread_mutex_destroy(&pieces->threads[i].lock);
  }
  failed_calls_destroy(&pieces->failed_calls);
  sum_buffer_pool_destroy(&pieces->buffers);
  free(pieces);
}
