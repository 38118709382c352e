/* The initial values of rows, and the memory that rows take. */
#include "embedding/rig.h"
#include "embedding/row_digest.h"
#include "embedding/row_set.h"

#include <math.h>
#include <unistd.h>

static void every_instruction_set_gives_the_recorded_bits(void) {
  for (size_t i = 0; row_math_available(i); i++)
    assert_int_equal(row_digest(row_math_available(i)), EXPECTED_ROW_DIGEST);
}

/* The bounds are about five standard errors. */
static void initial_values_have_their_distribution(void) {
  enum { DIM = 100, ROWS = 10000 };
  const double total = DIM * ROWS, points[] = {-3.5, -2, -1, -0.1, 0, 0.5, 1.5, 3};
  for (int init = PSLITE_NORMAL; init <= PSLITE_UNIFORM; init++) {
    struct declaration declaration = {
        .dim = DIM, .init = (uint16_t)init, .init_first = 1, .init_second = 3};
    double below[COUNT(points)] = {0}, across_ids = 0, within_rows = 0;
    double mean = init == PSLITE_NORMAL ? 1 : 2,
           deviation = init == PSLITE_NORMAL ? 3 : 1 / sqrt(3);
    float rows[2][DIM] = {0};
    for (uint64_t id = 0; id < ROWS; id++) {
      float *row = rows[id % 2];
      row_math_available(0)->initialize[0](row, &declaration, id);
      for (size_t i = 0; i < DIM; i++) {
        row[i] = (float)((row[i] - mean) / deviation);
        across_ids += row[i] * rows[!(id % 2)][i];
        within_rows += i ? row[i] * row[i - 1] : 0;
        for (size_t j = 0; j < COUNT(points); j++)
          below[j] += row[i] < points[j];
      }
    }
    for (size_t j = 0; j < COUNT(points); j++) {
      double expected = init == PSLITE_NORMAL ? erfc(-points[j] / sqrt(2)) / 2
                                              : fmin(1, fmax(0, 0.5 + points[j] / sqrt(12)));
      assert_true(fabs(below[j] / total - expected) <= 5 * sqrt(expected * (1 - expected) / total));
    }
    assert_true(fabs(across_ids) < 5 * sqrt(total) && fabs(within_rows) < 5 * sqrt(total));
  }
}

enum { SETS = 32, ROW_SIZE = 16 };

/* Each of a set's four arrays may end in a page that is partly used. */
static void assert_small_overhead(const struct row_set *sets) {
  size_t size = 0, count = 0;
  for (const struct row_set *set = sets; set < sets + SETS; set++) {
    size += set->rows.size + set->ids.size + set->stamps.size + set->slots.size;
    count += set->count;
  }
  assert_in_range(size, count * ROW_SIZE,
                  count * (ROW_SIZE + 30) + 3 * (size_t)SETS * (size_t)getpagesize());
}

static void a_row_takes_under_32_more_bytes_while_sets_grow_and_shrink(void) {
  enum { STEP = 500, MOST = 12000 };
  struct row_set sets[SETS];
  struct error error;
  for (unsigned i = 0; i < SETS; i++)
    sets[i] = (struct row_set){.row_size = ROW_SIZE, .has_stamps = true, .phase = i};
  for (uint64_t count = STEP; count <= MOST; count += STEP) {
    size_t rebuilt = 0;
    for (struct row_set *set = sets; set < sets + SETS; set++) {
      size_t slot_count = set->slot_count;
      assert_int_equal(row_set_reserve(set, count, NULL, &error), PSLITE_OK);
      for (uint64_t id = set->count; id < count; id++)
        memcpy(row_set_row(set, row_set_add(set, id)), &id, sizeof id);
      rebuilt += set->slot_count != slot_count;
    }
    assert_small_overhead(sets);
    assert_true(count < MOST / 2 || rebuilt <= SETS / 3);
  }
  for (size_t count = MOST; count; assert_small_overhead(sets)) {
    count -= STEP;
    for (struct row_set *set = sets; set < sets + SETS; set++) {
      while (set->count > count)
        row_set_remove(set, set->count / 3);
      row_set_trim(set, count);
    }
    uint32_t *positions = test_memory(4 * count + 1);
    assert_int_equal(row_set_find(sets, row_set_ids(sets), count, positions), 0);
    for (size_t i = 0; i < count; i++)
      assert_true(positions[i] == i && memcmp(row_set_row(sets, i), &row_set_ids(sets)[i], 8) == 0);
  }
}

/* Among this many ids, some have the same 32 bits of hash. */
static void ids_with_equal_hashes_stay_apart(void) {
  const size_t count = 200000;
  struct row_set set = {.row_size = 1};
  struct error error;
  uint32_t *positions = test_memory(8 * count);
  assert_int_equal(row_set_reserve(&set, count, NULL, &error), PSLITE_OK);
  for (uint64_t id = 0; id < count; id++)
    assert_true(row_set_add(&set, id) == id);
  assert_int_equal(row_set_find(&set, id_range(0, 2 * count), 2 * count, positions), count);
  for (size_t id = 0; id < count; id++)
    assert_true(positions[id] == id);
  row_set_trim(&set, 0);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(every_instruction_set_gives_the_recorded_bits),
      TEST(initial_values_have_their_distribution),
      TEST(a_row_takes_under_32_more_bytes_while_sets_grow_and_shrink),
      TEST(ids_with_equal_hashes_stay_apart),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
