#include "aggregate/store.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

/* The values of scattered keys are fetched this many runs before their turn. */
#define RUNS_AHEAD 24

/* A round is applied and cleared in steps of this many numbers, which stay in cache between. */
#define ROUND_STEP ((size_t)4096)

void store_init(struct store *store, const struct loops *loops, pslite_type type,
                pslite_rule rule) {
  *store = (struct store){.type = &loops->types[type],
                          .sum_type = &loops->types[loops->types[type].sum_type],
                          .rule = rule};
  pthread_mutex_init(&store->lock, NULL);
}

void store_destroy(struct store *store) {
  table_free(&store->table);
  growing_free(&store->values);
  growing_free(&store->pushes);
  growing_free(&store->sums);
  growing_free(&store->is_named);
  selection_free(&store->selection);
  selection_free(&store->named);
  pthread_mutex_destroy(&store->lock);
}

static size_t stored_size(const struct store *store) {
  return table_start(&store->table, store->table.count) * store->type->sum_size;
}

static pslite_status refuse_growth(const struct store *store) {
  return FAIL(PSLITE_NO_MEMORY, "there is no memory for %zu keys with %zu bytes. Add servers",
              store->table.count, stored_size(store));
}

pslite_status store_select(struct store *store, const pslite_request *request,
                           struct selection *selection) {
  size_t count_before = store->table.count;
  pslite_status status = table_select(&store->table, request, store->type->size, selection);
  if (status != PSLITE_OK || store->table.count == count_before)
    return status;
  if (!growing_reserve(&store->values, stored_size(store)) ||
      (store->rule == PSLITE_AVERAGE &&
       !growing_reserve(&store->pushes, store->table.count * sizeof(uint64_t)))) {
    status = refuse_growth(store);
    table_truncate(&store->table, count_before);
  }
  return status;
}

static inline void fetch_ahead(const struct store *store, const struct growing *array,
                               const struct selection *selection, size_t index) {
  if (index + RUNS_AHEAD < selection->count &&
      selection->runs[index + RUNS_AHEAD].position != ABSENT)
    __builtin_prefetch(store_place(store, array, selection->runs[index + RUNS_AHEAD].position));
}

static void pour(const struct store *store, const struct growing *array, sum_loop loop,
                 const struct selection *selection, struct progress *progress, const char *bytes,
                 size_t size) {
  const struct type_loops *type = store->type;
  struct progress at = *progress;
  for (size_t left = size / type->size; left;) {
    fetch_ahead(store, array, selection, at.run);
    struct run run = selection->runs[at.run];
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

static void count_push(struct store *store, const struct selection *selection) {
  uint64_t *pushes = store->pushes.address;
  for (size_t i = 0; i < selection->count; i++)
    for (uint32_t j = 0; j < selection->runs[i].count; j++)
      pushes[selection->runs[i].position + j]++;
}

void store_apply(struct store *store, const struct selection *selection, struct progress *progress,
                 const void *bytes, size_t size) {
  if (store->rule == PSLITE_AVERAGE && !progress->run && !progress->numbers)
    count_push(store, selection);
  pour(store, &store->values, store->rule == PSLITE_ASSIGN ? store->type->set : store->type->add,
       selection, progress, bytes, size);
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
                                 const struct selection *selection) {
  struct shape shape = measure(store, request, selection);
  void *buffer = NULL;
  pslite_status status = pslite_reply_buffer(request, shape.size, &buffer);
  if (status != PSLITE_OK)
    return status;
  uint64_t *lengths = shape.is_ragged ? malloc(request->key_count * sizeof *lengths) : NULL;
  if (shape.is_ragged && !lengths)
    return FAIL(PSLITE_NO_MEMORY, "there is no memory for the lengths of the answer");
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
  else if (answer_pull(store, request, selection) != PSLITE_OK)
    (void)pslite_reject(request, pslite_last_error());
}

/* ---- Rounds ---- */

/* How many of the first `most` flags equal the first. */
static size_t streak(const char *flags, size_t most) {
  const char *end = most > 1 ? memchr(flags, !flags[0], most) : NULL;
  return end ? (size_t)(end - flags) : most;
}

pslite_status store_name(struct store *store, const struct selection *selection) {
  if (!growing_reserve(&store->sums, stored_size(store)) ||
      !growing_reserve(&store->is_named, store->table.count))
    return refuse_growth(store);
  char *is_named = store->is_named.address;
  for (size_t i = 0; i < selection->count; i++) {
    struct run rest = selection->runs[i];
    while (rest.count) {
      struct run run = {rest.position, (uint32_t)streak(is_named + rest.position, rest.count)};
      if (!is_named[run.position]) {
        if (!selection_add(&store->named, run))
          return refuse_growth(store);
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

void store_take_means(struct store *store, uint64_t worker_count) {
  uint64_t *pushes = store->pushes.address;
  for (size_t i = 0; pushes && i < store->named.count; i++) {
    struct run run = store->named.runs[i];
    void *sums = store_place(store, &store->sums, run.position);
    store->sum_type->get(sums, sums, table_extent(&store->table, run), worker_count);
    read_run(store, store->sum_type, run, store_place(store, &store->values, run.position));
    for (uint32_t j = 0; j < run.count; j++)
      pushes[run.position + j] = 1;
  }
}

void store_end_round(struct store *store, bool apply) {
  const struct type_loops *type = store->sum_type;
  sum_loop loop = store->rule == PSLITE_ADD ? type->add : type->set;
  for (size_t i = 0; i < store->named.count; i++) {
    fetch_ahead(store, &store->values, &store->named, i);
    struct run run = store->named.runs[i];
    char *values = store_place(store, &store->values, run.position);
    char *sums = store_place(store, &store->sums, run.position);
    for (size_t done = 0, all = table_extent(&store->table, run); done < all; done += ROUND_STEP) {
      size_t count = min_size(all - done, ROUND_STEP), offset = done * type->size;
      if (apply)
        loop(values + offset, sums + offset, count);
      memset(sums + offset, 0, count * type->size);
    }
    memset((char *)store->is_named.address + run.position, 0, run.count);
  }
  store->named.count = 0;
}
