/* Values over 4 GiB, millions of keys, and millions of requests. Needs about 10 GiB of memory. */
#include "support/job.h"
#include "support/requests.h"

#include <unistd.h>

#define HUGE_SIZE (((size_t)4 << 30) + MIB + 24)

static void check_piece(void *context, pslite_request *request, size_t offset, const void *bytes,
                        size_t size) {
  (void)request;
  expect(atomic_fetch_add((atomic_size_t *)context, size) == offset);
  expect(pattern_matches_at(bytes, offset, size, 1));
}

static void acknowledge(void *context, pslite_request *request) {
  (void)context;
  expect_ok(pslite_reply(request, NULL));
}

static void ignore_release(void *context) {
  (void)context;
}

static void *place_there(void *context, pslite_request *request) {
  expect(request->values_size == HUGE_SIZE);
  return context;
}

static void answer_from_there(void *context, pslite_request *request) {
  const uint64_t lengths[] = {HUGE_SIZE - 8, 8};
  if (request->operation == PSLITE_PUSH)
    acknowledge(context, request);
  else
    expect_ok(pslite_reply(request, ANSWER(VALUES(context, HUGE_SIZE), .lengths = lengths,
                                           .released = ignore_release)));
}

static void check_whole(void *context, pslite_request *request) {
  expect(request->values_size == HUGE_SIZE && pattern_matches(request->values, HUGE_SIZE, 1));
  acknowledge(context, request);
}

static void assert_huge_push(pslite_worker *worker, const void *values) {
  pslite_ticket *ticket = issue(pslite_push, worker, TRANSFER(KEY(0), VALUES(values, HUGE_SIZE)));
  assert_ok(pslite_wait(ticket, PSLITE_FOREVER));
  pslite_release(ticket);
}

static void a_value_over_4_gib_arrives_in_chunks_and_whole(void) {
  allow_seconds(600);
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  char *values = patterned(HUGE_SIZE, 1);
  atomic_size_t received = 0;
  assert_huge_push(job_serve(job, (pslite_server_options){.handle = acknowledge,
                                                          .chunk = check_piece,
                                                          .context = &received}),
                   values);
  assert_int_equal(received, HUGE_SIZE);
  assert_huge_push(job_serve(job, (pslite_server_options){.handle = check_whole}), values);
  job_finish(job);
}

static void a_value_over_4_gib_is_placed_and_pulled_back(void) {
  allow_seconds(600);
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  char *values = patterned(HUGE_SIZE, 2);
  pslite_worker *worker =
      job_serve(job, (pslite_server_options){.handle = answer_from_there,
                                             .place = place_there,
                                             .context = test_memory(HUGE_SIZE)});
  assert_huge_push(worker, values);
  memset(values, 0, HUGE_SIZE);
  const uint64_t lengths[] = {HUGE_SIZE - 8, 8};
  pslite_ticket *ticket = issue(
      pslite_pull, worker, TRANSFER(KEYS(0, 2), OUT(values, HUGE_SIZE), .out_lengths = lengths));
  assert_ok(pslite_wait(ticket, PSLITE_FOREVER));
  pslite_release(ticket);
  assert_true(pattern_matches(values, HUGE_SIZE, 2));
  job_finish(job);
}

/* Each key's value is its low half; the answer is its high half. */
static void answer_high_halves(void *context, pslite_request *request) {
  (void)context;
  void *buffer = NULL;
  size_t wrong = 0;
  if (!expect_ok(pslite_reply_buffer(request, request->values_size, &buffer)))
    return;
  for (size_t i = 0; i < request->key_count; i++) {
    wrong += ((const uint32_t *)request->values)[i] != (uint32_t)request->keys[i];
    ((uint32_t *)buffer)[i] = (uint32_t)(request->keys[i] >> 32);
  }
  expect(wrong == 0);
  expect_ok(pslite_reply(request, ANSWER(VALUES(buffer, request->values_size))));
}

static void a_request_may_have_ten_million_keys(void) {
  const size_t count = 10000000, size = count * sizeof(uint32_t);
  struct job *job = job_start(PLAN(.servers = 4, .workers = 1));
  pslite_worker *worker = job_serve(job, (pslite_server_options){.handle = answer_high_halves});
  uint64_t *keys = test_memory(count * sizeof *keys), random = test_seed();
  uint32_t *values = test_memory(size);
  for (size_t i = 0; i < count; i++) {
    keys[i] = random_next(&random);
    values[i] = (uint32_t)keys[i];
  }
  assert_ok(
      perform(pslite_push_pull, worker,
              TRANSFER(.keys = keys, .key_count = count, VALUES(values, size), OUT(values, size))));
  for (size_t i = 0; i < count; i++)
    assert_int_equal(values[i], keys[i] >> 32);
  job_finish(job);
}

static size_t resident_bytes(void) {
  char text[128] = "";
  FILE *file = fopen("/proc/self/statm", "re");
  assert_non_null(file);
  assert_non_null(fgets(text, sizeof text, file));
  fclose(file);
  return strtoull(strchr(text, ' '), NULL, 10) * (size_t)sysconf(_SC_PAGESIZE);
}

static void acknowledge_once_open(void *open, pslite_request *request) {
  wait_at_gate(open);
  acknowledge(NULL, request);
}

static void push_many(pslite_worker *worker, size_t count) {
  for (size_t i = 0; i < count; i++)
    assert_ok(pslite_push(worker, TRANSFER(KEY(i % 64), VALUES(counting_keys(), 64)), NULL));
}

/* The warm-up gets as far ahead of the servers as a worker can, whichever of them is faster. */
static void memory_is_flat_over_millions_of_requests(void) {
  enum { MAX_UNSENT = 65536 };
  static atomic_bool open;
  allow_seconds(900);
  pslite_worker *worker = job_serve(
      job_shared(), (pslite_server_options){.handle = acknowledge_once_open, .context = &open});
  push_many(worker, MAX_UNSENT);
  open = true;
  size_t after_warming_up = 0;
  for (size_t million = 0; million < 4; million++) {
    push_many(worker, rounds(1000000));
    assert_ok(pslite_wait_all(worker, patience()));
    if (million == 0)
      after_warming_up = resident_bytes();
  }
  assert_in_range(resident_bytes(), 0, after_warming_up + 48 * MIB);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_value_over_4_gib_arrives_in_chunks_and_whole),
      TEST(a_value_over_4_gib_is_placed_and_pulled_back),
      TEST(a_request_may_have_ten_million_keys),
      TEST(memory_is_flat_over_millions_of_requests),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
