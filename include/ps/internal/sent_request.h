// The requests that a customer has sent, by timestamp. A request is stored only while it is in
// flight, or if it has failed. Any thread may use the table.
#ifndef PS_INTERNAL_SENT_REQUEST_H_
#define PS_INTERNAL_SENT_REQUEST_H_

#include "ps/internal/session.h"
#include "ps/internal/task_queue.h"

namespace ps {
namespace adapter {

class SentRequestTable;

// A push, a pull or a command, from when it is sent until its callback has returned.
struct SentRequest : std::enable_shared_from_this<SentRequest> {
  SentRequest() = default;
  SentRequest(const SentRequest &) = delete;
  SentRequest &operator=(const SentRequest &) = delete;
  virtual ~SentRequest() {
    if (!ticket)
      return;
    const Session::NodeGuard guard(*session);
    if (guard)
      pslite_release(ticket);
  }

  // Drops the references to the program's arrays. It is called before Wait returns.
  virtual void Release() {}

  // Records `thrown` if it is the first failure. Any thread may call it until the request ends.
  void SetFailure(const std::exception_ptr &thrown) {
    if (thrown && !has_failed.exchange(true))
      failure = thrown;
  }

  std::shared_ptr<Session> session;
  std::shared_ptr<SentRequestTable> sent_requests;
  int timestamp = 0;
  std::function<void()> callback;
  size_t copied = 0; // the size of its copy of the caller's arrays
  bool is_small = false;
  bool ends_on_customer_thread = false;
  pslite_ticket *ticket = nullptr; // if set, Wait drives the transfer on its own thread
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure;
};

class SentRequestTable : public std::enable_shared_from_this<SentRequestTable> {
public:
  explicit SentRequestTable(std::shared_ptr<TaskQueue> task_queue)
      : task_queue_(std::move(task_queue)) {}

  // Adds a request and gives it a timestamp. Either Remove or End must be called for it later.
  void Add(const std::shared_ptr<SentRequest> &sent) {
    const std::lock_guard<std::mutex> lock(mutex_);
    sent->sent_requests = shared_from_this();
    do {
      sent->timestamp = next_timestamp_;
      next_timestamp_ = next_timestamp_ == RequestTag::kMaxTimestamp ? 0 : next_timestamp_ + 1;
    } while (in_flight_.count(sent->timestamp));
    failed_.erase(sent->timestamp);
    in_flight_[sent->timestamp] = sent;
    copied_ += sent->copied;
    sent->session->requests().Add();
  }

  // Removes a request and wakes its waiters. Call it directly only if the request could not be
  // sent.
  void Remove(SentRequest *sent) {
    // `last` keeps the session and this table alive, and destroys the request outside the lock.
    std::shared_ptr<SentRequest> last;
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      const auto found = in_flight_.find(sent->timestamp);
      last = std::move(found->second);
      in_flight_.erase(found);
      copied_ -= sent->copied;
      const Failed failed = {sent->failure ? sent->session : nullptr, sent->failure};
      if (failed.failure && CatchException([&] { failed_[sent->timestamp] = failed; }))
        unstored_failure_ = failed;
      ended_.notify_all();
    }
    sent->session->requests().Remove();
  }

  // Ends a request: runs its callback unless it has failed, and then wakes its waiters. With
  // `ends_on_customer_thread`, both happen later, on the customer's thread.
  static void End(SentRequest *sent) noexcept {
    const std::shared_ptr<SentRequestTable> sent_requests = sent->sent_requests;
    bool posted = false;
    if (sent->ends_on_customer_thread)
      sent->SetFailure(CatchException([&] {
        // Large values move faster if the node's thread works beside the customer's.
        posted = sent_requests->task_queue_->Post([sent] { RunCallbackAndRemove(sent); },
                                                  sent->callback ? sent->session.get() : nullptr,
                                                  sent->is_small ? PSLITE_WORKER : 0);
      }));
    if (!posted)
      RunCallbackAndRemove(sent);
  }

  // Blocks until the request has ended, and throws its failure if it has one.
  void Wait(int timestamp) {
    std::unique_lock<std::mutex> lock(mutex_);
    const auto found = in_flight_.find(timestamp);
    if (found != in_flight_.end()) {
      std::shared_ptr<SentRequest> sent = found->second;
      lock.unlock();
      DriveTransfer(*sent);
      sent = nullptr;
      lock.lock();
      ended_.wait(lock, [&] { return !in_flight_.count(timestamp); });
    }
    const auto listed = failed_.find(timestamp);
    const Failed &failed = listed != failed_.end() ? listed->second : unstored_failure_;
    if (failed.failure) {
      failed.session->TakeUnreportedFailure();
      std::rethrow_exception(failed.failure);
    }
  }

  // Blocks while too many copied bytes are in flight. If no request ends for a second, the limit is
  // raised, because the servers may be waiting for the caller's next request.
  void AwaitRoomForCopies() {
    std::unique_lock<std::mutex> lock(mutex_);
    while (copied_ >= copy_limit_)
      if (ended_.wait_for(lock, std::chrono::seconds(1)) == std::cv_status::timeout)
        copy_limit_ = copied_ + kCopyLimit;
  }

  void AwaitAll() {
    std::unique_lock<std::mutex> lock(mutex_);
    ended_.wait(lock, [this] { return in_flight_.empty(); });
  }

private:
  enum : size_t { kCopyLimit = 256 << 20 };

  struct Failed {
    std::shared_ptr<Session> session;
    std::exception_ptr failure;
  };

  static void RunCallbackAndRemove(SentRequest *sent) noexcept {
    if (sent->callback && !sent->failure)
      sent->failure = CatchException(sent->callback);
    if (sent->failure)
      sent->session->RecordFailure(sent->failure, sent->callback != nullptr);
    sent->callback = nullptr;
    sent->Release();
    sent->sent_requests->Remove(sent);
  }

  // Waits for the request in the library, where the waiting thread moves the data itself. Throws if
  // the wait could never end.
  void DriveTransfer(const SentRequest &sent) const {
    if (sent.ends_on_customer_thread && task_queue_->IsCurrentThread())
      throw Failure(
          PSLITE_DEADLOCK,
          "Wait was called in a handler or a callback of the same application, whose thread "
          "is needed to end the wait. Wait on another thread, or go on in a callback");
    const Session::NodeGuard guard(*sent.session);
    if (guard && sent.ticket && pslite_wait(sent.ticket, PSLITE_FOREVER) == PSLITE_FORKED)
      Check(PSLITE_FORKED);
  }

  const std::shared_ptr<TaskQueue> task_queue_;
  std::mutex mutex_; // guards the rest
  std::condition_variable ended_;
  int next_timestamp_ = 0;
  size_t copied_ = 0, copy_limit_ = kCopyLimit;
  std::unordered_map<int, std::shared_ptr<SentRequest>> in_flight_;
  std::unordered_map<int, Failed> failed_;
  Failed unstored_failure_; // a failure that `failed_` had no memory for; any Wait throws it
};

} // namespace adapter
} // namespace ps

#endif
