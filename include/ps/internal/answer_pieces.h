// Collects the values of an answer that comes in several pieces, or in another order than the
// request's keys, and joins them in the request's order.
#ifndef PS_INTERNAL_ANSWER_PIECES_H_
#define PS_INTERNAL_ANSWER_PIECES_H_

#include "ps/internal/message.h"

namespace ps {
namespace adapter {

// If several threads share the object, each must hold `mutex` while it uses it.
class AnswerPieces {
public:
  explicit AnswerPieces(size_t key_count)
      : starts_(key_count), lengths_(key_count), missing_count_(key_count) {}

  // Copies the value of the request's key at `position`. Each position is set once.
  void Set(size_t position, const char *value, uint64_t length) {
    starts_[position] = bytes_.size();
    lengths_[position] = length;
    bytes_.insert(bytes_.end(), value, value + length);
    missing_count_--;
  }

  bool is_complete() const {
    return missing_count_ == 0;
  }
  size_t size() const {
    return bytes_.size();
  }
  const std::vector<uint64_t> &lengths() const {
    return lengths_;
  }

  // Writes size() bytes, in the order of the request's keys.
  void Join(char *out) const {
    for (size_t i = 0; i < starts_.size(); i++)
      out = std::copy_n(bytes_.data() + starts_[i], lengths_[i], out);
  }

  std::mutex mutex;
  bool is_ended = false; // the request is answered or rejected, and freed
  bool has_lens = false; // at least one piece had `lens`
  SArray<char> expected; // for a repeated pull: the first answer, which must match

private:
  std::vector<char> bytes_;
  std::vector<uint64_t> starts_, lengths_;
  size_t missing_count_;
};

} // namespace adapter
} // namespace ps

#endif
