// A thread that looks round every second, and ends the waits that a failure would make endless:
// ps-lite's callbacks and handlers have no way to hear of one.
#ifndef PS_INTERNAL_WATCH_H_
#define PS_INTERNAL_WATCH_H_

#include "ps/internal/directory.h"

namespace ps {
namespace face {

using FailureHandle = std::function<void(const std::exception_ptr &)>;

class Watch {
public:
  Watch(std::shared_ptr<Session> session, const Replaceable<FailureHandle> *failure_handle)
      : session_(std::move(session)), failure_handle_(failure_handle), thread_(&Watch::Run, this) {}
  Watch(const Watch &) = delete;
  Watch &operator=(const Watch &) = delete;
  ~Watch() {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      stopping_ = true;
    }
    stop_.notify_one();
    thread_.join();
  }

  std::thread::id thread_id() const {
    return thread_.get_id();
  }

private:
  // The library has accepted the text already.
  static double RejoinSeconds() {
    char *unit = nullptr;
    const char *text = GetEnv("PSLITE_REJOIN_TIMEOUT", "");
    const double number = strtod(text + strspn(text, " \t\"'"), &unit);
    unit += strspn(unit, " ");
    switch (tolower(unit[0])) {
    case 'm':
      return tolower(unit[1]) == 's' ? number / 1000 : number * 60;
    case 'h':
      return number * 3600;
    case 'd':
      return number * 86400;
    default:
      return number;
    }
  }

  void Run() {
    std::unique_lock<std::mutex> lock(mutex_);
    while (!stop_.wait_for(lock, std::chrono::seconds(1), [this] { return stopping_; })) {
      lock.unlock();
      Attempt([] { Directory::Get().OpenDefaults(true); });
      Attempt([this] { GiveUpRounds(); });
      if (session_->IsOverdue())
        Report(session_->TakeUntold());
      lock.lock();
    }
  }

  // A handler that holds its answers until every worker has pushed would hold them for ever.
  void GiveUpRounds() {
    std::vector<int> lost;
    if (Directory::Get().Any([](Customer &customer) { return customer.desk.Owes(); }))
      lost = session_->LostNodes(kServerGroup + kWorkerGroup);
    const int id = lost.empty() ? 0 : lost.front();
    const std::string message = (id % 2 ? "worker " : "server ") + std::to_string(RankOf(id)) +
                                " was lost, and this request has been kept unanswered since. To "
                                "wait for a replacement, set PSLITE_REJOIN_TIMEOUT";
    for (const std::shared_ptr<Customer> &customer : Directory::Get().Customers())
      customer->desk.GiveUp(message.c_str(), [&](Debt &debt) {
        if (debt.session == session_)
          debt.bereft_seconds = id ? debt.bereft_seconds + 1 : 0;
        return debt.bereft_seconds > patience_;
      });
  }

  // With nobody to tell, the node leaves: the job then fails, in place of waiting for this program.
  // If the program still makes no call that could throw, it is waiting for the callback, and the
  // exception leaves this thread as it would leave main.
  void Report(const std::exception_ptr &failure) const {
    const std::shared_ptr<const FailureHandle> handle = failure_handle_->Get();
    const std::exception_ptr untold =
        failure && handle && *handle ? Attempt([&] { (*handle)(failure); }) : failure;
    if (!untold)
      return;
    if (session_->left_for())
      std::rethrow_exception(untold);
    if (!session_->Leave(untold))
      return;
    Warn("this node has left the job, since its program was not told of a failure. Call Wait for "
         "each request, or give ps::SetFailureHandle a function that stops the program",
         untold);
    session_->Note(untold, true);
  }

  const std::shared_ptr<Session> session_;
  const Replaceable<FailureHandle> *const failure_handle_;
  const double patience_ = kPatience + RejoinSeconds();
  std::mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ = false;
  std::thread thread_;
};

} // namespace face
} // namespace ps

#endif
