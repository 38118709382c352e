#ifndef PS_RANGE_H_
#define PS_RANGE_H_

#include "ps/internal/utils.h"

namespace ps {

// The numbers from begin() up to, but without, end().
class Range {
public:
  Range() = default;
  Range(uint64_t begin, uint64_t end) : first_(begin), limit_(end) {}

  uint64_t begin() const {
    return first_;
  }
  uint64_t end() const {
    return limit_;
  }
  uint64_t size() const {
    return limit_ - first_;
  }

private:
  uint64_t first_ = 0;
  uint64_t limit_ = 0;
};

} // namespace ps

#endif
