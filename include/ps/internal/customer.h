// One application object's identity and state: its thread, what it has sent, and what it owes.
#ifndef PS_INTERNAL_CUSTOMER_H_
#define PS_INTERNAL_CUSTOMER_H_

#include "ps/internal/desk.h"
#include "ps/internal/ledger.h"

namespace ps {
namespace face {

// A function that one thread may replace while another calls it. Every call reaches the same
// object, which may have state.
template <typename Function> class Replaceable {
public:
  void Set(const Function &function) {
    auto fresh = std::make_shared<const Function>(function);
    const std::lock_guard<std::mutex> lock(mutex_);
    function_.swap(fresh);
  }
  std::shared_ptr<const Function> Get() const {
    const std::lock_guard<std::mutex> lock(mutex_);
    return function_;
  }

private:
  mutable std::mutex mutex_;
  std::shared_ptr<const Function> function_;
};

} // namespace face

class Customer {
public:
  Customer(int app_id, int customer_id) : app_id_(app_id), customer_id_(customer_id) {}

  int app_id() const {
    return app_id_;
  }
  int customer_id() const {
    return customer_id_;
  }
  void WaitRequest(int timestamp) {
    ledger->Wait(timestamp);
  }

  // ---- The rest is the face's own ----

  // Has `serve(Customer &)` run on the customer's thread. It must not throw.
  template <typename Serve>
  static void Deliver(const std::shared_ptr<Customer> &customer, const face::Debt &debt,
                      size_t weight, const Serve &serve) {
    if (!customer->mailbox->Post([customer, serve] { serve(*customer); }, weight))
      debt.Reject("its application has been destroyed");
  }

  // Runs `handle(serial)`, which owes `debt` from then on. If it throws, the sender gets its
  // message.
  template <typename Handle> void Ask(const face::Debt &debt, const Handle &handle) noexcept {
    uint64_t serial = 0;
    bool is_listed = false;
    const std::exception_ptr thrown = face::Attempt([&] {
      if (is_closed_)
        throw Failure(PSLITE_FINISHED, "its application has been destroyed");
      serial = desk.Add(debt);
      is_listed = true;
      handle(serial);
    });
    if (!thrown)
      return;
    face::Warn("a handler failed", thrown);
    if (!is_listed || desk.Remove(serial, debt))
      debt.Reject(thrown);
    else
      debt.session->Note(thrown, false);
  }

  // Waits for its requests and its handlers, unless one of those is the caller.
  void Close() {
    if (!mailbox->IsCurrent())
      ledger->AwaitAll();
    mailbox->Close();
    is_closed_ = true;
    desk.GiveUp("its application was destroyed before it answered",
                [](face::Debt &) { return true; });
  }

  bool is_closed() const {
    return is_closed_;
  }

  const std::shared_ptr<face::Mailbox> mailbox = std::make_shared<face::Mailbox>();
  const std::shared_ptr<face::Ledger> ledger = std::make_shared<face::Ledger>(mailbox);
  face::Desk desk;
  std::atomic<bool> takes_commands{false}; // with a handler of the program's
  std::atomic<bool> has_warned_of_calls{false};
  std::atomic<bool> always_gives_lens{false}; // the handler is known to

  // For the customer's own thread. While the handler has a pull, nothing else can change the
  // values, so Response may have it repeated key by key in order to learn their lengths.
  const pslite_request *repeatable = nullptr;
  std::shared_ptr<face::Pieces> repetition;

  // Fixed before the customer is listed. Only a KVServer has the last three.
  std::function<void(const SimpleData &)> on_command;
  std::function<void(const KVMeta &, const KVPairs<char> &)> on_request;
  size_t element_size = 1;
  std::string type_name;

private:
  const int app_id_;
  const int customer_id_;
  std::atomic<bool> is_closed_{false};
};

} // namespace ps

#endif
