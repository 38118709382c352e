// A session wraps one pslite node, from Start to Finalize. The session outlives its node, because a
// program may keep its applications, and call Response, after Finalize. Any thread may use a
// session.
#ifndef PS_INTERNAL_SESSION_H_
#define PS_INTERNAL_SESSION_H_

#include "ps/internal/message.h"
#include "ps/internal/node_id.h"
#include "ps/internal/pending_count.h"
#include "ps/internal/pinned_ranges.h"
#include "ps/internal/process_exit.h"
#include "ps/internal/request_tag.h"
#include "ps/internal/type_name.h"
#include "pslite/compose.h"
#include "pslite/inspect.h"
#include "pslite/pslite.h"

#include <map>
#include <set>
#include <tuple>

namespace ps {
namespace adapter {

// Returns a struct of the C interface that is all zeros except for its struct_size.
template <typename Struct> Struct EmptyStruct() {
  Struct blank = {};
  blank.struct_size = sizeof blank;
  return blank;
}

struct StartOptions {
  // The program has called StartPS, so it expects the behaviour of BytePS's fork.
  bool follows_fork = false;
  std::unordered_map<std::string, std::string> settings; // these override the environment
};

class Session : public std::enable_shared_from_this<Session> {
public:
  // While a guard exists, the node is not freed, and neither are its tickets and requests. A guard
  // converts to false if the node was freed before it was made, and node() then throws.
  class NodeGuard {
  public:
    explicit NodeGuard(Session &session) : session_(session) {
      session_.guards_.Add();
      node_ = session_.node_;
    }
    NodeGuard(const NodeGuard &) = delete;
    NodeGuard &operator=(const NodeGuard &) = delete;
    ~NodeGuard() {
      session_.guards_.Remove();
    }

    explicit operator bool() const {
      return node_ != nullptr;
    }
    pslite_node *node() const {
      if (node_)
        return node_;
      if (const std::exception_ptr cause = session_.leave_cause()) {
        session_.TakeUnreportedFailure();
        std::rethrow_exception(cause);
      }
      throw Failure(PSLITE_FINISHED, "this node has finished: ps::Finalize has been called");
    }

  private:
    Session &session_;
    pslite_node *node_;
  };

  enum { kByRange = -1 };

  // Joins the job, and blocks until every node has joined.
  explicit Session(const StartOptions &start) : follows_fork_(start.follows_fork) {
    const std::vector<std::string> texts = Environment::Get()->settings(start.settings);
    std::vector<const char *> settings(texts.size() + 1);
    for (size_t i = 0; i < texts.size(); i++)
      settings[i] = texts[i].c_str();
    auto options = EmptyStruct<pslite_options>();
    options.settings = settings.data();
    options.interrupted = [](void *) -> int { return ProcessExit::Get().is_failure(); };
    pslite_node *node = nullptr;
    Check(pslite_start(&options, &node));
    node_ = node;
    const std::exception_ptr thrown = CatchException([&] {
      Check(pslite_at_end(node, OnEnd, this));
      ReadNodeInfo(node);
      ReadSettings(options);
    });
    if (thrown) {
      pslite_leave(node, "ps::Start failed there");
      std::rethrow_exception(thrown);
    }
  }

  // Describes this node in one of its roles. With 0, a joint node is a worker, except that it is a
  // server in BytePS's fork.
  const Node &self(unsigned role = 0) const {
    if (!role)
      role = follows_fork_ ? PSLITE_SERVER : PSLITE_WORKER;
    return role == PSLITE_WORKER ? self_.back() : self_.front();
  }
  bool follows_fork() const {
    return follows_fork_;
  }
  int roles() const {
    return roles_;
  }
  int count(unsigned role) const {
    return role == PSLITE_SERVER ? server_count_ : role == PSLITE_WORKER ? worker_count_ : 1;
  }

  // Returns whether PSLITE_THREADS is above 1 on this node. If it is on either end, a request's
  // keys are divided among several links, and reach the server in parts.
  bool has_threads() const {
    return has_threads_;
  }

  // Returns the placement that matches ps-lite's, for 32-bit or 64-bit keys.
  static pslite_placement ByRange() {
    return sizeof(Key) == sizeof(uint64_t) ? pslite_place_by_range : pslite_place_by_range32;
  }

  // Counts this node's requests that are in flight or whose callbacks have not returned.
  PendingCount &requests() {
    return requests_;
  }

  // Returns the worker handle that sends all of an application's keys to `server`, or that places
  // them by range if `server` is kByRange. The first call opens the handle, and may block.
  pslite_worker *WorkerFor(const NodeGuard &guard, uint32_t app, int server,
                           const std::string &type_name) {
    pslite_node *node = guard.node();
    const std::lock_guard<std::mutex> lock(routes_mutex_);
    Route &route = routes_[std::make_tuple(app, server, type_name)];
    if (!route.worker) {
      route.server = server;
      auto options = EmptyStruct<pslite_worker_options>();
      options.app = app;
      options.flags = follows_fork_ ? PSLITE_TELL_OUT_SIZE : 0;
      options.placement = server == kByRange ? ByRange() : PlaceOnOne;
      options.placement_context = &route;
      options.type = TypeNameOrNull(type_name);
      Check(pslite_worker_open(node, &options, &route.worker));
    }
    return route.worker;
  }

  // These two start to serve an application, unless it is served already. The handlers get `this`
  // as their context.
  void ServeRequests(pslite_server_options options, const std::string &type_name) {
    const NodeGuard guard(*this);
    const std::lock_guard<std::mutex> lock(mutex_);
    options.context = this;
    options.type = TypeNameOrNull(type_name);
    if (!guard || !(roles_ & kServerGroup))
      return;
    const auto served = request_types_.emplace(options.app, type_name);
    const std::string &earlier = served.first->second;
    if (!earlier.empty() && !type_name.empty() && earlier != type_name)
      throw Failure(PSLITE_INVALID, "application " + std::to_string(options.app) + " has served " +
                                        earlier + " values on this node, so it can't serve " +
                                        type_name + ". Give this KVServer another application id");
    const pslite_status status = served.second ? pslite_serve(guard.node(), &options) : PSLITE_OK;
    if (status != PSLITE_OK)
      request_types_.erase(served.first);
    Check(status);
  }
  void ServeCommands(uint32_t app, void (*handle)(void *, pslite_message *)) {
    const NodeGuard guard(*this);
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!guard || !command_apps_.insert(app).second)
      return;
    const pslite_status status = pslite_serve_commands(guard.node(), app, handle, this);
    if (status != PSLITE_OK)
      command_apps_.erase(app);
    Check(status);
  }

  // Returns whether values that this node exchanges with nodes of `peer_role` lie on a GPU. Only a
  // program for BytePS's fork may have such arrays, so other programs are spared the query.
  bool IsOnGpu(const NodeGuard &guard, unsigned peer_role, const void *address, size_t size) const {
    if (!follows_fork_ || !size)
      return false;
    auto path = EmptyStruct<pslite_path_info>();
    Check(pslite_get_path(guard.node(), peer_role, 0, address, size, &path));
    return path.device >= 0;
  }

  // Returns the ids of the nodes in `group` that are lost and not replaced.
  std::vector<int> LostNodes(int group) {
    const NodeGuard guard(*this);
    std::vector<int> lost;
    for (const unsigned role : {PSLITE_SCHEDULER, PSLITE_SERVER, PSLITE_WORKER})
      for (int rank = 0; guard && (RolesOf(group) & role) && rank < count(role); rank++) {
        auto peer = EmptyStruct<pslite_peer_info>();
        Check(pslite_get_peer(guard.node(), role, rank, &peer));
        if (peer.state == PSLITE_PEER_STATE_LOST)
          lost.push_back(IDOf(role, rank));
      }
    return lost;
  }

  // Records a failure that the program has not seen, so that Finalize can throw it. Only the first
  // is kept, but an `urgent` one replaces one that is not. A failure is urgent if it kept a
  // callback from completing, because the program may be waiting for that callback.
  void RecordFailure(const std::exception_ptr &thrown, bool urgent) noexcept {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (urgent && !urgent_ && !leave_cause_)
      Warn("a request's callback will not finish", thrown);
    if (!unreported_ || (urgent && !urgent_))
      unreported_ = thrown;
    urgent_ = urgent_ || urgent;
  }

  // Returns the recorded failure, if any, and clears it. Call it when throwing a failure to the
  // program.
  std::exception_ptr TakeUnreportedFailure() {
    const std::lock_guard<std::mutex> lock(mutex_);
    std::exception_ptr unreported = nullptr;
    std::swap(unreported, unreported_);
    urgent_ = false;
    urgent_seconds_ = 0;
    return unreported;
  }

  // Returns whether an urgent failure has been unreported for too long. The watchdog calls this
  // once a second, and the calls count the time.
  bool IsOverdue() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return urgent_ && ++urgent_seconds_ > kGraceSeconds;
  }

  // Waits for this node's requests before it finishes. BytePS's fork does not wait, and BytePS may
  // shut down with pulls that need a push which another worker will never send. So a node that
  // follows the fork leaves the job if its requests stall.
  void AwaitLastRequests() {
    if (!requests_.AwaitZero(follows_fork_ ? peer_timeout_ : 0))
      Leave(CatchException([] {
        throw Failure(PSLITE_TIMED_OUT,
                      "ps::Finalize waited for requests, and none of them ended within "
                      "PSLITE_PEER_TIMEOUT. The workers may have stopped in the middle of a step. "
                      "If the requests are only slow, call Wait for them before ps::Finalize");
      }));
  }

  // Finishes the job on this node, and frees the node. With `stays_open` the node can still send
  // requests and open applications until the scheduler finishes. Programs that do their work in
  // command handlers need that.
  void Finish(bool stays_open) {
    requests_.AwaitZero();
    // The barrier's status is ignored. It fails if another node skips it and calls pslite_finish,
    // or if a node is lost, which pslite_finish reports below.
    if (stays_open && roles_ != kScheduler) {
      const NodeGuard guard(*this);
      pslite_barrier(guard.node(), RolesOf(roles_ | kScheduler));
    }
    requests_.AwaitZero();
    if (TryBeginEnd(nullptr))
      Check(pslite_finish(node_));
  }

  // Leaves the job and frees the node at once. The other nodes see it as lost, and later calls on
  // this node throw `cause`. Returns false if the node is already ending.
  bool Leave(const std::exception_ptr &cause) noexcept {
    return TryBeginEnd(cause) &&
           pslite_leave(node_.exchange(nullptr), MessageOf(cause)) == PSLITE_OK;
  }

  std::exception_ptr leave_cause() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return leave_cause_;
  }

  PinnedRanges pinned;
  std::atomic<bool> has_recv_buffers{false}; // a KVServer has registered one

private:
  struct Route {
    int server;
    pslite_worker *worker;
  };

  // Returns true to the first caller only, which must then free the node.
  bool TryBeginEnd(const std::exception_ptr &leave_cause) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (is_ending_)
      return false;
    is_ending_ = true;
    leave_cause_ = leave_cause;
    return true;
  }

  static int PlaceOnOne(void *route, uint64_t, int) {
    return static_cast<Route *>(route)->server;
  }

  void ReadSettings(pslite_options options) {
    const auto visit = [](void *context, const pslite_setting *setting) {
      auto *session = static_cast<Session *>(context);
      if (strcmp(setting->name, "PSLITE_THREADS") == 0)
        session->has_threads_ = strcmp(setting->value, "1") != 0;
      if (strcmp(setting->name, "PSLITE_PEER_TIMEOUT") == 0)
        session->peer_timeout_ = ParseSeconds(setting->value);
    };
    options.log = [](void *, pslite_log_level, const char *) {}; // pslite_start logged these
    Check(pslite_inspect_settings(&options, visit, this));
  }

  static void OnEnd(void *context) {
    auto *session = static_cast<Session *>(context);
    session->node_ = nullptr;
    session->guards_.AwaitZero();
  }

  void ReadNodeInfo(pslite_node *node) {
    roles_ = static_cast<int>(pslite_roles(node));
    server_count_ = pslite_count(node, PSLITE_SERVER);
    worker_count_ = pslite_count(node, PSLITE_WORKER);
    for (const unsigned role : {PSLITE_SCHEDULER, PSLITE_SERVER, PSLITE_WORKER})
      if (pslite_roles(node) & role)
        self_.push_back(DescribeSelf(node, role));
  }

  static Node DescribeSelf(pslite_node *node, unsigned role) {
    const int rank = pslite_rank(node, role);
    auto peer = EmptyStruct<pslite_peer_info>();
    Check(pslite_get_peer(node, role, rank, &peer));
    Node self;
    self.role = role == PSLITE_WORKER   ? Node::WORKER
                : role == PSLITE_SERVER ? Node::SERVER
                                        : Node::SCHEDULER;
    self.id = IDOf(role, rank);
    self.hostname = peer.address;
    self.is_recovery = peer.incarnation != 0;
    return self;
  }

  const bool follows_fork_;
  std::vector<Node> self_; // for each role; a joint node has the server first
  int roles_ = 0, server_count_ = 0, worker_count_ = 0;
  bool has_threads_ = false;
  double peer_timeout_ = 0; // in seconds
  std::atomic<pslite_node *> node_{nullptr};
  PendingCount guards_, requests_;

  std::mutex routes_mutex_; // guards routes_, also while pslite_worker_open blocks
  std::map<std::tuple<uint32_t, int, std::string>, Route> routes_;

  std::mutex mutex_; // guards the rest
  bool is_ending_ = false;
  std::exception_ptr leave_cause_;
  std::map<uint32_t, std::string> request_types_; // by application
  std::set<uint32_t> command_apps_;
  std::exception_ptr unreported_;
  bool urgent_ = false;
  int urgent_seconds_ = 0;
};

} // namespace adapter
} // namespace ps

#endif
