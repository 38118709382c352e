// The 64 bits that carry ps-lite's timestamp and customer id to the receiver. They are the `tag` of
// a push or a pull, and the first bytes of a command's body.
#ifndef PS_INTERNAL_REQUEST_TAG_H_
#define PS_INTERNAL_REQUEST_TAG_H_

#include <cstdint>

namespace ps {
namespace adapter {

struct RequestTag {
  // What the worker needs of one server's answer.
  enum Need : unsigned {
    kEachValue, // each value's place, since two servers' keys may alternate
    kLengths,   // the values in order, and their lengths
    kOrder,     // only the values in order
    kNoKeys     // nothing: a slicer gave no keys, and the one key is a filler
  };
  enum { kMaxTimestamp = (1 << 30) - 1 };

  int timestamp;
  int customer_id;
  Need need;

  uint64_t Pack() const {
    return uint64_t{need} << 62 | static_cast<uint64_t>(timestamp) << 32 |
           static_cast<uint32_t>(customer_id);
  }
  static RequestTag Unpack(uint64_t tag) {
    return {static_cast<int>(tag >> 32 & kMaxTimestamp),
            static_cast<int>(static_cast<uint32_t>(tag)), static_cast<Need>(tag >> 62)};
  }
};

} // namespace adapter
} // namespace ps

#endif
