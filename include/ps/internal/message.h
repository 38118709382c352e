// What travels between nodes, as a program sees it, and the ids of those nodes.
#ifndef PS_INTERNAL_MESSAGE_H_
#define PS_INTERNAL_MESSAGE_H_

#include "ps/base.h"
#include "ps/sarray.h"
#include "pslite/node.h"

namespace ps {

// The values lie back to back in the keys' order. `lens` counts each one's elements; if it is
// empty, a push's values are equally long.
template <typename Val> struct KVPairs {
  SArray<Key> keys;
  SArray<Val> vals;
  SArray<int> lens;
  int priority = 0;
};

// A push or a pull at its server. Keep a copy in order to answer it later.
struct KVMeta {
  int cmd;
  bool push;
  bool pull;
  int sender;    // a node's id
  int timestamp; // what the sender's call returned
  int customer_id;
  uint64_t serial; // tells apart requests that agree in the rest
};

// A request or a response of a SimpleApp.
struct SimpleData {
  int head;
  std::string body;
  int sender; // a node's id
  int timestamp;
  int customer_id;
  uint64_t serial;
};

struct Node {
  enum Role { SERVER, WORKER, SCHEDULER };

  std::string ShortDebugString() const {
    return std::string(1, "SWH"[role]) + '[' + std::to_string(id) + ']';
  }
  std::string DebugString() const {
    return ShortDebugString() + " on " + hostname + (is_recovery ? ", a replacement" : "");
  }

  Role role = WORKER;
  int id = 0;
  std::string hostname;
  bool is_recovery = false;
};

namespace face {

static_assert(kScheduler == PSLITE_SCHEDULER && kServerGroup == PSLITE_SERVER &&
                  kWorkerGroup == PSLITE_WORKER,
              "a group's id is its set of roles");

constexpr int kEveryone = kScheduler + kServerGroup + kWorkerGroup;
constexpr int kFirstID = 8;

inline int IDOf(unsigned role, int rank) {
  return role == PSLITE_SCHEDULER ? kScheduler : kFirstID + 2 * rank + (role == PSLITE_WORKER);
}

inline int RankOf(int id) {
  return id < kFirstID ? 0 : (id - kFirstID) / 2;
}

inline unsigned RolesOf(int id) {
  return static_cast<unsigned>(id < kFirstID ? id : id % 2 ? kWorkerGroup : kServerGroup);
}

// The same pairs, with their values viewed as another type.
template <typename To, typename From> KVPairs<To> Cast(const KVPairs<From> &from) {
  KVPairs<To> to;
  to.keys = from.keys;
  to.vals = from.vals;
  to.lens = from.lens;
  to.priority = from.priority;
  return to;
}

// Travels with every request: as the tag of a push or a pull, and in front of a command's body.
struct Stamp {
  // What the worker needs of one server's answer.
  enum Need : unsigned {
    kEachValue, // its keys may alternate with another answer's, so each value has its own place
    kLengths,   // its values go in a row, and the caller wants their lengths
    kOrder,     // its values go in a row
    kNoKeys     // a slicer sent it with no keys, and its one key means nothing
  };
  enum { kMaxTimestamp = (1 << 30) - 1 };

  int timestamp;
  int customer_id;
  Need need;

  uint64_t Pack() const {
    return uint64_t{need} << 62 | static_cast<uint64_t>(timestamp) << 32 |
           static_cast<uint32_t>(customer_id);
  }
  static Stamp Unpack(uint64_t tag) {
    return {static_cast<int>(tag >> 32 & kMaxTimestamp),
            static_cast<int>(static_cast<uint32_t>(tag)), static_cast<Need>(tag >> 62)};
  }
};

} // namespace face
} // namespace ps

#endif
