// LOG, CHECK and dmlc::Error, for programs that have neither glog nor dmlc-core. A failed check and
// LOG(FATAL) write their line to stderr and throw it as a dmlc::Error.
#ifndef PS_INTERNAL_LOG_MACROS_H_
#define PS_INTERNAL_LOG_MACROS_H_

#include <cstdio>
#include <ctime>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>

#if defined(DMLC_USE_GLOG) && DMLC_USE_GLOG
#include <glog/logging.h>
#endif

#ifndef DMLC_LOGGING_H_
#define PSLITE_DEFINES_DMLC_ERROR
namespace dmlc {
struct Error : std::runtime_error {
  explicit Error(const std::string &message) : std::runtime_error(message) {}
};
inline void InitLogging(const char *) {}
} // namespace dmlc
#endif

namespace ps {
namespace adapter {

// Collects one line and writes it whole, so that threads don't interleave.
class LogLine {
public:
  LogLine(const char *file, int line) {
    const time_t now = time(nullptr);
    tm local = {};
    char clock[16] = "";
    strftime(clock, sizeof clock, "%T", localtime_r(&now, &local));
    text_ << '[' << clock << "] " << file << ':' << line << ": ";
  }
  LogLine(const LogLine &) = delete;
  LogLine &operator=(const LogLine &) = delete;
  ~LogLine() {
    const std::string line = text_.str() + '\n';
    fwrite(line.data(), 1, line.size(), stderr);
  }

  std::ostream &stream() {
    return text_;
  }

private:
  std::ostringstream text_;
};

// The macros end in `LogEnd() & stream << ...`. The operator & has lower precedence than <<, so
// these two structs get the complete line.
struct LogEnd {
  void operator&(const std::ostream &) const {}
};

struct FatalEnd {
  [[noreturn]] void operator&(const std::ostream &line) const {
    throw dmlc::Error(static_cast<const std::ostringstream &>(line).str());
  }
};

template <typename Pointer>
Pointer NotNull(Pointer &&pointer, const char *text, const char *file, int line) {
  if (pointer == nullptr)
    FatalEnd() & LogLine(file, line).stream() << "Check failed: " << text << " is null";
  return std::forward<Pointer>(pointer);
}

} // namespace adapter
} // namespace ps

// NOLINTBEGIN(bugprone-macro-parentheses): a caller's << goes on where these end
#define PSLITE_LINE ::ps::adapter::LogLine(__FILE__, __LINE__).stream()
#define PSLITE_LINE_INFO ::ps::adapter::LogEnd() & PSLITE_LINE
#define PSLITE_LINE_WARNING PSLITE_LINE_INFO
#define PSLITE_LINE_ERROR PSLITE_LINE_INFO
#define PSLITE_LINE_FATAL ::ps::adapter::FatalEnd() & PSLITE_LINE
#define PSLITE_LINE_QFATAL PSLITE_LINE_FATAL
#ifdef NDEBUG
#define PSLITE_DEBUGGING false
#define PSLITE_LINE_DFATAL PSLITE_LINE_ERROR
#else
#define PSLITE_DEBUGGING true
#define PSLITE_LINE_DFATAL PSLITE_LINE_FATAL
#endif

#ifndef LOG
#define LOG(severity) PSLITE_LINE_##severity
#define LOG_IF(severity, condition) !(condition) ? (void)0 : PSLITE_LINE_##severity
#define LOG_EVERY_N(severity, n) PSLITE_LINE_##severity
#define DLOG(severity) !PSLITE_DEBUGGING ? (void)0 : PSLITE_LINE_##severity
#define DLOG_IF(severity, condition)                                                               \
  !(PSLITE_DEBUGGING && (condition)) ? (void)0 : PSLITE_LINE_##severity
#define VLOG(level) PSLITE_LINE_INFO
#define LG PSLITE_LINE_INFO
#endif

#define PSLITE_CHECK(holds, text) (holds) ? (void)0 : PSLITE_LINE_FATAL << "Check failed: " text " "
#define PSLITE_COMPARE(a, op, b) PSLITE_CHECK((a)op(b), #a " " #op " " #b)
#define PSLITE_DEBUG_ONLY !PSLITE_DEBUGGING ? (void)0:

#ifndef CHECK
#define CHECK(condition) PSLITE_CHECK(condition, #condition)
#endif
#ifndef CHECK_EQ
#define CHECK_EQ(a, b) PSLITE_COMPARE(a, ==, b)
#define CHECK_NE(a, b) PSLITE_COMPARE(a, !=, b)
#define CHECK_LT(a, b) PSLITE_COMPARE(a, <, b)
#define CHECK_LE(a, b) PSLITE_COMPARE(a, <=, b)
#define CHECK_GT(a, b) PSLITE_COMPARE(a, >, b)
#define CHECK_GE(a, b) PSLITE_COMPARE(a, >=, b)
#endif
#ifndef CHECK_NOTNULL
#define CHECK_NOTNULL(pointer) ::ps::adapter::NotNull(pointer, #pointer, __FILE__, __LINE__)
#endif
#ifndef DCHECK
#define DCHECK(condition) PSLITE_DEBUG_ONLY PSLITE_CHECK(condition, #condition)
#define DCHECK_EQ(a, b) PSLITE_DEBUG_ONLY PSLITE_COMPARE(a, ==, b)
#define DCHECK_NE(a, b) PSLITE_DEBUG_ONLY PSLITE_COMPARE(a, !=, b)
#define DCHECK_LT(a, b) PSLITE_DEBUG_ONLY PSLITE_COMPARE(a, <, b)
#define DCHECK_LE(a, b) PSLITE_DEBUG_ONLY PSLITE_COMPARE(a, <=, b)
#define DCHECK_GT(a, b) PSLITE_DEBUG_ONLY PSLITE_COMPARE(a, >, b)
#define DCHECK_GE(a, b) PSLITE_DEBUG_ONLY PSLITE_COMPARE(a, >=, b)
#endif
// NOLINTEND(bugprone-macro-parentheses)

#endif
