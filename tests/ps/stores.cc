// The types of values, and what KVServerDefaultHandle holds.
#include "scenario.h"

#include <numeric>

template <typename Val> static void CheckRefused(int customer_id, const char *name) {
  ps::KVWorker<Val> worker(0, customer_id);
  std::vector<Val> out;
  for (const char *text : {name, "float32"}) {
    CheckFails(PSLITE_INVALID, text, [&] { worker.Wait(worker.Push({1, 2}, {1, 3})); });
    CheckFails(PSLITE_INVALID, text, [&] { worker.Wait(worker.Pull({1, 2}, &out)); });
  }
}

// The test also runs the worker against a summing server.
SCENARIO(a_worker_of_another_type_is_refused) {
  RunJob(ps::KVServerDefaultHandle<float>(), [](Worker &worker) {
    worker.Wait(worker.Push({1, 2}, {1.5, 3}));
    CheckRefused<int32_t>(1, "int32");
    CheckRefused<double>(1, "float64");
    CheckRefused<uint16_t>(1, "uint16");
    CheckRefused<int8_t>(1, "int8");
    CheckRefused<uint8_t>(1, "uint8");
    struct Wrapped {
      float number;
    };
    ps::KVWorker<Wrapped> structs(0, 1);
    ps::KVWorker<char> bytes(0, 2);
    std::vector<Wrapped> wrapped;
    std::vector<char> raw;
    structs.Wait(structs.Pull({1, 2}, &wrapped));
    bytes.Wait(bytes.Pull({1, 2}, &raw));
    CHECK(wrapped.at(0).number == 1.5 && wrapped.at(1).number == 3 && raw.size() == 8);
  });
}

SCENARIO(an_application_keeps_its_type) {
  ps::Start(0);
  if (ps::IsServer()) {
    Server(0).set_request_handle(ps::KVServerDefaultHandle<float>());
    ps::KVServer<int> other(0);
    CheckFails(PSLITE_INVALID, "served float32 values on this node, so it can't serve int32",
               [&] { other.set_request_handle(ps::KVServerDefaultHandle<int>()); });
  }
  ps::Finalize(0);
}

SCENARIO(the_default_handle_refuses_a_push_pull_of_unsorted_keys_whole) {
  RunJob(ps::KVServerDefaultHandle<float>(), [](Worker &worker) {
    const Keys keys = {1, ps::kMaxKey, 2};
    std::vector<int> lens = {1, 1, 2};
    Floats out;
    CheckFails(PSLITE_REJECTED, "one value",
               [&] { worker.Wait(worker.PushPull(keys, Floats(4, 5), &out, &lens)); });
    out.clear();
    worker.Wait(worker.PushPull(keys, {1, 2, 3}, &out));
    CHECK(out[0] == 1 && out[2] == 3) << ps::SArray<float>(out);
  });
}

SCENARIO(only_a_good_push_changes_the_default_handle) {
  ps::KVServerDefaultHandle<float> sum;
  RunJob(std::ref(sum), [](Worker &worker) {
    CheckFails(PSLITE_REJECTED, "one value", [&] {
      worker.Wait(worker.Push({1, 2}, {5, 5}, {2, 0}));
    });
    CheckFails(PSLITE_REJECTED, "one value", [&] { worker.Wait(worker.Push({3}, {})); });
    worker.Wait(worker.Push({4}, {7}));
    Keys keys(10000); // enough for the answer to be sent from where it lies
    std::iota(keys.begin(), keys.end(), 0);
    Floats out, expected(keys.size());
    expected[4] = 7;
    worker.Wait(worker.Pull(keys, &out));
    CHECK(out == expected);
  });
  CHECK_EQ(sum.store.size(), ps::IsServer() ? 1U : 0U);
}

// The test replaces server 1 when the worker has filled it and has noticed its death.
SCENARIO(a_replacement_refuses_lost_values) {
  RunJob(ps::KVServerDefaultHandle<float>(), [](Worker &worker) {
    const ps::Key kept = KeyOn(0, 1), restored = KeyOn(1, 1), lost = KeyOn(1, 2);
    worker.Wait(worker.Push({kept, restored, lost}, {1, 2, 3}));
    for (const bool is_dead : {true, false}) {
      Say(is_dead ? "filled" : "noticed");
      while (ps::Postoffice::Get()->GetDeadNodes().empty() == is_dead)
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    const auto pull = [&worker](const Keys &keys) {
      Floats out;
      worker.Wait(worker.Pull(keys, &out));
      return out;
    };
    CheckFails(PSLITE_VALUES_LOST, "server 1", [&] { pull({kept, restored}); });
    worker.Wait(worker.Push({restored}, {2}, {}, PSLITE_COMMAND_RESTORE));
    worker.Wait(worker.Push({restored}, {2}, {}, PSLITE_COMMAND_RESTORE));
    CheckFails(PSLITE_VALUES_LOST, "server 1", [&] {
      worker.Wait(worker.Push({restored, lost}, {1, 1}));
    });
    CheckFails(PSLITE_VALUES_LOST, "server 1", [&] { pull({restored, kept, lost}); });
    CHECK(pull({kept, restored}) == Floats({1, 2}));
    worker.AcceptLoss();
    CHECK(pull({kept, restored, lost}) == Floats({1, 2, 0}));
  });
}
