// The work of pslite-throughput, on ps-lite's interface alone, so that it builds against either
// library. It shares that program's options, values and vectorised sum.
#include "ps/ps.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <unordered_map>
#include <vector>

extern "C" {
#define restrict __restrict
#include "throughput/floats.h"
#include "throughput/work.h"
#undef restrict
}

namespace {

using Clock = std::chrono::steady_clock;

const char kAbout[] =
    "Measures pushes and pulls of floats through ps-lite's interface, and checks the sums.\n"
    "Its role comes from DMLC_ROLE; give every node the same options.\n";

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Adds pushes into its store, and answers pulls from there without a copy.
class Store {
public:
  void operator()(const ps::KVMeta &meta, const ps::KVPairs<float> &request,
                  ps::KVServer<float> *server) {
    ps::SArray<float> &sums = values_[request.keys[0]];
    if (meta.push) {
      if (sums.empty())
        sums.resize(request.vals.size());
      CHECK_EQ(sums.size(), request.vals.size());
      floats_add(sums.data(), request.vals.data(), sums.size() * sizeof(float));
    }
    ps::KVPairs<float> answer;
    if (meta.pull) {
      answer.keys = request.keys;
      answer.vals = sums;
    }
    server->Response(meta, answer);
  }

private:
  std::unordered_map<ps::Key, ps::SArray<float>> values_;
};

// One key, with one request in flight.
struct Slot {
  ps::SArray<ps::Key> key;
  ps::SArray<float> values;
  ps::SArray<float> out;
  tally pushed;
  uint64_t completed;
  bool timed;
  Clock::time_point issued;
};

class Worker {
public:
  explicit Worker(const work &options)
      : work_(options), worker_(0, 0), slots_(options.inflight, Slot()) {
    const std::vector<ps::Range> &ranges = ps::Postoffice::Get()->GetServerKeyRanges();
    size_t number = ps::MyRank() * work_.inflight;
    for (Slot &slot : slots_) {
      slot.key.push_back(ranges[number % ranges.size()].begin() + number / ranges.size());
      number++;
      slot.values.resize(work_.size / sizeof(float));
      slot.out = work_.mode == MODE_PUSHPULL ? ps::SArray<float>(slot.values.size()) : slot.values;
      floats_fill(slot.values.data(), work_.size, slot.key[0], 1);
      slot.pushed.multiple = 1;
      worker_.Wait(worker_.ZPush(slot.key, slot.values));
    }
  }

  bool Run() {
    Traffic(work_.warm_up);
    if (work_.mode != MODE_PUSH)
      ClearAnswers();
    ps::Postoffice::Get()->Barrier(0, ps::kWorkerGroup);
    const Clock::time_point start = Clock::now();
    Traffic(work_.seconds);
    const double seconds = SecondsSince(start);
    bool verified = work_.mode == MODE_PUSH || AnswersAreRight();
    ClearAnswers();
    for (Slot &slot : slots_)
      worker_.Wait(worker_.ZPull(slot.key, &slot.out));
    verified = verified && AnswersAreRight();
    Report(seconds, verified);
    return verified;
  }

private:
  // Reading the clock would slow small requests down, so one in 17 of those is timed.
  int Issue(Slot &slot, const ps::KVWorker<float>::Callback &done) {
    slot.timed = work_.size >= 65536 || slot.completed % 17 == 0;
    if (slot.timed)
      slot.issued = Clock::now();
    if (work_.mode == MODE_PUSH)
      return worker_.ZPush(slot.key, slot.values, {}, 0, done);
    if (work_.mode == MODE_PULL)
      return worker_.ZPull(slot.key, &slot.out, nullptr, 0, done);
    return worker_.ZPushPull(slot.key, slot.values, &slot.out, nullptr, 0, done);
  }

  // Returns whether to go on. Runs on one thread at a time.
  bool Count(Slot &slot) {
    slot.completed++;
    if (slot.timed) {
      const Clock::time_point now = Clock::now();
      microseconds_.push_back(std::chrono::duration<float, std::micro>(now - slot.issued).count());
      stopping_ = stopping_ || now >= end_;
    }
    if (work_.mode != MODE_PULL)
      tally_push(&slot.pushed, slot.values.data(), work_.size);
    return !stopping_;
  }

  void Chain(Slot *slot) {
    Issue(*slot, [this, slot] {
      if (Count(*slot))
        return Chain(slot);
      const std::lock_guard<std::mutex> lock(mutex_);
      if (--busy_ == 0)
        idle_.notify_one();
    });
  }

  void Traffic(double seconds) {
    microseconds_.clear();
    for (Slot &slot : slots_)
      slot.completed = 0;
    stopping_ = false;
    end_ = Clock::now() + std::chrono::nanoseconds(static_cast<int64_t>(seconds * 1e9));
    if (slots_.size() == 1) {
      do
        worker_.Wait(Issue(slots_[0], nullptr));
      while (Count(slots_[0]));
      return;
    }
    busy_ = slots_.size();
    for (Slot &slot : slots_)
      Chain(&slot);
    std::unique_lock<std::mutex> lock(mutex_);
    idle_.wait(lock, [this] { return busy_ == 0; });
  }

  void ClearAnswers() {
    for (Slot &slot : slots_)
      std::fill(slot.out.begin(), slot.out.end(), 0.0F);
  }

  bool AnswersAreRight() const {
    return std::all_of(slots_.begin(), slots_.end(), [this](const Slot &slot) {
      return floats_check(slot.out.data(), work_.size, slot.key[0], slot.pushed.multiple);
    });
  }

  void Report(double seconds, bool verified) {
    double requests = 0;
    for (const Slot &slot : slots_)
      requests += static_cast<double>(slot.completed);
    const double rate = requests / seconds;
    std::sort(microseconds_.begin(), microseconds_.end());
    const double median = microseconds_[microseconds_.size() / 2];
    const double tail = microseconds_[microseconds_.size() * 99 / 100];
    if (work_.json)
      printf("{\"worker\": %d, \"mode\": \"%s\", \"size\": %zu, \"inflight\": %zu, "
             "\"requests\": %.0f, \"seconds\": %g, \"gbps\": %g, \"ops_per_s\": %.9g, "
             "\"p50_us\": %g, \"p99_us\": %g, \"verified\": %s}\n",
             ps::MyRank(), work_mode_names[work_.mode], work_.size, work_.inflight, requests,
             seconds, work_gbps(&work_, rate), rate, median, tail, verified ? "true" : "false");
    else
      printf("worker %d: %.2f Gbps, %.0f requests/s, median %.1f us, 99%% %.1f us, %s\n",
             ps::MyRank(), work_gbps(&work_, rate), rate, median, tail,
             verified ? "verified" : "WRONG VALUES");
  }

  const work &work_;
  ps::KVWorker<float> worker_;
  std::vector<Slot> slots_;
  std::vector<float> microseconds_;
  Clock::time_point end_;
  bool stopping_ = false;
  std::mutex mutex_;
  std::condition_variable idle_;
  size_t busy_ = 0; // chains still running
};

} // namespace

int main(int argc, char **argv) try {
  work options;
  work_parse(argc, argv, kAbout, &options);
  if (options.buffers != BUFFERS_HEAP || options.handler != HANDLER_SUM) {
    fprintf(stderr, "%s: only --buffers heap and --handler sum apply here\n", argv[0]);
    return 2;
  }
  ps::Start(0);
  if (ps::IsServer()) {
    auto *server = new ps::KVServer<float>(0);
    server->set_request_handle(Store());
    ps::RegisterExitCallback([server] { delete server; });
  }
  if (!ps::IsScheduler())
    ps::Postoffice::Get()->Barrier(0, ps::kServerGroup + ps::kWorkerGroup);
  const bool verified = !ps::IsWorker() || Worker(options).Run();
  ps::Finalize(0);
  return verified ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception &error) {
  fprintf(stderr, "%s: %s\n", argv[0], error.what());
  return EXIT_FAILURE;
}
