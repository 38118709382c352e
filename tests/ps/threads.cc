// Running out of threads.
#include "scenario.h"

#include <pthread.h>

// Makes pthread_create fail as it does under `ulimit -u`, which doesn't bind root.
static void AllowThreads(bool allows) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, size_t{1} << (allows ? 23 : 60));
  CHECK_EQ(pthread_setattr_default_np(&attributes), 0);
  pthread_attr_destroy(&attributes);
}

SCENARIO(an_application_without_its_thread_says_so) {
  ps::Start(0);
  if (ps::IsServer()) {
    Server server(0);
    AllowThreads(false);
    CheckFails(PSLITE_SYSTEM, "ulimit -u", [&] { server.set_request_handle(LatestValues()); });
    AllowThreads(true);
    server.set_request_handle(LatestValues());
    return ps::Finalize(0);
  }
  if (ps::IsWorker()) {
    Worker worker(0, 0);
    worker.Wait(worker.Push({1}, {1}));
    AllowThreads(false);
    CheckFails(PSLITE_SYSTEM, "ulimit -u", [&] { worker.Push({1}, {1}, {}, 0, [] {}); });
    AllowThreads(true);
    worker.Wait(worker.Push({1}, {1}, {}, 0, [] {}));
  }
  ps::Finalize(0);
}

// The test says when the scheduler's threads run out: after the library has started its own.
SCENARIO(a_start_without_threads_throws_a_failure) {
  std::future<void> limiting;
  if (ps::IsScheduler())
    limiting = std::async(std::launch::async, [] {
      getchar();
      AllowThreads(false);
      Say("limited");
    });
  try {
    ps::Start(0);
  } catch (const ps::Failure &) {
    Say("refused");
    throw;
  }
  ps::Finalize(0);
}
