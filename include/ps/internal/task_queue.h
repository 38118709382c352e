// A queue of tasks and the thread that runs them, one at a time and in order. Each customer has
// one, for its handlers and callbacks. Any thread may post a task.
#ifndef PS_INTERNAL_TASK_QUEUE_H_
#define PS_INTERNAL_TASK_QUEUE_H_

#include "ps/internal/utils.h"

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

  // Queues `run`, which must not throw. Returns false if the queue is closed. `bytes` is the memory
  // that the task holds. Unless it is 0, the call blocks while the queue is full, which slows the
  // workers when a handler is slower than they are.
  bool Post(std::function<void()> run, size_t bytes = 0) {
    std::unique_lock<std::mutex> lock(mutex_);
    if (bytes && queued_bytes_ >= limit_)
      AwaitRoom(&lock);
    if (closed_)
      return false;
    StartThread();
    tasks_.push_back(Task{std::move(run), bytes});
    queued_bytes_ += bytes;
    posted_count_++;
    lock.unlock();
    posted_.notify_one();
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
    lock.unlock();
    posted_.notify_one();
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
        return;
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

  void Run() {
    pthread_setname_np(pthread_self(), "ps-customer");
    StopPreempting();
    std::unique_lock<std::mutex> lock(mutex_);
    for (;;) {
      posted_.wait(lock, [this] { return closed_ || !tasks_.empty(); });
      if (tasks_.empty())
        break;
      Task task = std::move(tasks_.front());
      tasks_.pop_front();
      queued_bytes_ -= task.bytes;
      if (tasks_.empty())
        limit_ = kLimit;
      const bool has_room = HasRoom();
      lock.unlock();
      if (has_room)
        has_room_.notify_all();
      task.run();
      task.run = nullptr;
      lock.lock();
      done_count_++;
      done_.notify_all();
    }
    thread_id_ = std::thread::id();
  }

  std::atomic<std::thread::id> thread_id_{std::thread::id()};
  std::mutex mutex_; // guards the rest
  std::condition_variable posted_, has_room_, done_;
  std::thread thread_;
  std::deque<Task> tasks_;
  size_t queued_bytes_ = 0; // of the tasks in the queue
  size_t limit_ = kLimit;
  uint64_t posted_count_ = 0, done_count_ = 0;
  bool closed_ = false, has_warned_ = false;
};

} // namespace adapter
} // namespace ps

#endif
