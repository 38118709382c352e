// A KVServer's answer on its way to the C interface.
#ifndef PS_INTERNAL_ANSWER_H_
#define PS_INTERNAL_ANSWER_H_

#include "ps/internal/transfer.h"

namespace ps {
namespace face {

// Each key's bytes, or nothing if all have as many. ps-lite checks no answer's `lens`, and programs
// count them in units of their own, so they are taken as the proportions of the values.
inline std::vector<uint64_t> AnswerLengths(const KVPairs<char> &pairs, size_t key_count,
                                           size_t element_size) {
  const size_t size = pairs.vals.size();
  Require(pairs.keys.empty() || pairs.keys.size() == key_count,
          "Response: the answer must have the keys of its request");
  Require(pairs.lens.empty() || pairs.lens.size() == key_count,
          "Response: `lens` must be empty, or have an entry for each key");
  std::vector<uint64_t> lengths =
      LengthsInBytes(pairs.lens.data(), pairs.lens.size(), element_size);
  if (lengths.empty()) {
    if (size / element_size % key_count) {
      lengths.resize(key_count);
      lengths[0] = size;
    }
    return lengths;
  }
  const uint64_t sum = Sum(lengths);
  Require(sum == size || (sum && size && size % sum == 0),
          "Response: `lens` don't add up to the number of values");
  for (size_t i = 0; sum && sum != size && i < key_count; i++)
    lengths[i] *= size / sum;
  return lengths;
}

// Large values are sent from where they lie, and a reference keeps them there meanwhile.
inline void Answer(const Debt &debt, const KVPairs<char> &pairs, size_t element_size) {
  const Session::Use use(*debt.session);
  if (!use)
    return;
  auto answer = Blank<pslite_answer>();
  std::vector<uint64_t> lengths;
  std::unique_ptr<SArray<char>> lent;
  pslite_status status = PSLITE_INVALID;
  const std::exception_ptr failure = Attempt([&] {
    if ((debt.request->operation & PSLITE_PULL) && !debt.stamp.keyless) {
      lengths = AnswerLengths(pairs, debt.request->key_count, element_size);
      answer.values = pairs.vals.data();
      answer.values_size = pairs.vals.size();
      answer.lengths = lengths.empty() ? nullptr : lengths.data();
    }
    if (answer.values_size >= Blocks::kLarge) {
      lent.reset(new SArray<char>(pairs.vals));
      answer.context = lent.get();
      answer.released = [](void *values) { delete static_cast<SArray<char> *>(values); };
    }
    status = pslite_reply(debt.request, &answer);
    Check(status);
    answer.context = lent.release();
  });
  if (failure && status == PSLITE_INVALID)
    debt.Reject(TextOf(failure));
  if (failure)
    std::rethrow_exception(failure);
}

} // namespace face
} // namespace ps

#endif
