// Turns a received request into the KVPairs that a handler gets. The handler may change these
// arrays and keep them, even after Finalize. The van writes large values straight into them.
#ifndef PS_INTERNAL_REQUEST_ARRAYS_H_
#define PS_INTERNAL_REQUEST_ARRAYS_H_

#include "ps/internal/block_cache.h"
#include "ps/internal/message.h"
#include "ps/internal/recv_buffers.h"
#include "ps/internal/request_tag.h"
#include "pslite/server.h"

#include <numeric>

namespace ps {
namespace adapter {

// Where the values of a push have landed. `request->user` owns it until TakePlaced is called.
struct Placed {
  SArray<char> values; // empty if they are in the library's memory
  std::shared_ptr<RecvBufferUse> buffer_use;
};

// Returns the address to which the van writes a push's values: a registered buffer, or a block for
// large values. Null leaves the choice to the library.
inline void *PlaceValues(pslite_request *request, std::shared_ptr<RecvBufferUse> buffer_use) {
  if (!buffer_use && request->values_size < BlockCache::kLarge)
    return nullptr;
  const SArray<char> values = buffer_use && buffer_use->is_direct()
                                  ? buffer_use->values()
                                  : BlockCache::Take(request->values_size);
  request->user = new Placed{values, std::move(buffer_use)};
  return values.data();
}

// `request->user` points to the request itself if there was no memory to place its values.
inline void MarkUnplaced(pslite_request *request) {
  request->user = request;
}

// Returns false for a request that was marked as unplaced.
inline bool TakePlaced(pslite_request *request, Placed *taken) noexcept {
  if (request->user == request)
    return false;
  const std::unique_ptr<Placed> placed(static_cast<Placed *>(request->user));
  request->user = nullptr;
  if (placed)
    *taken = *placed;
  return true;
}

// Converts a length in bytes to an entry of `lens`, which counts elements.
inline int LengthInElements(uint64_t bytes, size_t element_size) {
  if (bytes % element_size || bytes / element_size > INT32_MAX)
    throw Failure(PSLITE_WRONG_SIZE,
                  "a value of " + std::to_string(bytes) +
                      " bytes makes no whole number, up to INT_MAX, of " +
                      std::to_string(element_size) +
                      "-byte elements. Give KVWorker and KVServer the same type");
  return static_cast<int>(bytes / element_size);
}

// Copies a request into arrays. Its values are not copied if they are in `placed` already.
inline KVPairs<char> PairsOf(const pslite_request &request, const SArray<char> &placed,
                             size_t element_size) {
  KVPairs<char> pairs;
  if (RequestTag::Unpack(request.tag).need == RequestTag::kNoKeys)
    return pairs;
  Require(request.values_size % element_size == 0,
          "the pushed bytes make no whole number of elements. Give KVWorker and KVServer the same "
          "type");
  pairs.priority = request.priority;
  pairs.keys = BlockCache::Take(request.key_count * sizeof(Key));
  std::copy_n(request.keys, request.key_count, pairs.keys.data());
  pairs.vals = placed;
  if (placed.empty()) {
    pairs.vals = BlockCache::Take(request.values_size);
    std::copy_n(static_cast<const char *>(request.values), request.values_size, pairs.vals.data());
  }
  if (request.lengths) {
    pairs.lens = BlockCache::Take(request.key_count * sizeof(int));
    for (size_t i = 0; i < request.key_count; i++)
      pairs.lens[i] = LengthInElements(request.lengths[i], element_size);
  }
  return pairs;
}

// Sets the fields of `meta` that describe the pairs. `pull_size` is in bytes.
inline void DescribePairs(const KVPairs<char> &pairs, size_t pull_size, size_t element_size,
                          KVMeta *meta) {
  const size_t size = meta->push ? pairs.vals.size() : pull_size;
  meta->key = pairs.keys.empty() ? 0 : pairs.keys[0];
  meta->val_len = static_cast<int>(std::min<size_t>(size / element_size, INT32_MAX));
}

// Returns the `count` pairs that start at key number `first`. Their values start at byte `*offset`,
// which is advanced past them.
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

} // namespace adapter
} // namespace ps

#endif
