/* The portable float16 loops against the scalar conversions, with no library but C's, so that it
 * also builds for another processor. */
#include "reduce/float16.h"
#include "reduce/loops.h"

#include <stdio.h>

#define HALVES 65536

static uint16_t halves[HALVES];
static float floats[HALVES];

static size_t count_wrongly_widened(const struct type_loops *loops) {
  size_t wrong = 0;
  for (size_t i = 0; i < HALVES; i++)
    halves[i] = (uint16_t)i;
  loops->set(floats, halves, HALVES);
  for (size_t i = 0; i < HALVES; i++)
    wrong += float_bits(floats[i]) != float_bits(float16_widen(halves[i]));
  return wrong;
}

/* Every float with these lower 16 bits. */
static size_t count_wrongly_narrowed(const struct type_loops *loops, uint32_t low_bits) {
  size_t wrong = 0;
  for (uint32_t i = 0; i < HALVES; i++)
    floats[i] = float_from_bits(i << 16 | low_bits);
  loops->get(halves, floats, HALVES, 1);
  for (size_t i = 0; i < HALVES; i++)
    wrong += halves[i] != float16_narrow(floats[i]);
  return wrong;
}

int main(void) {
  const struct type_loops *loops = &portable_loops.types[PSLITE_FLOAT16];
  size_t wrong = count_wrongly_widened(loops);
  for (uint32_t tie = 0; tie < 0x10000; tie += 0x1000)
    wrong += count_wrongly_narrowed(loops, tie) + count_wrongly_narrowed(loops, tie + 1) +
             count_wrongly_narrowed(loops, tie + 0xfff);
  printf("%zu wrong\n", wrong);
  return wrong != 0;
}
