// The exception that the face throws.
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
namespace face {
#if defined(DMLC_LOGGING_H_) || defined(PSLITE_DEFINES_DMLC_ERROR)
using FailureBase = dmlc::Error;
#else
using FailureBase = std::runtime_error;
#endif
} // namespace face

// A failed call or request, with pslite's message. It is a dmlc::Error wherever that is declared.
class PSLITE_API Failure : public face::FailureBase {
public:
  Failure(pslite_status status, const std::string &message)
      : face::FailureBase(message), status_(status) {}

  pslite_status status() const {
    return status_;
  }

private:
  pslite_status status_;
};

namespace face {

inline void Check(pslite_status status) {
  if (status != PSLITE_OK)
    throw Failure(status, pslite_last_error());
}

inline void Require(bool holds, const char *message) {
  if (!holds)
    throw Failure(PSLITE_INVALID, message);
}

// Runs `action`, and returns what it threw. No exception may pass through the C library.
template <typename Action> std::exception_ptr Attempt(const Action &action) noexcept {
  try {
    action();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

// It is made while there is memory for it. A copy shares its text.
inline const Failure &NoMemory() {
  static const auto *const only =
      new Failure(PSLITE_NO_MEMORY, "out of memory. Check `ulimit -v` and the container's limit");
  return *only;
}

// Runs `action`, and throws a want of memory or of threads as a Failure.
template <typename Action> auto WithResources(const Action &action) -> decltype(action()) {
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

// The text lasts as long as `thrown`.
inline const char *TextOf(const std::exception_ptr &thrown) noexcept {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception &exception) {
    return exception.what();
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

// Drops the line if stderr is a full pipe, which must not stop a thread that others wait for.
inline void Warn(const char *what, const char *detail) noexcept {
  pollfd errors = {fileno(stderr), POLLOUT, 0};
  if (poll(&errors, 1, 0) == 1 && errors.revents == POLLOUT)
    fprintf(stderr, "pslite: %s: %.3000s\n", what, detail);
}

inline void Warn(const char *what, const std::exception_ptr &thrown) noexcept {
  Warn(what, TextOf(thrown));
}

} // namespace face
} // namespace ps

#endif
