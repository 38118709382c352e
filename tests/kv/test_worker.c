/* What a request can carry, and how its answer comes back. */
#include "support/probe.h"
#include "support/store.h"

static const size_t sizes[] = {1, 8, 1000, 20 * KIB, 300 * KIB + 1, 2 * MIB + 24};

static void a_pull_returns_what_was_pushed(void) {
  pslite_worker *worker = store_open(job_shared(), STORE_WHOLE);
  for (size_t i = 0; i < COUNT(sizes); i++) {
    size_t size = sizes[i];
    char *out = test_memory(size);
    assert_ok(perform(pslite_push, worker, TRANSFER(KEY(i), VALUES(patterned(size, i), size))));
    assert_ok(perform(pslite_pull, worker, TRANSFER(KEY(i), OUT(out, size))));
    assert_true(pattern_matches(out, size, i));
  }
}

static void one_worker_sees_what_another_pushed(void) {
  struct job *job = job_shared();
  uint32_t app = store_serve(job, STORE_WHOLE);
  char out[400];
  assert_ok(perform(pslite_push, job_open_worker(job, 0, app, 0),
                    TRANSFER(KEYS(0, 4), VALUES(patterned(sizeof out, 1), sizeof out))));
  assert_ok(perform(pslite_pull, job_open_worker(job, 1, app, 0),
                    TRANSFER(KEYS(0, 4), OUT(out, sizeof out))));
  assert_true(pattern_matches(out, sizeof out, 1));
}

static void a_push_pull_may_use_one_buffer(void) {
  struct probe *probe = probe_open(job_shared());
  for (size_t i = 0; i < COUNT(sizes); i++) {
    char *buffer = patterned(sizes[i], PROBE_SEED);
    assert_ok(perform(pslite_push_pull, probe->worker,
                      TRANSFER(KEY(i), VALUES(buffer, sizes[i]), OUT(buffer, sizes[i]))));
    assert_true(probe_sighting(probe, i)->patterned);
    assert_true(pattern_matches(buffer, sizes[i], i));
  }
}

/* One server's answer is longer than what it was pushed, and so covers bytes that the other server,
 * which is late, has yet to get. */
static void one_buffer_is_not_overwritten_before_it_is_sent(void) {
  struct probe *probe = probe_open(job_shared());
  const size_t size = 6 * MIB;
  const uint64_t lengths[] = {8, size - 8};
  char *buffer = test_memory(size);
  pattern_fill(buffer + 8, size - 8, PROBE_SEED);
  pslite_ticket *blocker = probe_block(probe, 1);
  pslite_ticket *ticket =
      issue(pslite_push_pull, probe->worker,
            TRANSFER(KEYS(2, 2), VALUES(buffer, size), .lengths = lengths, OUT(buffer, size)));
  assert_pending(pslite_wait(ticket, 4 * A_MOMENT));
  probe->open = true;
  assert_ok(settle(blocker));
  assert_ok(settle(ticket));
  assert_true(probe_sighting(probe, probe_find(probe, 3))->patterned);
  assert_true(pattern_matches(buffer, size / 2, 2));
  assert_true(pattern_matches(buffer + size / 2, size / 2, 3));
}

static void answers_come_in_the_callers_order(void) {
  struct probe *probe = probe_open(job_shared());
  const uint64_t keys[] = {UINT64_MAX, 4, 0, 7, 4, (uint64_t)1 << 63, UINT64_MAX, 1};
  const uint64_t at_server[2][4] = {{4, 0, 4, (uint64_t)1 << 63}, {UINT64_MAX, 7, UINT64_MAX, 1}};
  char out[COUNT(keys)][13];
  assert_ok(perform(pslite_pull, probe->worker,
                    TRANSFER(.keys = keys, .key_count = COUNT(keys), OUT(out, sizeof out))));
  for (size_t i = 0; i < COUNT(keys); i++)
    assert_true(pattern_matches(out[i], sizeof out[i], keys[i]));
  assert_int_equal(probe->seen, 2);
  for (size_t i = 0; i < 2; i++) {
    const struct sighting *seen = probe_sighting(probe, i);
    assert_int_equal(seen->fields.key_count, 4);
    assert_memory_equal(seen->keys, at_server[seen->server], sizeof at_server[0]);
  }
}

static void the_handler_is_told_all_about_a_request(void) {
  struct job *job = job_shared();
  struct probe *probe = probe_open(job);
  const uint64_t keys[] = {9, 3, 5}, lengths[] = {10, 0, 30};
  char out[60];
  assert_ok(perform(pslite_push_pull, job_open_worker(job, 1, probe->app, 0),
                    TRANSFER(.keys = keys, .key_count = 3, VALUES(patterned(40, PROBE_SEED), 40),
                             .lengths = lengths, OUT(out, sizeof out), .command = INT32_MIN,
                             .priority = -5)));
  const struct sighting *seen = probe_await(probe, 0);
  assert_int_equal(seen->server, 1);
  assert_int_equal(seen->fields.operation, PSLITE_PUSH | PSLITE_PULL);
  assert_int_equal(seen->fields.worker, 1);
  assert_int_equal(seen->fields.app, probe->app);
  assert_true(seen->fields.command == INT32_MIN && seen->fields.priority == -5);
  assert_int_equal(seen->fields.thread, 0);
  assert_int_equal(seen->fields.values_size, 40);
  assert_int_equal(seen->fields.pull_size, sizeof out);
  assert_null(seen->fields.user);
  assert_memory_equal(seen->keys, keys, sizeof keys);
  assert_memory_equal(seen->lengths, lengths, sizeof lengths);
  assert_true(seen->patterned);

  assert_ok(perform(pslite_push, probe->worker, TRANSFER(KEY(0), VALUES(out, 4))));
  assert_int_equal(probe_await(probe, 1)->fields.operation, PSLITE_PUSH);
  assert_ok(perform(pslite_pull, probe->worker, TRANSFER(KEY(0))));
  assert_int_equal(probe_await(probe, 2)->fields.operation, PSLITE_PULL);
  assert_int_equal(probe_await(probe, 2)->fields.pull_size, 0);
  assert_int_equal(probe_await(probe, 2)->fields.values_size, 0);
}

static const uint64_t uneven[] = {5, 0, 70000, 1, 0, 300};
enum { UNEVEN_SIZE = 70306 };

static pslite_worker *push_uneven(void) {
  pslite_worker *worker = store_open(job_shared(), STORE_WHOLE);
  assert_ok(perform(pslite_push, worker,
                    TRANSFER(KEYS(0, COUNT(uneven)), VALUES(patterned(UNEVEN_SIZE, 2), UNEVEN_SIZE),
                             .lengths = uneven)));
  return worker;
}

static void a_pull_may_state_each_length(void) {
  char *out = test_memory(UNEVEN_SIZE);
  pslite_ticket *ticket =
      issue(pslite_pull, push_uneven(),
            TRANSFER(KEYS(0, COUNT(uneven)), OUT(out, UNEVEN_SIZE), .out_lengths = uneven));
  assert_ok(pslite_wait(ticket, PSLITE_FOREVER));
  assert_true(pattern_matches(out, UNEVEN_SIZE, 2));
  const void *values = NULL;
  const uint64_t *lengths = NULL;
  size_t size = 0;
  assert_ok(pslite_get_pulled(ticket, &values, &size, &lengths));
  assert_true(values == out && size == UNEVEN_SIZE && lengths == uneven);
  pslite_release(ticket);
}

static void a_pull_may_accept_any_lengths_that_fit(void) {
  char *out = test_memory(UNEVEN_SIZE + 100);
  uint64_t found[COUNT(uneven)];
  pslite_ticket *ticket =
      issue(pslite_pull, push_uneven(),
            TRANSFER(KEYS(0, COUNT(uneven)), OUT(out, UNEVEN_SIZE + 100), .found_lengths = found));
  assert_ok(pslite_wait(ticket, PSLITE_FOREVER));
  assert_memory_equal(found, uneven, sizeof found);
  assert_true(pattern_matches(out, UNEVEN_SIZE, 2));
  size_t size = 0;
  assert_ok(pslite_get_pulled(ticket, NULL, &size, NULL));
  assert_int_equal(size, UNEVEN_SIZE);
  pslite_release(ticket);
}

static void the_library_can_size_the_buffer(void) {
  pslite_worker *worker = push_uneven();
  pslite_ticket *ticket = issue(pslite_pull, worker, TRANSFER(KEYS(0, COUNT(uneven))));
  assert_ok(pslite_wait(ticket, PSLITE_FOREVER));
  const void *values = NULL;
  const uint64_t *lengths = NULL;
  size_t size = 0;
  assert_ok(pslite_get_pulled(ticket, NULL, NULL, NULL));
  assert_ok(pslite_get_pulled(ticket, &values, &size, &lengths));
  /* They last as long as the ticket, whatever happens meanwhile. */
  for (int i = 0; i < 4; i++)
    assert_ok(perform(pslite_push_pull, worker,
                      TRANSFER(KEYS(0, 2), VALUES(patterned(UNEVEN_SIZE, 3), UNEVEN_SIZE))));
  assert_int_equal(size, UNEVEN_SIZE);
  assert_memory_equal(lengths, uneven, sizeof uneven);
  assert_true(pattern_matches(values, size, 2));
  pslite_release(ticket);
}

static void values_may_be_empty(void) {
  pslite_worker *worker = push_uneven();
  assert_ok(perform(pslite_push, worker, TRANSFER(KEYS(0, 3))));
  pslite_ticket *ticket = issue(pslite_pull, worker, TRANSFER(KEYS(0, 3)));
  assert_ok(pslite_wait(ticket, PSLITE_FOREVER));
  const uint64_t *lengths = NULL;
  size_t size = 1;
  assert_ok(pslite_get_pulled(ticket, NULL, &size, &lengths));
  assert_true(size == 0 && lengths[0] == 0 && lengths[1] == 0 && lengths[2] == 0);
  pslite_release(ticket);
}

static void a_request_may_have_many_keys(void) {
  size_t count = rounds(100000), size = count * sizeof(float);
  pslite_worker *worker = store_open(job_shared(), STORE_WHOLE);
  uint64_t *keys = test_memory(count * sizeof *keys), *reversed = test_memory(count * sizeof *keys);
  uint64_t state = test_seed();
  for (size_t i = 0; i < count; i++)
    keys[i] = reversed[count - 1 - i] = random_next(&state);
  uint32_t *values = patterned(size, 4), *out = test_memory(size);
  assert_ok(perform(pslite_push, worker,
                    TRANSFER(.keys = keys, .key_count = count, VALUES(values, size))));
  assert_ok(
      perform(pslite_pull, worker, TRANSFER(.keys = reversed, .key_count = count, OUT(out, size))));
  for (size_t i = 0; i < count; i++)
    assert_int_equal(out[count - 1 - i], values[i]);
}

static void the_transfer_struct_is_copied(void) {
  struct probe *probe = probe_open(job_shared());
  char out[32];
  pslite_transfer *transfer = must_allocate(sizeof *transfer);
  *transfer = *TRANSFER(KEY(6), OUT(out, sizeof out), .command = PROBE_HOLD);
  pslite_ticket *ticket = issue(pslite_pull, probe->worker, transfer);
  memset(transfer, 0xff, sizeof *transfer);
  free(transfer);
  probe_answer(probe, 0);
  assert_ok(settle(ticket));
  assert_true(pattern_matches(out, sizeof out, 6));
}

static void applications_share_a_node_and_nothing_else(void) {
  pslite_worker *workers[3];
  for (size_t i = 0; i < COUNT(workers); i++) {
    workers[i] = store_open(job_shared(), STORE_WHOLE);
    assert_ok(pslite_push(workers[i], TRANSFER(KEYS(0, 2), VALUES(patterned(64, i), 64)), NULL));
  }
  for (size_t i = 0; i < COUNT(workers); i++) {
    char out[64];
    assert_ok(perform(pslite_pull, workers[i], TRANSFER(KEYS(0, 2), OUT(out, sizeof out))));
    assert_true(pattern_matches(out, sizeof out, i));
    assert_ok(pslite_wait_all(workers[i], patience()));
  }
}

static int place_on_given(void *context, uint64_t key, int server_count) {
  (void)key;
  expect(server_count == 2);
  return *(const int *)context;
}

static void assert_placed(struct probe *probe, pslite_placement chosen, pslite_placement expected) {
  int given = 1;
  pslite_worker_options options = {.struct_size = sizeof options,
                                   .app = probe->app,
                                   .placement = chosen,
                                   .placement_context = &given};
  pslite_worker *worker = NULL;
  assert_ok(pslite_worker_open(probe->job->workers[0]->node, &options, &worker));
  uint64_t state = 5;
  for (int i = 0; i < 16; i++) {
    uint64_t key = random_next(&state);
    assert_ok(perform(pslite_push, worker, TRANSFER(.keys = &key, .key_count = 1)));
    assert_int_equal(probe_await(probe, probe->seen - 1)->server, expected(&given, key, 2));
  }
}

static void keys_go_where_the_placement_says(void) {
  struct probe *probe = probe_open(job_shared());
  assert_placed(probe, NULL, pslite_place_by_hash);
  assert_placed(probe, place_on_given, place_on_given);
  assert_placed(probe_open(job_shared()), pslite_place_by_range, pslite_place_by_range);
}

static void acknowledge(void *context, pslite_request *request) {
  expect(request->app == 0);
  ++*(atomic_int *)context;
  expect_ok(pslite_reply(request, NULL));
}

static void a_worker_without_options_uses_application_0(void) {
  struct job *job = job_shared();
  atomic_int *handled = job_memory(job, sizeof *handled);
  pslite_server_options options = {
      .struct_size = sizeof options, .handle = acknowledge, .context = handled};
  assert_ok(pslite_serve(job->servers[pslite_place_by_hash(NULL, 9, 2)]->node, &options));
  pslite_worker *worker = NULL;
  assert_ok(pslite_worker_open(job->workers[0]->node, NULL, &worker));
  assert_ok(perform(pslite_push, worker, TRANSFER(KEY(9))));
  assert_int_equal(*handled, 1);
}

static void stats_count_requests_and_bytes(void) {
  struct job *job = job_shared();
  struct probe *probe = probe_open(job);
  const size_t size = 200 * KIB;
  pslite_stats worker = member_stats(job->workers[0]), server = member_stats(job->servers[1]);
  assert_ok(perform(
      pslite_push_pull, probe->worker,
      TRANSFER(KEYS(0, 2), VALUES(test_memory(size), size), OUT(test_memory(2 * size), 2 * size))));
  pslite_stats now = member_stats(job->workers[0]);
  assert_int_equal(now.requests - worker.requests, 2);
  assert_in_range(now.sent_bytes - worker.sent_bytes, size, size + 16 * KIB);
  assert_in_range(now.received_bytes - worker.received_bytes, 2 * size, 2 * size + 16 * KIB);
  assert_int_equal(now.work_requests > worker.work_requests, test_van_pins());
  now = member_stats(job->servers[1]);
  assert_int_equal(now.requests - server.requests, 1);
  assert_in_range(now.received_bytes - server.received_bytes, size / 2, size / 2 + 16 * KIB);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_pull_returns_what_was_pushed),
      TEST(one_worker_sees_what_another_pushed),
      TEST(a_push_pull_may_use_one_buffer),
      TEST(one_buffer_is_not_overwritten_before_it_is_sent),
      TEST(answers_come_in_the_callers_order),
      TEST(the_handler_is_told_all_about_a_request),
      TEST(a_pull_may_state_each_length),
      TEST(a_pull_may_accept_any_lengths_that_fit),
      TEST(the_library_can_size_the_buffer),
      TEST(values_may_be_empty),
      TEST(a_request_may_have_many_keys),
      TEST(the_transfer_struct_is_copied),
      TEST(applications_share_a_node_and_nothing_else),
      TEST(keys_go_where_the_placement_says),
      TEST(a_worker_without_options_uses_application_0),
      TEST(stats_count_requests_and_bytes),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
