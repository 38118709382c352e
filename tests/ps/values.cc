// Pushes and pulls, in jobs of two servers and two workers.
#include "scenario.h"

#include <numeric>

using Lens = std::vector<int>;

SCENARIO(keys_of_any_order_go_to_their_range) {
  ps::KVServerDefaultHandle<float> sum;
  const auto handle = [&sum](const ps::KVMeta &meta, const Pairs &request, Server *server) {
    for (const ps::Key key : request.keys)
      CHECK_EQ(ps::MyRank(), key >= ps::kMaxKey / 2 ? 1 : 0);
    sum(meta, request, server);
  };
  RunJob(handle, [](Worker &worker) {
    const ps::Key rank = ps::MyRank();
    const Keys keys = {ps::kMaxKey - rank, rank, KeyOn(1, rank), KeyOn(1, 0) - 1 - rank};
    for (int i = 0; i < 100; i++)
      worker.Push(keys, {1, 2, 3, 4});
    Floats out;
    worker.Wait(worker.Pull(keys, &out));
    CHECK(out == Floats({100, 200, 300, 400}));
    worker.Wait(worker.PushPull(keys, {1, 1, 1, 1}, &out));
    CHECK(out == Floats({101, 201, 301, 401}));
    out.clear();
    worker.Wait(worker.Pull({}, &out));
    CHECK(out.empty());
  });
}

SCENARIO(values_have_lengths) {
  RunJob(LatestValues(), [](Worker &worker) {
    const ps::Key first = 10 * ps::MyRank();
    const Keys keys = {KeyOn(1, first), first, first + 1, KeyOn(1, first + 1)};
    const Lens lens = {1, 300000, 0, 3};
    Floats values(300004);
    std::iota(values.begin(), values.end(), static_cast<float>(first));
    worker.Push(keys, values, lens);

    for (const size_t size : {size_t{0}, values.size()})
      for (const Lens &given : {Lens(), Lens(4), lens}) {
        Floats out(size);
        Lens found = given;
        worker.Wait(worker.Pull(keys, &out, &found));
        CHECK(out == values && found == lens);
        ps::SArray<float> shared_out(size);
        ps::SArray<int> shared_found(given);
        worker.Wait(worker.ZPull(ps::SArray<ps::Key>(keys), &shared_out, &shared_found));
        CHECK(Elements(shared_out) == values && Elements(shared_found) == lens);
      }
    Floats out(values.size());
    worker.Wait(worker.Pull(keys, &out));
    CHECK(out == values);

    Lens both = {2, 1};
    out.clear();
    worker.Wait(worker.PushPull({first, first + 1}, {7, 8, 9}, &out, &both));
    CHECK(out == Floats({7, 8, 9}) && both == Lens({2, 1}));
    out.clear();
    worker.Wait(worker.Pull({first + 1, first}, &out, nullptr, 1));
    CHECK(out == Floats({9, 7, 8}));

    out.resize(4);
    CheckFails(PSLITE_WRONG_SIZE, "has 4 elements",
               [&] { worker.Wait(worker.Pull({first}, &out)); });
    CheckFails(PSLITE_INVALID, "no multiple", [&] { worker.Push({1, 2}, {1, 2, 3}); });
    CheckFails(PSLITE_INVALID, "add up", [&] { worker.Push({1, 2}, {1, 2, 3}, {1, 1}); });
    CheckFails(PSLITE_INVALID, "negative", [&] { worker.Push({1, 2}, {1}, {2, -1}); });
    CheckFails(PSLITE_INVALID, "each key", [&] { worker.Push({1, 2}, {1}, {1}); });
  });
}

// Each answer is one row of two floats after an empty key, with `lens` that count rows.
SCENARIO(an_answers_lens_may_be_in_other_units) {
  const auto handle = [](const ps::KVMeta &meta, const Pairs &, Server *server) {
    Pairs answer;
    answer.vals = {1, 2};
    answer.lens = {0, 1};
    server->Response(meta, answer);
  };
  RunJob(handle, [](Worker &worker) {
    ps::SArray<float> out(4);
    ps::SArray<int> lens = {0, 2, 0, 2};
    worker.Wait(worker.ZPull({KeyOn(0, 0), KeyOn(0, 1), KeyOn(1, 0), KeyOn(1, 1)}, &out, &lens));
    CHECK(Elements(out) == Floats({1, 2, 1, 2}));
  });
}

SCENARIO(handlers_see_who_asked) {
  const auto handle = [](const ps::KVMeta &meta, const Pairs &request, Server *server) {
    ps::KVMeta rebuilt = {};
    rebuilt.sender = meta.sender;
    rebuilt.timestamp = meta.timestamp;
    rebuilt.customer_id = meta.customer_id;
    Pairs answer;
    answer.vals = {meta.cmd,         meta.sender,      meta.timestamp,
                   meta.customer_id, request.priority, meta.push + 2 * meta.pull};
    server->Response(rebuilt, answer);
    CheckFails(PSLITE_INVALID, "answered already", [&] { server->Response(meta); });
  };
  RunJob(handle, [](Worker &) {
    std::vector<std::future<void>> threads;
    for (const int id : {-5, 3, 70000})
      threads.push_back(std::async(std::launch::async, [id] {
        Worker worker(0, id);
        for (int i = 0; i < 50; i++) {
          Floats out;
          CHECK_EQ(worker.Pull({KeyOn(i % 2, 0)}, &out, nullptr, -i, nullptr, i % 3), i);
          worker.Wait(i);
          CHECK(Lens(out.begin(), out.end()) == Lens({-i, 9 + 2 * ps::MyRank(), i, id, i % 3, 2}));
        }
      }));
    for (std::future<void> &thread : threads)
      thread.get();
  });
}

static void SliceByParity(const Pairs &all, const std::vector<ps::Range> &ranges,
                          Worker::SlicedKVs *slices) {
  slices->resize(ranges.size());
  for (size_t i = 0; i < all.keys.size(); i++) {
    auto &slice = (*slices)[all.keys[i] % 2];
    slice.first = true;
    slice.second.keys.push_back(all.keys[i]);
    if (!all.vals.empty())
      slice.second.vals.push_back(all.vals[i]);
  }
}

SCENARIO(a_slicer_chooses_the_servers) {
  ps::KVServerDefaultHandle<float> sum;
  int keyless = 0;
  const auto handle = [&](const ps::KVMeta &meta, const Pairs &request, Server *server) {
    keyless += request.keys.empty();
    for (const ps::Key key : request.keys)
      CHECK_EQ(static_cast<int>(key % 2), ps::MyRank());
    sum(meta, request, server);
  };
  RunJob(handle, [](Worker &worker) {
    worker.set_slicer(SliceByParity);
    const ps::Key first = 10 * ps::MyRank();
    Floats out;
    worker.Wait(worker.PushPull({first + 3, first + 2, first + 1}, {3, 2, 1}, &out));
    CHECK(out == Floats({3, 2, 1}));
    bool called = false;
    worker.Wait(worker.Push({}, {}, {}, 0, [&called] { called = true; }));
    CHECK(called);
    worker.set_slicer([](const Pairs &, const std::vector<ps::Range> &, Worker::SlicedKVs *slices) {
      slices->assign(2, std::make_pair(true, Pairs()));
    });
    worker.Wait(worker.Push({}, {}));
  });
  CHECK_EQ(keyless, ps::IsServer() ? 2 : 0);
}

// The first push's own array gathers the sum, another thread answers, and it outlives the node.
SCENARIO(requests_can_be_kept_and_changed) {
  const size_t size = 500000;
  std::vector<ps::KVMeta> round;
  Pairs sum;
  std::future<void> answering;
  const auto handle = [&](const ps::KVMeta &meta, const Pairs &request, Server *server) {
    if (round.empty())
      sum = request;
    else
      std::transform(sum.vals.begin(), sum.vals.end(), request.vals.begin(), sum.vals.begin(),
                     std::plus<float>());
    round.push_back(meta);
    if (round.size() == 2)
      answering = std::async(std::launch::async, [&, server] {
        for (const ps::KVMeta &waiting : round)
          server->Response(waiting, sum);
      });
  };
  RunJob(handle, [&](Worker &worker) {
    ps::SArray<float> values(2 * size, 1.0F + static_cast<float>(ps::MyRank()));
    worker.Wait(worker.ZPushPull({KeyOn(0, 0), KeyOn(1, 0)}, values, &values));
    CHECK(Elements(values) == Floats(2 * size, 3));
  });
  CHECK(!ps::IsServer() || Elements(sum.vals) == Floats(size, 3));
}

// A push that has to wait for its handler sends what the array holds by then, and a pull that one
// server refuses has the other's answer in place.
SCENARIO(z_calls_copy_nothing) {
  ps::Start(0);
  if (ps::IsServer()) {
    Server server(0);
    const Server::ReqHandle latest = LatestValues();
    Barrier(ps::kServerGroup + ps::kWorkerGroup);
    server.set_request_handle([&](const ps::KVMeta &meta, const Pairs &request, Server *self) {
      CHECK(meta.push || ps::MyRank() == 0) << "refused";
      latest(meta, request, self);
    });
    return ps::Finalize(0);
  }
  if (ps::IsWorker()) {
    Worker worker(0, 0);
    const size_t half = 1 << 18;
    const ps::SArray<ps::Key> keys = {KeyOn(0, ps::MyRank()), KeyOn(1, ps::MyRank())};
    ps::SArray<float> values(2 * half);
    const int timestamp = worker.ZPush(keys, values);
    CHECK_GT(values.ptr().use_count(), 1);
    std::iota(values.begin(), values.end(), 0.0F);
    // ThreadSanitizer can't see that the barrier orders those writes, but it sees this call's lock.
    worker.Push({KeyOn(0, 9)}, {0});
    Barrier(ps::kServerGroup + ps::kWorkerGroup);
    worker.Wait(timestamp);
    CHECK_EQ(values.ptr().use_count(), 1);
    ps::SArray<int> lens(2, half);
    for (ps::SArray<int> *given : {&lens, static_cast<ps::SArray<int> *>(nullptr)}) {
      ps::SArray<float> out(2 * half);
      CheckFails(PSLITE_REJECTED, "refused", [&] { worker.Wait(worker.ZPull(keys, &out, given)); });
      CHECK(Elements(out.segment(0, half)) == Elements(values.segment(0, half)));
    }
  }
  ps::Finalize(0);
}

SCENARIO(a_slow_handler_holds_the_workers_back) {
  bool has_slept = false;
  const auto handle = [&](const ps::KVMeta &meta, const Pairs &, Server *server) {
    if (!has_slept) {
      std::this_thread::sleep_for(std::chrono::milliseconds(500));
      CHECK_LT(Stats().received_bytes, 24U << 20);
    }
    has_slept = true;
    server->Response(meta);
  };
  RunJob(handle, [](Worker &worker) {
    const ps::SArray<float> values(1 << 18);
    for (int i = 0; i < 64; i++)
      worker.ZPush({ps::Key{0}}, values);
  });
}

SCENARIO(a_handler_may_wait_for_a_request_to_another_application) {
  ps::Start(0);
  if (ps::IsServer()) {
    std::promise<void> go;
    const std::shared_future<void> gone = go.get_future().share();
    Server waiting(0), releasing(1);
    waiting.set_request_handle([&](const ps::KVMeta &meta, const Pairs &, Server *self) {
      gone.wait();
      self->Response(meta);
    });
    releasing.set_request_handle([&](const ps::KVMeta &meta, const Pairs &, Server *self) {
      go.set_value();
      self->Response(meta);
    });
    Barrier(ps::kServerGroup + ps::kWorkerGroup);
    return ps::Finalize(0);
  }
  if (ps::IsWorker())
    Barrier(ps::kServerGroup + ps::kWorkerGroup);
  if (ps::IsWorker() && ps::MyRank() == 0) {
    Worker first(0, 0), second(1, 1);
    const ps::SArray<float> values(1 << 18);
    int last = 0;
    for (int i = 0; i < 5; i++)
      last = first.ZPush({ps::Key{0}}, values);
    second.Wait(second.Push({0}, {1}));
    first.Wait(last);
  }
  ps::Finalize(0);
}

// No answer comes before the last push, so a limit that never gave way would be a hang.
SCENARIO(copies_are_held_back_for_a_while) {
  std::vector<ps::KVMeta> unanswered;
  const auto handle = [&](const ps::KVMeta &meta, const Pairs &, Server *server) {
    unanswered.push_back(meta);
    for (size_t i = 0; meta.cmd == 1 && i < unanswered.size(); i++)
      server->Response(unanswered[i]);
  };
  RunJob(handle, [](Worker &worker) {
    const Floats values(4 << 20);
    for (int i = 0; i < 16; i++)
      worker.Push({1}, values);
    const auto start = std::chrono::steady_clock::now();
    worker.Push({1}, {1}, {}, 1);
    CHECK(std::chrono::steady_clock::now() - start >= std::chrono::seconds(1));
  });
}

SCENARIO(callbacks_run_apart_and_may_wait) {
  RunJob(ps::KVServerDefaultHandle<float>(), [](Worker &worker) {
    Worker other(0, 1);
    const Keys keys = {KeyOn(0, ps::MyRank())};
    const std::thread::id caller = std::this_thread::get_id();
    Floats out;
    int inner = 0;
    worker.Wait(worker.Push(keys, {1}, {}, 0, [&] {
      CHECK_NE(std::this_thread::get_id(), caller);
      other.Wait(other.Push(keys, {1}, {}, 0, [&] { other.Wait(other.Pull(keys, &out)); }));
      inner = worker.Push(keys, {1}, {}, 0, [] {});
      CheckFails(PSLITE_DEADLOCK, "same application", [&] { worker.Wait(inner); });
      CheckFails(PSLITE_DEADLOCK, "ps::Finalize", [] { ps::Finalize(0); });
    }));
    CHECK(out == Floats({2}));
    worker.Wait(inner);
  });
}

SCENARIO(a_value_exceeds_2_gib) {
  RunJob(LatestValues(), [](Worker &worker) {
    ps::SArray<float> values((size_t{1} << 29) + 1000);
    for (size_t i = 0; i < values.size(); i += 999)
      values[i] = static_cast<float>(i % 1009 + 1);
    worker.Wait(worker.ZPush({ps::kMaxKey}, values));
    for (size_t i = 0; i < values.size(); i += 999)
      values[i] = 0;
    worker.Wait(worker.ZPull({ps::kMaxKey}, &values));
    for (size_t i = 0; i < values.size(); i += 999)
      CHECK_EQ(values[i], static_cast<float>(i % 1009 + 1));
  });
}

SCENARIO(another_placement_is_refused) {
  RunJob(LatestValues(), [](Worker &worker) {
    worker.Wait(worker.Push({1}, {1}));
    const bool is_wide = sizeof(ps::Key) == sizeof(uint64_t);
    const ps::adapter::Session::NodeGuard use(*ps::Postoffice::Get()->SessionOf(0));
    for (const pslite_placement other :
         {pslite_place_by_hash, is_wide ? pslite_place_by_range32 : pslite_place_by_range}) {
      auto options = ps::adapter::EmptyStruct<pslite_worker_options>();
      options.placement = other;
      pslite_worker *opened = nullptr;
      CheckFails(PSLITE_INVALID, is_wide ? "range" : "range32",
                 [&] { ps::adapter::Check(pslite_worker_open(use.node(), &options, &opened)); });
    }
  });
}
