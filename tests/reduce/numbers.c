#include "reduce/numbers.h"

#include <math.h>

size_t size_of(pslite_type type) {
  return type == PSLITE_FLOAT64 ? 8 : type == PSLITE_FLOAT16 || type == PSLITE_BFLOAT16 ? 2 : 4;
}

/* A 16-bit float with `digits` bits after the point, by its definition. */
static double decode(uint16_t bits, int digits) {
  int top = 0x7fff >> digits, exponent = (bits & 0x7fff) >> digits;
  int fraction = bits & ((1 << digits) - 1);
  double size = exponent == top ? (fraction ? NAN : INFINITY)
                : exponent      ? ldexp(fraction + (1 << digits), exponent - top / 2 - digits)
                                : ldexp(fraction, 1 - top / 2 - digits);
  return bits & 0x8000 ? -size : size;
}

static uint16_t encode(double number, int digits) {
  int top = 0x7fff >> digits, bias = top / 2, sign = signbit(number) ? 0x8000 : 0;
  double size = fabs(number);
  if (isnan(number))
    return 0x7fff;
  if (size >= ldexp(1, bias + 1))
    return (uint16_t)(sign | top << digits);
  int exponent = size < ldexp(1, 1 - bias) ? 1 - bias : ilogb(size);
  int steps = (int)nearbyint(ldexp(size, digits - exponent));
  return (uint16_t)(sign | (((exponent + bias - 1) << digits) + steps));
}

union number {
  float float32;
  double float64;
  uint16_t half;
  int32_t int32;
};

double number_at(pslite_type type, const void *numbers, size_t index) {
  union number number = {0};
  memcpy(&number, (const char *)numbers + index * size_of(type), size_of(type));
  if (size_of(type) == 2)
    return decode(number.half, type == PSLITE_FLOAT16 ? 10 : 7);
  if (type == PSLITE_INT32)
    return number.int32;
  return type == PSLITE_FLOAT32 ? number.float32 : number.float64;
}

void set_number(pslite_type type, void *numbers, size_t index, double number) {
  union number made = {.float64 = number};
  if (size_of(type) == 2)
    made.half = encode(number, type == PSLITE_FLOAT16 ? 10 : 7);
  else if (type == PSLITE_INT32)
    made.int32 = (int32_t)number;
  else if (type == PSLITE_FLOAT32)
    made.float32 = (float)number;
  memcpy((char *)numbers + index * size_of(type), &made, size_of(type));
}

uint64_t next_random(uint64_t *state) {
  *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
  return *state >> 24;
}

void *small_numbers(pslite_type type, size_t count, uint64_t seed) {
  void *numbers = test_memory(count * size_of(type) + 1);
  uint64_t state = seed + test_seed();
  for (size_t i = 0; i < count; i++)
    set_number(type, numbers, i, (double)(next_random(&state) % 41) - 20);
  return numbers;
}
