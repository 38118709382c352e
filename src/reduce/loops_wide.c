/* Loops whose sums have more range and precision than their numbers, enough to add 2^32 numbers of
 * any size. They are used for the means that a server stores, and for averages of int32. */
#include "reduce/float16.h"
#include "reduce/loops.h"

#define SAME(value) (value)

#define DEFINE_LOOPS(name, number_type, sum_type, widen, narrow)                                   \
  static void set_##name(void *sums, const void *numbers, size_t count) {                          \
    for (size_t i = 0; i < count; i++) {                                                           \
      number_type number;                                                                          \
      memcpy(&number, (const char *)numbers + i * sizeof number, sizeof number);                   \
      sum_type sum = widen(number);                                                                \
      memcpy((char *)sums + i * sizeof sum, &sum, sizeof sum);                                     \
    }                                                                                              \
  }                                                                                                \
  static void add_##name(void *sums, const void *numbers, size_t count) {                          \
    for (size_t i = 0; i < count; i++) {                                                           \
      number_type number;                                                                          \
      sum_type sum;                                                                                \
      memcpy(&number, (const char *)numbers + i * sizeof number, sizeof number);                   \
      memcpy(&sum, (char *)sums + i * sizeof sum, sizeof sum);                                     \
      sum += widen(number);                                                                        \
      memcpy((char *)sums + i * sizeof sum, &sum, sizeof sum);                                     \
    }                                                                                              \
  }                                                                                                \
  static void get_##name(void *numbers, const void *sums, size_t count, uint64_t divisor) {        \
    for (size_t i = 0; i < count; i++) {                                                           \
      sum_type sum;                                                                                \
      memcpy(&sum, (const char *)sums + i * sizeof sum, sizeof sum);                               \
      number_type number = narrow(sum / (sum_type)divisor);                                        \
      memcpy((char *)numbers + i * sizeof number, &number, sizeof number);                         \
    }                                                                                              \
  }

#define TO_FLOAT16(value) float16_narrow((float)(value))
#define TO_BFLOAT16(value) bfloat16_narrow((float)(value))

DEFINE_LOOPS(float32, float, double, SAME, (float))
DEFINE_LOOPS(float64, double, long double, SAME, (double))
DEFINE_LOOPS(float16, uint16_t, double, float16_widen, TO_FLOAT16)
DEFINE_LOOPS(bfloat16, uint16_t, double, bfloat16_widen, TO_BFLOAT16)
DEFINE_LOOPS(int32, int32_t, int64_t, SAME, (int32_t))
DEFINE_LOOPS(int64, uint64_t, uint64_t, SAME, SAME)

const struct type_loops wide_loops[TYPE_COUNT] = {
    [PSLITE_FLOAT32] = {"float32", 4, 8, PSLITE_FLOAT32, set_float32, add_float32, get_float32,
                        NULL},
    [PSLITE_FLOAT64] = {"float64", 8, sizeof(long double), PSLITE_FLOAT64, set_float64, add_float64,
                        get_float64, NULL},
    [PSLITE_FLOAT16] = {"float16", 2, 8, PSLITE_FLOAT32, set_float16, add_float16, get_float16,
                        NULL},
    [PSLITE_BFLOAT16] = {"bfloat16", 2, 8, PSLITE_FLOAT32, set_bfloat16, add_bfloat16, get_bfloat16,
                         NULL},
    [PSLITE_INT32] = {"int32", 4, 8, PSLITE_INT32, set_int32, add_int32, get_int32, NULL}};

const struct type_loops int64_loops = {"int64",   8,         8,         PSLITE_INT32,
                                       set_int64, add_int64, get_int64, NULL};
