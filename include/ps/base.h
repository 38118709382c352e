// Keys, and the ids of the groups of nodes.
#ifndef PS_BASE_H_
#define PS_BASE_H_

#include "ps/internal/utils.h"

namespace ps {

#if defined(USE_KEY32) && USE_KEY32
using Key = uint32_t;
#else
using Key = uint64_t;
#endif

constexpr Key kMaxKey = std::numeric_limits<Key>::max();

// The ids of the groups. The sum of several is the id of the group that has all their nodes.
constexpr int kScheduler = 1;
constexpr int kServerGroup = 2;
constexpr int kWorkerGroup = 4;

} // namespace ps

#endif
