// Lets dmlc-core's CHECK_EQ and CHECK_NE compare values that cannot be printed, such as iterators.
// ps-lite's own macros can, and its programs rely on that. It must come before dmlc/logging.h.
#ifndef PS_INTERNAL_UNPRINTABLE_H_
#define PS_INTERNAL_UNPRINTABLE_H_

#include <ostream>
#include <type_traits>
#include <utility>

namespace ps {
namespace adapter {

template <typename T>
auto CanPrint(int) -> decltype(void(std::declval<std::ostream &>() << std::declval<const T &>()),
                               std::true_type());
template <typename T> std::false_type CanPrint(...);

namespace unprintable {

template <typename T, typename = typename std::enable_if<!decltype(CanPrint<T>(0))::value>::type>
std::ostream &operator<<(std::ostream &stream, const T &) {
  return stream << '?';
}

} // namespace unprintable
} // namespace adapter
} // namespace ps

// Unlike a declaration in `dmlc`, this hides none of the program's global operators.
namespace dmlc {
using namespace ::ps::adapter::unprintable;
} // namespace dmlc

#endif
