// ps-lite's small helpers, and the standard headers that every ps-lite header includes. Existing
// programs rely on those includes.
#ifndef PS_INTERNAL_UTILS_H_
#define PS_INTERNAL_UTILS_H_

#include "ps/internal/env.h"
#include "ps/internal/failure.h"

#include <algorithm>
#include <atomic>
#include <cassert>
#include <cinttypes>
#include <condition_variable>
#include <cstring>
#include <ctime>
#include <functional>
#include <iostream>
#include <limits>
#include <mutex>
#include <queue>
#include <sstream>
#include <thread>
#include <unordered_set>

namespace ps {

template <typename V> V GetEnv(const char *name, V fallback) {
  const char *text = Environment::Get()->find(name);
  return text ? V(text) : fallback;
}

inline int GetEnv(const char *name, int fallback) {
  const char *text = Environment::Get()->find(name);
  return text ? static_cast<int>(strtol(text, nullptr, 10)) : fallback;
}

namespace adapter {

// Converts the value of a setting that is a time. The library has already checked that it is valid.
inline double ParseSeconds(const char *text) {
  char *unit = nullptr;
  const double number = strtod(text + strspn(text, " \t\"'"), &unit);
  unit += strspn(unit, " ");
  switch (tolower(unit[0])) {
  case 'm':
    return tolower(unit[1]) == 's' ? number / 1000 : number * 60;
  case 'h':
    return number * 3600;
  case 'd':
    return number * 86400;
  default:
    return number;
  }
}

} // namespace adapter
} // namespace ps

#ifndef DISALLOW_COPY_AND_ASSIGN
// NOLINTBEGIN(bugprone-macro-parentheses)
#define DISALLOW_COPY_AND_ASSIGN(Class)                                                            \
  Class(const Class &) = delete;                                                                   \
  Class &operator=(const Class &) = delete
// NOLINTEND(bugprone-macro-parentheses)
#endif

#ifndef LL
#define LL LOG(ERROR)
#endif

#endif
