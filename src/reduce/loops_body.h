/* The source of the loops. It is included once for each instruction set, by a file that defines:
 *   WIDTH            the bytes in a vector
 *   TARGET           the attribute that allows its instructions
 *   LOOPS, NAME      the struct to define, and its name
 * and either all of these, or none:
 *   WIDEN_FLOAT16    converts a vector of `shorts` that are float16 to `floats`
 *   NARROW_FLOAT16   converts in the other direction
 *   EXTEND           extends a vector of `shorts` with zeros to `words`
 *   IS_ZERO          tells whether a vector of `words` is all zeros */
#include "reduce/float16.h"
#include "reduce/loops.h"

#define VECTOR(type, bytes) type __attribute__((vector_size(bytes)))
typedef VECTOR(float, WIDTH) floats;
typedef VECTOR(double, WIDTH) doubles;
typedef VECTOR(uint32_t, WIDTH) words;
typedef VECTOR(int32_t, WIDTH) signed_words;
typedef VECTOR(uint16_t, WIDTH / 2) shorts;

#define LANES (WIDTH / sizeof(float))
#define SAME(value) (value)

/* Gives `then` in the lanes where the comparison holds, and `otherwise` in the others. */
#define CHOOSE(comparison, then, otherwise)                                                        \
  (((words)(comparison) & (then)) | (~(words)(comparison) & (otherwise)))

/* These are the conversions of float16.h, with CHOOSE in place of the branches. */
#ifndef WIDEN_FLOAT16
#define EXTEND(narrow) __builtin_convertvector(narrow, words)

TARGET static inline floats WIDEN_FLOAT16(shorts narrow) {
  signed_words rest = (signed_words)(EXTEND(narrow) & 0x7fff);
  words shifted = (words)rest << 13;
  words small = (words)(__builtin_convertvector(rest, floats) * 0x1p-24F);
  words special = shifted | 0x7f800000 | ((words)(rest > 0x7c00) & 0x400000);
  words size =
      CHOOSE(rest < 0x400, small, CHOOSE(rest < 0x7c00, shifted + ((127 - 15) << 23), special));
  return (floats)((EXTEND(narrow) & 0x8000) << 16 | size);
}

TARGET static inline shorts NARROW_FLOAT16(floats wide) {
  words rest = (words)wide & 0x7fffffff;
  words small = (words)((floats)rest + 0.5F) - float_bits(0.5F);
  words normal = (rest - ((127 - 15) << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
  words special = 0x7c00 | ((words)(rest > 0x7f800000) & (0x200 | (rest >> 13 & 0x3ff)));
  words size = CHOOSE(rest < float_bits(0x1p-14F), small,
                      CHOOSE(rest < float_bits(65520.0F), normal, special));
  return __builtin_convertvector(((words)wide >> 16 & 0x8000) | size, shorts);
}

TARGET static inline bool IS_ZERO(words vector) {
  uint32_t any = 0;
  for (size_t i = 0; i < LANES; i++)
    any |= vector[i];
  return !any;
}
#endif

TARGET static inline floats widen_bfloat16(shorts narrow) {
  return (floats)(EXTEND(narrow) << 16);
}

TARGET static inline shorts narrow_bfloat16(floats wide) {
  words bits = (words)wide, rounded = bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector(
      CHOOSE((bits & 0x7fffffff) > 0x7f800000, bits | 0x400000, rounded) >> 16, shorts);
}

/* Loops from index `i` while `step` numbers remain. Each pass loads `number`, runs the statement,
 * and stores `result`. */
#define STEPS(result_type, number_type, step, statement)                                           \
  for (; i + (step) <= count; i += (step)) {                                                       \
    char *place = (char *)to + i * (sizeof(result_type) / (step));                                 \
    number_type number;                                                                            \
    result_type result;                                                                            \
    memcpy(&number, (const char *)from + i * (sizeof number / (step)), sizeof number);             \
    statement;                                                                                     \
    memcpy(place, &result, sizeof result);                                                         \
  }

#define ADDED(addend) (memcpy(&result, place, sizeof result), result += (addend))

/* The arguments are the types of one sum and one number, the types of a vector of each, and the
 * functions that widen one number and a vector. */
#define DEFINE_ADD(name, one_sum, one, sums, many, widen_one, widen)                               \
  TARGET static void add_##name(void *to, const void *from, size_t count) {                        \
    size_t i = 0;                                                                                  \
    _Pragma("GCC unroll 4") STEPS(sums, many, WIDTH / sizeof(one_sum), ADDED(widen(number)));      \
    STEPS(one_sum, one, 1, ADDED(widen_one(number)));                                              \
  }

/* Subtracting a number from itself gives zero, unless the number is infinite or NaN. */
#define DEFINE_ADD_FINITE(name, one_sum, sums, many, widen)                                        \
  TARGET static size_t add_finite_##name(void *to, const void *from, size_t count) {               \
    size_t i = 0;                                                                                  \
    _Pragma("GCC unroll 4") STEPS(sums, many, WIDTH / sizeof(one_sum), {                           \
      ADDED(widen(number));                                                                        \
      sums copy = result;                                                                          \
      if (UNLIKELY(!IS_ZERO((words)(result - copy))))                                              \
        break;                                                                                     \
    });                                                                                            \
    return i;                                                                                      \
  }

#define DEFINE_WIDEN(name, widen_one, widen)                                                       \
  TARGET static void set_##name(void *to, const void *from, size_t count) {                        \
    size_t i = 0;                                                                                  \
    STEPS(floats, shorts, LANES, result = widen(number));                                          \
    STEPS(float, uint16_t, 1, result = widen_one(number));                                         \
  }

#define DEFINE_GET(name, one_sum, one, sums, many, narrow_one, narrow)                             \
  TARGET static void get_##name(void *to, const void *from, size_t count, uint64_t divisor) {      \
    size_t i = 0;                                                                                  \
    one_sum by = (one_sum)divisor;                                                                 \
    if (divisor != 1) {                                                                            \
      STEPS(many, sums, WIDTH / sizeof by, result = narrow(number / by));                          \
      STEPS(one, one_sum, 1, result = narrow_one(number / by));                                    \
    } else if (sizeof(one) < sizeof by || to != from) {                                            \
      STEPS(many, sums, WIDTH / sizeof by, result = narrow(number));                               \
      STEPS(one, one_sum, 1, result = narrow_one(number));                                         \
    }                                                                                              \
  }

DEFINE_ADD(float32, float, float, floats, floats, SAME, SAME)
DEFINE_ADD(float64, double, double, doubles, doubles, SAME, SAME)
DEFINE_ADD(int32, uint32_t, uint32_t, words, words, SAME, SAME)
DEFINE_ADD(float16, float, uint16_t, floats, shorts, float16_widen, WIDEN_FLOAT16)
DEFINE_ADD(bfloat16, float, uint16_t, floats, shorts, bfloat16_widen, widen_bfloat16)
DEFINE_ADD_FINITE(float32, float, floats, floats, SAME)
DEFINE_ADD_FINITE(float64, double, doubles, doubles, SAME)
DEFINE_ADD_FINITE(bfloat16, float, floats, shorts, widen_bfloat16)
DEFINE_WIDEN(float16, float16_widen, WIDEN_FLOAT16)
DEFINE_WIDEN(bfloat16, bfloat16_widen, widen_bfloat16)
DEFINE_GET(float32, float, float, floats, floats, SAME, SAME)
DEFINE_GET(float64, double, double, doubles, doubles, SAME, SAME)
DEFINE_GET(float16, float, uint16_t, floats, shorts, float16_narrow, NARROW_FLOAT16)
DEFINE_GET(bfloat16, float, uint16_t, floats, shorts, bfloat16_narrow, narrow_bfloat16)

static void set_4_bytes(void *to, const void *from, size_t count) {
  memcpy(to, from, 4 * count);
}

static void set_8_bytes(void *to, const void *from, size_t count) {
  memcpy(to, from, 8 * count);
}

/* Dividing as doubles is exact enough to give the same whole part as dividing integers. */
TARGET static void get_int32(void *to, const void *from, size_t count, uint64_t divisor) {
  typedef VECTOR(int32_t, WIDTH / 2) integers;
  size_t i = 0;
  double by = (double)divisor;
  if (divisor != 1) {
    STEPS(integers, integers, LANES / 2,
          result =
              __builtin_convertvector(__builtin_convertvector(number, doubles) / by, integers));
    STEPS(int32_t, int32_t, 1, result = (int32_t)(number / by));
  } else if (to != from) {
    memcpy(to, from, 4 * count);
  }
}

/* In most blocks that are not all zeros, the first word is not zero. So little of a dense tensor is
 * read. */
TARGET static inline bool is_set(const char *block, size_t size) {
  uint64_t first = 0;
  if (size >= sizeof first)
    memcpy(&first, block, sizeof first);
  if (first)
    return true;
  words any = {0};
  size_t i = 0;
  _Pragma("GCC unroll 4") for (; i + WIDTH <= size; i += WIDTH) {
    words vector;
    memcpy(&vector, block + i, WIDTH);
    any |= vector;
    /* The processor's own prefetcher stops at the end of each page. */
    __builtin_prefetch((const void *)((uintptr_t)block + i + 4 * KIB));
  }
  for (; i < size; i++)
    first |= (unsigned char)block[i];
  return first || !IS_ZERO(any);
}

TARGET static void scan(uint64_t *bits, const void *bytes, size_t size, size_t block_size) {
  for (size_t block = 0, offset = 0; offset < size; block++, offset += block_size)
    if (is_set((const char *)bytes + offset, min_size(block_size, size - offset)))
      bits[block / 64] |= UINT64_C(1) << block % 64;
}

const struct loops LOOPS = {
    NAME,
    {[PSLITE_FLOAT32] = {"float32", 4, 4, PSLITE_FLOAT32, set_4_bytes, add_float32, get_float32,
                         add_finite_float32},
     [PSLITE_FLOAT64] = {"float64", 8, 8, PSLITE_FLOAT64, set_8_bytes, add_float64, get_float64,
                         add_finite_float64},
     [PSLITE_FLOAT16] = {"float16", 2, 4, PSLITE_FLOAT32, set_float16, add_float16, get_float16,
                         NULL},
     [PSLITE_BFLOAT16] = {"bfloat16", 2, 4, PSLITE_FLOAT32, set_bfloat16, add_bfloat16,
                          get_bfloat16, add_finite_bfloat16},
     [PSLITE_INT32] = {"int32", 4, 4, PSLITE_INT32, set_4_bytes, add_int32, get_int32, NULL}},
    scan};
