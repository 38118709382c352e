// This process's part in the job: starting, ending, barriers, and who is who.
#ifndef PS_INTERNAL_POSTOFFICE_H_
#define PS_INTERNAL_POSTOFFICE_H_

#include "ps/internal/van.h"
#include "ps/internal/watch.h"

namespace ps {

// The queries may be called from any thread, and keep their answers after Finalize.
class Postoffice {
public:
  using Callback = std::function<void()>;

  PSLITE_API static Postoffice *Get() {
    static auto *const only = new Postoffice();
    return only;
  }

  // Returns when every node has joined. A customer that starts while another is still joining is a
  // worker of its own, if the job has room; any other shares the node of the first.
  void Start(int customer_id, const char * /*argv0*/, bool /*do_barrier*/) {
    face::WithResources([&] { Enter(customer_id); });
  }

  // A node ends with the last customer that started on it. Without `do_barrier` it ends in the
  // background, and the process's exit waits for that.
  void Finalize(int customer_id, bool do_barrier = true) {
    if (face::Exit::Get().is_failure())
      return; // a destructor or an atexit function calls, and the node must not count as finished
    RefuseOwnThreads();
    face::Directory::Get().OpenDefaults(false);
    const std::shared_ptr<face::Session> session = Retire(customer_id);
    if (!session)
      return;
    if (do_barrier)
      session->requests().AwaitZero();
    const std::exception_ptr before = session->TakeUntold();
    const std::exception_ptr own = face::Attempt(
        [&] { do_barrier ? session->Finish(TakesCommands()) : FinishInBackground(session); });
    for (const std::shared_ptr<Customer> &customer : face::Directory::Get().Customers())
      customer->mailbox->Drain();
    const std::exception_ptr meanwhile = session->TakeUntold();
    if (Dismiss(session))
      RunExitCallback();
    for (const std::exception_ptr &failure : {session->left_for(), before, own, meanwhile})
      if (failure)
        std::rethrow_exception(failure);
  }

  // Replaces the function that Finalize calls when the process's last node has ended.
  void RegisterExitCallback(const Callback &callback) {
    const std::lock_guard<std::mutex> lock(mutex_);
    exit_callback_ = callback;
  }

  // Replaces the default, which is to leave the job. See ps::SetFailureHandle.
  void set_failure_handle(const face::FailureHandle &handle) {
    failure_handle_.Set(handle);
  }

  void Barrier(int customer_id, int node_group) {
    if (GetNodeIDs(node_group).size() <= 1)
      return;
    face::Directory::Get().OpenDefaults(false);
    const std::shared_ptr<face::Session> session = SessionOf(customer_id);
    const face::Session::Use use(*session);
    face::Check(pslite_barrier(use.node(), face::RolesOf(node_group)));
  }

  // The nodes of a group, workers first; or the one node of that id.
  const std::vector<int> &GetNodeIDs(int node_id) const {
    const Layout &job = layout();
    const auto found = job.ids.find(node_id);
    if (found == job.ids.end())
      throw Failure(PSLITE_INVALID,
                    "the job has no node or group with the id " + std::to_string(node_id));
    return found->second;
  }

  // The last server also holds the few keys beyond the end of its range.
  const std::vector<Range> &GetServerKeyRanges() const {
    return layout().ranges;
  }

  // The nodes that are lost and not replaced, or none if `timeout` is 0. It is PSLITE_PEER_TIMEOUT
  // that says when a silent node is lost.
  std::vector<int> GetDeadNodes(int timeout = 60) {
    std::unique_lock<std::mutex> lock(mutex_);
    if (!timeout || members_.empty())
      return {};
    const std::shared_ptr<face::Session> session = members_.front().session;
    lock.unlock();
    return session->LostNodes(face::kEveryone);
  }

  static int WorkerRankToID(int rank) {
    return face::IDOf(PSLITE_WORKER, rank);
  }
  static int ServerRankToID(int rank) {
    return face::IDOf(PSLITE_SERVER, rank);
  }
  static int IDtoRank(int id) {
    return face::RankOf(id);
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

  // Where customers are workers of their own, that of the one that this thread started.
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

  // The face's own: the node through which a customer sends.
  std::shared_ptr<face::Session> SessionOf(int customer_id) const {
    const std::lock_guard<std::mutex> lock(mutex_);
    return FindSession(customer_id);
  }

private:
  struct Layout {
    explicit Layout(const face::Session &session)
        : roles(session.roles()), worker_count(session.count(PSLITE_WORKER)),
          server_count(session.count(PSLITE_SERVER)) {
      for (const unsigned role : {PSLITE_WORKER, PSLITE_SERVER, PSLITE_SCHEDULER})
        for (int rank = 0; rank < session.count(role); rank++)
          ids[face::IDOf(role, rank)] = {face::IDOf(role, rank)};
      for (int group = kServerGroup; group <= face::kEveryone; group++) {
        std::vector<int> &members = ids[group];
        for (const unsigned role : {PSLITE_WORKER, PSLITE_SERVER, PSLITE_SCHEDULER})
          for (int rank = 0; (face::RolesOf(group) & role) && rank < session.count(role); rank++)
            members.push_back(face::IDOf(role, rank));
      }
      const auto count = static_cast<uint64_t>(server_count);
      for (uint64_t rank = 0; rank < count; rank++)
        ranges.emplace_back(kMaxKey / count * rank, kMaxKey / count * (rank + 1));
    }

    int roles, worker_count, server_count;
    std::map<int, std::vector<int>> ids;
    std::vector<Range> ranges;
  };

  struct Member {
    std::shared_ptr<face::Session> session;
    std::shared_ptr<face::Watch> watch;
    bool is_ending;
  };

  struct Started {
    std::shared_ptr<face::Session> session;
    std::thread::id thread;
  };

  Postoffice() = default;

  const Layout &layout() const {
    const Layout *layout = layout_;
    face::Require(layout != nullptr, "the job is not known yet. Call ps::Start first");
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

  void Enter(int customer_id) {
    face::Exit::Get().AwaitEndings();
    std::unique_lock<std::mutex> lock(mutex_);
    if (started_.count(customer_id))
      return;
    std::shared_ptr<face::Session> session;
    if (members_.empty() && (!joining_ || HasRoomForAnother()))
      session = Join(lock);
    changed_.wait(lock, [this] { return !members_.empty() || !joining_; });
    if (members_.empty() && start_failure_)
      std::rethrow_exception(start_failure_);
    started_[customer_id] =
        Started{session ? session : FindSession(customer_id), std::this_thread::get_id()};
  }

  // ---- Under the lock ----

  // A process that was given a rank is one node.
  bool HasRoomForAnother() const {
    for (const char *name : {"PSLITE_RANK", "DMLC_WORKER_ID", "DMLC_RANK"})
      if (*GetEnv(name, ""))
        return false;
    return GetEnv("DMLC_ROLE", std::string()) == "worker" &&
           joining_ < GetEnv("DMLC_NUM_WORKER", 0);
  }

  // Returns null after a failure.
  std::shared_ptr<face::Session> Join(std::unique_lock<std::mutex> &lock) {
    Member member = {};
    joining_++;
    lock.unlock();
    std::exception_ptr failure = face::Attempt([&] {
      face::WithResources([&] {
        face::Exit::Get().Watch();
        member.session = std::make_shared<face::Session>();
        member.watch = std::make_shared<face::Watch>(member.session, &failure_handle_);
      });
    });
    lock.lock();
    if (!failure)
      failure = face::Attempt([&] { face::WithResources([&] { Admit(member); }); });
    if (failure && member.session) {
      Remove(member.session);
      lock.unlock();
      member.session->Leave(failure);
      member.watch = nullptr;
      lock.lock();
    }
    joining_--;
    changed_.notify_all();
    start_failure_ = failure;
    return failure ? nullptr : member.session;
  }

  void Admit(const Member &member) {
    if (members_.empty()) {
      layouts_.emplace_back(*member.session);
      layout_ = &layouts_.back();
      verbose_ = GetEnv("PS_VERBOSE", 0);
      van_.node_ = member.session->self();
    }
    members_.push_back(member);
    Publish();
  }

  std::vector<Member>::iterator FindMember(const std::shared_ptr<face::Session> &session) {
    return std::find_if(members_.begin(), members_.end(),
                        [&](const Member &member) { return member.session == session; });
  }

  // Returns its watch, to be joined outside the lock.
  std::shared_ptr<face::Watch> Remove(const std::shared_ptr<face::Session> &session) {
    const auto found = FindMember(session);
    if (found == members_.end())
      return nullptr;
    std::shared_ptr<face::Watch> watch = found->watch;
    members_.erase(found);
    for (auto entry = started_.begin(); entry != started_.end();)
      entry = entry->second.session == session ? started_.erase(entry) : std::next(entry);
    face::Attempt([this] { Publish(); }); // a node that stays listed is one that does nothing
    return watch;
  }

  void Publish() {
    std::vector<std::shared_ptr<face::Session>> sessions;
    sessions.reserve(members_.size());
    for (const Member &member : members_)
      sessions.push_back(member.session);
    van_.ready_ = !sessions.empty();
    face::Directory::Get().SetSessions(sessions);
  }

  std::shared_ptr<face::Session> FindSession(int customer_id) const {
    const auto found = started_.find(customer_id);
    if (found != started_.end())
      return found->second.session;
    face::Require(!members_.empty(),
                  "this process is in no job. Call ps::Start first, and ps::Finalize last");
    for (const Member &member : members_)
      if (!member.is_ending)
        return member.session;
    return members_.front().session;
  }

  // ---- Ending ----

  static bool TakesCommands() {
    return face::Directory::Get().Any(
        [](Customer &customer) { return customer.takes_commands.load(); });
  }

  static bool IsInHandler() {
    return face::Directory::Get().Any(
        [](Customer &customer) { return customer.mailbox->IsCurrent(); });
  }

  void RefuseOwnThreads() const {
    bool is_ours = IsInHandler();
    const std::lock_guard<std::mutex> lock(mutex_);
    for (const Member &member : members_)
      is_ours = is_ours || member.watch->thread_id() == std::this_thread::get_id();
    if (is_ours)
      throw Failure(PSLITE_DEADLOCK, "ps::Finalize was called from a handler or a callback, whose "
                                     "end it waits for. Call it on a thread of the program's own");
  }

  // Returns the node that the caller must now end, if any.
  std::shared_ptr<face::Session> Retire(int customer_id) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = started_.find(customer_id);
    if (found == started_.end())
      return nullptr;
    std::shared_ptr<face::Session> session = found->second.session;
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

  // Returns whether it was the last.
  bool Dismiss(const std::shared_ptr<face::Session> &session) {
    std::shared_ptr<face::Watch> watch;
    const std::lock_guard<std::mutex> lock(mutex_);
    watch = Remove(session);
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

  // Leaving at once would make this node a lost one, and the job a failure.
  // The watch goes along, to end the rounds that a loss would make endless.
  void FinishInBackground(const std::shared_ptr<face::Session> &session) {
    std::unique_lock<std::mutex> lock(mutex_);
    const std::shared_ptr<face::Watch> watch = FindMember(session)->watch;
    lock.unlock();
    const std::thread::id watcher = watch->thread_id();
    const auto can_end = [session, watcher] {
      return session->requests().IsZero() && !IsInHandler() &&
             std::this_thread::get_id() != watcher;
    };
    const auto end = [session, watch] {
      if (face::Exit::Get().is_failure())
        session->Leave(face::Exit::Get().Cause());
      else if (const std::exception_ptr failure = face::Attempt([&] { session->Finish(false); }))
        face::Warn("ps::Finalize failed", failure);
    };
    const std::exception_ptr failure = face::Attempt(
        [&] { face::WithResources([&] { face::Exit::Get().EndLater(end, can_end); }); });
    if (failure)
      session->Leave(failure);
  }

  face::Replaceable<face::FailureHandle> failure_handle_;
  std::atomic<const Layout *> layout_{nullptr};
  std::atomic<int> verbose_{0};
  Van van_;

  mutable std::mutex mutex_; // guards the rest
  std::condition_variable changed_;
  int joining_ = 0; // nodes
  std::exception_ptr start_failure_;
  std::deque<Layout> layouts_; // of every job so far: the program may hold references into them
  std::vector<Member> members_;
  std::map<int, Started> started_; // by customer id
  Callback exit_callback_;
};

} // namespace ps

#ifndef PS_VLOG
#define PS_VLOG(level) LOG_IF(INFO, (level) <= ::ps::Postoffice::Get()->verbose())
#endif

#endif
