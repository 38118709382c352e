/* Measures how the scheduler's work grows with the job, and prints a table. Each size has twice the
 * nodes of the one before. With PSLITE_TEST_FULL, the last has 256 servers and 4,096 workers. */
#include "base/clock.h"
#include "simulation/large_job.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#define WORKERS_PER_SERVER 16

enum step { START, JOIN, DRAIN, KILL, RESTART, STEP_COUNT };

static void run_steps(int servers, struct scheduler_work work[STEP_COUNT]) {
  static const char *const names[] = {"start", "join", "drain", "kill", "restart"};
  work[START] = large_job_start(servers, servers * WORKERS_PER_SERVER);
  work[JOIN] = large_job_add_server();
  work[DRAIN] = large_job_drain_server();
  work[KILL] = large_job_kill_server();
  work[RESTART] = large_job_restart_scheduler();
  large_job_end();
  for (int step = 0; step < STEP_COUNT; step++)
    print_message("| %7d | %7d | %-7s | %8llu | %10.3f | %11.1f | %8.1f |\n", servers,
                  servers * WORKERS_PER_SERVER, names[step],
                  (unsigned long long)work[step].messages, (double)work[step].bytes / 1e6,
                  (double)work[step].longest / 1e3, (double)work[step].cpu_time / MILLISECOND);
}

/* Every node gets a list of the members and a map, so the bytes must grow with the square. */
static void the_number_and_the_size_of_messages_grow_no_faster_than_the_job(void **state) {
  (void)state;
  int most_servers = getenv("PSLITE_TEST_FULL") ? 256 : 32;
  struct scheduler_work smaller[STEP_COUNT] = {0};
  print_message(
      "| servers | workers | step    | messages |  total, MB | longest, kB |  CPU, ms |\n");
  for (int servers = 8; servers <= most_servers; servers *= 2) {
    struct scheduler_work work[STEP_COUNT];
    run_steps(servers, work);
    for (int step = 0; step < STEP_COUNT; step++) {
      assert_in_range(work[step].messages, 1, 10 * servers * (1 + WORKERS_PER_SERVER));
      if (smaller[step].longest)
        assert_in_range(work[step].longest, 1, 3 * smaller[step].longest);
      smaller[step] = work[step];
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(the_number_and_the_size_of_messages_grow_no_faster_than_the_job),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
