// How a failure reaches the program.
#include "scenario.h"

#include <unistd.h>

static void Refuse(const ps::KVMeta &, const Pairs &, Server *) {
  throw std::runtime_error("not today");
}

SCENARIO(wait_throws_what_a_handler_threw) {
  RunJob(Refuse, [](Worker &worker) {
    bool called = false;
    const int timestamp = worker.Push({1}, {1}, {}, 0, [&called] { called = true; });
    for (int i = 0; i < 2; i++)
      CheckFails(PSLITE_REJECTED, "not today", [&] { worker.Wait(timestamp); });
    CHECK(!called);
    const int empty = worker.Push({}, {}, {}, 0, [] { throw ps::Failure(PSLITE_SYSTEM, "mine"); });
    CheckFails(PSLITE_SYSTEM, "mine", [&] { worker.Wait(empty); });
  });
}

SCENARIO(finalize_throws_what_nobody_waited_for) {
  const auto run = [] { RunJob(Refuse, [](Worker &worker) { worker.Push({1}, {1}); }); };
  if (ps::IsWorker())
    CheckFails(PSLITE_REJECTED, "not today", run);
  else
    run();
}

SCENARIO(a_barrier_that_cannot_end_throws) {
  RunJob(Refuse, [](Worker &) {
    if (ps::MyRank() == 0)
      CheckFails(PSLITE_DEADLOCK, "worker 1", [] { Barrier(ps::kWorkerGroup); });
  });
}

SCENARIO(a_destroyed_server_rejects_what_it_owes) {
  ps::Start(0);
  if (ps::IsServer()) {
    std::promise<void> asked;
    Server server(0);
    server.set_request_handle(
        [&](const ps::KVMeta &, const Pairs &, Server *) { asked.set_value(); });
    asked.get_future().wait();
  } else if (ps::IsWorker()) {
    Worker worker(0, 0);
    const Keys keys = {KeyOn(ps::MyRank(), 0)};
    for (int i = 0; i < 2; i++)
      CheckFails(PSLITE_REJECTED, "destroyed", [&] { worker.Wait(worker.Push(keys, {1})); });
  }
  ps::Finalize(0);
}

// Every worker waits for a callback. Worker 0 has a failure handle. Worker 1 has none, and worker 2
// one that throws, so they leave the job; the test ends their waits when the others have noticed.
// Worker 3 has none either, and nobody ends its wait.
SCENARIO(a_withheld_callback_is_no_hang) {
  RunJob(Refuse, [](Worker &worker) {
    std::promise<void> done;
    if (ps::MyRank() == 0)
      ps::SetFailureHandle(
          [&done](const std::exception_ptr &failure) { done.set_exception(failure); });
    if (ps::MyRank() == 2)
      ps::SetFailureHandle(std::rethrow_exception);
    worker.Push({1}, {1}, {}, 0, [&done] { done.set_value(); });
    if (ps::MyRank() == 0) {
      CheckFails(PSLITE_REJECTED, "not today", [&] { done.get_future().get(); });
      return Say("handled");
    }
    if (ps::MyRank() == 3)
      done.get_future().wait();
    getchar();
    CheckFails(PSLITE_REJECTED, "not today", [] { Barrier(ps::kWorkerGroup); });
    CheckFails(PSLITE_REJECTED, "not today", [&] { worker.Push({1}, {1}); });
    Say("left");
  });
}

SCENARIO(a_round_ends_when_a_worker_is_lost) {
  RunJob([](const ps::KVMeta &, const Pairs &, Server *) {},
         [](Worker &worker) {
           if (ps::MyRank() == 1)
             _exit(3);
           CheckFails(PSLITE_REJECTED, "worker 1 was lost",
                      [&] { worker.Wait(worker.Push({1}, {1})); });
           puts("released");
         });
}

// The handler waits for the test, which waits for the server's warning.
SCENARIO(a_full_queue_is_announced) {
  const auto handle = [](const ps::KVMeta &meta, const Pairs &, Server *server) {
    getchar();
    server->Response(meta);
  };
  RunJob(handle, [](Worker &worker) {
    const ps::SArray<float> values(64 << 20);
    worker.Push({1}, {1});
    worker.ZPush({ps::Key{1}}, values);
    worker.Wait(worker.Push({1}, {1}));
  });
}

// The test doesn't read the server's stderr, which gets a warning for each request.
SCENARIO(a_full_stderr_stops_no_handler) {
  const auto handle = [](const ps::KVMeta &, const Pairs &, Server *) {
    throw std::runtime_error(std::string(1000, 'x'));
  };
  RunJob(handle, [](Worker &worker) {
    for (int i = 0; i < 200; i++)
      CheckFails(PSLITE_REJECTED, "xxx", [&] { worker.Wait(worker.Push({1}, {1})); });
    Say("served");
  });
}
