#include "support/pattern.h"

#include <string.h>

#define STEP 0x9e3779b97f4a7c15U

uint64_t random_next(uint64_t *state) {
  uint64_t bits = *state += STEP;
  bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93U;
  bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93U;
  return bits ^ (bits >> 32);
}

size_t random_below(uint64_t *state, size_t bound) {
  return random_next(state) % bound;
}

void pattern_fill(void *buffer, size_t size, uint64_t seed) {
  uint64_t word = random_next(&seed);
  char *at = buffer;
  for (; size >= sizeof word; size -= sizeof word, at += sizeof word, word += STEP)
    memcpy(at, &word, sizeof word);
  if (size)
    memcpy(at, &word, size);
}

bool pattern_matches_at(const void *buffer, size_t offset, size_t size, uint64_t seed) {
  uint64_t word = random_next(&seed) + offset / sizeof word * STEP;
  const char *at = buffer;
  for (; size >= sizeof word; size -= sizeof word, at += sizeof word, word += STEP) {
    uint64_t found;
    memcpy(&found, at, sizeof found);
    if (found != word)
      return false;
  }
  return size == 0 || memcmp(at, &word, size) == 0;
}

bool pattern_matches(const void *buffer, size_t size, uint64_t seed) {
  return pattern_matches_at(buffer, 0, size, seed);
}
