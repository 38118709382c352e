// ps-lite's Postoffice: starts and ends this process's nodes, runs barriers, and answers questions
// about the job.
#ifndef PS_INTERNAL_POSTOFFICE_H_
#define PS_INTERNAL_POSTOFFICE_H_

#include "ps/internal/replaceable.h"
#include "ps/internal/van.h"
#include "ps/internal/watchdog.h"

namespace ps {

// Any thread may call the functions that only return information. They still work after Finalize.
class Postoffice {
public:
  using Callback = std::function<void()>;

  PSLITE_API static Postoffice *Get() {
    static auto *const instance = new Postoffice();
    return instance;
  }

  // Joins the job, and blocks until every node has joined. If a customer starts while another is
  // still joining, it becomes a separate worker node, provided that the job has room for one. Any
  // other customer shares the first customer's node.
  void Start(int customer_id, const char * /*argv0*/, bool /*do_barrier*/) {
    adapter::TranslateResourceErrors([&] { StartCustomer(customer_id); });
  }

  // Ends the customer's node, if no other customer still uses it. Without `do_barrier` the node
  // finishes in the background, and the exit of the process waits for that.
  void Finalize(int customer_id, bool do_barrier = true) {
    if (adapter::ProcessExit::Get().is_failure())
      return; // called during a failing exit, so the node must not count as finished
    ThrowIfOnAdapterThread();
    adapter::CustomerRegistry::Get().OpenDefaultHandlers(false);
    const std::shared_ptr<adapter::Session> session = RemoveCustomer(customer_id);
    if (!session)
      return;
    if (do_barrier)
      session->requests().AwaitZero();
    const std::exception_ptr earlier_failure = session->TakeUnreportedFailure();
    const std::exception_ptr finish_failure = adapter::CatchException(
        [&] { do_barrier ? session->Finish(TakesCommands()) : FinishInBackground(session); });
    for (const std::shared_ptr<Customer> &customer : adapter::CustomerRegistry::Get().Customers())
      customer->task_queue->Drain();
    const std::exception_ptr later_failure = session->TakeUnreportedFailure();
    if (RemoveEndedNode(session))
      RunExitCallback();
    for (const std::exception_ptr &failure :
         {session->leave_cause(), earlier_failure, finish_failure, later_failure})
      if (failure)
        std::rethrow_exception(failure);
  }

  // Replaces the function that Finalize calls when the process's last node has ended.
  void RegisterExitCallback(const Callback &callback) {
    const std::lock_guard<std::mutex> lock(mutex_);
    exit_callback_ = callback;
  }

  // Sets the function that gets unreported failures. See ps::SetFailureHandle.
  void set_failure_handle(const adapter::FailureHandle &handle) {
    failure_handle_.Set(handle);
  }

  void Barrier(int customer_id, int node_group) {
    if (GetNodeIDs(node_group).size() <= 1)
      return;
    adapter::CustomerRegistry::Get().OpenDefaultHandlers(false);
    const std::shared_ptr<adapter::Session> session = SessionOf(customer_id);
    const adapter::Session::NodeGuard guard(*session);
    adapter::Check(pslite_barrier(guard.node(), adapter::RolesOf(node_group)));
  }

  // Returns the ids of a group's nodes, workers first. For the id of one node, returns only that
  // id.
  const std::vector<int> &GetNodeIDs(int node_id) const {
    const Layout &job = layout();
    const auto found = job.ids.find(node_id);
    if (found == job.ids.end())
      throw Failure(PSLITE_INVALID,
                    "the job has no node or group with the id " + std::to_string(node_id));
    return found->second;
  }

  // Returns each server's range of keys. The last server also holds the few keys above its range.
  const std::vector<Range> &GetServerKeyRanges() const {
    return layout().ranges;
  }

  // Returns the nodes that are lost and not replaced, or none if `timeout` is 0. Any other
  // `timeout` is ignored: PSLITE_PEER_TIMEOUT decides when a silent node is lost.
  std::vector<int> GetDeadNodes(int timeout = 60) {
    std::unique_lock<std::mutex> lock(mutex_);
    if (!timeout || members_.empty())
      return {};
    const std::shared_ptr<adapter::Session> session = members_.front().session;
    lock.unlock();
    return session->LostNodes(adapter::kEveryone);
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
    return layout_ ? layout().worker_count : GetEnv("DMLC_NUM_WORKER", 0);
  }
  int num_servers() const {
    return layout_ ? layout().server_count : GetEnv("DMLC_NUM_SERVER", 0);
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

  // Returns the node's rank. If this process has several worker nodes, returns the rank of the one
  // that the calling thread started.
  int my_rank() const {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (const auto &entry : started_)
      if (entry.second.thread == std::this_thread::get_id())
        return IDtoRank(entry.second.session->self().id);
    return IDtoRank(van_.my_node().id);
  }

  bool is_recovery() const {
    return van_.my_node().is_recovery;
  }
  int verbose() const {
    return verbose_;
  }
  Van *van() {
    return &van_;
  }

  // Not in ps-lite: returns the session through which a customer sends.
  std::shared_ptr<adapter::Session> SessionOf(int customer_id) const {
    const std::lock_guard<std::mutex> lock(mutex_);
    return FindSession(customer_id);
  }

private:
  struct Layout {
    explicit Layout(const adapter::Session &session)
        : roles(session.roles()), worker_count(session.count(PSLITE_WORKER)),
          server_count(session.count(PSLITE_SERVER)) {
      for (const unsigned role : {PSLITE_WORKER, PSLITE_SERVER, PSLITE_SCHEDULER})
        for (int rank = 0; rank < session.count(role); rank++)
          ids[adapter::IDOf(role, rank)] = {adapter::IDOf(role, rank)};
      for (int group = kServerGroup; group <= adapter::kEveryone; group++) {
        std::vector<int> &members = ids[group];
        for (const unsigned role : {PSLITE_WORKER, PSLITE_SERVER, PSLITE_SCHEDULER})
          for (int rank = 0; (adapter::RolesOf(group) & role) && rank < session.count(role); rank++)
            members.push_back(adapter::IDOf(role, rank));
      }
      const auto count = static_cast<uint64_t>(server_count);
      for (uint64_t rank = 0; rank < count; rank++)
        ranges.emplace_back(kMaxKey / count * rank, kMaxKey / count * (rank + 1));
    }

    int roles, worker_count, server_count;
    std::map<int, std::vector<int>> ids;
    std::vector<Range> ranges;
  };

  // One of this process's nodes.
  struct Member {
    std::shared_ptr<adapter::Session> session;
    std::shared_ptr<adapter::Watchdog> watchdog;
    bool is_ending;
  };

  // A customer that has called Start: its node, and the thread that made the call.
  struct StartedCustomer {
    std::shared_ptr<adapter::Session> session;
    std::thread::id thread;
  };

  Postoffice() = default;

  const Layout &layout() const {
    const Layout *layout = layout_;
    adapter::Require(layout != nullptr, "the job is not known yet. Call ps::Start first");
    return *layout;
  }

  int roles() const {
    if (layout_)
      return layout().roles;
    const std::string role = GetEnv("DMLC_ROLE", "");
    return (role == "scheduler") * kScheduler +
           (role == "server" || role == "joint") * kServerGroup +
           (role == "worker" || role == "joint") * kWorkerGroup;
  }

  void StartCustomer(int customer_id) {
    adapter::ProcessExit::Get().AwaitEndings();
    std::unique_lock<std::mutex> lock(mutex_);
    if (started_.count(customer_id))
      return;
    std::shared_ptr<adapter::Session> session;
    if (members_.empty() && (!joining_ || HasRoomForAnother()))
      session = Join(lock);
    changed_.wait(lock, [this] { return !members_.empty() || !joining_; });
    if (members_.empty() && start_failure_)
      std::rethrow_exception(start_failure_);
    started_[customer_id] =
        StartedCustomer{session ? session : FindSession(customer_id), std::this_thread::get_id()};
  }

  // ---- The caller of these holds mutex_ ----

  // Returns whether this process may start one more worker node. A process that was given a rank
  // may have only one node.
  bool HasRoomForAnother() const {
    for (const char *name : {"PSLITE_RANK", "DMLC_WORKER_ID", "DMLC_RANK"})
      if (*GetEnv(name, ""))
        return false;
    return GetEnv("DMLC_ROLE", std::string()) == "worker" &&
           joining_ < GetEnv("DMLC_NUM_WORKER", 0);
  }

  // Starts a node, and releases the lock while it waits. On failure it sets start_failure_ and
  // returns null.
  std::shared_ptr<adapter::Session> Join(std::unique_lock<std::mutex> &lock) {
    Member member = {};
    joining_++;
    lock.unlock();
    std::exception_ptr failure = adapter::CatchException([&] {
      adapter::TranslateResourceErrors([&] {
        adapter::ProcessExit::Get().InstallHandler();
        member.session = std::make_shared<adapter::Session>();
        member.watchdog = std::make_shared<adapter::Watchdog>(member.session, &failure_handle_);
      });
    });
    lock.lock();
    if (!failure)
      failure = adapter::CatchException(
          [&] { adapter::TranslateResourceErrors([&] { AddMember(member); }); });
    if (failure && member.session) {
      Remove(member.session);
      lock.unlock();
      member.session->Leave(failure);
      member.watchdog = nullptr;
      lock.lock();
    }
    joining_--;
    changed_.notify_all();
    start_failure_ = failure;
    return failure ? nullptr : member.session;
  }

  void AddMember(const Member &member) {
    if (members_.empty()) {
      layouts_.emplace_back(*member.session);
      layout_ = &layouts_.back();
      verbose_ = GetEnv("PS_VERBOSE", 0);
      van_.node_ = member.session->self();
    }
    members_.push_back(member);
    PublishSessions();
  }

  std::vector<Member>::iterator FindMember(const std::shared_ptr<adapter::Session> &session) {
    return std::find_if(members_.begin(), members_.end(),
                        [&](const Member &member) { return member.session == session; });
  }

  // Removes a node. Returns its watchdog, which the caller must destroy outside the lock because
  // that joins a thread.
  std::shared_ptr<adapter::Watchdog> Remove(const std::shared_ptr<adapter::Session> &session) {
    const auto found = FindMember(session);
    if (found == members_.end())
      return nullptr;
    std::shared_ptr<adapter::Watchdog> watchdog = found->watchdog;
    members_.erase(found);
    for (auto entry = started_.begin(); entry != started_.end();)
      entry = entry->second.session == session ? started_.erase(entry) : std::next(entry);
    adapter::CatchException(
        [this] { PublishSessions(); }); // if this fails, the ended node stays listed, harmlessly
    return watchdog;
  }

  void PublishSessions() {
    std::vector<std::shared_ptr<adapter::Session>> sessions;
    sessions.reserve(members_.size());
    for (const Member &member : members_)
      sessions.push_back(member.session);
    van_.ready_ = !sessions.empty();
    adapter::CustomerRegistry::Get().SetSessions(sessions);
  }

  std::shared_ptr<adapter::Session> FindSession(int customer_id) const {
    const auto found = started_.find(customer_id);
    if (found != started_.end())
      return found->second.session;
    adapter::Require(!members_.empty(),
                     "this process is in no job. Call ps::Start first, and ps::Finalize last");
    for (const Member &member : members_)
      if (!member.is_ending)
        return member.session;
    return members_.front().session;
  }

  // ---- Ending ----

  static bool TakesCommands() {
    return adapter::CustomerRegistry::Get().Any(
        [](Customer &customer) { return customer.takes_commands.load(); });
  }

  static bool IsInHandler() {
    return adapter::CustomerRegistry::Get().Any(
        [](Customer &customer) { return customer.task_queue->IsCurrentThread(); });
  }

  void ThrowIfOnAdapterThread() const {
    bool is_adapter_thread = IsInHandler();
    const std::lock_guard<std::mutex> lock(mutex_);
    for (const Member &member : members_)
      is_adapter_thread =
          is_adapter_thread || member.watchdog->thread_id() == std::this_thread::get_id();
    if (is_adapter_thread)
      throw Failure(PSLITE_DEADLOCK, "ps::Finalize was called from a handler or a callback, whose "
                                     "end it waits for. Call it on a thread of the program's own");
  }

  // Forgets that a customer has started. If it was the last one on its node, returns that node's
  // session, which the caller must end.
  std::shared_ptr<adapter::Session> RemoveCustomer(int customer_id) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = started_.find(customer_id);
    if (found == started_.end())
      return nullptr;
    std::shared_ptr<adapter::Session> session = found->second.session;
    started_.erase(found);
    for (const auto &entry : started_)
      if (entry.second.session == session)
        return nullptr;
    // A customer may have started on a node that another is ending already.
    for (Member &member : members_)
      if (member.session == session && !member.is_ending) {
        member.is_ending = true;
        return session;
      }
    return nullptr;
  }

  // Removes a node that has ended, and returns whether it was this process's last node.
  bool RemoveEndedNode(const std::shared_ptr<adapter::Session> &session) {
    std::shared_ptr<adapter::Watchdog> watchdog;
    const std::lock_guard<std::mutex> lock(mutex_);
    watchdog = Remove(session);
    return members_.empty();
  }

  void RunExitCallback() {
    Callback callback;
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      callback.swap(exit_callback_);
    }
    if (callback)
      callback();
  }

  // Finishes the node on another thread. Leaving at once would make the node count as lost, and the
  // job fail. The watchdog keeps running until then, to reject the requests that wait for a lost
  // node.
  void FinishInBackground(const std::shared_ptr<adapter::Session> &session) {
    std::unique_lock<std::mutex> lock(mutex_);
    const std::shared_ptr<adapter::Watchdog> watchdog = FindMember(session)->watchdog;
    lock.unlock();
    const std::thread::id watchdog_thread = watchdog->thread_id();
    const auto can_end = [session, watchdog_thread] {
      return session->requests().IsZero() && !IsInHandler() &&
             std::this_thread::get_id() != watchdog_thread;
    };
    const auto end = [session, watchdog] {
      if (adapter::ProcessExit::Get().is_failure())
        session->Leave(adapter::ProcessExit::Get().Cause());
      else if (const std::exception_ptr failure =
                   adapter::CatchException([&] { session->Finish(false); }))
        adapter::Warn("ps::Finalize failed", failure);
    };
    const std::exception_ptr failure = adapter::CatchException([&] {
      adapter::TranslateResourceErrors(
          [&] { adapter::ProcessExit::Get().EndInBackground(end, can_end); });
    });
    if (failure)
      session->Leave(failure);
  }

  adapter::Replaceable<adapter::FailureHandle> failure_handle_;
  std::atomic<const Layout *> layout_{nullptr};
  std::atomic<int> verbose_{0};
  Van van_;

  mutable std::mutex mutex_; // guards the rest
  std::condition_variable changed_;
  int joining_ = 0; // the number of nodes that are joining
  std::exception_ptr start_failure_;
  std::deque<Layout> layouts_; // kept for every job, since the program may refer into them
  std::vector<Member> members_;
  std::map<int, StartedCustomer> started_; // by customer id
  Callback exit_callback_;
};

} // namespace ps

#ifndef PS_VLOG
#define PS_VLOG(level) LOG_IF(INFO, (level) <= ::ps::Postoffice::Get()->verbose())
#endif

#endif
