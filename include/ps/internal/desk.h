// The requests and commands that a customer has received and not yet answered.
#ifndef PS_INTERNAL_DESK_H_
#define PS_INTERNAL_DESK_H_

#include "ps/internal/pieces.h"
#include "ps/internal/session.h"

namespace ps {
namespace face {

// An answer that is owed, to either a request or a command.
struct Debt {
  Debt() = default;
  Debt(Session *from, pslite_request *asked)
      : session(from->shared_from_this()), request(asked),
        sender(IDOf(PSLITE_WORKER, asked->worker)), stamp(Stamp::Unpack(asked->tag)),
        key_count(asked->key_count), first_key(key_count ? asked->keys[0] : 0),
        has_siblings((asked->operation & PSLITE_PULL) && is_interleaved()) {}
  Debt(Session *from, pslite_message *asked, uint64_t tag)
      : session(from->shared_from_this()), command(asked), sender(IDOf(asked->role, asked->rank)),
        stamp(Stamp::Unpack(tag)) {}

  // Whether the worker may put other values between those of this request.
  bool is_interleaved() const {
    return session->has_threads() || stamp.need == Stamp::kEachValue;
  }

  // To reject a piece is to reject its whole request.
  void Reject(const char *message, pslite_status status = PSLITE_REJECTED) const noexcept {
    if (pieces) {
      const std::lock_guard<std::mutex> lock(pieces->mutex);
      if (pieces->is_over)
        return;
      pieces->is_over = true;
    }
    const Session::Use use(*session);
    if (use && request)
      pslite_reject_as(request, status, message);
    else if (use)
      pslite_reject_command(command, message);
  }
  void Reject(const std::exception_ptr &thrown) const noexcept {
    try {
      std::rethrow_exception(thrown);
    } catch (const Failure &failure) {
      const bool is_loss = failure.status() == PSLITE_VALUES_LOST;
      Reject(failure.what(), is_loss ? PSLITE_VALUES_LOST : PSLITE_REJECTED);
    } catch (...) {
      Reject(TextOf(thrown));
    }
  }

  std::shared_ptr<Session> session;
  pslite_request *request = nullptr;
  pslite_message *command = nullptr;
  int sender = 0;
  Stamp stamp = {};
  int bereft_seconds = 0; // for which it has been owed while a node was lost

  // The request's keys that this answer is for: all of them, unless there are `pieces`.
  size_t first = 0, key_count = 0;
  uint64_t first_key = 0;
  std::shared_ptr<Pieces> pieces;
  bool has_siblings = false; // other pulls may have the same sender and stamp
};

class Desk {
public:
  // Returns its serial number, for a KVMeta or a SimpleData.
  uint64_t Add(const Debt &debt) {
    const std::lock_guard<std::mutex> lock(mutex_);
    debts_.emplace(++last_number_, debt);
    return last_number_ ^ SealOf(debt.sender, debt.stamp);
  }

  // Returns false if it is not owed any more.
  bool Remove(uint64_t serial, const Debt &debt) {
    const std::lock_guard<std::mutex> lock(mutex_);
    return debts_.erase(serial ^ SealOf(debt.sender, debt.stamp)) != 0;
  }

  // Finds what a KVMeta or a SimpleData names, also one that the program has put together itself.
  // `keys` are the answer's. Returns false if it may have been given up.
  template <typename Meta>
  bool Take(const Meta &meta, bool is_command, const SArray<Key> &keys, Debt *debt) {
    const Stamp stamp = {meta.timestamp, meta.customer_id, Stamp::kOrder};
    const uint64_t number = meta.serial ^ SealOf(meta.sender, stamp);
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = number && number <= last_number_
                           ? debts_.find(number)
                           : Search(meta.sender, stamp, is_command, keys);
    if (found == debts_.end() || is_command != !found->second.request) {
      Require(has_given_up_,
              "Response: that request has been answered already, or was not received here");
      return false;
    }
    *debt = std::move(found->second);
    debts_.erase(found);
    return true;
  }

  bool Owes() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return !debts_.empty();
  }

  // Rejects those for which `is_hopeless(Debt &)` holds. It needs no memory.
  template <typename Predicate> void GiveUp(const char *message, const Predicate &is_hopeless) {
    std::unique_lock<std::mutex> lock(mutex_);
    for (auto entry = debts_.begin(); entry != debts_.end();) {
      if (!is_hopeless(entry->second)) {
        ++entry;
        continue;
      }
      const uint64_t number = entry->first;
      const Debt debt = std::move(entry->second);
      debts_.erase(entry);
      has_given_up_ = true;
      lock.unlock();
      debt.Reject(message);
      lock.lock();
      entry = debts_.upper_bound(number);
    }
  }

private:
  using Debts = std::map<uint64_t, Debt>;

  // Mixed into a serial number, it tells one that was given out from what a program has left in a
  // KVMeta of its own making. So a second answer never passes for that of a sibling.
  static uint64_t SealOf(int sender, Stamp stamp) {
    const uint64_t odd = 0x9e3779b97f4a7c15;
    stamp.need = Stamp::kOrder;
    return (stamp.Pack() * odd + static_cast<uint64_t>(sender)) * odd;
  }

  Debts::iterator Search(int sender, const Stamp &stamp, bool is_command, const SArray<Key> &keys) {
    auto found = debts_.end();
    size_t count = 0;
    for (auto entry = debts_.begin(); entry != debts_.end(); ++entry) {
      const Debt &debt = entry->second;
      if (debt.sender != sender || debt.stamp.timestamp != stamp.timestamp ||
          debt.stamp.customer_id != stamp.customer_id || is_command != !debt.request)
        continue;
      if (!debt.has_siblings || (!keys.empty() && keys[0] == debt.first_key))
        return entry;
      found = entry;
      count++;
    }
    Require(count <= 1, "Response: several parts of that request await an answer. Pass a copy of "
                        "the handler's KVMeta, or set the answer's `keys`");
    return found;
  }

  std::mutex mutex_; // guards the rest
  Debts debts_;
  uint64_t last_number_ = 0;
  bool has_given_up_ = false;
};

} // namespace face
} // namespace ps

#endif
