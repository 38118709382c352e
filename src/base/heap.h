/* An intrusive pairing heap: the least key comes first, and of equal keys the one pushed first. It
 * never allocates. Zero is an empty one. */
#ifndef PSLITE_BASE_HEAP_H
#define PSLITE_BASE_HEAP_H

#include "base/util.h"

struct heap_entry {
  struct heap_entry *child;
  struct heap_entry *sibling;
  struct heap_entry **origin; /* the pointer to this entry; NULL while it is in no heap */
  int64_t key;
  uint64_t order;
};

struct heap {
  struct heap_entry *first;
  uint64_t pushes;
};

void heap_push(struct heap *heap, struct heap_entry *entry, int64_t key);

/* `entry` is in `heap`. */
void heap_remove(struct heap *heap, struct heap_entry *entry);

#endif
