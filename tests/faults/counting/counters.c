/* Pushes, pulls and push-pulls of random keys, several at a time. An answer must have exactly the
 * worker's pushes that were issued before it, and no other worker's count may fall. */
#include "counting.h"
#include "support/pattern.h"

#include <stdlib.h>
#include <string.h>

#define SMALL_KEYS 512
#define LARGE_KEYS 4 /* they follow the small ones; a table has none */
#define MOST_KEYS 64 /* in one request */
#define MOST_IN_FLIGHT 6

struct counters {
  struct stream *stream;
  pslite_worker *worker;
  pslite_table *table;
  uint32_t pushed[SMALL_KEYS + LARGE_KEYS];
  float seen[SMALL_KEYS + LARGE_KEYS][MOST_WORKERS];
};

struct request {
  unsigned operation;
  size_t key_count, size;
  uint64_t keys[MOST_KEYS], lengths[MOST_KEYS];
  uint32_t expected[MOST_KEYS];
  float *values, *out;
  pslite_status issued;
  pslite_ticket *ticket;
};

static size_t numbers_of(const struct stream *stream, uint64_t key) {
  static const size_t large[LARGE_KEYS] = {3000, 20000, 70000, 300000};
  return key < SMALL_KEYS ? 2 * stream->workers : large[key - SMALL_KEYS];
}

static void add_key(struct counters *counters, struct request *request, uint64_t key) {
  size_t index = request->key_count++;
  request->keys[index] = key;
  request->lengths[index] = numbers_of(counters->stream, key) * sizeof(float);
  request->size += request->lengths[index];
  request->expected[index] = counters->pushed[key] += (request->operation & PSLITE_PUSH) != 0;
}

static void fill_values(const struct counters *counters, struct request *request) {
  const struct stream *stream = counters->stream;
  float *value = request->values = calloc(1, request->size);
  for (size_t k = 0; k < request->key_count; k++) {
    size_t count = request->lengths[k] / sizeof(float);
    for (size_t i = stream->rank; i < count; i += stream->workers)
      value[i] = counters->table ? -1 : 1;
    value += count;
  }
}

static void issue(const struct counters *counters, struct request *request) {
  bool pushes = request->operation & PSLITE_PUSH, pulls = request->operation & PSLITE_PULL;
  if (pushes)
    fill_values(counters, request);
  request->out = pulls ? malloc(request->size) : NULL;
  if (counters->table) {
    pslite_table_call call = {.struct_size = sizeof call,
                              .ids = request->keys,
                              .id_count = request->key_count,
                              .values = request->values,
                              .values_size = pushes ? request->size : 0,
                              .out = request->out,
                              .out_size = pulls ? request->size : 0};
    request->issued =
        (pushes ? pslite_table_push : pslite_table_pull)(counters->table, &call, &request->ticket);
    return;
  }
  bool is_ragged = request->keys[request->key_count - 1] >= SMALL_KEYS && request->key_count > 1;
  pslite_transfer transfer = {.struct_size = sizeof transfer,
                              .keys = request->keys,
                              .key_count = request->key_count,
                              .values = request->values,
                              .values_size = pushes ? request->size : 0,
                              .lengths = pushes && is_ragged ? request->lengths : NULL,
                              .out = request->out,
                              .out_size = pulls ? request->size : 0,
                              .out_lengths = pulls && is_ragged ? request->lengths : NULL};
  request->issued = (!pulls   ? pslite_push
                     : pushes ? pslite_push_pull
                              : pslite_pull)(counters->worker, &transfer, &request->ticket);
}

/* Half of the requests start at one of a few keys, so that their order matters. */
static void issue_at_random(struct counters *counters, struct request *request) {
  uint64_t *random = &counters->stream->random;
  *request =
      (struct request){.operation = 1 + (unsigned)random_below(random, counters->table ? 2 : 3)};
  bool has_large = !counters->table && random_below(random, 24) == 0;
  size_t count = random_below(random, 2) ? 1 : 1 + random_below(random, MOST_KEYS);
  size_t first = random_below(random, random_below(random, 2) ? 4 : SMALL_KEYS);
  size_t stride = 1 + 2 * random_below(random, 8);
  for (size_t i = 0; i < count - has_large; i++)
    add_key(counters, request, (first + i * stride) % SMALL_KEYS);
  if (has_large)
    add_key(counters, request, SMALL_KEYS + random_below(random, LARGE_KEYS));
  issue(counters, request);
}

static bool check_value(struct counters *counters, uint64_t key, const float *value,
                        uint32_t expected) {
  const struct stream *stream = counters->stream;
  const char *name = stream_names[stream->kind];
  uint32_t most = stream->may_see_later_pushes ? counters->pushed[key] : expected;
  if (!(value[stream->rank] >= (float)expected && value[stream->rank] <= (float)most)) {
    report_violation("%s: key %d has %g of this worker's pushes, not %u", name, (int)key,
                     value[stream->rank], expected);
    return false;
  }
  for (size_t worker = 0; worker < stream->workers; worker++) {
    if (!(value[worker] >= counters->seen[key][worker])) {
      report_violation("%s: the count of worker %zu in key %d fell from %g to %g", name, worker,
                       (int)key, counters->seen[key][worker], value[worker]);
      return false;
    }
    counters->seen[key][worker] = value[worker];
  }
  size_t rest = numbers_of(stream, key) - stream->workers;
  const void *start = value, *shifted = value + stream->workers;
  if (memcmp(start, shifted, rest * sizeof(float)) == 0)
    return true;
  report_violation("%s: key %d has only part of a push", name, (int)key);
  return false;
}

static bool settle(struct counters *counters, struct request *request) {
  bool is_right = complete(counters->stream, request->issued, &request->ticket);
  const float *value = request->out;
  for (size_t k = 0; is_right && value && k < request->key_count; k++) {
    is_right = check_value(counters, request->keys[k], value, request->expected[k]);
    value += request->lengths[k] / sizeof(float);
  }
  free(request->values);
  free(request->out);
  return is_right;
}

static bool take_step(struct counters *counters) {
  struct request requests[MOST_IN_FLIGHT];
  size_t count = 1 + random_below(&counters->stream->random, MOST_IN_FLIGHT);
  for (size_t i = 0; i < count; i++)
    issue_at_random(counters, &requests[i]);
  bool is_right = true;
  for (size_t i = 0; i < count; i++)
    is_right &= settle(counters, &requests[i]);
  return is_right;
}

static bool visit_every_key(struct counters *counters, unsigned operation) {
  size_t total = SMALL_KEYS + (counters->table ? 0 : LARGE_KEYS);
  bool is_right = true;
  for (uint64_t key = 0; is_right && key < total;) {
    struct request request = {.operation = operation};
    while (key < total && request.key_count < MOST_KEYS)
      add_key(counters, &request, key++);
    issue(counters, &request);
    is_right = settle(counters, &request);
  }
  return is_right;
}

void *count_alone(void *argument) {
  struct stream *stream = argument;
  struct counters counters = {.stream = stream};
  if (stream->kind == PUSHES)
    require_ok(pslite_worker_open(stream->node, NULL, &counters.worker));
  else
    counters.table = open_counting_table(stream, numbers_of(stream, 0));
  bool is_right = (counters.worker || counters.table) && visit_every_key(&counters, PSLITE_PUSH);
  while (is_right && !stream->is_stopping && (is_right = take_step(&counters))) {
    stream->steps++;
    rest(stream);
  }
  if (is_right)
    visit_every_key(&counters, PSLITE_PULL);
  return NULL;
}
