// The customers of this process, and the way from a node's handlers to them. Customers may be made
// before Start and destroyed after Finalize.
#ifndef PS_INTERNAL_DIRECTORY_H_
#define PS_INTERNAL_DIRECTORY_H_

#include "ps/internal/asking.h"

namespace ps {
namespace face {

class Directory {
public:
  // What a customer is ready to receive. Until then the library keeps it waiting.
  enum { kCommands = 1, kRequests = 2 };

  PSLITE_API static Directory &Get() {
    static auto *const only = new Directory();
    return *only;
  }

  void Add(const std::shared_ptr<Customer> &customer) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (const Entry &entry : entries_)
      if (entry.customer->app_id() == customer->app_id() &&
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

  // The nodes on which the customers receive.
  void SetSessions(const std::vector<std::shared_ptr<Session>> &sessions) {
    const std::lock_guard<std::mutex> lock(mutex_);
    sessions_ = sessions;
    for (Entry &entry : entries_)
      Open(entry, entry.ready);
  }

  void Open(const Customer *customer, int what) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (Entry &entry : entries_)
      if (entry.customer.get() == customer)
        Open(entry, what);
  }

  // A customer's default handler must not take the commands that are meant for one that is about to
  // be set. So it starts when the program waits for other nodes, or has had a second's time.
  void OpenDefaults(bool only_old) {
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

  void Open(Entry &entry, int what) {
    auto options = Blank<pslite_server_options>();
    options.app = static_cast<uint32_t>(entry.customer->app_id());
    options.place = PlaceValues;
    options.abandon = [](void *, pslite_request *request) { TakePlaced(request); };
    options.handle = OnRequest;
    for (const std::shared_ptr<Session> &session : sessions_) {
      if (what & kRequests)
        session->ServeRequests(options, entry.customer->type_name);
      if (what & kCommands)
        session->ServeCommands(options.app, OnCommand);
    }
    entry.ready |= what;
  }

  // Of an application's customers that are ready: the one with the sender's id, else the oldest.
  std::shared_ptr<Customer> Find(uint32_t app, int customer_id, int what) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const Entry *best = nullptr;
    int best_score = -1;
    for (const Entry &entry : entries_) {
      const int score = 2 * !!(entry.ready & what) + (entry.customer->customer_id() == customer_id);
      if (static_cast<uint32_t>(entry.customer->app_id()) == app && score > best_score &&
          (what == kCommands || (entry.ready & what))) {
        best = &entry;
        best_score = score;
      }
    }
    if (!best)
      throw Failure(PSLITE_FINISHED,
                    "application " + std::to_string(app) + " has been destroyed there");
    return best->customer;
  }

  static void OnRequest(void *session, pslite_request *request) {
    const SArray<char> placed = TakePlaced(request);
    Debt debt(static_cast<Session *>(session), request);
    Accept(debt, [&] {
      const std::shared_ptr<Customer> customer =
          Get().Find(request->app, debt.stamp.customer_id, kRequests);
      const KVPairs<char> pairs = PairsOf(*request, placed, customer->element_size);
      const KVMeta meta = {request->command,
                           (request->operation & PSLITE_PUSH) != 0,
                           (request->operation & PSLITE_PULL) != 0,
                           debt.sender,
                           debt.stamp.timestamp,
                           debt.stamp.customer_id,
                           0};
      const size_t weight = 512 + request->key_count * sizeof(Key) + request->values_size;
      if (GoesKeyByKey(*customer, debt))
        debt.pieces = std::make_shared<Pieces>(debt.key_count);
      Customer::Deliver(customer, debt, weight, [debt, meta, pairs](Customer &receiver) {
        AskHandler(receiver, debt, meta, pairs);
      });
    });
  }

  static void OnCommand(void *session, pslite_message *command) {
    uint64_t tag = 0;
    memcpy(&tag, command->body, std::min(sizeof tag, command->body_size));
    const Debt debt(static_cast<Session *>(session), command, tag);
    Accept(debt, [&] {
      Require(command->body_size >= sizeof tag, "a SimpleApp takes commands only from another");
      const std::shared_ptr<Customer> customer =
          Get().Find(command->app, debt.stamp.customer_id, kCommands);
      const auto data = std::make_shared<SimpleData>(
          SimpleData{command->command,
                     std::string(static_cast<const char *>(command->body) + sizeof tag,
                                 command->body_size - sizeof tag),
                     debt.sender, debt.stamp.timestamp, debt.stamp.customer_id, 0});
      Customer::Deliver(customer, debt, 0, [debt, data](Customer &receiver) {
        receiver.Ask(debt, [&](uint64_t serial) {
          data->serial = serial;
          receiver.on_command(*data);
        });
      });
    });
  }

  template <typename Deliver> static void Accept(const Debt &debt, const Deliver &deliver) {
    const std::exception_ptr thrown = Attempt(deliver);
    if (thrown)
      debt.Reject(thrown);
  }

  std::mutex mutex_; // guards the rest
  std::vector<Entry> entries_;
  std::vector<std::shared_ptr<Session>> sessions_;
};

} // namespace face
} // namespace ps

#endif
