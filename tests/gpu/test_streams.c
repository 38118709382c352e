/* A request follows its stream. Each stream is stalled until after the request is issued, so these
 * fail if the library ignores it, and hang if the library waits in the call. */
#include "gpu/depot.h"

enum { STALE = 1, FRESH = 2 };

static void assert_stored(pslite_worker *worker, size_t keys, size_t size, uint64_t seed) {
  char *out = test_memory(size);
  assert_ok(perform(pslite_pull, worker, TRANSFER(KEYS(0, keys), OUT(out, size))));
  assert_true(pattern_matches(out, size, seed));
}

static void assert_push_waits(pslite_worker *worker, char *buffer, size_t keys, size_t size,
                              bool on_default) {
  gpu_fill(buffer, size, STALE);
  struct gpu_stall stall = gpu_fill_later(buffer, size, FRESH, on_default);
  pslite_ticket *ticket = issue(
      pslite_push, worker, TRANSFER(KEYS(0, keys), VALUES(buffer, size), .stream = stall.stream));
  pslite_status early = pslite_wait(ticket, A_MOMENT);
  gpu_resume(&stall);
  assert_ok(settle(ticket));
  gpu_end_stall(&stall);
  assert_stored(worker, keys, size, FRESH);
  assert_int_equal(early, PSLITE_PENDING);
}

static void a_push_of_any_kind_waits_for_its_stream(void) {
  struct job *job = job_shared();
  for (enum gpu_kind kind = 0; kind < GPU_KIND_COUNT; kind++) {
    char *buffer = job_gpu_memory(job, kind, LARGE);
    assert_push_waits(store_open(job, STORE_WHOLE), buffer, 1, kind % 2 ? 100 : LARGE, false);
    assert_push_waits(store_open(job, STORE_WHOLE), buffer, 1000, 8000, false);
  }
}

static void a_push_without_a_stream_waits_for_the_default_one(void) {
  struct job *job = job_shared();
  for (enum gpu_kind kind = 0; kind <= GPU_POOLED; kind++)
    assert_push_waits(store_open(job, STORE_WHOLE), job_gpu_memory(job, kind, MIB), 1, MIB, true);
}

static void a_push_that_is_ready_waits_for_nothing(void) {
  struct job *job = job_shared();
  pslite_worker *worker = store_open(job, STORE_WHOLE);
  char *buffer = job_gpu_memory(job, GPU_PLAIN, 2 * MIB);
  assert_round_trip(worker, buffer, MIB, STALE);
  gpu_fill(buffer, MIB, FRESH);
  struct gpu_stall stall = gpu_fill_later(buffer + MIB, MIB, STALE, true);
  expect_ok(perform(pslite_push, worker,
                    TRANSFER(KEY(0), VALUES(buffer, MIB), .stream = PSLITE_NO_STREAM)));
  gpu_end_stall(&stall);
  assert_stored(worker, 1, MIB, FRESH);
}

static void a_push_from_gpu_to_gpu_waits_too(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  assert_push_waits(depot_open(job, GPU_PLAIN)->worker, job_gpu_memory(job, GPU_PLAIN, LARGE), 1,
                    LARGE, false);
  job_finish(job);
}

static void a_pull_leaves_its_buffer_to_earlier_work(void) {
  struct job *job = job_shared();
  pslite_worker *worker = store_open(job, STORE_WHOLE);
  char *buffer = job_gpu_memory(job, GPU_PLAIN, MIB);
  assert_round_trip(worker, buffer, MIB, FRESH);
  gpu_fill(buffer, MIB, STALE);
  struct gpu_stall stall = gpu_read_later(buffer, MIB);
  pslite_ticket *ticket =
      issue(pslite_pull, worker, TRANSFER(KEY(0), OUT(buffer, MIB), .stream = stall.stream));
  expect(pslite_wait(ticket, A_MOMENT) == PSLITE_PENDING);
  gpu_resume(&stall);
  assert_ok(settle(ticket));
  assert_true(gpu_matches(stall.bytes.address, MIB, STALE));
  assert_true(gpu_matches(buffer, MIB, FRESH));
  gpu_end_stall(&stall);
}

static void an_answer_waits_for_its_stream(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct depot *depot = depot_open(job, GPU_PLAIN);
  char *out = test_memory(LARGE);
  assert_round_trip(depot->worker, out, LARGE, STALE);
  struct gpu_stall stall = gpu_fill_later(depot_slot(depot, 0), LARGE, FRESH, false);
  depot->stream = stall.stream;
  pslite_ticket *ticket = issue(pslite_pull, depot->worker, TRANSFER(KEY(0), OUT(out, LARGE)));
  /* The server's thread is free meanwhile. */
  expect_ok(perform(pslite_push, depot->worker, TRANSFER(KEY(1))));
  expect(pslite_wait(ticket, A_MOMENT) == PSLITE_PENDING);
  gpu_resume(&stall);
  assert_ok(settle(ticket));
  assert_true(pattern_matches(out, LARGE, FRESH));
  gpu_end_stall(&stall);
  job_finish(job);
}

static void only_requests_for_the_same_key_wait_behind_it(void) {
  struct job *job = job_shared();
  pslite_worker *worker = store_open(job, STORE_WHOLE);
  char *buffer = job_gpu_memory(job, GPU_PLAIN, MIB), *out = test_memory(MIB);
  struct gpu_stall stall = gpu_fill_later(buffer, MIB, FRESH, false);
  pslite_ticket *push =
      issue(pslite_push, worker,
            TRANSFER(KEY(0), VALUES(buffer, MIB), .stream = stall.stream, .priority = 5));
  pslite_ticket *pull = issue(pslite_pull, worker, TRANSFER(KEY(0), OUT(out, MIB), .priority = 5));
  expect_ok(perform(pslite_push, worker, TRANSFER(KEY(2), VALUES(patterned(MIB, 3), MIB))));
  expect(pslite_test(pull) == PSLITE_PENDING);
  gpu_resume(&stall);
  assert_ok(settle(pull));
  assert_ok(settle(push));
  assert_true(pattern_matches(out, MIB, FRESH));
  gpu_end_stall(&stall);
}

static void hundreds_of_waiting_requests_keep_their_order(void) {
  enum { REQUESTS = 300 };
  struct job *job = job_shared();
  pslite_worker *worker = store_open(job, STORE_WHOLE);
  const size_t size = REQUESTS * sizeof(uint64_t);
  char *buffer = job_gpu_memory(job, GPU_PLAIN, size), *out = test_memory(size);
  struct gpu_stall stall = gpu_fill_later(buffer, size, FRESH, false);
  for (size_t i = 0; i < REQUESTS; i++) {
    expect_ok(pslite_push(
        worker, TRANSFER(KEY(i % 100), VALUES(buffer + 8 * i, 8), .stream = stall.stream), NULL));
    expect_ok(pslite_pull(worker, TRANSFER(KEY(i % 100), OUT(out + 8 * i, 8)), NULL));
  }
  gpu_resume(&stall);
  assert_ok(pslite_wait_all(worker, patience()));
  assert_true(pattern_matches(out, size, FRESH));
  gpu_end_stall(&stall);
}

static void a_waiting_request_can_be_cancelled_time_out_or_be_left(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  pslite_worker *worker = store_open(job, STORE_WHOLE);
  char *buffer = job_gpu_memory(job, GPU_PLAIN, MIB);
  struct gpu_stall stall = gpu_fill_later(buffer, MIB, FRESH, false);
  pslite_transfer transfer = *TRANSFER(KEY(0), VALUES(buffer, MIB), .stream = stall.stream);
  pslite_ticket *ticket = issue(pslite_push, worker, &transfer);
  pslite_ticket *behind = issue(pslite_pull, worker, TRANSFER(KEY(0)));
  expect_ok(pslite_cancel(ticket));
  expect_fails(pslite_wait(ticket, patience()), PSLITE_CANCELLED, "cancelled");
  expect(fate_at(ticket, 0) == PSLITE_FATE_NOT_HANDLED);
  pslite_release(ticket);
  expect_ok(settle(behind));
  transfer.deadline = A_MOMENT;
  expect_fails(perform(pslite_push, worker, &transfer), PSLITE_TIMED_OUT, "deadline");

  struct outcome outcome = {0};
  expect_ok(pslite_push(
      worker, TRANSFER(KEY(0), VALUES(buffer, MIB), .stream = stall.stream, NOTE(&outcome)), NULL));
  member_leave(job->workers[0], "the test leaves");
  gpu_end_stall(&stall);
  assert_int_equal(outcome.failures, 1);
  job_finish_with(job, PSLITE_PEER_LOST);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {TEST(a_push_of_any_kind_waits_for_its_stream),
                                      TEST(a_push_without_a_stream_waits_for_the_default_one),
                                      TEST(a_push_that_is_ready_waits_for_nothing),
                                      TEST(a_push_from_gpu_to_gpu_waits_too),
                                      TEST(a_pull_leaves_its_buffer_to_earlier_work),
                                      TEST(an_answer_waits_for_its_stream),
                                      TEST(only_requests_for_the_same_key_wait_behind_it),
                                      TEST(hundreds_of_waiting_requests_keep_their_order),
                                      TEST(a_waiting_request_can_be_cancelled_time_out_or_be_left)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
