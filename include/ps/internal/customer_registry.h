// Lists the customers of this process, and passes each request that a node receives to the right
// one. A customer may be made before Start and destroyed after Finalize. Any thread may use the
// registry.
#ifndef PS_INTERNAL_CUSTOMER_REGISTRY_H_
#define PS_INTERNAL_CUSTOMER_REGISTRY_H_

#include "ps/internal/device_fields.h"
#include "ps/internal/handler_calls.h"

namespace ps {
namespace adapter {

class CustomerRegistry {
public:
  // Bits for what a customer is ready to receive. Until it is ready, the library holds such
  // requests back.
  enum { kCommands = 1, kRequests = 2 };

  PSLITE_API static CustomerRegistry &Get() {
    static auto *const instance = new CustomerRegistry();
    return *instance;
  }

  void Add(const std::shared_ptr<Customer> &customer) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (const Entry &entry : entries_)
      if (entry.customer->request_app() == customer->request_app() &&
          entry.customer->customer_id() == customer->customer_id() &&
          !entry.customer->on_request == !customer->on_request)
        throw Failure(PSLITE_INVALID, "application " + std::to_string(customer->app_id()) +
                                          " has a customer " +
                                          std::to_string(customer->customer_id()) +
                                          " already. Give each its own id");
    entries_.push_back(Entry{customer, 0, false});
  }

  void Remove(const Customer *customer) {
    const std::lock_guard<std::mutex> lock(mutex_);
    entries_.erase(
        std::remove_if(entries_.begin(), entries_.end(),
                       [customer](const Entry &entry) { return entry.customer.get() == customer; }),
        entries_.end());
  }

  std::vector<std::shared_ptr<Customer>> Customers() {
    const std::lock_guard<std::mutex> lock(mutex_);
    std::vector<std::shared_ptr<Customer>> customers;
    customers.reserve(entries_.size());
    for (const Entry &entry : entries_)
      customers.push_back(entry.customer);
    return customers;
  }

  template <typename Predicate> bool Any(const Predicate &holds) {
    const std::lock_guard<std::mutex> lock(mutex_);
    return std::any_of(entries_.begin(), entries_.end(),
                       [&](const Entry &entry) { return holds(*entry.customer); });
  }

  // Sets the nodes on which the customers receive.
  void SetSessions(const std::vector<std::shared_ptr<Session>> &sessions) {
    const std::lock_guard<std::mutex> lock(mutex_);
    sessions_ = sessions;
    for (Entry &entry : entries_)
      Open(entry, entry.ready);
  }

  // Lets a customer receive commands or requests. `what` has the bits kCommands and kRequests.
  void Open(const Customer *customer, int what) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (Entry &entry : entries_)
      if (entry.customer.get() == customer)
        Open(entry, what);
  }

  // Lets customers without a handler for commands receive them, and answer with an empty body. This
  // is delayed so that the program has time to set its own handler. It happens when the program
  // waits for other nodes, or when the watchdog, which passes `only_old`, sees the customer for the
  // second time.
  void OpenDefaultHandlers(bool only_old) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (Entry &entry : entries_) {
      if ((entry.is_old || !only_old) && !(entry.ready & kCommands))
        Open(entry, kCommands);
      entry.is_old = entry.is_old || only_old;
    }
  }

private:
  struct Entry {
    std::shared_ptr<Customer> customer;
    int ready;
    bool is_old;
  };

  // These two hold a request or a command while it waits for its customer's thread.
  struct RequestDelivery {
    void Run() const {
      CallHandler(*customer, received, meta, pairs);
    }

    std::shared_ptr<Customer> customer;
    ReceivedRequest received;
    KVMeta meta;
    KVPairs<char> pairs;
  };
  struct CommandDelivery {
    void Run() {
      customer->RunHandler(received, [this](uint64_t serial) {
        data.serial = serial;
        customer->on_command(data);
      });
    }

    std::shared_ptr<Customer> customer;
    ReceivedRequest received;
    SimpleData data;
  };

  void Open(Entry &entry, int what) {
    auto options = EmptyStruct<pslite_server_options>();
    options.app = entry.customer->request_app();
    options.place = OnPlace;
    options.abandon = [](void *, pslite_request *request) {
      Placed dropped;
      TakePlaced(request, &dropped);
    };
    options.handle = OnRequest;
    for (const std::shared_ptr<Session> &session : sessions_) {
      if (what & kRequests)
        session->ServeRequests(options, entry.customer->type_name);
      if (what & kCommands)
        session->ServeCommands(static_cast<uint32_t>(entry.customer->app_id()), OnCommand);
    }
    entry.ready |= what;
  }

  // Chooses the customer that gets a request. Among the application's customers that are ready, it
  // is the one with the sender's customer id, or else the oldest.
  std::shared_ptr<Customer> Find(uint32_t app, int customer_id, int what) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const Entry *best = nullptr;
    int best_score = -1;
    for (const Entry &entry : entries_) {
      const int score = 2 * !!(entry.ready & what) + (entry.customer->customer_id() == customer_id);
      const bool matches = what == kCommands
                               ? static_cast<uint32_t>(entry.customer->app_id()) == app
                               : entry.customer->request_app() == app && (entry.ready & what);
      if (matches && score > best_score) {
        best = &entry;
        best_score = score;
      }
    }
    if (!best)
      throw Failure(PSLITE_FINISHED,
                    "application " + std::to_string(app) + " has been destroyed there");
    return best->customer;
  }

  static void *OnPlace(void *context, pslite_request *request) {
    const auto *session = static_cast<Session *>(context);
    const bool may_have_buffer = session->has_recv_buffers && request->operation == PSLITE_PUSH;
    void *address = nullptr;
    const std::exception_ptr thrown = CatchException([&] {
      address = PlaceValues(
          request, may_have_buffer
                       ? Get().Find(request->app, 0, kRequests)->recv_buffers.Use(session, *request)
                       : nullptr);
    });
    if (thrown && may_have_buffer)
      MarkUnplaced(request);
    return address;
  }

  static void OnRequest(void *session, pslite_request *request) {
    Placed placed;
    const bool is_placed = TakePlaced(request, &placed);
    ReceivedRequest received(static_cast<Session *>(session), request);
    received.buffer_use = std::move(placed.buffer_use);
    DeliverOrReject(received, [&] {
      std::shared_ptr<Customer> customer =
          Get().Find(request->app, received.tag.customer_id, kRequests);
      if (!is_placed)
        throw Failure(NoMemory());
      const size_t element_size = customer->element_size;
      const bool holds_values = !received.buffer_use || !received.buffer_use->is_direct();
      const size_t bytes =
          512 + request->key_count * sizeof(Key) + (holds_values ? request->values_size : 0);
      if (NeedsCallPerKey(*customer, received))
        received.pieces = std::make_shared<AnswerPieces>(received.key_count);
      std::unique_ptr<RequestDelivery> delivery(new RequestDelivery{
          std::move(customer), received, {}, PairsOf(*request, placed.values, element_size)});
      RequestTag &tag = delivery->received.tag;
      if (received.session->follows_fork())
        tag.customer_id = DeviceFields::Unpack(tag.customer_id, &delivery->pairs.vals);
      delivery->meta = MetaOf(delivery->received);
      DescribePairs(delivery->pairs, request->pull_size, element_size, &delivery->meta);
      Customer::Deliver(std::move(delivery), bytes);
    });
  }

  static KVMeta MetaOf(const ReceivedRequest &received) {
    KVMeta meta = {};
    meta.cmd = received.request->command;
    meta.push = (received.request->operation & PSLITE_PUSH) != 0;
    meta.pull = (received.request->operation & PSLITE_PULL) != 0;
    meta.sender = received.sender;
    meta.timestamp = received.tag.timestamp;
    meta.customer_id = received.tag.customer_id;
    return meta;
  }

  static void OnCommand(void *session, pslite_message *command) {
    uint64_t packed_tag = 0;
    memcpy(&packed_tag, command->body, std::min(sizeof packed_tag, command->body_size));
    const ReceivedRequest received(static_cast<Session *>(session), command, packed_tag);
    DeliverOrReject(received, [&] {
      Require(command->body_size >= sizeof packed_tag,
              "a SimpleApp takes commands only from another");
      SimpleData data = {command->command,
                         std::string(static_cast<const char *>(command->body) + sizeof packed_tag,
                                     command->body_size - sizeof packed_tag),
                         received.sender,
                         received.tag.timestamp,
                         received.tag.customer_id,
                         0};
      Customer::Deliver(std::unique_ptr<CommandDelivery>(new CommandDelivery{
                            Get().Find(command->app, received.tag.customer_id, kCommands), received,
                            std::move(data)}),
                        0);
    });
  }

  template <typename Deliver>
  static void DeliverOrReject(const ReceivedRequest &received, const Deliver &deliver) {
    const std::exception_ptr thrown = CatchException(deliver);
    if (thrown)
      received.Reject(thrown);
  }

  std::mutex mutex_; // guards the rest
  std::vector<Entry> entries_;
  std::vector<std::shared_ptr<Session>> sessions_;
};

} // namespace adapter
} // namespace ps

#endif
