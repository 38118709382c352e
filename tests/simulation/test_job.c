/* Runs whole jobs in the simulation that job.h describes. PSLITE_TEST_SEEDS sets the number of
 * runs, and PSLITE_TEST_SEED the first seed. PSLITE_TEST_VERBOSE=1 prints the faults and the nodes'
 * logs, and 2 adds every request. An argument runs only the tests whose names match that pattern.
 */
#include "shards/ledger.h"
#include "simulation/job.h"

#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#define QUICK_SEEDS 16
#define FULL_SEEDS 80
#define SEEDS_TO_FIND_A_BUG 200

/* cmocka's handler of a crash would hide the sanitizer's report, and the seed. */
static struct sigaction on_crash;

static uint64_t run_seed(unsigned seed) {
  sigaction(SIGSEGV, &on_crash, NULL);
  return job_run(seed);
}

static unsigned from_environment(const char *name, unsigned preset) {
  const char *text = getenv(name);
  return text ? (unsigned)strtoul(text, NULL, 10) : preset;
}

static void every_push_is_applied_once_whatever_happens(void **state) {
  (void)state;
  unsigned first = from_environment("PSLITE_TEST_SEED", 1);
  unsigned count =
      from_environment("PSLITE_TEST_SEEDS", getenv("PSLITE_TEST_FULL") ? FULL_SEEDS : QUICK_SEEDS);
  for (unsigned seed = first; seed < first + count; seed++)
    run_seed(seed);
  print_message(
      "%u requests and %u collectives, with %u joins, %u drains, %u losses of servers, %u "
      "restarts of schedulers and %u resets; %u reads of lost keys\n",
      totals.requests, totals.collectives, totals.joins, totals.drains, totals.losses,
      totals.restarts, totals.resets, totals.lost_keys);
  if (count >= QUICK_SEEDS)
    assert_true(totals.collectives && totals.joins && totals.drains && totals.losses &&
                totals.restarts && totals.resets);
}

/* The hash covers each byte that any node has sent, and the time at which it did so. */
static void a_seed_takes_the_same_course_each_time(void **state) {
  (void)state;
  unsigned seed = from_environment("PSLITE_TEST_SEED", 1);
  for (unsigned last = seed + from_environment("PSLITE_TEST_SEEDS", 1); seed < last; seed++) {
    uint64_t hash = run_seed(seed);
    assert_int_not_equal(run_seed(seed + 1), hash);
    assert_int_equal(run_seed(seed), hash);
  }
}

/* ---- A planted bug ---- */

static bool forgets_pushes;

// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names
REPLACE(bool, ledger_find,
        (const struct ledger *ledger, uint64_t client, uint64_t sequence, unsigned lane,
         uint64_t *bits)) {
  return !forgets_pushes && REAL(ledger_find)(ledger, client, sequence, lane, bits);
}

struct verdict {
  char text[4096];
};

/* A failed run ends its process, so this one runs in a child. */
static struct verdict run_until_failure(unsigned first_seed) {
  FILE *output = tmpfile();
  assert_non_null(output);
  pid_t child = fork();
  if (!child) {
    forgets_pushes = true;
    unsetenv("PSLITE_TEST_VERBOSE");
    dup2(fileno(output), STDERR_FILENO);
    for (unsigned seed = first_seed; seed <= SEEDS_TO_FIND_A_BUG; seed++)
      run_seed(seed);
    _exit(0);
  }
  assert_int_equal(waitpid(child, NULL, 0), child);
  struct verdict verdict = {""};
  assert_true(pread(fileno(output), verdict.text, sizeof verdict.text - 1, 0) > 0);
  fclose(output);
  return verdict;
}

static void a_server_that_forgets_applied_pushes_is_caught(void **state) {
  (void)state;
  struct verdict found = run_until_failure(1);
  print_message("As intended: %s", found.text);
  const char *seed = strstr(found.text, "PSLITE_TEST_SEED=");
  assert_true(seed && strstr(found.text, " key "));
  struct verdict again = run_until_failure((unsigned)strtoul(strchr(seed, '=') + 1, NULL, 10));
  assert_string_equal(again.text, found.text);
}

int main(int count, char **arguments) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_push_is_applied_once_whatever_happens),
      cmocka_unit_test(a_seed_takes_the_same_course_each_time),
      cmocka_unit_test(a_server_that_forgets_applied_pushes_is_caught),
  };
  sigaction(SIGSEGV, NULL, &on_crash);
  if (count > 1)
    cmocka_set_test_filter(arguments[1]);
  return cmocka_run_group_tests(tests, NULL, NULL);
}
