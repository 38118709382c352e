// Times one push of many sorted ids, a float each, to servers that only reply. It uses ps-lite's
// interface alone, so that it builds against either library.
#include "ps/ps.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

namespace {

struct Options {
  long keys = 10000000;
  long repeats = 5;
};

bool Parse(int argc, char **argv, Options *options) {
  for (int i = 1; i < argc; i += 2) {
    const std::string name = argv[i];
    if (i + 1 == argc || (name != "--keys" && name != "--repeats"))
      return false;
    char *end;
    const long number = strtol(argv[i + 1], &end, 10);
    if (*end || number < 1 || number > INT32_MAX)
      return false;
    (name == "--keys" ? options->keys : options->repeats) = number;
  }
  return true;
}

void Measure(const Options &options) {
  ps::KVWorker<float> worker(0, 0);
  ps::SArray<ps::Key> keys(options.keys);
  const ps::SArray<float> values(options.keys, 1.0F);
  for (int i = 0; i < options.keys; i++)
    keys[i] = ps::kMaxKey / options.keys * i;

  worker.Wait(worker.ZPush(keys, values)); // warms up
  std::vector<double> seconds;
  for (long i = 0; i < options.repeats; i++) {
    const auto start = std::chrono::steady_clock::now();
    worker.Wait(worker.ZPush(keys, values));
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    seconds.push_back(taken.count());
  }
  std::sort(seconds.begin(), seconds.end());
  printf("{\"keys\": %ld, \"servers\": %d, \"repeats\": %ld, \"seconds\": %g}\n", options.keys,
         ps::NumServers(), options.repeats, seconds[seconds.size() / 2]);
}

} // namespace

int main(int argc, char **argv) try {
  Options options;
  if (!Parse(argc, argv, &options)) {
    fprintf(stderr, "usage: %s [--keys N] [--repeats R]\n", argv[0]);
    return 2;
  }
  ps::Start(0);
  if (ps::IsServer()) {
    auto *server = new ps::KVServer<float>(0);
    server->set_request_handle([](const ps::KVMeta &meta, const ps::KVPairs<float> &,
                                  ps::KVServer<float> *self) { self->Response(meta); });
    ps::RegisterExitCallback([server] { delete server; });
  }
  if (!ps::IsScheduler())
    ps::Postoffice::Get()->Barrier(0, ps::kServerGroup + ps::kWorkerGroup);
  if (ps::IsWorker())
    Measure(options);
  ps::Finalize(0);
  return EXIT_SUCCESS;
} catch (const std::exception &error) {
  fprintf(stderr, "%s: %s\n", argv[0], error.what());
  return EXIT_FAILURE;
}
