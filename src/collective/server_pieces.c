/* The pieces of all-reduces and broadcasts that a server has not answered yet. This file finds each
 * request's piece, and fails the pieces whose calls can no longer complete. server_piece.c does the
 * work on one piece. */
#include "base/hash_table.h"
#include "collective/server_failed_calls.h"
#include "collective/server_piece.h"

#include <stdlib.h>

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

static struct thread_pieces *lock_thread(struct pieces *pieces,
                                         const struct chunked_request *chunked) {
  struct thread_pieces *thread = &pieces->threads[thread_of(chunked->request)];
  pthread_mutex_lock(&thread->lock);
  return thread;
}

static void remove_piece(struct pending_piece *piece) {
  hash_table_remove(&piece->thread->by_key, piece->table_key);
  list_remove(&piece->entry);
  piece_free(piece);
}

/* ---- Failing ---- */

/* Fails with the reason if the call can never complete. */
static pslite_status check_call(struct pieces *pieces, uint64_t id, struct error *error) {
  pslite_status status = membership_check(pieces->server->node, epoch_of(id), error);
  return status == PSLITE_OK ? failed_calls_check(&pieces->failed_calls, id, error) : status;
}

/* The workers of other hosts may have finished before a relay. */
static pslite_status check_relay(struct pieces *pieces, uint64_t id, struct error *error) {
  pslite_node *node = pieces->server->node;
  pslite_status status = membership_check(node, epoch_of(id), error);
  struct worker_summary workers = cluster_summarize_workers(node->cluster);
  if (status == PSLITE_FINISHED && workers.lost < 0 && workers.epoch <= epoch_of(id))
    status = PSLITE_OK;
  return status == PSLITE_OK ? failed_calls_check(&pieces->failed_calls, id, error) : status;
}

/* Whether the shard map no longer brings such a piece to this server. */
static bool has_moved(const struct summing_server *server, uint64_t key, enum piece_stage stage) {
  const struct shard_map *map = server->keeper ? keeper_map(server->keeper) : NULL;
  return map && UNLIKELY(map->epoch) &&
         (stage != STAGE_FINAL ||
          map->servers[piece_shard(key, map->shard_count)] != (uint32_t)server->loss.server_rank);
}

/* Once a leader has the partial sum, the workers of other hosts may complete the call and finish.
 */
static pslite_status check_piece(struct pieces *pieces, const struct pending_piece *piece,
                                 struct error *error) {
  if (piece->command.is_relay)
    return check_relay(pieces, piece->id, error);
  if (piece->state != PIECE_AWAITS_RESULT)
    return check_call(pieces, piece->id, error);
  pslite_status status =
      membership_check_worker(pieces->server->node, epoch_of(piece->id), piece->leader, error);
  return status == PSLITE_OK ? failed_calls_check(&pieces->failed_calls, piece->id, error) : status;
}

/* Records that the call has failed with `status` and the message in `error`. If the call had failed
 * before, or a worker is missing, that cause replaces both. Returns the status that the workers
 * should get. The record is needed even when a worker is missing, because check_piece may not ask.
 */
static pslite_status fail_call(struct pieces *pieces, uint64_t id, pslite_status status,
                               struct error *error) {
  struct error ignored;
  bool is_recorded = failed_calls_check(&pieces->failed_calls, id, &ignored) != PSLITE_OK;
  pslite_status earlier = check_call(pieces, id, error);
  if (earlier != PSLITE_OK)
    status = earlier;
  if (!is_recorded)
    failed_calls_add(&pieces->failed_calls, id, status, error->text);
  return status;
}

/* Rejects the piece's requests, and frees the piece. The workers then abort the call, which fails
 * its other pieces. */
static void fail_piece(struct pieces *pieces, struct pending_piece *piece, pslite_status status,
                       struct error *error) {
  status = fail_call(pieces, piece->id, status, error);
  piece_reject(piece, status, error->text);
  remove_piece(piece);
}

/* No worker has been answered, so each still has its values, and sends them to the new owner. */
static void return_piece(struct pending_piece *piece) {
  piece_reject(piece, piece->state == PIECE_AWAITS_RESULT ? STATUS_ANSWER_MOVED : STATUS_MOVED,
               "the shard map has changed");
  remove_piece(piece);
}

void pieces_recheck(struct pieces *pieces) {
  struct error error;
  for (size_t i = 0; i < MAX_SERVER_THREADS; i++) {
    pthread_mutex_lock(&pieces->threads[i].lock);
    LIST_EACH (entry, &pieces->threads[i].all) {
      struct pending_piece *piece = CONTAINER_OF(entry, struct pending_piece, entry);
      pslite_status status = check_piece(pieces, piece, &error);
      if (status != PSLITE_OK)
        fail_piece(pieces, piece, status, &error);
      else if (has_moved(pieces->server, piece->key, piece->command.stage))
        return_piece(piece);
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

/* ---- Serving ---- */

/* Finds the request's piece, or creates it. */
static pslite_status find_piece(struct pieces *pieces, struct thread_pieces *thread,
                                const struct chunked_request *chunked, struct pending_piece **found,
                                struct error *error) {
  uint64_t key = chunked->request->keys[0], id = call_id_of(chunked->request);
  struct piece_command command = command_of(chunked);
  if (has_moved(pieces->server, key, command.stage))
    return FAIL(error, STATUS_MOVED, "the shard map has changed");
  /* Several hosts may relay one piece. Each gets a key of a call that is far from the present. */
  uint64_t table_key = command.is_relay ? key + (uint64_t)(command.root + 1) * KEY_HASH_MIXER : key;
  struct pending_piece **known = hash_table_find(&thread->by_key, table_key);
  if (known && (*known)->id == id) {
    *found = *known;
    return PSLITE_OK;
  }
  pslite_status status = (command.is_relay ? check_relay : check_call)(pieces, id, error);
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
  struct pending_piece *piece = piece_create(pieces->server, &pieces->buffers, chunked);
  if (!piece || !hash_table_put(&thread->by_key, table_key, &piece)) {
    free(piece);
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  }
  piece->thread = thread;
  piece->id = id;
  piece->key = key;
  piece->table_key = table_key;
  list_append(&thread->all, &piece->entry);
  *found = piece;
  return PSLITE_OK;
}

static void begin(struct summing_server *server, struct chunked_request *chunked) {
  struct pieces *pieces = server->pieces;
  struct thread_pieces *thread = lock_thread(pieces, chunked);
  struct pending_piece *piece = NULL;
  struct error error;
  pslite_status status = piece_check_request(server, chunked, &error);
  if (status == PSLITE_OK)
    status = find_piece(pieces, thread, chunked, &piece, &error);
  if (status == PSLITE_OK)
    status = piece_join(piece, chunked, &error);
  if (status != PSLITE_OK) {
    failure_record(&chunked->refusal, status, error.text);
    if (piece)
      fail_piece(pieces, piece, status, &error);
  }
  pthread_mutex_unlock(&thread->lock);
}

static void take_chunk(struct summing_server *server, struct chunked_request *chunked,
                       size_t offset, const void *bytes, size_t size) {
  struct thread_pieces *thread = lock_thread(server->pieces, chunked);
  struct error error;
  pslite_status status =
      chunked->piece ? piece_take_chunk(chunked, offset, bytes, size, &error) : PSLITE_OK;
  if (status != PSLITE_OK)
    fail_piece(server->pieces, chunked->piece, status, &error);
  pthread_mutex_unlock(&thread->lock);
}

static void arrived(struct summing_server *server, struct chunked_request *chunked) {
  struct thread_pieces *thread = lock_thread(server->pieces, chunked);
  struct pending_piece *piece = chunked->piece;
  if (piece) {
    struct error error;
    pslite_status status = piece_take_request(chunked, &error);
    if (status != PSLITE_OK)
      fail_piece(server->pieces, piece, status, &error);
    else if (piece->state == PIECE_ANSWERED)
      remove_piece(piece);
  } else {
    chunked_reject(chunked);
  }
  pthread_mutex_unlock(&thread->lock);
}

static void abandoned(struct summing_server *server, struct chunked_request *chunked,
                      struct error *error) {
  struct thread_pieces *thread = lock_thread(server->pieces, chunked);
  pslite_status status = may_be_superseded(server) ? PSLITE_PEER_LOST : PSLITE_LINK_BROKEN;
  if (chunked->piece)
    fail_piece(server->pieces, chunked->piece, status, error);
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
      remove_piece(piece);
    }
    hash_table_clear(&pieces->threads[i].by_key);
    pthread_mutex_destroy(&pieces->threads[i].lock);
  }
  failed_calls_destroy(&pieces->failed_calls);
  sum_buffer_pool_destroy(&pieces->buffers);
  free(pieces);
}
