#include "base/fixture.h"

#include "net/net.h"

#include <sys/resource.h>
#include <unistd.h>

static struct address_text reformat(const char *text) {
  struct sockaddr_storage address;
  socklen_t size = 0;
  assert_true(net_parse(text, &address, &size));
  return net_format((struct sockaddr *)&address);
}

static void addresses_go_to_text_and_back(void **state) {
  (void)state;
  assert_string_equal(reformat(net_join("192.0.2.1", 80).text).text, "192.0.2.1:80");
  assert_string_equal(reformat(net_join("2001:db8::1", 65535).text).text, "[2001:db8::1]:65535");
  assert_string_equal(reformat("[fe80::1%lo]:0").text, "[fe80::1%lo]:0");
  assert_string_equal(reformat("[::ffff:192.0.2.1]:80").text, "192.0.2.1:80");
}

static void anything_but_a_numeric_address_and_port_is_refused(void **state) {
  (void)state;
  static const char *const texts[] = {
      "",
      ":",
      ":80",
      "[]:80",
      "[:80",
      "192.0.2.1",
      "192.0.2.1:",
      "192.0.2.1:65536",
      "192.0.2.1:-1",
      "192.0.2.1:80x",
      "::1:80",
      "localhost:80",
      "[0000:0000:0000:0000:0000:0000:0000:0000:0000:0000:0000:0000:0000:0001]:80"};
  for (size_t i = 0; i < COUNT_OF(texts); i++) {
    struct sockaddr_storage address;
    socklen_t size = 0;
    assert_false(net_parse(texts[i], &address, &size));
  }
}

static int open_all(int descriptors[256]) {
  int count = 0;
  while (count < 256 && (descriptors[count] = dup(STDERR_FILENO)) >= 0)
    count++;
  return count;
}

static void the_soft_limit_rises_only_as_far_as_needed(void **state) {
  (void)state;
  struct rlimit before;
  int first[256];
  int second[256];
  getrlimit(RLIMIT_NOFILE, &before);
  assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){32, before.rlim_max}), 0);
  assert_success(net_reserve_descriptors(100, "links", &thread_error));
  int first_count = open_all(first);
  assert_success(
      net_reserve_descriptors(10, "links", &thread_error)); /* with none left to count them with */
  int second_count = open_all(second);
  /* An inherited descriptor with a number above the limit is counted, but takes no slot. */
  assert_in_range(first_count, 100, 116);
  assert_in_range(second_count, 10, 16);
  while (first_count > 0)
    close(first[--first_count]);
  while (second_count > 0)
    close(second[--second_count]);
  setrlimit(RLIMIT_NOFILE, &before);
}

static void more_than_the_hard_limit_is_refused_with_the_fix(void **state) {
  (void)state;
  assert_int_equal(net_reserve_descriptors(SIZE_MAX, "links to 9 workers", &thread_error),
                   PSLITE_LIMIT);
  assert_error_says("links to 9 workers");
  assert_error_says("hard limit");
  assert_error_says("ulimit -n");
}

static void the_machine_has_one_id(void **state) {
  (void)state;
  struct machine_id id = net_machine_id();
  assert_true(id.text[0] && !strchr(id.text, '\n'));
  assert_string_equal(id.text, net_machine_id().text);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(addresses_go_to_text_and_back),
      cmocka_unit_test(anything_but_a_numeric_address_and_port_is_refused),
      cmocka_unit_test(the_soft_limit_rises_only_as_far_as_needed),
      cmocka_unit_test(more_than_the_hard_limit_is_refused_with_the_fix),
      cmocka_unit_test(the_machine_has_one_id),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
