// ps-lite's interface on pslite, in C++11 headers alone. A failure is thrown as a ps::Failure.
// docs/migrating.md lists what differs from ps-lite.
#ifndef PS_PS_H_
#define PS_PS_H_

#include "ps/base.h"
#include "ps/kv_app.h"
#include "ps/simple_app.h"

namespace ps {

// Joins the job that the DMLC_* variables describe, and returns when every node has.
inline void Start(int customer_id, const char *argv0 = nullptr) {
  Postoffice::Get()->Start(customer_id, argv0, true);
}

// The same: a node has no rank before the job is complete.
inline void StartAsync(int customer_id, const char *argv0 = nullptr) {
  Postoffice::Get()->Start(customer_id, argv0, false);
}

// Ends what Start began for this customer. With `do_barrier` it waits until every node has called
// it, and serves meanwhile. Throws if a node was lost, or a request failed that nobody waited for.
inline void Finalize(int customer_id, bool do_barrier = true) {
  Postoffice::Get()->Finalize(customer_id, do_barrier);
}

// Sets the one function that Finalize calls at its end.
inline void RegisterExitCallback(const std::function<void()> &callback) {
  Postoffice::Get()->RegisterExitCallback(callback);
}

// A failed request's callback doesn't run. If no Wait throws the failure within five seconds,
// `handle` gets it on a thread of the face's; without one, or if it throws, the node leaves the
// job.
inline void SetFailureHandle(const std::function<void(const std::exception_ptr &)> &handle) {
  Postoffice::Get()->set_failure_handle(handle);
}

inline bool IsScheduler() {
  return Postoffice::Get()->is_scheduler();
}
inline bool IsServer() {
  return Postoffice::Get()->is_server();
}
inline bool IsWorker() {
  return Postoffice::Get()->is_worker();
}
inline int NumServers() {
  return Postoffice::Get()->num_servers();
}
inline int NumWorkers() {
  return Postoffice::Get()->num_workers();
}

// This node's number, from 0, among those of its role.
inline int MyRank() {
  return Postoffice::Get()->my_rank();
}

} // namespace ps

#endif
