#include "base/heap.h"

static bool precedes(const struct heap_entry *a, const struct heap_entry *b) {
  return a->key != b->key ? a->key < b->key : a->order < b->order;
}

/* Joins two trees. The caller must set the result's `sibling` and `origin`. */
static struct heap_entry *meld(struct heap_entry *a, struct heap_entry *b) {
  if (!a || !b)
    return a ? a : b;
  struct heap_entry *parent = precedes(a, b) ? a : b;
  struct heap_entry *child = parent == a ? b : a;
  child->sibling = parent->child;
  if (child->sibling)
    child->sibling->origin = &child->sibling;
  child->origin = &parent->child;
  parent->child = child;
  return parent;
}

static struct heap_entry *meld_siblings(struct heap_entry *first) {
  struct heap_entry *pairs = NULL;
  while (first) {
    struct heap_entry *second = first->sibling;
    struct heap_entry *rest = second ? second->sibling : NULL;
    struct heap_entry *pair = meld(first, second);
    pair->sibling = pairs;
    pairs = pair;
    first = rest;
  }
  struct heap_entry *tree = NULL;
  while (pairs) {
    struct heap_entry *rest = pairs->sibling;
    tree = meld(tree, pairs);
    pairs = rest;
  }
  return tree;
}

static void add_tree(struct heap *heap, struct heap_entry *tree) {
  heap->first = meld(heap->first, tree);
  if (heap->first) {
    heap->first->sibling = NULL;
    heap->first->origin = &heap->first;
  }
}

void heap_push(struct heap *heap, struct heap_entry *entry, int64_t key) {
  *entry = (struct heap_entry){.key = key, .order = heap->pushes++};
  add_tree(heap, entry);
}

void heap_remove(struct heap *heap, struct heap_entry *entry) {
  *entry->origin = entry->sibling;
  if (entry->sibling)
    entry->sibling->origin = entry->origin;
  entry->origin = NULL;
  add_tree(heap, meld_siblings(entry->child));
}
