/* Converts one float16 or bfloat16 to or from float32. Rounding is to the nearest, ties to even. */
#ifndef PSLITE_REDUCE_FLOAT16_H
#define PSLITE_REDUCE_FLOAT16_H

#include <stdint.h>
#include <string.h>

static inline float float_from_bits(uint32_t bits) {
  float number;
  memcpy(&number, &bits, sizeof number);
  return number;
}

static inline uint32_t float_bits(float number) {
  uint32_t bits;
  memcpy(&bits, &number, sizeof bits);
  return bits;
}

static inline float bfloat16_widen(uint16_t half) {
  return float_from_bits((uint32_t)half << 16);
}

static inline uint16_t bfloat16_narrow(float number) {
  uint32_t bits = float_bits(number);
  if ((bits & 0x7fffffff) > 0x7f800000)
    return (uint16_t)(bits >> 16 | 0x40);
  return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float float16_widen(uint16_t half) {
  uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
  if (rest < 0x400)
    return float_from_bits(sign | float_bits((float)rest * 0x1p-24F));
  if (rest < 0x7c00)
    return float_from_bits(sign | ((rest << 13) + ((127 - 15) << 23)));
  return float_from_bits(sign | rest << 13 | (rest > 0x7c00 ? 0x7fc00000 : 0x7f800000));
}

static inline uint16_t float16_narrow(float number) {
  uint32_t bits = float_bits(number), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
  if (rest > 0x7f800000)
    return (uint16_t)(sign | 0x7e00 | (rest >> 13 & 0x3ff));
  if (rest >= float_bits(65520.0F))
    return (uint16_t)(sign | 0x7c00);
  /* The last bit of the float 0.5 is worth the smallest subnormal float16, so adding 0.5 rounds. */
  if (rest < float_bits(0x1p-14F))
    return (uint16_t)(sign | (float_bits(float_from_bits(rest) + 0.5F) - float_bits(0.5F)));
  return (uint16_t)(sign | (rest - ((127 - 15) << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}

#endif
