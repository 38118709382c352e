// The exception that the face throws.
#ifndef PS_INTERNAL_FAILURE_H_
#define PS_INTERNAL_FAILURE_H_

#include "ps/internal/logging.h"
#include "pslite/status.h"

#include <cstdio>
#include <exception>
#include <stdexcept>
#include <string>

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

inline std::string TextOf(const std::exception_ptr &thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception &exception) {
    return exception.what();
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

inline void Warn(const char *what, const std::exception_ptr &thrown) noexcept {
  Attempt([&] { fprintf(stderr, "pslite: %s: %s\n", what, TextOf(thrown).c_str()); });
}

} // namespace face
} // namespace ps

#endif
