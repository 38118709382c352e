// A scenario is the main function of every node of one job.
#ifndef TESTS_PS_SCENARIO_H
#define TESTS_PS_SCENARIO_H

#include "ps/ps.h"

#include <future>

struct Scenario {
  Scenario(const char *name, void (*run)()) noexcept;
};

#define SCENARIO(name)                                                                             \
  static void name();                                                                              \
  static const Scenario name##_listed(#name, name);                                                \
  static void name()

using Floats = std::vector<float>;
using Keys = std::vector<ps::Key>;
using Worker = ps::KVWorker<float>;
using Server = ps::KVServer<float>;
using Pairs = ps::KVPairs<float>;

// Starts, serves application 0 with `handle` or runs `work`, and finalizes.
void RunJob(const Server::ReqHandle &handle, const std::function<void(Worker &)> &work);

// Calls StartPS with the role in the environment, and returns that role.
ps::Node::Role StartAsInFork();

// RunJob, with the calls of BytePS's fork.
void RunForkJob(const Server::ReqHandle &handle, const std::function<void(Worker &)> &work);

// Checks that `action` throws a ps::Failure that says `text`.
void CheckFails(pslite_status status, const std::string &text, const std::function<void()> &action);

// Keeps the latest value of each key, of any length. Command 1 answers without `lens`.
Server::ReqHandle LatestValues();

// Writes a line for the test to read.
void Say(const char *line);

void Barrier(int group);
pslite_stats Stats();

inline ps::Key KeyOn(int server, ps::Key offset) {
  return static_cast<ps::Key>(ps::Postoffice::Get()->GetServerKeyRanges().at(server).begin() +
                              offset);
}

template <typename V> std::vector<V> Elements(const ps::SArray<V> &array) {
  return std::vector<V>(array.begin(), array.end());
}

#endif
