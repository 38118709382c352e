/* Every set of loops that this processor runs, against arithmetic done one number at a time. */
#include "reduce/loops.h"
#include "reduce/numbers.h"

#include <math.h>

#define EACH_SET(loops)                                                                            \
  for (size_t set_index = 0; ((loops) = loops_available(set_index)); set_index++)

static bool is_same(double a, double b) {
  return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

/* Every count from 0 on, at an odd address, with a guard after the last number. */
static void check_small_sums(const struct type_loops *loops, pslite_type type) {
  enum { MOST = 150, DIVISOR = 3 };
  char *a = small_numbers(type, MOST, 1), *b = test_memory(8 * MOST + 1);
  memcpy(++b, small_numbers(type, MOST, 2), MOST * loops->size);
  char *sums = (char *)test_memory(8 * MOST + 2) + 1, *out = (char *)test_memory(8 * MOST + 2) + 1;
  char expected[8 * MOST];
  for (size_t i = 0; i < MOST; i++)
    set_number(type, expected, i, (number_at(type, a, i) + number_at(type, b, i)) / DIVISOR);
  for (size_t count = 0; count <= MOST; count++) {
    sums[count * loops->sum_size] = out[count * loops->size] = 'G';
    loops->set(sums, a, count);
    loops->add(sums, b, count);
    loops->get(out, sums, count, DIVISOR);
    assert_memory_equal(out, expected, count * loops->size);
    loops->get(sums, sums, count, DIVISOR);
    assert_memory_equal(sums, expected, count * loops->size);
    assert_true(sums[count * loops->sum_size] == 'G' && out[count * loops->size] == 'G');
  }
}

static void sums_of_any_length_and_alignment_are_exact(void) {
  const struct loops *loops;
  EACH_SET(loops) {
    for (pslite_type type = 0; type < TYPES; type++)
      check_small_sums(&loops->types[type], type);
  }
}

/* Each 16-bit float, the point halfway to the next, and the float32 on either side of that. */
static void check_16_bit_floats(const struct type_loops *loops, pslite_type type) {
  enum { ALL = 65536 };
  uint16_t *halves = test_memory(2 * ALL), *narrowed = test_memory(2 * ALL);
  float *wide = test_memory(4 * ALL), *near = test_memory(4 * ALL);
  for (size_t i = 0; i < ALL; i++)
    halves[i] = (uint16_t)i;
  loops->set(wide, halves, ALL);
  for (size_t i = 0; i < ALL; i++)
    assert_true(is_same(wide[i], number_at(type, halves, i)));
  for (int side = -1; side <= 2; side++) {
    for (size_t i = 0; i < ALL; i++) {
      double step =
          i + 1 < ALL && isfinite(wide[i + 1]) ? wide[i + 1] - wide[i] : wide[i] - wide[i - 1];
      float middle = (float)(wide[i] + step / 2);
      near[i] = side == 2 ? wide[i] : side ? nextafterf(middle, (float)side * INFINITY) : middle;
    }
    loops->get(narrowed, near, ALL, 1);
    for (size_t i = 0; i < ALL; i++) {
      uint16_t expected = 0, alone = 0;
      set_number(type, &expected, 0, near[i]);
      loops->get(&alone, &near[i], 1, 1);
      assert_int_equal(alone, narrowed[i]);
      assert_true(isnan(near[i]) ? isnan(number_at(type, narrowed, i)) : narrowed[i] == expected);
    }
  }
}

static void every_16_bit_float_widens_exactly_and_rounds_to_even(void) {
  const struct loops *loops;
  EACH_SET(loops) {
    check_16_bit_floats(&loops->types[PSLITE_FLOAT16], PSLITE_FLOAT16);
    check_16_bit_floats(&loops->types[PSLITE_BFLOAT16], PSLITE_BFLOAT16);
  }
}

static void integers_wrap_round_and_divide_towards_zero(void) {
  const struct loops *loops;
  EACH_SET(loops) {
    int32_t sums[33], ones[33];
    for (size_t i = 0; i < COUNT(sums); i++) {
      sums[i] = INT32_MAX;
      ones[i] = 1;
    }
    loops->types[PSLITE_INT32].add(sums, ones, COUNT(sums));
    loops->types[PSLITE_INT32].get(sums, sums, COUNT(sums), 7);
    for (size_t i = 0; i < COUNT(sums); i++)
      assert_int_equal(sums[i], INT32_MIN / 7);
  }
}

static void a_scan_finds_any_single_bit(void) {
  enum { BLOCK = 128, SIZE = 3 * BLOCK + 70 };
  const struct loops *loops;
  EACH_SET(loops) {
    unsigned char *bytes = test_memory(SIZE);
    for (size_t i = 0; i < SIZE; i++) {
      uint64_t bits = 0;
      bytes[i] = (unsigned char)(1 << i % 8);
      loops->scan(&bits, bytes, SIZE, BLOCK);
      assert_int_equal(bits, 1 << i / BLOCK);
      bytes[i] = 0;
    }
  }
}

int main(int argc, char **argv) {
  const struct test tests[] = {TEST(sums_of_any_length_and_alignment_are_exact),
                               TEST(every_16_bit_float_widens_exactly_and_rounds_to_even),
                               TEST(integers_wrap_round_and_divide_towards_zero),
                               TEST(a_scan_finds_any_single_bit)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
