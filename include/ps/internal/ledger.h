// The requests that a customer has sent, by timestamp. Only those in flight or failed take room.
#ifndef PS_INTERNAL_LEDGER_H_
#define PS_INTERNAL_LEDGER_H_

#include "ps/internal/mailbox.h"
#include "ps/internal/session.h"

namespace ps {
namespace face {

class Ledger;

// A push, a pull or a command, from its issue until its callback has returned.
struct Exchange : std::enable_shared_from_this<Exchange> {
  Exchange() = default;
  Exchange(const Exchange &) = delete;
  Exchange &operator=(const Exchange &) = delete;
  virtual ~Exchange() {
    if (!ticket)
      return;
    const Session::Use use(*session);
    if (use)
      pslite_release(ticket);
  }

  // Drops the program's arrays, before a waiter is let go.
  virtual void Release() {}

  // Keeps the first failure. Any thread may call it, before Ledger::End has run its course.
  void Remember(const std::exception_ptr &thrown) {
    if (thrown && !has_failed.exchange(true))
      failure = thrown;
  }

  std::shared_ptr<Session> session;
  std::shared_ptr<Ledger> ledger;
  int timestamp = 0;
  std::function<void()> callback;
  size_t copied = 0; // bytes of the caller's that it holds a copy of
  bool ends_in_mailbox = false;
  pslite_ticket *ticket = nullptr; // if there is one, a waiter moves the data itself
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure;
};

class Ledger : public std::enable_shared_from_this<Ledger> {
public:
  explicit Ledger(std::shared_ptr<Mailbox> mailbox) : mailbox_(std::move(mailbox)) {}

  // Gives it a timestamp. Either Discard or End must follow.
  void Open(const std::shared_ptr<Exchange> &exchange) {
    const std::lock_guard<std::mutex> lock(mutex_);
    exchange->ledger = shared_from_this();
    do {
      exchange->timestamp = next_timestamp_;
      next_timestamp_ = next_timestamp_ == Stamp::kMaxTimestamp ? 0 : next_timestamp_ + 1;
    } while (open_.count(exchange->timestamp));
    failed_.erase(exchange->timestamp);
    open_[exchange->timestamp] = exchange;
    copied_ += exchange->copied;
    exchange->session->requests().Add();
  }

  // For one that could not be sent.
  void Discard(Exchange *exchange) {
    const std::shared_ptr<Session> session = exchange->session;
    std::shared_ptr<Exchange> last; // is destroyed outside the lock
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      const auto found = open_.find(exchange->timestamp);
      last = std::move(found->second);
      open_.erase(found);
      copied_ -= exchange->copied;
      const Failed failed = {exchange->failure ? session : nullptr, exchange->failure};
      if (failed.failure && Attempt([&] { failed_[exchange->timestamp] = failed; }))
        unlisted_ = failed;
      ended_.notify_all();
    }
    session->requests().Remove();
  }

  // Has the callback run, unless the exchange has failed, and then lets its waiters go.
  static void End(Exchange *exchange) noexcept {
    const std::shared_ptr<Ledger> ledger = exchange->ledger;
    bool posted = false;
    if (exchange->ends_in_mailbox)
      exchange->Remember(
          Attempt([&] { posted = ledger->mailbox_->Post([exchange] { Conclude(exchange); }); }));
    if (!posted)
      Conclude(exchange);
  }

  void Wait(int timestamp) {
    std::unique_lock<std::mutex> lock(mutex_);
    const auto found = open_.find(timestamp);
    if (found != open_.end()) {
      std::shared_ptr<Exchange> exchange = found->second;
      lock.unlock();
      Help(*exchange);
      exchange = nullptr;
      lock.lock();
      ended_.wait(lock, [&] { return !open_.count(timestamp); });
    }
    const auto listed = failed_.find(timestamp);
    const Failed &failed = listed != failed_.end() ? listed->second : unlisted_;
    if (failed.failure) {
      failed.session->TakeUntold();
      std::rethrow_exception(failed.failure);
    }
  }

  // Holds back a caller who copies faster than the servers answer. If they stall, they may be
  // waiting for its next request, so it is allowed more.
  void AwaitRoomForCopies() {
    std::unique_lock<std::mutex> lock(mutex_);
    while (copied_ >= allowance_)
      if (ended_.wait_for(lock, std::chrono::seconds(1)) == std::cv_status::timeout)
        allowance_ = copied_ + kAllowance;
  }

  void AwaitAll() {
    std::unique_lock<std::mutex> lock(mutex_);
    ended_.wait(lock, [this] { return open_.empty(); });
  }

private:
  enum : size_t { kAllowance = 256 << 20 };

  struct Failed {
    std::shared_ptr<Session> session;
    std::exception_ptr failure;
  };

  static void Conclude(Exchange *exchange) noexcept {
    const std::shared_ptr<Ledger> ledger = exchange->ledger;
    if (exchange->callback && !exchange->failure)
      exchange->failure = Attempt(exchange->callback);
    if (exchange->failure)
      exchange->session->Note(exchange->failure, exchange->callback != nullptr);
    exchange->callback = nullptr;
    exchange->Release();
    ledger->Discard(exchange);
  }

  void Help(const Exchange &exchange) const {
    if (exchange.ends_in_mailbox && mailbox_->IsCurrent())
      throw Failure(
          PSLITE_DEADLOCK,
          "Wait was called in a handler or a callback of the same application, whose thread "
          "is needed to end the wait. Wait on another thread, or go on in a callback");
    const Session::Use use(*exchange.session);
    if (use && exchange.ticket && pslite_wait(exchange.ticket, PSLITE_FOREVER) == PSLITE_FORKED)
      Check(PSLITE_FORKED);
  }

  const std::shared_ptr<Mailbox> mailbox_;
  std::mutex mutex_; // guards the rest
  std::condition_variable ended_;
  int next_timestamp_ = 0;
  size_t copied_ = 0, allowance_ = kAllowance;
  std::unordered_map<int, std::shared_ptr<Exchange>> open_;
  std::unordered_map<int, Failed> failed_;
  Failed unlisted_; // one that `failed_` had no memory for: any Wait may be for it
};

} // namespace face
} // namespace ps

#endif
