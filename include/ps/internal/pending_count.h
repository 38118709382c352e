// Counts operations that are in progress, and lets a thread wait until there are none. Any thread
// may use it.
#ifndef PS_INTERNAL_PENDING_COUNT_H_
#define PS_INTERNAL_PENDING_COUNT_H_

#include <condition_variable>
#include <mutex>

namespace ps {
namespace adapter {

class PendingCount {
public:
  void Add() {
    const std::lock_guard<std::mutex> lock(mutex_);
    count_++;
  }
  void Remove() {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (--count_ == 0)
      zero_.notify_all();
  }
  bool IsZero() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return count_ == 0;
  }
  void AwaitZero() {
    std::unique_lock<std::mutex> lock(mutex_);
    zero_.wait(lock, [this] { return count_ == 0; });
  }

private:
  std::mutex mutex_;
  std::condition_variable zero_;
  size_t count_ = 0;
};

} // namespace adapter
} // namespace ps

#endif
