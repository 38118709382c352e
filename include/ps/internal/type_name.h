// The name under which a worker or a server declares the type of its values.
#ifndef PS_INTERNAL_TYPE_NAME_H_
#define PS_INTERNAL_TYPE_NAME_H_

#include <string>
#include <type_traits>

namespace ps {
namespace adapter {

// Returns NumPy's name of the type, such as "float32". It is empty for `char` and for structs.
// Programs put any data into those, so they count as bytes, which match every type.
template <typename Val> const std::string &TypeName() {
  const char *const kind = std::is_floating_point<Val>::value ? "float"
                           : std::is_signed<Val>::value       ? "int"
                                                              : "uint";
  const bool is_plain = !std::is_arithmetic<Val>::value || std::is_same<Val, char>::value;
  static const auto *const name =
      new std::string(is_plain                         ? ""
                      : std::is_same<Val, bool>::value ? "bool"
                                                       : kind + std::to_string(8 * sizeof(Val)));
  return *name;
}

inline const char *TypeNameOrNull(const std::string &type_name) {
  return type_name.empty() ? nullptr : type_name.c_str();
}

} // namespace adapter
} // namespace ps

#endif
