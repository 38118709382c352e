#include "embedding/row_store.h"

#include "embedding/row_export.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* The most that a row takes beyond its values and its optimiser's state; see row_set.h. */
#define ROW_OVERHEAD 32

#define PREFETCH_DISTANCE 8 /* rows */
#define PREFETCH_SIZE 1024  /* the processor's own prefetcher takes over in a longer row */

pslite_status row_store_init(struct row_store *store, const struct declaration *declaration,
                             const struct shard_map *map, int rank, struct allowance *allowance,
                             struct error *error) {
  store->declaration = *declaration;
  store->allowance = allowance;
  store->math = row_math_available(0);
  store->type = &loops_available(0)->types[declaration->type];
  store->row_size = (declaration->dim + declaration_state_count(declaration)) *
                    declaration_number_size(declaration);
  store->row_cost = store->row_size + ROW_OVERHEAD;
  store->shard_count = map->shard_count;
  size_t held_count = 0;
  for (uint32_t number = 0; number < map->shard_count; number++)
    held_count += map->servers[number] == (uint32_t)rank;
  store->shards = calloc(map->shard_count + 1, sizeof(struct stored_shard *));
  store->held = calloc(held_count + 1, sizeof *store->held);
  if (!store->shards || !store->held)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  for (uint32_t number = 0; number < map->shard_count; number++) {
    if (map->servers[number] != (uint32_t)rank)
      continue;
    struct stored_shard *shard = store->shards[number] = &store->held[store->held_count++];
    pthread_mutex_init(&shard->lock, NULL);
    shard->set = (struct row_set){
        .row_size = store->row_size, .has_stamps = declaration->expire_after != 0, .phase = number};
  }
  return PSLITE_OK;
}

void row_store_destroy(struct row_store *store) {
  for (uint32_t i = 0; i < store->held_count; i++) {
    row_set_trim(&store->held[i].set, 0);
    pthread_mutex_destroy(&store->held[i].lock);
  }
  free(store->shards);
  free(store->held);
}

static struct id_run *runs_of(const struct access *access) {
  return access->scratch;
}

static uint32_t *positions_of(const struct access *access) {
  return (uint32_t *)(void *)(runs_of(access) + access->count);
}

/* ---- Finding, and making room ---- */

/* The caller holds the shard's lock. */
static void find_run(const struct access *access, struct id_run *run) {
  const struct row_set *set = &run->shard->set;
  run->layout = set->layout;
  run->absent = (uint32_t)row_set_find(set, access->ids + run->first, run->count,
                                       positions_of(access) + run->first);
}

pslite_status row_store_find(struct row_store *store, struct access *access, struct error *error) {
  struct id_run *runs = runs_of(access);
  size_t run_count = 0;
  for (size_t i = 0; i < access->count; i++) {
    struct stored_shard *shard = store->shards[shard_of_key(access->ids[i], store->shard_count)];
    if (UNLIKELY(!shard))
      return FAIL(error, PSLITE_INVALID, "id %" PRId64 " belongs to another server",
                  (int64_t)access->ids[i]);
    if (!run_count || runs[run_count - 1].shard != shard)
      runs[run_count++] = (struct id_run){.shard = shard, .first = (uint32_t)i};
    runs[run_count - 1].count++;
  }
  access->run_count = run_count;
  access->absent = 0;
  for (size_t i = 0; i < run_count; i++) {
    pthread_mutex_lock(&runs[i].shard->lock);
    find_run(access, &runs[i]);
    pthread_mutex_unlock(&runs[i].shard->lock);
    access->absent += runs[i].absent;
  }
  size_t first = 0;
  while (access->absent && positions_of(access)[first] != ROW_ABSENT)
    first++;
  access->absent_id = access->absent ? access->ids[first] : 0;
  return PSLITE_OK;
}

static void trim(struct stored_shard *shard) {
  row_set_trim(&shard->set, max_size(shard->set.count + shard->awaited, shard->expected));
}

static void stop_awaiting(struct id_run *run) {
  run->shard->awaited -= run->has_room ? run->absent : 0;
  run->has_room = false;
}

/* A shard with several runs grows only once. */
pslite_status row_store_make_room(struct row_store *store, struct access *access,
                                  struct error *error) {
  struct id_run *runs = runs_of(access), *end = runs + (access->absent ? access->run_count : 0);
  for (struct id_run *run = runs; run < end; run++) {
    pthread_mutex_lock(&run->shard->lock);
    run->shard->awaited += run->absent;
    run->has_room = true;
    pthread_mutex_unlock(&run->shard->lock);
  }
  pslite_status status = PSLITE_OK;
  for (struct id_run *run = runs; run < end && status == PSLITE_OK; run++) {
    struct stored_shard *shard = run->shard;
    pthread_mutex_lock(&shard->lock);
    status =
        row_set_reserve(&shard->set, max_size(shard->set.count + shard->awaited, shard->expected),
                        store->allowance, error);
    pthread_mutex_unlock(&shard->lock);
  }
  if (status != PSLITE_OK)
    row_store_give_up(access);
  return status;
}

void row_store_give_up(struct access *access) {
  for (size_t i = 0; i < access->run_count; i++) {
    struct id_run *run = &runs_of(access)[i];
    if (!run->has_room)
      continue;
    pthread_mutex_lock(&run->shard->lock);
    stop_awaiting(run);
    trim(run->shard);
    pthread_mutex_unlock(&run->shard->lock);
  }
}

void row_store_keep_room(struct row_store *store) {
  for (struct stored_shard *shard = store->held; shard < store->held + store->held_count; shard++) {
    pthread_mutex_lock(&shard->lock);
    shard->expected = shard->set.count;
    pthread_mutex_unlock(&shard->lock);
  }
}

void row_store_expect(struct row_store *store, size_t count) {
  for (struct stored_shard *shard = store->held; shard < store->held + store->held_count; shard++) {
    pthread_mutex_lock(&shard->lock);
    shard->expected = count;
    if (!count)
      trim(shard);
    pthread_mutex_unlock(&shard->lock);
  }
}

/* ---- Applying ---- */

/* What the rows of one action have in common. */
struct application {
  const struct row_store *store;
  const struct action *action;
  uint64_t steps_before, stamp;
  size_t values_size, out_size, prefetch_size;
  struct update update;
  update_function update_row;
  size_t created;
};

static void initialize_values(const struct row_store *store, void *row, uint64_t id) {
  store->math->initialize[store->declaration.type == PSLITE_FLOAT64](row, &store->declaration, id);
}

static const char *peek_row(const struct application *application, const struct row_set *set,
                            uint64_t id, uint32_t position) {
  if (position != ROW_ABSENT &&
      !row_has_expired(application->store, set, position, application->steps_before))
    return row_set_row(set, position);
  initialize_values(application->store, application->action->spare_row, id);
  return application->action->spare_row;
}

/* Returns the id's row, which it creates if that is absent or has expired. Another thread may have
 * created the row since it was found to be absent. */
static inline char *use_row(struct application *application, struct stored_shard *shard,
                            uint64_t id, uint32_t position) {
  const struct row_store *store = application->store;
  struct row_set *set = &shard->set;
  size_t count = set->count;
  if (UNLIKELY(position == ROW_ABSENT))
    position = row_set_add(set, id);
  if (set->has_stamps || application->action->kind != ACTION_PULL)
    row_export_before_change(store, shard, position);
  char *row = row_set_row(set, position);
  bool fills = application->action->kind == ACTION_FILL;
  bool is_new =
      set->count != count || row_has_expired(store, set, position, application->steps_before);
  if (UNLIKELY(is_new && !fills))
    initialize_values(store, row, id);
  if (UNLIKELY(is_new || fills))
    row_reset_state(row, &store->declaration);
  if (set->has_stamps &&
      (is_new || (int32_t)((uint32_t)application->stamp - row_set_stamps(set)[position]) > 0))
    row_set_stamps(set)[position] = (uint32_t)application->stamp;
  application->created += set->count - count;
  return row;
}

static void import_row(struct application *application, struct row_set *set, uint64_t id,
                       size_t index) {
  const struct row_store *store = application->store;
  const void *const *column = application->action->records->columns + 1;
  size_t count = set->count, position = row_set_add(set, id);
  for (size_t offset = 0, size; offset < store->row_size; offset += size) {
    size = row_store_part_size(store, offset);
    memcpy(row_set_row(set, position) + offset, (const char *)*column++ + index * size, size);
  }
  if (set->has_stamps) {
    uint32_t stamp = 0;
    memcpy(&stamp, (const char *)*column + index * sizeof stamp, sizeof stamp);
    row_set_stamps(set)[position] = stamp + (uint32_t)application->action->records->step_shift;
  }
  application->created += set->count - count;
}

/* GCC removes a call of a function that only prefetches, unless it has inlined that function. */
static inline __attribute__((always_inline)) void prefetch_row(const struct row_set *set,
                                                               uint32_t position, size_t size) {
  if (position == ROW_ABSENT)
    return;
  const char *row = row_set_row(set, position);
  for (size_t offset = 0; offset < size; offset += CACHE_LINE)
    __builtin_prefetch(row + offset);
  if (set->has_stamps)
    __builtin_prefetch(&row_set_stamps(set)[position]);
}

static void apply_run(struct application *application, const struct access *access,
                      const struct id_run *run) {
  const struct action *action = application->action;
  const struct row_store *store = application->store;
  struct row_set *set = &run->shard->set;
  const uint32_t *positions = positions_of(access);
  size_t end = run->first + run->count, prefetched = run->first;
  for (size_t i = run->first; i < end; i++) {
    for (; prefetched < min_size(i + PREFETCH_DISTANCE, end); prefetched++)
      prefetch_row(set, positions[prefetched], application->prefetch_size);
    uint64_t id = access->ids[i];
    if (action->kind == ACTION_PUSH)
      application->update_row(use_row(application, run->shard, id, positions[i]),
                              action->values + i * application->values_size, &application->update);
    else if (action->kind == ACTION_IMPORT)
      import_row(application, set, id, i);
    else if (action->kind == ACTION_FILL)
      memcpy(use_row(application, run->shard, id, positions[i]),
             action->values + i * application->values_size, application->values_size);
    else
      store->type->get(action->out + i * application->out_size,
                       action->kind == ACTION_PULL
                           ? use_row(application, run->shard, id, positions[i])
                           : peek_row(application, set, id, positions[i]),
                       store->declaration.dim, 1);
  }
}

pslite_status row_store_apply(struct row_store *store, struct access *access,
                              const struct action *action, struct error *error) {
  const struct declaration *declaration = &store->declaration;
  bool pushes = action->kind == ACTION_PUSH;
  uint64_t stamp = pushes ? action->step : atomic_load(&store->steps);
  size_t values_size = declaration_values_size(declaration);
  struct application application = {
      .store = store,
      .action = action,
      .steps_before = stamp - pushes,
      .stamp = stamp,
      .values_size = values_size,
      .out_size = declaration->dim * store->type->size,
      .prefetch_size = min_size(action->out ? values_size : store->row_size, PREFETCH_SIZE),
      .update = pushes ? update_for_step(declaration, action->lr, stamp) : (struct update){0},
      .update_row =
          store->math->update[declaration->type == PSLITE_FLOAT64][declaration->optimizer]};
  pslite_status status = PSLITE_OK;
  for (size_t i = 0; i < access->run_count && status == PSLITE_OK; i++) {
    struct id_run *run = &runs_of(access)[i];
    struct stored_shard *shard = run->shard;
    pthread_mutex_lock(&shard->lock);
    stop_awaiting(run);
    if (UNLIKELY(run->layout != shard->set.layout)) {
      find_run(access, run);
      if (action->kind != ACTION_PEEK)
        status = row_set_reserve(&shard->set, shard->set.count + shard->awaited + run->absent, NULL,
                                 error);
    }
    if (status == PSLITE_OK)
      apply_run(&application, access, run);
    pthread_mutex_unlock(&shard->lock);
  }
  allowance_settle(store->allowance, 0, (int64_t)(application.created * store->row_cost));
  if (status == PSLITE_OK)
    return status;
  row_store_give_up(access);
  return FAIL(error, status, "%s. This server has changed some of the call's rows", error->text);
}

/* ---- Removing ---- */

static void remove_row(const struct row_store *store, struct stored_shard *shard, size_t position) {
  row_export_before_change(store, shard, position);
  row_export_before_change(store, shard, shard->set.count - 1);
  row_set_remove(&shard->set, position);
}

/* Frees the memory of the rows that a shard has lost since it had `count`, and returns how many. */
static size_t free_removed(struct row_store *store, struct stored_shard *shard, size_t count) {
  size_t removed = count - shard->set.count;
  if (removed)
    trim(shard);
  allowance_settle(store->allowance, 0, -(int64_t)(removed * store->row_cost));
  return removed;
}

/* Each removal moves another row, so each id is found again. */
size_t row_store_delete(struct row_store *store, const struct access *access) {
  size_t deleted = 0;
  uint64_t steps = atomic_load(&store->steps);
  for (size_t i = 0; i < access->run_count; i++) {
    const struct id_run *run = &runs_of(access)[i];
    struct row_set *set = &run->shard->set;
    pthread_mutex_lock(&run->shard->lock);
    size_t count = set->count;
    for (size_t j = run->first; j < run->first + run->count; j++) {
      uint32_t position = 0;
      if (row_set_find(set, &access->ids[j], 1, &position))
        continue;
      deleted += !row_has_expired(store, set, position, steps);
      remove_row(store, run->shard, position);
    }
    free_removed(store, run->shard, count);
    pthread_mutex_unlock(&run->shard->lock);
  }
  return deleted;
}

void row_store_drop(struct row_store *store, const struct shard_set *shards) {
  for (struct stored_shard *shard = store->held; shard < store->held + store->held_count; shard++) {
    struct row_set *set = &shard->set;
    pthread_mutex_lock(&shard->lock);
    size_t count = set->count;
    if (!shards->has)
      row_set_clear(set);
    for (size_t position = set->count; position--;)
      if (shard_set_has_key(shards, row_set_ids(set)[position]))
        row_set_remove(set, position);
    free_removed(store, shard, count);
    pthread_mutex_unlock(&shard->lock);
  }
}

/* Looks at up to `quota` rows, going down from where it stopped, and then again from the end. */
static size_t sweep_shard(struct row_store *store, struct stored_shard *shard, uint64_t steps,
                          size_t quota) {
  struct row_set *set = &shard->set;
  pthread_mutex_lock(&shard->lock);
  size_t count = set->count, position = min_size(shard->sweep_position, count);
  if (!position || quota >= count)
    position = count;
  for (; position && quota; quota--)
    if (row_has_expired(store, set, --position, steps))
      remove_row(store, shard, position);
  shard->sweep_position = position;
  size_t removed = free_removed(store, shard, count);
  pthread_mutex_unlock(&shard->lock);
  return removed;
}

void row_store_sweep(struct row_store *store, uint64_t step, size_t id_count) {
  if (store->declaration.expire_after && store->held_count)
    sweep_shard(store, &store->held[step % store->held_count], step, 256 + 4 * id_count);
}

bool row_store_sweep_all(struct row_store *store) {
  uint64_t steps = atomic_load(&store->steps);
  if (!store->declaration.expire_after || atomic_exchange(&store->swept_at, steps) == steps)
    return false;
  size_t removed = 0;
  for (uint32_t i = 0; i < store->held_count; i++)
    removed += sweep_shard(store, &store->held[i], steps, SIZE_MAX);
  return removed != 0;
}

size_t row_store_list(struct row_store *store, const struct stored_shard *shard, uint64_t *ids) {
  const struct row_set *set = &shard->set;
  if (!ids && !set->has_stamps)
    return set->count;
  uint64_t steps = atomic_load(&store->steps);
  size_t count = 0;
  for (size_t position = 0; position < set->count; position++) {
    if (ids)
      ids[count] = row_set_ids(set)[position];
    count += !row_has_expired(store, set, position, steps);
  }
  return count;
}

uint64_t row_store_count(struct row_store *store, bool counts_expired) {
  uint64_t count = 0;
  for (struct stored_shard *shard = store->held; shard < store->held + store->held_count; shard++) {
    pthread_mutex_lock(&shard->lock);
    count += counts_expired ? shard->set.count : row_store_list(store, shard, NULL);
    pthread_mutex_unlock(&shard->lock);
  }
  return count;
}
