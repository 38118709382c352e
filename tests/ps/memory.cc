// Running out of memory. This is a program of its own, since a replaced operator new hides from
// ThreadSanitizer which allocations are ZeroMQ's.
#include "scenario.h"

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
