// Running out of threads and of memory.
#include "scenario.h"

#include <pthread.h>

static thread_local int allocations_left = -1; // negative: any number

// NOLINTBEGIN(misc-new-delete-overloads,cert-dcl54-cpp)
void *operator new(size_t size) {
  void *address = allocations_left == 0 ? nullptr : malloc(size ? size : 1);
  allocations_left -= allocations_left > 0;
  if (!address)
    throw std::bad_alloc();
  return address;
}
void *operator new(size_t size, const std::nothrow_t &) noexcept {
  return malloc(size ? size : 1);
}
void operator delete(void *address) noexcept {
  free(address);
}
void operator delete(void *address, size_t) noexcept {
  free(address);
}
// NOLINTEND(misc-new-delete-overloads,cert-dcl54-cpp)

// Makes pthread_create fail as it does under `ulimit -u`, which doesn't bind root.
static void AllowThreads(bool allows) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, size_t{1} << (allows ? 23 : 60));
  CHECK_EQ(pthread_setattr_default_np(&attributes), 0);
  pthread_attr_destroy(&attributes);
}

// Returns how often `action` failed, with memory for one more allocation each time.
template <typename Action> static int FailuresBeforeSuccess(const Action &action) {
  for (int allowed = 0;; allowed++)
    try {
      allocations_left = allowed;
      action();
      allocations_left = -1;
      return allowed;
    } catch (const ps::Failure &failure) {
      allocations_left = -1;
      CHECK_EQ(failure.status(), PSLITE_NO_MEMORY);
    }
}

SCENARIO(a_constructor_without_memory_throws_a_failure) {
  const Worker first(1, 1);
  CHECK_GT(FailuresBeforeSuccess([] { const Worker worker(0, 0); }), 0);
  CHECK_GT(FailuresBeforeSuccess([] { const Server server(0); }), 0);
}

SCENARIO(an_application_without_its_thread_says_so) {
  ps::Start(0);
  if (ps::IsServer()) {
    Server server(0);
    AllowThreads(false);
    CheckFails(PSLITE_SYSTEM, "ulimit -u", [&] { server.set_request_handle(LatestValues()); });
    AllowThreads(true);
    server.set_request_handle(LatestValues());
    return ps::Finalize(0);
  }
  if (ps::IsWorker()) {
    Worker worker(0, 0);
    worker.Wait(worker.Push({1}, {1}));
    AllowThreads(false);
    CheckFails(PSLITE_SYSTEM, "ulimit -u", [&] { worker.Push({1}, {1}, {}, 0, [] {}); });
    AllowThreads(true);
    worker.Wait(worker.Push({1}, {1}, {}, 0, [] {}));
  }
  ps::Finalize(0);
}

// The test says when the scheduler's threads run out: after the library has started its own.
SCENARIO(a_start_without_threads_throws_a_failure) {
  std::future<void> limiting;
  if (ps::IsScheduler())
    limiting = std::async(std::launch::async, [] {
      getchar();
      AllowThreads(false);
      Say("limited");
    });
  try {
    ps::Start(0);
  } catch (const ps::Failure &) {
    Say("refused");
    throw;
  }
  ps::Finalize(0);
}
