#include "memory/allocations.h"

void allocations_init(struct allocations *allocations) {
  *allocations = (struct allocations){.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                                      .buffers = HASH_TABLE_OF(struct buffer)};
}

void allocations_destroy(struct allocations *allocations, struct recycler *recycler) {
  size_t position = 0;
  for (struct buffer *buffer; (buffer = hash_table_next(&allocations->buffers, &position, NULL));)
    if (!buffer->region)
      recycler_put(recycler, buffer, false);
  hash_table_clear(&allocations->buffers);
  pthread_mutex_destroy(&allocations->lock);
}

/* Buffers are aligned to a cache line. Rotating the address moves those zero bits to the top, which
 * gives a better hash, and still gives a different key for every address. */
static uint64_t key_of(const void *address) {
  uint64_t bits = (uintptr_t)address;
  return bits >> 6 | bits << 58;
}

pslite_status allocations_add(struct allocations *allocations, const struct buffer *buffer,
                              struct error *error) {
  pthread_mutex_lock(&allocations->lock);
  bool added = hash_table_put(&allocations->buffers, key_of(buffer->address), buffer);
  pthread_mutex_unlock(&allocations->lock);
  return added ? PSLITE_OK
               : FAIL(error, PSLITE_NO_MEMORY, "out of memory for the table of allocations");
}

bool allocations_remove(struct allocations *allocations, const void *address,
                        struct buffer *buffer) {
  pthread_mutex_lock(&allocations->lock);
  const struct buffer *found = hash_table_find(&allocations->buffers, key_of(address));
  *buffer = found ? *found : (struct buffer){0};
  if (found)
    hash_table_remove(&allocations->buffers, key_of(address));
  pthread_mutex_unlock(&allocations->lock);
  return buffer->address != NULL;
}
