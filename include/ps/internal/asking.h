// Puts a request to a KVServer's handler, on that server's thread: whole where it can, and key by
// key where the worker needs lengths that an answer without `lens` wouldn't tell.
#ifndef PS_INTERNAL_ASKING_H_
#define PS_INTERNAL_ASKING_H_

#include "ps/internal/arrival.h"
#include "ps/internal/customer.h"

namespace ps {
namespace face {

// This is decided before the handler runs, since a push can't be put to it a second time.
inline bool GoesKeyByKey(const Customer &customer, const Debt &debt) {
  return (debt.request->operation & PSLITE_PULL) && debt.key_count > 1 && debt.is_interleaved() &&
         !customer.always_gives_lens;
}

// An answer for one key needs no `lens`. A handler that gives them anyway gets the rest at once.
inline void AskKeyByKey(Customer &customer, Debt debt, KVMeta meta, const KVPairs<char> &pairs) {
  const size_t many = 1000;
  size_t offset = 0;
  debt.has_siblings = true;
  for (; debt.first < pairs.keys.size(); debt.first += debt.key_count) {
    {
      const std::lock_guard<std::mutex> lock(debt.pieces->mutex);
      if (debt.pieces->is_over)
        return;
      debt.key_count = debt.pieces->has_lens ? pairs.keys.size() - debt.first : 1;
    }
    if (debt.first == many && !customer.has_warned_of_calls.exchange(true))
      Warn(
          "a handler is called for one key at a time, which is slow",
          "its answers have no `lens`, and a worker needs each value's length. Set `lens` in them");
    debt.first_key = pairs.keys[debt.first];
    customer.Ask(debt, [&](uint64_t serial) {
      meta.serial = serial;
      customer.on_request(
          meta, SegmentOf(pairs, debt.first, debt.key_count, customer.element_size, &offset));
    });
  }
}

// With keys as they came, since the handler may have changed its own.
inline void AskAgain(Customer &customer, Debt debt, const KVMeta &meta) {
  debt.pieces.swap(customer.repetition);
  KVPairs<char> pairs;
  const std::exception_ptr thrown = Attempt([&] {
    const Session::Use use(*debt.session);
    if (use)
      pairs = PairsOf(*debt.request, SArray<char>(), customer.element_size);
  });
  if (thrown)
    debt.Reject(thrown);
  else
    AskKeyByKey(customer, debt, meta, pairs);
}

inline void AskHandler(Customer &customer, const Debt &debt, KVMeta meta,
                       const KVPairs<char> &pairs) {
  if (debt.pieces)
    return AskKeyByKey(customer, debt, meta, pairs);
  customer.repeatable = meta.push ? nullptr : debt.request;
  customer.Ask(debt, [&](uint64_t serial) {
    meta.serial = serial;
    customer.on_request(meta, pairs);
  });
  customer.repeatable = nullptr;
  if (customer.repetition)
    AskAgain(customer, debt, meta);
}

} // namespace face
} // namespace ps

#endif
