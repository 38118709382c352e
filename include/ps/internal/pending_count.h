// Counts operations that are in progress, and lets a thread wait until there are none. Any thread
// may use it.
#ifndef PS_INTERNAL_PENDING_COUNT_H_
#define PS_INTERNAL_PENDING_COUNT_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace ps {
namespace adapter {

class PendingCount {
public:
  void Add() {
    state_ += kOne;
  }
  // While a thread waits, the count falls only under the lock. That thread may then destroy the
  // object as soon as its wait has ended.
  void Remove() {
    for (size_t state = state_; !(state & kAwaited);)
      if (state_.compare_exchange_weak(state, state - kOne))
        return;
    const std::lock_guard<std::mutex> lock(mutex_);
    ended_count_++;
    if ((state_ -= kOne) < kOne)
      zero_.notify_all();
  }
  bool IsZero() const {
    return state_ < kOne;
  }
  // With a `timeout` in seconds, it gives up and returns false after a period of that length in
  // which no operation has ended.
  bool AwaitZero(double timeout = 0) {
    const auto is_zero = [this] { return IsZero(); };
    std::unique_lock<std::mutex> lock(mutex_);
    waiters_++;
    state_ |= kAwaited;
    bool is_stalled = false;
    while (!is_stalled && !IsZero()) {
      const size_t before = ended_count_;
      if (timeout > 0)
        is_stalled = !zero_.wait_for(lock, std::chrono::duration<double>(timeout), is_zero) &&
                     ended_count_ == before;
      else
        zero_.wait(lock);
    }
    if (--waiters_ == 0)
      state_ &= ~size_t{kAwaited};
    return !is_stalled;
  }

private:
  enum : size_t { kAwaited = 1, kOne = 2 };

  std::atomic<size_t> state_{0}; // kOne for each operation, and the bit kAwaited
  std::mutex mutex_;             // guards the rest
  std::condition_variable zero_;
  size_t waiters_ = 0;
  size_t ended_count_ = 0; // counts only while a thread waits
};

} // namespace adapter
} // namespace ps

#endif
