#include "base/fixture.h"

#include "base/text.h"

#include <errno.h>
#include <stdlib.h>

static void sizes_and_times_read_naturally(void **state) {
  (void)state;
  assert_string_equal(size_text(0).text, "0 B");
  assert_string_equal(size_text(100).text, "100 B");
  assert_string_equal(size_text(64 * KIB).text, "64 KiB");
  assert_string_equal(size_text(3 * MIB / 2).text, "1.5 MiB");
  assert_string_equal(size_text(UINT64_MAX).text, "16 EiB");
  assert_string_equal(duration_text(0).text, "0 s");
  assert_string_equal(duration_text(600 * SECOND).text, "600 s");
  assert_string_equal(duration_text(SECOND / 4).text, "0.25 s");
  assert_string_equal(duration_text(-SECOND).text, "-1 s");
  assert_string_equal(duration_text(1500).text, "1.5 us");
  assert_string_equal(duration_text(NEVER).text, "forever");
}

static void an_errno_comes_in_words_and_by_name(void **state) {
  (void)state;
  assert_contains(errno_text(ENOMEM).text, "memory (ENOMEM)");
  assert_contains(errno_text(4000).text, "(errno 4000)");
}

static const char *escaped(const char *text) {
  static char result[64];
  text_escape(result, sizeof result, text, strlen(text));
  return result;
}

static void controls_are_escaped_and_letters_are_not(void **state) {
  (void)state;
  assert_string_equal(escaped("a\nb\r\t\x1b[2J\x7f"), "a\\nb\\r\\t\\x1b[2J\\x7f");
  assert_string_equal(escaped("n\u00f6de \u8282\u70b9 \U0001F600"),
                      "n\u00f6de \u8282\u70b9 \U0001F600");
  assert_string_equal(escaped("\xc2\x9b"), "\\xc2\\x9b");          /* the one-character CSI */
  assert_string_equal(escaped("\xe2\x80\xa8"), "\\xe2\\x80\\xa8"); /* line separator */
  assert_string_equal(escaped("\xc0\x8a"), "\\xc0\\x8a");          /* an overlong newline */
  assert_string_equal(escaped("\xe8\x8a"), "\\xe8\\x8a");          /* cut short */
}

static void escaping_cuts_only_between_characters(void **state) {
  (void)state;
  static const char text[] = "a\0\u00f6";
  static const char *const expected[] = {"",  "a",      "a",      "a",
                                         "a", "a\\x00", "a\\x00", "a\\x00\u00f6"};
  for (size_t i = 0; i < COUNT_OF(expected); i++) {
    char *result = malloc(i + 1);
    text_escape(result, i + 1, text, sizeof text - 1);
    assert_string_equal(result, expected[i]);
    free(result);
  }
}

static void a_peers_lines_cannot_pass_for_log_lines(void **state) {
  (void)state;
  static const char text[] = "lost\npslite worker 0: fine\n  fix\r";
  char result[64];
  text_escape_lines(result, sizeof result, text, sizeof text - 1);
  assert_string_equal(result, "lost\n  pslite worker 0: fine\n  fix\\r");
}

static void a_long_quotation_shows_that_it_was_cut(void **state) {
  (void)state;
  char text[1000] = "";
  assert_string_equal(text_quote("a\n").text, "\"a\\n\"");
  memset(text, 'x', sizeof text - 1);
  assert_contains(text_quote(text).text, "xx...\"");
}

static void appending_truncates(void **state) {
  (void)state;
  char text[6] = "ab";
  text_append(text, sizeof text, "%d", 12345);
  text_append(text, sizeof text, "more");
  assert_string_equal(text, "ab123");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(sizes_and_times_read_naturally),
      cmocka_unit_test(an_errno_comes_in_words_and_by_name),
      cmocka_unit_test(controls_are_escaped_and_letters_are_not),
      cmocka_unit_test(escaping_cuts_only_between_characters),
      cmocka_unit_test(a_peers_lines_cannot_pass_for_log_lines),
      cmocka_unit_test(a_long_quotation_shows_that_it_was_cut),
      cmocka_unit_test(appending_truncates),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
