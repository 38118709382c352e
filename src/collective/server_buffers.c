#include "collective/server_buffers.h"

#include "pslite/memory.h"

#include <stdlib.h>

#define MIN_SIZE_SHIFT 12
#define MAX_FREE_SIZE (64 * MIB)

void sum_buffer_pool_init(struct sum_buffer_pool *pool, pslite_node *node) {
  *pool = (struct sum_buffer_pool){.node = node};
  pthread_mutex_init(&pool->lock, NULL);
}

static void free_buffer(struct sum_buffer *buffer) {
  (void)pslite_free(buffer->pool->node, buffer->bytes);
  free(buffer);
}

void sum_buffer_pool_destroy(struct sum_buffer_pool *pool) {
  for (size_t i = 0; i < COUNT_OF(pool->free_buffers); i++)
    for (struct free_entry *entry; (entry = free_list_take(&pool->free_buffers[i]));)
      free_buffer(CONTAINER_OF(entry, struct sum_buffer, free_entry));
  pthread_mutex_destroy(&pool->lock);
}

static struct sum_buffer *create_buffer(struct sum_buffer_pool *pool, unsigned size_shift,
                                        struct error *error) {
  void *bytes = NULL;
  if (public_result(pslite_alloc(pool->node, (size_t)1 << size_shift, &bytes), error) != PSLITE_OK)
    return NULL;
  struct sum_buffer *buffer = malloc(sizeof *buffer);
  if (!buffer) {
    (void)pslite_free(pool->node, bytes);
    error_set(error, "there is no memory to sum a piece in");
    return NULL;
  }
  *buffer = (struct sum_buffer){.bytes = bytes, .pool = pool, .size_shift = size_shift};
  return buffer;
}

struct sum_buffer *sum_buffer_take(struct sum_buffer_pool *pool, size_t size, struct error *error) {
  unsigned size_shift = MIN_SIZE_SHIFT;
  while ((size_t)1 << size_shift < size)
    size_shift++;
  pthread_mutex_lock(&pool->lock);
  struct free_entry *entry = free_list_take(&pool->free_buffers[size_shift]);
  if (entry)
    pool->free_size -= (size_t)1 << size_shift;
  pthread_mutex_unlock(&pool->lock);
  struct sum_buffer *buffer = entry ? CONTAINER_OF(entry, struct sum_buffer, free_entry)
                                    : create_buffer(pool, size_shift, error);
  if (buffer)
    atomic_store(&buffer->references, 1);
  return buffer;
}

void sum_buffer_release(void *context) {
  struct sum_buffer *buffer = context;
  if (!buffer || atomic_fetch_sub(&buffer->references, 1) != 1)
    return;
  struct sum_buffer_pool *pool = buffer->pool;
  pthread_mutex_lock(&pool->lock);
  bool keeps = pool->free_size < MAX_FREE_SIZE;
  if (keeps) {
    free_list_put(&pool->free_buffers[buffer->size_shift], &buffer->free_entry);
    pool->free_size += (size_t)1 << buffer->size_shift;
  }
  pthread_mutex_unlock(&pool->lock);
  if (!keeps)
    free_buffer(buffer);
}
