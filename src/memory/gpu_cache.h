/* Registers GPU memory in the node's domains for GPUDirect RDMA, and caches the registrations by
 * buffer id. A region has one registration in each domain, and all of them are made in the same
 * way. Any thread may call. */
#ifndef PSLITE_MEMORY_GPU_CACHE_H
#define PSLITE_MEMORY_GPU_CACHE_H

#include "base/error.h"
#include "memory/registry.h"

/* The ways to register GPU memory, in the order in which they are tried. */
enum direct_way { BY_DMABUF, BY_PEERMEM, DIRECT_WAY_COUNT };

struct gpu_cache {
  struct registry *registry;
  pthread_mutex_t *changes; /* the lock of the registry's owner, which is taken after `lock` */
  struct log *log;
  struct topology *topology; /* NULL if GPUDirect RDMA is to be used at any distance */

  pthread_mutex_t lock; /* guards the fields below */
  struct list entries;  /* the least recently used first */
  unsigned generation;  /* the registry's generation when the entries and verdicts were made */
  /* The outcome of the trial of each way on each GPU. */
  struct verdict {
    bool is_known;
    struct failure failure;
  } verdicts[MAX_DEVICES][DIRECT_WAY_COUNT];
};

void gpu_cache_init(struct gpu_cache *cache, struct registry *registry, pthread_mutex_t *changes,
                    struct log *log);
void gpu_cache_destroy(struct gpu_cache *cache);

/* See memory_check_distance. */
pslite_status gpu_cache_check_distance(struct gpu_cache *cache, int device, struct error *error);

/* See memory_expose. */
pslite_status gpu_cache_get(struct gpu_cache *cache, const struct device_buffer *buffer,
                            struct span wanted, const struct direct_trial *trial,
                            struct region **region, struct error *error);

/* Records a range on a GPU that the program gave to pslite_register. The program will not remap
 * that range until it is removed. The range is registered when a transfer first needs it. */
pslite_status gpu_cache_add_range(struct gpu_cache *cache, const void *address, size_t size,
                                  struct error *error);

/* Returns false if no such range was added. */
bool gpu_cache_remove_range(struct gpu_cache *cache, const void *address, size_t size);

/* Drops the cache's reference to every region. It gives up after a second if the cache is busy. */
void gpu_cache_drop_registrations(struct gpu_cache *cache);

/* Ends the idle registrations, because they can keep the GPU from reusing freed memory. Never calls
 * the GPU's driver. */
void gpu_cache_trim(struct gpu_cache *cache);

#endif
