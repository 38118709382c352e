// Starts and ends the nodes of this process, and knows which customer uses which. Any thread may
// use it.
#ifndef PS_INTERNAL_LOCAL_NODES_H_
#define PS_INTERNAL_LOCAL_NODES_H_

#include "ps/internal/layout.h"
#include "ps/internal/replaceable.h"
#include "ps/internal/role_pair.h"
#include "ps/internal/watchdog.h"

namespace ps {
namespace adapter {

class LocalNodes {
public:
  using Callback = std::function<void()>;

  PSLITE_API static LocalNodes &Get() {
    static auto *const instance = new LocalNodes();
    return *instance;
  }

  // Joins the job, and blocks until every node has joined. If a customer starts while another is
  // still joining, it becomes a separate worker node, provided that the job has room for one. Any
  // other customer shares the first customer's node.
  void Start(int customer_id, const StartOptions &options) {
    TranslateResourceErrors([&] { StartCustomer(customer_id, options); });
  }

  // Ends the customer's node, if no other customer still uses it. Without `do_barrier` the node
  // finishes in the background, and the exit of the process waits for that.
  void Finalize(int customer_id, bool do_barrier) {
    if (ProcessExit::Get().is_failure())
      return; // called during a failing exit, so the node must not count as finished
    ThrowIfOnAdapterThread();
    CustomerRegistry::Get().OpenDefaultHandlers(false);
    const std::shared_ptr<Session> session = RemoveCustomer(customer_id);
    if (!session)
      return;
    if (do_barrier)
      session->AwaitLastRequests();
    const std::exception_ptr earlier_failure = session->TakeUnreportedFailure();
    const std::exception_ptr finish_failure = CatchException(
        [&] { do_barrier ? session->Finish(TakesCommands()) : FinishInBackground(session); });
    for (const std::shared_ptr<Customer> &customer : CustomerRegistry::Get().Customers())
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
  void set_failure_handle(const FailureHandle &handle) {
    failure_handle_.Set(handle);
  }

  void Barrier(int customer_id, int node_group) {
    if (layout().NodeIDs(node_group).size() <= 1)
      return;
    CustomerRegistry::Get().OpenDefaultHandlers(false);
    const std::shared_ptr<Session> session = SessionOf(customer_id);
    const Session::NodeGuard guard(*session);
    Check(pslite_barrier(guard.node(), RolesOf(node_group)));
  }

  // Returns the nodes that are lost and not replaced.
  std::vector<int> LostNodes() {
    std::unique_lock<std::mutex> lock(mutex_);
    if (members_.empty())
      return {};
    const std::shared_ptr<Session> session = members_.front().session;
    lock.unlock();
    return session->LostNodes(kEveryone);
  }

  // Returns the node's id. If this process has several worker nodes, returns the id of the one that
  // the calling thread started.
  int CallersID() const {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (const auto &entry : started_)
      if (entry.second.thread == std::this_thread::get_id())
        return entry.second.session->self().id;
    return self(0).id;
  }

  // Returns the session through which a customer sends.
  std::shared_ptr<Session> SessionOf(int customer_id) const {
    const std::lock_guard<std::mutex> lock(mutex_);
    return FindSession(customer_id);
  }

  // These describe the latest job, even after Finalize.
  bool has_layout() const {
    return layout_ != nullptr;
  }
  const Layout &layout() const {
    const Layout *layout = layout_;
    Require(layout != nullptr, "the job is not known yet. Call ps::Start first");
    return *layout;
  }
  const Node &self(unsigned role) const {
    Require(has_layout(), "this node has no id yet. Call ps::Start first");
    return layout().SelfAs(role);
  }
  int verbose() const {
    return verbose_;
  }

  // Before Start, this reads the environment.
  int roles() const {
    if (layout_)
      return layout().roles;
    const std::string role = GetEnv("DMLC_ROLE", "");
    return (role == "scheduler") * kScheduler +
           (role == "server" || role == "joint") * kServerGroup +
           (role == "worker" || role == "joint") * kWorkerGroup;
  }

  bool is_in_job() const {
    return is_in_job_;
  }

  RolePair barrier_pair, finalize_pair;

private:
  // One of this process's nodes.
  struct Member {
    std::shared_ptr<Session> session;
    std::shared_ptr<Watchdog> watchdog;
    bool is_ending;
  };

  // A customer that has called Start: its node, and the thread that made the call.
  struct StartedCustomer {
    std::shared_ptr<Session> session;
    std::thread::id thread;
  };

  LocalNodes() = default;

  void StartCustomer(int customer_id, const StartOptions &options) {
    ProcessExit::Get().AwaitEndings();
    std::unique_lock<std::mutex> lock(mutex_);
    if (started_.count(customer_id))
      return;
    std::shared_ptr<Session> session;
    if (members_.empty() && (!joining_ || (!options.follows_fork && HasRoomForAnother())))
      session = Join(lock, options);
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
  std::shared_ptr<Session> Join(std::unique_lock<std::mutex> &lock, const StartOptions &options) {
    Member member = {};
    joining_++;
    lock.unlock();
    std::exception_ptr failure = CatchException([&] {
      TranslateResourceErrors([&] {
        ProcessExit::Get().InstallHandler();
        member.session = std::make_shared<Session>(options);
        member.watchdog = std::make_shared<Watchdog>(member.session, &failure_handle_);
      });
    });
    lock.lock();
    if (!failure)
      failure = CatchException([&] { TranslateResourceErrors([&] { AddMember(member); }); });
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
    }
    members_.push_back(member);
    PublishSessions();
  }

  std::vector<Member>::iterator FindMember(const std::shared_ptr<Session> &session) {
    return std::find_if(members_.begin(), members_.end(),
                        [&](const Member &member) { return member.session == session; });
  }

  // Removes a node. Returns its watchdog, which the caller must destroy outside the lock because
  // that joins a thread.
  std::shared_ptr<Watchdog> Remove(const std::shared_ptr<Session> &session) {
    const auto found = FindMember(session);
    if (found == members_.end())
      return nullptr;
    std::shared_ptr<Watchdog> watchdog = found->watchdog;
    members_.erase(found);
    for (auto entry = started_.begin(); entry != started_.end();)
      entry = entry->second.session == session ? started_.erase(entry) : std::next(entry);
    CatchException(
        [this] { PublishSessions(); }); // if this fails, the ended node stays listed, harmlessly
    return watchdog;
  }

  void PublishSessions() {
    std::vector<std::shared_ptr<Session>> sessions;
    sessions.reserve(members_.size());
    for (const Member &member : members_)
      sessions.push_back(member.session);
    is_in_job_ = !sessions.empty();
    CustomerRegistry::Get().SetSessions(sessions);
  }

  std::shared_ptr<Session> FindSession(int customer_id) const {
    const auto found = started_.find(customer_id);
    if (found != started_.end())
      return found->second.session;
    Require(!members_.empty(),
            "this process is in no job. Call ps::Start first, and ps::Finalize last");
    for (const Member &member : members_)
      if (!member.is_ending)
        return member.session;
    return members_.front().session;
  }

  // ---- Ending ----

  static bool TakesCommands() {
    return CustomerRegistry::Get().Any(
        [](Customer &customer) { return customer.takes_commands.load(); });
  }

  static bool IsInHandler() {
    return CustomerRegistry::Get().Any(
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
  std::shared_ptr<Session> RemoveCustomer(int customer_id) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = started_.find(customer_id);
    if (found == started_.end())
      return nullptr;
    std::shared_ptr<Session> session = found->second.session;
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
  bool RemoveEndedNode(const std::shared_ptr<Session> &session) {
    std::shared_ptr<Watchdog> watchdog;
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
  void FinishInBackground(const std::shared_ptr<Session> &session) {
    std::unique_lock<std::mutex> lock(mutex_);
    const std::shared_ptr<Watchdog> watchdog = FindMember(session)->watchdog;
    lock.unlock();
    const std::thread::id watchdog_thread = watchdog->thread_id();
    const auto can_end = [session, watchdog_thread] {
      return session->requests().IsZero() && !IsInHandler() &&
             std::this_thread::get_id() != watchdog_thread;
    };
    const auto end = [session, watchdog] {
      if (ProcessExit::Get().is_failure())
        session->Leave(ProcessExit::Get().Cause());
      else if (const std::exception_ptr failure = CatchException([&] { session->Finish(false); }))
        Warn("ps::Finalize failed", failure);
    };
    const std::exception_ptr failure = CatchException([&] {
      TranslateResourceErrors([&] { ProcessExit::Get().EndInBackground(end, can_end); });
    });
    if (failure)
      session->Leave(failure);
  }

  Replaceable<FailureHandle> failure_handle_;
  std::atomic<const Layout *> layout_{nullptr};
  std::atomic<int> verbose_{0};
  std::atomic<bool> is_in_job_{false};

  mutable std::mutex mutex_; // guards the rest
  std::condition_variable changed_;
  int joining_ = 0; // the number of nodes that are joining
  std::exception_ptr start_failure_;
  std::deque<Layout> layouts_; // kept for every job, since the program may refer into them
  std::vector<Member> members_;
  std::map<int, StartedCustomer> started_; // by customer id
  Callback exit_callback_;
};

} // namespace adapter
} // namespace ps

#endif
