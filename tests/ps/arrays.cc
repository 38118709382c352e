// What needs no job.
#include "scenario.h"

using Ints = std::vector<int>;

SCENARIO(arrays_share_and_copy) {
  const Ints source = {1, 2, 3, 4};
  ps::SArray<int> array(source);
  CHECK_NE(array.data(), source.data());
  ps::SArray<int> middle = array.segment(1, 3);
  middle[0] = 20;
  middle.push_back(9); // has no room, and so leaves the rest alone
  CHECK(Elements(array) == Ints({1, 20, 3, 4}));
  CHECK(Elements(middle) == Ints({20, 3, 9}));

  const ps::SArray<char> bytes(array);
  CHECK_EQ(bytes.size(), 4 * sizeof(int));
  CHECK_EQ(static_cast<void *>(bytes.data()), array.data());
  CheckFails(PSLITE_INVALID, "whole number", [&] { array = bytes.segment(0, 3); });
  CheckFails(PSLITE_INVALID, "outside", [&] { array.segment(2, 5); });

  array.append(array);
  array.resize(2);
  array.resize(4, 7);
  array.pop_back();
  CHECK(Elements(array) == Ints({1, 20, 7}));
  array = {5};
  CHECK(array.size() == 1 && array.front() == 5 && array.back() == 5);
  array.clear();
  CheckFails(PSLITE_INVALID, "empty", [&] { array.back(); });

  auto shared = std::make_shared<Ints>(source);
  const std::weak_ptr<Ints> watched = shared;
  array = ps::SArray<int>(shared).segment(3, 4);
  shared = nullptr;
  CHECK(!watched.expired() && array[0] == 4);
  array.CopyFrom(source.rbegin(), source.rend());
  CHECK(watched.expired() && Elements(array) == Ints({4, 3, 2, 1}));

  const ps::Range range = ps::FindRange(ps::SArray<int>({1, 3, 5, 7, 9}), 2, 7);
  CHECK(range.begin() == 1 && range.end() == 3 && range.size() == 2);
  CHECK_EQ(ps::DebugStr(source.data(), 4, 1), "[4]: 1 ... 4 ");
}

SCENARIO(checks_throw_and_evaluate_once) {
  int calls = 0;
  if (calls == 0)
    CHECK_EQ(++calls, 1) << ++calls;
  else
    calls = -1;
  LOG_IF(FATAL, calls != 1) << ++calls;
  CHECK_EQ(*CHECK_NOTNULL(std::unique_ptr<int>(new int(++calls))), 2);
  std::string message;
  try {
    CHECK_LT(calls, 2) << "it is " << calls;
  } catch (const dmlc::Error &error) {
    message = error.what();
  }
  if (message.find("Check failed: calls < 2 it is 2") == std::string::npos)
    throw std::runtime_error("CHECK_LT threw: " + message);
}

SCENARIO(calls_before_start_say_so) {
  Worker worker(0, 0);
  CheckFails(PSLITE_INVALID, "ps::Start", [&] { worker.Push({1}, {1}); });
  CheckFails(PSLITE_INVALID, "ps::Start", [] { ps::MyRank(); });
  CheckFails(PSLITE_INVALID, "has a customer 0 already", [] { const Worker twin(0, 0); });
  ps::Environment::Init({{"DMLC_ROLE", "worker"}, {"DMLC_NUM_WORKER", "many"}, {"OWN", "7"}});
  CHECK(ps::IsWorker() && !ps::IsServer());
  CHECK_EQ(ps::GetEnv("OWN", 0), 7);
  CheckFails(PSLITE_BAD_SETTING, "DMLC_NUM_", [] { ps::Start(0); });
}
