// Turns a request into arrays that a handler may write to and keep, also past Finalize. Large
// values land in those arrays straight from the van.
#ifndef PS_INTERNAL_ARRIVAL_H_
#define PS_INTERNAL_ARRIVAL_H_

#include "ps/internal/message.h"
#include "pslite/server.h"

#include <numeric>

namespace ps {
namespace face {

// Keeps a few large blocks for the next requests, which saves faulting their pages in again.
class Blocks {
public:
  enum : size_t { kLarge = 16 << 10 };

  static SArray<char> Take(size_t size) {
    if (size < kLarge)
      return size ? SArray<char>(new char[size], size, true) : SArray<char>();
    Block block = Only().Reuse(size);
    if (!block.address)
      block = Block{Allocate(size), size};
    SArray<char> array;
    array.reset(block.address, size, [block](char *) { Only().Keep(block); });
    return array;
  }

private:
  struct Block {
    char *address;
    size_t size;
  };

  enum : size_t { kMaxCount = 16, kMaxTotal = 256 << 20 };

  Blocks() {
    spare_.reserve(kMaxCount + 1);
  }

  static char *Allocate(size_t size) {
    void *address = nullptr;
    if (posix_memalign(&address, 64, size) != 0)
      throw Failure(PSLITE_NO_MEMORY,
                    "no memory for " + std::to_string(size) + " bytes of a request");
    return static_cast<char *>(address);
  }

  static Blocks &Only() {
    static auto *const only = new Blocks();
    return *only;
  }

  // The latest is the likeliest to be in cache.
  Block Reuse(size_t size) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = std::find_if(spare_.rbegin(), spare_.rend(), [size](const Block &block) {
      return block.size >= size && block.size - size <= size / 4;
    });
    if (found == spare_.rend())
      return Block{nullptr, 0};
    const Block block = *found;
    spare_.erase(std::next(found).base());
    total_ -= block.size;
    return block;
  }

  void Keep(Block block) {
    const std::lock_guard<std::mutex> lock(mutex_);
    spare_.insert(block.size > kMaxTotal ? spare_.begin() : spare_.end(), block);
    total_ += block.size;
    while (spare_.size() > kMaxCount || total_ > kMaxTotal) {
      total_ -= spare_.front().size;
      free(spare_.front().address);
      spare_.erase(spare_.begin());
    }
  }

  std::mutex mutex_; // guards the rest
  std::vector<Block> spare_;
  size_t total_ = 0;
};

// The `place` of pslite_server_options. `user` owns the block until TakePlaced.
inline void *PlaceValues(void *, pslite_request *request) {
  if (request->values_size >= Blocks::kLarge)
    Attempt([request] { request->user = new SArray<char>(Blocks::Take(request->values_size)); });
  return request->user ? static_cast<SArray<char> *>(request->user)->data() : nullptr;
}

inline SArray<char> TakePlaced(pslite_request *request) {
  const std::unique_ptr<SArray<char>> placed(static_cast<SArray<char> *>(request->user));
  request->user = nullptr;
  return placed ? *placed : SArray<char>();
}

// A length in bytes as an entry of `lens`.
inline int LengthInElements(uint64_t bytes, size_t element_size) {
  if (bytes % element_size || bytes / element_size > INT32_MAX)
    throw Failure(PSLITE_WRONG_SIZE,
                  "a value of " + std::to_string(bytes) +
                      " bytes makes no whole number, up to INT_MAX, of " +
                      std::to_string(element_size) +
                      "-byte elements. Give KVWorker and KVServer the same type");
  return static_cast<int>(bytes / element_size);
}

inline KVPairs<char> PairsOf(const pslite_request &request, const SArray<char> &placed,
                             size_t element_size) {
  KVPairs<char> pairs;
  if (Stamp::Unpack(request.tag).need == Stamp::kNoKeys)
    return pairs;
  Require(request.values_size % element_size == 0,
          "the pushed bytes make no whole number of elements. Give KVWorker and KVServer the same "
          "type");
  pairs.priority = request.priority;
  pairs.keys = Blocks::Take(request.key_count * sizeof(Key));
  std::copy_n(request.keys, request.key_count, pairs.keys.data());
  pairs.vals = placed;
  if (placed.empty()) {
    pairs.vals = Blocks::Take(request.values_size);
    std::copy_n(static_cast<const char *>(request.values), request.values_size, pairs.vals.data());
  }
  if (request.lengths) {
    pairs.lens = Blocks::Take(request.key_count * sizeof(int));
    for (size_t i = 0; i < request.key_count; i++)
      pairs.lens[i] = LengthInElements(request.lengths[i], element_size);
  }
  return pairs;
}

// The pairs from the key at `first` on, whose values begin at `*offset`, which it moves past them.
inline KVPairs<char> SegmentOf(const KVPairs<char> &pairs, size_t first, size_t count,
                               size_t element_size, size_t *offset) {
  KVPairs<char> segment;
  segment.priority = pairs.priority;
  segment.keys = pairs.keys.segment(first, first + count);
  size_t size = pairs.vals.size() / pairs.keys.size() * count;
  if (!pairs.lens.empty()) {
    segment.lens = pairs.lens.segment(first, first + count);
    size = std::accumulate(segment.lens.begin(), segment.lens.end(), size_t{0}) * element_size;
  }
  segment.vals = pairs.vals.segment(*offset, *offset + size);
  *offset += size;
  return segment;
}

} // namespace face
} // namespace ps

#endif
