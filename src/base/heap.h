/* An intrusive pairing heap. `first` is the entry with the least key; among equal keys, it is the
 * one that was pushed first. The heap never allocates, and its owner does any locking. A zeroed
 * heap is empty. */
#ifndef PSLITE_BASE_HEAP_H
#define PSLITE_BASE_HEAP_H

#include "base/util.h"

struct heap_entry {
  struct heap_entry *child;
  struct heap_entry *sibling;
  struct heap_entry *
      *origin; /* the pointer that points to this entry; NULL while the entry is in no heap */
  int64_t key;
  uint64_t order;
};

struct heap {
  struct heap_entry *first;
  uint64_t pushes;
};

void heap_push(struct heap *heap, struct heap_entry *entry, int64_t key);

/* `entry` must be in `heap`. */
void heap_remove(struct heap *heap, struct heap_entry *entry);

#endif
