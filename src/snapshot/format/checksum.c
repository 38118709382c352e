#include "snapshot/format/checksum.h"

#include "snapshot/format/checksum_avx2.h"
#include "snapshot/format/records.h"

#include <stdlib.h>

#define XXH_INLINE_ALL /* so that no program needs xxHash's shared library */
#include <xxhash.h>

struct file_checksum {
  XXH3_state_t columns[MAX_COLUMNS];
  size_t count;
};

uint64_t checksum_of(const void *bytes, size_t size) {
  return XXH3_64bits(bytes, size);
}

struct file_checksum *file_checksum_create(size_t column_count) {
  struct file_checksum *checksum = aligned_alloc(_Alignof(struct file_checksum), sizeof *checksum);
  if (!checksum)
    return NULL;
  checksum->count = column_count;
  for (size_t i = 0; i < column_count; i++)
    XXH3_64bits_reset(&checksum->columns[i]);
  return checksum;
}

void file_checksum_add(struct file_checksum *checksum, size_t column, const void *bytes,
                       size_t size) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    checksum_update_avx2(&checksum->columns[column], bytes, size);
    return;
  }
#endif
  XXH3_64bits_update(&checksum->columns[column], bytes, size);
}

uint64_t file_checksum_end(const struct file_checksum *checksum, const void *header, size_t size) {
  uint64_t hashes[1 + MAX_COLUMNS] = {checksum_of(header, size)};
  for (size_t i = 0; i < checksum->count; i++)
    hashes[1 + i] = XXH3_64bits_digest(&checksum->columns[i]);
  return checksum_of(hashes, (1 + checksum->count) * sizeof *hashes);
}
