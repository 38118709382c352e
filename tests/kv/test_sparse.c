/* Many keys with short values, placed by the default hash. */
#include "support/job.h"
#include "support/requests.h"

#define SOME_KEYS 30000
#define KEYS_FOR_TWO_THREADS 1100000
#define MAX_FLOATS 3
#define REPEATED_KEY 7
#define SPREAD UINT64_C(0x9e3779b97f4a7c15)
#define INVERSE_OF_SPREAD UINT64_C(0xf1de83e19937733d)

static float float_of(uint64_t key, size_t index) {
  return (float)(key % 9973 + index);
}

/* The keys must reach each server in the caller's order. Repeated keys aside, each of them is the
 * product of its index and SPREAD. */
static void expect_order(const pslite_request *request) {
  uint64_t previous = 0;
  for (size_t i = 0; i < request->key_count; i++) {
    if (request->keys[i] == REPEATED_KEY)
      continue;
    expect(request->keys[i] * INVERSE_OF_SPREAD > previous);
    previous = request->keys[i] * INVERSE_OF_SPREAD;
  }
}

/* Checks what was pushed, and answers with its negative. */
static void handle(void *context, pslite_request *request) {
  size_t floats = *(_Atomic size_t *)context, count = request->key_count * floats;
  const float *pushed = request->values;
  float *answer = NULL;
  expect_order(request);
  expect(!(request->operation & PSLITE_PUSH) || request->values_size == count * sizeof(float));
  expect_ok(pslite_reply_buffer(request, count * sizeof(float), (void **)&answer));
  for (size_t i = 0; i < request->key_count; i++)
    expect(pslite_place_by_hash(NULL, request->keys[i], 2) ==
           pslite_place_by_hash(NULL, request->keys[0], 2));
  for (size_t i = 0; i < count; i++) {
    answer[i] = -float_of(request->keys[i / floats], i % floats);
    expect(!pushed || pushed[i] == -answer[i]);
  }
  expect_ok(pslite_reply(request, request->operation & PSLITE_PULL
                                      ? ANSWER(VALUES(answer, count * sizeof(float)))
                                      : NULL));
}

static void exchange(pslite_worker *worker, const uint64_t *keys, size_t key_count, size_t floats) {
  size_t count = key_count * floats, size = count * sizeof(float);
  float *values = test_memory(size), *out = test_memory(size);
  for (size_t i = 0; i < count; i++)
    values[i] = float_of(keys[i / floats], i % floats);
  pslite_transfer *transfer =
      TRANSFER(.keys = keys, .key_count = key_count, VALUES(values, size), OUT(out, size));
  assert_ok(perform(pslite_push, worker, transfer));
  assert_ok(perform(pslite_pull, worker, transfer));
  transfer->out = values;
  assert_ok(perform(pslite_push_pull, worker, transfer));
  for (size_t i = 0; i < count; i++)
    assert_true(out[i] == -float_of(keys[i / floats], i % floats) && values[i] == out[i]);
}

/* One key in `period` is the same one. */
static void exchange_with_repeats(size_t key_count, size_t period) {
  static _Atomic size_t floats;
  struct job *job = job_shared();
  job_serve(job, (pslite_server_options){.handle = handle, .context = &floats});
  pslite_worker_options options = {.struct_size = sizeof options, .app = job->last_app};
  pslite_worker *worker;
  assert_ok(pslite_worker_open(job->workers[0]->node, &options, &worker));
  uint64_t *keys = test_memory(key_count * sizeof *keys);
  for (size_t i = 0; i < key_count; i++)
    keys[i] = i % period ? i * SPREAD : REPEATED_KEY;
  for (floats = 1; floats <= MAX_FLOATS; floats++)
    exchange(worker, keys, key_count, floats);
}

static void unsorted_ids_get_their_own_answers(void) {
  exchange_with_repeats(SOME_KEYS, SOME_KEYS);
}

static void so_they_do_when_repeats_crowd_one_server(void) {
  exchange_with_repeats(SOME_KEYS, 2);
  exchange_with_repeats(SOME_KEYS, 1);
}

static void and_when_two_threads_place_them(void) {
  if (!test_van_is("tcp")) /* placing is the same on every van */
    return;
  exchange_with_repeats(KEYS_FOR_TWO_THREADS, KEYS_FOR_TWO_THREADS);
  exchange_with_repeats(KEYS_FOR_TWO_THREADS, 2);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {TEST(unsorted_ids_get_their_own_answers),
                                      TEST(so_they_do_when_repeats_crowd_one_server),
                                      TEST(and_when_two_threads_place_them)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
