/* Flow control: tight memory never deadlocks a round, and a slow server holds its workers back. */
#include "support/probe.h"

enum { ROUND_WORKERS = 3, ROUND_KEYS = 12 };

/* Each key's requests wait here until every worker has pushed. One server's thread uses each. */
struct round {
  pslite_request *waiting[ROUND_KEYS][ROUND_WORKERS];
  size_t counts[ROUND_KEYS];
};

static void answer_with_sum(pslite_request **requests) {
  size_t size = requests[0]->values_size;
  uint32_t *sum = memset(must_allocate(size), 0, size);
  for (size_t worker = 0; worker < ROUND_WORKERS; worker++)
    for (size_t i = 0; i < size / sizeof *sum; i++)
      sum[i] += ((const uint32_t *)requests[worker]->values)[i];
  for (size_t worker = 0; worker < ROUND_WORKERS; worker++)
    expect_ok(pslite_reply(requests[worker], ANSWER(VALUES(sum, size))));
  free(sum);
}

static void gather(void *context, pslite_request *request) {
  struct round *round = context;
  uint64_t key = request->keys[0];
  expect_ok(pslite_keep_values(request));
  round->waiting[key][round->counts[key]++] = request;
  if (round->counts[key] == ROUND_WORKERS) {
    round->counts[key] = 0;
    answer_with_sum(round->waiting[key]);
  }
}

struct trainer {
  pslite_worker *worker;
  uint32_t rank;
  uint32_t *values[ROUND_KEYS];
};

static size_t round_words(size_t key) {
  static const size_t sizes[] = {64, 200 * KIB, 12 * KIB, 64 * KIB, MIB + 4, 3000};
  return sizes[key % COUNT(sizes)] / sizeof(uint32_t);
}

static void *train(void *argument) {
  struct trainer *trainer = argument;
  for (uint32_t step = 0; step < rounds(3); step++) {
    for (size_t n = 0; n < ROUND_KEYS; n++) {
      size_t key = trainer->rank % 2 ? ROUND_KEYS - 1 - n : n;
      uint32_t *values = trainer->values[key];
      size_t size = round_words(key) * sizeof *values;
      for (uint32_t i = 0; i < round_words(key); i++)
        values[i] = (trainer->rank + 1) * (i + step + (uint32_t)key);
      expect_ok(pslite_push_pull(
          trainer->worker, TRANSFER(KEY(key), VALUES(values, size), OUT(values, size)), NULL));
    }
    if (!expect_ok(pslite_wait_all(trainer->worker, patience())))
      break;
    size_t wrong = 0;
    for (size_t key = 0; key < ROUND_KEYS; key++)
      for (uint32_t i = 0; i < round_words(key); i++)
        wrong += trainer->values[key][i] != (1 + 2 + 3) * (i + step + (uint32_t)key);
    expect(wrong == 0);
  }
  return NULL;
}

static void run_rounds(const char *window) {
  struct job *job = job_start(
      PLAN(.servers = 2, .workers = ROUND_WORKERS, .settings = {"PSLITE_POOL_SIZE=64K", window}));
  job_serve(job, (pslite_server_options){.handle = gather,
                                         .context = job_memory(job, sizeof(struct round))});
  struct trainer trainers[ROUND_WORKERS];
  for (int rank = 0; rank < ROUND_WORKERS; rank++) {
    trainers[rank].worker = job_open_worker(job, rank, job->last_app, 0);
    trainers[rank].rank = (uint32_t)rank;
    for (size_t key = 0; key < ROUND_KEYS; key++)
      trainers[rank].values[key] = test_memory(round_words(key) * sizeof(uint32_t));
  }
  run_threads(train, trainers, sizeof *trainers, COUNT(trainers));
  for (int i = 0; i < job->member_count; i++)
    assert_in_range(member_stats(&job->members[i]).pinned_bytes, 0, 64 * KIB);
  job_finish(job);
}

static void a_synchronous_round_fits_a_64k_pool_with_opposite_orders(void) {
  run_rounds(NULL);
}

static void a_synchronous_round_fits_the_smallest_window(void) {
  run_rounds("PSLITE_WINDOW=64K");
}

struct crowd {
  atomic_size_t count;
  pslite_request *requests[];
};

static void join_crowd(void *context, pslite_request *request) {
  struct crowd *crowd = context;
  crowd->requests[crowd->count] = request;
  crowd->count++;
}

static void unanswered_requests_use_up_no_credit(void) {
  struct job *job = job_shared();
  size_t count = rounds(20000);
  struct crowd *crowd = test_memory(sizeof *crowd + count * sizeof(pslite_request *));
  pslite_worker *worker =
      job_serve(job, (pslite_server_options){.handle = join_crowd, .context = crowd});
  for (size_t i = 0; i < count; i++)
    assert_ok(pslite_push(worker, TRANSFER(KEY(0), VALUES(counting_keys(), 64)), NULL));
  await(crowd->count == count);
  for (size_t i = 0; i < count; i++)
    assert_ok(pslite_reply(crowd->requests[i], NULL));
  assert_ok(pslite_wait_all(worker, patience()));
}

static void unanswered_requests_are_bounded_by_the_hold_limit(void) {
  enum { ALLOWED = 5000 };
  struct job *job =
      job_start(PLAN(.servers = 1, .workers = 1, .server_settings = {"PSLITE_HOLD_LIMIT=5000K"}));
  struct crowd *crowd = test_memory(sizeof *crowd + ALLOWED * sizeof(pslite_request *));
  pslite_worker *worker =
      job_serve(job, (pslite_server_options){.handle = join_crowd, .context = crowd});
  for (size_t i = 0; i < ALLOWED; i++)
    assert_ok(pslite_push(worker, TRANSFER(KEY(0)), NULL));
  pslite_ticket *refused = issue(pslite_push, worker, TRANSFER(KEY(0)));
  assert_fails(pslite_wait(refused, patience()), PSLITE_LIMIT, "PSLITE_HOLD_LIMIT");
  assert_int_equal(fate_at(refused, 0), PSLITE_FATE_NOT_HANDLED);
  pslite_release(refused);
  assert_int_equal(crowd->count, ALLOWED);
  for (size_t i = 0; i < ALLOWED; i++)
    assert_ok(pslite_reply(crowd->requests[i], NULL));
  assert_ok(pslite_wait_all(worker, patience()));
  job_finish(job);
}

static void a_stalled_server_takes_in_little_and_delays_no_other(void) {
  struct job *job = job_shared();
  struct probe *probe = probe_open(job);
  size_t count = rounds(128);
  char *values = patterned(MIB, PROBE_SEED);
  uint64_t sent = member_stats(job->workers[0]).sent_bytes;
  pslite_ticket *blocker = probe_block(probe, 0);
  for (size_t i = 0; i < count; i++)
    assert_ok(pslite_push(probe->worker, TRANSFER(KEY(0), VALUES(values, MIB)), NULL));
  assert_pending(pslite_wait_all(probe->worker, 4 * A_MOMENT));
  assert_in_range(member_stats(job->workers[0]).sent_bytes - sent, 0, 10 * MIB);
  assert_in_range(member_stats(job->workers[0]).held_bytes, 0, 8 * MIB);
  assert_in_range(member_stats(job->servers[0]).held_bytes, 0, 8 * MIB);
  assert_ok(perform(pslite_push, probe->worker, TRANSFER(KEY(1), VALUES(values, MIB))));
  probe->open = true;
  assert_ok(settle(blocker));
  assert_ok(pslite_wait_all(probe->worker, patience()));
  assert_int_equal(probe->seen, count + 2);
}

static void flood_a_stalled_callback_thread(struct job *job) {
  struct probe *probe = probe_create(job);
  char *values = patterned(MIB, PROBE_SEED);
  probe_serve(probe, 0, PSLITE_CALLBACK_THREAD);
  pslite_ticket *blocker = probe_block(probe, 0);
  for (size_t i = 0; i < rounds(128); i++)
    assert_ok(pslite_push(probe->worker, TRANSFER(KEY(0), VALUES(values, MIB)), NULL));
  assert_pending(pslite_wait_all(probe->worker, 10 * A_MOMENT));
  assert_in_range(member_stats(job->servers[0]).held_bytes, 0, 32 * MIB);
  probe->open = true;
  assert_ok(settle(blocker));
  assert_ok(pslite_wait_all(probe->worker, patience()));
}

static void a_stalled_callback_thread_takes_in_little(void) {
  flood_a_stalled_callback_thread(job_shared());
}

static void a_small_hold_limit_holds_pushes_back_and_fails_none(void) {
  struct job *job =
      job_start(PLAN(.servers = 1, .workers = 1, .server_settings = {"PSLITE_HOLD_LIMIT=16M"}));
  flood_a_stalled_callback_thread(job);
  job_finish(job);
}

struct flood {
  pslite_worker *worker;
  pslite_callback callback;
  atomic_size_t issued;
  atomic_bool stop;
};

enum { FAR_AHEAD = 200000 };

static _Thread_local bool is_flooding;

static void *flood_server(void *argument) {
  struct flood *flood = argument;
  /* No values: on a GPU each would get a mapping of its own, of 2 MiB. */
  const pslite_transfer *transfer = TRANSFER(KEY(0), .callback = flood->callback);
  is_flooding = true;
  while (!flood->stop && flood->issued < FAR_AHEAD &&
         expect_ok(pslite_push(flood->worker, transfer, NULL)))
    flood->issued++;
  is_flooding = false;
  return NULL;
}

static void expect_no_push_under_way(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)context;
  (void)ticket;
  expect(status == PSLITE_OK && !is_flooding);
}

static void only_a_caller_far_ahead_is_held_back(void) {
  struct probe *probe = probe_open(job_shared());
  struct flood flood = {.worker = probe->worker, .callback = expect_no_push_under_way};
  pslite_ticket *blocker = probe_block(probe, 0);
  pthread_t thread = start_thread(flood_server, &flood);
  await(flood.issued >= 10000);
  for (size_t before = 0; flood.issued != before; sleep_for(4 * A_MOMENT))
    before = flood.issued;
  assert_true(flood.issued < FAR_AHEAD);
  flood.stop = true;
  probe->open = true;
  pthread_join(thread, NULL);
  assert_ok(settle(blocker));
  assert_ok(pslite_wait_all(probe->worker, patience()));
  assert_int_equal(probe->seen, flood.issued + 1);
}

static void flood_from_callback(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  if (expect_ok(status))
    flood_server(context);
}

static void a_callback_is_never_held_back(void) {
  struct probe *probe = probe_open(job_shared());
  size_t count = rounds(100000);
  struct flood flood = {.worker = probe->worker, .issued = FAR_AHEAD - count};
  pslite_ticket *blocker = probe_block(probe, 0);
  assert_ok(perform(pslite_push, probe->worker,
                    TRANSFER(KEY(1), .callback = flood_from_callback, .context = &flood)));
  probe->open = true;
  assert_ok(settle(blocker));
  assert_ok(pslite_wait_all(probe->worker, patience()));
  assert_int_equal(probe->seen, count + 2);
}

static void a_value_over_the_hold_limit_fails_only_its_request(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1,
                                   .settings = {"PSLITE_HOLD_LIMIT=2M", "PSLITE_POOL_SIZE=1M"}));
  struct probe *probe = probe_open(job);
  pslite_ticket *ticket =
      issue(pslite_push, probe->worker, TRANSFER(KEY(0), VALUES(test_memory(5 * MIB), 5 * MIB)));
  assert_fails(pslite_wait(ticket, patience()), PSLITE_LIMIT, "PSLITE_HOLD_LIMIT");
  assert_int_equal(fate_at(ticket, 0), PSLITE_FATE_NOT_HANDLED);
  assert_int_equal(probe->seen, 0);
  pslite_release(ticket);
  assert_usable(probe);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_synchronous_round_fits_a_64k_pool_with_opposite_orders),
      TEST(a_synchronous_round_fits_the_smallest_window),
      TEST(unanswered_requests_use_up_no_credit),
      TEST(unanswered_requests_are_bounded_by_the_hold_limit),
      TEST(a_stalled_server_takes_in_little_and_delays_no_other),
      TEST(a_stalled_callback_thread_takes_in_little),
      TEST(a_small_hold_limit_holds_pushes_back_and_fails_none),
      TEST(only_a_caller_far_ahead_is_held_back),
      TEST(a_callback_is_never_held_back),
      TEST(a_value_over_the_hold_limit_fails_only_its_request),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
