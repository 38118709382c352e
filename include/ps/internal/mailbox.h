// A customer's own thread, which runs its handlers and callbacks one at a time and in order.
#ifndef PS_INTERNAL_MAILBOX_H_
#define PS_INTERNAL_MAILBOX_H_

#include "ps/internal/utils.h"

#include <chrono>
#include <deque>
#include <pthread.h>
#include <sched.h>

namespace ps {
namespace face {

class Mailbox : public std::enable_shared_from_this<Mailbox> {
public:
  // Starts the thread now, where a failure can be thrown to the program.
  void Start() {
    if (thread_id_.load() != std::thread::id())
      return;
    const std::lock_guard<std::mutex> lock(mutex_);
    StartThread();
  }

  // Returns false once the mailbox is closed. `run` must not throw. A letter that weighs anything
  // waits for room, which holds the workers back when a handler is slower than they are.
  bool Post(std::function<void()> run, size_t weight = 0) {
    std::unique_lock<std::mutex> lock(mutex_);
    if (weight && weight_ >= max_weight_)
      AwaitRoom(&lock);
    if (closed_)
      return false;
    StartThread();
    letters_.push_back(Letter{std::move(run), weight});
    weight_ += weight;
    posted_count_++;
    lock.unlock();
    posted_.notify_one();
    return true;
  }

  bool IsCurrent() const {
    return thread_id_.load() == std::this_thread::get_id();
  }

  // Waits for the letters that have been posted so far.
  void Drain() {
    std::unique_lock<std::mutex> lock(mutex_);
    const uint64_t wanted = posted_count_;
    done_.wait(lock, [&] { return done_count_ >= wanted; });
  }

  // Runs what was posted, and ends the thread.
  void Close() {
    std::unique_lock<std::mutex> lock(mutex_);
    closed_ = true;
    std::thread thread = std::move(thread_);
    lock.unlock();
    posted_.notify_one();
    if (thread.joinable() && IsCurrent())
      thread.detach();
    else if (thread.joinable())
      thread.join();
  }

private:
  struct Letter {
    std::function<void()> run;
    size_t weight;
  };

  // So little that values are still in cache when their handler reads them.
  enum : size_t { kAllowance = 2 << 20, kCeiling = 256 << 20 };

  void StartThread() {
    if (closed_ || thread_.joinable())
      return;
    thread_ = WithResources([this] { return std::thread(&Mailbox::Work, shared_from_this()); });
    thread_id_ = thread_.get_id();
  }

  // Half, so that a poster who had to wait is woken once for many letters.
  bool HasRoom() const {
    return weight_ <= max_weight_ / 2;
  }

  // A handler that stalls may be waiting for a request to another application, which lies behind
  // this one. So each second of that allows more, up to a ceiling.
  void AwaitRoom(std::unique_lock<std::mutex> *lock) {
    while (!HasRoom()) {
      const uint64_t before = done_count_;
      if (lighter_.wait_for(*lock, std::chrono::seconds(1), [this] { return HasRoom(); }) ||
          done_count_ != before)
        continue;
      if (weight_ < kCeiling) {
        max_weight_ = weight_ + kAllowance;
        return;
      }
      if (!has_warned_)
        Warn("this server receives nothing more until its handler returns",
             "256 MiB of requests wait for that handler. If it waits for a later request, let it "
             "keep the KVMeta and return, and call Response afterwards");
      has_warned_ = true;
    }
  }

  // Where cores are short, this thread would otherwise displace its poster for each single letter.
  static void StopPreempting() {
    const sched_param none = {};
    if (sched_getscheduler(0) == SCHED_OTHER)
      sched_setscheduler(0, SCHED_BATCH, &none);
  }

  void Work() {
    pthread_setname_np(pthread_self(), "ps-customer");
    StopPreempting();
    std::unique_lock<std::mutex> lock(mutex_);
    for (;;) {
      posted_.wait(lock, [this] { return closed_ || !letters_.empty(); });
      if (letters_.empty())
        break;
      Letter letter = std::move(letters_.front());
      letters_.pop_front();
      weight_ -= letter.weight;
      if (letters_.empty())
        max_weight_ = kAllowance;
      const bool has_room = HasRoom();
      lock.unlock();
      if (has_room)
        lighter_.notify_all();
      letter.run();
      letter.run = nullptr;
      lock.lock();
      done_count_++;
      done_.notify_all();
    }
    thread_id_ = std::thread::id();
  }

  std::atomic<std::thread::id> thread_id_{std::thread::id()};
  std::mutex mutex_; // guards the rest
  std::condition_variable posted_, lighter_, done_;
  std::thread thread_;
  std::deque<Letter> letters_;
  size_t weight_ = 0; // of the letters that wait
  size_t max_weight_ = kAllowance;
  uint64_t posted_count_ = 0, done_count_ = 0;
  bool closed_ = false, has_warned_ = false;
};

} // namespace face
} // namespace ps

#endif
