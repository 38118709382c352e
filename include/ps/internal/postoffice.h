// ps-lite's Postoffice: starts and ends this process's nodes, runs barriers, and answers questions
// about the job. All Postoffice objects share those nodes. One object stands for the whole process,
// and each of the others for one instance of one role, as in BytePS's fork.
#ifndef PS_INTERNAL_POSTOFFICE_H_
#define PS_INTERNAL_POSTOFFICE_H_

#include "ps/internal/van.h"

namespace ps {

// Any thread may call the functions that only return information. They still work after Finalize.
class Postoffice {
public:
  using Callback = std::function<void()>;

  // After StartPS, this stands for the server of a joint node.
  PSLITE_API static Postoffice *Get() {
    static auto *const instance = new Postoffice(0, 0);
    return instance;
  }

  // These three come from BytePS's fork. On the scheduler, GetServer returns the scheduler's
  // object. Elsewhere, GetScheduler returns null.
  static Postoffice *GetWorker(int instance = 0) {
    return Of(PSLITE_WORKER, instance);
  }
  static Postoffice *GetServer(int instance = 0) {
    return Get()->is_scheduler() ? Get() : Of(PSLITE_SERVER, instance);
  }
  static Postoffice *GetScheduler() {
    return Get()->is_scheduler() ? Get() : nullptr;
  }

  // Joins the job, and blocks until every node has joined.
  void Start(int customer_id, const char * /*argv0*/, bool /*do_barrier*/) {
    nodes().Start(customer_id, adapter::StartOptions());
  }

  // Ends the customer's node, if no other customer still uses it. If this object stands for one
  // role of a joint node, the node ends when the other role has made the call too.
  void Finalize(int customer_id, bool do_barrier = true) {
    const auto finalize = [=] { nodes().Finalize(customer_id, do_barrier); };
    if (role_ && IsJoint(nodes().roles()) && nodes().is_in_job())
      nodes().finalize_pair.Run(role_, do_barrier, finalize);
    else
      finalize();
  }

  // Replaces the function that Finalize calls when the process's last node has ended.
  void RegisterExitCallback(const Callback &callback) {
    nodes().RegisterExitCallback(callback);
  }

  // Sets the function that gets unreported failures. See ps::SetFailureHandle.
  void set_failure_handle(const adapter::FailureHandle &handle) {
    nodes().set_failure_handle(handle);
  }

  // If this object stands for one role of a joint node, and the group has servers and workers, then
  // another thread must make the call for the other role.
  void Barrier(int customer_id, int node_group) {
    const auto barrier = [=] { nodes().Barrier(customer_id, node_group); };
    const int node_roles = nodes().layout().roles;
    if (roles() != node_roles && node_group < adapter::kFirstID && IsJoint(node_group))
      nodes().barrier_pair.Run(adapter::RolesOf(roles()), true, barrier);
    else
      barrier();
  }

  // Returns the ids of a group's nodes, workers first. For the id of one node, returns only that
  // id.
  const std::vector<int> &GetNodeIDs(int node_id) const {
    return nodes().layout().NodeIDs(node_id);
  }

  // Returns each server's range of keys. The last server also holds the few keys above its range.
  const std::vector<Range> &GetServerKeyRanges() const {
    return nodes().layout().ranges;
  }

  // Returns the nodes that are lost and not replaced, or none if `timeout` is 0. Any other
  // `timeout` is ignored: PSLITE_PEER_TIMEOUT decides when a silent node is lost.
  std::vector<int> GetDeadNodes(int timeout = 60) {
    return timeout ? nodes().LostNodes() : std::vector<int>();
  }

  static int WorkerRankToID(int rank) {
    return adapter::IDOf(PSLITE_WORKER, rank);
  }
  static int ServerRankToID(int rank) {
    return adapter::IDOf(PSLITE_SERVER, rank);
  }
  static int IDtoRank(int id) {
    return adapter::RankOf(id);
  }

  // Before Start these five read the environment.
  int num_workers() const {
    return nodes().has_layout() ? nodes().layout().worker_count : GetEnv("DMLC_NUM_WORKER", 0);
  }
  int num_servers() const {
    return nodes().has_layout() ? nodes().layout().server_count : GetEnv("DMLC_NUM_SERVER", 0);
  }
  bool is_worker() const {
    return (roles() & kWorkerGroup) != 0;
  }
  bool is_server() const {
    return (roles() & kServerGroup) != 0;
  }
  bool is_scheduler() const {
    return (roles() & kScheduler) != 0;
  }

  // Returns the instance's rank, which is the node's rank unless StartPS has made groups. If this
  // process has several worker nodes, Get() uses the one that the calling thread started.
  int my_rank() const {
    return IDtoRank(role_ ? van_.my_node().id : nodes().CallersID()) * group_size() + instance_;
  }

  bool is_recovery() const {
    return van_.my_node().is_recovery;
  }
  int verbose() const {
    return nodes().verbose();
  }
  Van *van() {
    return &van_;
  }

  // ---- From BytePS's fork ----

  // After StartPS each node is a group of DMLC_GROUP_SIZE instances. After Start it has one.
  int group_size() const {
    return nodes().has_layout() ? nodes().layout().group_size : 1;
  }
  int num_worker_instances() const {
    return num_workers() * group_size();
  }
  int num_server_instances() const {
    return num_servers() * group_size();
  }
  int GroupWorkerRankToInstanceID(int rank, int instance) const {
    return WorkerRankToID(rank * group_size() + instance);
  }
  int GroupServerRankToInstanceID(int rank, int instance) const {
    return ServerRankToID(rank * group_size() + instance);
  }
  int InstanceIDtoGroupRank(int id) const {
    return IDtoRank(id) / group_size();
  }
  std::string role_str() const {
    return is_server() ? "server" : is_worker() ? "worker" : "scheduler";
  }

  // Not in ps-lite: returns the session through which a customer sends.
  std::shared_ptr<adapter::Session> SessionOf(int customer_id) const {
    return nodes().SessionOf(customer_id);
  }

private:
  Postoffice(unsigned role, int instance) : role_(role), instance_(instance), van_(role) {}

  static adapter::LocalNodes &nodes() {
    return adapter::LocalNodes::Get();
  }

  static bool IsJoint(int roles) {
    return (roles & kServerGroup) && (roles & kWorkerGroup);
  }

  // The objects are never freed, since the program may keep pointers to them.
  PSLITE_API static Postoffice *Of(unsigned role, int instance) {
    adapter::Require((adapter::RolesOf(nodes().roles()) & role) != 0,
                     role == PSLITE_WORKER ? "GetWorker: this node is no worker"
                                           : "GetServer: this node is no server");
    adapter::Require(instance >= 0 && instance < Get()->group_size(),
                     "an instance's index must be at least 0, and below DMLC_GROUP_SIZE");
    static auto *const mutex = new std::mutex();
    static auto *const offices = new std::map<std::pair<unsigned, int>, Postoffice *>();
    const std::lock_guard<std::mutex> lock(*mutex);
    Postoffice *&office = (*offices)[std::make_pair(role, instance)];
    if (!office)
      office = new Postoffice(role, instance);
    return office;
  }

  // Returns the roles for which this object stands.
  int roles() const {
    if (role_)
      return static_cast<int>(role_);
    const bool follows_fork = nodes().has_layout() && nodes().layout().follows_fork;
    return follows_fork && IsJoint(nodes().roles()) ? kServerGroup : nodes().roles();
  }

  const unsigned role_; // 0 for the object that Get returns
  const int instance_;
  Van van_;
};

} // namespace ps

#ifndef PS_VLOG
#define PS_VLOG(level) LOG_IF(INFO, (level) <= ::ps::Postoffice::Get()->verbose())
#endif

#endif
