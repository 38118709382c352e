#include "memory/allocations.h"

#include <stdlib.h>

void allocations_init(struct allocations *allocations) {
  *allocations = (struct allocations){.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP};
}

void allocations_destroy(struct allocations *allocations,
                         void (*release)(void *context, const struct buffer *buffer),
                         void *context) {
  for (size_t i = 0; i < allocations->capacity; i++)
    if (allocations->slots[i].address)
      release(context, &allocations->slots[i]);
  free(allocations->slots);
  pthread_mutex_destroy(&allocations->lock);
}

/* The slot that holds `address`, or the empty one where it belongs. */
static size_t find_slot(const struct buffer *slots, size_t capacity, const void *address) {
  uint64_t hash = (uintptr_t)address / CACHE_LINE * UINT64_C(0x9e3779b97f4a7c15);
  size_t slot = hash >> (64 - __builtin_ctzll(capacity));
  while (slots[slot].address && slots[slot].address != address)
    slot = (slot + 1) & (capacity - 1);
  return slot;
}

static bool make_room(struct allocations *allocations) {
  if (2 * allocations->count < allocations->capacity)
    return true;
  size_t capacity = max_size(2 * allocations->capacity, 64);
  struct buffer *slots = calloc(capacity, sizeof *slots);
  if (!slots)
    return false;
  for (size_t i = 0; i < allocations->capacity; i++)
    if (allocations->slots[i].address)
      slots[find_slot(slots, capacity, allocations->slots[i].address)] = allocations->slots[i];
  free(allocations->slots);
  allocations->slots = slots;
  allocations->capacity = capacity;
  return true;
}

pslite_status allocations_add(struct allocations *allocations, const struct buffer *buffer,
                              struct error *error) {
  pthread_mutex_lock(&allocations->lock);
  bool room = make_room(allocations);
  if (room) {
    size_t slot = find_slot(allocations->slots, allocations->capacity, buffer->address);
    allocations->slots[slot] = *buffer;
    allocations->count++;
  }
  pthread_mutex_unlock(&allocations->lock);
  return room ? PSLITE_OK
              : FAIL(error, PSLITE_NO_MEMORY, "out of memory for the table of allocations");
}

/* Places anew the buffers that follow the slot, since a search would stop at the gap. */
static void clear_slot(struct buffer *slots, size_t capacity, size_t slot) {
  slots[slot] = (struct buffer){0};
  for (size_t i = (slot + 1) & (capacity - 1); slots[i].address; i = (i + 1) & (capacity - 1)) {
    struct buffer moved = slots[i];
    slots[i] = (struct buffer){0};
    slots[find_slot(slots, capacity, moved.address)] = moved;
  }
}

bool allocations_remove(struct allocations *allocations, const void *address,
                        struct buffer *buffer) {
  *buffer = (struct buffer){0};
  pthread_mutex_lock(&allocations->lock);
  if (allocations->count) {
    size_t slot = find_slot(allocations->slots, allocations->capacity, address);
    *buffer = allocations->slots[slot];
    if (buffer->address) {
      clear_slot(allocations->slots, allocations->capacity, slot);
      allocations->count--;
    }
  }
  pthread_mutex_unlock(&allocations->lock);
  return buffer->address != NULL;
}
