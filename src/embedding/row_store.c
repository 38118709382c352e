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
                             uint32_t shard_count, struct allowance *allowance,
                             struct error *error) {
  store->declaration = *declaration;
  store->allowance = allowance;
  store->math = row_math_available(0);
  store->type = &loops_available(0)->types[declaration->type];
  store->row_size = (declaration->dim + declaration_state_count(declaration)) *
                    declaration_number_size(declaration);
  store->has_stamps = declaration->expire_after != 0;
  store->row_cost = store->row_size + ROW_OVERHEAD;
  pthread_mutex_init(&store->steps_lock, NULL);
  store->shards = calloc(shard_count, sizeof *store->shards);
  store->steps = calloc(shard_count, sizeof *store->steps);
  if (!store->shards || !store->steps)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  store->shard_count = shard_count;
  return PSLITE_OK;
}

static void destroy_shard(struct stored_shard *shard) {
  row_set_trim(&shard->set, 0);
  pthread_mutex_destroy(&shard->lock);
  free(shard);
}

void row_store_destroy(struct row_store *store) {
  for (uint32_t number = 0; number < store->shard_count; number++)
    if (row_store_shard(store, number))
      destroy_shard(row_store_shard(store, number));
  pthread_mutex_destroy(&store->steps_lock);
  free((void *)store->shards);
  free((void *)store->steps);
}

/* Returns NULL if there is no memory. */
static struct stored_shard *use_shard(struct row_store *store, uint32_t number) {
  struct stored_shard *shard = row_store_shard(store, number), *other = NULL;
  if (LIKELY(shard) || !(shard = calloc(1, sizeof *shard)))
    return shard;
  shard->number = number;
  pthread_mutex_init(&shard->lock, NULL);
  shard->set = (struct row_set){
      .row_size = store->row_size, .has_stamps = store->has_stamps, .phase = number};
  if (atomic_compare_exchange_strong(&store->shards[number], &other, shard))
    return shard;
  destroy_shard(shard);
  return other;
}

struct stored_shard *row_store_next(const struct row_store *store,
                                    const struct stored_shard *shard) {
  uint32_t number = shard ? shard->number + 1 : 0;
  while (number < store->shard_count && !row_store_shard(store, number))
    number++;
  return number < store->shard_count ? row_store_shard(store, number) : NULL;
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

static pslite_status divide_into_runs(struct row_store *store, struct access *access,
                                      struct error *error) {
  struct id_run *runs = runs_of(access);
  size_t run_count = 0;
  uint32_t previous = UINT32_MAX;
  for (size_t i = 0; i < access->count; i++) {
    uint32_t number = shard_of_key(access->ids[i], store->shard_count);
    if (number == previous) {
      runs[run_count - 1].count++;
      continue;
    }
    previous = UINT32_MAX;
    if (UNLIKELY(access->map && access->map->servers[number] != access->owner))
      return FAIL(error, PSLITE_INVALID, "id %" PRId64 " belongs to another server",
                  (int64_t)access->ids[i]);
    if (UNLIKELY(access->is_skipped) && access->is_skipped[number])
      continue;
    struct stored_shard *shard = use_shard(store, number);
    if (UNLIKELY(!shard))
      return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
    runs[run_count++] = (struct id_run){.shard = shard, .first = (uint32_t)i, .count = 1};
    previous = number;
  }
  access->run_count = run_count;
  return PSLITE_OK;
}

pslite_status row_store_find(struct row_store *store, struct access *access, struct error *error) {
  pslite_status status = divide_into_runs(store, access, error);
  if (status != PSLITE_OK)
    return status;
  access->absent = 0;
  for (struct id_run *run = runs_of(access); run < runs_of(access) + access->run_count; run++) {
    pthread_mutex_lock(&run->shard->lock);
    find_run(access, run);
    pthread_mutex_unlock(&run->shard->lock);
    if (run->absent && !access->absent) {
      size_t first = run->first;
      while (positions_of(access)[first] != ROW_ABSENT)
        first++;
      access->absent_id = access->ids[first];
    }
    access->absent += run->absent;
  }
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
  EACH_STORED_SHARD (shard, store) {
    pthread_mutex_lock(&shard->lock);
    shard->expected = shard->set.count;
    pthread_mutex_unlock(&shard->lock);
  }
}

void row_store_expect(struct row_store *store, uint32_t number, size_t count) {
  struct stored_shard *shard = count ? use_shard(store, number) : row_store_shard(store, number);
  if (!shard)
    return;
  pthread_mutex_lock(&shard->lock);
  shard->expected = count;
  if (!count)
    trim(shard);
  pthread_mutex_unlock(&shard->lock);
}

/* ---- Steps ---- */

/* The caller holds `steps_lock`. A reader needs no order between one count and anything else. */
static void store_steps(struct row_store *store, uint32_t number, uint64_t steps) {
  atomic_store_explicit(&store->steps[number], steps, memory_order_relaxed);
}

void row_store_set_steps(struct row_store *store, struct shard_run shards, uint64_t steps) {
  pthread_mutex_lock(&store->steps_lock);
  for (uint32_t number = shards.first; number < shards.end; number++)
    store_steps(store, number, steps);
  atomic_store(&store->swept_at, UINT64_MAX);
  pthread_mutex_unlock(&store->steps_lock);
}

/* The caller holds `steps_lock`. */
static void give_steps(const struct row_store *store, const struct access *access, uint64_t lag) {
  for (struct id_run *run = runs_of(access); run < runs_of(access) + access->run_count; run++) {
    uint64_t latest = row_store_steps(store, run->shard->number);
    run->step = latest > lag ? latest - lag : 1;
  }
}

uint64_t row_store_take_step(struct row_store *store, struct access *access,
                             struct shard_runs shards) {
  pthread_mutex_lock(&store->steps_lock);
  EACH_SHARD (number, shards)
    if (LIKELY(!access->is_skipped) || !access->is_skipped[number])
      store_steps(store, number, row_store_steps(store, number) + 1);
  give_steps(store, access, 0);
  uint64_t step_count = atomic_fetch_add(&store->step_count, 1) + 1;
  pthread_mutex_unlock(&store->steps_lock);
  return step_count;
}

void row_store_rejoin_step(struct row_store *store, struct access *access, uint64_t step_count) {
  pthread_mutex_lock(&store->steps_lock);
  give_steps(store, access, step_count ? atomic_load(&store->step_count) - step_count : 0);
  pthread_mutex_unlock(&store->steps_lock);
}

/* ---- Applying ---- */

/* What the rows of one action have in common. The steps are those of the current run. */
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
                       size_t index, size_t position) {
  const struct row_store *store = application->store;
  const void *const *column = application->action->records->columns + 1;
  size_t count = set->count;
  if (position == ROW_ABSENT)
    position = row_set_add(set, id);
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
      import_row(application, set, id, i, positions[i]);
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

/* A push never has the step 0, so its first run computes the update. */
static void set_steps(struct application *application, const struct id_run *run) {
  const struct row_store *store = application->store;
  bool pushes = application->action->kind == ACTION_PUSH;
  uint64_t stamp = pushes ? run->step : row_store_steps(store, run->shard->number);
  if (pushes && stamp != application->stamp)
    application->update = update_for_step(&store->declaration, application->action->lr, stamp);
  application->stamp = stamp;
  application->steps_before = stamp - pushes;
}

pslite_status row_store_apply(struct row_store *store, struct access *access,
                              const struct action *action, struct error *error) {
  const struct declaration *declaration = &store->declaration;
  size_t values_size = declaration_values_size(declaration);
  struct application application = {
      .store = store,
      .action = action,
      .values_size = values_size,
      .out_size = declaration->dim * store->type->size,
      .prefetch_size = min_size(action->out ? values_size : store->row_size, PREFETCH_SIZE),
      .update_row =
          store->math->update[declaration->type == PSLITE_FLOAT64][declaration->optimizer]};
  pslite_status status = PSLITE_OK;
  for (size_t i = 0; i < access->run_count && status == PSLITE_OK; i++) {
    struct id_run *run = &runs_of(access)[i];
    struct stored_shard *shard = run->shard;
    set_steps(&application, run);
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

/* ---- Copying ---- */

struct records row_store_describe(const struct row_store *store, size_t count, const uint64_t *ids,
                                  const char *rows, const uint32_t *stamps) {
  struct records records = {.count = count, .columns = {ids}};
  size_t column = 1;
  for (size_t offset = 0; offset < store->row_size; column++) {
    records.columns[column] = rows + offset;
    records.strides[column] = store->row_size;
    offset += row_store_part_size(store, offset);
  }
  records.columns[column] = store->has_stamps ? stamps : NULL;
  return records;
}

struct records row_store_copy_rows(struct row_store *store, const struct access *access,
                                   bool only_absent, void *memory) {
  uint64_t *ids = memory;
  uint32_t *stamps = (uint32_t *)(ids + access->count);
  char *rows = (char *)(stamps + access->count);
  size_t count = 0;
  for (struct id_run *run = runs_of(access); run < runs_of(access) + access->run_count; run++) {
    const struct row_set *set = &run->shard->set;
    pthread_mutex_lock(&run->shard->lock);
    for (size_t i = run->first; i < run->first + run->count; i++) {
      if (!only_absent && run->layout == set->layout &&
          i + PREFETCH_DISTANCE < run->first + run->count)
        prefetch_row(set, positions_of(access)[i + PREFETCH_DISTANCE],
                     min_size(store->row_size, PREFETCH_SIZE));
      uint32_t position = positions_of(access)[i];
      bool is_placed = position != ROW_ABSENT;
      if ((only_absent && is_placed) || ((!is_placed || run->layout != set->layout) &&
                                         row_set_find(set, &access->ids[i], 1, &position)))
        continue;
      ids[count] = access->ids[i];
      stamps[count] = set->has_stamps ? row_set_stamps(set)[position] : 0;
      memcpy(rows + count++ * store->row_size, row_set_row(set, position), store->row_size);
    }
    pthread_mutex_unlock(&run->shard->lock);
  }
  return row_store_describe(store, count, ids, rows, stamps);
}

size_t row_store_copy_ids(const struct access *access, uint64_t *memory) {
  size_t count = 0;
  for (struct id_run *run = runs_of(access); run < runs_of(access) + access->run_count; run++) {
    memcpy(memory + count, access->ids + run->first, run->count * sizeof *memory);
    count += run->count;
  }
  return count;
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
size_t row_store_count_found(struct row_store *store, const struct access *access, bool deletes) {
  size_t found = 0;
  for (size_t i = 0; i < access->run_count; i++) {
    const struct id_run *run = &runs_of(access)[i];
    struct row_set *set = &run->shard->set;
    uint64_t steps = row_store_steps(store, run->shard->number);
    pthread_mutex_lock(&run->shard->lock);
    size_t count = set->count;
    for (size_t j = run->first; j < run->first + run->count; j++) {
      uint32_t position = 0;
      if (row_set_find(set, &access->ids[j], 1, &position))
        continue;
      found += !row_has_expired(store, set, position, steps);
      if (deletes)
        remove_row(store, run->shard, position);
    }
    free_removed(store, run->shard, count);
    pthread_mutex_unlock(&run->shard->lock);
  }
  return found;
}

void row_store_drop(struct row_store *store, struct stored_shard *shard) {
  pthread_mutex_lock(&shard->lock);
  size_t count = shard->set.count;
  row_set_clear(&shard->set);
  free_removed(store, shard, count);
  pthread_mutex_unlock(&shard->lock);
}

/* Looks at up to `quota` rows, going down from where it stopped, and then again from the end. */
static size_t sweep_shard(struct row_store *store, struct stored_shard *shard, size_t quota,
                          bool is_in_step) {
  struct row_set *set = &shard->set;
  pthread_mutex_lock(&shard->lock);
  uint64_t steps = row_store_steps(store, shard->number) - is_in_step;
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

/* The shards take turns, by their count of steps. */
void row_store_sweep(struct row_store *store, struct shard_runs shards, size_t id_count,
                     bool is_in_step) {
  if (!store->has_stamps || !shards.count)
    return;
  size_t index = row_store_steps(store, shards.all->first) % shard_runs_total(shards);
  EACH_SHARD (number, shards)
    if (index-- == 0 && row_store_shard(store, number))
      sweep_shard(store, row_store_shard(store, number), 256 + 4 * id_count, is_in_step);
}

bool row_store_sweep_all(struct row_store *store) {
  uint64_t step_count = atomic_load(&store->step_count);
  if (!store->has_stamps || atomic_exchange(&store->swept_at, step_count) == step_count)
    return false;
  size_t removed = 0;
  EACH_STORED_SHARD (shard, store)
    removed += sweep_shard(store, shard, SIZE_MAX, false);
  return removed != 0;
}

size_t row_store_list(struct row_store *store, const struct stored_shard *shard, uint64_t *ids) {
  const struct row_set *set = &shard->set;
  if (!ids && !set->has_stamps)
    return set->count;
  uint64_t steps = row_store_steps(store, shard->number);
  size_t count = 0;
  for (size_t position = 0; position < set->count; position++) {
    if (ids)
      ids[count] = row_set_ids(set)[position];
    count += !row_has_expired(store, set, position, steps);
  }
  return count;
}

uint64_t row_store_count(struct row_store *store, uint32_t number, bool counts_expired) {
  struct stored_shard *shard = row_store_shard(store, number);
  if (!shard)
    return 0;
  pthread_mutex_lock(&shard->lock);
  uint64_t count = counts_expired ? shard->set.count : row_store_list(store, shard, NULL);
  pthread_mutex_unlock(&shard->lock);
  return count;
}
