// ps_keys KEYS REPEATS: the work of keys.c, against ps-lite's default handler. It uses ps-lite's
// interface alone.
#include "keys.h"
#include "ps/ps.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <vector>

namespace {

template <typename Issue> double Time(ps::KVWorker<float> *worker, Issue issue) {
  const auto start = std::chrono::steady_clock::now();
  worker->Wait(issue());
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double Median(std::vector<double> times) {
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

void Measure(size_t count, size_t repeats) {
  ps::KVWorker<float> worker(0, 0);
  ps::SArray<ps::Key> keys(count);
  ps::SArray<float> values(count), sums(count);
  for (size_t i = 0; i < count; i++)
    values.data()[i] = static_cast<float>(i % 100);
  choose_keys(keys.data(), count, 0);
  const auto push = [&](size_t used) {
    return Time(&worker,
                [&] { return worker.ZPush(keys.segment(0, used), values.segment(0, used)); });
  };
  const double first = push(count);
  std::vector<double> pushes(repeats), pulls(repeats), tenths(repeats);
  for (size_t repeat = 0; repeat < repeats; repeat++) {
    pushes[repeat] = push(count);
    pulls[repeat] = Time(&worker, [&] { return worker.ZPull(keys, &sums); });
  }
  for (size_t i = 0; i < count; i++)
    if (sums.data()[i] != values.data()[i] * static_cast<float>(repeats + 1))
      throw std::runtime_error("a sum is wrong");
  for (size_t repeat = 0; repeat < repeats; repeat++)
    tenths[repeat] = push(choose_keys(keys.data(), count, repeat + 1));
  printf("{\"first push\": %g, \"push\": %g, \"pull\": %g, \"push of a random tenth\": %g}\n",
         first, Median(pushes), Median(pulls), Median(tenths));
}

} // namespace

int main(int argc, char **argv) try {
  const size_t count = argc == 3 ? strtoul(argv[1], nullptr, 10) : 0;
  const size_t repeats = argc == 3 ? strtoul(argv[2], nullptr, 10) : 0;
  if (!count || !repeats)
    throw std::invalid_argument("give KEYS and REPEATS");
  ps::Start(0);
  if (ps::IsServer()) {
    auto *server = new ps::KVServer<float>(0);
    server->set_request_handle(ps::KVServerDefaultHandle<float>());
    ps::RegisterExitCallback([server] { delete server; });
  }
  ps::Postoffice::Get()->Barrier(0, ps::kScheduler + ps::kServerGroup + ps::kWorkerGroup);
  if (ps::IsWorker())
    Measure(count, repeats);
  ps::Finalize(0);
  return EXIT_SUCCESS;
} catch (const std::exception &error) {
  fprintf(stderr, "%s: %s\n", argv[0], error.what());
  return EXIT_FAILURE;
}
