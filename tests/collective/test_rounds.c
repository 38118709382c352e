/* Synchronous rounds. */
#include "collective/rig.h"

static void a_round_is_unseen_until_every_worker_has_contributed(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  float first[] = {1, 2}, second[] = {10, 20};
  pslite_ticket *tickets[2];
  tickets[0] = start_round(&rig, 0, TRANSFER(KEYS(0, 2), VALUES(first, 8), OUT(first, 8)));
  assert_pending(pslite_wait(tickets[0], A_MOMENT));
  assert_true(pull_float(&rig, 0) == 0);
  pslite_ticket *refused = NULL;
  assert_fails(pslite_push_round(rig.groups[0], TRANSFER(), &refused), PSLITE_INVALID, "in flight");
  tickets[1] = start_round(&rig, 1, TRANSFER(KEYS(1, 2), VALUES(second, 8), OUT(second, 8)));
  assert_all_succeed(tickets, 2);
  assert_true(first[0] == 1 && first[1] == 12 && second[0] == 12 && second[1] == 20);
}

/* Worker 0 names a key of server 0 alone, and worker 1 none at all. */
static void each_rule_applies_to_workers_that_name_few_keys_or_none(void) {
  const float start = 100, pushed = 6, expected[] = {112, 3, 6};
  for (pslite_rule rule = 0; rule <= PSLITE_ASSIGN; rule++) {
    struct rig rig = rig_open(job_shared(), SUMMING(.rule = rule));
    for (uint64_t key = 0; key < 2; key++)
      assert_ok(perform(pslite_push, rig.workers[0], TRANSFER(KEY(2 * key), VALUES(&start, 4))));
    for (int round = 0; round < 2; round++) {
      pslite_ticket *tickets[] = {start_round(&rig, 0, TRANSFER(KEY(2), VALUES(&pushed, 4))),
                                  start_round(&rig, 1, TRANSFER())};
      assert_all_succeed(tickets, 2);
    }
    assert_true(pull_float(&rig, 2) == expected[rule] && pull_float(&rig, 0) == start);
  }
}

/* Each worker names a random part of the keys; a server's share comes over several threads. */
static void check_random_rounds(struct job *job, pslite_aggregate_options options, size_t numbers) {
  enum { KEY_COUNT = 24 };
  struct rig rig = rig_open(job, options);
  pslite_type type = options.type;
  size_t length = numbers * size_of(type), counts[JOB_MAX_RANKS];
  double *sums = test_memory(KEY_COUNT * numbers * sizeof *sums);
  uint64_t state = test_seed(), keys[JOB_MAX_RANKS][KEY_COUNT];
  void *values[JOB_MAX_RANKS];
  pslite_ticket *tickets[JOB_MAX_RANKS];
  for (int round = 0; round < 3; round++) {
    for (int rank = 0; rank < job->worker_count; rank++) {
      size_t count = counts[rank] = next_random(&state) % KEY_COUNT;
      values[rank] = small_numbers(type, count * numbers, state);
      for (size_t i = 0; i < count; i++) {
        keys[rank][i] = next_random(&state) % KEY_COUNT;
        for (size_t j = 0; j < numbers; j++)
          sums[keys[rank][i] * numbers + j] += number_at(type, values[rank], i * numbers + j);
      }
      tickets[rank] = start_round(&rig, rank,
                                  TRANSFER(.keys = keys[rank], .key_count = count,
                                           VALUES(values[rank], count * length),
                                           OUT(values[rank], count * length)));
    }
    assert_all_succeed(tickets, job->worker_count);
    for (int rank = 0; rank < job->worker_count; rank++)
      for (size_t i = 0; i < counts[rank] * numbers; i++)
        assert_true(number_at(type, values[rank], i) ==
                    sums[keys[rank][i / numbers] * numbers + i % numbers]);
  }
}

static void workers_may_name_different_keys_over_several_threads(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 3, .settings = {"PSLITE_THREADS=2"}));
  check_random_rounds(job, SUMMING(.type = PSLITE_FLOAT64), 9001);
  check_random_rounds(job, SUMMING(.type = PSLITE_FLOAT16, .flags = PSLITE_FIXED_ORDER), 3001);
  check_random_rounds(job, SUMMING(.type = PSLITE_INT32), 1);
  job_finish(job);
}

static float sum_with_the_smallest_last(struct job *job, uint32_t flags) {
  struct rig rig = rig_open(job, SUMMING(.flags = flags));
  const float numbers[] = {1e8F, 1, -1e8F};
  const int order[] = {2, 0, 1};
  pslite_ticket *tickets[3];
  for (size_t i = 0; i < 3; i++) {
    tickets[i] = start_round(&rig, order[i], TRANSFER(KEY(0), VALUES(&numbers[order[i]], 4)));
    rig_flush(&rig, order[i]);
  }
  assert_all_succeed(tickets, 3);
  return pull_float(&rig, 0);
}

static void a_fixed_order_is_that_of_the_ranks(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 3));
  assert_true(sum_with_the_smallest_last(job, 0) == 1);
  assert_true(sum_with_the_smallest_last(job, PSLITE_FIXED_ORDER) == 0);
  job_finish(job);
}

struct optimiser {
  atomic_int calls, keys;
  atomic_bool fails;
};

static pslite_status descend(void *context, const pslite_round *round) {
  struct optimiser *optimiser = context;
  if (optimiser->fails)
    return PSLITE_LIMIT;
  optimiser->calls++;
  optimiser->keys += (int)round->key_count;
  for (size_t i = 0; i < round->key_count; i++) {
    expect(round->counts[i] == round->keys[i] / 2 + 1);
    for (size_t j = 0; j < round->counts[i]; j++)
      ((float *)round->values[i])[j] -=
          (float)(round->number + 1) * ((const float *)round->sums[i])[j];
  }
  return PSLITE_OK;
}

static void an_update_takes_the_place_of_the_rule(void) {
  struct optimiser *optimiser = job_memory(job_shared(), sizeof *optimiser);
  struct rig rig = rig_open(
      job_shared(), SUMMING(.rule = PSLITE_AVERAGE, .update = descend, .context = optimiser));
  const uint64_t keys[] = {2, 0}, lengths[] = {8, 4};
  const float weights[] = {100, 200, 300}, gradients[] = {2, 4, 6};
  float out[3];
  pslite_transfer all = *TRANSFER(.keys = keys, .key_count = 2, VALUES(weights, 12),
                                  .lengths = lengths, OUT(out, 12), .out_lengths = lengths);
  for (int rank = 0; rank < 2; rank++)
    assert_ok(perform(pslite_push, rig.workers[rank], &all));
  all.values = gradients;
  for (int round = 0; round < 3; round++) {
    optimiser->fails = round == 1;
    pslite_ticket *tickets[] = {start_round(&rig, 0, &all),
                                start_round(&rig, 1, TRANSFER(KEY(0), VALUES(gradients, 4)))};
    for (int rank = 0; rank < 2; rank++)
      assert_fails(settle(tickets[rank]), round == 1 ? PSLITE_REJECTED : PSLITE_OK,
                   round == 1 ? "`update` returned LIMIT" : NULL);
  }
  assert_true(out[0] == 97 && out[1] == 194 && out[2] == 288);
  assert_true(optimiser->calls == 4 && optimiser->keys == 4);
}

static void assert_round_works(const struct rig *rig, uint64_t key, float expected) {
  const float number = 1;
  pslite_ticket *tickets[2];
  for (int rank = 0; rank < 2; rank++)
    tickets[rank] = start_round(rig, rank, TRANSFER(KEY(key), VALUES(&number, 4)));
  assert_all_succeed(tickets, 2);
  assert_true(pull_float(rig, key) == expected);
}

/* Key 0 lies on the server that refuses the round, and key 1 on the one that finds no fault. */
static void a_failed_round_fixes_no_length_and_changes_no_server(void) {
  for (uint32_t flags = 0; flags <= PSLITE_FIXED_ORDER; flags += PSLITE_FIXED_ORDER) {
    struct rig rig = rig_open(job_shared(), SUMMING(.flags = flags));
    const float numbers[] = {50, 60, 70, 80};
    pslite_ticket *wrong = start_round(&rig, 0, TRANSFER(KEYS(0, 2), VALUES(numbers, 16)));
    rig_flush(&rig, 0);
    assert_fails(settle(start_round(&rig, 1, TRANSFER(KEY(0), VALUES(numbers, 4)))),
                 PSLITE_REJECTED, "key 0");
    assert_fails(settle(wrong), PSLITE_REJECTED, "key 0");
    assert_round_works(&rig, 0, 2);
    assert_round_works(&rig, 1, 2);
  }
}

static void a_push_during_a_failed_round_stays(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  const float number = 5;
  pslite_ticket *given_up = start_round(&rig, 0, TRANSFER(KEY(0), VALUES(&number, 4)));
  rig_flush(&rig, 0);
  assert_ok(perform(pslite_push, rig.workers[1], TRANSFER(KEY(0), VALUES(&number, 4))));
  assert_ok(pslite_cancel(given_up));
  assert_fails(settle(given_up), PSLITE_CANCELLED, "");
  assert_fails(settle(start_round(&rig, 1, TRANSFER())), PSLITE_REJECTED, "gave up");
  assert_round_works(&rig, 0, 7);
}

static void a_request_that_is_empty_or_refused_fixes_no_length(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  float numbers[] = {50, 60, 70};
  assert_ok(perform(pslite_push, rig.workers[0], TRANSFER(KEY(0))));
  assert_ok(perform(pslite_pull, rig.workers[0], TRANSFER(KEY(0), OUT(numbers, 8))));
  pslite_ticket *tickets[] = {start_round(&rig, 0, TRANSFER(KEY(0))),
                              start_round(&rig, 1, TRANSFER())};
  assert_all_succeed(tickets, 2);
  assert_fails(perform(pslite_push_pull, rig.workers[0],
                       TRANSFER(KEY(0), VALUES(numbers, 8), OUT(numbers, 12))),
               PSLITE_REJECTED, "");
  const uint64_t twice[] = {0, 0}, lengths[] = {8, 4};
  assert_fails(
      perform(pslite_push, rig.workers[0],
              TRANSFER(.keys = twice, .key_count = 2, VALUES(numbers, 12), .lengths = lengths)),
      PSLITE_REJECTED, "key 0");
  assert_round_works(&rig, 0, 2);
}

static void a_push_that_one_server_refuses_says_who_has_applied_it(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  const float numbers[] = {1, 2, 3};
  const uint64_t lengths[] = {8, 4};
  assert_ok(perform(pslite_push, rig.workers[0], TRANSFER(KEY(0), VALUES(numbers, 4))));
  assert_fails(perform(pslite_push, rig.workers[0],
                       TRANSFER(KEYS(0, 2), VALUES(numbers, 12), .lengths = lengths)),
               PSLITE_REJECTED, "1 of this push's 2 parts succeeded, the first on server 1");
  assert_true(pull_float(&rig, 0) == 1 && pull_float(&rig, 1) == 3);
}

static void a_deadline_tears_no_round_and_parts_no_workers(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  const float ones[] = {1, 1};
  uint64_t state = test_seed();
  float successes = 0;
  for (size_t i = 0; i < rounds(300); i++) {
    double deadline = (double)(20 + next_random(&state) % 1500) * 1e-6;
    pslite_ticket *hasty =
        start_round(&rig, 0, TRANSFER(KEYS(0, 2), VALUES(ones, 8), .deadline = deadline));
    sleep_for((double)(next_random(&state) % 1000) * 1e-6);
    pslite_status patient = settle(start_round(&rig, 1, TRANSFER(KEYS(0, 2), VALUES(ones, 8))));
    assert_int_equal(settle(hasty) == PSLITE_OK, patient == PSLITE_OK);
    successes += patient == PSLITE_OK;
    float sums[2];
    await(perform(pslite_pull, rig.workers[1], TRANSFER(KEYS(0, 2), OUT(sums, 8))) == PSLITE_OK);
    assert_true(sums[0] == 2 * successes && sums[1] == sums[0]);
  }
}

static void rounds_placed_in_two_ways_are_refused(void) {
  struct job *job = job_shared();
  pslite_worker_options options = {.struct_size = sizeof options, .app = ++job->last_app};
  pslite_worker *by_hash = NULL;
  assert_ok(pslite_worker_open(job->workers[0]->node, &options, &by_hash));
  options.placement = pslite_place_by_range;
  pslite_group *group = NULL;
  assert_fails(pslite_group_open(job->workers[1]->node, &options, &group), PSLITE_INVALID,
               "by hash");

  options.app = ++job->last_app;
  pslite_worker *by_range = NULL;
  pslite_ticket *ticket = NULL;
  assert_ok(pslite_worker_open(job->workers[0]->node, &options, &by_range));
  options.placement = NULL;
  assert_ok(pslite_group_open(job->workers[1]->node, &options, &group));
  assert_fails(pslite_push_round(group, TRANSFER(KEY(0)), &ticket), PSLITE_INVALID, "by range");
}

int main(int argc, char **argv) {
  const struct test tests[] = {TEST(a_round_is_unseen_until_every_worker_has_contributed),
                               TEST(each_rule_applies_to_workers_that_name_few_keys_or_none),
                               TEST(workers_may_name_different_keys_over_several_threads),
                               TEST(a_fixed_order_is_that_of_the_ranks),
                               TEST(an_update_takes_the_place_of_the_rule),
                               TEST(a_failed_round_fixes_no_length_and_changes_no_server),
                               TEST(a_push_during_a_failed_round_stays),
                               TEST(a_request_that_is_empty_or_refused_fixes_no_length),
                               TEST(a_push_that_one_server_refuses_says_who_has_applied_it),
                               TEST(a_deadline_tears_no_round_and_parts_no_workers),
                               TEST(rounds_placed_in_two_ways_are_refused)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
