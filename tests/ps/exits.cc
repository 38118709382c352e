// What the exit of a process means to its job, which has one server and one worker.
#include "scenario.h"

static int StatusToExitWith() {
  return ps::GetEnv("STATUS", 0);
}

SCENARIO(the_worker_exits_after_finalize_without_a_barrier) {
  ps::Start(0);
  if (!ps::IsWorker())
    return ps::Finalize(0);
  std::this_thread::sleep_for(std::chrono::milliseconds(100)); // until only this node is missing
  ps::Finalize(0, false);
  exit(StatusToExitWith());
}

SCENARIO(the_worker_exits_and_a_destructor_finalizes) {
  struct Member {
    Member() {
      ps::Start(0);
    }
    Member(const Member &) = delete;
    Member &operator=(const Member &) = delete;
    ~Member() { // NOLINT(bugprone-exception-escape): it would fail the test
      if (ps::IsWorker())
        ps::Finalize(0);
    }
  };
  static const Member member;
  if (ps::IsWorker())
    exit(StatusToExitWith());
  ps::Finalize(0);
}

// By then the scheduler has heard that the worker is finishing.
SCENARIO(the_worker_exits_a_while_after_finalize) {
  ps::Start(0);
  if (ps::IsServer())
    getchar();
  ps::Finalize(0, !ps::IsWorker());
  if (ps::IsWorker()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1300));
    exit(StatusToExitWith());
  }
}

// The test lets the server finalize when the worker has said that it waits, or has gone.
SCENARIO(the_worker_exits_long_before_the_server) {
  ps::Start(0);
  if (ps::IsServer())
    getchar();
  ps::Finalize(0, !ps::IsWorker());
}
