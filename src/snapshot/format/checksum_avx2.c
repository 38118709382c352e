/* xxHash chooses its instructions when it is compiled, so the build compiles this file for AVX2. */
#include "snapshot/format/checksum_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

void checksum_update_avx2(void *state, const void *bytes, size_t size) {
  XXH3_64bits_update(state, bytes, size);
}
