// Copies of the large answers that are on their way. A program may change its own array as soon as
// Response returns, and Response never waits for a worker.
#ifndef PS_INTERNAL_COPIES_H_
#define PS_INTERNAL_COPIES_H_

#include "ps/internal/arrival.h"

#include <map>

namespace ps {
namespace face {

class Copies {
public:
  // Drop the copy when the library has released it.
  static SArray<char> Make(pslite_request *request, const SArray<char> &values) {
    const SArray<char> copy = Only().InReplyBuffer(request, values);
    return copy.empty() ? Only().Shared(values) : copy;
  }

private:
  using Source = std::pair<const char *, size_t>;

  enum : size_t { kMaxBuffered = 64 << 20 };

  static Copies &Only() {
    static auto *const only = new Copies();
    return *only;
  }

  // On shm and rdma this takes the place of the van's own copy. Empty if there is no room.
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

  // Answers from one array share a copy while it is unchanged. So many pulls of a store, or a
  // worker that has stopped reading, don't multiply the server's memory.
  SArray<char> Shared(const SArray<char> &values) {
    const Source source(values.data(), values.size());
    std::shared_ptr<char> latest = Latest(source);
    if (!latest || memcmp(latest.get(), values.data(), values.size()) != 0) {
      const SArray<char> block = Blocks::Take(values.size());
      memcpy(block.data(), values.data(), values.size());
      latest.reset(block.data(), Keeper{block, source});
      const std::lock_guard<std::mutex> lock(mutex_);
      latest_[source] = latest;
    }
    SArray<char> copy;
    copy.reset(latest.get(), values.size(), [latest](char *) {});
    return copy;
  }

  struct Keeper {
    void operator()(char *) {
      block.clear();
      Only().Forget(source);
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

} // namespace face
} // namespace ps

#endif
