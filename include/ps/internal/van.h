// The part of ps-lite's Van that programs use: information about their own node. It moves no data,
// since pslite's vans are inside the library.
#ifndef PS_INTERNAL_VAN_H_
#define PS_INTERNAL_VAN_H_

#include "ps/internal/message.h"

namespace ps {

class Van {
public:
  const Node &my_node() const {
    adapter::Require(node_.id != 0, "this node has no id yet. Call ps::Start first");
    return node_;
  }
  bool IsReady() const {
    return ready_;
  }

private:
  friend class Postoffice;

  Node node_;
  std::atomic<bool> ready_{false};
};

} // namespace ps

#endif
