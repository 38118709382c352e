// The interface and the behaviour of BytePS's fork of ps-lite.
#include "scenario.h"

#include <csignal>

using Array = ps::SArray<float>;
using Lens = std::vector<int>;

static const int kBoth = ps::kServerGroup + ps::kWorkerGroup;

// The servers and the workers ask for the reverse of the ranks in their environment.
SCENARIO(start_ps_overrides_the_environment) {
  const ps::Node::Role role = ps::GetRole(getenv("DMLC_ROLE"));
  const int rank = role == ps::Node::WORKER ? 1 - ps::GetEnv("PSLITE_RANK", 0) : -1;
  ps::Environment::Init({{"DMLC_ROLE", "scheduler"}});
  ps::StartPS(0, role, rank, true, "name");
  CHECK_EQ(ps::Postoffice::Get()->role_str(), std::string(getenv("DMLC_ROLE")));
  CHECK_EQ(ps::Postoffice::GetScheduler() != nullptr, role == ps::Node::SCHEDULER);
  if (role == ps::Node::WORKER) {
    CHECK(ps::MyRank() == rank && ps::Postoffice::GetWorker()->my_rank() == rank);
    CheckFails(PSLITE_INVALID, "no server", [] { ps::Postoffice::GetServer(); });
  } else {
    CHECK_EQ(ps::Postoffice::GetServer()->is_scheduler(), role == ps::Node::SCHEDULER);
    CheckFails(PSLITE_INVALID, "no worker", [] { ps::Postoffice::GetWorker(); });
  }
  CheckFails(PSLITE_INVALID, "\"boss\"", [] { ps::GetRole("boss"); });
  Server server(0, role == ps::Node::SCHEDULER, 0); // BytePS makes one on its scheduler too
  server.set_request_handle(LatestValues());
  Barrier(kBoth + ps::kScheduler);
  ps::Finalize(0, role, true);
}

// Server 0 is a node of its own, so the joint node is server 1 and worker 0.
SCENARIO(a_joint_node_has_an_office_for_each_role) {
  const ps::Node::Role role = ps::GetRole(getenv("DMLC_ROLE"));
  ps::StartPS(0, role, -1, true);
  if (role != ps::Node::JOINT) {
    if (role == ps::Node::SERVER)
      Barrier(kBoth);
    return ps::Finalize(0, role);
  }
  ps::Postoffice *as_server = ps::Postoffice::GetServer(), *as_worker = ps::Postoffice::GetWorker();
  CHECK(ps::MyRank() == 1 && as_server->my_rank() == 1 && as_worker->my_rank() == 0);
  CHECK(as_server->van()->my_node().id == 10 && as_worker->van()->my_node().id == 9);
  CHECK(!as_server->is_worker() && !as_worker->is_server() && ps::IsWorker() && ps::IsServer());
  Server server(0);
  std::atomic<bool> is_serving{false};
  std::future<void> serving = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    server.set_request_handle(LatestValues());
    is_serving = true;
    Barrier(kBoth);
    ps::Finalize(0, ps::Node::SERVER);
  });
  as_worker->Barrier(0, kBoth);
  CHECK(is_serving);
  as_worker->Barrier(0, ps::kWorkerGroup);
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  Worker worker(0, 0, 0);
  worker.Wait(worker.Push({KeyOn(1, 0)}, {1}));
  ps::Finalize(0, ps::Node::WORKER);
  serving.get();
  CHECK(!as_worker->van()->IsReady());
  ps::Finalize(0, ps::Node::WORKER); // the node has ended, so this awaits no call for the server
}

// As after BytePS's suspend() and resume(), the job restarts on the same port with fewer workers.
// The worker that stays has a DMLC_WORKER_ID that the new job lacks.
SCENARIO(a_job_resumes_with_fewer_workers) {
  const std::string id = ps::GetEnv("PSLITE_RANK", "");
  unsetenv("PSLITE_RANK");
  ps::Environment::Init({{"DMLC_WORKER_ID", id}});
  RunForkJob(LatestValues(), [&](Worker &) { CHECK_EQ(std::to_string(ps::MyRank()), id); });
  if (id == "0")
    return;
  setenv("DMLC_NUM_WORKER", "1", 1);
  if (ps::IsWorker())
    setenv("BYTEPS_GLOBAL_RANK", "0", 1);
  RunForkJob(LatestValues(), [](Worker &worker) {
    CHECK(ps::NumWorkers() == 1 && ps::MyRank() == 0);
    worker.Wait(worker.Push({1}, {1}));
  });
}

// The server keeps a pull, as BytePS's does while another worker has not pushed.
SCENARIO(finalize_gives_up_on_a_pull_that_is_never_answered) {
  const ps::Node::Role role = StartAsInFork();
  Server server(0);
  server.set_request_handle([](const ps::KVMeta &, const Pairs &, Server *) {});
  Worker worker(0, 0);
  Floats out;
  if (role == ps::Node::WORKER)
    worker.Pull({1}, &out, nullptr, 0, [] { LOG(FATAL) << "the pull has no answer"; });
  CheckFails(role == ps::Node::WORKER ? PSLITE_TIMED_OUT : PSLITE_PEER_LOST, "middle of a step",
             [&] { ps::Finalize(0, role); });
}

SCENARIO(each_instance_reaches_its_counterparts) {
  const ps::Node::Role role = StartAsInFork();
  CHECK(ps::Postoffice::Get()->group_size() == 2 && ps::NumWorkers() == 2);
  CHECK_EQ(ps::Postoffice::Get()->num_server_instances(), 4);
  CheckFails(PSLITE_INVALID, "DMLC_GROUP_SIZE", [] { const Worker worker(0, 0, 2); });
  const Array buffer(1);
  Server first(0, false, 0), second(0, false, 1);
  for (Server *server : {&first, &second})
    server->set_request_handle([&](const ps::KVMeta &meta, const Pairs &request, Server *self) {
      const bool has_buffer = meta.push && self == &second && meta.sender == 11;
      CHECK_EQ(request.vals.data() == buffer.data(), has_buffer);
      Pairs answer;
      answer.vals = {self->instance_idx_, meta.sender,
                     ps::Postoffice::GetServer(self->instance_idx_)->my_rank()};
      self->Response(meta, answer);
    });
  if (role == ps::Node::SERVER)
    second.RegisterRecvBuffer(ps::Postoffice::Get()->GroupWorkerRankToInstanceID(1, 1),
                              {KeyOn(1, 0)}, buffer, {1});
  Barrier(kBoth + ps::kScheduler);
  for (int instance = 0; role == ps::Node::WORKER && instance < 2; instance++) {
    CHECK_EQ(ps::Postoffice::GetWorker(instance)->my_rank(), 2 * ps::MyRank() + instance);
    Worker worker(0, 1, instance), sibling(0, 1, 1 - instance);
    worker.Wait(worker.Push({KeyOn(1, 0)}, {1}));
    Floats out;
    worker.Wait(worker.Pull({KeyOn(1, 0)}, &out));
    CHECK(Lens(out.begin(), out.end()) == Lens({instance, 9 + 2 * ps::MyRank(), 2 + instance}));
  }
  ps::Finalize(0, role);
}

SCENARIO(a_pull_may_have_a_larger_array) {
  RunForkJob(LatestValues(), [](Worker &worker) {
    const ps::Key first = 10 * ps::MyRank();
    const ps::SArray<ps::Key> keys = {first, KeyOn(1, first)};
    const int size = 50000;
    worker.ZPush(keys, Array(size + 1, 5), {size, 1});

    // As in BytePS, `lens` gives the array's size. As in the fork's benchmark, the SArray objects
    // are gone before the answer comes.
    Array out(2 * size, 1);
    ps::SArray<int> lens = {2 * size};
    std::unique_ptr<Array> passed_out(new Array(out));
    std::unique_ptr<ps::SArray<int>> passed_lens(new ps::SArray<int>(lens));
    const int timestamp = worker.ZPull(keys.segment(0, 1), passed_out.get(), passed_lens.get());
    passed_out = nullptr;
    passed_lens = nullptr;
    worker.Wait(timestamp);
    CHECK(lens[0] == size && out[size - 1] == 5 && out[size] == 1);

    lens = {size, size};
    worker.Wait(worker.ZPull(keys, &out, &lens));
    CHECK(Elements(lens) == Lens({size, 1}) && out[size] == 5 && out[size + 1] == 1);
    Array tight(size + 1); // server 0's answer is larger than its share of this array
    worker.Wait(worker.ZPull(keys, &tight));
    CHECK(Elements(tight) == Floats(size + 1, 5));
    Floats few(3, 1);
    worker.Wait(worker.Pull({keys[1]}, &few));
    CHECK(few == Floats({5, 1, 1}));
    CheckFails(PSLITE_WRONG_SIZE, "holds only", [&] { worker.Wait(worker.Pull({first}, &few)); });
  });
}

SCENARIO(handlers_see_the_key_the_length_and_the_devices) {
  std::vector<std::string> seen;
  const auto handle = [&](const ps::KVMeta &meta, const Pairs &request, Server *server) {
    CHECK_EQ(meta.key, request.keys[0]);
    seen.push_back(std::to_string(meta.customer_id) + ' ' + std::to_string(meta.val_len) + ' ' +
                   request.vals.DebugString());
    server->Response(meta);
  };
  RunForkJob(handle, [](Worker &) {
    Worker worker(0, 255), other(0, -7);
    Floats memory(6);
    Array labelled(memory.data(), 6, ps::UNK, -1, ps::GPU, 127), plain(6);
    worker.Wait(worker.ZPush({KeyOn(0, 3)}, labelled.segment(0, 4)));
    worker.Wait(worker.ZPull({KeyOn(0, 4)}, &labelled));
    other.Wait(other.ZPull({KeyOn(0, 5), KeyOn(0, 6), KeyOn(1, 0)}, &plain));
    CheckFails(PSLITE_INVALID, "customer id", [&] { other.ZPush({KeyOn(0, 0)}, labelled); });
    labelled.dst_device_id_ = 128;
    CheckFails(PSLITE_INVALID, "device ids", [&] { worker.ZPush({KeyOn(0, 0)}, labelled); });
    CheckFails(PSLITE_INVALID, "deletable",
               [&] { const Array owned(memory.data(), 6, ps::GPU, 0, ps::CPU, 0, true); });
  });
  if (ps::IsServer() && ps::MyRank() == 0)
    CHECK(seen == std::vector<std::string>({"255 4 [data_size=4 UNK[-1]->GPU[127]]",
                                            "255 6 [data_size=0 UNK[-1]->GPU[127]]",
                                            "-7 4 [data_size=0 CPU[0]->CPU[0]]"}));
}

// The handler's thread is blocked while the second push arrives, so only the van can have put that
// push into its buffer. The third push finds the buffer occupied.
SCENARIO(pushes_land_in_their_registered_buffers) {
  const ps::Node::Role role = StartAsInFork();
  const size_t size = ps::GetEnv("SIZE", 0);
  const Array buffer(size + 1);
  Floats firsts;
  ps::KVMeta kept = {};
  Server server(0);
  server.set_request_handle([&](const ps::KVMeta &meta, const Pairs &request, Server *self) {
    CHECK_EQ(request.vals.data() == buffer.data(), meta.key == 1);
    if (meta.cmd == 1) {
      while (Stats().requests_open < 3 || Stats().received_bytes < 2 * size * sizeof(float))
        std::this_thread::yield();
      // ThreadSanitizer can't see that the counters order the van's writes, but it sees this lock.
      ps::adapter::CustomerRegistry::Get().Customers();
      CHECK(Elements(buffer.segment(0, size)) == Floats(size, 2));
    }
    if (meta.key == 1) {
      CHECK(Elements(request.vals) == Floats(size, request.vals[0]));
      firsts.push_back(request.vals[0]);
    }
    if (meta.cmd == 3)
      self->Response(kept);
    if (meta.cmd == 2)
      kept = meta;
    else
      self->Response(meta);
  });
  if (role == ps::Node::SERVER) {
    server.RegisterRecvBufferWithRank(0, {1}, buffer, {size});
    CheckFails(PSLITE_INVALID, "no such", [&] { server.RegisterRecvBuffer(8, {1}, buffer); });
  }
  Barrier(kBoth + ps::kScheduler);
  if (role == ps::Node::WORKER) {
    Worker worker(0, 0);
    const auto push = [&](float value, int cmd) {
      return worker.ZPush({1}, Array(size, value), {}, cmd);
    };
    worker.Push({2}, {1}, {}, 1);
    push(2, 0);
    worker.Wait(push(3, 0));
    const int unanswered = push(4, 2);
    CheckFails(PSLITE_REJECTED, "unanswered push", [&] { worker.Wait(push(5, 0)); });
    worker.Push({2}, {1}, {}, 3);
    worker.Wait(unanswered);
    CheckFails(PSLITE_REJECTED, "holds only",
               [&] { worker.Wait(worker.ZPush({1}, Array(size + 2))); });
    worker.Wait(push(6, 0));
  }
  ps::Finalize(0, role);
  CHECK(role != ps::Node::SERVER || (firsts == Floats({2, 3, 4, 6}) && buffer[size] == 0));
}

// An answer is copied unless its memory is pinned, so only then does the library keep its array.
// The command is the worker's process id. The server stops that process, so that the answer, which
// is larger than a socket's buffers, is still on its way when Response returns.
SCENARIO(only_pinned_answers_are_sent_in_place) {
  const size_t size = 1 << 22;
  Floats memory;
  const auto handle = [&](const ps::KVMeta &meta, const Pairs &, Server *server) {
    memory.resize(size + 1, 1);
    ps::Postoffice::Get()->van()->PinMemory(memory.data(), size * sizeof(float), false);
    Pairs answer;
    answer.vals = Array(&memory[meta.key], size);
    kill(meta.cmd, SIGSTOP);
    server->Response(meta, answer);
    const bool is_kept = answer.vals.ptr().use_count() > 1;
    if (meta.key != 0)
      memory.back() = 2;
    kill(meta.cmd, SIGCONT);
    CHECK_EQ(is_kept, meta.key == 0);
  };
  RunForkJob(handle, [&](Worker &worker) {
    for (const ps::Key start : {0, 1}) {
      Floats out;
      worker.Wait(worker.Pull({start}, &out, nullptr, getpid()));
      CHECK(out.size() == size && out.front() == 1 && out.back() == 1);
    }
  });
}

// The server works as BytePS's does. It answers a push at once and keeps its values, another thread
// sums them, and that thread answers the pulls from one KVPairs, which it then overwrites.
SCENARIO(another_thread_sums_the_answered_pushes) {
  const size_t size = 300000;
  std::vector<Array> pushed;
  std::vector<ps::KVMeta> pulls;
  Pairs answer;
  answer.vals.resize(size);
  const auto sum = [&](const std::vector<Array> &arrays, const std::vector<ps::KVMeta> &waiting,
                       Server *server) {
    answer.keys = {waiting[0].key};
    answer.lens = {size};
    for (size_t i = 0; i < size; i++)
      answer.vals[i] = arrays[0][i] + arrays[1][i];
    for (const ps::KVMeta &meta : waiting)
      server->Response(meta, answer);
    std::fill(answer.vals.begin(), answer.vals.end(), -1.0F);
  };
  std::future<void> engine; // its destructor waits, so it comes after what the thread uses
  const auto handle = [&](const ps::KVMeta &meta, const Pairs &request, Server *server) {
    if (meta.push) {
      pushed.push_back(request.vals);
      return server->Response(meta, Pairs());
    }
    pulls.push_back(meta);
    if (pulls.size() < 2)
      return;
    if (engine.valid())
      engine.get();
    engine = std::async(std::launch::async, sum, pushed, pulls, server);
    pushed.clear();
    pulls.clear();
  };
  RunForkJob(handle, [&](Worker &worker) {
    for (int round = 0; round < 3; round++) {
      const ps::SArray<ps::Key> keys = {KeyOn(round % 2, 0)};
      Array values(size, static_cast<float>(round + ps::MyRank()));
      ps::SArray<int> lens = {size};
      std::promise<void> done;
      worker.ZPush(keys, values, lens, 0,
                   [&] { worker.ZPull(keys, &values, &lens, 0, [&] { done.set_value(); }); });
      done.get_future().wait();
      CHECK(Elements(values) == Floats(size, static_cast<float>(2 * round + 1)));
    }
  });
}
