// SimpleApp sends requests that consist of a number and a string, from any node to any node or
// group. They travel as pslite's commands.
#ifndef PS_SIMPLE_APP_H_
#define PS_SIMPLE_APP_H_

#include "ps/internal/postoffice.h"

// KVServer hides two of the virtual functions, as in ps-lite.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Woverloaded-virtual"

namespace ps {

// An application's handlers run on its own thread, one at a time, and may block.
class SimpleApp {
public:
  using Handle = std::function<void(const SimpleData &received, SimpleApp *app)>;

  // The application exchanges requests with those that have the same `app_id`. `customer_id`
  // distinguishes several of them in one process. BytePS's fork also passes a Postoffice, which
  // makes no difference here.
  explicit SimpleApp(int app_id, int customer_id, Postoffice * = nullptr)
      : SimpleApp(adapter::TranslateResourceErrors(
            [=] { return std::make_shared<Customer>(app_id, customer_id); })) {}
  SimpleApp(const SimpleApp &) = delete;
  SimpleApp &operator=(const SimpleApp &) = delete;

  // Blocks until the requests that the application has sent are complete.
  virtual ~SimpleApp() {
    Close();
  }

  // Sends to a node or a group, and returns the request's timestamp.
  virtual int Request(int head, const std::string &body, int receiver_id) {
    const auto sent = std::make_shared<Command>();
    sent->session = Postoffice::Get()->SessionOf(obj_->customer_id());
    Postoffice::Get()->GetNodeIDs(receiver_id);
    obj_->task_queue->Start();
    adapter::CustomerRegistry::Get().Open(obj_, adapter::CustomerRegistry::kCommands);
    sent->app = this;
    sent->customer = customer_;
    sent->ends_on_customer_thread = true;
    obj_->sent_requests->Add(sent);
    if (const std::exception_ptr failure =
            adapter::CatchException([&] { sent->Send(head, body, receiver_id); })) {
      obj_->sent_requests->Remove(sent.get());
      std::rethrow_exception(failure);
    }
    return sent->timestamp;
  }

  // Returns when the request is complete and its callback or response handlers have returned.
  // Throws if it has failed.
  virtual void Wait(int timestamp) {
    obj_->WaitRequest(timestamp);
  }

  // Answers a request, once: in the handler, or later from any thread.
  virtual void Response(const SimpleData &request, const std::string &body = "") {
    adapter::ReceivedRequest received;
    if (!obj_->unanswered.Take(request, true, {}, &received))
      return;
    const adapter::Session::NodeGuard guard(*received.session);
    const pslite_status status =
        guard ? pslite_reply_command(received.command, body.data(), body.size()) : PSLITE_OK;
    if (status == PSLITE_LIMIT || status == PSLITE_NO_MEMORY) {
      const std::string message = pslite_last_error();
      received.Reject(message.c_str());
      throw Failure(status, message);
    }
  }

  // Sets the handler for requests. Without one, each request is answered with an empty body.
  virtual void set_request_handle(const Handle &handle) {
    adapter::Require(handle != nullptr, "set_request_handle: the handle is empty");
    obj_->task_queue->Start();
    request_handle_.Set(handle);
    obj_->takes_commands = true;
    adapter::CustomerRegistry::Get().Open(obj_, adapter::CustomerRegistry::kCommands);
  }

  virtual void set_response_handle(const Handle &handle) {
    adapter::Require(handle != nullptr, "set_response_handle: the handle is empty");
    response_handle_.Set(handle);
  }

  virtual Customer *get_customer() {
    return obj_;
  }

protected:
  explicit SimpleApp(const std::shared_ptr<Customer> &customer)
      : obj_(customer.get()), customer_(customer) {
    obj_->on_command = [this](const SimpleData &request) {
      if (const std::shared_ptr<const Handle> handle = request_handle_.Get())
        (*handle)(request, this);
      else
        SimpleApp::Response(request);
    };
    adapter::TranslateResourceErrors([this] { adapter::CustomerRegistry::Get().Add(customer_); });
  }

  // Stops the handlers. Each subclass's destructor calls this first, since a handler may use that
  // subclass's members.
  void Close() noexcept {
    adapter::CatchException([this] {
      obj_->Close();
      adapter::CustomerRegistry::Get().Remove(obj_);
    });
  }

  Customer *obj_;

private:
  struct Command : adapter::SentRequest {
    void Send(int head, const std::string &body, int receiver_id) {
      const uint64_t packed_tag =
          adapter::RequestTag{timestamp, customer->customer_id(), adapter::RequestTag::kOrder}
              .Pack();
      const std::string tagged_body =
          std::string(reinterpret_cast<const char *>(&packed_tag), sizeof packed_tag) + body;
      auto command = adapter::EmptyStruct<pslite_command>();
      command.roles = adapter::RolesOf(receiver_id);
      command.rank =
          receiver_id < adapter::kFirstID ? PSLITE_EVERY_RANK : adapter::RankOf(receiver_id);
      command.app = static_cast<uint32_t>(customer->app_id());
      command.command = head;
      command.body = tagged_body.data();
      command.body_size = tagged_body.size();
      command.replied = OnReply;
      command.callback = OnEnd;
      command.context = this;
      const adapter::Session::NodeGuard guard(*session);
      adapter::Check(pslite_send_command(guard.node(), &command, nullptr));
    }

    static void OnReply(void *context, const pslite_message *reply) {
      const auto self =
          std::static_pointer_cast<Command>(static_cast<Command *>(context)->shared_from_this());
      self->SetFailure(adapter::CatchException([&] {
        const SimpleData response = {
            reply->command,
            std::string(static_cast<const char *>(reply->body), reply->body_size),
            adapter::IDOf(reply->role, reply->rank),
            self->timestamp,
            self->customer->customer_id(),
            0};
        self->customer->task_queue->Post([self, response] { self->CallResponseHandle(response); });
      }));
    }

    static void OnEnd(void *context, pslite_ticket *, pslite_status status) {
      auto *self = static_cast<Command *>(context);
      self->SetFailure(adapter::CatchException([status] { adapter::Check(status); }));
      adapter::SentRequestTable::End(self);
    }

    void CallResponseHandle(const SimpleData &response) {
      if (customer->is_closed())
        return;
      if (const std::shared_ptr<const Handle> handle = app->response_handle_.Get())
        SetFailure(adapter::CatchException([&] { (*handle)(response, app); }));
    }

    SimpleApp *app = nullptr;
    std::shared_ptr<Customer> customer;
  };

  const std::shared_ptr<Customer> customer_;
  adapter::Replaceable<Handle> request_handle_, response_handle_;
};

} // namespace ps

#pragma GCC diagnostic pop

#endif
