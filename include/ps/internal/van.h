// The part of ps-lite's Van that programs use. It moves no data, since pslite's vans are inside the
// library.
#ifndef PS_INTERNAL_VAN_H_
#define PS_INTERNAL_VAN_H_

#include "ps/internal/local_nodes.h"

namespace ps {

class Van {
public:
  explicit Van(unsigned role) : role_(role) {}

  const Node &my_node() const {
    return adapter::LocalNodes::Get().self(role_);
  }
  bool IsReady() const {
    return adapter::LocalNodes::Get().is_in_job();
  }

  // From BytePS's fork. Registers memory, so that RDMA moves it directly. It must stay mapped until
  // Finalize has returned. Response does not copy a large answer that lies in such memory.
  void PinMemory(void *address, size_t size, bool /*is_on_gpu*/ = false) const {
    const std::shared_ptr<adapter::Session> session = adapter::LocalNodes::Get().SessionOf(0);
    const adapter::Session::NodeGuard guard(*session);
    adapter::Check(pslite_register(guard.node(), address, size));
    session->pinned.Add(address, size);
  }

private:
  const unsigned role_; // 0 for the node's main role
};

} // namespace ps

#endif
