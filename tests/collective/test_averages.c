/* The average of finite numbers is finite, however large their sum. */
#include "collective/rig.h"

#include <float.h>
#include <math.h>

enum { WORKERS = 3, NUMBERS = 300000 };

static const struct extreme {
  pslite_type type;
  double huge, tiny;
} extremes[] = {{PSLITE_FLOAT32, 0x1.8p127, 0x1p-149},
                {PSLITE_FLOAT64, 0x1.8p1023, 0x1p-1074},
                {PSLITE_BFLOAT16, 0x1.8p127, 0x1p-133},
                {PSLITE_FLOAT16, 0x1.8p15, 0x1p-24},
                {PSLITE_INT32, INT32_MAX, 1}};

/* The tiny numbers would be lost if all were scaled down first. */
static void *make_tensor(const struct extreme *extreme) {
  void *tensor = test_memory(NUMBERS * size_of(extreme->type));
  const double numbers[] = {extreme->huge, extreme->tiny, -extreme->huge, 7};
  for (size_t i = 0; i < NUMBERS; i += i % 1000 == 999 ? 20001 : 1)
    set_number(extreme->type, tensor, i, numbers[i % COUNT(numbers)]);
  return tensor;
}

static void assert_unchanged(const struct extreme *extreme, const void *tensor) {
  assert_true(memcmp(tensor, make_tensor(extreme), NUMBERS * size_of(extreme->type)) == 0);
}

static void check_extreme_all_reduce(const struct rig *rig, const struct extreme *extreme,
                                     size_t block) {
  void *tensors[WORKERS];
  pslite_ticket *tickets[WORKERS];
  for (int rank = 0; rank < WORKERS; rank++) {
    tensors[rank] = make_tensor(extreme);
    tickets[rank] = start_reduce(
        rig, rank,
        COLLECTIVE(IN_PLACE(tensors[rank], NUMBERS * size_of(extreme->type)), .type = extreme->type,
                   .rule = PSLITE_AVERAGE, .block_size = block));
  }
  assert_all_succeed(tickets, WORKERS);
  for (int rank = 0; rank < WORKERS; rank++)
    assert_unchanged(extreme, tensors[rank]);
}

static void check_stored(const struct rig *rig, const struct extreme *extreme) {
  size_t size = NUMBERS * size_of(extreme->type);
  void *values = make_tensor(extreme), *out = test_memory(size);
  pslite_ticket *tickets[WORKERS];
  for (int rank = 0; rank < WORKERS; rank++)
    tickets[rank] = start_round(rig, rank, TRANSFER(KEY(0), VALUES(values, size)));
  assert_all_succeed(tickets, WORKERS);
  for (int rank = 0; rank < WORKERS; rank++)
    assert_ok(perform(pslite_push, rig->workers[rank], TRANSFER(KEY(1), VALUES(values, size))));
  for (uint64_t key = 0; key < 2; key++) {
    assert_ok(perform(pslite_pull, rig->workers[0], TRANSFER(KEY(key), OUT(out, size))));
    assert_unchanged(extreme, out);
  }
}

static void equal_numbers_are_their_own_average(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = WORKERS));
  for (size_t i = 0; i < COUNT(extremes); i++)
    for (uint32_t flags = 0; flags <= PSLITE_FIXED_ORDER; flags += PSLITE_FIXED_ORDER) {
      struct rig rig =
          rig_open(job, SUMMING(.type = extremes[i].type, .rule = PSLITE_AVERAGE, .flags = flags));
      check_extreme_all_reduce(&rig, &extremes[i], 0);
      check_extreme_all_reduce(&rig, &extremes[i], 1024);
      check_stored(&rig, &extremes[i]);
    }
  job_finish(job);
}

/* A loss scaler learns of an overflow from these. */
static void what_is_not_finite_stays_so(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  float numbers[2][4] = {{INFINITY, NAN, INFINITY, FLT_MAX}, {1, 1, -INFINITY, FLT_MAX}};
  pslite_ticket *tickets[2];
  for (int rank = 0; rank < 2; rank++)
    tickets[rank] =
        start_reduce(&rig, rank, COLLECTIVE(IN_PLACE(numbers[rank], 16), .rule = PSLITE_AVERAGE));
  assert_all_succeed(tickets, 2);
  assert_true(numbers[0][0] == INFINITY && isnan(numbers[0][1]) && isnan(numbers[0][2]));
  assert_true(numbers[0][3] == FLT_MAX);
}

int main(int argc, char **argv) {
  const struct test tests[] = {TEST(equal_numbers_are_their_own_average),
                               TEST(what_is_not_finite_stays_so)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
