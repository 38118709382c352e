/* The order in which requests reach a handler: per key, by priority, and over several threads. */
#include "support/probe.h"
#include "support/store.h"

/* Each pull is small and follows a push that may be large, with no wait in between. */
static void assert_pulls_see_pushes(struct job *job, enum store_kind kind) {
  enum { MOST = 40, KEY_COUNT = 6 };
  const size_t lengths[] = {8, 200 * KIB, 3000, 16, 20 * KIB};
  pslite_worker *worker = store_open(job, kind);
  pslite_ticket *pulls[MOST];
  char *pushed[MOST];
  for (size_t i = 0; i < rounds(MOST); i++) {
    size_t length = lengths[i % COUNT(lengths)];
    char *values = patterned(KEY_COUNT * length, i);
    pushed[i] = values + i % KEY_COUNT * length;
    assert_ok(pslite_push(worker, TRANSFER(KEYS(0, KEY_COUNT), VALUES(values, KEY_COUNT * length)),
                          NULL));
    pulls[i] = issue(pslite_pull, worker, TRANSFER(KEY(i % KEY_COUNT)));
  }
  assert_ok(pslite_wait_all(worker, patience()));
  for (size_t i = 0; i < rounds(MOST); i++) {
    const void *values = NULL;
    size_t size = 0;
    assert_ok(pslite_get_pulled(pulls[i], &values, &size, NULL));
    assert_int_equal(size, lengths[i % COUNT(lengths)]);
    assert_true(memcmp(values, pushed[i], size) == 0);
    pslite_release(pulls[i]);
  }
}

static void a_pull_sees_the_push_before_it(void) {
  assert_pulls_see_pushes(job_shared(), STORE_WHOLE);
  assert_pulls_see_pushes(job_shared(), STORE_MIXED);
  assert_pulls_see_pushes(job_shared(), STORE_CALLBACK_THREAD);
}

static void order_holds_between_handles_of_one_node(void) {
  struct job *job = job_shared();
  struct probe *probe = probe_open(job);
  pslite_worker *other = job_open_worker(job, 0, probe->app, 0);
  char *values = test_memory(MIB);
  for (int32_t i = 0; i < 12; i++)
    assert_ok(pslite_push(i % 2 ? other : probe->worker,
                          TRANSFER(KEY(0), VALUES(values, i % 2 ? 8 : MIB), .command = 100 + i),
                          NULL));
  assert_ok(pslite_wait_all(other, patience()));
  assert_ok(pslite_wait_all(probe->worker, patience()));
  for (size_t i = 0; i < 12; i++)
    assert_int_equal(probe_sighting(probe, i)->fields.command, 100 + i);
}

/* The blocked server fills the link's window, so that what follows is still queued at the worker.
 */
static void a_higher_priority_passes_queued_requests(void) {
  enum { BULK = 64, URGENT = 1000 };
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_WINDOW=256K"}));
  struct probe *probe = probe_open(job);
  char *values = patterned(64 * KIB, PROBE_SEED);
  pslite_ticket *blocker = probe_block(probe, 0);
  for (size_t i = 1; i <= BULK; i++)
    assert_ok(pslite_push(probe->worker, TRANSFER(KEY(i), VALUES(values, 64 * KIB), .priority = -1),
                          NULL));
  const int32_t priorities[] = {0, 7, 7, INT32_MAX};
  for (size_t i = 0; i < COUNT(priorities); i++)
    assert_ok(pslite_push(
        probe->worker,
        TRANSFER(KEY(URGENT + i), VALUES(values, 4 * KIB), .priority = priorities[i]), NULL));
  probe->open = true;
  assert_ok(settle(blocker));
  assert_ok(pslite_wait_all(probe->worker, patience()));
  for (size_t i = 0; i < COUNT(priorities); i++)
    assert_in_range(probe_find(probe, URGENT + i), 1, BULK / 2);
  assert_true(probe_find(probe, URGENT + 1) < probe_find(probe, URGENT + 2));
  for (size_t i = 1; i < BULK; i++)
    assert_true(probe_find(probe, i) < probe_find(probe, i + 1));
  job_finish(job);
}

static void a_higher_priority_passes_between_chunks(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_WINDOW=256K"}));
  struct probe *probe = probe_open(job);
  char *values = patterned(4 * MIB, PROBE_SEED);
  pslite_ticket *blocker = probe_block(probe, 0);
  for (int32_t i = 1; i <= 3; i++) {
    size_t size = 4 * MIB >> (3 * (i - 1));
    assert_ok(
        pslite_push(probe->worker, TRANSFER(KEY(i), VALUES(values, size), .priority = i), NULL));
    sleep_for(A_MOMENT / 4);
  }
  probe->open = true;
  assert_ok(settle(blocker));
  assert_ok(pslite_wait_all(probe->worker, patience()));
  for (size_t i = 1; i <= 3; i++)
    assert_true(probe_sighting(probe, i)->keys[0] == 4 - i && probe_sighting(probe, i)->patterned);
  job_finish(job);
}

static void many_priorities_in_flight_keep_their_bytes(void) {
  struct probe *probe = probe_open(job_shared());
  char *values = patterned(MIB, PROBE_SEED);
  size_t count = rounds(100) + 20;
  pslite_ticket *blocker = probe_block(probe, 0);
  for (size_t i = 0; i < count; i++)
    assert_ok(pslite_push(probe->worker,
                          TRANSFER(KEY(0), VALUES(values, 300 * KIB + i), .priority = (int32_t)i),
                          NULL));
  probe->open = true;
  assert_ok(settle(blocker));
  assert_ok(pslite_wait_all(probe->worker, patience()));
  assert_int_equal(probe->seen, count + 1);
  for (size_t i = 0; i <= count; i++)
    assert_true(probe_sighting(probe, i)->patterned);
}

enum { LANE_KEYS = 64 };

struct lanes {
  atomic_int of_key[LANE_KEYS]; /* the thread's number, plus 1 */
};

static void note_lanes(void *context, pslite_request *request) {
  struct lanes *lanes = context;
  for (size_t i = 0; i < request->key_count; i++) {
    int before = atomic_exchange(&lanes->of_key[request->keys[i]], (int)request->thread + 1);
    expect(before == 0 || before == (int)request->thread + 1);
  }
  expect_ok(pslite_reply(request, NULL));
}

static void assert_keys_keep_their_thread(struct job *job, int thread_count) {
  struct lanes lanes = {0};
  job_serve(job, (pslite_server_options){.handle = note_lanes, .context = &lanes});
  for (int rank = 0; rank < job->worker_count; rank++) {
    pslite_worker *worker = job_open_worker(job, rank, job->last_app, 0);
    assert_ok(pslite_push(worker, TRANSFER(KEYS(0, LANE_KEYS)), NULL));
    for (size_t key = 0; key < LANE_KEYS; key++)
      assert_ok(pslite_push(worker, TRANSFER(KEY(key)), NULL));
    assert_ok(pslite_wait_all(worker, patience()));
  }
  /* Every server uses every thread. */
  for (int server = 0; server < job->server_count; server++) {
    unsigned used = 0;
    for (int key = server; key < LANE_KEYS; key += job->server_count)
      used |= 1U << lanes.of_key[key];
    assert_int_equal(used, ((1U << thread_count) - 1) << 1);
  }
}

static void two_threads_keep_each_keys_thread_and_order(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 2, .settings = {"PSLITE_THREADS=2"}));
  assert_keys_keep_their_thread(job, 2);
  assert_pulls_see_pushes(job, STORE_WHOLE);
  job_finish(job);
}

static void servers_may_have_more_threads_than_workers(void) {
  struct job *job =
      job_start(PLAN(.servers = 1, .workers = 2, .server_settings = {"PSLITE_THREADS=3"}));
  assert_keys_keep_their_thread(job, 3);
  assert_pulls_see_pushes(job, STORE_WHOLE);
  job_finish(job);
}

static void workers_may_have_more_threads_than_servers(void) {
  struct job *job =
      job_start(PLAN(.servers = 2, .workers = 1, .worker_settings = {"PSLITE_THREADS=2"}));
  assert_keys_keep_their_thread(job, 1);
  assert_pulls_see_pushes(job, STORE_WHOLE);
  job_finish(job);
}

static void a_blocked_thread_does_not_stop_the_other(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_THREADS=2"}));
  struct probe *probe = probe_open(job);
  struct outcome outcome = {0};
  pslite_ticket *blocker = probe_block(probe, 0);
  for (size_t key = 1; key <= 32; key++)
    assert_ok(pslite_push(probe->worker, TRANSFER(KEY(key), NOTE(&outcome)), NULL));
  await(outcome.calls > 0);
  assert_int_not_equal(probe_await(probe, 1)->fields.thread,
                       probe_sighting(probe, 0)->fields.thread);
  probe->open = true;
  assert_ok(settle(blocker));
  assert_ok(pslite_wait_all(probe->worker, patience()));
  assert_int_equal(outcome.failures, 0);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_pull_sees_the_push_before_it),
      TEST(order_holds_between_handles_of_one_node),
      TEST(a_higher_priority_passes_queued_requests),
      TEST(a_higher_priority_passes_between_chunks),
      TEST(many_priorities_in_flight_keep_their_bytes),
      TEST(two_threads_keep_each_keys_thread_and_order),
      TEST(servers_may_have_more_threads_than_workers),
      TEST(workers_may_have_more_threads_than_servers),
      TEST(a_blocked_thread_does_not_stop_the_other),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
