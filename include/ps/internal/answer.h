// A KVServer's answer on its way to the C interface, which wants each key's value in the order of
// the request. An answer whose values can't be told apart where that matters is refused.
#ifndef PS_INTERNAL_ANSWER_H_
#define PS_INTERNAL_ANSWER_H_

#include "ps/internal/copies.h"
#include "ps/internal/transfer.h"

namespace ps {
namespace face {

// Whether an answer needs `lens` depends on the worker's call. So that call fails, and not
// Response.
struct LensNeeded : std::exception {
  const char *what() const noexcept override {
    return "the answer needs `lens`, since its keys are not sorted or the worker wants their "
           "lengths, and nothing else tells where each value ends. Set `lens` in the KVPairs that "
           "the handler passes to Response";
  }
};

inline bool AreEqual(const uint64_t *lengths, size_t count) {
  return std::adjacent_find(lengths, lengths + count, std::not_equal_to<uint64_t>()) ==
         lengths + count;
}

// For each of an answer's keys, its position among those asked for; nothing if they are in order.
inline std::vector<size_t> PositionsOf(const SArray<Key> &keys, const uint64_t *asked,
                                       size_t count) {
  const char *const mismatch = "Response: the answer must have the keys of its request, or none";
  Require(keys.empty() || keys.size() == count, mismatch);
  if (std::equal(keys.begin(), keys.end(), asked))
    return {};
  std::vector<std::pair<uint64_t, size_t>> given(count), wanted(count);
  for (size_t i = 0; i < count; i++) {
    given[i] = std::make_pair(keys[i], i);
    wanted[i] = std::make_pair(asked[i], i);
  }
  std::sort(given.begin(), given.end());
  std::sort(wanted.begin(), wanted.end());
  std::vector<size_t> positions(count);
  for (size_t i = 0; i < count; i++) {
    Require(given[i].first == wanted[i].first, mismatch);
    positions[given[i].second] = wanted[i].second;
  }
  return positions;
}

// ps-lite checks no answer's `lens`, and programs count them in units of their own, so they are
// taken as the proportions of the values.
inline std::vector<uint64_t> GivenLengths(const KVPairs<char> &pairs, size_t key_count,
                                          size_t element_size) {
  Require(pairs.lens.size() == key_count,
          "Response: `lens` must be empty, or have an entry for each key");
  std::vector<uint64_t> lengths = LengthsInBytes(pairs.lens.data(), key_count, element_size);
  const uint64_t size = pairs.vals.size(), sum = Sum(lengths);
  Require(sum == size || (sum && size && size % sum == 0),
          "Response: `lens` don't add up to the number of values");
  for (size_t i = 0; sum && sum != size && i < key_count; i++)
    lengths[i] *= size / sum;
  return lengths;
}

// Each key's bytes, or nothing if all have as many. The size of an answer without `lens` proves
// nothing: two keys with four values may have one and three.
inline std::vector<uint64_t> AnswerLengths(const Debt &debt, const KVPairs<char> &pairs,
                                           bool is_in_order, size_t element_size) {
  const pslite_request &request = *debt.request;
  const size_t size = pairs.vals.size(), count = debt.key_count;
  if (!pairs.lens.empty())
    return GivenLengths(pairs, count, element_size);
  if (count == 1 || size == 0)
    return {};
  const bool goes_in_a_row = is_in_order && !debt.is_interleaved() && !debt.pieces;
  // A push-pull's `lens` is also its input, which ps-lite leaves alone if the answer has none.
  const bool keeps_pushed_lens = (request.operation & PSLITE_PUSH) && request.lengths &&
                                 size == request.values_size && AreEqual(request.lengths, count);
  if (!goes_in_a_row || (debt.stamp.need == Stamp::kLengths && !keeps_pushed_lens))
    throw LensNeeded();
  if (size / element_size % count == 0)
    return {};
  std::vector<uint64_t> lengths(count);
  lengths[0] = size; // the worker only puts these values in a row
  return lengths;
}

// Gives the library `values`, which it copies if they are few. Others must stay unchanged.
inline pslite_status Reply(pslite_request *request, const SArray<char> &values,
                           const std::vector<uint64_t> &lengths) {
  auto answer = Blank<pslite_answer>();
  answer.values = values.data();
  answer.values_size = values.size();
  answer.lengths = AreEqual(lengths.data(), lengths.size()) ? nullptr : lengths.data();
  if (values.size() < Blocks::kLarge)
    return pslite_reply(request, &answer);
  answer.context = new SArray<char>(values);
  answer.released = [](void *lent) { delete static_cast<SArray<char> *>(lent); };
  const pslite_status status = pslite_reply(request, &answer);
  if (status != PSLITE_OK)
    answer.released(answer.context);
  return status;
}

// Adds an answer to the pieces. Returns true, with the whole in `joined`, if it was the last.
inline bool AddPiece(Pieces *pieces, const Debt &debt, const KVPairs<char> &pairs,
                     const std::vector<size_t> &positions, const std::vector<uint64_t> &lengths,
                     SArray<char> *joined) {
  const char *value = pairs.vals.data();
  for (size_t i = 0; i < debt.key_count; i++) {
    const uint64_t length = lengths.empty() ? pairs.vals.size() / debt.key_count : lengths[i];
    pieces->Set(debt.first + (positions.empty() ? i : positions[i]), value, length);
    value += length;
  }
  pieces->has_lens = pieces->has_lens || !pairs.lens.empty();
  if (!pieces->is_whole())
    return false;
  *joined = Blocks::Take(pieces->size());
  pieces->Join(joined->data());
  const SArray<char> &expected = pieces->expected;
  if (!expected.empty() && (expected.size() != joined->size() ||
                            memcmp(expected.data(), joined->data(), expected.size()) != 0))
    throw LensNeeded();
  return true;
}

// Returns pslite_reply's status, or PSLITE_PENDING while pieces are missing. If it throws, the
// request is unanswered.
inline pslite_status AnswerPull(const Debt &debt, const KVPairs<char> &pairs, size_t element_size,
                                bool is_private) {
  const std::vector<size_t> positions =
      PositionsOf(pairs.keys, debt.request->keys + debt.first, debt.key_count);
  const std::vector<uint64_t> lengths = AnswerLengths(debt, pairs, positions.empty(), element_size);
  if (!debt.pieces && positions.empty()) {
    const bool needs_copy = !is_private && pairs.vals.size() >= Blocks::kLarge;
    return Reply(debt.request, needs_copy ? Copies::Make(debt.request, pairs.vals) : pairs.vals,
                 lengths);
  }
  const auto pieces = debt.pieces ? debt.pieces : std::make_shared<Pieces>(debt.key_count);
  SArray<char> joined;
  if (!AddPiece(pieces.get(), debt, pairs, positions, lengths, &joined))
    return PSLITE_PENDING;
  return Reply(debt.request, joined, pieces->lengths());
}

// Ends the request, unless pieces are missing. With `is_private`, nobody else can reach the values,
// and they are sent from where they lie. The request is open while `*status` is INVALID.
inline void TryAnswer(const Debt &debt, const KVPairs<char> &pairs, size_t element_size,
                      bool is_private, pslite_status *status) {
  const Session::Use use(*debt.session);
  std::unique_lock<std::mutex> lock;
  if (debt.pieces)
    lock = std::unique_lock<std::mutex>(debt.pieces->mutex);
  if (!use || (debt.pieces && debt.pieces->is_over))
    return;
  const bool has_values =
      (debt.request->operation & PSLITE_PULL) && debt.stamp.need != Stamp::kNoKeys;
  *status = has_values ? AnswerPull(debt, pairs, element_size, is_private)
                       : Reply(debt.request, SArray<char>(), {});
  if (*status == PSLITE_PENDING)
    return;
  if (debt.pieces)
    debt.pieces->is_over = *status != PSLITE_INVALID;
  Check(*status);
}

// Has the handler asked again, key by key, where it can be. Otherwise the request fails.
inline void LearnLengths(Customer *customer, const Debt &debt, const SArray<char> &values) {
  if (!customer->mailbox->IsCurrent() || customer->repeatable != debt.request)
    return debt.Reject(LensNeeded().what());
  const auto pieces = std::make_shared<Pieces>(debt.key_count);
  pieces->expected.CopyFrom(values);
  customer->repetition = pieces;
}

// Whatever it throws, the worker gets an answer or an error.
inline void Answer(Customer *customer, const Debt &debt, const KVPairs<char> &pairs,
                   bool is_private) {
  pslite_status status = PSLITE_INVALID;
  const std::exception_ptr failure = Attempt([&] {
    try {
      TryAnswer(debt, pairs, customer->element_size, is_private, &status);
    } catch (const LensNeeded &) {
      LearnLengths(customer, debt, pairs.vals);
    }
  });
  if (failure && status == PSLITE_INVALID)
    debt.Reject(failure);
  if (failure)
    std::rethrow_exception(failure);
}

} // namespace face
} // namespace ps

#endif
