#include "collective/worker_gpu_arena.h"

#include "gpu/device.h"

#define UNIT (GPU_ARENA_SIZE / 64)

void gpu_arena_init(struct gpu_arena *arena) {
  pthread_mutex_init(&arena->lock, NULL);
}

void gpu_arena_destroy(struct gpu_arena *arena) {
  device_free(arena->device, arena->base);
  pthread_mutex_destroy(&arena->lock);
}

static uint64_t bits_of(size_t offset, size_t size) {
  return UINT64_MAX >> (63 - (size - 1) / UNIT) << offset / UNIT;
}

pslite_status gpu_arena_take(struct gpu_arena *arena, int device, size_t size, char **address,
                             struct error *error) {
  pslite_status status = PSLITE_OK;
  *address = NULL;
  pthread_mutex_lock(&arena->lock);
  if (!arena->base) {
    arena->device = device;
    status = device_allocate(device, GPU_ARENA_SIZE, &arena->base, error);
  }
  if (status != PSLITE_OK)
    arena->base = NULL;
  else if (arena->device == device)
    for (size_t offset = 0; offset + size <= GPU_ARENA_SIZE && !*address; offset += UNIT)
      if (!(arena->taken & bits_of(offset, size))) {
        arena->taken |= bits_of(offset, size);
        *address = arena->base + offset;
      }
  pthread_mutex_unlock(&arena->lock);
  return status;
}

void gpu_arena_return(struct gpu_arena *arena, const char *address, size_t size) {
  pthread_mutex_lock(&arena->lock);
  arena->taken &= ~bits_of((size_t)(address - arena->base), size);
  pthread_mutex_unlock(&arena->lock);
}
