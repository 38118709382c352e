// The state behind one SimpleApp, KVWorker or KVServer, which ps-lite calls a customer: its ids,
// its thread, the requests that it has sent, and those that it has yet to answer.
#ifndef PS_INTERNAL_CUSTOMER_H_
#define PS_INTERNAL_CUSTOMER_H_

#include "ps/internal/received_request.h"
#include "ps/internal/sent_request.h"

namespace ps {

class Customer {
public:
  Customer(int app_id, int customer_id, int instance = 0)
      : app_id_(app_id), customer_id_(customer_id), instance_(instance) {
    adapter::Require(!instance || (instance > 0 && instance < GetEnv("DMLC_GROUP_SIZE", 1)),
                     "an instance's index must be at least 0, and below DMLC_GROUP_SIZE");
    adapter::Require(!instance || (instance <= UINT8_MAX && app_id >= 0 && app_id < 1 << 24),
                     "instances need an index below 256, and an application id from 0 to 16777215");
  }

  int app_id() const {
    return app_id_;
  }
  int customer_id() const {
    return customer_id_;
  }
  void WaitRequest(int timestamp) {
    sent_requests->Wait(timestamp);
  }

  // ---- The members below are not in ps-lite, and programs should not use them ----

  // Returns the library's application for this customer's pushes and pulls. Each instance has its
  // own, so a worker reaches the servers' instances of the same index.
  uint32_t request_app() const {
    return static_cast<uint32_t>(app_id_) | static_cast<uint32_t>(instance_) << 24;
  }

  // Queues `delivery->Run()`, which must not throw, to run on the thread of `delivery->customer`.
  // If that customer is closed, it rejects `delivery->received`. This blocks while the queue is
  // full, unless `bytes` is 0.
  template <typename Delivery>
  static void Deliver(std::unique_ptr<Delivery> delivery, size_t bytes) {
    const std::shared_ptr<adapter::TaskQueue> queue = delivery->customer->task_queue;
    const adapter::ReceivedRequest &received = delivery->received;
    Delivery *const posted = delivery.get();
    if (queue->Post([posted] { std::unique_ptr<Delivery>(posted)->Run(); },
                    received.request ? received.session.get() : nullptr, PSLITE_SERVER, bytes))
      (void)delivery.release(); // NOLINT(bugprone-unused-return-value): the task owns it
    else
      received.Reject("its application has been destroyed");
  }

  // Records the request as unanswered, and calls `handle(serial)`. If the handler throws before it
  // has answered, the request is rejected with the exception's message.
  template <typename Handle>
  void RunHandler(const adapter::ReceivedRequest &received, const Handle &handle) noexcept {
    uint64_t serial = 0;
    bool is_listed = false;
    const std::exception_ptr thrown = adapter::CatchException([&] {
      if (is_closed_)
        throw Failure(PSLITE_FINISHED, "its application has been destroyed");
      serial = unanswered.Add(received);
      is_listed = true;
      handle(serial);
    });
    if (!thrown)
      return;
    adapter::Warn("a handler failed", thrown);
    if (!is_listed || unanswered.Remove(serial, received))
      received.Reject(thrown);
    else
      received.session->RecordFailure(thrown, false);
  }

  // Waits until the customer's requests and handlers have ended, and rejects what is still
  // unanswered. It does not wait if it is called on the customer's own thread.
  void Close() {
    if (!task_queue->IsCurrentThread())
      sent_requests->AwaitAll();
    task_queue->Close();
    is_closed_ = true;
    unanswered.RejectIf("its application was destroyed before it answered",
                        [](adapter::ReceivedRequest &) { return true; });
  }

  bool is_closed() const {
    return is_closed_;
  }

  const std::shared_ptr<adapter::TaskQueue> task_queue = std::make_shared<adapter::TaskQueue>();
  const std::shared_ptr<adapter::SentRequestTable> sent_requests =
      std::make_shared<adapter::SentRequestTable>(task_queue);
  adapter::ReceivedRequestTable unanswered;
  adapter::RecvBufferTable recv_buffers;
  std::atomic<bool> takes_commands{false}; // the program has set a handler for commands
  std::atomic<bool> has_warned_of_calls{false};
  std::atomic<bool> always_gives_lens{false}; // true for KVServerDefaultHandle

  // Only the customer's thread uses these two. `repeatable_pull` is the pull that the handler is
  // running for, if any. Response sets `repeat_pieces` to have that pull repeated for each key, in
  // order to learn the lengths. That is safe because no other request runs in between.
  const pslite_request *repeatable_pull = nullptr;
  std::shared_ptr<adapter::AnswerPieces> repeat_pieces;

  // These are set before the customer is registered. Only a KVServer sets the last three.
  std::function<void(const SimpleData &)> on_command;
  std::function<void(const KVMeta &, const KVPairs<char> &)> on_request;
  size_t element_size = 1;
  std::string type_name;

private:
  const int app_id_;
  const int customer_id_;
  const int instance_;
  std::atomic<bool> is_closed_{false};
};

} // namespace ps

#endif
