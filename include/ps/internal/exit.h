// The exit of the process. It waits for the nodes that end in the background, and one with a
// failure status makes them leave the job, so that they don't count as finished.
#ifndef PS_INTERNAL_EXIT_H_
#define PS_INTERNAL_EXIT_H_

#include "ps/internal/utils.h"

#include <dlfcn.h>
#include <list>
#include <unistd.h>

namespace ps {
namespace face {

// How many seconds a program gets to deal with trouble itself, before the face ends a wait that
// would otherwise last for ever.
constexpr int kPatience = 5;

// Any thread may use it.
class Exit {
public:
  PSLITE_API static Exit &Get() {
    static auto *const only = new Exit();
    return *only;
  }

  // Learns the status before the destructors run of the static objects that exist now. If it is
  // the calling thread that exits, it learns it before any, since that thread's own objects go
  // first.
  void Watch() {
    struct Herald {
      ~Herald() {
        Register();
      }
    };
    static thread_local const Herald herald;
    const std::lock_guard<std::mutex> lock(mutex_);
    if (process_.exchange(getpid()) != getpid())
      Register();
  }

  bool is_failure() const {
    return status_ != 0;
  }

  std::exception_ptr Cause() const noexcept {
    return Attempt([this] {
      throw Failure(PSLITE_FINISHED, "its process exits with status " + std::to_string(status_));
    });
  }

  // Runs `end`, which must not throw, on a thread of its own. That waits a second first, for the
  // status of an exit that follows at once: a node that has finished can't take that back.
  // `can_end` tells the exiting thread whether `end` needs nothing more of this process.
  void EndLater(std::function<void()> end, const std::function<bool()> &can_end) {
    const std::lock_guard<std::mutex> lock(mutex_);
    Endings fresh(1, can_end);
    const auto entry = fresh.begin();
    std::thread([this, end, entry]() mutable {
      std::unique_lock<std::mutex> own(mutex_);
      changed_.wait_for(own, std::chrono::seconds(1), [this] { return waiters_ != 0; });
      own.unlock();
      end();
      end = nullptr;
      own.lock();
      endings_.erase(entry);
      changed_.notify_all();
    }).detach();
    if (endings_.empty())
      Register(); // again, so that the applications made since Start last as long as the node
    endings_.splice(endings_.end(), fresh);
  }

  void AwaitEndings() {
    std::unique_lock<std::mutex> lock(mutex_);
    waiters_++;
    changed_.notify_all();
    changed_.wait(lock, [this] { return endings_.empty(); });
    waiters_--;
  }

private:
  using Endings = std::list<std::function<bool()>>;

  Exit() = default;

  // Only glibc tells the status. It calls the function even after dlclose, so that must stay
  // loaded.
  static void Register() {
#ifdef __GLIBC__
#if __GLIBC_PREREQ(2, 34)
    static const char here = 0;
    Dl_info library;
    if (dladdr(&here, &library))
      dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
#endif
    on_exit([](int status, void *) { Get().OnExit(status & 0xff); }, nullptr);
#else
    atexit([] { Get().OnExit(0); });
#endif
  }

  void OnExit(int status) {
    if (process_ != getpid())
      return;
    status_ = status;
    std::unique_lock<std::mutex> lock(mutex_);
    waiters_++;
    changed_.notify_all();
    const auto have_ended = [this] { return endings_.empty(); };
    if (has_given_up_ || changed_.wait_for(lock, std::chrono::seconds(int{kPatience}), have_ended))
      return;
    for (const std::function<bool()> &can_end : endings_)
      has_given_up_ = has_given_up_ || status || !can_end();
    if (has_given_up_)
      return;
    Warn("this process waits to exit until every node has called ps::Finalize",
         "a node that went sooner would count as lost");
    changed_.wait(lock, have_ended);
  }

  std::atomic<pid_t> process_{0}; // a forked child has none of its threads
  std::atomic<int> status_{0};
  std::mutex mutex_; // guards the rest
  std::condition_variable changed_;
  Endings endings_;
  int waiters_ = 0;
  bool has_given_up_ = false;
};

} // namespace face
} // namespace ps

#endif
