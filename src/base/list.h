/* An intrusive, circular, doubly linked list. One struct serves as both the head and an entry. The
 * list's owner does any locking. */
#ifndef PSLITE_BASE_LIST_H
#define PSLITE_BASE_LIST_H

#include "base/util.h"

struct list {
  struct list *next;
  struct list *previous;
};

/* Visits each entry. The loop's body may remove the current entry, but no other. */
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name being declared
#define LIST_EACH(entry, head)                                                                     \
  for (struct list *entry = (head)->next, *entry##_next = entry->next; entry != (head);            \
       entry = entry##_next, entry##_next = entry->next)
// NOLINTEND(bugprone-macro-parentheses)

static inline void list_init(struct list *list) {
  list->next = list;
  list->previous = list;
}

/* For a head, whether the list is empty. For an entry, whether it is in no list. */
static inline bool list_empty(const struct list *list) {
  return list->next == list;
}

static inline void list_append(struct list *head, struct list *entry) {
  entry->next = head;
  entry->previous = head->previous;
  head->previous->next = entry;
  head->previous = entry;
}

/* Does nothing for an initialised entry that is in no list. */
static inline void list_remove(struct list *entry) {
  entry->previous->next = entry->next;
  entry->next->previous = entry->previous;
  list_init(entry);
}

/* Removes and returns the first entry, or NULL. */
static inline struct list *list_pop(struct list *head) {
  struct list *first = head->next;
  if (first == head)
    return NULL;
  head->next = first->next;
  first->next->previous = head;
  list_init(first);
  return first;
}

/* Moves every entry of `from` to the end of `to`. */
static inline void list_move_all(struct list *to, struct list *from) {
  if (list_empty(from))
    return;
  from->next->previous = to->previous;
  to->previous->next = from->next;
  from->previous->next = to;
  to->previous = from->previous;
  list_init(from);
}

#endif
