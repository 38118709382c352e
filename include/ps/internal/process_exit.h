// Handles the exit of the process. An exit with status 0 waits for the nodes that are finishing in
// the background. An exit with another status makes them leave the job, so that they do not count
// as finished.
#ifndef PS_INTERNAL_PROCESS_EXIT_H_
#define PS_INTERNAL_PROCESS_EXIT_H_

#include "ps/internal/utils.h"

#include <dlfcn.h>
#include <list>
#include <unistd.h>

namespace ps {
namespace adapter {

// How long a program has to handle a failure itself, before the adapter ends a wait that would
// otherwise never end.
constexpr int kGraceSeconds = 5;

// Any thread may use it.
class ProcessExit {
public:
  PSLITE_API static ProcessExit &Get() {
    static auto *const instance = new ProcessExit();
    return *instance;
  }

  // Registers an exit handler that records the exit status. The handler runs before the destructors
  // of the static objects that exist now. If the calling thread is the one that exits, the handler
  // runs before all static destructors, because a thread-local destructor registers it again.
  void InstallHandler() {
    struct RegisterAtThreadExit {
      ~RegisterAtThreadExit() {
        Register();
      }
    };
    static thread_local const RegisterAtThreadExit registration;
    const std::lock_guard<std::mutex> lock(mutex_);
    if (process_.exchange(getpid()) != getpid())
      Register();
  }

  bool is_failure() const {
    return status_ != 0;
  }

  std::exception_ptr Cause() const noexcept {
    return CatchException([this] {
      throw Failure(PSLITE_FINISHED, "its process exits with status " + std::to_string(status_));
    });
  }

  // Runs `end`, which must not throw, on a new thread. The thread first waits for a second, in case
  // the process is about to exit with a failure: a node that has finished cannot be made to fail.
  // At exit, `can_end` tells whether `end` can complete without more work by the program.
  void EndInBackground(std::function<void()> end, const std::function<bool()> &can_end) {
    const std::lock_guard<std::mutex> lock(mutex_);
    Endings fresh(1, can_end);
    const auto entry = fresh.begin();
    std::thread([this, end, entry]() mutable {
      std::unique_lock<std::mutex> thread_lock(mutex_);
      changed_.wait_for(thread_lock, std::chrono::seconds(1), [this] { return waiters_ != 0; });
      thread_lock.unlock();
      end();
      end = nullptr;
      thread_lock.lock();
      endings_.erase(entry);
      changed_.notify_all();
    }).detach();
    if (endings_.empty())
      Register(); // again, to run before the destructors of applications made since Start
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

  ProcessExit() = default;

  // Only glibc passes the status to an exit handler. It calls the handler even after dlclose, so
  // the shared object that holds this code is kept loaded.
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
    if (stopped_waiting_ ||
        changed_.wait_for(lock, std::chrono::seconds(int{kGraceSeconds}), have_ended))
      return;
    for (const std::function<bool()> &can_end : endings_)
      stopped_waiting_ = stopped_waiting_ || status || !can_end();
    if (stopped_waiting_)
      return;
    Warn("this process waits to exit until every node has called ps::Finalize",
         "a node that went sooner would count as lost");
    changed_.wait(lock, have_ended);
  }

  std::atomic<pid_t> process_{0}; // a forked child lacks the threads, so it must not wait
  std::atomic<int> status_{0};
  std::mutex mutex_; // guards the rest
  std::condition_variable changed_;
  Endings endings_;
  int waiters_ = 0;
  bool stopped_waiting_ = false;
};

} // namespace adapter
} // namespace ps

#endif
