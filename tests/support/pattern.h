/* Repeatable random numbers, and bytes in which a misplaced or stale piece shows. */
#ifndef PSLITE_TESTS_PATTERN_H
#define PSLITE_TESTS_PATTERN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

uint64_t random_next(uint64_t *state);

/* From 0 to `bound` - 1. */
size_t random_below(uint64_t *state, size_t bound);

/* A shorter pattern is a prefix of a longer one with the same seed. */
void pattern_fill(void *buffer, size_t size, uint64_t seed);
bool pattern_matches(const void *buffer, size_t size, uint64_t seed);

/* Whether `buffer` holds the pattern's bytes from `offset`, a multiple of 8. */
bool pattern_matches_at(const void *buffer, size_t offset, size_t size, uint64_t seed);

#endif
