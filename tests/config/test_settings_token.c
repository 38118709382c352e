#include "base/fixture.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define BYTES(literal) (literal), sizeof(literal) - 1

static pslite_status read_descriptor(int descriptor) {
  char entry[64];
  snprintf(entry, sizeof entry, "PSLITE_TOKEN_FILE=/proc/self/fd/%d", descriptor);
  pslite_status status = READ(entry, "PSLITE_ENCRYPT=1");
  close(descriptor);
  return status;
}

static pslite_status read_file(const char *bytes, size_t size) {
  int file = memfd_create("token", MFD_CLOEXEC);
  assert_int_equal(write(file, bytes, size), size);
  return read_descriptor(file);
}

static const char *token_in(const char *bytes, size_t size) {
  return read_file(bytes, size) == PSLITE_OK ? parsed.token : pslite_last_error();
}

static void assert_refused_in_secret(pslite_status status, const char *reason) {
  assert_int_equal(status, PSLITE_BAD_SETTING);
  assert_error_says(reason);
  assert_null(strstr(pslite_last_error(), "hush"));
  assert_null(strstr(logged, "hush"));
}

static void a_file_gives_the_same_token_however_it_was_saved(void **state) {
  (void)state;
  assert_string_equal(token_in(BYTES("a=b")), "a=b");
  assert_string_equal(token_in(BYTES("\n a=b\r\n\r\n")), "a=b");
  assert_string_equal(token_in(BYTES("\xef\xbb\xbf\"a=b\"\r")), "a=b");
  assert_string_equal(token_in(BYTES("\xff\xfeq\0=\0z\0\r\0\n\0")), "q=z");
  assert_string_equal(token_in(BYTES("\xfe\xff\0q\0=\0z")), "q=z");
  assert_accepted("PSLITE_TOKEN= 'a=b'\r");
  assert_string_equal(parsed.token, "a=b");
}

static void a_token_can_come_through_a_pipe(void **state) {
  (void)state;
  int ends[2];
  assert_int_equal(pipe(ends), 0);
  assert_int_equal(write(ends[1], "piped\n", 6), 6);
  close(ends[1]);
  assert_success(read_descriptor(ends[0]));
  assert_string_equal(parsed.token, "piped");
}

static void a_bad_file_is_refused_without_showing_it(void **state) {
  (void)state;
  assert_refused_in_secret(read_file(BYTES(" \r\n")), "is empty");
  assert_refused_in_secret(read_file(BYTES("hush\nhush\n")), "more than one line");
  assert_refused_in_secret(read_file(BYTES("hush\0hush")), "not UTF-8");
  assert_refused_in_secret(read_file(BYTES("hush\x1bhush")), "PSLITE_TOKEN_FILE (not shown)");
  char large[2 * SETTING_VALUE_CAPACITY];
  for (size_t i = 0; i < sizeof large; i++)
    large[i] = "hush"[i % 4];
  assert_refused_in_secret(read_file(large, 1024), "up to 1023 bytes");
  assert_refused_in_secret(read_file(large, sizeof large), "EFBIG");
  assert_refused_in_secret(READ("PSLITE_TOKEN_FILE=/proc/self/none"),
                           "\"/proc/self/none\", which could not be read");
  assert_refused_in_secret(READ("PSLITE_TOKEN_FILE=/"), "EISDIR");
}

static void a_token_is_never_shown(void **state) {
  (void)state;
  assert_refused_in_secret(READ("PSLITE_TOKEN=hush\nhush"), "PSLITE_TOKEN (not shown)");
  assert_refused_in_secret(READ("PSLITE_TOKN=hush", "PSLITE_ENCRYPT=on", "PSLITE_ALLOW_ANYONE=1"),
                           "needs a token");
  assert_contains(logged, "the nearest is PSLITE_TOKEN\n");
  assert_refused_in_secret(read_lists(LIST(JOB, "PSLITE_TOKEN hush"), NULL), "entry 5");
  assert_accepted("PSLITE_TOKEN=hush", "PSLITE_TOKEN_FILE=/proc/self/none",
                  "PSLITE_LOG_LEVEL=debug");
  assert_string_equal(
      logged,
      "pslite: PSLITE_TOKEN_FILE has no effect, because PSLITE_TOKEN is set too and comes first\n");
  assert_string_equal(described("PSLITE_TOKEN")->value, "(hidden)");
}

static int open_error;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names. */
int __wrap_link(const char *from, const char *to);
int __wrap_open(const char *path, int flags, ...);

int __wrap_link(const char *from, const char *to) {
  (void)from;
  (void)to;
  errno = EPERM;
  return -1;
}

int __wrap_open(const char *path, int flags, ...) {
  if (!open_error || !strstr(path, ".pslite-token"))
    return openat(AT_FDCWD, path, flags, 0600);
  errno = open_error;
  return -1;
}
/* NOLINTEND(bugprone-reserved-identifier) */

static pslite_status find_token(int error) {
  assert_accepted("PSLITE_TOKEN=");
  struct log *log = recording_log();
  open_error = error;
  pslite_status status = settings_find_token(&parsed, log, &thread_error);
  open_error = 0;
  log_destroy(log);
  return status;
}

static void a_home_folder_may_lack_hard_links_but_may_not_fail(void **state) {
  (void)state;
  char home[] = "/tmp/pslite-home-XXXXXX", path[64];
  assert_non_null(mkdtemp(home));
  setenv("HOME", home, 1);
  snprintf(path, sizeof path, "%s/.pslite-token", home);
  assert_success(find_token(0));
  assert_string_equal(parsed.token_file, path);
  assert_int_equal(find_token(ESTALE), PSLITE_SYSTEM);
  assert_error_says(path);
  assert_int_equal(find_token(EIO), PSLITE_SYSTEM);
  assert_int_equal(find_token(EACCES), PSLITE_BAD_SETTING);
  assert_contains(logged, path);
  assert_contains(logged, "is not used: Permission denied");
  assert_int_equal(unlink(path), 0);
  assert_int_equal(rmdir(home), 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_file_gives_the_same_token_however_it_was_saved),
      cmocka_unit_test(a_token_can_come_through_a_pipe),
      cmocka_unit_test(a_bad_file_is_refused_without_showing_it),
      cmocka_unit_test(a_token_is_never_shown),
      cmocka_unit_test(a_home_folder_may_lack_hard_links_but_may_not_fail),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
