/* Short ways to write, issue and wait for requests. */
#ifndef PSLITE_TESTS_REQUESTS_H
#define PSLITE_TESTS_REQUESTS_H

#include "support/harness.h"
#include "support/pattern.h"

#define TRANSFER(...) (&(pslite_transfer){.struct_size = sizeof(pslite_transfer), __VA_ARGS__})
#define ANSWER(...) (&(pslite_answer){.struct_size = sizeof(pslite_answer), __VA_ARGS__})

/* Fields of a TRANSFER. The keys count up from `first`, stay below 4096, and last forever. */
#define KEYS(first, count) .keys = counting_keys() + (first), .key_count = (count)
#define KEY(key) KEYS(key, 1)
#define VALUES(address, size) .values = (address), .values_size = (size)
#define OUT(address, size) .out = (address), .out_size = (size)

const uint64_t *counting_keys(void);

/* pslite_push, pslite_pull or pslite_push_pull. */
typedef pslite_status (*issuer)(pslite_worker *, const pslite_transfer *, pslite_ticket **);

/* Asserts that the call succeeds. */
pslite_ticket *issue(issuer call, pslite_worker *worker, const pslite_transfer *transfer);

/* Waits patiently, and releases the ticket. For any thread. */
pslite_status settle(pslite_ticket *ticket);

/* Issues and settles. For any thread. */
pslite_status perform(issuer call, pslite_worker *worker, const pslite_transfer *transfer);

pslite_fate fate_at(pslite_ticket *ticket, int server);

/* Test memory that holds a pattern. */
void *patterned(size_t size, uint64_t seed);

/* What the callbacks that were given `note_outcome` and this struct have been told. */
struct outcome {
  atomic_int calls;
  atomic_int failures;
  _Atomic pslite_status status; /* the latest */
};

void note_outcome(void *context, pslite_ticket *ticket, pslite_status status);

#define NOTE(outcome) .callback = note_outcome, .context = (outcome)

#endif
