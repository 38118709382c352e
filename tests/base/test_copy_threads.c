#include "base/fixture.h"

#include "base/copy_threads.h"

#include <stdlib.h>

static void check_copies(struct copy_threads *threads) {
  static const size_t sizes[] = {0, 1, 32 * KIB + 1, 128 * KIB, 300 * KIB + 77, MIB};
  unsigned char *from = malloc(2 * MIB), *to = aligned_alloc(CACHE_LINE, 2 * MIB);
  for (size_t i = 0; i < 2 * MIB; i++)
    from[i] = (unsigned char)(i % 251 + 1);
  for (size_t turn = 0; turn < 4 * COUNT_OF(sizes); turn++) {
    size_t size = sizes[turn / 4], offset = turn % 4 * 8;
    memset(to, 0, offset + size + 1);
    copy_threads_copy(threads, to + offset, from + turn, size);
    assert_true(memcmp(to + offset, from + turn, size) == 0);
    assert_int_equal(to[offset + size], 0);
  }
  free(from);
  free(to);
}

static void a_copy_is_whole_with_any_number_of_threads(void **state) {
  (void)state;
  for (unsigned count = 0; count <= MAX_COPY_THREADS; count++) {
    struct copy_threads threads = {0};
    copy_threads_start(&threads, count);
    assert_int_equal(threads.count, count);
    check_copies(&threads);
    copy_threads_stop(&threads);
  }
}

static void *copy_too(void *threads) {
  check_copies(threads);
  return NULL;
}

static void two_callers_may_copy_at_once(void **state) {
  (void)state;
  struct copy_threads threads = {0};
  copy_threads_start(&threads, 2);
  pthread_t other;
  assert_success(thread_start(&other, "other", copy_too, &threads, &thread_error));
  check_copies(&threads);
  pthread_join(other, NULL);
  copy_threads_stop(&threads);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(a_copy_is_whole_with_any_number_of_threads),
                                     cmocka_unit_test(two_callers_may_copy_at_once)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
