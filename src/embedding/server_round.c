/* The server's side of a table's rounds, as protocol.h describes them. One round is open at a time.
 * The gradients of the shares are summed as they arrive. */
#include "base/text.h"
#include "embedding/server.h"
#include "memory/memory.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define STEP_FIX                                                                                   \
  ".\n  If a worker has skipped a round, let all workers call pslite_barrier (node.barrier() in "  \
  "Python) before the next one"

/* protocol.h describes both parts. */
struct round_id {
  uint64_t number;
  uint32_t restart_count;
};

enum share_stage { SHARE_ARRIVING, SHARE_READY, SHARE_COMMITTED };

struct table_share {
  enum share_stage stage;
  pslite_request *waiting; /* the worker's TABLE_READY or TABLE_COMMIT, until it is answered */
  bool is_behind;          /* the worker's latest share came after its round had ended */
};

enum table_round_stage {
  TABLE_ROUND_NONE_YET,
  TABLE_ROUND_OPEN,
  TABLE_ROUND_PREPARED, /* every worker is ready, and there is room for the new rows */
  TABLE_ROUND_MOVED,    /* the map has changed, so the workers will repeat the round */
  TABLE_ROUND_ENDED
};

struct table_round {
  struct hosted_table *table;
  int worker_count;
  pthread_mutex_t lock; /* guards the rest, and is taken before any lock of the store */
  enum table_round_stage stage;
  struct round_id id;     /* of the open round, or else of the latest one */
  struct failure failure; /* of the round that has ended */
  struct row_set sums;

  int ready_count, committed_count;
  int first_ready; /* the worker that the next two come from */
  double lr;
  bool averages;

  /* These are for a prepared round. */
  struct access access;
  struct buffer scratch;
  uint64_t promised;

  struct table_share shares[]; /* indexed by rank */
};

static bool is_same_round(struct round_id a, struct round_id b) {
  return a.number == b.number && a.restart_count == b.restart_count;
}

/* Whether the workers have counted from the start again between two rounds. */
static bool is_counted_anew(struct round_id a, struct round_id b) {
  return (a.number ^ b.number) >> ROUND_COUNT_BITS || a.restart_count != b.restart_count;
}

static bool is_later_round(struct round_id a, struct round_id b) {
  if ((a.number ^ b.number) >> ROUND_COUNT_BITS || a.restart_count == b.restart_count)
    return a.number > b.number;
  return a.restart_count > b.restart_count;
}

static bool is_open(const struct table_round *round) {
  return round->stage == TABLE_ROUND_OPEN || round->stage == TABLE_ROUND_PREPARED;
}

static const struct type_loops *number_loops(const struct row_store *store) {
  return &loops_available(0)->types[store->type->sum_type];
}

/* ---- Ending ---- */

/* The sums keep their memory for the next round, unless they have far more than this one needed. */
static void end_round(struct table_round *round, pslite_status status, const char *message) {
  struct row_store *store = &round->table->store;
  if (round->stage == TABLE_ROUND_PREPARED)
    row_store_give_up(&round->access);
  allowance_settle(store->allowance, round->promised * store->row_cost, 0);
  round->promised = 0;
  memory_put_buffer(round->table->node->memory, &round->scratch);
  size_t kept = 4 * round->sums.count;
  row_set_clear(&round->sums);
  row_set_trim(&round->sums, kept);
  round->stage = status == STATUS_MOVED ? TABLE_ROUND_MOVED : TABLE_ROUND_ENDED;
  round->ready_count = round->committed_count = 0;
  failure_record(&round->failure, status, message);
  for (int rank = 0; rank < round->worker_count; rank++) {
    pslite_request *waiting = round->shares[rank].waiting;
    round->shares[rank] = (struct table_share){.is_behind = round->shares[rank].is_behind};
    if (waiting && status == PSLITE_OK)
      table_answer(waiting, (struct table_reply){0});
    else if (waiting)
      table_reject(waiting, status, message);
  }
}

/* A worker may know of a replacement before this server does. Its round then has a later epoch. */
static pslite_status check_workers(const struct table_round *round, uint64_t id,
                                   struct error *error) {
  struct cluster *cluster = round->table->node->cluster;
  uint64_t epoch = id >> ROUND_COUNT_BITS;
  if (LIKELY(cluster_has_all_workers(cluster, epoch)))
    return PSLITE_OK;
  bool knows_epoch = cluster_epoch(cluster) >= epoch;
  struct worker_summary workers = cluster_summarize_workers(cluster);
  if (workers.finished >= 0)
    return FAIL(error, PSLITE_FINISHED,
                "worker %d has finished, but every worker must take part in every round",
                workers.finished);
  if (workers.epoch > epoch)
    return FAIL(error, PSLITE_PEER_LOST,
                "a worker was lost and has been replaced. Meet it at a barrier before the next "
                "round");
  return knows_epoch && workers.lost >= 0
             ? FAIL(error, PSLITE_PEER_LOST,
                    "worker %d was lost, but every worker must take part in a round", workers.lost)
             : PSLITE_OK;
}

void table_round_recheck(struct table_round *round) {
  struct error error;
  pthread_mutex_lock(&round->lock);
  pslite_status status =
      is_open(round) ? check_workers(round, round->id.number, &error) : PSLITE_OK;
  if (status != PSLITE_OK)
    end_round(round, status, error.text);
  pthread_mutex_unlock(&round->lock);
}

void table_round_note_map(struct table_round *round) {
  pthread_mutex_lock(&round->lock);
  if (is_open(round))
    end_round(round, STATUS_MOVED, MOVED_TEXT);
  pthread_mutex_unlock(&round->lock);
}

/* Appends `start` and the other workers that the round lacks, of those that are behind or of those
 * that are not. It appends nothing if there are none. */
static void name_awaited(const struct table_round *round, int worker, bool is_behind,
                         const char *start, struct error *error) {
  enum share_stage awaited = round->stage == TABLE_ROUND_OPEN ? SHARE_READY : SHARE_COMMITTED;
  int named = 0;
  for (int rank = 0; rank < round->worker_count; rank++) {
    const struct table_share *share = &round->shares[rank];
    if (rank != worker && share->stage < awaited && share->is_behind == is_behind && named++ < 8)
      text_append(error->text, sizeof error->text, "%s worker %d", named == 1 ? start : ",", rank);
  }
  if (named > 8)
    text_append(error->text, sizeof error->text, " and %d more", named - 8);
}

static pslite_status explain_abort(const struct table_round *round, int worker,
                                   struct error *error) {
  error_set(error, "worker %d gave up the round", worker);
  name_awaited(round, worker, false,
               round->stage == TABLE_ROUND_OPEN
                   ? ", which was waiting for"
                   : ", which had every share but no confirmation from",
               error);
  name_awaited(round, worker, true, ". An earlier round got the latest share of", error);
  text_append(error->text, sizeof error->text, STEP_FIX);
  return PSLITE_CANCELLED;
}

/* ---- The steps of a round ---- */

static pslite_status add_share(struct table_round *round, const struct table_message *message,
                               const bool *is_applied, struct error *error) {
  const struct row_store *store = &round->table->store;
  const struct type_loops *numbers = number_loops(store);
  struct row_set *sums = &round->sums;
  size_t count = message->head.id_count;
  pslite_status status = row_set_reserve(sums, sums->count + count, store->allowance, error);
  for (size_t i = 0; i < count && status == PSLITE_OK; i++) {
    if (UNLIKELY(is_applied) && is_applied[shard_of_key(message->ids[i], store->shard_count)])
      continue;
    size_t known = sums->count;
    char *sum = row_set_row(sums, row_set_add(sums, message->ids[i]));
    (sums->count == known ? numbers->add : numbers->set)(sum, message->rows + i * sums->row_size,
                                                         store->declaration.dim);
  }
  return status;
}

static pslite_status note_ready(struct table_round *round, const struct table_message *message,
                                struct error *error) {
  int worker = message->request->worker;
  bool averages = message->head.flags & TABLE_AVERAGES;
  if (!round->ready_count++) {
    round->first_ready = worker;
    round->lr = message->head.lr;
    round->averages = averages;
  }
  if (message->head.lr != round->lr)
    return FAIL(error, PSLITE_INVALID,
                "worker %d has the learning rate %.9g, but worker %d has %.9g. Set the same on "
                "every worker",
                worker, message->head.lr, round->first_ready, round->lr);
  if (averages != round->averages)
    return FAIL(error, PSLITE_INVALID, "worker %d averages the gradients, but worker %d sums them",
                averages ? worker : round->first_ready, averages ? round->first_ready : worker);
  return PSLITE_OK;
}

/* Does every step that can fail, and then answers the workers that have yet to commit. The sums
 * have no ids of shards that have applied the round. */
static pslite_status prepare(struct table_round *round, struct error *error) {
  struct hosted_table *table = round->table;
  size_t count = round->sums.count;
  pslite_status status =
      memory_get_buffer(table->node->memory, access_scratch_size(count), &round->scratch, error);
  round->access = table_access(table, row_set_ids(&round->sums), count, round->scratch.address);
  if (status == PSLITE_OK)
    status = table_find_and_promise(table, &round->access, false, &round->promised, error);
  if (status == PSLITE_OK)
    status = row_store_make_room(&table->store, &round->access, error);
  if (status != PSLITE_OK)
    return status;
  round->stage = TABLE_ROUND_PREPARED;
  for (int rank = 0; rank < round->worker_count; rank++) {
    struct table_share *share = &round->shares[rank];
    if (share->stage == SHARE_READY) {
      table_answer(share->waiting, (struct table_reply){0});
      share->waiting = NULL;
    }
  }
  return PSLITE_OK;
}

static pslite_status apply(struct table_round *round, const struct table_change *change,
                           struct error *error) {
  struct row_store *store = &round->table->store;
  char *sums = round->sums.rows.address;
  if (round->averages)
    number_loops(store)->get(sums, sums, round->sums.count * store->declaration.dim,
                             (uint64_t)round->worker_count);
  round->access.is_skipped = change->is_applied;
  row_store_take_step(store, &round->access, change->message->shards);
  pslite_status status = row_store_apply(
      store, &round->access, &(struct action){ACTION_PUSH, sums, .lr = round->lr}, error);
  table_change_commit(round->table, change, TABLE_PUSH, &round->access);
  row_store_sweep(store, change->message->shards, round->sums.count, false);
  return status;
}

/* Takes a request of the open round. If it sets `*is_kept`, the round answers the request. */
static pslite_status take_request(struct table_round *round, const struct table_change *change,
                                  bool *is_kept, struct error *error) {
  const struct table_message *message = change->message;
  int worker = message->request->worker;
  struct table_share *share = &round->shares[worker];
  bool is_commit = message->command == TABLE_COMMIT;
  if (message->command == TABLE_ABORT)
    return explain_abort(round, worker, error);
  if (is_commit ? share->stage != SHARE_READY || round->stage != TABLE_ROUND_PREPARED
                : share->stage != SHARE_ARRIVING)
    return FAIL(error, PSLITE_INVALID, "worker %d sent the parts of a round out of order", worker);
  if (message->command == TABLE_SHARE)
    return add_share(round, message, change->is_applied, error);
  bool commits = is_commit || (message->head.flags & TABLE_COMMITS);
  *share = (struct table_share){commits ? SHARE_COMMITTED : SHARE_READY, message->request, false};
  *is_kept = true;
  round->committed_count += commits;
  pslite_status status = is_commit ? PSLITE_OK : note_ready(round, message, error);
  if (status == PSLITE_OK && !is_commit && round->ready_count == round->worker_count)
    status = prepare(round, error);
  if (status == PSLITE_OK && round->committed_count == round->worker_count &&
      (status = apply(round, change, error)) == PSLITE_OK)
    end_round(round, PSLITE_OK, "");
  return status;
}

/* A request for a later round opens that round, and fails the one that was open. */
static void open_round(struct table_round *round, struct round_id id, int worker) {
  if (is_open(round)) {
    struct error error;
    error_set(&error, "worker %d has gone on to a later round" STEP_FIX, worker);
    end_round(round, PSLITE_CANCELLED, error.text);
  }
  for (int rank = 0; rank < round->worker_count && is_counted_anew(id, round->id); rank++)
    round->shares[rank].is_behind = false;
  failure_clear(&round->failure);
  round->stage = TABLE_ROUND_OPEN;
  round->id = id;
}

static struct round_id id_of(const struct table_message *message) {
  return (struct round_id){message->head.number, message->head.restart_count};
}

/* A server that has applied the round may since have gained shards that have not. */
static bool may_repeat(const struct table_round *round, const struct table_message *message) {
  return round->stage == TABLE_ROUND_MOVED ||
         (round->stage == TABLE_ROUND_ENDED && round->failure.status == PSLITE_OK &&
          (message->head.flags & TABLE_REPEATS));
}

static pslite_status serve_attempt(struct table_round *round, const struct table_change *change,
                                   struct error *error) {
  const struct table_message *message = change->message;
  struct round_id id = id_of(message);
  int worker = message->request->worker;
  if (round->stage == TABLE_ROUND_NONE_YET || is_later_round(id, round->id) ||
      (is_same_round(id, round->id) && may_repeat(round, message)))
    open_round(round, id, worker);
  bool is_latest = is_same_round(id, round->id), has_ended = !is_latest || !is_open(round);
  bool is_share = message->command == TABLE_SHARE || message->command == TABLE_READY;
  if (is_share)
    round->shares[worker].is_behind = has_ended;
  if (is_latest && has_ended && round->failure.status != PSLITE_OK)
    return FAIL(error, round->failure.status, "%s%s",
                is_share ? "this share came after its round had failed: " : "",
                failure_message(&round->failure));
  pslite_status status = check_workers(round, id.number, error);
  if (has_ended)
    return status != PSLITE_OK ? status
                               : FAIL(error, PSLITE_CANCELLED,
                                      "another worker has gone on to a later round" STEP_FIX);
  bool is_kept = false;
  if (status == PSLITE_OK)
    status = take_request(round, change, &is_kept, error);
  if (status != PSLITE_OK)
    end_round(round, status, error->text);
  else if (!is_kept)
    table_answer(message->request, (struct table_reply){0});
  return is_kept ? PSLITE_OK : status;
}

/* Whenever the workers count from the start again, they are a new client to the keeper. */
static struct change_id change_id_of(const struct table_round *round,
                                     const struct table_message *message) {
  struct round_id id = id_of(message);
  uint64_t client =
      change_client_of_name(SOURCE_TABLE, round->table->source.name,
                            (uint32_t)(id.number >> ROUND_COUNT_BITS) + id.restart_count);
  return (struct change_id){client, id.number, id.number,
                            (message->head.flags & TABLE_REPEATS) ||
                                message->command == TABLE_ABORT};
}

static size_t count_applied(const struct table_change *change) {
  size_t count = 0;
  if (UNLIKELY(change->is_applied))
    EACH_SHARD (number, change->message->shards)
      count += change->is_applied[number];
  return count;
}

/* A server whose shards have all applied the round answers at once, because other workers may have
 * completed it. */
static pslite_status serve_locked(struct table_round *round, const struct table_change *change,
                                  struct error *error) {
  const struct table_message *message = change->message;
  if (keeper_request_epoch(message->request) < table_map(round->table)->epoch)
    return FAIL(error, STATUS_MOVED, MOVED_TEXT);
  size_t count = count_applied(change);
  bool aborts = message->command == TABLE_ABORT;
  if (LIKELY(!count) || (!aborts && count < shard_runs_total(message->shards)))
    return serve_attempt(round, change, error);
  if (aborts && is_open(round) && is_same_round(id_of(message), round->id))
    end_round(round, explain_abort(round, message->request->worker, error), error->text);
  table_answer(message->request, (struct table_reply){.count = aborts ? count : 0});
  return PSLITE_OK;
}

/* Only the request that completes the round needs memory for its rows. */
pslite_status table_round_serve(struct table_round *round, const struct table_message *message,
                                struct error *error) {
  struct table_change change = {.message = message, .id = change_id_of(round, message)};
  pthread_mutex_lock(&round->lock);
  bool may_apply =
      message->command != TABLE_SHARE && round->committed_count + 1 == round->worker_count;
  pslite_status status =
      table_change_open(round->table, &change, may_apply ? round->sums.count : 0, error);
  if (status == PSLITE_OK)
    status = serve_locked(round, &change, error);
  pthread_mutex_unlock(&round->lock);
  table_change_close(round->table, &change);
  return status;
}

struct table_round *table_round_create(struct hosted_table *table) {
  int worker_count = pslite_count(table->node, PSLITE_WORKER);
  struct table_round *round =
      calloc(1, sizeof *round + (size_t)worker_count * sizeof(struct table_share));
  if (!round)
    return NULL;
  round->table = table;
  round->worker_count = worker_count;
  round->sums.row_size = declaration_values_size(&table->store.declaration);
  pthread_mutex_init(&round->lock, NULL);
  return round;
}

void table_round_destroy(struct table_round *round) {
  if (!round)
    return;
  memory_put_buffer(round->table->node->memory, &round->scratch);
  row_set_trim(&round->sums, 0);
  failure_clear(&round->failure);
  pthread_mutex_destroy(&round->lock);
  free(round);
}
