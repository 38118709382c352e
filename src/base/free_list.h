/* A list of unused objects that are kept for reuse, so that a steady state allocates nothing. Each
 * object embeds a `struct free_entry`. The list's owner does any locking. A zeroed list is empty.
 */
#ifndef PSLITE_BASE_FREE_LIST_H
#define PSLITE_BASE_FREE_LIST_H

#include "base/util.h"

struct free_entry {
  struct free_entry *next;
};

struct free_list {
  struct free_entry *first;
  struct free_entry *last; /* valid only while the list is not empty */
  size_t count;
};

/* Makes `entry` the next one to be taken, while its object is still in the cache. */
static inline void free_list_put(struct free_list *list, struct free_entry *entry) {
  entry->next = list->first;
  if (list->count++ == 0)
    list->last = entry;
  list->first = entry;
}

/* Makes `entry` the last one to be taken, which delays the reuse of its object. */
static inline void free_list_put_last(struct free_list *list, struct free_entry *entry) {
  entry->next = NULL;
  *(list->count++ ? &list->last->next : &list->first) = entry;
  list->last = entry;
}

/* Removes and returns the first entry, or NULL if the list is empty. */
static inline struct free_entry *free_list_take(struct free_list *list) {
  struct free_entry *entry = list->first;
  if (entry) {
    list->first = entry->next;
    list->count--;
  }
  return entry;
}

#endif
