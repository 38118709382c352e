// Calls a KVServer's handler for a request, on that server's thread. The handler normally gets the
// whole request. It gets one key at a time if the worker needs each value's length, which an answer
// without `lens` does not give.
#ifndef PS_INTERNAL_HANDLER_CALLS_H_
#define PS_INTERNAL_HANDLER_CALLS_H_

#include "ps/internal/customer.h"
#include "ps/internal/request_arrays.h"

namespace ps {
namespace adapter {

// Returns whether the handler must be called once for each key. This is decided before the handler
// runs, because a push must not be applied twice.
inline bool NeedsCallPerKey(const Customer &customer, const ReceivedRequest &received) {
  return (received.request->operation & PSLITE_PULL) && received.key_count > 1 &&
         received.is_interleaved() && !customer.always_gives_lens;
}

// Calls the handler once for each key, since an answer for one key needs no `lens`. If the handler
// gives `lens` anyway, it gets all the remaining keys in one call.
inline void CallHandlerPerKey(Customer &customer, ReceivedRequest received, KVMeta meta,
                              const KVPairs<char> &pairs) {
  const size_t warning_key_count = 1000;
  const size_t pull_size = static_cast<size_t>(meta.val_len) * customer.element_size;
  size_t offset = 0;
  received.may_share_tag = true;
  for (; received.first < pairs.keys.size(); received.first += received.key_count) {
    {
      const std::lock_guard<std::mutex> lock(received.pieces->mutex);
      if (received.pieces->is_ended)
        return;
      received.key_count = received.pieces->has_lens ? pairs.keys.size() - received.first : 1;
    }
    if (received.first == warning_key_count && !customer.has_warned_of_calls.exchange(true))
      Warn(
          "a handler is called for one key at a time, which is slow",
          "its answers have no `lens`, and a worker needs each value's length. Set `lens` in them");
    received.first_key = pairs.keys[received.first];
    customer.RunHandler(received, [&](uint64_t serial) {
      meta.serial = serial;
      const KVPairs<char> segment =
          SegmentOf(pairs, received.first, received.key_count, customer.element_size, &offset);
      DescribePairs(segment, pull_size / pairs.keys.size() * received.key_count,
                    customer.element_size, &meta);
      customer.on_request(meta, segment);
    });
  }
}

// Repeats a pull, one key at a time. The keys are read from the request again, because the handler
// may have changed its copy.
inline void RepeatPerKey(Customer &customer, ReceivedRequest received, const KVMeta &meta) {
  received.pieces.swap(customer.repeat_pieces);
  KVPairs<char> pairs;
  const std::exception_ptr thrown = CatchException([&] {
    const Session::NodeGuard guard(*received.session);
    if (guard)
      pairs = PairsOf(*received.request, SArray<char>(), customer.element_size);
  });
  if (thrown)
    received.Reject(thrown);
  else
    CallHandlerPerKey(customer, received, meta, pairs);
}

inline void CallHandler(Customer &customer, const ReceivedRequest &received, KVMeta meta,
                        const KVPairs<char> &pairs) {
  if (received.pieces)
    return CallHandlerPerKey(customer, received, meta, pairs);
  customer.repeatable_pull = meta.push ? nullptr : received.request;
  customer.RunHandler(received, [&](uint64_t serial) {
    meta.serial = serial;
    if (received.buffer_use)
      customer.on_request(meta, received.buffer_use->Fill(pairs));
    else
      customer.on_request(meta, pairs);
  });
  customer.repeatable_pull = nullptr;
  if (customer.repeat_pieces)
    RepeatPerKey(customer, received, meta);
}

} // namespace adapter
} // namespace ps

#endif
