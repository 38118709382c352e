/* Synchronous rounds. */
#include "aggregate/rig.h"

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

int main(int argc, char **argv) {
  const struct test tests[] = {TEST(a_round_is_unseen_until_every_worker_has_contributed),
                               TEST(each_rule_applies_to_workers_that_name_few_keys_or_none),
                               TEST(workers_may_name_different_keys_over_several_threads),
                               TEST(a_fixed_order_is_that_of_the_ranks),
                               TEST(an_update_takes_the_place_of_the_rule)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
