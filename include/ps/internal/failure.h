// ps::Failure, the exception that ps-lite's interface throws here, and helpers to throw, catch and
// log exceptions.
#ifndef PS_INTERNAL_FAILURE_H_
#define PS_INTERNAL_FAILURE_H_

#include "ps/internal/logging.h"
#include "pslite/status.h"

#include <cstdio>
#include <exception>
#include <poll.h>
#include <stdexcept>
#include <string>
#include <system_error>

namespace ps {
namespace adapter {
#if defined(DMLC_LOGGING_H_) || defined(PSLITE_DEFINES_DMLC_ERROR)
using FailureBase = dmlc::Error;
#else
using FailureBase = std::runtime_error;
#endif
} // namespace adapter

// A failed call or request, with pslite's message. It is a dmlc::Error wherever that is declared.
class PSLITE_API Failure : public adapter::FailureBase {
public:
  Failure(pslite_status status, const std::string &message)
      : adapter::FailureBase(message), status_(status) {}

  pslite_status status() const {
    return status_;
  }

private:
  pslite_status status_;
};

namespace adapter {

// Throws the library's last error unless `status` is PSLITE_OK.
inline void Check(pslite_status status) {
  if (status != PSLITE_OK)
    throw Failure(status, pslite_last_error());
}

inline void Require(bool holds, const char *message) {
  if (!holds)
    throw Failure(PSLITE_INVALID, message);
}

// Runs `action`, and returns the exception that it threw, or null. Use it in every callback from
// the C library, because no exception may pass through C code.
template <typename Action> std::exception_ptr CatchException(const Action &action) noexcept {
  try {
    action();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

// The Failure for a lack of memory. It is built in advance, and copying it allocates nothing.
inline const Failure &NoMemory() {
  static const auto *const instance =
      new Failure(PSLITE_NO_MEMORY, "out of memory. Check `ulimit -v` and the container's limit");
  return *instance;
}

// Runs `action`. If that runs out of memory or cannot start a thread, throws a Failure that says
// so.
template <typename Action>
auto TranslateResourceErrors(const Action &action) -> decltype(action()) {
  const Failure &no_memory = NoMemory();
  try {
    return action();
  } catch (const std::bad_alloc &) {
    throw Failure(no_memory);
  } catch (const std::system_error &error) {
    throw Failure(PSLITE_SYSTEM, std::string("cannot start a thread: ") + error.what() +
                                     ". Check `ulimit -u`, `ulimit -v` and the container's limit "
                                     "on processes");
  }
}

// Returns an exception's message, which is valid as long as `thrown` is.
inline const char *MessageOf(const std::exception_ptr &thrown) noexcept {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception &exception) {
    return exception.what();
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

// Prints a warning to stderr. If stderr is a full pipe the warning is dropped, because other
// threads may be waiting for the caller.
inline void Warn(const char *what, const char *detail) noexcept {
  pollfd errors = {fileno(stderr), POLLOUT, 0};
  if (poll(&errors, 1, 0) == 1 && errors.revents == POLLOUT)
    fprintf(stderr, "pslite: %s: %.3000s\n", what, detail);
}

inline void Warn(const char *what, const std::exception_ptr &thrown) noexcept {
  Warn(what, MessageOf(thrown));
}

} // namespace adapter
} // namespace ps

#endif
