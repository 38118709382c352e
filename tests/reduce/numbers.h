/* Reads and writes numbers of each pslite_type without the library's loops, so that tests can check
 * the library's results. */
#ifndef PSLITE_TESTS_REDUCE_NUMBERS_H
#define PSLITE_TESTS_REDUCE_NUMBERS_H

#include "pslite/aggregate.h"
#include "support/job.h"
#include "support/requests.h"

#define TYPES 5

size_t size_of(pslite_type type);
double number_at(pslite_type type, const void *numbers, size_t index);

/* Rounds to nearest even; an int32 towards zero. */
void set_number(pslite_type type, void *numbers, size_t index, double number);

/* Test memory with whole numbers from -20 to 20, whose sums are exact in every type. */
void *small_numbers(pslite_type type, size_t count, uint64_t seed);

/* The next of a repeatable series. */
uint64_t next_random(uint64_t *state);

#endif
