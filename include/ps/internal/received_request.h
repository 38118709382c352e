// The requests that a customer has received and not yet answered. Here "request" includes the
// commands that SimpleApp::Request sends.
#ifndef PS_INTERNAL_RECEIVED_REQUEST_H_
#define PS_INTERNAL_RECEIVED_REQUEST_H_

#include "ps/internal/answer_pieces.h"
#include "ps/internal/recv_buffers.h"

namespace ps {
namespace adapter {

// What is needed to answer one request, or some of its keys. Either `request` or `command` is set.
// The library owns both, and frees them when they are answered or rejected.
struct ReceivedRequest {
  ReceivedRequest() = default;
  ReceivedRequest(Session *from, pslite_request *source)
      : session(from->shared_from_this()), request(source),
        sender(IDOf(PSLITE_WORKER, source->worker)), tag(RequestTag::Unpack(source->tag)),
        key_count(source->key_count), first_key(key_count ? source->keys[0] : 0),
        may_share_tag((source->operation & PSLITE_PULL) && is_interleaved()) {}
  ReceivedRequest(Session *from, pslite_message *source, uint64_t packed_tag)
      : session(from->shared_from_this()), command(source),
        sender(IDOf(source->role, source->rank)), tag(RequestTag::Unpack(packed_tag)) {}

  // Returns whether the worker may have to put other values between the values of this answer.
  bool is_interleaved() const {
    return session->has_threads() || tag.need == RequestTag::kEachValue;
  }

  // Makes the sender's request fail. If this is only some of its keys, the whole request fails.
  void Reject(const char *message, pslite_status status = PSLITE_REJECTED) const noexcept {
    if (buffer_use)
      buffer_use->End();
    if (pieces) {
      const std::lock_guard<std::mutex> lock(pieces->mutex);
      if (pieces->is_ended)
        return;
      pieces->is_ended = true;
    }
    const Session::NodeGuard guard(*session);
    if (guard && request)
      pslite_reject_as(request, status, message);
    else if (guard)
      pslite_reject_command(command, message);
  }
  void Reject(const std::exception_ptr &thrown) const noexcept {
    try {
      std::rethrow_exception(thrown);
    } catch (const Failure &failure) {
      const bool is_loss = failure.status() == PSLITE_VALUES_LOST;
      Reject(failure.what(), is_loss ? PSLITE_VALUES_LOST : PSLITE_REJECTED);
    } catch (...) {
      Reject(MessageOf(thrown));
    }
  }

  std::shared_ptr<Session> session;
  pslite_request *request = nullptr;
  pslite_message *command = nullptr;
  int sender = 0;
  RequestTag tag = {};
  int seconds_during_loss = 0; // how long it has been unanswered while a node was lost
  std::shared_ptr<RecvBufferUse> buffer_use; // set if a push has a registered receive buffer

  // The range of the request's keys that the answer must cover. It is all of them, unless the
  // request is answered in `pieces`.
  size_t first = 0, key_count = 0;
  uint64_t first_key = 0;
  std::shared_ptr<AnswerPieces> pieces;
  bool may_share_tag = false; // other pulls may have the same sender and tag
};

// A customer's unanswered requests. Any thread may use it.
class ReceivedRequestTable {
public:
  // Returns the serial number to put in the KVMeta or the SimpleData.
  uint64_t Add(const ReceivedRequest &received) {
    const std::lock_guard<std::mutex> lock(mutex_);
    requests_.emplace(++last_number_, received);
    return last_number_ ^ SerialMask(received.sender, received.tag);
  }

  // Returns false if the request has been answered or rejected already.
  bool Remove(uint64_t serial, const ReceivedRequest &received) {
    const std::lock_guard<std::mutex> lock(mutex_);
    return requests_.erase(serial ^ SerialMask(received.sender, received.tag)) != 0;
  }

  // Removes the request that a KVMeta or a SimpleData refers to, and puts it in `*received`. If the
  // program built `meta` itself, it has no valid serial number, and the request is found by its
  // sender, its timestamp and the answer's `keys`. If there is no such request, this returns false
  // when RejectIf may have removed it, and throws otherwise.
  template <typename Meta>
  bool Take(const Meta &meta, bool is_command, const SArray<Key> &keys, ReceivedRequest *received) {
    const RequestTag tag = {meta.timestamp, meta.customer_id, RequestTag::kOrder};
    const uint64_t number = meta.serial ^ SerialMask(meta.sender, tag);
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = number && number <= last_number_
                           ? requests_.find(number)
                           : Search(meta.sender, tag, is_command, keys);
    if (found == requests_.end() || is_command != !found->second.request) {
      Require(has_rejected_,
              "Response: that request has been answered already, or was not received here");
      return false;
    }
    *received = std::move(found->second);
    requests_.erase(found);
    return true;
  }

  bool HasRequests() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return !requests_.empty();
  }

  // Rejects each request for which `should_reject(ReceivedRequest &)` is true. It allocates no
  // memory.
  template <typename Predicate> void RejectIf(const char *message, const Predicate &should_reject) {
    std::unique_lock<std::mutex> lock(mutex_);
    for (auto entry = requests_.begin(); entry != requests_.end();) {
      if (!should_reject(entry->second)) {
        ++entry;
        continue;
      }
      const uint64_t number = entry->first;
      const ReceivedRequest received = std::move(entry->second);
      requests_.erase(entry);
      has_rejected_ = true;
      lock.unlock();
      received.Reject(message);
      lock.lock();
      entry = requests_.upper_bound(number);
    }
  }

private:
  using Requests = std::map<uint64_t, ReceivedRequest>;

  // Serial numbers are XORed with this hash. So a number from Add can be told from whatever is in
  // the `serial` field of a KVMeta that the program built itself. A second answer to one part of a
  // request is then never taken as the answer to another part.
  static uint64_t SerialMask(int sender, RequestTag tag) {
    const uint64_t multiplier = 0x9e3779b97f4a7c15;
    tag.need = RequestTag::kOrder;
    return (tag.Pack() * multiplier + static_cast<uint64_t>(sender)) * multiplier;
  }

  Requests::iterator Search(int sender, const RequestTag &tag, bool is_command,
                            const SArray<Key> &keys) {
    auto found = requests_.end();
    size_t count = 0;
    for (auto entry = requests_.begin(); entry != requests_.end(); ++entry) {
      const ReceivedRequest &received = entry->second;
      if (received.sender != sender || received.tag.timestamp != tag.timestamp ||
          received.tag.customer_id != tag.customer_id || is_command != !received.request)
        continue;
      if (!received.may_share_tag || (!keys.empty() && keys[0] == received.first_key))
        return entry;
      found = entry;
      count++;
    }
    Require(count <= 1, "Response: several parts of that request await an answer. Pass a copy of "
                        "the handler's KVMeta, or set the answer's `keys`");
    return found;
  }

  std::mutex mutex_; // guards the rest
  Requests requests_;
  uint64_t last_number_ = 0;
  bool has_rejected_ = false;
};

} // namespace adapter
} // namespace ps

#endif
