/* Defines the loops that every processor can run, with vectors of the size that SSE2 and NEON have.
 * This file also chooses among the instruction sets. */
#define WIDTH 16
#define TARGET
#define LOOPS portable_loops
#define NAME "portable"
#ifdef __aarch64__
#include <arm_neon.h>

#define WIDEN_FLOAT16(narrow) ((floats)vcvt_f32_f16((float16x4_t)(narrow)))
#define NARROW_FLOAT16(wide) ((shorts)vcvt_f16_f32((float32x4_t)(wide)))
#define EXTEND(narrow) ((words)vmovl_u16((uint16x4_t)(narrow)))
#define IS_ZERO(vector) (vmaxvq_u32((uint32x4_t)(vector)) == 0)
#endif
#include "reduce/loops_body.h"

#ifdef __x86_64__
#include <cpuid.h>

static bool has_f16c(void) {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

const struct loops *loops_available(size_t index) {
  const struct loops *available[3];
  size_t count = 0;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"))
    available[count++] = &avx512_loops;
  if (__builtin_cpu_supports("avx2") && has_f16c())
    available[count++] = &avx2_loops;
#endif
  available[count++] = &portable_loops;
  return index < count ? available[index] : NULL;
}
