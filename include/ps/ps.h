// ps-lite's interface on top of pslite, in C++11 headers only. A failure is thrown as a
// ps::Failure. docs/migrating.md lists what differs from ps-lite, and docs/byteps.md what differs
// from BytePS's fork of it.
//
// The namespace ps::adapter holds the code that maps this interface to the C interface. Programs
// should not use it. A request passes through these files of ps/internal:
//   on the worker: transfer.h, sent_request.h
//   on the server: customer_registry.h, request_arrays.h, task_queue.h, handler_calls.h
//   its answer:    received_request.h, answer.h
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

// The same as Start. It must also wait, because a node has no rank until every node has joined.
inline void StartAsync(int customer_id, const char *argv0 = nullptr) {
  Postoffice::Get()->Start(customer_id, argv0, false);
}

// Ends this customer's use of its node. With `do_barrier` it blocks until every node has called
// Finalize, and the node still serves requests meanwhile. It throws if a node was lost, or if a
// request failed and nobody waited for it.
inline void Finalize(int customer_id, bool do_barrier = true) {
  Postoffice::Get()->Finalize(customer_id, do_barrier);
}

#if PSLITE_BYTEPS_NAMES

// Converts a value of DMLC_ROLE.
inline Node::Role GetRole(const std::string &name) {
  for (const Node::Role role : {Node::SERVER, Node::WORKER, Node::SCHEDULER, Node::JOINT})
    if (name == adapter::RoleName(role))
      return role;
  throw Failure(PSLITE_INVALID,
                "GetRole: the role is \"" + name + "\", not scheduler, server, worker or joint");
}

// Joins the job with `role`, and returns when every node has. A `rank` of -1 leaves the rank to the
// settings or to the scheduler. The node then behaves as in BytePS's fork of ps-lite.
inline void StartPS(int customer_id, Node::Role role, int rank, bool /*do_barrier*/,
                    const char * /*argv0*/ = nullptr) {
  adapter::StartOptions options;
  options.follows_fork = true;
  options.settings["DMLC_ROLE"] = adapter::RoleName(role);
  // BytePS's resume() sets this variable, and leaves the earlier job's rank in DMLC_WORKER_ID.
  const bool ignores_rank_settings = *GetEnv("BYTEPS_GLOBAL_RANK", "");
  if ((rank != -1 || ignores_rank_settings) && role != Node::SCHEDULER)
    options.settings["PSLITE_RANK"] = std::to_string(rank);
  adapter::LocalNodes::Get().Start(customer_id, options);
}

// Finalizes one role, or both with Node::JOINT. A joint node ends when both are finalized.
inline void Finalize(int customer_id, Node::Role role, bool do_barrier = true) {
  Postoffice *const office = role == Node::WORKER   ? Postoffice::GetWorker()
                             : role == Node::SERVER ? Postoffice::GetServer()
                                                    : Postoffice::Get();
  office->Finalize(customer_id, do_barrier);
}

#endif

// Sets the one function that Finalize calls at its end.
inline void RegisterExitCallback(const std::function<void()> &callback) {
  Postoffice::Get()->RegisterExitCallback(callback);
}

// Sets the function that is told of failures. A failed request's callback does not run. If no Wait
// throws the failure within five seconds, `handle` gets it on a background thread. If there is no
// `handle`, or it throws, the node leaves the job.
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
  return (adapter::LocalNodes::Get().roles() & kWorkerGroup) != 0;
}
inline int NumServers() {
  return Postoffice::Get()->num_servers();
}
inline int NumWorkers() {
  return Postoffice::Get()->num_workers();
}

// This node's number, from 0, among those of its role. A joint node gives its worker's rank, or
// its server's after StartPS.
inline int MyRank() {
  return Postoffice::Get()->my_rank() / Postoffice::Get()->group_size();
}

} // namespace ps

#endif
