// Starting, ending, ids and commands.
#include "scenario.h"

#include <unistd.h>

using Ids = std::vector<int>;

static const int kEveryone = ps::kScheduler + ps::kServerGroup + ps::kWorkerGroup;

SCENARIO(nodes_have_ids_and_ranges) {
  ps::Start(0);
  ps::Postoffice &office = *ps::Postoffice::Get();
  CHECK(ps::NumServers() == 2 && ps::NumWorkers() == 2 && !office.is_recovery());
  CHECK_EQ(ps::IsScheduler() + ps::IsServer() + ps::IsWorker(), 1);
  CHECK(office.GetNodeIDs(kEveryone) == Ids({9, 11, 8, 10, 1}));
  CHECK(office.GetNodeIDs(ps::kServerGroup) == Ids({8, 10}) && office.GetNodeIDs(11) == Ids({11}));
  CheckFails(PSLITE_INVALID, "id 12", [&] { office.GetNodeIDs(12); });
  CHECK_EQ(office.van()->my_node().id,
           ps::IsScheduler() ? 1 : 8 + ps::IsWorker() + 2 * ps::MyRank());
  CHECK(ps::Postoffice::WorkerRankToID(3) == 15 && ps::Postoffice::ServerRankToID(3) == 14);
  CHECK(ps::Postoffice::IDtoRank(15) == 3 && ps::Postoffice::IDtoRank(1) == 0);
  CHECK(office.GetServerKeyRanges()[1].begin() == ps::kMaxKey / 2 && office.GetDeadNodes().empty());
  Barrier(kEveryone);
  int exits = 0;
  ps::RegisterExitCallback([&exits] { exits++; });
  ps::Finalize(0);
  ps::Finalize(0);
  CHECK(exits == 1 && !office.van()->IsReady());
}

SCENARIO(every_node_asks_every_node) {
  ps::Start(0);
  ps::SimpleApp app(3, 0);
  ps::SimpleApp silent(4, 0);
  const std::string body("a\0b", 3);
  const int self = ps::Postoffice::Get()->van()->my_node().id;
  std::set<int> askers, answerers;
  app.set_request_handle([&](const ps::SimpleData &request, ps::SimpleApp *receiver) {
    CHECK(request.head == -request.sender && request.body == body && request.timestamp == 0);
    receiver->Response(request, std::to_string(self));
    askers.insert(request.sender);
  });
  app.set_response_handle([&](const ps::SimpleData &response, ps::SimpleApp *) {
    CHECK(response.head == -self && response.body == std::to_string(response.sender));
    answerers.insert(response.sender);
  });
  app.Wait(app.Request(-self, body, kEveryone));
  CHECK(answerers == std::set<int>({1, 8, 9, 10, 11}));
  silent.Wait(silent.Request(0, "", 10));
  CheckFails(PSLITE_LIMIT, "limit", [&] { app.Request(0, std::string(17 << 20, 'x'), 1); });
  ps::Finalize(0);
  CHECK(askers == answerers);
}

// As in MXNet: the applications are made before the start and destroyed after the end.
SCENARIO(applications_outlive_the_job) {
  std::unique_ptr<Server> server(ps::IsServer() ? new Server(0) : nullptr);
  std::unique_ptr<Worker> worker(ps::IsWorker() ? new Worker(0, 5) : nullptr);
  std::promise<void> stopped;
  if (server) {
    server->SimpleApp::set_request_handle([&](const ps::SimpleData &request, ps::SimpleApp *app) {
      CHECK_EQ(request.customer_id, 5);
      stopped.set_value();
      app->Response(request);
    });
    server->set_request_handle(ps::KVServerDefaultHandle<float>());
  }
  ps::StartAsync(5);
  ps::Postoffice::Get()->Barrier(5, kEveryone);
  if (worker) {
    Floats out;
    worker->Wait(worker->Push({1}, {1}));
    ps::Postoffice::Get()->Barrier(5, ps::kWorkerGroup);
    worker->Wait(worker->Pull({1}, &out));
    CHECK(out == Floats({2}));
    if (ps::MyRank() == 0)
      worker->Wait(worker->Request(0, "stop", ps::kServerGroup));
  }
  if (server)
    stopped.get_future().wait();
  ps::Finalize(5);
  if (worker)
    CheckFails(PSLITE_INVALID, "in no job", [&] { worker->Push({1}, {1}); });
}

// The others are in Finalize all the while.
SCENARIO(the_scheduler_drives_the_work) {
  ps::Start(0);
  ps::SimpleApp app(1, 0);
  std::unique_ptr<Server> server;
  Floats out;
  app.set_request_handle([&](const ps::SimpleData &request, ps::SimpleApp *) {
    if (ps::IsServer()) {
      server.reset(new Server(0));
      server->set_request_handle(ps::KVServerDefaultHandle<float>());
    } else {
      Worker worker(0, 0);
      worker.Wait(worker.PushPull({KeyOn(ps::MyRank(), 0)}, {4}, &out));
    }
    app.Response(request);
  });
  if (ps::IsScheduler()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    app.Wait(app.Request(0, "", ps::kServerGroup + ps::kWorkerGroup));
  }
  ps::Finalize(0);
  CHECK(!ps::IsWorker() || out == Floats({4}));
}

// One process stands for both workers.
SCENARIO(customers_count_as_workers) {
  if (!ps::IsWorker())
    return RunJob(ps::KVServerDefaultHandle<float>(), nullptr);
  const auto work = [](int id) {
    ps::Start(id);
    const int rank = ps::MyRank();
    Worker worker(0, id);
    Floats out;
    worker.Wait(worker.Push({1}, {1}));
    ps::Postoffice::Get()->Barrier(id, ps::kWorkerGroup);
    worker.Wait(worker.Pull({1}, &out));
    CHECK(out == Floats({2}));
    ps::Finalize(id);
    return rank;
  };
  std::future<int> other = std::async(std::launch::async, work, 7);
  const int rank = work(0);
  CHECK_EQ(other.get(), 1 - rank);
}

SCENARIO(a_node_ends_with_its_last_customer) {
  RunJob(ps::KVServerDefaultHandle<float>(), [](Worker &worker) {
    ps::Start(1);
    ps::Finalize(1);
    worker.Wait(worker.Push({1}, {1}));
  });
}

// The callback keeps the first Finalize from ending the node before the latecomer has started.
SCENARIO(a_customer_starts_while_its_node_ends) {
  RunJob(ps::KVServerDefaultHandle<float>(), [](Worker &worker) {
    std::promise<void> started;
    const std::shared_future<void> has_started = started.get_future();
    worker.Push({1}, {1}, {}, 0, [has_started] { has_started.wait(); });
    std::future<void> first = std::async(std::launch::async, [] { ps::Finalize(0); });
    first.wait_for(std::chrono::milliseconds(200));
    ps::Start(1);
    started.set_value();
    ps::Finalize(1);
    first.get();
  });
}

// The test lets the workers end only when the others have said that they are past Finalize.
SCENARIO(finalize_need_not_wait) {
  ps::Start(0);
  if (ps::IsWorker())
    getchar();
  ps::Finalize(0, false);
  Say("finalized");
  getchar();
}

SCENARIO(a_process_joins_twice) {
  for (const char *port : {"DMLC_PS_ROOT_PORT", "PSLITE_TEST_SECOND_PORT"}) {
    ps::Environment::Init({{"DMLC_PS_ROOT_PORT", CHECK_NOTNULL(getenv(port))}});
    RunJob(ps::KVServerDefaultHandle<float>(), [](Worker &worker) {
      Floats out;
      worker.Wait(worker.PushPull({KeyOn(ps::MyRank(), 0)}, {1}, &out));
      CHECK(out == Floats({1}));
    });
  }
}

// Worker 1 dies, and the test replaces it when worker 0 has noticed.
SCENARIO(a_dead_worker_is_replaced) {
  RunJob(ps::KVServerDefaultHandle<float>(), [](Worker &worker) {
    ps::Postoffice &office = *ps::Postoffice::Get();
    worker.Wait(worker.Push({1}, {1}));
    if (!office.is_recovery())
      Barrier(ps::kWorkerGroup);
    if (ps::MyRank() == 1 && !office.is_recovery())
      _exit(3);
    if (ps::MyRank() == 0) {
      while (office.GetDeadNodes(1) != Ids({11}))
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      Say("noticed");
    }
    Barrier(ps::kWorkerGroup);
    Floats out;
    worker.Wait(worker.Pull({1}, &out));
    CHECK(out == Floats({3}) && office.GetDeadNodes(1).empty());
  });
}
