// The requests and commands that a customer has received and not yet answered.
#ifndef PS_INTERNAL_DESK_H_
#define PS_INTERNAL_DESK_H_

#include "ps/internal/session.h"

namespace ps {
namespace face {

// An answer that is owed, to either a request or a command.
struct Debt {
  void Reject(const std::string &message) const {
    const Session::Use use(*session);
    if (use && request)
      pslite_reject(request, message.c_str());
    else if (use)
      pslite_reject_command(command, message.c_str());
  }

  std::shared_ptr<Session> session;
  pslite_request *request;
  pslite_message *command;
  int sender;
  Stamp stamp;
  int bereft_seconds; // for which it has been owed while a node was lost
};

class Desk {
public:
  // Returns its serial number, which is never 0.
  uint64_t Add(const Debt &debt) {
    const std::lock_guard<std::mutex> lock(mutex_);
    debts_.emplace(++last_serial_, debt);
    return last_serial_;
  }

  // Returns false if it is not owed any more.
  bool Take(uint64_t serial, Debt *debt) {
    const std::lock_guard<std::mutex> lock(mutex_);
    return Remove(debts_.find(serial), debt);
  }

  // Finds what a KVMeta or a SimpleData names, also one that the program has put together itself.
  // Returns false if it may have been given up.
  template <typename Meta> bool Take(const Meta &meta, bool is_command, Debt *debt) {
    const auto matches = [&](const std::pair<const uint64_t, Debt> &entry) {
      const Debt &other = entry.second;
      return other.sender == meta.sender && other.stamp.timestamp == meta.timestamp &&
             other.stamp.customer_id == meta.customer_id && is_command == !other.request;
    };
    const std::lock_guard<std::mutex> lock(mutex_);
    auto found = debts_.find(meta.serial);
    if (found == debts_.end() || !matches(*found))
      found = std::find_if(debts_.begin(), debts_.end(), matches);
    Require(found != debts_.end() || has_given_up_,
            "Response: that request has been answered already, or was not received here");
    return Remove(found, debt);
  }

  bool Owes() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return !debts_.empty();
  }

  // Rejects those for which `is_hopeless(Debt &)` holds.
  template <typename Predicate>
  void GiveUp(const std::string &message, const Predicate &is_hopeless) {
    std::vector<Debt> hopeless;
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      for (auto entry = debts_.begin(); entry != debts_.end();)
        if (is_hopeless(entry->second)) {
          hopeless.push_back(entry->second);
          entry = debts_.erase(entry);
          has_given_up_ = true;
        } else {
          ++entry;
        }
    }
    for (const Debt &debt : hopeless)
      debt.Reject(message);
  }

private:
  using Debts = std::map<uint64_t, Debt>;

  bool Remove(Debts::iterator entry, Debt *debt) {
    if (entry == debts_.end())
      return false;
    *debt = std::move(entry->second);
    debts_.erase(entry);
    return true;
  }

  std::mutex mutex_; // guards the rest
  Debts debts_;
  uint64_t last_serial_ = 0;
  bool has_given_up_ = false;
};

} // namespace face
} // namespace ps

#endif
