/* The two placements that the library offers. */
#include "support/harness.h"

static void assert_even(int server_count, uint64_t stride) {
  enum { KEY_COUNT = 1000001 };
  size_t *counts = test_memory((size_t)server_count * sizeof *counts);
  for (uint64_t id = 0; id < KEY_COUNT; id++) {
    int server = pslite_place_by_hash(NULL, id * stride, server_count);
    assert_true(server >= 0 && server < server_count);
    counts[server]++;
  }
  size_t share = KEY_COUNT / (size_t)server_count;
  for (int server = 0; server < server_count; server++)
    assert_in_range(counts[server], share - share / 12, share + share / 12);
}

static void the_hash_spreads_small_ids_evenly(void) {
  const int server_counts[] = {1, 2, 3, 7, 16, 256};
  for (size_t i = 0; i < COUNT(server_counts); i++)
    assert_even(server_counts[i], 1);
}

static void the_hash_spreads_strided_ids_evenly(void) {
  const uint64_t strides[] = {2, 12, 1 << 16, (uint64_t)1 << 32, (uint64_t)1 << 44};
  for (size_t i = 0; i < COUNT(strides); i++) {
    assert_even(4, strides[i]);
    assert_even(12, strides[i]);
  }
}

static void assert_ranges(pslite_placement place, uint64_t max_key) {
  for (int server_count = 1; server_count <= 40; server_count++) {
    uint64_t width = max_key / (uint64_t)server_count;
    for (int rank = 0; rank < server_count; rank++) {
      uint64_t first = width * (uint64_t)rank;
      assert_int_equal(place(NULL, first, server_count), rank);
      assert_int_equal(place(NULL, first + width - 1, server_count), rank);
    }
    assert_int_equal(place(NULL, UINT64_MAX, server_count), server_count - 1);
  }
}

static void ranges_begin_where_those_of_ps_lite_do(void) {
  assert_ranges(pslite_place_by_range, UINT64_MAX);
  assert_ranges(pslite_place_by_range32, UINT32_MAX);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(the_hash_spreads_small_ids_evenly),
      TEST(the_hash_spreads_strided_ids_evenly),
      TEST(ranges_begin_where_those_of_ps_lite_do),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
