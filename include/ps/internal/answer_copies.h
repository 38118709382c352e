// Copies large answers, and keeps each copy until it has been sent. The copy is needed because a
// program may change its array as soon as Response returns, and Response never waits for a worker.
// Any thread may use it.
#ifndef PS_INTERNAL_ANSWER_COPIES_H_
#define PS_INTERNAL_ANSWER_COPIES_H_

#include "ps/internal/block_cache.h"
#include "pslite/server.h"

#include <map>

namespace ps {
namespace adapter {

class AnswerCopies {
public:
  // Returns a copy of `values`. Keep it until the library has released the reply.
  static SArray<char> Make(pslite_request *request, const SArray<char> &values) {
    const SArray<char> copy = Instance().InReplyBuffer(request, values);
    return copy.empty() ? Instance().Shared(values) : copy;
  }

private:
  using Source = std::pair<const char *, size_t>;

  enum : size_t { kMaxBuffered = 64 << 20 };

  static AnswerCopies &Instance() {
    static auto *const instance = new AnswerCopies();
    return *instance;
  }

  // Copies into the request's reply buffer, which the shm and rdma vans send without another copy.
  // Returns an empty array if there is no room.
  SArray<char> InReplyBuffer(pslite_request *request, const SArray<char> &values) {
    const size_t size = values.size();
    void *buffer = nullptr;
    SArray<char> copy;
    if (buffered_ + size > kMaxBuffered || pslite_reply_buffer(request, size, &buffer) != PSLITE_OK)
      return copy;
    buffered_ += size;
    copy.reset(static_cast<char *>(buffer), size, [this, size](char *) { buffered_ -= size; });
    memcpy(buffer, values.data(), size);
    return copy;
  }

  // Returns a copy that all answers from the same array share while that array is unchanged. So the
  // server's memory does not grow with many pulls of one array, or with a worker that has stopped
  // reading.
  SArray<char> Shared(const SArray<char> &values) {
    const Source source(values.data(), values.size());
    std::shared_ptr<char> latest = Latest(source);
    if (!latest || memcmp(latest.get(), values.data(), values.size()) != 0) {
      const SArray<char> block = BlockCache::Take(values.size());
      memcpy(block.data(), values.data(), values.size());
      latest.reset(block.data(), SharedCopyDeleter{block, source});
      const std::lock_guard<std::mutex> lock(mutex_);
      latest_[source] = latest;
    }
    SArray<char> copy;
    copy.reset(latest.get(), values.size(), [latest](char *) {});
    return copy;
  }

  struct SharedCopyDeleter {
    void operator()(char *) {
      block.clear();
      Instance().Forget(source);
    }

    SArray<char> block;
    Source source;
  };

  std::shared_ptr<char> Latest(const Source &source) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = latest_.find(source);
    return found == latest_.end() ? nullptr : found->second.lock();
  }

  void Forget(const Source &source) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = latest_.find(source);
    if (found != latest_.end() && found->second.expired())
      latest_.erase(found);
  }

  std::atomic<size_t> buffered_{0}; // bytes in reply buffers
  std::mutex mutex_;                // guards the rest
  std::map<Source, std::weak_ptr<char>> latest_;
};

} // namespace adapter
} // namespace ps

#endif
