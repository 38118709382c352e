/* Any one allocation may fail. The collective then fails or gives the right sum, and never hangs.
 */
#include "communicator/team.h"

#define MEMBERS 3
#define SIZE (300 * KIB)

/* The allocation that brings this down to 0 fails. */
static atomic_long countdown;

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__wrap_malloc(size_t size);
void *__wrap_calloc(size_t count, size_t size);

void *__wrap_malloc(size_t size) {
  return atomic_fetch_sub(&countdown, 1) == 1 ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size) {
  return atomic_fetch_sub(&countdown, 1) == 1 ? NULL : __real_calloc(count, size);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

/* Returns how many members failed. A refused call has taken no turn, so it is made again. */
static int sum_with_failure(const struct team *team, char *const *tensors, long failing) {
  pslite_ticket *tickets[MEMBERS];
  for (int rank = 0; rank < MEMBERS; rank++)
    memset(tensors[rank], 1 << rank, SIZE);
  countdown = failing;
  for (int rank = 0; rank < MEMBERS; rank++) {
    const pslite_operation *sum =
        OPERATION(PSLITE_ALL_REDUCE, BOTH(tensors[rank], SIZE), .type = "int8");
    if (pslite_communicate(team->members[rank], sum, &tickets[rank]) == PSLITE_NO_MEMORY)
      tickets[rank] = start(team, rank, sum);
  }
  int failures = 0;
  for (int rank = 0; rank < MEMBERS; rank++) {
    pslite_status status = settle(tickets[rank]);
    assert_int_not_equal(status, PSLITE_PENDING);
    failures += status != PSLITE_OK;
    assert_true(status != PSLITE_OK ||
                (tensors[rank][0] == 7 && memcmp(tensors[rank], tensors[rank] + 1, SIZE - 1) == 0));
  }
  return failures;
}

static void each_allocation_of_an_all_reduce_may_fail(void) {
  struct job *job = job_start_on_hosts(PLAN(.joints = MEMBERS), "aab");
  struct team team = team_open(job, "012", 0);
  char *tensors[] = {test_memory(SIZE), test_memory(SIZE), test_memory(SIZE)};
  assert_int_equal(sum_with_failure(&team, tensors, 0), 0);
  int failures = 0;
  bool has_failed = true;
  for (long failing = 1; has_failed; failing++) {
    failures += sum_with_failure(&team, tensors, failing);
    has_failed = atomic_exchange(&countdown, 0) <= 0;
    /* The reports of this failure must not meet the next one. A link may still be breaking. */
    await(sum_with_failure(&team, tensors, 0) == 0);
  }
  assert_true(failures > 10);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {TEST(each_allocation_of_an_all_reduce_may_fail)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
