// The order and the wholeness of answers.
#include "scenario.h"

#include <array>
#include <fstream>
#include <unistd.h>

using Lens = std::vector<int>;

enum Command { kBare, kWithLens, kReversed, kReversedWithLens, kSubset, kForeign };

// A key whose low byte is n has the value n, n % 8 times.
static Pairs PairsFor(const Keys &keys, bool with_lens) {
  Pairs pairs;
  for (const ps::Key key : keys) {
    pairs.keys.push_back(key);
    pairs.vals.append(ps::SArray<float>(key % 256 % 8, static_cast<float>(key % 256)));
    if (with_lens)
      pairs.lens.push_back(static_cast<int>(key % 256 % 8));
  }
  return pairs;
}

static void AnswerByCommand(const ps::KVMeta &meta, const Pairs &request, Server *server) {
  Keys keys = Elements(request.keys);
  if (meta.cmd == kReversed || meta.cmd == kReversedWithLens)
    std::reverse(keys.begin(), keys.end());
  if (meta.cmd == kSubset)
    keys.pop_back();
  if (meta.cmd == kForeign)
    keys.back() = keys.front();
  server->Response(meta, PairsFor(keys, meta.cmd != kBare && meta.cmd != kReversed));
}

static ps::Key Far(ps::Key low_byte) {
  return ps::kMaxKey - 255 + low_byte;
}

// In the first three, each server's answer has a size that equal lengths would explain.
static std::vector<Keys> UnsortedKeys() {
  return {{1, Far(2), 3},         {8, Far(1), 2, Far(9)},   {1, Far(2), 3, 1, 3},
          {3, Far(1), 2, Far(4)}, {2, Far(10), 18, Far(2)}, {Far(7), 8, Far(16), 5, 4, 3}};
}

static void CheckPulls(Worker &worker, const Keys &keys, int command, bool wants_lens) {
  const Pairs expected = PairsFor(keys, true);
  for (const size_t size : {size_t{0}, expected.vals.size()}) {
    Floats out(size);
    Lens lens;
    worker.Wait(worker.Pull(keys, &out, wants_lens ? &lens : nullptr, command));
    CHECK(out == Elements(expected.vals)) << ps::SArray<float>(out) << "for " << expected.keys;
    CHECK(!wants_lens || lens == Elements(expected.lens));
  }
  ps::SArray<float> out;
  worker.Wait(worker.ZPull(expected.keys, &out, nullptr, command));
  CHECK(Elements(out) == Elements(expected.vals)) << out;
}

SCENARIO(unsorted_keys_need_no_lens) {
  RunJob(AnswerByCommand, [](Worker &worker) {
    for (const Keys &keys : UnsortedKeys())
      for (const int command : {kBare, kWithLens})
        for (const bool wants_lens : {false, true})
          CheckPulls(worker, keys, command, wants_lens);
    ps::SArray<float> out(6);
    CheckFails(PSLITE_WRONG_SIZE, "key", [&] {
      worker.Wait(worker.ZPull({ps::Key{1}, Far(2), ps::Key{3}}, &out));
    });
    ps::SArray<int> lens = {1, 2, 3};
    worker.Wait(worker.ZPull({ps::Key{1}, Far(2), ps::Key{3}}, &out, &lens));
    CHECK(Elements(out) == Floats({1, 2, 2, 3, 3, 3}));
  });
}

SCENARIO(threads_need_no_lens) {
  RunJob(AnswerByCommand, [](Worker &worker) {
    for (ps::Key first = 0; first < 32; first++) {
      const Keys keys = {first, first + 1, first + 2, Far(first), Far(first + 2)};
      CheckPulls(worker, keys, kBare, false);
      CheckPulls(worker, keys, kBare, true);
      const Pairs expected = PairsFor(keys, true);
      Floats out;
      Lens lens = Elements(expected.lens);
      worker.Wait(worker.PushPull(keys, Elements(expected.vals), &out, &lens));
      CHECK(out == Elements(expected.vals) && lens == Elements(expected.lens));
    }
  });
}

SCENARIO(slices_need_no_lens) {
  RunJob(AnswerByCommand, [](Worker &worker) {
    worker.set_slicer([](const Pairs &all, const std::vector<ps::Range> &, Worker::SlicedKVs *to) {
      to->assign(2, std::make_pair(true, Pairs()));
      for (const ps::Key key : all.keys)
        (*to)[1 - key % 2].second.keys.push_back(key);
    });
    for (const Keys &keys : {Keys{1, 2, 3}, Keys{2, 4, 1, 3}, Keys{1, 2, 1, 4, 3}, Keys{1, 1, 5}})
      CheckPulls(worker, keys, kBare, false);
  });
}

// As in ps-lite, the handler sees such a request once and whole.
SCENARIO(sorted_keys_reach_the_handler_together) {
  int calls = 0;
  const auto handle = [&calls](const ps::KVMeta &meta, const Pairs &request, Server *server) {
    calls++;
    AnswerByCommand(meta, request, server);
  };
  RunJob(handle, [](Worker &worker) {
    for (const Keys &keys : {Keys{1, 3, Far(1), Far(2)}, Keys{Far(3), Far(1), 2, 1}}) {
      CheckPulls(worker, keys, kBare, false);
      CheckPulls(worker, keys, kWithLens, true);
    }
  });
  CHECK_EQ(calls, ps::IsServer() ? 12 * ps::NumWorkers() : 0);
}

// Command 1 answers from another thread, and command 2 with other values each time.
SCENARIO(a_worker_that_wants_lens_gets_the_true_ones) {
  float calls = 0;
  const auto handle = [&calls](const ps::KVMeta &meta, const Pairs &request, Server *server) {
    Pairs answer = PairsFor(Elements(request.keys), false);
    std::fill_n(request.keys.data(), request.keys.size(), 0);
    if (meta.cmd == 2)
      answer.vals[0] = ++calls;
    if (meta.cmd == 1)
      std::thread([&] { server->Response(meta, answer); }).join();
    else
      server->Response(meta, answer);
  };
  RunJob(handle, [](Worker &worker) {
    for (const Keys &keys : {Keys{1, 3, Far(1), Far(2)}, Keys{2, 10, 18}, Keys{2, 8}})
      CheckPulls(worker, keys, 0, true);
    for (const int command : {1, 2})
      CheckFails(PSLITE_REJECTED, "needs `lens`", [&] {
        CheckPulls(worker, {1, 3}, command, true);
      });
  });
}

SCENARIO(a_push_pull_of_unsorted_keys_needs_no_lens) {
  RunJob(AnswerByCommand, [](Worker &worker) {
    const Keys keys = {1, Far(2), 3};
    for (const int command : {kBare, kWithLens})
      for (const size_t pushed : {3, 6}) {
        Floats out(6);
        worker.Wait(worker.PushPull(keys, Floats(pushed), &out, nullptr, command));
        CHECK(out == Floats({1, 2, 2, 3, 3, 3})) << ps::SArray<float>(out);
        Lens lens(3, static_cast<int>(pushed / 3));
        worker.Wait(worker.PushPull(keys, Floats(pushed), &out, &lens, command));
        CHECK(out == Floats({1, 2, 2, 3, 3, 3}) && lens == Lens({1, 2, 3}));
      }
    Floats out;
    worker.Wait(worker.PushPull({2, Far(10), 18}, Floats(6), &out));
    CHECK(out == Floats({2, 2, 10, 10, 18, 18}));
  });
}

// The handler adds the pushed values to its store, and answers with the sums and no `lens`.
SCENARIO(each_key_of_a_push_pull_is_pushed_once) {
  std::map<ps::Key, float> store;
  const auto handle = [&store](const ps::KVMeta &meta, const Pairs &request, Server *server) {
    Pairs answer;
    for (size_t i = 0; i < request.keys.size(); i++)
      answer.vals.push_back(store[request.keys[i]] += request.vals[i]);
    server->Response(meta, answer);
  };
  RunJob(handle, [](Worker &worker) {
    Floats out;
    for (int round = 0; round < 2; round++)
      worker.Wait(worker.PushPull({5, Far(1), 3, Far(0), 4}, {1, 2, 3, 4, 5}, &out));
    CHECK(out == Floats({2, 4, 6, 8, 10})) << ps::SArray<float>(out);
  });
}

// A handler may count these to end a round, so it sees each once and whole.
SCENARIO(a_push_pull_of_sorted_keys_stays_whole) {
  const auto handle = [](const ps::KVMeta &meta, const Pairs &request, Server *server) {
    CHECK_EQ(request.keys.size(), 2U);
    AnswerByCommand(meta, request, server);
  };
  RunJob(handle, [](Worker &worker) {
    Floats out;
    worker.Wait(worker.PushPull({1, 3}, Floats(4), &out));
    CHECK(out == Floats({1, 3, 3, 3}));
    Lens lens = {2, 2};
    worker.Wait(worker.PushPull({2, 10}, Floats(4), &out, &lens));
    CHECK(out == Floats({2, 2, 10, 10}) && lens == Lens({2, 2}));
    lens = {1, 3};
    CheckFails(PSLITE_REJECTED, "needs `lens`", [&] {
      worker.Wait(worker.PushPull({1, 3}, Floats(4), &out, &lens));
    });
  });
}

SCENARIO(an_answers_keys_say_whose_the_values_are) {
  const auto handle = [](const ps::KVMeta &meta, const Pairs &request, Server *server) {
    if (meta.cmd < kSubset)
      return AnswerByCommand(meta, request, server);
    CheckFails(PSLITE_INVALID, "keys of its request",
               [&] { AnswerByCommand(meta, request, server); });
  };
  RunJob(handle, [](Worker &worker) {
    for (const Keys &keys : {Keys{1, 2, 3}, Keys{2, 10}, Keys{3, 1, 1, 2, Far(1), Far(5)}})
      CheckPulls(worker, keys, kReversedWithLens, true);
    CheckFails(PSLITE_REJECTED, "needs `lens`", [&] {
      CheckPulls(worker, {1, 3}, kReversed, false);
    });
    for (const int command : {kSubset, kForeign})
      CheckFails(PSLITE_REJECTED, "keys of its request", [&] {
        CheckPulls(worker, {1, 9}, command, false);
      });
  });
}

// The handler keeps every part until a push comes, and then answers the latest first. Command 1 has
// it do so with a KVMeta of its own making.
SCENARIO(parts_may_be_answered_later_but_only_once) {
  std::vector<std::pair<ps::KVMeta, Keys>> unanswered;
  const auto handle = [&](const ps::KVMeta &meta, const Pairs &request, Server *server) {
    if (meta.pull)
      return unanswered.push_back(std::make_pair(meta, Elements(request.keys)));
    for (; !unanswered.empty(); unanswered.pop_back()) {
      ps::KVMeta named = unanswered.back().first;
      named.serial = meta.cmd ? 0 : named.serial;
      server->Response(named, PairsFor(unanswered.back().second, false));
      if (!meta.cmd)
        CheckFails(PSLITE_INVALID, "answered already", [&] { server->Response(named); });
    }
    server->Response(meta);
  };
  RunJob(handle, [](Worker &worker) {
    for (const int command : {0, 1}) {
      Floats out;
      const int pull = worker.Pull({1, Far(2), 3}, &out);
      worker.Wait(worker.Push({0, Far(0)}, {0, 0}, {}, command));
      worker.Wait(pull);
      CHECK(out == Floats({1, 2, 2, 3, 3, 3})) << ps::SArray<float>(out);
    }
  });
}

// The command is the number of values. The handler changes its store as soon as it has answered.
SCENARIO(an_answer_is_what_the_array_held_at_response) {
  Floats store(4 << 20);
  const ps::SArray<float> owned(store.size());
  const auto handle = [&](const ps::KVMeta &meta, const Pairs &request, Server *server) {
    const auto count = static_cast<size_t>(meta.cmd);
    float *values = request.keys[0] % 2 ? store.data() : owned.data();
    std::fill_n(values, count, static_cast<float>(meta.timestamp));
    Pairs answer;
    answer.vals = request.keys[0] % 2 ? ps::SArray<float>(values, count) : owned.segment(0, count);
    if (request.keys[0] < 2)
      server->Response(meta, answer);
    else
      server->ZResponse(meta, &answer);
    std::fill_n(values, count, -1.0F);
  };
  RunJob(handle, [](Worker &worker) {
    for (const int count : {16, 4096, 1 << 18, 4 << 20}) {
      std::vector<std::pair<int, ps::SArray<float>>> pulls(6);
      for (auto &pull : pulls)
        pull.second.resize(static_cast<size_t>(count));
      for (size_t i = 0; i < pulls.size(); i++)
        pulls[i].first = worker.ZPull({ps::Key{i % 4}}, &pulls[i].second, nullptr, count);
      for (const auto &pull : pulls) {
        worker.Wait(pull.first);
        CHECK_EQ(std::count(pull.second.begin(), pull.second.end(), pull.first), count);
      }
    }
  });
}

static size_t ResidentBytes() {
  size_t all = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> all >> resident;
  return resident * static_cast<size_t>(getpagesize());
}

// The test stops the worker before the server answers a gibibyte of pulls, in two versions.
SCENARIO(a_stopped_worker_costs_neither_a_wait_nor_a_copy_for_each_pull) {
  const size_t pull_count = 64, size = 4 << 20;
  std::vector<ps::KVMeta> unanswered;
  const auto handle = [&](const ps::KVMeta &meta, const Pairs &, Server *server) {
    unanswered.push_back(meta);
    if (unanswered.size() < pull_count)
      return;
    Say("asked");
    getchar();
    Pairs answer;
    answer.vals.resize(size, 1);
    const size_t before = ResidentBytes();
    for (size_t i = 0; i < pull_count; i++) {
      answer.vals[size - 1] = i < pull_count / 2 ? 1 : 2;
      server->Response(unanswered[i], answer);
    }
    answer.vals[size - 1] = 3;
    Say(ResidentBytes() < before + (768 << 20) ? "answered" : "answered, with too much memory");
  };
  RunJob(handle, [&](Worker &worker) {
    ps::SArray<float> out(size);
    std::array<ps::SArray<float>, 2> last = {{ps::SArray<float>(size), ps::SArray<float>(size)}};
    std::vector<int> pulls(pull_count);
    for (size_t i = 0; i < pull_count; i++)
      pulls[i] = worker.ZPull({ps::Key{0}}, i % 32 == 31 ? &last.at(i / 32) : &out);
    for (const int pull : pulls)
      worker.Wait(pull);
    CHECK(last[0].back() == 1 && last[1].back() == 2);
  });
}
