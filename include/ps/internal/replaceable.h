// Holds a function that one thread may replace while another thread calls it. The function is not
// copied for a call, so it may have state.
#ifndef PS_INTERNAL_REPLACEABLE_H_
#define PS_INTERNAL_REPLACEABLE_H_

#include <atomic>
#include <memory>
#include <mutex>

namespace ps {
namespace adapter {

template <typename Function> class Replaceable {
public:
  void Set(const Function &function) {
    auto fresh = std::make_shared<const Function>(function);
    const std::lock_guard<std::mutex> lock(mutex_);
    function_.swap(fresh);
    is_set_ = true;
  }
  std::shared_ptr<const Function> Get() const {
    if (!is_set_)
      return nullptr;
    const std::lock_guard<std::mutex> lock(mutex_);
    return function_;
  }

private:
  std::atomic<bool> is_set_{false}; // saves Get the lock
  mutable std::mutex mutex_;
  std::shared_ptr<const Function> function_;
};

} // namespace adapter
} // namespace ps

#endif
