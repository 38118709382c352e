/* The server's side of rounds. A worker's share is its keys, in a request for each route that they
 * take, and one more request that says how many keys to expect. One round is open at a time.
 *
 * With several servers, each answers that request once it has every worker's share. A worker
 * commits when all have answered, and doesn't give up after that. So all servers apply a round, or
 * none. */
#include "collective/server.h"

#include <stdlib.h>
#include <string.h>

struct share {
  enum { SHARE_UNCOUNTED, SHARE_COUNTED, SHARE_WHOLE, SHARE_COMMITTED } state;
  struct arrival *count;       /* from SHARE_COUNTED until every share is whole */
  uint64_t expected, received; /* keys */
};

enum round_state { ROUND_NONE_YET, ROUND_OPEN, ROUND_ENDED };

struct rounds {
  struct aggregator *aggregator;
  /* Rises when a round ends, before its sums are cleared: so whoever holds a store's lock and
   * sees no change may add to them. */
  atomic_uint_fast64_t generation;
  pthread_mutex_t lock; /* of the rest; taken before any store's */
  enum round_state state;
  uint64_t id;            /* of the open round, or the latest */
  struct failure failure; /* of the latest to end */
  uint64_t completed;
  size_t store_count;          /* that rounds have reached */
  struct mapped_array listing; /* room for the arrays of a pslite_round */
  struct list waiting;         /* whole arrivals; in fixed order, sorted */
  int whole_shares, committed_shares;
  struct share shares[]; /* by rank */
};

static struct arrival *arrival_at(struct list *entry) {
  return CONTAINER_OF(entry, struct arrival, entry);
}

static bool has_keys(const struct arrival *arrival) {
  return kind_of(arrival->request->command) == KIND_ROUND_KEYS;
}

static bool has_fixed_order(const struct rounds *rounds) {
  return rounds->aggregator->options.flags & PSLITE_FIXED_ORDER;
}

static struct store *store_of(const struct rounds *rounds, const struct arrival *arrival) {
  return &rounds->aggregator->stores[shard_of(arrival->request)];
}

/* ---- Ending a round ---- */

static pslite_status sum_stashes(struct rounds *rounds, struct error *error) {
  LIST_EACH (entry, &rounds->waiting) {
    struct arrival *arrival = arrival_at(entry);
    if (!has_keys(arrival))
      continue;
    struct store *store = store_of(rounds, arrival);
    pslite_status status = store_name(store, &arrival->selection, error);
    if (status != PSLITE_OK)
      return status;
    store_sum(store, &arrival->selection, &arrival->progress, arrival->stash,
              arrival->request->values_size);
  }
  return PSLITE_OK;
}

/* The arrays of a pslite_round, as they are filled. */
struct listing {
  size_t count;
  uint64_t *keys;
  size_t *counts;
  const void **sums;
  void **values;
};

static void list_named(const struct store *store, struct listing *listing) {
  const uint64_t *keys = store->table.keys.address;
  for (size_t i = 0; i < store->named.count; i++)
    for (uint32_t j = 0; j < store->named.runs[i].count; j++, listing->count++) {
      uint32_t position = store->named.runs[i].position + j;
      listing->keys[listing->count] = keys[position];
      listing->counts[listing->count] = table_extent(&store->table, (struct run){position, 1});
      listing->sums[listing->count] = store_place(store, &store->sums, position);
      listing->values[listing->count] = store_place_for_update(store, position);
    }
}

static pslite_status run_update(struct rounds *rounds, struct error *error) {
  struct aggregator *aggregator = rounds->aggregator;
  size_t count = 0;
  for (size_t i = 0; i < rounds->store_count; i++)
    for (size_t j = 0; j < aggregator->stores[i].named.count; j++)
      count += aggregator->stores[i].named.runs[j].count;
  if (!mapped_array_reserve(&rounds->listing, count * (sizeof(uint64_t) + 3 * sizeof(void *))))
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory to list the round's %zu keys", count);
  struct listing listing = {.keys = rounds->listing.address};
  listing.counts = (void *)(listing.keys + count);
  listing.sums = (void *)(listing.counts + count);
  listing.values = (void *)(listing.sums + count);
  for (size_t i = 0; i < rounds->store_count; i++)
    list_named(&aggregator->stores[i], &listing);
  pslite_round round = {rounds->completed, listing.keys, count,
                        listing.counts,    listing.sums, listing.values};
  pslite_status status = aggregator->options.update(aggregator->options.context, &round);
  if (status == PSLITE_OK)
    return status;
  bool has_peers = pslite_count(aggregator->roster.node, PSLITE_SERVER) > 1;
  return FAIL(error, status, "the server's `update` returned %s%s", pslite_status_name(status),
              has_peers ? ". The other servers apply this round, unless theirs fails too" : "");
}

/* Does all that can fail. */
static pslite_status prepare_to_publish(struct rounds *rounds, struct error *error) {
  struct aggregator *aggregator = rounds->aggregator;
  pslite_status status = has_fixed_order(rounds) ? sum_stashes(rounds, error) : PSLITE_OK;
  if (status != PSLITE_OK)
    return status;
  for (size_t i = 0; i < rounds->store_count; i++)
    store_take_means(&aggregator->stores[i], (uint64_t)aggregator->roster.worker_count);
  return aggregator->options.update ? run_update(rounds, error) : PSLITE_OK;
}

static void answer_all(struct rounds *rounds) {
  LIST_EACH (entry, &rounds->waiting) {
    struct arrival *arrival = arrival_at(entry);
    if (rounds->failure.status != PSLITE_OK)
      request_reject(arrival->request, rounds->failure.status, rounds->failure.message);
    else
      store_answer(store_of(rounds, arrival), arrival->request, &arrival->selection);
    arrival_free(arrival);
  }
  list_init(&rounds->waiting);
}

/* Publishes the open round, or fails it with this thread's message. Holding every store's lock, it
 * shows the round to pulls all at once. */
static void end_round(struct rounds *rounds, pslite_status status) {
  struct aggregator *aggregator = rounds->aggregator;
  atomic_fetch_add(&rounds->generation, 1);
  rounds->state = ROUND_ENDED;
  size_t store_count = rounds->store_count;
  for (size_t i = 0; i < store_count; i++)
    pthread_mutex_lock(&aggregator->stores[i].lock);
  if (status == PSLITE_OK)
    status = prepare_to_publish(rounds, &thread_error);
  failure_clear(&rounds->failure);
  if (status == PSLITE_OK)
    rounds->completed++;
  else
    failure_record(&rounds->failure, status, pslite_last_error());
  enum round_outcome outcome = aggregator->options.update ? ROUND_BY_UPDATE : ROUND_BY_RULE;
  for (size_t i = 0; i < store_count; i++)
    store_end_round(&aggregator->stores[i], status == PSLITE_OK ? outcome : ROUND_FAILED);
  answer_all(rounds);
  for (size_t i = 0; i < store_count; i++)
    pthread_mutex_unlock(&aggregator->stores[i].lock);
}

void rounds_review(struct rounds *rounds) {
  pthread_mutex_lock(&rounds->lock);
  pslite_status status =
      rounds->state == ROUND_OPEN
          ? roster_check(&rounds->aggregator->roster, epoch_of(rounds->id), &thread_error)
          : PSLITE_OK;
  if (status != PSLITE_OK)
    end_round(rounds, status);
  pthread_mutex_unlock(&rounds->lock);
}

/* ---- Arriving ---- */

static pslite_status refuse_latecomer(const struct rounds *rounds, struct error *error) {
  if (rounds->failure.status != PSLITE_OK)
    return failure_report(&rounds->failure, error);
  return FAIL(error, PSLITE_INVALID,
              "the other workers have gone on to a later round. Every worker must "
              "take part in every round, through one group");
}

static pslite_status admit(struct rounds *rounds, const pslite_request *request,
                           struct error *error) {
  uint64_t id = request->tag;
  pslite_status status = roster_check(&rounds->aggregator->roster, epoch_of(id), error);
  if (status != PSLITE_OK)
    return status;
  if (rounds->state != ROUND_NONE_YET && id <= rounds->id)
    return id == rounds->id && rounds->state == ROUND_OPEN ? PSLITE_OK
                                                           : refuse_latecomer(rounds, error);
  if (rounds->state == ROUND_OPEN)
    end_round(rounds,
              FAIL(error, PSLITE_CANCELLED, "worker %d gave up the round", request->worker));
  rounds->state = ROUND_OPEN;
  rounds->id = id;
  rounds->whole_shares = rounds->committed_shares = 0;
  memset(rounds->shares, 0, (size_t)rounds->aggregator->roster.worker_count * sizeof(struct share));
  return PSLITE_OK;
}

static bool is_current(struct rounds *rounds, const struct arrival *arrival) {
  return arrival->generation == atomic_load(&rounds->generation);
}

static pslite_status select_keys(struct rounds *rounds, struct store *store,
                                 struct arrival *arrival, struct error *error) {
  const pslite_aggregate_options *options = &rounds->aggregator->options;
  bool replaces = options->rule != PSLITE_ADD && !options->update;
  pslite_status status =
      store_select(store, arrival->request, SELECT_FOR_ROUND | (replaces ? SELECT_REPLACING : 0),
                   &arrival->selection, error);
  return status == PSLITE_OK && !has_fixed_order(rounds)
             ? store_name(store, &arrival->selection, error)
             : status;
}

static void begin(struct aggregator *aggregator, struct arrival *arrival) {
  struct rounds *rounds = aggregator->rounds;
  pthread_mutex_lock(&rounds->lock);
  pslite_status status = admit(rounds, arrival->request, &thread_error);
  if (status == PSLITE_OK)
    arrival->generation = atomic_load(&rounds->generation);
  rounds->store_count = max_size(rounds->store_count, shard_of(arrival->request) + 1);
  pthread_mutex_unlock(&rounds->lock);
  if (status == PSLITE_OK && has_keys(arrival)) {
    struct store *store = store_of(rounds, arrival);
    pthread_mutex_lock(&store->lock);
    if (is_current(rounds, arrival))
      status = select_keys(rounds, store, arrival, &thread_error);
    pthread_mutex_unlock(&store->lock);
    if (status != PSLITE_OK)
      error_set(&thread_error, "in worker %d's share, %s", arrival->request->worker,
                pslite_last_error());
  }
  arrival_note(arrival, status);
}

static void take_chunk(struct aggregator *aggregator, struct arrival *arrival, size_t offset,
                       const void *bytes, size_t size) {
  struct rounds *rounds = aggregator->rounds;
  if (arrival->refusal.status != PSLITE_OK)
    return;
  if (has_fixed_order(rounds) || !has_keys(arrival)) {
    arrival_stash(arrival, offset, bytes, size);
    return;
  }
  struct store *store = store_of(rounds, arrival);
  pthread_mutex_lock(&store->lock);
  if (is_current(rounds, arrival))
    store_sum(store, &arrival->selection, &arrival->progress, bytes, size);
  pthread_mutex_unlock(&store->lock);
}

static bool comes_before(const pslite_request *a, const pslite_request *b) {
  return a->worker != b->worker ? a->worker < b->worker : a->keys[0] < b->keys[0];
}

static void add_to_waiting(struct rounds *rounds, struct arrival *arrival) {
  struct list *next = &rounds->waiting;
  while (has_fixed_order(rounds) && next->previous != &rounds->waiting &&
         comes_before(arrival->request, arrival_at(next->previous)->request))
    next = next->previous;
  list_append(next, &arrival->entry);
}

static void commit(struct rounds *rounds, struct share *share) {
  share->state = SHARE_COMMITTED;
  rounds->committed_shares++;
}

/* The only server of a job need not wait for the worker to hear from others. */
static void accept_share(struct rounds *rounds, struct share *share) {
  if (pslite_count(rounds->aggregator->roster.node, PSLITE_SERVER) == 1) {
    commit(rounds, share);
    return;
  }
  share->state = SHARE_WHOLE;
  int worker_count = rounds->aggregator->roster.worker_count;
  if (++rounds->whole_shares < worker_count)
    return;
  for (int rank = 0; rank < worker_count; rank++) {
    struct arrival *count = rounds->shares[rank].count;
    list_remove(&count->entry);
    (void)pslite_reply(count->request, NULL);
    arrival_free(count);
  }
}

/* May free the arrival. */
static pslite_status count_in(struct rounds *rounds, struct arrival *arrival, struct error *error) {
  const pslite_request *request = arrival->request;
  struct share *share = &rounds->shares[request->worker];
  enum kind kind = kind_of(request->command);
  if (arrival->refusal.status != PSLITE_OK)
    return failure_report(&arrival->refusal, error);
  if (kind == KIND_ROUND_ABORT)
    return arrival_read_reason(arrival, error);
  if (kind == KIND_ROUND_COMMIT && share->state == SHARE_WHOLE &&
      rounds->whole_shares == rounds->aggregator->roster.worker_count) {
    commit(rounds, share);
    return PSLITE_OK;
  }
  bool counts = kind == KIND_ROUND_COUNT && share->state == SHARE_UNCOUNTED &&
                request->operation == PSLITE_PUSH && request->values_size == sizeof share->expected;
  if (counts) {
    memcpy(&share->expected, arrival->stash, sizeof share->expected);
    share->state = SHARE_COUNTED;
    share->count = arrival;
  }
  share->received += has_keys(arrival) ? request->key_count : 0;
  if ((!counts && !has_keys(arrival)) ||
      (share->state != SHARE_UNCOUNTED && share->received > share->expected))
    return FAIL(error, PSLITE_INVALID,
                "worker %d sent more than one share. Open one group for an application, with a "
                "placement that always gives a key the same server",
                request->worker);
  if (share->state == SHARE_COUNTED && share->received == share->expected)
    accept_share(rounds, share);
  return PSLITE_OK;
}

static void arrived(struct aggregator *aggregator, struct arrival *arrival) {
  struct rounds *rounds = aggregator->rounds;
  pthread_mutex_lock(&rounds->lock);
  if (is_current(rounds, arrival)) {
    add_to_waiting(rounds, arrival);
    pslite_status status = count_in(rounds, arrival, &thread_error);
    if (status != PSLITE_OK || rounds->committed_shares == aggregator->roster.worker_count)
      end_round(rounds, status);
  } else {
    arrival_note(arrival, refuse_latecomer(rounds, &thread_error));
    arrival_reject(arrival);
  }
  pthread_mutex_unlock(&rounds->lock);
}

static void abandoned(struct aggregator *aggregator, struct arrival *arrival) {
  struct rounds *rounds = aggregator->rounds;
  pthread_mutex_lock(&rounds->lock);
  if (is_current(rounds, arrival))
    end_round(rounds, PSLITE_LINK_BROKEN);
  pthread_mutex_unlock(&rounds->lock);
  arrival_free(arrival);
}

const struct desk rounds_desk = {begin, take_chunk, arrived, abandoned};

/* ---- Its life ---- */

struct rounds *rounds_create(struct aggregator *aggregator) {
  size_t shares_size = (size_t)aggregator->roster.worker_count * sizeof(struct share);
  struct rounds *rounds = calloc(1, sizeof *rounds + shares_size);
  if (!rounds)
    return NULL;
  rounds->aggregator = aggregator;
  atomic_init(&rounds->generation, 1); /* an arrival that was not admitted has 0 */
  pthread_mutex_init(&rounds->lock, NULL);
  list_init(&rounds->waiting);
  return rounds;
}

void rounds_destroy(struct rounds *rounds) {
  if (!rounds)
    return;
  LIST_EACH (entry, &rounds->waiting) {
    arrival_free(arrival_at(entry));
  }
  failure_clear(&rounds->failure);
  mapped_array_free(&rounds->listing);
  pthread_mutex_destroy(&rounds->lock);
  free(rounds);
}
