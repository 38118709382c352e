/* A snapshot's checksums, which are made of xxHash's 64-bit XXH3. A file's header and each of its
 * tensors are hashed separately, so that the tensors can be written and read side by side. The
 * file's checksum is the hash of those hashes. */
#ifndef PSLITE_SNAPSHOT_FORMAT_CHECKSUM_H
#define PSLITE_SNAPSHOT_FORMAT_CHECKSUM_H

#include "base/util.h"

uint64_t checksum_of(const void *bytes, size_t size);

struct file_checksum;

/* Returns NULL when out of memory. The caller frees the result with free(). */
struct file_checksum *file_checksum_create(size_t column_count);

/* Hashes the next bytes of one column's tensor. */
void file_checksum_add(struct file_checksum *checksum, size_t column, const void *bytes,
                       size_t size);

/* `header` is all of the file that lies before its tensors. */
uint64_t file_checksum_end(const struct file_checksum *checksum, const void *header, size_t size);

#endif
