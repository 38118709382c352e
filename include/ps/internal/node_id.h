// Converts between ps-lite's node ids and pslite's roles and ranks. An id below 8 is a group of
// nodes, or the scheduler. Server r has the id 8 + 2r, and worker r has 9 + 2r.
#ifndef PS_INTERNAL_NODE_ID_H_
#define PS_INTERNAL_NODE_ID_H_

#include "ps/base.h"
#include "pslite/node.h"

namespace ps {
namespace adapter {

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

} // namespace adapter
} // namespace ps

#endif
