#include "reduce/loops.h"

#ifdef __x86_64__
#include <immintrin.h>

#define WIDTH 64
#define TARGET __attribute__((target("avx512f,avx512bw")))
#define LOOPS avx512_loops
#define NAME "avx512"
#define WIDEN_FLOAT16(narrow) ((floats)_mm512_cvtph_ps((__m256i)(narrow)))
#define NARROW_FLOAT16(wide) ((shorts)_mm512_cvtps_ph((__m512)(wide), _MM_FROUND_TO_NEAREST_INT))
#define EXTEND(narrow) ((words)_mm512_cvtepu16_epi32((__m256i)(narrow)))
#define IS_ZERO(vector) (_mm512_test_epi32_mask((__m512i)(vector), (__m512i)(vector)) == 0)
#include "reduce/loops_body.h"
#endif
