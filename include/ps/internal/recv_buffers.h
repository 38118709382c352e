// The buffers that a program has registered with a KVServer, each to receive one worker's pushes to
// one key. The van writes a push straight into its buffer. Any thread may use these classes.
//
// A push occupies its buffer until it is answered. A second push that arrives meanwhile lands in an
// array of its own, and is copied to the buffer just before its handler runs.
#ifndef PS_INTERNAL_RECV_BUFFERS_H_
#define PS_INTERNAL_RECV_BUFFERS_H_

#include "ps/internal/session.h"

namespace ps {
namespace adapter {

// The memory is registered with the node while this object exists.
struct RecvBuffer {
  RecvBuffer(std::shared_ptr<Session> owner, const SArray<char> &array)
      : session(std::move(owner)), values(array),
        is_on_gpu(session->IsOnGpu(Session::NodeGuard(*session), PSLITE_WORKER, values.data(),
                                   values.size())) {
    const Session::NodeGuard guard(*session);
    Check(pslite_register(guard.node(), values.data(), values.size()));
  }
  RecvBuffer(const RecvBuffer &) = delete;
  RecvBuffer &operator=(const RecvBuffer &) = delete;
  ~RecvBuffer() {
    const Session::NodeGuard guard(*session);
    if (guard)
      CatchException([&] { pslite_deregister(guard.node(), values.data(), values.size()); });
  }

  const std::shared_ptr<Session> session;
  const SArray<char> values;
  const bool is_on_gpu;
  std::atomic<int> unanswered{0};              // pushes that have begun to arrive
  std::atomic<const void *> occupant{nullptr}; // the RecvBufferUse whose values are in the buffer
};

// One push's use of a buffer.
class RecvBufferUse {
public:
  RecvBufferUse(std::shared_ptr<RecvBuffer> buffer, size_t size)
      : buffer_(std::move(buffer)), size_(size),
        is_direct_(buffer_->unanswered++ == 0 && fits() && Occupy()) {}
  RecvBufferUse(const RecvBufferUse &) = delete;
  RecvBufferUse &operator=(const RecvBufferUse &) = delete;
  ~RecvBufferUse() {
    End();
  }

  // Returns whether the van may write the values to values().
  bool is_direct() const {
    return is_direct_;
  }
  SArray<char> values() const {
    return buffer_->values.segment(0, size_);
  }

  // Returns the pairs for the handler, with their values in the buffer. Throws if they can't be.
  KVPairs<char> Fill(KVPairs<char> pairs) {
    if (!fits())
      throw Failure(PSLITE_WRONG_SIZE, "the push has " + std::to_string(size_) +
                                           " bytes, but its registered receive buffer holds only " +
                                           std::to_string(buffer_->values.size()));
    Require(is_direct_ || (!buffer_->is_on_gpu && Occupy()),
            "the push would overwrite an unanswered push in its registered receive buffer. Wait "
            "for each push to this key before you send the next");
    if (!is_direct_)
      memcpy(buffer_->values.data(), pairs.vals.data(), size_);
    pairs.vals = values();
    return pairs;
  }

  // Frees the buffer for the next push. Call it before the worker can get the answer.
  void End() noexcept {
    const void *self = this;
    buffer_->occupant.compare_exchange_strong(self, nullptr);
    if (!has_ended_.exchange(true))
      buffer_->unanswered--;
  }

private:
  bool fits() const {
    return size_ <= buffer_->values.size();
  }
  bool Occupy() {
    const void *nobody = nullptr;
    return buffer_->occupant.compare_exchange_strong(nobody, this);
  }

  const std::shared_ptr<RecvBuffer> buffer_;
  const size_t size_;
  const bool is_direct_;
  std::atomic<bool> has_ended_{false};
};

class RecvBufferTable {
public:
  // Replaces any earlier buffer of that worker and key. A push that is using it goes on doing so.
  void Set(const std::shared_ptr<Session> &session, int worker, Key key,
           const SArray<char> &values) {
    auto buffer = std::make_shared<RecvBuffer>(session, values);
    const std::lock_guard<std::mutex> lock(mutex_);
    buffers_[std::make_pair(worker, key)].swap(buffer);
    session->has_recv_buffers = true;
  }

  // Returns null if the push has no buffer on the node of `session`.
  std::shared_ptr<RecvBufferUse> Use(const Session *session, const pslite_request &push) {
    const std::shared_ptr<RecvBuffer> buffer = Find(push.worker, push.keys[0]);
    return buffer && buffer->session.get() == session
               ? std::make_shared<RecvBufferUse>(buffer, push.values_size)
               : nullptr;
  }

private:
  std::shared_ptr<RecvBuffer> Find(int worker, uint64_t key) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = buffers_.find(std::make_pair(worker, key));
    return found == buffers_.end() ? nullptr : found->second;
  }

  std::mutex mutex_;
  std::map<std::pair<int, uint64_t>, std::shared_ptr<RecvBuffer>> buffers_;
};

} // namespace adapter
} // namespace ps

#endif
