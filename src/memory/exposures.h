/* GPU memory that is registered with the node's adapter (GPUDirect RDMA), cached by buffer id. Any
 * thread may call. */
#ifndef PSLITE_MEMORY_EXPOSURES_H
#define PSLITE_MEMORY_EXPOSURES_H

#include "base/error.h"
#include "memory/registry.h"

enum direct_way { BY_DMABUF, BY_PEERMEM, DIRECT_WAY_COUNT };

struct exposures {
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

void exposures_init(struct exposures *exposures, struct registry *registry,
                    pthread_mutex_t *changes, struct log *log);
void exposures_destroy(struct exposures *exposures);

/* See memory_expose. */
pslite_status exposures_get(struct exposures *exposures, const struct device_buffer *buffer,
                            struct span wanted, const struct direct_trial *trial,
                            struct region **region, struct error *error);

/* The caller promises that a range keeps its backing, or ends the promise; false if it made none.
 */
pslite_status exposures_promise(struct exposures *exposures, const void *address, size_t size,
                                struct error *error);
bool exposures_end_promise(struct exposures *exposures, const void *address, size_t size);

/* Ends idle registrations, which can keep freed memory from the GPU. Never calls its driver. */
void exposures_trim(struct exposures *exposures);

#endif
