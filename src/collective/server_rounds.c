/* The server's side of rounds. One round is open at a time. A worker's share of the round arrives
 * as one request for each route that its keys take, and one request that says how many keys to
 * expect.
 *
 * If the job has several servers, each answers that last request once it has every worker's whole
 * share. A worker commits when all servers have answered, and does not give up after that. So
 * either all servers apply a round, or none does.
 *
 * An attempt at a round belongs to one shard map, and ends with STATUS_MOVED when the map changes.
 * Some servers may have applied it by then. In the next attempt their shards are left out, and a
 * server that has only such shards answers at once. */
#include "collective/server_round_replicas.h"
#include "table/store_answer.h"
#include "table/store_export.h"
#include "table/store_round.h"

#include <stdlib.h>
#include <string.h>

/* A share goes through these states in order. */
enum share_state {
  SHARE_UNCOUNTED,
  SHARE_COUNTED,
  SHARE_WHOLE,
  SHARE_COMMITTED,
  SHARE_STATE_COUNT
};

struct share {
  enum share_state state;
  struct chunked_request *count_request; /* kept from SHARE_COUNTED until every share is whole */
  uint64_t expected_keys, received_keys;
};

enum round_state { ROUND_NONE_YET, ROUND_OPEN, ROUND_ENDED };

struct rounds {
  struct summing_server *server;
  /* Rises when a round ends, before its sums are cleared. So a thread that holds a store's lock,
   * and finds the generation unchanged, may still add to the sums. */
  atomic_uint_fast64_t generation;
  pthread_mutex_t lock; /* guards the rest, and is taken before the lock of any store */
  enum round_state state;
  uint64_t id;                 /* the id of the open round, or else of the latest one */
  uint64_t map_epoch;          /* of the attempt at that round */
  uint32_t owner_count;        /* in that map */
  enum applied_shards applied; /* by earlier attempts */
  struct round_replicas replicas;
  bool has_followers;     /* while `arrived` holds the lock */
  struct failure failure; /* the failure of the round that ended last, if it failed */
  struct round_count completed;
  size_t store_count; /* no round has used a store beyond this many */
  struct mapped_array update_memory;
  struct list waiting; /* the requests that have arrived; sorted, in fixed order */
  int shares_reached[SHARE_STATE_COUNT]; /* how many shares have reached each state */
  struct share shares[];                 /* indexed by rank */
};

static void change_round_state(struct rounds *rounds, enum round_state state) {
  rounds->state = state;
  if (state == ROUND_ENDED) {
    atomic_fetch_add(&rounds->generation, 1);
    return;
  }
  memset(rounds->shares_reached, 0, sizeof rounds->shares_reached);
  memset(rounds->shares, 0, (size_t)rounds->server->worker_count * sizeof(struct share));
}

static void advance_share(struct rounds *rounds, struct share *share) {
  share->state++;
  rounds->shares_reached[share->state]++;
}

static bool all_reached(const struct rounds *rounds, enum share_state state) {
  return rounds->shares_reached[state] == rounds->server->worker_count;
}

static struct chunked_request *chunked_at(struct list *entry) {
  return CONTAINER_OF(entry, struct chunked_request, entry);
}

static bool has_keys(const struct chunked_request *chunked) {
  return kind_of(chunked->request->command) == KIND_ROUND_KEYS;
}

static bool has_fixed_order(const struct rounds *rounds) {
  return rounds->server->options.flags & PSLITE_FIXED_ORDER;
}

static struct store *store_of(const struct rounds *rounds, const struct chunked_request *chunked) {
  return &rounds->server->stores[thread_of(chunked->request)];
}

/* ---- Ending a round ---- */

/* The count includes the open round already if a server has applied it to other shards. */
static uint64_t next_number(const struct rounds *rounds) {
  struct round_count completed = rounds->completed;
  return completed.total - (completed.total && completed.latest == rounds->id + 1);
}

/* Finds the request's keys, unless they are where it last found them. The caller holds the store's
 * lock. */
static pslite_status select_keys(struct rounds *rounds, struct chunked_request *chunked,
                                 struct error *error) {
  const pslite_aggregate_options *options = &rounds->server->options;
  struct store *store = store_of(rounds, chunked);
  if (LIKELY(chunked->layout == store->layout))
    return PSLITE_OK;
  bool replaces = options->rule != PSLITE_ADD && !options->update;
  pslite_status status =
      store_select(store, chunked->request, SELECT_FOR_ROUND | (replaces ? SELECT_REPLACING : 0),
                   &chunked->selection, error);
  if (status == PSLITE_OK && !has_fixed_order(rounds))
    status = store_add_to_round(store, &chunked->selection, error);
  if (status != PSLITE_OK)
    return FAIL(error, status, "in worker %d's share, %s", chunked->request->worker, error->text);
  chunked->layout = store->layout;
  chunked->progress = store_progress_at(store, &chunked->selection, chunked->summed_size);
  return PSLITE_OK;
}

/* Brings each request's selection up to date, and in fixed order adds its values. */
static pslite_status complete_sums(struct rounds *rounds, struct error *error) {
  LIST_EACH (entry, &rounds->waiting) {
    struct chunked_request *chunked = chunked_at(entry);
    if (!has_keys(chunked))
      continue;
    struct store *store = store_of(rounds, chunked);
    pslite_status status = select_keys(rounds, chunked, error);
    if (status == PSLITE_OK && has_fixed_order(rounds))
      status = store_add_to_round(store, &chunked->selection, error);
    if (status != PSLITE_OK)
      return status;
    if (has_fixed_order(rounds))
      store_sum(store, &chunked->selection, &chunked->progress, chunked->saved_values,
                chunked->request->values_size);
  }
  return PSLITE_OK;
}

/* Does every step that can fail, before the round is applied to the stored values. */
static pslite_status prepare_result(struct rounds *rounds, struct error *error) {
  struct summing_server *server = rounds->server;
  struct store *end = server->stores + rounds->store_count;
  pslite_status status = complete_sums(rounds, error);
  if (status == PSLITE_OK && UNLIKELY(rounds->applied == APPLIED_TO_SOME))
    replicas_leave_out_applied(&rounds->replicas, rounds->id, rounds->store_count);
  for (struct store *store = server->stores; store < end && status == PSLITE_OK; store++)
    status = store_list_round(store, error);
  if (status == PSLITE_OK && rounds->has_followers)
    status = replicas_prepare(&rounds->replicas, rounds->store_count, error);
  if (status != PSLITE_OK)
    return status;
  for (struct store *store = server->stores; store < end; store++) {
    store_export_first(store, store->round_keys.runs, store->round_keys.count);
    store_take_means(store, (uint64_t)server->worker_count);
  }
  if (!server->options.update)
    return PSLITE_OK;
  status =
      update_run(server, rounds->store_count, next_number(rounds), &rounds->update_memory, error);
  /* An `update` that has failed may have changed values. */
  if (status != PSLITE_OK && rounds->has_followers)
    replicas_commit(&rounds->replicas, NULL, true);
  return status;
}

static void answer_all(struct rounds *rounds) {
  LIST_EACH (entry, &rounds->waiting) {
    struct chunked_request *chunked = chunked_at(entry);
    if (rounds->failure.status != PSLITE_OK)
      reject_request(chunked->request, rounds->failure.status, failure_message(&rounds->failure));
    else
      store_answer(store_of(rounds, chunked), chunked->request, &chunked->selection, false);
    chunked_free(chunked);
  }
  list_init(&rounds->waiting);
}

/* Applies the open round if `status` is PSLITE_OK, and else fails it with the message in `error`.
 * The function holds the lock of every store, so a pull sees either all of the round or none. */
static void end_round(struct rounds *rounds, pslite_status status, struct error *error) {
  struct summing_server *server = rounds->server;
  change_round_state(rounds, ROUND_ENDED);
  size_t store_count = rounds->store_count;
  for (size_t i = 0; i < store_count; i++) {
    pthread_mutex_lock(&server->stores[i].lock);
    store_finish_answer(&server->stores[i]);
  }
  if (status == PSLITE_OK)
    status = prepare_result(rounds, error);
  failure_clear(&rounds->failure);
  if (status == PSLITE_OK)
    rounds->completed = (struct round_count){next_number(rounds) + 1, rounds->id + 1};
  else
    failure_record(&rounds->failure, status, error->text);
  enum round_outcome outcome = server->options.update ? ROUND_BY_UPDATE : ROUND_BY_RULE;
  if (status != PSLITE_OK)
    outcome = status == STATUS_MOVED ? ROUND_REPEATS : ROUND_FAILED;
  for (size_t i = 0; i < store_count; i++)
    store_end_round(&server->stores[i], outcome);
  if (status == PSLITE_OK && server->keeper)
    replicas_commit(&rounds->replicas, &rounds->completed, rounds->has_followers);
  answer_all(rounds);
  for (size_t i = 0; i < store_count; i++)
    pthread_mutex_unlock(&server->stores[i].lock);
}

static pslite_status refuse_old_map(struct error *error) {
  return FAIL(error, STATUS_MOVED, "the shard map has changed");
}

static pslite_status check_open_round(const struct rounds *rounds, struct error *error) {
  const struct summing_server *server = rounds->server;
  if (server->keeper && keeper_map(server->keeper)->epoch != rounds->map_epoch)
    return refuse_old_map(error);
  return membership_check(server->node, epoch_of(rounds->id), error);
}

void rounds_recheck(struct rounds *rounds) {
  struct error error;
  pthread_mutex_lock(&rounds->lock);
  pslite_status status = rounds->state == ROUND_OPEN ? check_open_round(rounds, &error) : PSLITE_OK;
  if (status != PSLITE_OK)
    end_round(rounds, status, &error);
  pthread_mutex_unlock(&rounds->lock);
}

void rounds_lock(struct rounds *rounds) {
  pthread_mutex_lock(&rounds->lock);
}

void rounds_unlock(struct rounds *rounds) {
  pthread_mutex_unlock(&rounds->lock);
}

struct round_count *rounds_completed(struct rounds *rounds) {
  return &rounds->completed;
}

void rounds_fail(struct rounds *rounds, const char *message) {
  struct error error;
  if (rounds->state == ROUND_OPEN)
    end_round(rounds, FAIL(&error, PSLITE_CANCELLED, "%s", message), &error);
}

/* ---- Receiving requests ---- */

/* Whether the latest round has failed for good. */
static bool has_failed(const struct rounds *rounds) {
  return rounds->failure.status != PSLITE_OK && rounds->failure.status != STATUS_MOVED;
}

static pslite_status refuse_late_request(const struct rounds *rounds, struct error *error) {
  if (has_failed(rounds))
    return failure_report(&rounds->failure, error);
  return FAIL(error, PSLITE_INVALID,
              "the other workers have gone on to a later round. Every worker must "
              "take part in every round, through one group");
}

/* An abort holds for every attempt at its round. */
static bool is_of_old_map(const struct rounds *rounds, const pslite_request *request) {
  return kind_of(request->command) != KIND_ROUND_ABORT &&
         !is_of_current_map(rounds->server, request);
}

/* Checks that the request belongs to the open round. A request for a later round opens that round,
 * and fails the one that was open. */
static pslite_status enter_round(struct rounds *rounds, struct chunked_request *chunked,
                                 struct error *error) {
  const struct summing_server *server = rounds->server;
  const struct shard_map *map =
      server->keeper ? keeper_map(server->keeper) : cluster_shard_map(server->node->cluster);
  uint64_t id = chunked->request->tag;
  if (is_of_old_map(rounds, chunked->request))
    return refuse_old_map(error);
  if (rounds->state == ROUND_OPEN && rounds->map_epoch != map->epoch)
    end_round(rounds, refuse_old_map(error), error);
  if (rounds->state == ROUND_OPEN && id == rounds->id)
    return membership_check(server->node, epoch_of(id), error);
  enum applied_shards applied;
  pslite_status status = replicas_find_applied(&rounds->replicas, id, &applied, error);
  chunked->is_applied = applied == APPLIED_TO_ALL;
  if (status == PSLITE_OK && !chunked->is_applied)
    status = membership_check(server->node, epoch_of(id), error);
  if (status != PSLITE_OK || chunked->is_applied)
    return status;
  bool is_new_attempt = id == rounds->id && rounds->map_epoch != map->epoch && !has_failed(rounds);
  if (rounds->state != ROUND_NONE_YET && id <= rounds->id && !is_new_attempt)
    return refuse_late_request(rounds, error);
  if (rounds->state == ROUND_OPEN) {
    error_set(error, "worker %d gave up the round", chunked->request->worker);
    end_round(rounds, PSLITE_CANCELLED, error);
  } else if (rounds->failure.status == STATUS_MOVED && id != rounds->id) {
    /* This removes the keys that were left tentative for another attempt. */
    end_round(rounds, FAIL(error, PSLITE_CANCELLED, "the workers gave up the round"), error);
  }
  rounds->id = id;
  rounds->map_epoch = map->epoch;
  rounds->owner_count = map->owner_count;
  rounds->applied = applied;
  change_round_state(rounds, ROUND_OPEN);
  return PSLITE_OK;
}

/* Whether the round that the request entered is still open. */
static bool is_current(struct rounds *rounds, const struct chunked_request *chunked) {
  return chunked->generation == atomic_load(&rounds->generation);
}

static void begin(struct summing_server *server, struct chunked_request *chunked) {
  struct rounds *rounds = server->rounds;
  struct error error;
  pthread_mutex_lock(&rounds->lock);
  pslite_status status = enter_round(rounds, chunked, &error);
  if (status == PSLITE_OK && !chunked->is_applied)
    chunked->generation = atomic_load(&rounds->generation);
  rounds->store_count = max_size(rounds->store_count, thread_of(chunked->request) + 1);
  pthread_mutex_unlock(&rounds->lock);
  if (status == PSLITE_OK && has_keys(chunked)) {
    struct store *store = store_of(rounds, chunked);
    store_lock_for_request(store);
    if (is_current(rounds, chunked))
      status = select_keys(rounds, chunked, &error);
    pthread_mutex_unlock(&store->lock);
  }
  if (status != PSLITE_OK)
    failure_record(&chunked->refusal, status, error.text);
}

static void take_chunk(struct summing_server *server, struct chunked_request *chunked,
                       size_t offset, const void *bytes, size_t size) {
  struct rounds *rounds = server->rounds;
  if (chunked->refusal.status != PSLITE_OK || chunked->is_applied)
    return;
  if (has_fixed_order(rounds) || !has_keys(chunked)) {
    chunked_save(chunked, offset, bytes, size);
    return;
  }
  struct store *store = store_of(rounds, chunked);
  pthread_mutex_lock(&store->lock);
  if (is_current(rounds, chunked)) {
    struct error error;
    pslite_status status = select_keys(rounds, chunked, &error);
    if (status == PSLITE_OK)
      store_sum(store, &chunked->selection, &chunked->progress, bytes, size);
    else
      failure_record(&chunked->refusal, status, error.text);
    chunked->summed_size = offset + size;
  }
  pthread_mutex_unlock(&store->lock);
}

static bool comes_before(const pslite_request *a, const pslite_request *b) {
  return a->worker != b->worker ? a->worker < b->worker : a->keys[0] < b->keys[0];
}

static void add_to_waiting(struct rounds *rounds, struct chunked_request *chunked) {
  struct list *next = &rounds->waiting;
  while (has_fixed_order(rounds) && next->previous != &rounds->waiting &&
         comes_before(chunked->request, chunked_at(next->previous)->request))
    next = next->previous;
  list_append(next, &chunked->entry);
}

/* The only server of a job commits a whole share at once. One of several answers the counts when it
 * has every share, and waits for the workers to commit. */
static void accept_share(struct rounds *rounds, struct share *share) {
  advance_share(rounds, share);
  if (rounds->owner_count == 1) {
    advance_share(rounds, share);
    return;
  }
  for (int rank = 0; all_reached(rounds, SHARE_WHOLE) && rank < rounds->server->worker_count;
       rank++) {
    struct chunked_request *count = rounds->shares[rank].count_request;
    list_remove(&count->entry);
    (void)pslite_reply(count->request, NULL);
    chunked_free(count);
  }
}

/* Counts a request that has arrived towards its worker's share. This may free `chunked`. */
static pslite_status count_request(struct rounds *rounds, struct chunked_request *chunked,
                                   struct error *error) {
  const pslite_request *request = chunked->request;
  struct share *share = &rounds->shares[request->worker];
  enum request_kind kind = kind_of(request->command);
  if (chunked->refusal.status != PSLITE_OK)
    return failure_report(&chunked->refusal, error);
  if (kind == KIND_ROUND_ABORT)
    return chunked_read_abort(chunked, error);
  if (kind == KIND_ROUND_COMMIT && share->state == SHARE_WHOLE &&
      all_reached(rounds, SHARE_WHOLE)) {
    advance_share(rounds, share);
    return PSLITE_OK;
  }
  bool counts = kind == KIND_ROUND_COUNT && share->state == SHARE_UNCOUNTED &&
                request->operation == PSLITE_PUSH &&
                request->values_size == sizeof share->expected_keys;
  if (counts) {
    memcpy(&share->expected_keys, chunked->saved_values, sizeof share->expected_keys);
    share->count_request = chunked;
    advance_share(rounds, share);
  }
  share->received_keys += has_keys(chunked) ? request->key_count : 0;
  if ((!counts && !has_keys(chunked)) ||
      (share->state != SHARE_UNCOUNTED && share->received_keys > share->expected_keys))
    return FAIL(error, PSLITE_INVALID,
                "worker %d sent more than one share. Open one group for an application, with a "
                "placement that always gives a key the same server",
                request->worker);
  if (share->state == SHARE_COUNTED && share->received_keys == share->expected_keys)
    accept_share(rounds, share);
  return PSLITE_OK;
}

/* Answers a repeated request from the values that the round has left. */
static void answer_again(struct rounds *rounds, struct chunked_request *chunked) {
  struct store *store = store_of(rounds, chunked);
  pslite_request pull = *chunked->request;
  pull.operation = PSLITE_PULL;
  struct error error;
  store_lock_for_request(store);
  pslite_status status =
      chunked->request->operation & PSLITE_PULL
          ? store_select(store, &pull, SELECT_REPLACING, &chunked->selection, &error)
          : PSLITE_OK;
  if (status == PSLITE_OK)
    store_answer(store, chunked->request, &chunked->selection, false);
  else
    reject_request(chunked->request, status, error.text);
  pthread_mutex_unlock(&store->lock);
  chunked_free(chunked);
}

static void take_request(struct rounds *rounds, struct chunked_request *chunked) {
  struct error error;
  if (is_current(rounds, chunked)) {
    add_to_waiting(rounds, chunked);
    pslite_status status = count_request(rounds, chunked, &error);
    if (status != PSLITE_OK || all_reached(rounds, SHARE_COMMITTED))
      end_round(rounds, status, &error);
    return;
  }
  pslite_status status = is_of_old_map(rounds, chunked->request)
                             ? refuse_old_map(&error)
                             : refuse_late_request(rounds, &error);
  failure_record(&chunked->refusal, status, error.text);
  chunked_reject(chunked);
}

static void arrived(struct summing_server *server, struct chunked_request *chunked) {
  struct rounds *rounds = server->rounds;
  if (UNLIKELY(chunked->is_applied) && !is_of_old_map(rounds, chunked->request)) {
    answer_again(rounds, chunked);
    return;
  }
  bool has_followers = server->keeper && keeper_begin_change(server->keeper, &server->source);
  pthread_mutex_lock(&rounds->lock);
  rounds->has_followers = has_followers;
  take_request(rounds, chunked);
  pthread_mutex_unlock(&rounds->lock);
  if (server->keeper)
    keeper_end_change(&server->source);
}

static void abandoned(struct summing_server *server, struct chunked_request *chunked,
                      struct error *error) {
  struct rounds *rounds = server->rounds;
  pthread_mutex_lock(&rounds->lock);
  /* Replicas may still complete the round. If not, the worker aborts it, or is lost. */
  if (is_current(rounds, chunked) && !may_be_superseded(server))
    end_round(rounds, PSLITE_LINK_BROKEN, error);
  pthread_mutex_unlock(&rounds->lock);
}

const struct request_ops round_ops = {begin, take_chunk, arrived, abandoned};

struct rounds *rounds_create(struct summing_server *server) {
  size_t shares_size = (size_t)server->worker_count * sizeof(struct share);
  struct rounds *rounds = calloc(1, sizeof *rounds + shares_size);
  if (!rounds)
    return NULL;
  rounds->server = rounds->replicas.server = server;
  atomic_init(&rounds->generation, 1); /* a request that entered no round has 0 */
  pthread_mutex_init(&rounds->lock, NULL);
  list_init(&rounds->waiting);
  return rounds;
}

void rounds_destroy(struct rounds *rounds) {
  if (!rounds)
    return;
  LIST_EACH (entry, &rounds->waiting) {
    chunked_free(chunked_at(entry));
  }
  failure_clear(&rounds->failure);
  mapped_array_free(&rounds->update_memory);
  replicas_free(&rounds->replicas);
  pthread_mutex_destroy(&rounds->lock);
  free(rounds);
}
