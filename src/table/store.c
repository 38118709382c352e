#include "table/store.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* The values of scattered keys are fetched this many runs before their turn. */
#define RUNS_AHEAD 24

/* A round is applied and cleared in steps of this many numbers, which stay in cache between. */
#define ROUND_STEP ((size_t)4096)

void store_init(struct store *store, const struct loops *loops, pslite_type type, pslite_rule rule,
                const struct loss *loss) {
  const struct type_loops *types = rule == PSLITE_AVERAGE ? wide_loops : loops->types;
  *store = (struct store){.type = &types[type],
                          .sum_type = &types[types[type].sum_type],
                          .loss = loss,
                          .layout = 1,
                          .rule = rule,
                          .first_tentative = SIZE_MAX};
  pthread_mutex_init(&store->lock, NULL);
}

void store_destroy(struct store *store) {
  table_free(&store->table);
  mapped_array_free(&store->values);
  mapped_array_free(&store->pushes);
  mapped_array_free(&store->sums);
  mapped_array_free(&store->is_named);
  mapped_array_free(&store->is_tentative);
  selection_free(&store->selection);
  selection_free(&store->named);
  pthread_mutex_destroy(&store->lock);
}

static size_t stored_size(const struct store *store) {
  return table_start(&store->table, store->table.count) * store->type->sum_size;
}

static pslite_status refuse_growth(const struct store *store, struct error *error) {
  return FAIL(error, PSLITE_NO_MEMORY,
              "there is no memory for %zu keys with %zu bytes. Add servers", store->table.count,
              stored_size(store));
}

static bool has_tentative(const struct store *store) {
  return store->first_tentative != SIZE_MAX;
}

static pslite_status loss_refuse(const struct loss *loss, uint64_t key, struct error *error) {
  return FAIL(error, PSLITE_VALUES_LOST,
              "server %d was restarted and has lost its values, so it doesn't hold key %" PRIu64
              ".\n"
              "  Restore them (PSLITE_COMMAND_RESTORE; in Python, worker.restore), or let them "
              "start from zero (pslite_accept_loss, worker.accept_loss or pslite serve "
              "--accept-loss).",
              loss->rank, key);
}

/* Keys from position `count_before` on have just been added. */
static pslite_status check_for_loss(const struct store *store, const pslite_request *request,
                                    const struct selection *selection, size_t count_before,
                                    struct error *error) {
  const char *is_tentative = store->is_tentative.address;
  const uint64_t *key = request->keys;
  for (size_t i = 0; i < selection->count; i++) {
    struct run run = selection->runs[i];
    for (size_t j = 0, position = run.position; j < run.count; j++, position++, key++)
      if (run.position == ABSENT
              ? request->operation & PSLITE_PULL
              : position >= count_before ||
                    (position >= store->first_tentative && is_tentative[position]))
        return loss_refuse(store->loss, *key, error);
  }
  return PSLITE_OK;
}

static pslite_status make_room(struct store *store, bool is_for_round, struct error *error) {
  size_t count = store->table.count;
  bool has_room = mapped_array_reserve(&store->values, stored_size(store)) &&
                  (store->rule != PSLITE_AVERAGE ||
                   mapped_array_reserve(&store->pushes, count * sizeof(uint64_t))) &&
                  ((!is_for_round && !has_tentative(store)) ||
                   mapped_array_reserve(&store->is_tentative, count));
  return has_room ? PSLITE_OK : refuse_growth(store, error);
}

static void note_tentative(struct store *store, const struct selection *selection,
                           size_t count_before, bool is_for_round) {
  char *is_tentative = store->is_tentative.address;
  if (is_for_round && store->table.count > count_before) {
    store->first_tentative = min_size(store->first_tentative, count_before);
    memset(is_tentative + count_before, 1, store->table.count - count_before);
  }
  for (size_t i = 0; !is_for_round && has_tentative(store) && i < selection->count; i++)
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

static inline void fetch_ahead(const struct store *store, const struct mapped_array *array,
                               const struct selection *selection, size_t index) {
  if (index + RUNS_AHEAD < selection->count &&
      selection->runs[index + RUNS_AHEAD].position != ABSENT)
    __builtin_prefetch(store_place(store, array, selection->runs[index + RUNS_AHEAD].position));
}

static void pour(const struct store *store, const struct mapped_array *array, sum_loop loop,
                 const struct selection *selection, struct progress *progress, const char *bytes,
                 size_t size) {
  const struct type_loops *type = store->type;
  struct progress at = *progress;
  for (size_t left = size / type->size; left;) {
    fetch_ahead(store, array, selection, at.run);
    struct run run = selection->runs[at.run];
    if (UNLIKELY(run.position == ABSENT)) {
      at.run++;
      continue;
    }
    size_t rest = table_extent(&store->table, run) - at.numbers, count = min_size(rest, left);
    loop((char *)store_place(store, array, run.position) + at.numbers * type->sum_size, bytes,
         count);
    bytes += count * type->size;
    left -= count;
    at = count == rest ? (struct progress){at.run + 1, 0}
                       : (struct progress){at.run, at.numbers + count};
  }
  *progress = at;
}

static void count_push(struct store *store, const struct selection *selection, bool replaces) {
  uint64_t *pushes = store->pushes.address;
  for (size_t i = 0; i < selection->count; i++) {
    struct run run = selection->runs[i];
    for (uint32_t j = 0; run.position != ABSENT && j < run.count; j++)
      pushes[run.position + j] = replaces ? 1 : pushes[run.position + j] + 1;
  }
}

void store_apply(struct store *store, const struct selection *selection, bool replaces,
                 struct progress *progress, const void *bytes, size_t size) {
  if (store->rule == PSLITE_AVERAGE && !progress->run && !progress->numbers)
    count_push(store, selection, replaces);
  pour(store, &store->values, replaces ? store->type->set : store->type->add, selection, progress,
       bytes, size);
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

/* ---- Answering ---- */

/* Writes the run's values, divided as the rule says, in `type`. Returns the end of them. */
static inline char *read_run(const struct store *store, const struct type_loops *type,
                             struct run run, char *out) {
  const uint64_t *pushes = store->pushes.address;
  while (run.count) {
    struct run alike = {run.position, pushes ? 1 : run.count};
    while (pushes && alike.count < run.count &&
           pushes[run.position + alike.count] == pushes[run.position])
      alike.count++;
    size_t count = table_extent(&store->table, alike);
    type->get(out, store_place(store, &store->values, run.position), count,
              pushes ? max_size(pushes[run.position], 1) : 1);
    out += count * type->size;
    run = (struct run){run.position + alike.count, run.count - alike.count};
  }
  return out;
}

/* The shape of a pull's answer. */
struct shape {
  size_t size;
  size_t absent_length; /* the keys that were never pushed share what else the worker expects */
  bool is_ragged;
};

static struct shape measure(const struct store *store, const pslite_request *request,
                            const struct selection *selection) {
  size_t numbers = 0, absent = 0;
  for (size_t i = 0; i < selection->count; i++) {
    struct run run = selection->runs[i];
    if (run.position == ABSENT)
      absent += run.count;
    else
      numbers += table_extent(&store->table, run);
  }
  size_t known = numbers * store->type->size;
  size_t length = absent && request->pull_size > known ? (request->pull_size - known) / absent : 0;
  bool absent_differ = absent && length != store->table.each * store->type->size;
  return (struct shape){known + absent * length, length,
                        request->key_count > max_size(absent, 1) &&
                            (store->table.is_ragged || absent_differ)};
}

static void list_lengths(const struct store *store, const struct selection *selection,
                         size_t absent_length, uint64_t *lengths) {
  for (size_t i = 0; i < selection->count; i++) {
    struct run run = selection->runs[i];
    for (uint32_t j = 0; j < run.count; j++)
      *lengths++ =
          run.position == ABSENT
              ? absent_length
              : table_extent(&store->table, (struct run){run.position + j, 1}) * store->type->size;
  }
}

static pslite_status answer_pull(const struct store *store, pslite_request *request,
                                 const struct selection *selection, struct error *error) {
  struct shape shape = measure(store, request, selection);
  void *buffer = NULL;
  pslite_status status = pslite_reply_buffer(request, shape.size, &buffer);
  if (status != PSLITE_OK)
    return status;
  uint64_t *lengths = shape.is_ragged ? malloc(request->key_count * sizeof *lengths) : NULL;
  if (shape.is_ragged && !lengths)
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory for the lengths of the answer");
  if (lengths)
    list_lengths(store, selection, shape.absent_length, lengths);
  char *out = buffer;
  for (size_t i = 0; i < selection->count; i++) {
    fetch_ahead(store, &store->values, selection, i);
    struct run run = selection->runs[i];
    size_t zeros = run.count * shape.absent_length;
    out = run.position == ABSENT ? (char *)memset(out, 0, zeros) + zeros
                                 : read_run(store, store->type, run, out);
  }
  (void)pslite_reply(request, &(pslite_answer){.struct_size = sizeof(pslite_answer),
                                               .values = buffer,
                                               .values_size = shape.size,
                                               .lengths = lengths});
  free(lengths);
  return PSLITE_OK;
}

void store_answer(struct store *store, pslite_request *request, const struct selection *selection) {
  if (!(request->operation & PSLITE_PULL))
    (void)pslite_reply(request, NULL);
  else if (answer_pull(store, request, selection, &thread_error) != PSLITE_OK)
    (void)pslite_reject(request, pslite_last_error());
}

/* ---- Rounds ---- */

/* How many of the first `most` flags equal the first. */
static size_t streak(const char *flags, size_t most) {
  const char *end = most > 1 ? memchr(flags, !flags[0], most) : NULL;
  return end ? (size_t)(end - flags) : most;
}

pslite_status store_name(struct store *store, const struct selection *selection,
                         struct error *error) {
  if (!mapped_array_reserve(&store->sums, stored_size(store)) ||
      !mapped_array_reserve(&store->is_named, store->table.count))
    return refuse_growth(store, error);
  char *is_named = store->is_named.address;
  for (size_t i = 0; i < selection->count; i++) {
    struct run rest = selection->runs[i];
    while (rest.count && rest.position != ABSENT) {
      struct run run = {rest.position, (uint32_t)streak(is_named + rest.position, rest.count)};
      if (!is_named[run.position]) {
        if (!selection_add(&store->named, run))
          return refuse_growth(store, error);
        memset(is_named + run.position, 1, run.count);
      }
      rest = (struct run){rest.position + run.count, rest.count - run.count};
    }
  }
  return PSLITE_OK;
}

void store_sum(struct store *store, const struct selection *selection, struct progress *progress,
               const void *bytes, size_t size) {
  pour(store, &store->sums, store->type->add, selection, progress, bytes, size);
}

static size_t extent_of(const struct store *store, size_t position) {
  return table_extent(&store->table, (struct run){(uint32_t)position, 1});
}

void *store_place_for_update(const struct store *store, size_t position) {
  if (store->rule != PSLITE_AVERAGE)
    return store_place(store, &store->values, position);
  return (char *)store_place(store, &store->sums, position) +
         extent_of(store, position) * store->sum_type->size;
}

void store_take_means(struct store *store, uint64_t worker_count) {
  for (size_t i = 0; store->rule == PSLITE_AVERAGE && i < store->named.count; i++) {
    struct run run = store->named.runs[i];
    for (uint32_t position = run.position; position < run.position + run.count; position++) {
      void *sums = store_place(store, &store->sums, position);
      store->sum_type->get(sums, sums, extent_of(store, position), worker_count);
      read_run(store, store->sum_type, (struct run){position, 1},
               store_place_for_update(store, position));
    }
  }
}

static void keep_means(struct store *store, struct run run, enum round_outcome outcome) {
  for (uint32_t position = run.position; position < run.position + run.count; position++) {
    store->sum_type->set(store_place(store, &store->values, position),
                         outcome == ROUND_BY_UPDATE ? store_place_for_update(store, position)
                                                    : store_place(store, &store->sums, position),
                         extent_of(store, position));
    ((uint64_t *)store->pushes.address)[position] = 1;
  }
}

/* The values of the keys that stay close up, as their positions do. */
static void drop_tentative(struct store *store) {
  const char *is_tentative = store->is_tentative.address;
  uint64_t *pushes = store->pushes.address;
  size_t count = store->table.count, kept = store->first_tentative;
  char *to = store_place(store, &store->values, kept);
  for (size_t position = kept; position < count; position++) {
    if (is_tentative[position])
      continue;
    size_t size = extent_of(store, position) * store->type->sum_size;
    to = (char *)memmove(to, store_place(store, &store->values, position), size) + size;
    if (pushes)
      pushes[kept] = pushes[position];
    kept++;
  }
  memset(to, 0, (size_t)((char *)store_place(store, &store->values, count) - to));
  if (pushes)
    memset(pushes + kept, 0, (count - kept) * sizeof *pushes);
  table_drop(&store->table, store->first_tentative, is_tentative);
  store->layout++;
}

void store_end_round(struct store *store, enum round_outcome outcome) {
  const struct type_loops *type = store->sum_type;
  bool applies = outcome == ROUND_BY_RULE && store->rule != PSLITE_AVERAGE;
  sum_loop loop = store->rule == PSLITE_ADD ? type->add : type->set;
  for (size_t i = 0; i < store->named.count; i++) {
    fetch_ahead(store, &store->values, &store->named, i);
    struct run run = store->named.runs[i];
    if (store->rule == PSLITE_AVERAGE && outcome != ROUND_FAILED)
      keep_means(store, run, outcome);
    char *values = store_place(store, &store->values, run.position);
    char *sums = store_place(store, &store->sums, run.position);
    for (size_t done = 0, all = table_extent(&store->table, run); done < all; done += ROUND_STEP) {
      size_t count = min_size(all - done, ROUND_STEP), offset = done * type->sum_size;
      if (applies)
        loop(values + offset, sums + offset, count);
      memset(sums + offset, 0, count * type->sum_size);
    }
    memset((char *)store->is_named.address + run.position, 0, run.count);
  }
  store->named.count = 0;
  if (!has_tentative(store))
    return;
  size_t count = store->table.count;
  if (outcome == ROUND_FAILED)
    drop_tentative(store);
  memset((char *)store->is_tentative.address + store->first_tentative, 0,
         count - store->first_tentative);
  store->first_tentative = SIZE_MAX;
}
