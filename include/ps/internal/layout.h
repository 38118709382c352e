// What a node knows about its job once it has joined. It never changes.
#ifndef PS_INTERNAL_LAYOUT_H_
#define PS_INTERNAL_LAYOUT_H_

#include "ps/internal/session.h"

namespace ps {
namespace adapter {

struct Layout {
  explicit Layout(const Session &session)
      : roles(session.roles()), worker_count(session.count(PSLITE_WORKER)),
        server_count(session.count(PSLITE_SERVER)), follows_fork(session.follows_fork()),
        group_size(follows_fork ? std::max(1, GetEnv("DMLC_GROUP_SIZE", 1)) : 1),
        self(session.self()), as_server(session.self(PSLITE_SERVER)),
        as_worker(session.self(PSLITE_WORKER)) {
    for (const unsigned role : {PSLITE_WORKER, PSLITE_SERVER, PSLITE_SCHEDULER})
      for (int rank = 0; rank < session.count(role); rank++)
        ids[IDOf(role, rank)] = {IDOf(role, rank)};
    for (int group = kServerGroup; group <= kEveryone; group++) {
      std::vector<int> &members = ids[group];
      for (const unsigned role : {PSLITE_WORKER, PSLITE_SERVER, PSLITE_SCHEDULER})
        for (int rank = 0; (RolesOf(group) & role) && rank < session.count(role); rank++)
          members.push_back(IDOf(role, rank));
    }
    const auto count = static_cast<uint64_t>(server_count);
    for (uint64_t rank = 0; rank < count; rank++)
      ranges.emplace_back(kMaxKey / count * rank, kMaxKey / count * (rank + 1));
  }

  const std::vector<int> &NodeIDs(int id) const {
    const auto found = ids.find(id);
    if (found == ids.end())
      throw Failure(PSLITE_INVALID,
                    "the job has no node or group with the id " + std::to_string(id));
    return found->second;
  }

  // `role` is 0 for the node's main role.
  const Node &SelfAs(unsigned role) const {
    return role == PSLITE_SERVER ? as_server : role == PSLITE_WORKER ? as_worker : self;
  }

  int roles, worker_count, server_count;
  bool follows_fork;
  int group_size; // the number of instances in each node
  Node self, as_server, as_worker;
  std::map<int, std::vector<int>> ids; // by the id of a node or a group
  std::vector<Range> ranges;
};

} // namespace adapter
} // namespace ps

#endif
