#include "table/store.h"

#include "table/store_export.h"

#include <inttypes.h>
#include <string.h>

void store_init(struct store *store, const struct loops *loops, pslite_type type, pslite_rule rule,
                const struct value_loss *loss) {
  const struct type_loops *types = rule == PSLITE_AVERAGE ? wide_loops : loops->types;
  *store = (struct store){.type = &types[type],
                          .sum_type = &types[types[type].sum_type],
                          .loss = loss,
                          .layout = 1,
                          .rule = rule,
                          .first_tentative = SIZE_MAX};
  pthread_mutex_init(&store->lock, NULL);
  pthread_cond_init(&store->loaded, NULL);
}

void store_clear(struct store *store) {
  store->layout++;
  table_free(&store->table);
  store->table = (struct table){0};
  store->first_tentative = SIZE_MAX;
  mapped_array_free(&store->values);
  mapped_array_free(&store->push_counts);
  mapped_array_free(&store->sums);
  mapped_array_free(&store->is_in_round);
  mapped_array_free(&store->is_tentative);
}

void store_destroy(struct store *store) {
  store_clear(store);
  pthread_cond_destroy(&store->loaded);
  selection_free(&store->selection);
  selection_free(&store->round_keys);
  pthread_mutex_destroy(&store->lock);
}

pslite_status store_refuse_growth(const struct store *store, struct error *error) {
  return FAIL(error, PSLITE_NO_MEMORY,
              "there is no memory for %zu keys with %zu bytes. Add servers", store->table.count,
              store_size(store));
}

static pslite_status refuse_lost_key(const struct value_loss *loss, uint64_t key,
                                     struct error *error) {
  return FAIL(error, PSLITE_VALUES_LOST,
              "server %d %s and has lost its values, so it doesn't hold key %" PRIu64 ".\n"
              "  Load a snapshot, restore them (PSLITE_COMMAND_RESTORE; in Python, "
              "worker.restore), or let them "
              "start from zero (pslite_accept_loss, worker.accept_loss or pslite serve "
              "--accept-loss).",
              loss->server_rank,
              atomic_load(&loss->is_from_load) ? "failed halfway through a load" : "was restarted",
              key);
}

static bool is_in_gained_shard(const struct value_loss *loss, uint64_t key) {
  uint32_t rank = (uint32_t)loss->server_rank;
  return shard_map_server(atomic_load(&loss->map), key) != rank &&
         shard_map_server(cluster_shard_map(loss->cluster), key) == rank;
}

/* Refuses a request that needs the value of a key that may have been lost. The request has just
 * added the keys from position `count_before` on. */
static pslite_status check_for_loss(const struct store *store, const pslite_request *request,
                                    const struct selection *selection, size_t count_before,
                                    struct error *error) {
  const char *is_tentative = store->is_tentative.address;
  const uint64_t *key = request->keys;
  for (size_t i = 0; i < selection->count; i++) {
    struct run run = selection->runs[i];
    for (size_t j = 0, position = run.position; j < run.count; j++, position++, key++)
      if ((run.position == ABSENT
               ? request->operation & PSLITE_PULL
               : position >= count_before ||
                     (position >= store->first_tentative && is_tentative[position])) &&
          !is_in_gained_shard(store->loss, *key))
        return refuse_lost_key(store->loss, *key, error);
  }
  return PSLITE_OK;
}

static pslite_status make_room(struct store *store, bool is_for_round, struct error *error) {
  size_t count = store->table.count;
  bool has_room = mapped_array_reserve(&store->values, store_size(store)) &&
                  (store->rule != PSLITE_AVERAGE ||
                   mapped_array_reserve(&store->push_counts, count * sizeof(uint64_t))) &&
                  ((!is_for_round && !store_has_tentative(store)) ||
                   mapped_array_reserve(&store->is_tentative, count));
  return has_room ? PSLITE_OK : store_refuse_growth(store, error);
}

/* The new keys of a round are tentative. A plain push makes its keys permanent. */
static void note_tentative(struct store *store, const struct selection *selection,
                           size_t count_before, bool is_for_round) {
  char *is_tentative = store->is_tentative.address;
  if (is_for_round && store->table.count > count_before) {
    store->first_tentative = min_size(store->first_tentative, count_before);
    memset(is_tentative + count_before, 1, store->table.count - count_before);
  }
  for (size_t i = 0; !is_for_round && store_has_tentative(store) && i < selection->count; i++)
    if (selection->runs[i].position != ABSENT)
      memset(is_tentative + selection->runs[i].position, 0, selection->runs[i].count);
}

pslite_status store_select(struct store *store, const pslite_request *request, unsigned flags,
                           struct selection *selection, struct error *error) {
  bool pushes = request->operation & PSLITE_PUSH;
  if (pushes && request->pull_size && request->pull_size != request->values_size)
    return FAIL(error, PSLITE_INVALID,
                "it pushes %zu bytes and expects %zu back for the same keys. Nothing was changed",
                request->values_size, request->pull_size);
  size_t count_before = store->table.count;
  pslite_status status = table_select(&store->table, request, store->type->size, selection, error);
  if (status == PSLITE_OK && UNLIKELY(atomic_load(&store->loss->is_pending)) &&
      !(flags & SELECT_REPLACING))
    status = check_for_loss(store, request, selection, count_before, error);
  if (status == PSLITE_OK && store->table.count > count_before)
    status = make_room(store, flags & SELECT_FOR_ROUND, error);
  if (status != PSLITE_OK)
    table_truncate(&store->table, count_before);
  else if (pushes)
    note_tentative(store, selection, count_before, flags & SELECT_FOR_ROUND);
  return status;
}

void store_write(const struct store *store, const struct mapped_array *array, sum_loop loop,
                 const struct selection *selection, struct progress *progress, const char *bytes,
                 size_t size) {
  const struct type_loops *type = store->type;
  struct progress at = *progress;
  for (size_t left = size / type->size; left;) {
    store_prefetch(store, array, selection, at.run);
    struct run run = selection->runs[at.run];
    if (UNLIKELY(run.position == ABSENT)) {
      at.run++;
      continue;
    }
    size_t rest = table_extent(&store->table, run) - at.numbers, count = min_size(rest, left);
    loop((char *)store_address(store, array, run.position) + at.numbers * type->sum_size, bytes,
         count);
    bytes += count * type->size;
    left -= count;
    at = count == rest ? (struct progress){at.run + 1, 0}
                       : (struct progress){at.run, at.numbers + count};
  }
  *progress = at;
}

static void count_push(struct store *store, const struct selection *selection, bool replaces) {
  uint64_t *push_counts = store->push_counts.address;
  for (size_t i = 0; i < selection->count; i++) {
    struct run run = selection->runs[i];
    for (uint32_t j = 0; run.position != ABSENT && j < run.count; j++)
      push_counts[run.position + j] = replaces ? 1 : push_counts[run.position + j] + 1;
  }
}

void store_apply(struct store *store, const struct selection *selection, bool replaces,
                 struct progress *progress, const void *bytes, size_t size) {
  if (UNLIKELY(store->export) && !progress->run && !progress->numbers)
    store_export_first(store, selection->runs, selection->count);
  if (store->rule == PSLITE_AVERAGE && !progress->run && !progress->numbers)
    count_push(store, selection, replaces);
  store_write(store, &store->values, replaces ? store->type->set : store->type->add, selection,
              progress, bytes, size);
}

struct progress store_progress_at(const struct store *store, const struct selection *selection,
                                  size_t offset) {
  struct progress at = {0, offset / store->type->size};
  for (; at.numbers; at.run++) {
    struct run run = selection->runs[at.run];
    size_t extent = run.position == ABSENT ? 0 : table_extent(&store->table, run);
    if (at.numbers < extent)
      break;
    at.numbers -= extent;
  }
  return at;
}

inline char *store_read(const struct store *store, const struct type_loops *type, struct run run,
                        char *out) {
  const uint64_t *push_counts = store->push_counts.address;
  while (run.count) {
    struct run same_divisor = {run.position, push_counts ? 1 : run.count};
    while (push_counts && same_divisor.count < run.count &&
           push_counts[run.position + same_divisor.count] == push_counts[run.position])
      same_divisor.count++;
    size_t count = table_extent(&store->table, same_divisor);
    type->get(out, store_address(store, &store->values, run.position), count,
              push_counts ? max_size(push_counts[run.position], 1) : 1);
    out += count * type->size;
    run = (struct run){run.position + same_divisor.count, run.count - same_divisor.count};
  }
  return out;
}
