#include "control/protocol/handles.h"

#include <stdlib.h>

#define FIRST_CAPACITY 16

static uint64_t handle_of(const struct handles *handles, uint32_t index) {
  return (uint64_t)handles->slots[index].generation << 32 | (index + 1);
}

static uint32_t index_of(uint64_t handle) {
  return (uint32_t)handle - 1;
}

static bool grow(struct handles *handles) {
  uint32_t capacity = handles->capacity ? handles->capacity * 2 : FIRST_CAPACITY;
  struct handle_slot *slots = capacity ? realloc(handles->slots, capacity * sizeof *slots) : NULL;
  if (!slots)
    return false;
  for (uint32_t index = handles->capacity; index < capacity; index++)
    slots[index] = (struct handle_slot){.next_free = index + 1};
  handles->slots = slots;
  handles->capacity = capacity;
  return true;
}

uint64_t handles_add(struct handles *handles, void *item) {
  if (handles->first_free == handles->capacity && !grow(handles))
    return 0;
  uint32_t index = handles->first_free;
  handles->first_free = handles->slots[index].next_free;
  handles->slots[index].item = item;
  return handle_of(handles, index);
}

void *handles_find(const struct handles *handles, uint64_t handle) {
  uint32_t index = index_of(handle);
  return index < handles->capacity && handle_of(handles, index) == handle
             ? handles->slots[index].item
             : NULL;
}

void handles_remove(struct handles *handles, uint64_t handle) {
  struct handle_slot *slot = &handles->slots[index_of(handle)];
  slot->item = NULL;
  slot->generation++;
  slot->next_free = handles->first_free;
  handles->first_free = index_of(handle);
}

uint64_t handles_next(const struct handles *handles, uint64_t previous) {
  for (uint32_t index = index_of(previous) + 1; index < handles->capacity; index++)
    if (handles->slots[index].item)
      return handle_of(handles, index);
  return 0;
}

void handles_clear(struct handles *handles) {
  free(handles->slots);
  *handles = (struct handles){0};
}
