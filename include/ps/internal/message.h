// ps-lite's structs for requests, responses and nodes, as a program sees them.
#ifndef PS_INTERNAL_MESSAGE_H_
#define PS_INTERNAL_MESSAGE_H_

#include "ps/base.h"
#include "ps/sarray.h"

namespace ps {

// Keys with their values. The values are concatenated in the order of the keys. `lens` has the
// number of elements of each value. If it is empty in a push, all values have the same length.
template <typename Val> struct KVPairs {
  SArray<Key> keys;
  SArray<Val> vals;
  SArray<int> lens;
  int priority = 0;
};

// Describes a push or a pull to the server's handler. Keep a copy in order to answer it later.
struct KVMeta {
  int cmd;
  bool push;
  bool pull;
  int sender;    // a node's id
  int timestamp; // the number that the sender's call returned
  int customer_id;
  uint64_t serial; // not in ps-lite: identifies the request if the other fields do not

  // These two come from BytePS's fork.
  Key key;     // the request's first key
  int val_len; // the number of values pushed, or that a pull's array can hold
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
  enum Role { SERVER, WORKER, SCHEDULER, JOINT };

  std::string ShortDebugString() const {
    return std::string(1, "SWHJ"[role]) + '[' + std::to_string(id) + ']';
  }
  std::string DebugString() const {
    return ShortDebugString() + " on " + hostname + (is_recovery ? ", a replacement" : "");
  }

  Role role = WORKER;
  int id = 0;
  std::string hostname;
  bool is_recovery = false;
};

namespace adapter {

// Returns the value of DMLC_ROLE for `role`.
inline const char *RoleName(Node::Role role) {
  static const char *const names[] = {"server", "worker", "scheduler", "joint"};
  return names[role];
}

// Returns the same pairs, with their values viewed as another type. No element is copied.
template <typename To, typename From> KVPairs<To> Cast(const KVPairs<From> &from) {
  KVPairs<To> to;
  to.keys = from.keys;
  to.vals = from.vals;
  to.lens = from.lens;
  to.priority = from.priority;
  return to;
}

} // namespace adapter
} // namespace ps

#endif
