/* Numbers that stand for pointers on the wire. A stale or invented one finds nothing. The owner
 * locks it. Zero is an empty table. */
#ifndef PSLITE_CONTROL_PROTOCOL_HANDLES_H
#define PSLITE_CONTROL_PROTOCOL_HANDLES_H

#include "base/util.h"

struct handle_slot {
  void *item; /* NULL: free */
  uint32_t generation;
  uint32_t next_free;
};

struct handles {
  struct handle_slot *slots;
  uint32_t capacity;
  uint32_t first_free; /* the capacity, if none is */
};

/* Returns 0 when out of memory. */
uint64_t handles_add(struct handles *handles, void *item);
void *handles_find(const struct handles *handles, uint64_t handle);

/* The handle must be in the table. */
void handles_remove(struct handles *handles, uint64_t handle);

/* The handle after `previous` (0 at first), which may have been removed; 0 after the last. */
uint64_t handles_next(const struct handles *handles, uint64_t previous);

/* Leaves the items alone. */
void handles_clear(struct handles *handles);

#endif
