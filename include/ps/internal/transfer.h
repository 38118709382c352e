// One push or pull of a KVWorker, with its values as bytes. A Transfer sends the request through
// the C interface, and puts the answer into the caller's arrays.
#ifndef PS_INTERNAL_TRANSFER_H_
#define PS_INTERNAL_TRANSFER_H_

#include "ps/internal/answer_pieces.h"
#include "ps/internal/customer.h"
#include "ps/internal/request_arrays.h"

namespace ps {
namespace adapter {

// The caller's arrays that receive a pull's answer.
struct Destination {
  // If `values` is empty now, it is resized when the answer arrives.
  template <typename Values, typename Lens> static Destination Of(Values *values, Lens *lens) {
    Require(values != nullptr, "a pull's array of values is null");
    Destination to;
    to.address = reinterpret_cast<char *>(values->data());
    to.size = values->size() * sizeof *values->data();
    to.resize = [values](size_t count) {
      values->resize(count);
      return reinterpret_cast<char *>(values->data());
    };
    if (lens) {
      to.given_lens = lens->data();
      to.given_lens_count = lens->size();
      to.resize_lens = [lens](size_t count) {
        lens->resize(count);
        return lens->data();
      };
    }
    return to;
  }

  char *address = nullptr;
  size_t size = 0;
  std::function<char *(size_t)> resize;
  int *given_lens = nullptr;
  size_t given_lens_count = 0;
  std::function<int *(size_t)> resize_lens; // empty if the caller passed no `lens`
  // ZPull and ZPushPull set these, which keep the elements alive. So the caller may destroy an
  // SArray that is not empty. The answer is written straight into the array if the lengths of its
  // values are known in advance, or if it comes from one server.
  std::shared_ptr<void> in_place, kept_lens;
};

inline std::vector<uint64_t> LengthsInBytes(const int *lens, size_t count, size_t element_size) {
  Require(std::all_of(lens, lens + count, [](int length) { return length >= 0; }),
          "`lens` holds a negative length");
  std::vector<uint64_t> lengths(lens, lens + count);
  for (uint64_t &length : lengths)
    length *= element_size;
  return lengths;
}

inline uint64_t Sum(const std::vector<uint64_t> &lengths) {
  return std::accumulate(lengths.begin(), lengths.end(), uint64_t{0});
}

class Transfer : public SentRequest {
public:
  // `operation` has the bits PSLITE_PUSH and PSLITE_PULL.
  Transfer(unsigned operation, int command, int priority, size_t element_size,
           const std::string *type_name, const SArray<Key> &keys, Destination to)
      : operation_(operation), command_(command), priority_(priority), element_size_(element_size),
        type_name_(type_name), keys_(keys), to_(std::move(to)) {
    Require(!to_.given_lens_count || to_.given_lens_count == keys_.size(),
            "a pull's `lens` must be empty, or have an entry for each key");
  }

  // Adds one part of the request: a slicer's slice for `server`, or all the pairs if `server` is
  // Session::kByRange.
  template <typename Val>
  void AddPart(int server, const SArray<Key> &keys, const SArray<Val> &values,
               const SArray<int> &lens) {
    Require(lens.empty() || lens.size() == keys.size(),
            "`lens` must be empty, or have an entry for each key");
    parts_.emplace_back();
    Part &part = parts_.back();
    part.transfer = this;
    part.server = server;
    part.keys = keys;
    part.values = values;
    part.lengths = LengthsInBytes(lens.data(), lens.size(), element_size_);
    if (sizeof(Key) != sizeof(uint64_t))
      part.wide_keys.assign(keys.begin(), keys.end());
    if (server != Session::kByRange && keys.empty())
      part.wide_keys.push_back(0);
  }

  // Sends all parts, and returns the request's timestamp. If it throws, nothing was sent.
  static int Send(const std::shared_ptr<Transfer> &self, const Customer &customer) {
    const Session::NodeGuard guard(*self->session);
    self->ends_on_customer_thread = self->callback != nullptr;
    if (self->ends_on_customer_thread)
      customer.task_queue->Start();
    if (self->operation_ & PSLITE_PULL)
      self->is_contiguous_ = self->is_sliced() ? self->OrderSlices() : self->RangesAreContiguous();
    Require(!self->is_sliced() ||
                !self->session->IsOnGpu(guard, PSLITE_SERVER, self->to_.address, self->to_.size),
            "a worker with its own slicer can't pull into GPU memory. Pull into host memory, or "
            "choose each key from its server's range");
    self->unfinished_ = self->parts_.size() + 1;
    customer.sent_requests->Add(self);
    for (Part &part : self->parts_) {
      const std::exception_ptr failure =
          CatchException([&] { self->Issue(guard, customer, part); });
      if (failure && &part == self->parts_.data()) {
        customer.sent_requests->Remove(self.get());
        std::rethrow_exception(failure);
      }
      if (failure)
        self->EndPart(failure);
    }
    self->EndPart(nullptr);
    return self->timestamp;
  }

  void Release() override {
    parts_.clear();
    keys_.clear();
    to_ = Destination();
  }

  int customer_number = 0; // the customer id as it is sent, which may include DeviceFields

private:
  struct Part {
    Transfer *transfer;
    int server;
    SArray<Key> keys;
    SArray<char> values;
    std::vector<uint64_t> wide_keys, lengths, out_lengths;
    bool has_known_lengths;
    size_t position;          // index of the slice's first key, if the slices are contiguous
    std::vector<char> answer; // used only for a slice
  };

  bool is_sliced() const {
    return parts_.empty() || parts_[0].server != Session::kByRange;
  }

  bool accepts_shorter_answer() const {
    return session->follows_fork();
  }

  // Returns whether each server's keys are adjacent in the request, so that its answer can be
  // stored as one block.
  bool RangesAreContiguous() const {
    const int server_count = session->count(PSLITE_SERVER);
    if (server_count == 1 || std::is_sorted(keys_.begin(), keys_.end()))
      return true;
    std::vector<bool> has_block(static_cast<size_t>(server_count));
    size_t previous = SIZE_MAX;
    for (const Key key : keys_) {
      const auto server = static_cast<size_t>(Session::ByRange()(nullptr, key, server_count));
      if (server != previous && has_block[server])
        return false;
      has_block[server] = true;
      previous = server;
    }
    return true;
  }

  // Returns whether each slice is a block of adjacent keys of the request. If so, it also sets each
  // slice's position.
  bool OrderSlices() {
    std::vector<Part *> unplaced;
    for (Part &part : parts_)
      if (!part.keys.empty())
        unplaced.push_back(&part);
    size_t position = 0;
    while (!unplaced.empty()) {
      const auto next = std::find_if(unplaced.begin(), unplaced.end(), [&](const Part *part) {
        const SArray<Key> &slice = part->keys;
        return slice.size() <= keys_.size() - position &&
               std::equal(slice.begin(), slice.end(), keys_.begin() + position);
      });
      if (next == unplaced.end())
        return false;
      (*next)->position = position;
      position += (*next)->keys.size();
      unplaced.erase(next);
    }
    return position == keys_.size();
  }

  RequestTag::Need NeedOf(const Part &part) const {
    if (!is_contiguous_ || session->has_threads())
      return RequestTag::kEachValue;
    return to_.resize_lens && !part.has_known_lengths ? RequestTag::kLengths : RequestTag::kOrder;
  }

  void Issue(const Session::NodeGuard &guard, const Customer &customer, Part &part) {
    const bool keyless = part.server != Session::kByRange && part.keys.empty();
    auto transfer = EmptyStruct<pslite_transfer>();
    transfer.keys = part.wide_keys.empty() ? reinterpret_cast<const uint64_t *>(part.keys.data())
                                           : part.wide_keys.data();
    transfer.key_count = keyless ? 1 : part.keys.size();
    transfer.values = part.values.data();
    transfer.values_size = keyless ? 0 : part.values.size();
    transfer.lengths = part.lengths.empty() ? nullptr : part.lengths.data();
    Require(transfer.lengths || !transfer.key_count ||
                transfer.values_size / element_size_ % transfer.key_count == 0,
            "the number of values is no multiple of the number of keys. Give `lens` for values "
            "that differ");
    if ((operation_ & PSLITE_PULL) && part.server == Session::kByRange && to_.size)
      SetDestination(part, &transfer);
    transfer.command = command_;
    transfer.priority = priority_;
    transfer.tag =
        RequestTag{timestamp, customer_number, keyless ? RequestTag::kNoKeys : NeedOf(part)}.Pack();
    transfer.callback = OnEnd;
    transfer.context = &part;
    const auto call = operation_ == PSLITE_PUSH   ? pslite_push
                      : operation_ == PSLITE_PULL ? pslite_pull
                                                  : pslite_push_pull;
    Check(call(session->WorkerFor(guard, customer.request_app(), part.server, *type_name_),
               &transfer, !ends_on_customer_thread && &part == &parts_.back() ? &ticket : nullptr));
  }

  // Tells the library where the answer goes. If the lengths are not known in advance, the library
  // has to copy the answers of several servers together.
  void SetDestination(Part &part, pslite_transfer *transfer) const {
    const size_t count = keys_.size();
    transfer->out = to_.address;
    transfer->out_size = to_.size;
    if (accepts_shorter_answer()) {
      part.has_known_lengths = false;
    } else if (to_.in_place && to_.resize_lens) {
      part.out_lengths.assign(to_.given_lens, to_.given_lens + to_.given_lens_count);
      for (uint64_t &length : part.out_lengths)
        length *= element_size_;
      part.has_known_lengths = Sum(part.out_lengths) == to_.size;
      transfer->out_lengths = part.has_known_lengths ? part.out_lengths.data() : nullptr;
    } else {
      part.has_known_lengths = to_.in_place && count && to_.size / element_size_ % count == 0;
    }
    if (!part.has_known_lengths) {
      part.out_lengths.resize(std::max<size_t>(count, 1));
      transfer->found_lengths = part.out_lengths.data();
    }
  }

  static void OnEnd(void *context, pslite_ticket *ticket, pslite_status status) {
    Part &part = *static_cast<Part *>(context);
    part.transfer->EndPart(CatchException([&] {
      Check(status);
      if ((part.transfer->operation_ & PSLITE_PULL) && !part.has_known_lengths)
        part.transfer->Receive(part, ticket);
    }));
  }

  void Receive(Part &part, pslite_ticket *answered) {
    const void *values = nullptr;
    size_t size = 0;
    const uint64_t *lengths = nullptr;
    Check(pslite_get_pulled(answered, &values, &size, &lengths));
    const char *bytes = static_cast<const char *>(values);
    if (part.server == Session::kByRange) {
      char *out = PrepareDestination(size, lengths);
      if (out != bytes)
        std::copy_n(bytes, size, out);
    } else {
      part.answer.assign(bytes, bytes + size);
      part.out_lengths.assign(lengths, lengths + part.keys.size());
    }
  }

  // Checks the answer's size, fills the caller's `lens`, and returns the address for the values.
  char *PrepareDestination(size_t size, const uint64_t *lengths) const {
    const bool fits =
        !to_.size || size == to_.size || (size < to_.size && accepts_shorter_answer());
    if (!fits || size % element_size_)
      throw Failure(PSLITE_WRONG_SIZE,
                    "a pull failed: the answer has " + std::to_string(size) +
                        " bytes, but the array has " + std::to_string(to_.size / element_size_) +
                        " elements of " + std::to_string(element_size_) +
                        ". Give an array of the answer's size and type, or an empty one");
    int *lens = to_.given_lens_count ? to_.given_lens
                : to_.resize_lens    ? to_.resize_lens(keys_.size())
                                     : nullptr;
    for (size_t i = 0; lens && i < keys_.size(); i++) {
      const int length = LengthInElements(lengths[i], element_size_);
      if (lens[i] != length) // other requests may be reading the same `lens`
        lens[i] = length;
    }
    return to_.size ? to_.address : to_.resize(size / element_size_);
  }

  // Puts the slices' answers in the order of the caller's keys.
  void JoinSlices() const {
    if (!is_contiguous_)
      return JoinByKey();
    AnswerPieces pieces(keys_.size());
    for (const Part &part : parts_) {
      const char *value = part.answer.data();
      for (size_t i = 0; i < part.out_lengths.size(); value += part.out_lengths[i++])
        pieces.Set(part.position + i, value, part.out_lengths[i]);
    }
    pieces.Join(PrepareDestination(pieces.size(), pieces.lengths().data()));
  }

  // Joins the slices' answers by looking up each key. The occurrences of a repeated key get its
  // answers in order. If it has too few answers, the last one is used again.
  void JoinByKey() const {
    using Value = std::pair<const char *, uint64_t>;
    std::unordered_map<Key, std::pair<size_t, std::vector<Value>>> answers;
    for (const Part &part : parts_) {
      const char *value = part.answer.data();
      for (size_t i = 0; i < part.out_lengths.size(); value += part.out_lengths[i++])
        answers[part.keys[i]].second.emplace_back(value, part.out_lengths[i]);
    }
    AnswerPieces pieces(keys_.size());
    for (size_t i = 0; i < keys_.size(); i++) {
      const auto found = answers.find(keys_[i]);
      Require(found != answers.end(), "a pull failed: the slicer left out one of its keys");
      const std::vector<Value> &values = found->second.second;
      const Value &value = values[std::min(found->second.first++, values.size() - 1)];
      pieces.Set(i, value.first, value.second);
    }
    pieces.Join(PrepareDestination(pieces.size(), pieces.lengths().data()));
  }

  void EndPart(const std::exception_ptr &thrown) {
    SetFailure(thrown);
    if (--unfinished_)
      return;
    if (!failure && is_sliced() && (operation_ & PSLITE_PULL))
      SetFailure(CatchException([this] { JoinSlices(); }));
    SentRequestTable::End(this);
  }

  const unsigned operation_;
  const int command_, priority_;
  const size_t element_size_;
  const std::string *const type_name_;
  SArray<Key> keys_;
  Destination to_;
  std::vector<Part> parts_;
  bool is_contiguous_ = true;         // each server's answer is one block of the whole
  std::atomic<size_t> unfinished_{0}; // one for each part, and one until Send returns
};

} // namespace adapter
} // namespace ps

#endif
