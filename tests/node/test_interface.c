/* The calls that need no data link: statuses, versions, and the checks on a node's own calls. */
#include "support/job.h"

static void every_status_has_its_name(void) {
#define ASSERT_NAME(name, number, text) assert_string_equal(pslite_status_name(number), #name);
  PSLITE_STATUS_LIST(ASSERT_NAME)
#undef ASSERT_NAME
  assert_non_null(pslite_status_name(12345));
}

static void *fail_elsewhere(void *unused) {
  expect(pslite_last_error() != NULL && *pslite_last_error() == '\0');
  expect_fails(pslite_cancel(NULL), PSLITE_INVALID, "pslite_cancel");
  return unused;
}

static void each_thread_has_its_own_message(void) {
  assert_invalid(pslite_barrier(NULL, PSLITE_WORKER));
  pthread_join(start_thread(fail_elsewhere, NULL), NULL);
  assert_contains(pslite_last_error(), "pslite_barrier");
}

static void the_version_is_that_of_the_header(void) {
  char expected[32];
  snprintf(expected, sizeof expected, "%d.%d.%d", PSLITE_VERSION_MAJOR, PSLITE_VERSION_MINOR,
           PSLITE_VERSION_PATCH);
  assert_string_equal(pslite_version(), expected);
}

static void the_libraries_are_described_as_snprintf_would(void) {
  size_t length = pslite_describe_libraries(NULL, 0);
  char *whole = test_memory(length + 1), *cut = memset(test_memory(10), 'x', 10);
  assert_int_equal(pslite_describe_libraries(whole, length + 1), length);
  assert_int_equal(strlen(whole), length);
  assert_contains(whole, "ibverbs");
  assert_int_equal(pslite_describe_libraries(cut, 10), length);
  assert_true(cut[9] == '\0' && memcmp(cut, whole, 9) == 0);
}

static void a_start_that_fails_gives_no_node(void) {
  pslite_options options = {.struct_size = sizeof options, .flags = PSLITE_IGNORE_ENVIRONMENT};
  pslite_node *node = (pslite_node *)&options;
  assert_fails(pslite_start(&options, &node), PSLITE_BAD_SETTING, "DMLC_ROLE");
  assert_null(node);
  unsetenv("DMLC_ROLE");
  assert_fails(pslite_start(NULL, &node), PSLITE_BAD_SETTING, "DMLC_ROLE");
  assert_invalid(pslite_start(&options, NULL));
  options.flags = PSLITE_CALLBACK_THREAD;
  assert_invalid(pslite_start(&options, &node));
  assert_invalid(pslite_start(&(pslite_options){0}, &node));
}

static void a_null_node_is_refused(void) {
  pslite_peer_info info = {.struct_size = sizeof info};
  pslite_stats stats = {.struct_size = sizeof stats};
  assert_invalid(pslite_finish(NULL));
  assert_invalid(pslite_leave(NULL, NULL));
  assert_invalid(pslite_get_peer(NULL, PSLITE_SERVER, 0, &info));
  assert_invalid(pslite_get_stats(NULL, &stats));
  assert_int_equal(pslite_roles(NULL), 0);
  assert_true(pslite_rank(NULL, PSLITE_WORKER) == -1);
  assert_true(pslite_count(NULL, PSLITE_WORKER) <= 0);
  assert_null(pslite_get_step(NULL, PSLITE_STEP_STAGING));
}

static void questions_about_what_does_not_exist_are_refused(void) {
  pslite_node *node = job_shared()->workers[0]->node;
  pslite_peer_info info = {.struct_size = sizeof info};
  assert_invalid(pslite_get_peer(node, PSLITE_SERVER, 2, &info));
  assert_invalid(pslite_get_peer(node, PSLITE_SERVER, -1, &info));
  assert_invalid(pslite_get_peer(node, JOINT, 0, &info));
  assert_invalid(pslite_get_peer(node, PSLITE_SERVER, 0, NULL));
  assert_invalid(pslite_get_peer(node, PSLITE_SERVER, 0, &(pslite_peer_info){0}));
  assert_invalid(pslite_get_stats(node, NULL));
  assert_invalid(pslite_get_stats(node, &(pslite_stats){0}));
  assert_null(pslite_get_step(node, 99));
}

static void a_larger_struct_is_filled_and_keeps_its_size(void) {
  struct {
    pslite_stats known;
    uint64_t later;
  } stats = {{.struct_size = sizeof stats, .requests = 99}, 0};
  assert_ok(pslite_get_stats(job_shared()->workers[0]->node, &stats.known));
  assert_true(stats.known.struct_size == sizeof stats && stats.known.requests == 0);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(every_status_has_its_name),
      TEST(each_thread_has_its_own_message),
      TEST(the_version_is_that_of_the_header),
      TEST(the_libraries_are_described_as_snprintf_would),
      TEST(a_start_that_fails_gives_no_node),
      TEST(a_null_node_is_refused),
      TEST(questions_about_what_does_not_exist_are_refused),
      TEST(a_larger_struct_is_filled_and_keeps_its_size),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
