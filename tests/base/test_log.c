#include "base/fixture.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

static void messages_carry_the_name_and_obey_the_level(void **state) {
  (void)state;
  struct log *log = recording_log();
  log_write(log, PSLITE_LOG_WARNING, "one");
  log_write(log, PSLITE_LOG_INFO, "hidden");
  log_set_name(log, "worker 1");
  log_set_level(log, PSLITE_LOG_INFO);
  log_write(log, PSLITE_LOG_INFO, "%s", "two");
  log_destroy(log);
  assert_string_equal(logged, "pslite: one\npslite worker 1: two\n");
}

static void a_step_is_reported_once_and_remembered(void **state) {
  (void)state;
  struct log *log = recording_log();
  log_step(log, PSLITE_STEP_STAGING, "first");
  log_step(log, PSLITE_STEP_STAGING, "second");
  log_set_level(log, PSLITE_LOG_ERROR);
  log_step(log, PSLITE_STEP_NEXT_VAN, "quiet");
  assert_string_equal(log_step_message(log, PSLITE_STEP_STAGING), "first");
  assert_string_equal(log_step_message(log, PSLITE_STEP_NEXT_VAN), "quiet");
  assert_null(log_step_message(log, PSLITE_STEP_SMALLER_POOL));
  assert_null(log_step_message(log, (pslite_step)99));
  log_destroy(log);
  assert_string_equal(logged, "pslite: first\n");
}

static void stderr_gets_lines_and_may_lose_its_reader(void **state) {
  (void)state;
  int ends[2];
  char line[64] = "";
  assert_int_equal(pipe(ends), 0);
  signal(SIGPIPE, SIG_DFL);
  struct log *log = log_create(NULL, NULL);
  int saved = dup(STDERR_FILENO);
  dup2(ends[1], STDERR_FILENO);
  log_write(log, PSLITE_LOG_ERROR, "heard");
  ssize_t size = read(ends[0], line, sizeof line - 1);
  close(ends[0]);
  errno = EDOM;
  log_write(log, PSLITE_LOG_ERROR, "unheard");
  int number = errno;
  dup2(saved, STDERR_FILENO);
  close(saved);
  close(ends[1]);
  log_destroy(log);
  assert_true(size > 0);
  assert_string_equal(line, "pslite: heard\n");
  assert_int_equal(number, EDOM);
}

struct blocked_output {
  pthread_mutex_t gate;
  size_t lines;
  char last[128];
};

static void write_behind_gate(void *context, pslite_log_level level, const char *message) {
  (void)level;
  struct blocked_output *output = context;
  pthread_mutex_lock(&output->gate);
  output->lines++;
  snprintf(output->last, sizeof output->last, "%s", message);
  pthread_mutex_unlock(&output->gate);
}

static void a_blocked_output_blocks_nobody_and_learns_what_it_missed(void **state) {
  (void)state;
  enum { LINES = 1000 };
  struct blocked_output output = {.gate = PTHREAD_MUTEX_INITIALIZER};
  struct log *log = log_create(write_behind_gate, &output);
  pthread_mutex_lock(&output.gate);
  for (int i = 0; i < LINES; i++)
    log_write(log, PSLITE_LOG_ERROR, "%01000d", i);
  pthread_mutex_unlock(&output.gate);
  log_destroy(log);
  assert_in_range(output.lines, 250, 270);
  char expected[64];
  snprintf(expected, sizeof expected, "%zu messages were dropped", LINES - (output.lines - 1));
  assert_contains(output.last, expected);
}

static void write_slowly(void *context, pslite_log_level level, const char *message) {
  (void)level;
  (void)message;
  usleep(40000);
  ++*(atomic_int *)context;
}

static void a_slow_output_soon_holds_nobody_back(void **state) {
  (void)state;
  enum { LINES = 30 };
  atomic_int written = 0;
  struct log *log = log_create(write_slowly, &written);
  for (int i = 0; i < LINES; i++)
    log_write(log, PSLITE_LOG_ERROR, "%d", i);
  int awaited = written;
  log_destroy(log);
  assert_in_range(awaited, 0, LINES / 2);
  assert_int_equal(written, LINES);
}

static void a_line_waits_for_room_in_a_non_blocking_stderr(void **state) {
  (void)state;
  int ends[2];
  char bytes[4096] = "", line[64] = "";
  size_t filled = 0;
  assert_int_equal(pipe2(ends, O_NONBLOCK), 0);
  while (write(ends[1], bytes, sizeof bytes) > 0)
    filled++;
  struct log *log = log_create(NULL, NULL);
  int saved = dup(STDERR_FILENO);
  dup2(ends[1], STDERR_FILENO);
  log_write(log, PSLITE_LOG_ERROR, "kept");
  while (filled && read(ends[0], bytes, sizeof bytes) > 0)
    filled--;
  poll(&(struct pollfd){.fd = ends[0], .events = POLLIN}, 1, 10000);
  ssize_t size = read(ends[0], line, sizeof line - 1);
  log_destroy(log);
  dup2(saved, STDERR_FILENO);
  close(saved);
  close(ends[0]);
  close(ends[1]);
  assert_true(size > 0);
  assert_string_equal(line, "pslite: kept\n");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(messages_carry_the_name_and_obey_the_level),
      cmocka_unit_test(a_step_is_reported_once_and_remembered),
      cmocka_unit_test(stderr_gets_lines_and_may_lose_its_reader),
      cmocka_unit_test(a_blocked_output_blocks_nobody_and_learns_what_it_missed),
      cmocka_unit_test(a_slow_output_soon_holds_nobody_back),
      cmocka_unit_test(a_line_waits_for_room_in_a_non_blocking_stderr),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
