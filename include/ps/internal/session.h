// One pslite node, from Start to Finalize. A session outlives its node, since a program may keep
// its applications, and answer their requests, for as long as it likes.
#ifndef PS_INTERNAL_SESSION_H_
#define PS_INTERNAL_SESSION_H_

#include "ps/internal/exit.h"
#include "ps/internal/message.h"
#include "ps/internal/type_name.h"
#include "pslite/inspect.h"
#include "pslite/pslite.h"

#include <map>
#include <set>
#include <tuple>

namespace ps {
namespace face {

// One of the C interface's structs, with nothing set.
template <typename Struct> Struct Blank() {
  Struct blank = {};
  blank.struct_size = sizeof blank;
  return blank;
}

// A count of things under way, whose end can be awaited.
class Tally {
public:
  void Add() {
    const std::lock_guard<std::mutex> lock(mutex_);
    count_++;
  }
  void Remove() {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (--count_ == 0)
      zero_.notify_all();
  }
  bool IsZero() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return count_ == 0;
  }
  void AwaitZero() {
    std::unique_lock<std::mutex> lock(mutex_);
    zero_.wait(lock, [this] { return count_ == 0; });
  }

private:
  std::mutex mutex_;
  std::condition_variable zero_;
  size_t count_ = 0;
};

class Session : public std::enable_shared_from_this<Session> {
public:
  // Keeps the node, with its tickets and requests, from being freed. False if it has been.
  class Use {
  public:
    explicit Use(Session &session) : session_(session) {
      session_.uses_.Add();
      node_ = session_.node_;
    }
    Use(const Use &) = delete;
    Use &operator=(const Use &) = delete;
    ~Use() {
      session_.uses_.Remove();
    }

    explicit operator bool() const {
      return node_ != nullptr;
    }
    pslite_node *node() const {
      if (node_)
        return node_;
      if (const std::exception_ptr cause = session_.left_for()) {
        session_.TakeUntold();
        std::rethrow_exception(cause);
      }
      throw Failure(PSLITE_FINISHED, "this node has finished: ps::Finalize has been called");
    }

  private:
    Session &session_;
    pslite_node *node_;
  };

  enum { kByRange = -1 };

  // Joins the job.
  Session() {
    const std::vector<std::string> texts = Environment::Get()->settings();
    std::vector<const char *> settings(texts.size() + 1);
    for (size_t i = 0; i < texts.size(); i++)
      settings[i] = texts[i].c_str();
    auto options = Blank<pslite_options>();
    options.settings = settings.data();
    options.interrupted = [](void *) -> int { return Exit::Get().is_failure(); };
    pslite_node *node = nullptr;
    Check(pslite_start(&options, &node));
    node_ = node;
    const std::exception_ptr thrown = Attempt([&] {
      Check(pslite_at_end(node, OnEnd, this));
      Describe(node);
      ReadThreads(options);
    });
    if (thrown) {
      pslite_leave(node, "ps::Start failed there");
      std::rethrow_exception(thrown);
    }
  }

  const Node &self() const {
    return self_;
  }
  int roles() const {
    return roles_;
  }
  int count(unsigned role) const {
    return role == PSLITE_SERVER ? server_count_ : role == PSLITE_WORKER ? worker_count_ : 1;
  }

  // Whether this node has several threads. If either end has, a request's keys are dealt among
  // several links, and reach the server in parts.
  bool has_threads() const {
    return has_threads_;
  }

  // ps-lite's placement, for keys of either width.
  static pslite_placement ByRange() {
    return sizeof(Key) == sizeof(uint64_t) ? pslite_place_by_range : pslite_place_by_range32;
  }

  // This node's requests whose callbacks have yet to return.
  Tally &requests() {
    return requests_;
  }

  // The handle that sends an application's keys to one server, or kByRange.
  pslite_worker *WorkerFor(const Use &use, int app, int server, const std::string &type_name) {
    pslite_node *node = use.node();
    const std::lock_guard<std::mutex> lock(routes_mutex_);
    Route &route = routes_[std::make_tuple(app, server, type_name)];
    if (!route.worker) {
      route.server = server;
      auto options = Blank<pslite_worker_options>();
      options.app = static_cast<uint32_t>(app);
      options.placement = server == kByRange ? ByRange() : PlaceOnOne;
      options.placement_context = &route;
      options.type = Declared(type_name);
      Check(pslite_worker_open(node, &options, &route.worker));
    }
    return route.worker;
  }

  // These two do nothing the second time. The handlers get `this` as their context.
  void ServeRequests(pslite_server_options options, const std::string &type_name) {
    const Use use(*this);
    const std::lock_guard<std::mutex> lock(mutex_);
    options.context = this;
    options.type = Declared(type_name);
    if (!use || !(roles_ & kServerGroup))
      return;
    const auto served = request_types_.emplace(options.app, type_name);
    const std::string &earlier = served.first->second;
    if (!earlier.empty() && !type_name.empty() && earlier != type_name)
      throw Failure(PSLITE_INVALID, "application " + std::to_string(options.app) + " has served " +
                                        earlier + " values on this node, so it can't serve " +
                                        type_name + ". Give this KVServer another application id");
    const pslite_status status = served.second ? pslite_serve(use.node(), &options) : PSLITE_OK;
    if (status != PSLITE_OK)
      request_types_.erase(served.first);
    Check(status);
  }
  void ServeCommands(uint32_t app, void (*handle)(void *, pslite_message *)) {
    const Use use(*this);
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!use || !command_apps_.insert(app).second)
      return;
    const pslite_status status = pslite_serve_commands(use.node(), app, handle, this);
    if (status != PSLITE_OK)
      command_apps_.erase(app);
    Check(status);
  }

  // The ids of the nodes that are lost and not replaced.
  std::vector<int> LostNodes(int group) {
    const Use use(*this);
    std::vector<int> lost;
    for (const unsigned role : {PSLITE_SCHEDULER, PSLITE_SERVER, PSLITE_WORKER})
      for (int rank = 0; use && (RolesOf(group) & role) && rank < count(role); rank++) {
        auto peer = Blank<pslite_peer_info>();
        Check(pslite_get_peer(use.node(), role, rank, &peer));
        if (peer.state == PSLITE_PEER_STATE_LOST)
          lost.push_back(IDOf(role, rank));
      }
    return lost;
  }

  // Keeps the first failure that the program has not been told of, for Finalize to throw. It is
  // `urgent` if a callback was withheld, for which the program may be waiting.
  void Note(const std::exception_ptr &thrown, bool urgent) noexcept {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (urgent && !urgent_ && !left_for_)
      Warn("a request's callback will not finish", thrown);
    if (!untold_ || (urgent && !urgent_))
      untold_ = thrown;
    urgent_ = urgent_ || urgent;
  }

  // The program is being told of a failure.
  std::exception_ptr TakeUntold() {
    const std::lock_guard<std::mutex> lock(mutex_);
    std::exception_ptr untold = nullptr;
    std::swap(untold, untold_);
    urgent_ = false;
    urgent_seconds_ = 0;
    return untold;
  }

  // Called every second: whether an urgent failure has waited too long.
  bool IsOverdue() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return urgent_ && ++urgent_seconds_ > kPatience;
  }

  // Frees the node. With `stays_open` it can issue requests and open applications until the
  // scheduler finishes, as programs need whose work is done in the handlers of its commands.
  void Finish(bool stays_open) {
    requests_.AwaitZero();
    // This fails if another node goes straight to pslite_finish, or is lost, which that call
    // reports.
    if (stays_open && roles_ != kScheduler) {
      const Use use(*this);
      pslite_barrier(use.node(), RolesOf(roles_ | kScheduler));
    }
    requests_.AwaitZero();
    if (Claim(nullptr))
      Check(pslite_finish(node_));
  }

  // Frees the node at once. The others see it as lost, and this node's later calls throw `cause`.
  // Returns false if it is ending already.
  bool Leave(const std::exception_ptr &cause) noexcept {
    return Claim(cause) && pslite_leave(node_.exchange(nullptr), TextOf(cause)) == PSLITE_OK;
  }

  std::exception_ptr left_for() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return left_for_;
  }

private:
  struct Route {
    int server;
    pslite_worker *worker;
  };

  // Makes the caller the one who frees the node.
  bool Claim(const std::exception_ptr &left_for) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (is_claimed_)
      return false;
    is_claimed_ = true;
    left_for_ = left_for;
    return true;
  }

  static int PlaceOnOne(void *route, uint64_t, int) {
    return static_cast<Route *>(route)->server;
  }

  void ReadThreads(pslite_options options) {
    const auto visit = [](void *has_threads, const pslite_setting *setting) {
      if (strcmp(setting->name, "PSLITE_THREADS") == 0)
        *static_cast<bool *>(has_threads) = strcmp(setting->value, "1") != 0;
    };
    options.log = [](void *, pslite_log_level, const char *) {}; // the start has said it all
    Check(pslite_inspect_settings(&options, visit, &has_threads_));
  }

  static void OnEnd(void *context) {
    auto *session = static_cast<Session *>(context);
    session->node_ = nullptr;
    session->uses_.AwaitZero();
  }

  void Describe(pslite_node *node) {
    roles_ = static_cast<int>(pslite_roles(node));
    server_count_ = pslite_count(node, PSLITE_SERVER);
    worker_count_ = pslite_count(node, PSLITE_WORKER);
    const unsigned role = RolesOf(roles_ & kWorkerGroup ? kWorkerGroup : roles_);
    const int rank = pslite_rank(node, role);
    auto peer = Blank<pslite_peer_info>();
    Check(pslite_get_peer(node, role, rank, &peer));
    self_.role = role == PSLITE_WORKER   ? Node::WORKER
                 : role == PSLITE_SERVER ? Node::SERVER
                                         : Node::SCHEDULER;
    self_.id = IDOf(role, rank);
    self_.hostname = peer.address;
    self_.is_recovery = peer.incarnation != 0;
  }

  Node self_;
  int roles_ = 0, server_count_ = 0, worker_count_ = 0;
  bool has_threads_ = false;
  std::atomic<pslite_node *> node_{nullptr};
  Tally uses_, requests_;

  std::mutex routes_mutex_; // is held while an opening waits for the scheduler
  std::map<std::tuple<int, int, std::string>, Route> routes_;

  std::mutex mutex_; // guards the rest
  bool is_claimed_ = false;
  std::exception_ptr left_for_;
  std::map<uint32_t, std::string> request_types_; // by application
  std::set<uint32_t> command_apps_;
  std::exception_ptr untold_;
  bool urgent_ = false;
  int urgent_seconds_ = 0;
};

} // namespace face
} // namespace ps

#endif
