/* Runs the tests of one program of the shared suite, under cmocka.
 *
 *   PROGRAM [TEXT]        runs the tests whose names contain TEXT; `--list` names them
 *   PSLITE_TEST_VAN       the van under test, by default shm
 *   PSLITE_TEST_HOST      the scheduler's address, by default 127.0.0.1
 *   PSLITE_TEST_SLOW=1    fewer rounds and longer deadlines, for an emulated machine
 *   PSLITE_TEST_MEMORY    the kind of GPU memory that stands in for the buffers: see shadow.c
 *   PSLITE_TEST_GPU=real  the host's CUDA driver, in place of its mock
 *   PSLITE_TEST_VENDOR=hip  the library sees that driver through tests/gpu/hip, as HIP
 *   PSLITE_TEST_SEED      the seed of the random tests
 *   PSLITE_TEST_VERBOSE=1 prints the nodes' logs as they come
 *
 * An `assert_` leaves the test with a long jump, so it is for the test's own function on the main
 * thread. Handlers, callbacks and other threads use `expect`, which fails the test when it ends.
 * A failed test may leave buffers with the library, so the tests after it are skipped. */
#ifndef PSLITE_TESTS_HARNESS_H
#define PSLITE_TESTS_HARNESS_H

#include "pslite/pslite.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

struct test {
  const char *name;
  void (*run)(void);
};

#define TEST(function)                                                                             \
  { #function, function }

int run_suite(int argc, char **argv, const struct test *tests, size_t count);

const char *test_van(void);
bool test_van_is(const char *name);

/* Whether the van under test registers memory with a device. */
static inline bool test_van_pins(void) {
  return test_van_is("rdma") || test_van_is("fabric");
}

uint64_t test_seed(void);

/* `count`, or about a tenth of it on a slow machine. */
size_t rounds(size_t count);

/* How many seconds to wait for something that must happen. */
double patience(void);

/* How long to watch for something that must not happen. */
#define A_MOMENT 0.05

double seconds_now(void);
void sleep_for(double seconds);

/* Gives the running test this long before the watchdog ends the program. */
void allow_seconds(double seconds);

/* Zeroed, and freed when the test ends, so that a sanitizer sees any later touch. */
void *test_memory(size_t size);

/* Ends the program if there is no memory. For any thread. */
void *must_allocate(size_t size);

pthread_t start_thread(void *(*run)(void *), void *argument);

/* Runs `run` on each of `count` elements of `size` bytes, each on a thread, and waits for all. */
void run_threads(void *(*run)(void *), void *elements, size_t size, size_t count);

/* Blocks until `*open`. For any thread. */
void wait_at_gate(const atomic_bool *open);

/* Has this thread's next check of a status use `message` in place of pslite_last_error. */
void remember_message(const char *message);

bool check_that(bool holds, const char *text, const char *file, int line);
bool check_status(pslite_status status, pslite_status expected, const char *words, const char *text,
                  const char *file, int line);
void fail_unless(bool holds);

#define expect(condition) check_that(condition, #condition, __FILE__, __LINE__)
#define expect_ok(call) check_status(call, PSLITE_OK, NULL, #call, __FILE__, __LINE__)
#define assert_ok(call) fail_unless(expect_ok(call))

/* The call gives `status`, and a message that contains `words`. */
#define expect_fails(call, status, words)                                                          \
  check_status(call, status, words, #call, __FILE__, __LINE__)
#define assert_fails(call, status, words) fail_unless(expect_fails(call, status, words))
#define assert_invalid(call) assert_fails(call, PSLITE_INVALID, "")
#define assert_pending(call) assert_fails(call, PSLITE_PENDING, NULL)

bool check_contains(const char *text, const char *words, const char *file, int line);
#define assert_contains(text, words) fail_unless(check_contains(text, words, __FILE__, __LINE__))

/* Unless `done`, sleeps a little and returns true, or fails the test if patience has run out. */
bool keep_waiting(bool done, double start, const char *text, const char *file, int line);

#define await(condition)                                                                           \
  for (double await_start = seconds_now();                                                         \
       keep_waiting(condition, await_start, #condition, __FILE__, __LINE__);)                      \
  continue

#endif
