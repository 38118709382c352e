/* In a steady state a request allocates and registers nothing. The linker sends the library's own
 * calls to the allocator through the counters here; what ZeroMQ allocates is not counted. */
#include "support/job.h"
#include "support/requests.h"
#include "transport/server/served.h"

#include <sys/types.h>

static atomic_size_t allocations;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,bugprone-macro-parentheses)
 */
#define COUNTED(type, name, parameters, arguments)                                                 \
  type __real_##name parameters;                                                                   \
  type __wrap_##name parameters;                                                                   \
  type __wrap_##name parameters {                                                                  \
    allocations++;                                                                                 \
    return __real_##name arguments;                                                                \
  }

COUNTED(void *, malloc, (size_t size), (size))
COUNTED(void *, realloc, (void *old, size_t size), (old, size))
COUNTED(void *, aligned_alloc, (size_t alignment, size_t size), (alignment, size))
COUNTED(int, posix_memalign, (void **result, size_t alignment, size_t size),
        (result, alignment, size))
COUNTED(void *, mmap, (void *at, size_t size, int protection, int flags, int fd, off_t offset),
        (at, size, protection, flags, fd, offset))

/* Under AddressSanitizer a server's requests are freed on purpose, so that it sees a second reply.
 */
void *__real_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size) {
  allocations += !served_is_sanitized() || size != sizeof(struct served);
  return __real_calloc(count, size);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,bugprone-macro-parentheses) */

enum { IN_FLIGHT = 4, MOST_WARM_UPS = 12 };

static void ignore_release(void *context) {
  (void)context;
}

/* The command says whether to lend the answer. */
static void handle(void *context, pslite_request *request) {
  if (request->operation & PSLITE_PULL)
    expect_ok(pslite_reply(request, ANSWER(VALUES(context, request->pull_size),
                                           .released = request->command ? ignore_release : NULL)));
  else
    expect_ok(pslite_reply(request, NULL));
}

static uint64_t registrations(struct job *job) {
  uint64_t count = 0;
  for (int i = 0; i < job->member_count; i++)
    count += member_stats(&job->members[i]).registrations;
  return count;
}

static void exchange(pslite_worker *worker, char *buffer, size_t size, size_t key_count) {
  static const issuer calls[IN_FLIGHT] = {pslite_push, pslite_pull, pslite_push_pull, pslite_pull};
  pslite_ticket *tickets[IN_FLIGHT];
  for (size_t i = 0; i < IN_FLIGHT; i++) {
    pslite_transfer *transfer = TRANSFER(KEYS(i, key_count), .command = i == 3);
    if (calls[i] != pslite_pull)
      transfer->values = buffer + i * size, transfer->values_size = size;
    if (calls[i] != pslite_push)
      transfer->out = buffer + i * size, transfer->out_size = size;
    tickets[i] = issue(calls[i], worker, transfer);
  }
  for (size_t i = 0; i < IN_FLIGHT; i++)
    assert_ok(settle(tickets[i]));
}

/* How deep the free lists get depends on timing, so any one clean spell after warming up will do.
 */
static void assert_steady(size_t size, size_t key_count, bool allocated) {
  struct job *job = job_shared();
  pslite_worker *worker =
      job_serve(job, (pslite_server_options){.handle = handle, .context = job_memory(job, size)});
  void *buffer = test_memory(IN_FLIGHT * size);
  if (allocated) {
    assert_ok(pslite_alloc(job->workers[0]->node, IN_FLIGHT * size, &buffer));
    memset(buffer, 0, IN_FLIGHT * size);
  }
  size_t grown = 1;
  for (int spell = 0; spell < MOST_WARM_UPS && grown > 0; spell++) {
    size_t before = allocations + registrations(job);
    for (size_t i = 0; i < rounds(size < MIB ? 100 : 20); i++)
      exchange(worker, buffer, size, key_count);
    grown = allocations + registrations(job) - before;
  }
  assert_int_equal(grown, 0);
  for (int i = 0; i < job->member_count; i++)
    await(member_stats(&job->members[i]).held_bytes == 0);
}

static void the_counter_sees_the_librarys_allocations(void) {
  struct job *job = job_shared();
  void *address = NULL;
  size_t before = allocations;
  assert_ok(pslite_alloc(job->workers[1]->node, MIB, &address));
  assert_true(allocations > before);
}

static void small_requests_allocate_nothing(void) {
  assert_steady(64, 1, false);
}

static void medium_requests_allocate_nothing(void) {
  assert_steady(64 * KIB, 1, false);
}

static void large_requests_allocate_nothing(void) {
  assert_steady(MIB, 1, false);
}

static void requests_from_allocated_memory_allocate_nothing(void) {
  assert_steady(MIB, 1, true);
}

static void requests_for_several_servers_allocate_nothing(void) {
  assert_steady(4000, 1000, false);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(the_counter_sees_the_librarys_allocations),
      TEST(small_requests_allocate_nothing),
      TEST(medium_requests_allocate_nothing),
      TEST(large_requests_allocate_nothing),
      TEST(requests_from_allocated_memory_allocate_nothing),
      TEST(requests_for_several_servers_allocate_nothing),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
