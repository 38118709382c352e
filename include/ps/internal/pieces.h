// The answer to a request whose keys are answered in pieces, or in another order than the worker's.
#ifndef PS_INTERNAL_PIECES_H_
#define PS_INTERNAL_PIECES_H_

#include "ps/internal/message.h"

namespace ps {
namespace face {

// Any thread may use it, while it holds `mutex`.
class Pieces {
public:
  explicit Pieces(size_t key_count) : starts_(key_count), lengths_(key_count), absent_(key_count) {}

  // Copies the value of the request's key at `position`. Each position is set once.
  void Set(size_t position, const char *value, uint64_t length) {
    starts_[position] = bytes_.size();
    lengths_[position] = length;
    bytes_.insert(bytes_.end(), value, value + length);
    absent_--;
  }

  bool is_whole() const {
    return absent_ == 0;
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
  bool is_over = false;  // the request has been answered or rejected, and is gone
  bool has_lens = false; // a piece has come with `lens`
  SArray<char> expected; // the handler's answer for all keys, if this repeats it

private:
  std::vector<char> bytes_;
  std::vector<uint64_t> starts_, lengths_;
  size_t absent_;
};

} // namespace face
} // namespace ps

#endif
