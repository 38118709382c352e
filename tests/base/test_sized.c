#include "base/fixture.h"

#include "base/sized.h"

/* Three releases of one struct, as words: the size, and then one, two or three fields. */
typedef size_t older[2];
typedef size_t current[3];
typedef size_t newer[4];

static void fields_that_the_caller_lacks_are_zero(void **state) {
  (void)state;
  current ours = {9, 9, 9};
  assert_success(sized_read(ours, sizeof ours, (older){sizeof(older), 1}, "thing", &thread_error));
  assert_memory_equal(ours, ((current){sizeof ours, 1, 0}), sizeof ours);
  assert_success(sized_read(ours, sizeof ours, NULL, "thing", &thread_error));
  assert_memory_equal(ours, ((current){sizeof ours, 0, 0}), sizeof ours);
}

static void fields_that_we_lack_must_be_zero(void **state) {
  (void)state;
  current ours;
  assert_success(
      sized_read(ours, sizeof ours, (newer){sizeof(newer), 1, 2, 0}, "thing", &thread_error));
  assert_int_equal(ours[2], 2);
  assert_int_equal(
      sized_read(ours, sizeof ours, (newer){sizeof(newer), 1, 2, 3}, "thing", &thread_error),
      PSLITE_INVALID);
  assert_error_says("newer pslite");
}

static void a_size_that_was_never_set_is_refused(void **state) {
  (void)state;
  current ours = {0};
  assert_int_equal(sized_read(ours, sizeof ours, (current){0}, "thing", &thread_error),
                   PSLITE_INVALID);
  assert_error_says("thing.struct_size is 0: set it to sizeof(thing)");
  assert_int_equal(sized_write((current){SIZE_MAX}, ours, sizeof ours, "thing", &thread_error),
                   PSLITE_INVALID);
  assert_int_equal(sized_write(NULL, ours, sizeof ours, "thing", &thread_error), PSLITE_INVALID);
}

static void writing_fills_exactly_the_callers_struct(void **state) {
  (void)state;
  const current ours = {sizeof ours, 1, 2};
  newer theirs = {sizeof(older), 9, 9, 9};
  assert_success(sized_write(theirs, ours, sizeof ours, "thing", &thread_error));
  assert_memory_equal(theirs, ((newer){sizeof(older), 1, 9, 9}), sizeof theirs);
  theirs[0] = sizeof theirs;
  assert_success(sized_write(theirs, ours, sizeof ours, "thing", &thread_error));
  assert_memory_equal(theirs, ((newer){sizeof theirs, 1, 2, 0}), sizeof theirs);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(fields_that_the_caller_lacks_are_zero),
      cmocka_unit_test(fields_that_we_lack_must_be_zero),
      cmocka_unit_test(a_size_that_was_never_set_is_refused),
      cmocka_unit_test(writing_fills_exactly_the_callers_struct),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
