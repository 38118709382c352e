#include "reduce/loops.h"

#ifdef __x86_64__
#include <immintrin.h>

#define WIDTH 32
#define TARGET __attribute__((target("avx2,f16c")))
#define LOOPS avx2_loops
#define NAME "avx2"
#define WIDEN_FLOAT16(narrow) ((floats)_mm256_cvtph_ps((__m128i)(narrow)))
#define NARROW_FLOAT16(wide) ((shorts)_mm256_cvtps_ph((__m256)(wide), _MM_FROUND_TO_NEAREST_INT))
#define EXTEND(narrow) ((words)_mm256_cvtepu16_epi32((__m128i)(narrow)))
#define IS_ZERO(vector) _mm256_testz_si256((__m256i)(vector), (__m256i)(vector))
#include "reduce/loops_body.h"
#endif
