/* A hash of the bits that the initialisers and the optimisers give for some fixed rows. */
#ifndef PSLITE_TESTS_EMBEDDING_ROW_DIGEST_H
#define PSLITE_TESTS_EMBEDDING_ROW_DIGEST_H

#include "embedding/row_math.h"

/* Users' initial rows must be the same in every release, so this must never change. */
#define EXPECTED_ROW_DIGEST UINT64_C(0x9cebf7356a86fd54)

uint64_t row_digest(const struct row_math *math);

#endif
