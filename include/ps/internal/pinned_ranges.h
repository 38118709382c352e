// The ranges of memory that a program has given to Van::PinMemory. Any thread may use the list.
#ifndef PS_INTERNAL_PINNED_RANGES_H_
#define PS_INTERNAL_PINNED_RANGES_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <iterator>
#include <map>
#include <mutex>

namespace ps {
namespace adapter {

class PinnedRanges {
public:
  void Add(const void *address, size_t size) {
    const auto start = reinterpret_cast<uintptr_t>(address);
    const std::lock_guard<std::mutex> lock(mutex_);
    uintptr_t &end = ends_[start];
    end = std::max<uintptr_t>(end, start + size);
    is_empty_ = false;
  }

  // Of ranges that overlap, it looks only at the one that starts last before `address`.
  bool Contains(const void *address, size_t size) {
    if (is_empty_)
      return false;
    const auto start = reinterpret_cast<uintptr_t>(address);
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto next = ends_.upper_bound(start);
    return next != ends_.begin() && start + size <= std::prev(next)->second;
  }

private:
  std::atomic<bool> is_empty_{true}; // saves Contains the lock
  std::mutex mutex_;
  std::map<uintptr_t, uintptr_t> ends_; // by start
};

} // namespace adapter
} // namespace ps

#endif
