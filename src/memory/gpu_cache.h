/* GPU memory that is registered with the node's adapter (GPUDirect RDMA), cached by buffer id. Any
 * thread may call. */
#ifndef PSLITE_MEMORY_GPU_CACHE_H
#define PSLITE_MEMORY_GPU_CACHE_H

#include "base/error.h"
#include "memory/registry.h"

enum direct_way { BY_DMABUF, BY_PEERMEM, DIRECT_WAY_COUNT };

struct gpu_cache {
  struct registry *registry;
  pthread_mutex_t *changes; /* the registry's owner's, taken after `lock` */
  struct log *log;

  pthread_mutex_t lock;
  struct list entries; /* the least recently used first */
  struct verdict {
    bool is_known;
    struct failure failure;
  } verdicts[MAX_DEVICES][DIRECT_WAY_COUNT];
};

void gpu_cache_init(struct gpu_cache *cache, struct registry *registry, pthread_mutex_t *changes,
                    struct log *log);
void gpu_cache_destroy(struct gpu_cache *cache);

/* See memory_expose. */
pslite_status gpu_cache_get(struct gpu_cache *cache, const struct device_buffer *buffer,
                            struct span wanted, const struct direct_trial *trial,
                            struct region **region, struct error *error);

/* The caller range_count that a range keeps its backing, or ends the promise; false if it made
 * none.
 */
pslite_status gpu_cache_add_range(struct gpu_cache *cache, const void *address, size_t size,
                                  struct error *error);
bool gpu_cache_remove_range(struct gpu_cache *cache, const void *address, size_t size);

/* Ends idle registrations, which can keep freed memory from the GPU. Never calls its driver. */
void gpu_cache_trim(struct gpu_cache *cache);

#endif
