/* The GPU memory in which a group's all-reduces keep their partial sums. It is allocated once,
 * because allocating and freeing may wait for the program's work on the GPU. Any thread may take
 * and return a range. */
#ifndef PSLITE_COLLECTIVE_WORKER_GPU_ARENA_H
#define PSLITE_COLLECTIVE_WORKER_GPU_ARENA_H

#include "base/error.h"
#include "base/util.h"

#include <pthread.h>

#define GPU_ARENA_SIZE (128 * MIB)

struct gpu_arena {
  pthread_mutex_t lock;
  int device;
  char *base;     /* NULL until the first range is taken */
  uint64_t taken; /* has a bit for each 64th of the memory */
};

/* `arena` is zeroed. */
void gpu_arena_init(struct gpu_arena *arena);
void gpu_arena_destroy(struct gpu_arena *arena);

/* `size` is from 1 to GPU_ARENA_SIZE. Sets `*address` to NULL if there is no room now, or if the
 * arena is on another GPU. Fails only if the driver does. */
pslite_status gpu_arena_take(struct gpu_arena *arena, int device, size_t size, char **address,
                             struct error *error);
void gpu_arena_return(struct gpu_arena *arena, const char *address, size_t size);

#endif
