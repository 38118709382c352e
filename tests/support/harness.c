#include "support/harness.h"

#include "support/job.h"

#include <signal.h>
#include <time.h>
#include <unistd.h>

struct block {
  struct block *next;
  void *address;
};

static const int crash_signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
static struct sigaction crash_actions[COUNT(crash_signals)];

static _Atomic(const char *) running;
static _Atomic double watchdog_deadline;
static atomic_int failed_checks;
static bool unfinished; /* a test began and did not reach its end */
static struct block *blocks;
static _Thread_local char remembered[2048];

static const char *variable(const char *name, const char *otherwise) {
  const char *value = getenv(name);
  return value && *value ? value : otherwise;
}

static bool is_slow(void) {
  return strcmp(variable("PSLITE_TEST_SLOW", "0"), "0") != 0;
}

const char *test_van(void) {
  return variable("PSLITE_TEST_VAN", "shm");
}

bool test_van_is(const char *name) {
  return strcmp(test_van(), name) == 0;
}

uint64_t test_seed(void) {
  return strtoull(variable("PSLITE_TEST_SEED", "1"), NULL, 0);
}

size_t rounds(size_t count) {
  return is_slow() ? count / 10 + 1 : count;
}

double patience(void) {
  return is_slow() ? 240 : 45;
}

double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void sleep_for(double seconds) {
  struct timespec span = {.tv_sec = (time_t)seconds};
  span.tv_nsec = (long)((seconds - (double)span.tv_sec) * 1e9);
  nanosleep(&span, NULL);
}

void allow_seconds(double seconds) {
  watchdog_deadline = seconds_now() + seconds;
}

void *must_allocate(size_t size) {
  void *address = malloc(size ? size : 1);
  if (!address) {
    fprintf(stderr, "the test could not allocate %zu bytes\n", size);
    _exit(1);
  }
  return address;
}

void *test_memory(size_t size) {
  struct block *block = must_allocate(sizeof *block);
  *block = (struct block){blocks, memset(must_allocate(size), 0, size)};
  blocks = block;
  return block->address;
}

static void free_test_memory(void) {
  while (blocks) {
    struct block *block = blocks;
    blocks = block->next;
    free(block->address);
    free(block);
  }
}

pthread_t start_thread(void *(*run)(void *), void *argument) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, run, argument) != 0) {
    fprintf(stderr, "the test could not start a thread\n");
    _exit(1);
  }
  return thread;
}

void run_threads(void *(*run)(void *), void *elements, size_t size, size_t count) {
  pthread_t *threads = must_allocate(count * sizeof *threads);
  for (size_t i = 0; i < count; i++)
    threads[i] = start_thread(run, (char *)elements + i * size);
  for (size_t i = 0; i < count; i++)
    pthread_join(threads[i], NULL);
  free(threads);
}

void wait_at_gate(const atomic_bool *open) {
  while (!*open)
    sleep_for(0.001);
}

void remember_message(const char *message) {
  snprintf(remembered, sizeof remembered, "%s", message);
}

bool check_that(bool holds, const char *text, const char *file, int line) {
  if (!holds && failed_checks++ < 20)
    fprintf(stderr, "%s:%d: expected %s\n", file, line, text);
  return holds;
}

bool check_contains(const char *text, const char *words, const char *file, int line) {
  bool holds = text && *text && strstr(text, words);
  if (!holds && failed_checks++ < 20)
    fprintf(stderr, "%s:%d: expected \"%s\" in \"%s\"\n", file, line, words, text ? text : "NULL");
  return holds;
}

bool check_status(pslite_status status, pslite_status expected, const char *words, const char *text,
                  const char *file, int line) {
  if (status != PSLITE_OK && !remembered[0])
    remember_message(pslite_last_error());
  bool holds = status == expected;
  if (!holds && failed_checks++ < 20)
    fprintf(stderr, "%s:%d: %s\n  gave %s, not %s: %s\n", file, line, text,
            pslite_status_name(status), pslite_status_name(expected), remembered);
  if (holds && words)
    holds = check_contains(remembered, words, file, line);
  remembered[0] = '\0';
  return holds;
}

void fail_unless(bool holds) {
  if (!holds)
    fail();
}

bool keep_waiting(bool done, double start, const char *text, const char *file, int line) {
  if (done)
    return false;
  fail_unless(check_that(seconds_now() - start < patience(), text, file, line));
  sleep_for(0.001);
  return true;
}

static atomic_bool is_watching;

static void *watch(void *unused) {
  (void)unused;
  is_watching = true;
  while (seconds_now() < watchdog_deadline)
    sleep_for(1);
  fprintf(stderr, "%s hangs on %s\n", running, test_van());
  job_print_logs();
  abort();
}

static void run_one(void **state) {
  const struct test *test = *state;
  if (unfinished)
    skip();
  /* cmocka's own handlers would jump out of whichever thread crashed. */
  for (size_t i = 0; i < COUNT(crash_signals); i++)
    sigaction(crash_signals[i], &crash_actions[i], NULL);
  running = test->name;
  allow_seconds(4 * patience());
  unfinished = true;
  test->run();
  fail_unless(failed_checks == 0);
  unfinished = false;
  free_test_memory();
}

static struct CMUnitTest for_cmocka(const struct test *test) {
  return (struct CMUnitTest){
      .name = test->name, .test_func = run_one, .initial_state = (void *)test};
}

int run_suite(int argc, char **argv, const struct test *tests, size_t count) {
  static const struct test last = {"the_shared_job_finishes", job_finish_shared};
  const char *filter = argc > 1 ? argv[1] : "";
  if (strcmp(filter, "--list") == 0) {
    for (size_t i = 0; i < count; i++)
      puts(tests[i].name);
    return 0;
  }
  struct CMUnitTest *chosen = must_allocate((count + 1) * sizeof *chosen);
  size_t chosen_count = 0;
  for (size_t i = 0; i < count; i++)
    if (strstr(tests[i].name, filter))
      chosen[chosen_count++] = for_cmocka(&tests[i]);
  if (chosen_count == 0) {
    fprintf(stderr, "no test has \"%s\" in its name\n", filter);
    free(chosen);
    return 2;
  }
  chosen[chosen_count++] = for_cmocka(&last);

  for (size_t i = 0; i < COUNT(crash_signals); i++)
    sigaction(crash_signals[i], NULL, &crash_actions[i]);
  allow_seconds(4 * patience());
  pthread_detach(start_thread(watch, NULL));
  /* A thread that is starting holds locks of the sanitizer, which would hang a forked child. */
  while (!is_watching)
    sleep_for(0.001);
  int failures = _cmocka_run_group_tests(test_van(), chosen, chosen_count, NULL, NULL);
  free(chosen);
  if (failures == 0)
    return 0;
  job_print_logs();
  fflush(NULL);
  _exit(1);
}
