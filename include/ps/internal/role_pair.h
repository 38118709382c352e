// In BytePS's fork the server and the worker of a joint process are two nodes, and each makes its
// own call of Barrier or Finalize. Here they are one node, so two such calls must become one.
#ifndef PS_INTERNAL_ROLE_PAIR_H_
#define PS_INTERNAL_ROLE_PAIR_H_

#include "ps/internal/utils.h"

namespace ps {
namespace adapter {

class RolePair {
public:
  // Runs `action` if a call for the other role has come already. Otherwise that call will run its
  // own action, for which this one waits if `waits` is set. Both calls throw what the action threw.
  template <typename Action> void Run(unsigned role, bool waits, const Action &action) {
    std::unique_lock<std::mutex> lock(mutex_);
    std::shared_ptr<Outcome> outcome;
    if (unpaired_.empty() || unpaired_role_ == role) {
      outcome = std::make_shared<Outcome>();
      unpaired_.push(outcome);
      unpaired_role_ = role;
      ended_.wait(lock, [&] { return outcome->has_ended || !waits; });
    } else {
      outcome = unpaired_.front();
      unpaired_.pop();
      lock.unlock();
      const std::exception_ptr failure = CatchException(action);
      lock.lock();
      outcome->failure = failure;
      outcome->has_ended = true;
      ended_.notify_all();
    }
    if (outcome->failure)
      std::rethrow_exception(outcome->failure);
  }

private:
  struct Outcome {
    bool has_ended = false;
    std::exception_ptr failure;
  };

  std::mutex mutex_; // guards the rest, and the outcomes
  std::condition_variable ended_;
  std::queue<std::shared_ptr<Outcome>> unpaired_;
  unsigned unpaired_role_ = 0;
};

} // namespace adapter
} // namespace ps

#endif
