// Requests of a number and a string, from any node to any node or group.
#ifndef PS_SIMPLE_APP_H_
#define PS_SIMPLE_APP_H_

#include "ps/internal/postoffice.h"

// KVServer hides two of the virtual functions, as in ps-lite.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Woverloaded-virtual"

namespace ps {

// Its handlers run on a thread of its own, one at a time, and may block.
class SimpleApp {
public:
  using Handle = std::function<void(const SimpleData &received, SimpleApp *app)>;

  // It talks to the applications with the same `app_id`. `customer_id` tells apart those in one
  // process.
  explicit SimpleApp(int app_id, int customer_id)
      : SimpleApp(
            face::WithResources([=] { return std::make_shared<Customer>(app_id, customer_id); })) {}
  SimpleApp(const SimpleApp &) = delete;
  SimpleApp &operator=(const SimpleApp &) = delete;

  // Waits for the requests that it has sent.
  virtual ~SimpleApp() {
    Close();
  }

  // Sends to a node or a group, and returns the request's timestamp.
  virtual int Request(int head, const std::string &body, int receiver_id) {
    const auto exchange = std::make_shared<Command>();
    exchange->session = Postoffice::Get()->SessionOf(obj_->customer_id());
    Postoffice::Get()->GetNodeIDs(receiver_id);
    obj_->mailbox->Start();
    face::Directory::Get().Open(obj_, face::Directory::kCommands);
    exchange->app = this;
    exchange->customer = customer_;
    exchange->ends_in_mailbox = true;
    obj_->ledger->Open(exchange);
    if (const std::exception_ptr failure =
            face::Attempt([&] { exchange->Send(head, body, receiver_id); })) {
      obj_->ledger->Discard(exchange.get());
      std::rethrow_exception(failure);
    }
    return exchange->timestamp;
  }

  // Returns when the request is complete and its callback or response handlers have returned.
  // Throws if it has failed.
  virtual void Wait(int timestamp) {
    obj_->WaitRequest(timestamp);
  }

  // Answers a request, once: in the handler, or later from any thread.
  virtual void Response(const SimpleData &request, const std::string &body = "") {
    face::Debt debt;
    if (!obj_->desk.Take(request, true, {}, &debt))
      return;
    const face::Session::Use use(*debt.session);
    const pslite_status status =
        use ? pslite_reply_command(debt.command, body.data(), body.size()) : PSLITE_OK;
    if (status == PSLITE_LIMIT || status == PSLITE_NO_MEMORY) {
      const std::string message = pslite_last_error();
      debt.Reject(message.c_str());
      throw Failure(status, message);
    }
  }

  // The default answers each request with an empty body.
  virtual void set_request_handle(const Handle &handle) {
    face::Require(handle != nullptr, "set_request_handle: the handle is empty");
    obj_->mailbox->Start();
    request_handle_.Set(handle);
    obj_->takes_commands = true;
    face::Directory::Get().Open(obj_, face::Directory::kCommands);
  }

  virtual void set_response_handle(const Handle &handle) {
    face::Require(handle != nullptr, "set_response_handle: the handle is empty");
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
    face::WithResources([this] { face::Directory::Get().Add(customer_); });
  }

  // After this no handler runs. A destructor calls it before its class's members go.
  void Close() noexcept {
    face::Attempt([this] {
      obj_->Close();
      face::Directory::Get().Remove(obj_);
    });
  }

  Customer *obj_;

private:
  struct Command : face::Exchange {
    void Send(int head, const std::string &body, int receiver_id) {
      const uint64_t tag =
          face::Stamp{timestamp, customer->customer_id(), face::Stamp::kOrder}.Pack();
      const std::string stamped =
          std::string(reinterpret_cast<const char *>(&tag), sizeof tag) + body;
      auto command = face::Blank<pslite_command>();
      command.roles = face::RolesOf(receiver_id);
      command.rank = receiver_id < face::kFirstID ? PSLITE_EVERY_RANK : face::RankOf(receiver_id);
      command.app = static_cast<uint32_t>(customer->app_id());
      command.command = head;
      command.body = stamped.data();
      command.body_size = stamped.size();
      command.replied = OnReply;
      command.callback = OnEnd;
      command.context = this;
      const face::Session::Use use(*session);
      face::Check(pslite_send_command(use.node(), &command, nullptr));
    }

    static void OnReply(void *context, const pslite_message *reply) {
      const auto self =
          std::static_pointer_cast<Command>(static_cast<Command *>(context)->shared_from_this());
      self->Remember(face::Attempt([&] {
        const SimpleData response = {
            reply->command,
            std::string(static_cast<const char *>(reply->body), reply->body_size),
            face::IDOf(reply->role, reply->rank),
            self->timestamp,
            self->customer->customer_id(),
            0};
        self->customer->mailbox->Post([self, response] { self->Hear(response); });
      }));
    }

    static void OnEnd(void *context, pslite_ticket *, pslite_status status) {
      auto *self = static_cast<Command *>(context);
      self->Remember(face::Attempt([status] { face::Check(status); }));
      face::Ledger::End(self);
    }

    void Hear(const SimpleData &response) {
      if (customer->is_closed())
        return;
      if (const std::shared_ptr<const Handle> handle = app->response_handle_.Get())
        Remember(face::Attempt([&] { (*handle)(response, app); }));
    }

    SimpleApp *app = nullptr;
    std::shared_ptr<Customer> customer;
  };

  const std::shared_ptr<Customer> customer_;
  face::Replaceable<Handle> request_handle_, response_handle_;
};

} // namespace ps

#pragma GCC diagnostic pop

#endif
