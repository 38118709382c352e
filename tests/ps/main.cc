#include "scenario.h"

static std::map<std::string, void (*)()> &Scenarios() {
  static std::map<std::string, void (*)()> scenarios;
  return scenarios;
}

Scenario::Scenario(const char *name, void (*run)()) noexcept {
  Scenarios()[name] = run;
}

static void ServeOrWork(const Server::ReqHandle &handle,
                        const std::function<void(Worker &)> &work) {
  if (ps::IsServer()) {
    auto *server = new Server(0);
    server->set_request_handle(handle);
    ps::RegisterExitCallback([server] { delete server; });
  }
  if (ps::IsWorker()) {
    Worker worker(0, 0);
    work(worker);
  }
}

void RunJob(const Server::ReqHandle &handle, const std::function<void(Worker &)> &work) {
  ps::Start(0);
  ServeOrWork(handle, work);
  ps::Finalize(0);
}

ps::Node::Role StartAsInFork() {
  const ps::Node::Role role = ps::GetRole(ps::GetEnv("DMLC_ROLE", ""));
  ps::StartPS(0, role, -1, true);
  return role;
}

void RunForkJob(const Server::ReqHandle &handle, const std::function<void(Worker &)> &work) {
  const ps::Node::Role role = StartAsInFork();
  ServeOrWork(handle, work);
  ps::Finalize(0, role, true);
}

void CheckFails(pslite_status status, const std::string &text,
                const std::function<void()> &action) {
  try {
    action();
  } catch (const ps::Failure &failure) {
    CHECK_EQ(failure.status(), status) << failure.what();
    CHECK_NE(std::string(failure.what()).find(text), std::string::npos) << failure.what();
    return;
  }
  LOG(FATAL) << "nothing was thrown in place of: " << text;
}

Server::ReqHandle LatestValues() {
  const auto store = std::make_shared<std::map<ps::Key, ps::SArray<float>>>();
  return [store](const ps::KVMeta &meta, const Pairs &request, Server *server) {
    Pairs answer;
    answer.keys = request.keys;
    size_t start = 0;
    for (size_t i = 0; i < request.keys.size(); i++) {
      ps::SArray<float> &value = (*store)[request.keys[i]];
      const size_t length =
          request.lens.empty() ? request.vals.size() / request.keys.size() : request.lens[i];
      if (meta.push)
        value = request.vals.segment(start, start + length);
      start += length;
      if (meta.pull && request.keys.size() == 1)
        answer.vals = value;
      else if (meta.pull)
        answer.vals.append(value);
      if (meta.cmd != 1)
        answer.lens.push_back(static_cast<int>(value.size()));
    }
    server->Response(meta, answer);
  };
}

void Say(const char *line) {
  puts(line);
  fflush(stdout);
}

void Barrier(int group) {
  ps::Postoffice::Get()->Barrier(0, group);
}

pslite_stats Stats() {
  const ps::adapter::Session::NodeGuard use(*ps::Postoffice::Get()->SessionOf(0));
  auto stats = ps::adapter::EmptyStruct<pslite_stats>();
  CHECK_EQ(pslite_get_stats(use.node(), &stats), PSLITE_OK);
  return stats;
}

int main(int argc, char **argv) try {
  CHECK_EQ(argc, 2);
  Scenarios().at(argv[1])();
  return 0;
} catch (const std::exception &error) {
  fprintf(stderr, "failed: %s\n", error.what());
  return 1;
}
