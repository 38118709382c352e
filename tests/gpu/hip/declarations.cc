// Compiles only if the library's declarations of ROCm agree with ROCm's headers. test_rocm.py
// supplies those, and defines __HIP_PLATFORM_AMD__.
#include "gpu/hip/abi.h"

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <hsa/hsa_ext_amd.h>
#include <type_traits>

#define SAME_VALUE(ours, value, theirs) static_assert((value) == int(theirs), #theirs);
ROCM_CONSTANTS(SAME_VALUE)

template <typename T> constexpr size_t size_of() {
  using Plain = std::remove_cv_t<T>;
  if constexpr (std::is_void_v<Plain> || std::is_function_v<Plain>)
    return 0;
  else if constexpr (std::is_same_v<Plain, rocm_hsa_pointer>)
    return sizeof(hsa_amd_pointer_info_t); // The call is told how much of it there is.
  else
    return sizeof(T);
}

// Whether two types are passed alike. Our void * stands for any pointer, and our other pointers
// must point to as many bytes as theirs.
template <typename Ours, typename Theirs> constexpr bool alike() {
  if constexpr (!std::is_pointer_v<Ours> || !std::is_pointer_v<Theirs>)
    return std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> && sizeof(Ours) == sizeof(Theirs);
  else if constexpr (size_of<std::remove_pointer_t<Ours>>() == 0)
    return true;
  else
    return size_of<std::remove_pointer_t<Ours>>() == size_of<std::remove_pointer_t<Theirs>>();
}

template <typename OurResult, typename... Ours, typename TheirResult, typename... Theirs>
constexpr bool same_call(OurResult (*)(Ours...), TheirResult (*)(Theirs...)) {
  return alike<OurResult, TheirResult>() && (alike<Ours, Theirs>() && ...);
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are a type, a name and a parameter list
#define SAME_CALL(result, field, symbol, parameters)                                               \
  static_assert(same_call(static_cast<result(*) parameters>(nullptr), &symbol), #symbol);
ROCM_HIP_CALLS(SAME_CALL)
ROCM_HSA_CALLS(SAME_CALL)

#if __has_include(<hip/hiprtc.h>)
#include <hip/hiprtc.h>
ROCM_COMPILER_CALLS(SAME_CALL)
#endif

static_assert(offsetof(rocm_pointer, type) == offsetof(hipPointerAttribute_t, type));
static_assert(offsetof(rocm_pointer, device) == offsetof(hipPointerAttribute_t, device));
static_assert(offsetof(rocm_pointer, is_managed) == offsetof(hipPointerAttribute_t, isManaged));
static_assert(offsetof(rocm_hsa_pointer, size) == offsetof(hsa_amd_pointer_info_t, size));
static_assert(offsetof(rocm_hsa_pointer, type) == offsetof(hsa_amd_pointer_info_t, type));
static_assert(offsetof(rocm_properties, architecture) == offsetof(hipDeviceProp_t, gcnArchName));
#endif
