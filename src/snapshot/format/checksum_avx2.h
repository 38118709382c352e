/* The part of checksum.c that is faster on a processor with AVX2. */
#ifndef PSLITE_SNAPSHOT_FORMAT_CHECKSUM_AVX2_H
#define PSLITE_SNAPSHOT_FORMAT_CHECKSUM_AVX2_H

#include <stddef.h>

/* Does what XXH3_64bits_update does to an XXH3_state_t. The processor must have AVX2. */
void checksum_update_avx2(void *state, const void *bytes, size_t size);

#endif
