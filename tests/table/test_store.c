/* Plain pushes and pulls at the summing server. */
#include "collective/rig.h"

enum { KEY_COUNT = 600 };

/* What the servers should hold. */
struct model {
  pslite_type type;
  pslite_rule rule;
  size_t counts[KEY_COUNT];
  double *sums[KEY_COUNT];
  int pushes[KEY_COUNT];
};

/* Keys in a row, as a table likes them, or at random and with repeats. */
static size_t choose_keys(uint64_t *keys, uint64_t *state) {
  size_t count = 1 + next_random(state) % (KEY_COUNT / 2);
  uint64_t first = next_random(state) % (KEY_COUNT - count), scatters = next_random(state) % 2;
  for (size_t i = 0; i < count; i++)
    keys[i] = scatters ? next_random(state) % KEY_COUNT : first + i;
  return count;
}

static void apply_to_model(struct model *model, const uint64_t *keys, size_t count,
                           const void *values) {
  for (size_t i = 0, index = 0; i < count; i++) {
    double *sums = model->sums[keys[i]];
    for (size_t j = 0; j < model->counts[keys[i]]; j++)
      sums[j] =
          number_at(model->type, values, index++) + (model->rule == PSLITE_ASSIGN ? 0 : sums[j]);
    model->pushes[keys[i]]++;
  }
}

static void read_model(const struct model *model, const uint64_t *keys, size_t count, void *out) {
  for (size_t i = 0, index = 0; i < count; i++)
    for (size_t j = 0; j < model->counts[keys[i]]; j++)
      set_number(model->type, out, index++,
                 model->sums[keys[i]][j] /
                     (model->rule == PSLITE_AVERAGE ? model->pushes[keys[i]] : 1));
}

static void follow_model(struct job *job, pslite_aggregate_options options, bool is_ragged) {
  struct rig rig = rig_open(job, options);
  struct model model = {.type = options.type, .rule = options.rule};
  uint64_t state = test_seed() + rig.app, keys[KEY_COUNT], lengths[KEY_COUNT];
  for (size_t key = 0; key < KEY_COUNT; key++) {
    model.counts[key] = !is_ragged ? 1 : key == 301 ? 70001 : next_random(&state) % 40;
    model.sums[key] = test_memory(model.counts[key] * sizeof(double) + 1);
  }
  for (int step = 0; step < 8; step++) {
    size_t count = choose_keys(keys, &state), size = 0;
    for (size_t i = 0; i < count; i++)
      size += lengths[i] = model.counts[keys[i]] * size_of(model.type);
    void *values = small_numbers(model.type, size / size_of(model.type), state);
    void *out = test_memory(size + 1), *expected = test_memory(size + 1);
    assert_ok(perform(pslite_push_pull, rig.workers[step % job->worker_count],
                      TRANSFER(.keys = keys, .key_count = count, VALUES(values, size),
                               .lengths = is_ragged ? lengths : NULL, OUT(out, size),
                               .out_lengths = is_ragged ? lengths : NULL)));
    apply_to_model(&model, keys, count, values);
    read_model(&model, keys, count, expected);
    assert_true(memcmp(out, expected, size) == 0);
  }
}

static void every_type_and_rule_follows_a_model(void) {
  for (pslite_type type = 0; type < TYPES; type++)
    for (pslite_rule rule = 0; rule <= PSLITE_ASSIGN; rule++)
      follow_model(job_shared(), SUMMING(.type = type, .rule = rule), (type + rule) % 2);
}

static void applying_in_pieces_on_several_threads_gives_the_same(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2, .settings = {"PSLITE_THREADS=3"}));
  for (pslite_rule rule = 0; rule <= PSLITE_ASSIGN; rule++)
    follow_model(job, SUMMING(.flags = PSLITE_APPLY_IN_PIECES, .type = rule + 1, .rule = rule),
                 true);
  job_finish(job);
}

static void many_scalar_keys_are_found_in_any_order(void) {
  const size_t count = 100000;
  struct rig rig = rig_open(job_shared(), SUMMING());
  uint64_t *keys = test_memory(8 * count), *reversed = test_memory(8 * count);
  float *values = test_memory(4 * count), *out = test_memory(4 * count);
  for (size_t i = 0; i < count; i++) {
    reversed[count - 1 - i] = keys[i] = UINT64_MAX - i * UINT64_C(0x1234567891);
    values[i] = (float)i;
  }
  const uint64_t *orders[] = {keys, keys, reversed};
  for (size_t i = 0; i < COUNT(orders); i++)
    assert_ok(pslite_push(
        rig.workers[0], TRANSFER(.keys = orders[i], .key_count = count, VALUES(values, 4 * count)),
        NULL));
  assert_ok(perform(pslite_pull, rig.workers[0],
                    TRANSFER(.keys = keys, .key_count = count, OUT(out, 4 * count))));
  for (size_t i = 0; i < count; i++)
    assert_true(out[i] == (float)(count - 1 + i));
}

/* Sorted keys need no index, until requests that jump about have made one worth its cost. */
static void sorted_keys_are_found_across_gaps_of_any_size(void) {
  enum { ALL = 60000 };
  struct rig rig = rig_open(job_shared(), SUMMING());
  uint64_t *keys = test_memory(8 * ALL), state = test_seed();
  float *values = test_memory(4 * ALL);
  for (size_t i = 0; i < ALL; i++) {
    keys[i] = 4 * i + 4;
    values[i] = (float)keys[i];
  }
  assert_ok(perform(pslite_push, rig.workers[0],
                    TRANSFER(.keys = keys, .key_count = ALL, VALUES(values, 4 * ALL))));
  const uint64_t gaps[] = {8, 200, 10000, 2 * ALL, 2 * ALL, 8};
  for (size_t i = 0; i < COUNT(gaps); i++) {
    size_t count = i == 4 ? ALL : 1500;
    for (size_t j = 0; j < count; j++)
      keys[j] = j ? (keys[j - 1] + 2 * (next_random(&state) % gaps[i])) % (4 * ALL + 100) : 0;
    assert_ok(perform(pslite_pull, rig.workers[0],
                      TRANSFER(.keys = keys, .key_count = count, OUT(values, 4 * count))));
    for (size_t j = 0; j < count; j++)
      assert_true(values[j] == (keys[j] % 4 || keys[j] > 4 * ALL ? 0 : (float)keys[j]));
  }
}

static void a_key_that_was_never_pushed_reads_as_zeros(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  float pushed[] = {1, 2}, out[8], expected[8] = {[4] = 1, [5] = 2};
  memset(out, 0xff, sizeof out);
  assert_ok(perform(pslite_push, rig.workers[0], TRANSFER(KEY(2), VALUES(pushed, sizeof pushed))));
  assert_ok(perform(pslite_pull, rig.workers[1], TRANSFER(KEYS(0, 4), OUT(out, sizeof out))));
  assert_memory_equal(out, expected, sizeof out);
  uint64_t found[4], lengths[4] = {0, 0, 8, 0};
  assert_ok(perform(pslite_pull, rig.workers[1],
                    TRANSFER(KEYS(0, 4), OUT(out, sizeof out), .found_lengths = found)));
  assert_memory_equal(found, lengths, sizeof found);
}

static void a_push_with_a_wrong_length_changes_nothing(void) {
  for (uint32_t flags = 0; flags <= PSLITE_APPLY_IN_PIECES; flags += PSLITE_APPLY_IN_PIECES) {
    struct rig rig = rig_open(job_shared(), SUMMING(.flags = flags));
    pslite_worker *worker = rig.workers[0];
    const float values[] = {1, 2, 3, 4};
    const uint64_t keys[] = {4, 2}, lower[] = {0, 2};
    assert_ok(perform(pslite_push, worker, TRANSFER(KEY(2), VALUES(values, 4))));
    assert_fails(
        perform(pslite_push, worker, TRANSFER(.keys = keys, .key_count = 2, VALUES(values, 16))),
        PSLITE_REJECTED, "key 2 has 8 bytes, but its first push had 4");
    assert_fails(
        perform(pslite_push, worker, TRANSFER(.keys = lower, .key_count = 2, VALUES(values, 16))),
        PSLITE_REJECTED, "key 2 has 8 bytes");
    assert_ok(perform(pslite_push, worker, TRANSFER(KEY(0), VALUES(values, 12))));
    assert_fails(perform(pslite_push, worker, TRANSFER(KEY(6), VALUES(values, 6))), PSLITE_REJECTED,
                 "numbers have 4 each");
    assert_ok(perform(pslite_push, worker, TRANSFER(KEY(4), VALUES(values + 2, 4))));
    assert_true(pull_float(&rig, 2) == 1 && pull_float(&rig, 4) == 3);
  }
}

/* The push is far larger than the link's window, so pulls reach the server while it arrives. */
static void a_pull_never_sees_half_of_a_push(void) {
  const size_t size = 4 * MIB, last = size / 4 - 1;
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2, .settings = {"PSLITE_WINDOW=64K"}));
  struct rig rig = rig_open(job, SUMMING());
  float *values = test_memory(size), *out = test_memory(size);
  values[0] = values[last] = 1;
  for (int i = 0; i < 4; i++)
    assert_ok(pslite_push(rig.workers[0], TRANSFER(KEY(0), VALUES(values, size)), NULL));
  while (out[0] < 4) {
    assert_ok(perform(pslite_pull, rig.workers[1], TRANSFER(KEY(0), OUT(out, size))));
    assert_true(out[0] == out[last]);
  }
  job_finish(job);
}

/* The server may hold one such value, so the answer must take the buffer of the push. */
static void a_push_pull_holds_its_value_only_once(void) {
  const size_t size = 8 * MIB, last = size / 4 - 1;
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1,
                                   .settings = {"PSLITE_HOLD_LIMIT=12M", "PSLITE_POOL_SIZE=1M"}));
  struct rig rig = rig_open(job, SUMMING());
  float *values = test_memory(size), *out = test_memory(size);
  values[0] = values[last] = 1;
  for (int i = 1; i <= 2; i++) {
    assert_ok(perform(pslite_push_pull, rig.workers[0],
                      TRANSFER(KEY(0), VALUES(values, size), OUT(out, size))));
    assert_true(out[0] == (float)i && out[1] == 0 && out[last] == (float)i);
  }
  job_finish(job);
}

/* Each pull is large enough to be copied in steps, and the next request is close behind it. */
static void assert_large_pulls_see_one_moment(pslite_aggregate_options options) {
  const size_t count = 4 * MIB + 3, size = count * sizeof(float);
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct rig rig = rig_open(job, options);
  pslite_worker *worker = rig.workers[0];
  float *values = test_memory(size + sizeof(float)), *outs[3];
  for (size_t i = 0; i < count; i++)
    values[i] = (float)(i % 1001);
  values[count] = 1;
  const uint64_t keys[] = {0, 1}, lengths[] = {size, sizeof(float)};
  const pslite_transfer *both = TRANSFER(.keys = keys, .key_count = 2, .lengths = lengths,
                                         VALUES(values, size + sizeof(float)));
  assert_ok(perform(pslite_push, worker, both));
  for (size_t i = 0; i < COUNT(outs); i++) {
    outs[i] = test_memory(size + sizeof(float));
    assert_ok(pslite_pull(worker,
                          TRANSFER(.keys = keys, .key_count = 2, .out_lengths = lengths,
                                   OUT(outs[i], size + sizeof(float))),
                          NULL));
    const pslite_transfer *last =
        TRANSFER(.keys = keys + 1, .key_count = 1, VALUES(&values[count], 4));
    pslite_ticket *ticket = NULL;
    assert_ok(i % 2 ? pslite_push_round(rig.groups[0], last, &ticket)
                    : pslite_push(worker, last, &ticket));
    assert_ok(settle(ticket));
    assert_ok(pslite_wait_all(worker, patience()));
  }
  for (size_t i = 0; i < COUNT(outs); i++)
    assert_true(memcmp(outs[i], values, size) == 0 && outs[i][count] == (float)(i + 1));
  job_finish(job);
}

static void a_large_pull_does_not_see_a_later_push_or_round(void) {
  assert_large_pulls_see_one_moment(SUMMING());
  assert_large_pulls_see_one_moment(SUMMING(.flags = PSLITE_APPLY_IN_PIECES));
}

static void a_large_mean_is_divided_in_every_step(void) {
  const size_t count = 8 * MIB + 1, size = count * sizeof(uint16_t);
  struct rig rig = rig_open(job_shared(), SUMMING(.type = PSLITE_BFLOAT16, .rule = PSLITE_AVERAGE));
  uint16_t *values = small_numbers(PSLITE_BFLOAT16, count, 1), *out = test_memory(size);
  assert_ok(perform(pslite_push, rig.workers[0], TRANSFER(KEY(0), VALUES(values, size))));
  assert_ok(perform(pslite_push_pull, rig.workers[0],
                    TRANSFER(KEY(0), VALUES(values, size), OUT(out, size))));
  assert_true(memcmp(out, values, size) == 0);
}

static void small_floats_are_stored_as_float32(void) {
  struct rig rig = rig_open(job_shared(), SUMMING(.type = PSLITE_BFLOAT16));
  const double numbers[] = {256, 1, 1, 1, 1};
  uint16_t half = 0;
  for (size_t i = 0; i < COUNT(numbers); i++) {
    set_number(PSLITE_BFLOAT16, &half, 0, numbers[i]);
    assert_ok(perform(pslite_push_pull, rig.workers[0],
                      TRANSFER(KEY(1), VALUES(&half, 2), OUT(&half, 2))));
  }
  assert_true(number_at(PSLITE_BFLOAT16, &half, 0) == 260);
}

int main(int argc, char **argv) {
  const struct test tests[] = {TEST(every_type_and_rule_follows_a_model),
                               TEST(applying_in_pieces_on_several_threads_gives_the_same),
                               TEST(many_scalar_keys_are_found_in_any_order),
                               TEST(sorted_keys_are_found_across_gaps_of_any_size),
                               TEST(a_key_that_was_never_pushed_reads_as_zeros),
                               TEST(a_push_with_a_wrong_length_changes_nothing),
                               TEST(a_pull_never_sees_half_of_a_push),
                               TEST(a_push_pull_holds_its_value_only_once),
                               TEST(a_large_pull_does_not_see_a_later_push_or_round),
                               TEST(a_large_mean_is_divided_in_every_step),
                               TEST(small_floats_are_stored_as_float32)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
