// A queue of tasks and the thread that runs them, one at a time and in order. Each customer has
// one, for its handlers and callbacks. Any thread may post a task.
//
// While its tasks are quick, the idle thread lends itself to the node that they come from. It then
// receives the next request or answer itself, and no thread has to wake another. Tasks always run
// outside the library, so they may block: the node's own thread then takes over.
#ifndef PS_INTERNAL_TASK_QUEUE_H_
#define PS_INTERNAL_TASK_QUEUE_H_

#include "ps/internal/session.h"
#include "pslite/compose.h"

#include <chrono>
#include <deque>
#include <pthread.h>
#include <sched.h>

namespace ps {
namespace adapter {

class TaskQueue : public std::enable_shared_from_this<TaskQueue> {
public:
  // Starts the thread if it is not running. Post would start it too, but a call from the program
  // can throw a failure to the program.
  void Start() {
    if (thread_id_.load() != std::thread::id())
      return;
    const std::lock_guard<std::mutex> lock(mutex_);
    StartThread();
  }

  // Queues `run`, which must not throw. Returns false if the queue is closed. A task that comes
  // from a push or a pull names its `session`, and the `role` for which to lend the thread
  // afterwards, or 0 for none. `bytes` is the memory that the task holds. Unless it is 0, the call
  // blocks while the queue is full, which slows the workers when a handler is slower than they are.
  bool Post(std::function<void()> run, Session *session = nullptr, unsigned role = 0,
            size_t bytes = 0) {
    std::unique_lock<std::mutex> lock(mutex_);
    if (bytes && is_full_ && !IsLentThread())
      AwaitRoom(&lock);
    if (closed_)
      return false;
    StartThread();
    tasks_.push_back(Task{std::move(run), bytes});
    queued_bytes_ += bytes;
    posted_count_++;
    UpdateFullness();
    if (session && session != source_.get())
      source_ = session->shared_from_this();
    source_role_ = session ? role : source_role_;
    Wake(&lock);
    return true;
  }

  bool IsCurrentThread() const {
    return thread_id_.load() == std::this_thread::get_id();
  }

  // Waits until the tasks that have been posted so far have run.
  void Drain() {
    std::unique_lock<std::mutex> lock(mutex_);
    const uint64_t wanted = posted_count_;
    done_.wait(lock, [&] { return done_count_ >= wanted; });
  }

  // Refuses new tasks, and waits until the thread has run the queued ones and ended. If that thread
  // is the caller, it does not wait.
  void Close() {
    std::unique_lock<std::mutex> lock(mutex_);
    closed_ = true;
    std::thread thread = std::move(thread_);
    Wake(&lock);
    if (thread.joinable() && IsCurrentThread())
      thread.detach();
    else if (thread.joinable())
      thread.join();
  }

private:
  struct Task {
    std::function<void()> run;
    size_t bytes;
  };

  // The usual limit is small, so that values are still in the CPU's cache when their handler reads
  // them.
  enum : size_t { kLimit = 2 << 20, kHardLimit = 256 << 20 };

  // The thread is lent while its tasks take less than kTaskAllowance on average. Slower tasks gain
  // from having another thread receive meanwhile. kMaxBalance bounds how long the past counts.
  enum : int64_t { kTaskAllowance = 400, kMaxBalance = 4000 }; // in microseconds

  // A lent thread must not block on a full queue, which may be its own or wait for its own. So it
  // overfills the queue with what it is receiving, and no thread is lent while any queue is full.
  PSLITE_API static std::atomic<int> &FullQueueCount() {
    static std::atomic<int> count{0};
    return count;
  }
  PSLITE_API static bool &IsLentThread() {
    static thread_local bool is_lent = false;
    return is_lent;
  }

  void UpdateFullness() {
    if (is_full_ == (queued_bytes_ >= limit_))
      return;
    is_full_ = !is_full_;
    FullQueueCount() += is_full_ ? 1 : -1;
  }

  // Tells the thread that it has something to do, and releases the lock.
  void Wake(std::unique_lock<std::mutex> *lock) {
    if (borrower_ && !is_needed_.exchange(true) && !IsCurrentThread())
      pslite_recall_threads(borrower_, lent_role_);
    lock->unlock();
    posted_.notify_one();
  }

  void StartThread() {
    if (closed_ || thread_.joinable())
      return;
    thread_ = TranslateResourceErrors(
        [this] { return std::thread(&TaskQueue::Run, shared_from_this()); });
    thread_id_ = thread_.get_id();
  }

  // A blocked poster resumes when the queue is half empty, so that one wake-up serves many tasks.
  bool HasRoom() const {
    return queued_bytes_ <= limit_ / 2;
  }

  // Blocks until there is room. A stalled handler may be waiting for a request to another
  // application, which cannot be received while this call blocks. So each second without progress
  // raises the limit, up to kHardLimit.
  void AwaitRoom(std::unique_lock<std::mutex> *lock) {
    while (!HasRoom()) {
      const uint64_t before = done_count_;
      if (has_room_.wait_for(*lock, std::chrono::seconds(1), [this] { return HasRoom(); }) ||
          done_count_ != before)
        continue;
      if (queued_bytes_ < kHardLimit) {
        limit_ = queued_bytes_ + kLimit;
        return UpdateFullness();
      }
      if (!has_warned_)
        Warn("this server receives nothing more until its handler returns",
             "256 MiB of requests wait for that handler. If it waits for a later request, let it "
             "keep the KVMeta and return, and call Response afterwards");
      has_warned_ = true;
    }
  }

  // Switches this thread to SCHED_BATCH. With few cores it would otherwise preempt the posting
  // thread for every single task.
  static void StopPreempting() {
    const sched_param none = {};
    if (sched_getscheduler(0) == SCHED_OTHER)
      sched_setscheduler(0, SCHED_BATCH, &none);
  }

  void RunTask(std::unique_lock<std::mutex> *lock) {
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    queued_bytes_ -= task.bytes;
    if (tasks_.empty())
      limit_ = kLimit;
    UpdateFullness();
    const bool has_room = HasRoom();
    lock->unlock();
    if (has_room)
      has_room_.notify_all();
    task.run();
    task.run = nullptr;
    lock->lock();
    done_count_++;
    done_.notify_all();
  }

  // Runs tasks until none is left. Returns how many microseconds of their allowance they have
  // saved.
  int64_t RunTasks(std::unique_lock<std::mutex> *lock) {
    const auto start = std::chrono::steady_clock::now();
    int64_t allowance = 0;
    for (; !tasks_.empty(); allowance += kTaskAllowance)
      RunTask(lock);
    return allowance - (std::chrono::steady_clock::now() - start) / std::chrono::microseconds(1);
  }

  static int IsNeeded(void *queue) {
    return static_cast<TaskQueue *>(queue)->is_needed_ || FullQueueCount() != 0;
  }

  // Lends the thread to the source of its tasks. If the node expects the thread but won't get it,
  // this has the node's own thread take over.
  void Lend(std::unique_lock<std::mutex> *lock, bool has_quick_tasks) {
    const unsigned role = has_quick_tasks && !closed_ && !FullQueueCount() ? source_role_ : 0;
    if (!role && !lent_role_)
      return;
    const std::shared_ptr<Session> session = source_;
    const Session::NodeGuard guard(*session);
    pslite_node *const node = guard ? guard.node() : nullptr;
    if (node && lent_role_ && lent_role_ != role)
      pslite_recall_threads(node, lent_role_);
    lent_role_ = role;
    if (!node || !role)
      return;
    borrower_ = node;
    is_needed_ = false;
    lock->unlock();
    IsLentThread() = true;
    pslite_lend_thread(node, role, IsNeeded, this);
    IsLentThread() = false;
    lock->lock();
    borrower_ = nullptr;
  }

  void Run() {
    pthread_setname_np(pthread_self(), "ps-customer");
    StopPreempting();
    std::unique_lock<std::mutex> lock(mutex_);
    for (int64_t balance = -kMaxBalance;;) {
      posted_.wait(lock, [this] { return closed_ || !tasks_.empty(); });
      if (tasks_.empty())
        break;
      balance = std::max<int64_t>(-kMaxBalance,
                                  std::min<int64_t>(balance + RunTasks(&lock), kMaxBalance));
      Lend(&lock, balance > 0);
    }
    thread_id_ = std::thread::id();
  }

  std::atomic<std::thread::id> thread_id_{std::thread::id()};
  std::atomic<bool> is_needed_{false}; // the lent thread has something to do
  std::mutex mutex_;                   // guards the rest
  std::condition_variable posted_, has_room_, done_;
  std::thread thread_;
  std::deque<Task> tasks_;
  size_t queued_bytes_ = 0; // of the tasks in the queue
  size_t limit_ = kLimit;
  uint64_t posted_count_ = 0, done_count_ = 0;
  bool is_full_ = false, closed_ = false, has_warned_ = false;
  std::shared_ptr<Session> source_; // of the latest task that named one
  unsigned source_role_ = 0;
  unsigned lent_role_ = 0;          // for which the thread was lent when it was last idle, or 0
  pslite_node *borrower_ = nullptr; // set while the thread is lent
};

} // namespace adapter
} // namespace ps

#endif
