#include "base/fixture.h"

#include "base/text.h"
#include "config/table.h"

static const char *entry(const char *name, const char *value) {
  static char text[2 * SETTING_VALUE_CAPACITY];
  text[0] = '\0';
  text_append(text, sizeof text, "%s=%s", name, value);
  return text;
}

static void defaults_fill_what_is_not_set(void **state) {
  (void)state;
  assert_success(read_lists(LIST(JOB), NULL));
  assert_string_equal(logged, "");
  assert_int_equal(parsed.roles, PSLITE_WORKER);
  assert_int_equal(parsed.server_count, 2);
  assert_int_equal(parsed.worker_count, 4);
  assert_string_equal(parsed.scheduler_host, "127.0.0.1");
  assert_int_equal(parsed.scheduler_port, 9000);
  assert_int_equal(parsed.rank, -1);
  assert_int_equal(parsed.vans.count, 0);
  assert_int_equal(parsed.threads, 1);
  assert_int_equal(settings_window(&parsed), 4 * MIB);
  assert_int_equal(parsed.rdma_traffic_class, -1);
  assert_int_equal(parsed.start_timeout, 600 * SECOND);
  assert_int_equal(parsed.peer_timeout, 60 * SECOND);
  assert_int_equal(parsed.log_level, PSLITE_LOG_WARNING);
  assert_in_range(parsed.hold_limit, MIB, INT64_C(1) << 50);
}

static void every_default_is_a_value_that_its_row_accepts(void **state) {
  (void)state;
  for (size_t i = 0; i < setting_count; i++)
    assert_true(!setting_table[i].preset ||
                setting_parse(&setting_table[i], setting_table[i].preset, &parsed));
}

static void values_work_as_people_type_them(void **state) {
  (void)state;
  static const char *const cases[][3] = {
      {"DMLC_ROLE", "Worker", "worker"},
      {"DMLC_ROLE", "  \"SERVER\" \r", "server"},
      {"DMLC_ROLE", "' joint '", "joint"},
      {"DMLC_ROLE", "\u201cscheduler\u201d\u00a0", "scheduler"},
      {"DMLC_NUM_WORKER", "+08", "8"},
      {"DMLC_PS_ROOT_URI", "[2001:db8::1]", "2001:db8::1"},
      {"DMLC_PS_ROOT_URI", "fe80::1%eth0", "fe80::1%eth0"},
      {"DMLC_PS_ROOT_URI", "job_1-ps.svc.", "job_1-ps.svc."},
      {"DMLC_LOCAL", "True", "1"},
      {"DMLC_LOCAL", "on", "1"},
      {"DMLC_LOCAL", "NO", "0"},
      {"PSLITE_POOL_SIZE", "64M", "64MiB"},
      {"PSLITE_POOL_SIZE", "64MiB", "64MiB"},
      {"PSLITE_POOL_SIZE", "64 mb", "64MiB"},
      {"PSLITE_POOL_SIZE", "1.5Gi", "1536MiB"},
      {"PSLITE_POOL_SIZE", "65537", "65537"},
      {"PSLITE_PEER_TIMEOUT", "30", "30s"},
      {"PSLITE_PEER_TIMEOUT", "30s", "30s"},
      {"PSLITE_PEER_TIMEOUT", ".05", "0.05s"},
      {"PSLITE_PEER_TIMEOUT", "250ms", "0.25s"},
      {"PSLITE_PEER_TIMEOUT", "1.5 min", "90s"},
      {"PSLITE_PEER_TIMEOUT", "", "60s"},
      {"PSLITE_PEER_TIMEOUT", " \"\"\r", "60s"},
      {"PSLITE_VAN", "RDMA, zmq rdma,", "rdma,zmq"},
      {"PSLITE_CPUS", "0,2-5", "0,2,3,4,5"},
      {"PSLITE_CPUS", "7, 1 - 2", "7,1,2"},
      {"PSLITE_LOG_LEVEL", "WARN", "warning"},
      {"PSLITE_JOB_ID", "it's", "it's"},
      {"PSLITE_JOB_ID", "\"", "\""},
  };
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    assert_accepted(entry(cases[i][0], cases[i][1]));
    assert_string_equal(described(cases[i][0])->value, cases[i][2]);
  }
  assert_accepted("PSLITE_CPUS=0-127", "PSLITE_POOL_SIZE=64M", "PSLITE_PEER_TIMEOUT=2m");
  assert_int_equal(parsed.cpus.count, MAX_THREADS);
  assert_int_equal(parsed.pool_size, 64 * MIB);
  assert_int_equal(parsed.peer_timeout, 120 * SECOND);
}

static void nonsense_is_refused_with_the_variable_the_value_and_what_is_accepted(void **state) {
  (void)state;
  static const char *const cases[][3] = {
      {"DMLC_ROLE", "work", "scheduler, server, worker or joint"},
      {"DMLC_NUM_WORKER", "two", "0 to 65536"},
      {"DMLC_NUM_WORKER", "-1", "0 to 65536"},
      {"DMLC_NUM_WORKER", "2.5", "0 to 65536"},
      {"DMLC_NUM_WORKER", "4294967298", "0 to 65536"},
      {"DMLC_NUM_WORKER", "18446744073709551618", "0 to 65536"},
      {"DMLC_PS_ROOT_PORT", "65536", "1 to 65535"},
      {"DMLC_PS_ROOT_URI", "head:9000", "without a port"},
      {"DMLC_PS_ROOT_URI", "tcp://head", "host name"},
      {"DMLC_PS_ROOT_URI", "10.0.0.256", "IPv4"},
      {"DMLC_PS_ROOT_URI", "[::1", "IPv6"},
      {"DMLC_NODE_HOST", "10.0.0.1 10.0.0.2", "a host name"},
      {"PSLITE_ENCRYPT", "maybe", "1 or 0"},
      {"PSLITE_WINDOW", "4", "64 KiB to 1 GiB"},
      {"PSLITE_POOL_SIZE", "1,5G", "64MiB"},
      {"PSLITE_POOL_SIZE", "1.5", "64MiB"},
      {"PSLITE_POOL_SIZE", "M", "64MiB"},
      {"PSLITE_POOL_SIZE", "16777216T", "64MiB"},
      {"PSLITE_PEER_TIMEOUT", "0", "from 0.001 s"},
      {"PSLITE_PEER_TIMEOUT", "nan", "30s"},
      {"PSLITE_REJOIN_TIMEOUT", ".", "30s"},
      {"PSLITE_REJOIN_TIMEOUT", "-5", "30s"},
      {"PSLITE_VAN", ",", "rdma,zmq"},
      {"PSLITE_VAN", "rdma+zmq", "rdma,zmq"},
      {"PSLITE_VAN", "a,b,c,d,e,f,g,h,i", "rdma,zmq"},
      {"PSLITE_CPUS", "5-2", "0,2-5"},
      {"PSLITE_CPUS", "1-", "0,2-5"},
      {"PSLITE_CPUS", "0-99999", "0,2-5"},
      {"PSLITE_LOG_LEVEL", "loud", "debug"},
      {"PS_VERBOSE", "-1", "from 0"},
      {"DMLC_ENABLE_RDMA", "roce", "0, 1, zmq"},
      {"DMLC_PS_VAN_TYPE", "mpi", "ibverbs"},
      {"DMLC_GROUP_SIZE", "65", "1 to 64"},
  };
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    assert_int_equal(READ(entry(cases[i][0], cases[i][1])), PSLITE_BAD_SETTING);
    char start[128] = "";
    text_append(start, sizeof start, "%s is \"%s\", but it must be", cases[i][0], cases[i][1]);
    assert_error_says(start);
    assert_error_says(cases[i][2]);
  }
}

static void long_or_unprintable_values_are_refused_safely(void **state) {
  (void)state;
  assert_int_equal(READ("DMLC_INTERFACE=a\n\x1b[0mb"), PSLITE_BAD_SETTING);
  assert_error_says("\"a\\n\\x1b[0mb\"");
  char value[SETTING_VALUE_CAPACITY + 1] = "";
  memset(value, 'x', SETTING_TEXT_CAPACITY - 1);
  assert_accepted(entry("PSLITE_JOB_ID", value));
  memset(value, 'x', SETTING_TEXT_CAPACITY);
  assert_int_equal(READ(entry("PSLITE_JOB_ID", value)), PSLITE_BAD_SETTING);
  assert_error_says("up to 255 bytes");
  memset(value, 'x', SETTING_VALUE_CAPACITY);
  assert_int_equal(READ(entry("BYTEPS_ORDERED_HOSTS", value)), PSLITE_BAD_SETTING);
}

static void everything_missing_is_named_at_once(void **state) {
  (void)state;
  assert_int_equal(read_lists(LIST("DMLC_ROLE=worker", "DMLC_NUM_SERVER="), NULL),
                   PSLITE_BAD_SETTING);
  assert_error_says("DMLC_NUM_SERVER is not set");
  assert_error_says("DMLC_PS_ROOT_PORT is not set");
  assert_null(strstr(pslite_last_error(), "DMLC_ROLE"));
}

static void counts_and_ranks_must_fit_together(void **state) {
  (void)state;
  assert_accepted("PSLITE_RANK=3");
  assert_int_equal(READ("DMLC_WORKER_ID=4"), PSLITE_BAD_SETTING);
  assert_error_says("DMLC_WORKER_ID is 4, but DMLC_NUM_WORKER is 4");
  assert_int_equal(READ("DMLC_ROLE=joint", "PSLITE_RANK=2"), PSLITE_BAD_SETTING);
  assert_error_says("DMLC_NUM_SERVER is 2");
  assert_accepted("DMLC_NUM_SERVER=0");
  assert_int_equal(READ("DMLC_NUM_WORKER=0"), PSLITE_BAD_SETTING);
  assert_int_equal(READ("DMLC_ROLE=scheduler", "DMLC_NUM_WORKER=0", "DMLC_NUM_SERVER=0"),
                   PSLITE_BAD_SETTING);
}

static void an_rdma_timeout_that_never_ends_is_refused(void **state) {
  (void)state;
  assert_accepted("PSLITE_RDMA_ACK_TIMEOUT=1");
  assert_int_equal(READ("PSLITE_RDMA_ACK_TIMEOUT=0"), PSLITE_BAD_SETTING);
  assert_error_says("wait forever");
}

static void what_is_given_overrides_the_environment(void **state) {
  (void)state;
  assert_success(read_lists(
      LIST("PSLITE_THREADS=2", "PSLITE_THREADS = 3", "PSLITE_WINDOW=", "DMLC_RANK=1"),
      LIST(JOB, "PSLITE_THREADS=nonsense", "PSLITE_WINDOW=1M", "PSLITE_RANK=2", "PS_VERBOSE=1")));
  assert_string_equal(logged, "");
  assert_int_equal(parsed.threads, 3);
  assert_int_equal(settings_window(&parsed), 4 * MIB);
  assert_int_equal(parsed.rank, 1);
  assert_int_equal(described("PSLITE_THREADS")->origin.source, SETTING_FROM_GIVEN);
  assert_null(described("PSLITE_THREADS")->origin.alias);
  assert_int_equal(described("PSLITE_WINDOW")->origin.source, SETTING_FROM_DEFAULT);
  assert_int_equal(described("PSLITE_LOG_LEVEL")->origin.source, SETTING_FROM_ENVIRONMENT);
  assert_string_equal(described("PSLITE_LOG_LEVEL")->origin.alias, "PS_VERBOSE");
}

static void an_unknown_name_gets_the_nearest_known_one(void **state) {
  (void)state;
  static const char *const cases[][2] = {{"PSLITE_VANS", "PSLITE_VAN"},
                                         {"PSLITE_POOLSIZE", "PSLITE_POOL_SIZE"},
                                         {"PSLITE_ROLE", "DMLC_ROLE"},
                                         {"pslite_threads", "PSLITE_THREADS"},
                                         {"PSLITE_TOKENFILE", "PSLITE_TOKEN_FILE"}};
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    assert_accepted(entry(cases[i][0], "1"));
    char expected[128] = "";
    text_append(expected, sizeof expected,
                "pslite: %s is not a setting and has no effect; the nearest is %s\n", cases[i][0],
                cases[i][1]);
    assert_string_equal(logged, expected);
  }
  assert_int_equal(read_lists(LIST("DMLC_ROEL=worker"), NULL), PSLITE_BAD_SETTING);
  assert_contains(logged, "the nearest is DMLC_ROLE");
  assert_accepted("PSLITE_VANS=1", "PSLITE_LOG_LEVEL=error");
  assert_string_equal(logged, "");
}

static void names_that_are_not_ours_draw_no_warning(void **state) {
  (void)state;
  assert_accepted("PSLITE_TEST_SEED=1", "DMLC_TASK_ID=1", "no equals sign",
                  "PSLITE_PORT=tcp://192.0.2.1:9000", "PSLITE_SCHEDULER_SERVICE_HOST=192.0.2.1",
                  "PSLITE_PORT_9000_TCP_PROTO=tcp");
  assert_string_equal(logged, "");
  assert_int_equal(parsed.port, 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(defaults_fill_what_is_not_set),
      cmocka_unit_test(every_default_is_a_value_that_its_row_accepts),
      cmocka_unit_test(values_work_as_people_type_them),
      cmocka_unit_test(nonsense_is_refused_with_the_variable_the_value_and_what_is_accepted),
      cmocka_unit_test(long_or_unprintable_values_are_refused_safely),
      cmocka_unit_test(everything_missing_is_named_at_once),
      cmocka_unit_test(counts_and_ranks_must_fit_together),
      cmocka_unit_test(an_rdma_timeout_that_never_ends_is_refused),
      cmocka_unit_test(what_is_given_overrides_the_environment),
      cmocka_unit_test(an_unknown_name_gets_the_nearest_known_one),
      cmocka_unit_test(names_that_are_not_ours_draw_no_warning),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
