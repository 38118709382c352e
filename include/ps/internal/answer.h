// Passes a KVServer's answer to the C interface, which needs each key's value in the order of the
// request. If that needs the values' lengths and the answer has no `lens`, the handler is called
// again for each key, or else the request fails. "Answers" in docs/migrating.md has the rules.
#ifndef PS_INTERNAL_ANSWER_H_
#define PS_INTERNAL_ANSWER_H_

#include "ps/internal/answer_copies.h"
#include "ps/internal/transfer.h"

namespace ps {
namespace adapter {

// Thrown inside this file when an answer lacks `lens` that the worker needs. The need comes from
// the worker's call, so it is the worker's request that fails, and not Response.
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

// Returns, for each key of an answer, its position in the request. Returns an empty vector if the
// answer's keys are in the request's order.
inline std::vector<size_t> PositionsOf(const SArray<Key> &keys, const uint64_t *requested,
                                       size_t count) {
  const char *const mismatch = "Response: the answer must have the keys of its request, or none";
  Require(keys.empty() || keys.size() == count, mismatch);
  if (std::equal(keys.begin(), keys.end(), requested))
    return {};
  std::vector<std::pair<uint64_t, size_t>> given(count), wanted(count);
  for (size_t i = 0; i < count; i++) {
    given[i] = std::make_pair(keys[i], i);
    wanted[i] = std::make_pair(requested[i], i);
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

// Converts an answer's `lens` to bytes. ps-lite does not check `lens`, and programs count them in
// units of their own, so they are scaled to add up to the size of the values.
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

// Returns the length in bytes of each key's value, or an empty vector if all are equal. Throws
// LensNeeded if the worker needs lengths that are unknown. The total size alone does not give them:
// two keys with four values may have one and three.
inline std::vector<uint64_t> AnswerLengths(const ReceivedRequest &received,
                                           const KVPairs<char> &pairs, bool is_in_order,
                                           size_t element_size) {
  const pslite_request &request = *received.request;
  const size_t size = pairs.vals.size(), count = received.key_count;
  if (!pairs.lens.empty())
    return GivenLengths(pairs, count, element_size);
  if (count == 1 || size == 0)
    return {};
  const bool is_contiguous = is_in_order && !received.is_interleaved() && !received.pieces;
  // The `lens` of a push-pull is both input and output. ps-lite leaves it unchanged if the answer
  // has no `lens`.
  const bool keeps_pushed_lens = (request.operation & PSLITE_PUSH) && request.lengths &&
                                 size == request.values_size && AreEqual(request.lengths, count);
  if (!is_contiguous || (received.tag.need == RequestTag::kLengths && !keeps_pushed_lens))
    throw LensNeeded();
  if (size / element_size % count == 0)
    return {};
  std::vector<uint64_t> lengths(count);
  lengths[0] = size; // the worker only concatenates, so any split will do
  return lengths;
}

// Sends `values` as the reply. The library copies a small reply. A large one is sent in place, so
// it must stay unchanged until the library releases it.
inline pslite_status Reply(pslite_request *request, const SArray<char> &values,
                           const std::vector<uint64_t> &lengths) {
  auto answer = EmptyStruct<pslite_answer>();
  answer.values = values.data();
  answer.values_size = values.size();
  answer.lengths = AreEqual(lengths.data(), lengths.size()) ? nullptr : lengths.data();
  if (values.size() < BlockCache::kLarge)
    return pslite_reply(request, &answer);
  answer.context = new SArray<char>(values);
  answer.released = [](void *kept) { delete static_cast<SArray<char> *>(kept); };
  const pslite_status status = pslite_reply(request, &answer);
  if (status != PSLITE_OK)
    answer.released(answer.context);
  return status;
}

// Adds a partial answer to `pieces`. If it was the last one, returns true and sets `joined` to the
// complete answer.
inline bool AddPiece(AnswerPieces *pieces, const ReceivedRequest &received,
                     const KVPairs<char> &pairs, const std::vector<size_t> &positions,
                     const std::vector<uint64_t> &lengths, SArray<char> *joined) {
  const char *value = pairs.vals.data();
  for (size_t i = 0; i < received.key_count; i++) {
    const uint64_t length = lengths.empty() ? pairs.vals.size() / received.key_count : lengths[i];
    pieces->Set(received.first + (positions.empty() ? i : positions[i]), value, length);
    value += length;
  }
  pieces->has_lens = pieces->has_lens || !pairs.lens.empty();
  if (!pieces->is_complete())
    return false;
  *joined = BlockCache::Take(pieces->size());
  pieces->Join(joined->data());
  const SArray<char> &expected = pieces->expected;
  if (!expected.empty() && (expected.size() != joined->size() ||
                            memcmp(expected.data(), joined->data(), expected.size()) != 0))
    throw LensNeeded();
  return true;
}

inline bool IsOnGpu(const Session::NodeGuard &guard, const ReceivedRequest &received,
                    const SArray<char> &values) {
  return received.session->IsOnGpu(guard, PSLITE_WORKER, values.data(), values.size());
}

// Returns whether a large answer is sent from the program's own memory. The program must then leave
// that memory unchanged until the worker has the answer.
inline bool IsLent(const Session::NodeGuard &guard, const ReceivedRequest &received,
                   const SArray<char> &values) {
  return received.session->pinned.Contains(values.data(), values.size()) ||
         IsOnGpu(guard, received, values);
}

// Answers a pull, or some of its keys. Returns the status of pslite_reply, or PSLITE_PENDING while
// other keys lack an answer. If it throws, the request is still unanswered.
inline pslite_status AnswerPull(const Session::NodeGuard &guard, const ReceivedRequest &received,
                                const KVPairs<char> &pairs, size_t element_size, bool is_private) {
  const std::vector<size_t> positions =
      PositionsOf(pairs.keys, received.request->keys + received.first, received.key_count);
  const std::vector<uint64_t> lengths =
      AnswerLengths(received, pairs, positions.empty(), element_size);
  if (!received.pieces && positions.empty()) {
    const bool needs_copy = !is_private && pairs.vals.size() >= BlockCache::kLarge &&
                            !IsLent(guard, received, pairs.vals);
    return Reply(received.request,
                 needs_copy ? AnswerCopies::Make(received.request, pairs.vals) : pairs.vals,
                 lengths);
  }
  Require(!IsOnGpu(guard, received, pairs.vals),
          "Response: values on a GPU can't be rearranged or joined. Pull one key in each request");
  const auto pieces =
      received.pieces ? received.pieces : std::make_shared<AnswerPieces>(received.key_count);
  SArray<char> joined;
  if (!AddPiece(pieces.get(), received, pairs, positions, lengths, &joined))
    return PSLITE_PENDING;
  return Reply(received.request, joined, pieces->lengths());
}

// Replies to the request, unless some of its keys still lack an answer. `is_private` means that
// nobody else can reach the values, so they are sent without a copy. If `*status` is still
// PSLITE_INVALID afterwards, no reply was sent.
inline void TryAnswer(const ReceivedRequest &received, const KVPairs<char> &pairs,
                      size_t element_size, bool is_private, pslite_status *status) {
  const Session::NodeGuard guard(*received.session);
  std::unique_lock<std::mutex> lock;
  if (received.pieces)
    lock = std::unique_lock<std::mutex>(received.pieces->mutex);
  if (!guard || (received.pieces && received.pieces->is_ended))
    return;
  const bool has_values =
      (received.request->operation & PSLITE_PULL) && received.tag.need != RequestTag::kNoKeys;
  *status = has_values ? AnswerPull(guard, received, pairs, element_size, is_private)
                       : Reply(received.request, SArray<char>(), {});
  if (*status == PSLITE_PENDING)
    return;
  if (received.pieces)
    received.pieces->is_ended = *status != PSLITE_INVALID;
  Check(*status);
}

// Arranges for the handler to be called again for each key, which reveals the lengths. That is
// possible only for a pull whose handler is still running. Any other request is rejected.
inline void RepeatOrReject(Customer *customer, const ReceivedRequest &received,
                           const SArray<char> &values) {
  const Session::NodeGuard guard(*received.session);
  if (!guard || !customer->task_queue->IsCurrentThread() ||
      customer->repeatable_pull != received.request || IsOnGpu(guard, received, values))
    return received.Reject(LensNeeded().what());
  const auto pieces = std::make_shared<AnswerPieces>(received.key_count);
  pieces->expected.CopyFrom(values);
  customer->repeat_pieces = pieces;
}

// Answers a request. Even if this throws, the worker gets an answer or an error.
inline void Answer(Customer *customer, const ReceivedRequest &received, const KVPairs<char> &pairs,
                   bool is_private) {
  pslite_status status = PSLITE_INVALID;
  if (received.buffer_use)
    received.buffer_use->End();
  const std::exception_ptr failure = CatchException([&] {
    try {
      TryAnswer(received, pairs, customer->element_size, is_private, &status);
    } catch (const LensNeeded &) {
      RepeatOrReject(customer, received, pairs.vals);
    }
  });
  if (failure && status == PSLITE_INVALID)
    received.Reject(failure);
  if (failure)
    std::rethrow_exception(failure);
}

} // namespace adapter
} // namespace ps

#endif
