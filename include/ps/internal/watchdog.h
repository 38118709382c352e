// A thread for each node that wakes once a second, and ends the waits that a failure would make
// endless. It is needed because ps-lite's callbacks and handlers cannot be told of a failure.
#ifndef PS_INTERNAL_WATCHDOG_H_
#define PS_INTERNAL_WATCHDOG_H_

#include "ps/internal/customer_registry.h"
#include "ps/internal/replaceable.h"

namespace ps {
namespace adapter {

using FailureHandle = std::function<void(const std::exception_ptr &)>;

class Watchdog {
public:
  Watchdog(std::shared_ptr<Session> session, const Replaceable<FailureHandle> *failure_handle)
      : session_(std::move(session)), failure_handle_(failure_handle),
        thread_(&Watchdog::Run, this) {}
  Watchdog(const Watchdog &) = delete;
  Watchdog &operator=(const Watchdog &) = delete;
  ~Watchdog() {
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
  void Run() {
    std::unique_lock<std::mutex> lock(mutex_);
    while (!stop_.wait_for(lock, std::chrono::seconds(1), [this] { return stopping_; })) {
      lock.unlock();
      CatchException([] { CustomerRegistry::Get().OpenDefaultHandlers(true); });
      CatchException([this] { RejectStalledRequests(); });
      if (session_->IsOverdue())
        ReportFailure(session_->TakeUnreportedFailure());
      lock.lock();
    }
  }

  // Rejects the requests that have stayed unanswered for too long while a node is lost. A handler
  // that answers only when every worker has pushed would otherwise never answer.
  void RejectStalledRequests() {
    std::vector<int> lost;
    if (CustomerRegistry::Get().Any(
            [](Customer &customer) { return customer.unanswered.HasRequests(); }))
      lost = session_->LostNodes(kServerGroup + kWorkerGroup);
    const int id = lost.empty() ? 0 : lost.front();
    const std::string message = (id % 2 ? "worker " : "server ") + std::to_string(RankOf(id)) +
                                " was lost, and this request has been kept unanswered since. To "
                                "wait for a replacement, set PSLITE_REJOIN_TIMEOUT";
    for (const std::shared_ptr<Customer> &customer : CustomerRegistry::Get().Customers())
      customer->unanswered.RejectIf(message.c_str(), [&](ReceivedRequest &received) {
        if (received.session == session_)
          received.seconds_during_loss = id ? received.seconds_during_loss + 1 : 0;
        return received.seconds_during_loss > loss_timeout_;
      });
  }

  // Passes an unreported failure to the program's failure handle. If there is none, or it throws,
  // the node leaves the job, so that the job fails and does not hang. If the program has still not
  // seen the failure after another grace period, it must be waiting for the callback. The failure
  // is then thrown from this thread, which ends the process.
  void ReportFailure(const std::exception_ptr &failure) const {
    const std::shared_ptr<const FailureHandle> handle = failure_handle_->Get();
    const std::exception_ptr unreported =
        failure && handle && *handle ? CatchException([&] { (*handle)(failure); }) : failure;
    if (!unreported)
      return;
    if (session_->leave_cause())
      std::rethrow_exception(unreported);
    if (!session_->Leave(unreported))
      return;
    Warn("this node has left the job, since its program was not told of a failure. Call Wait for "
         "each request, or give ps::SetFailureHandle a function that stops the program",
         unreported);
    session_->RecordFailure(unreported, true);
  }

  const std::shared_ptr<Session> session_;
  const Replaceable<FailureHandle> *const failure_handle_;
  const double loss_timeout_ = kGraceSeconds + ParseSeconds(GetEnv("PSLITE_REJOIN_TIMEOUT", ""));
  std::mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ = false;
  std::thread thread_;
};

} // namespace adapter
} // namespace ps

#endif
