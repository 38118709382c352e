// Handlers and callbacks that block after many quick ones, when their thread is the one that
// receives.
#include "scenario.h"

enum Pace { kQuick, kBlock, kRelease };

static void SendQuickRequests(Worker &worker, const Worker::Callback &callback = nullptr) {
  for (int i = 0; i < 200; i++)
    worker.Wait(worker.Push({0}, {1}, {}, kQuick, callback));
}

SCENARIO(a_handler_may_block_after_quick_ones) {
  const int rounds = 5;
  ps::Start(0);
  if (ps::IsServer()) {
    std::vector<std::promise<void>> releases(rounds);
    std::set<std::thread::id> threads;
    int blocked = 0, released = 0, latest = -1;
    Server blocking(0), releasing(1);
    blocking.set_request_handle([&](const ps::KVMeta &meta, const Pairs &, Server *self) {
      threads.insert(std::this_thread::get_id());
      CHECK(threads.size() == 1 && meta.timestamp == ++latest);
      if (meta.cmd == kBlock)
        releases[blocked++].get_future().wait();
      self->Response(meta);
    });
    releasing.set_request_handle([&](const ps::KVMeta &meta, const Pairs &, Server *self) {
      if (meta.cmd == kRelease)
        releases[released++].set_value();
      self->Response(meta);
    });
    return ps::Finalize(0);
  }
  if (ps::IsWorker()) {
    Worker first(0, 0), second(1, 1);
    for (int round = 0; round < rounds; round++) {
      SendQuickRequests(second);
      SendQuickRequests(first);
      first.Push({0}, {1}, {}, kBlock);
      const int behind = first.Push({0}, {1});
      SendQuickRequests(second);
      second.Wait(second.Push({0}, {1}, {}, kRelease));
      first.Wait(behind);
    }
  }
  ps::Finalize(0);
}

// The other application's thread keeps lending itself, and must not fill the blocked one's queue.
SCENARIO(a_blocked_handler_holds_the_workers_back_beside_a_quick_one) {
  ps::Start(0);
  if (ps::IsServer()) {
    Server slow(0), quick(1);
    slow.set_request_handle([](const ps::KVMeta &meta, const Pairs &, Server *self) {
      if (meta.cmd == kBlock) {
        std::this_thread::sleep_for(std::chrono::milliseconds(500));
        CHECK_LT(Stats().received_bytes, 24U << 20);
      }
      self->Response(meta);
    });
    quick.set_request_handle(ps::KVServerDefaultHandle<float>());
    return ps::Finalize(0);
  }
  if (ps::IsWorker()) {
    Worker first(0, 0), second(1, 1);
    const ps::SArray<float> values(1 << 18);
    SendQuickRequests(first);
    SendQuickRequests(second);
    for (int i = 0; i < 64; i++) {
      first.ZPush({ps::Key{0}}, values, {}, i ? kQuick : kBlock);
      second.Push({0}, {1});
    }
  }
  ps::Finalize(0);
}

SCENARIO(a_callback_may_block_after_quick_ones) {
  RunJob(ps::KVServerDefaultHandle<float>(), [](Worker &worker) {
    Worker other(0, 1);
    for (int round = 0; round < 5; round++) {
      SendQuickRequests(worker, [] {});
      worker.Wait(worker.Push({0}, {1}, {}, 0, [&] {
        std::promise<void> answered;
        other.Push({0}, {1});
        const int last = other.Push({0}, {1}, {}, 0, [&] { answered.set_value(); });
        answered.get_future().wait();
        other.Wait(last);
        worker.Wait(worker.Push({0}, {1}));
      }));
    }
    SendQuickRequests(worker, [] {});
  });
}

// Commands arrive on the control thread, which has to wake a handler's thread that is receiving.
SCENARIO(a_command_reaches_a_thread_that_is_receiving) {
  RunJob(ps::KVServerDefaultHandle<float>(), [](Worker &worker) {
    for (int round = 0; round < 3; round++) {
      SendQuickRequests(worker, [] {});
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      worker.Wait(worker.Request(0, "", ps::kServerGroup));
    }
  });
}
