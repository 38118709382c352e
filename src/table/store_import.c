#include "table/store_import.h"

#include "table/store_answer.h"

#define BLOCK 512

/* Some of the records of an import, described as the push that would create their keys. */
struct block {
  size_t count, size;
  uint64_t keys[BLOCK], lengths[BLOCK];
  size_t indices[BLOCK], offsets[BLOCK]; /* in the records, and in their numbers */
};

static void copy_numbers(const struct store *store, void *to, const char *from, size_t size) {
  if (!store_keeps_long_doubles(store)) {
    memcpy(to, from, size);
    return;
  }
  for (size_t i = 0; i < size / BINARY128_SIZE; i++) {
    binary128 number;
    memcpy(&number, from + i * BINARY128_SIZE, sizeof number);
    ((long double *)to)[i] = (long double)number;
  }
}

static pslite_status import_block(struct store *store, const struct records *records,
                                  const struct block *block, struct error *error) {
  _Static_assert(sizeof(long double) == BINARY128_SIZE, "converting keeps the offsets");
  pslite_request push = {.operation = PSLITE_PUSH,
                         .keys = block->keys,
                         .key_count = block->count,
                         .lengths = block->lengths,
                         .values_size = block->size};
  pslite_status status = store_select(store, &push, SELECT_REPLACING, &store->selection, error);
  if (status != PSLITE_OK)
    return status;
  store_make_way(store, &store->selection);
  store_export_first(store, store->selection.runs, store->selection.count);
  bool averages = store->rule == PSLITE_AVERAGE;
  const char *numbers = records->columns[averages ? 3 : 2];
  const uint64_t *lengths = records->columns[1];
  for (size_t i = 0, at = 0; i < store->selection.count; at += store->selection.runs[i++].count) {
    struct run run = store->selection.runs[i];
    for (size_t j = 0; run.position != ABSENT && j < run.count; j++) {
      size_t index = block->indices[at + j], position = run.position + j;
      copy_numbers(store,
                   (char *)store_address(store, &store->values, position) + records->value_offset,
                   numbers + block->offsets[at + j],
                   min_size(lengths[index] * store->type->sum_size, records->values_size));
      if (averages)
        memcpy((uint64_t *)store->push_counts.address + position,
               (const char *)records->columns[2] + index * sizeof(uint64_t), sizeof(uint64_t));
    }
  }
  return PSLITE_OK;
}

pslite_status store_import(struct store *store, const struct records *records, unsigned thread,
                           unsigned thread_count, struct error *error) {
  const uint64_t *keys = records->columns[0], *lengths = records->columns[1];
  struct block block;
  pslite_status status = PSLITE_OK;
  for (size_t i = 0, offset = 0; i < records->count && status == PSLITE_OK;) {
    block.count = block.size = 0;
    for (; i < records->count && block.count < BLOCK;
         offset += lengths[i++] * store->type->sum_size) {
      if (thread_count > 1 && lane_of_key(keys[i], thread_count) != thread)
        continue;
      block.keys[block.count] = keys[i];
      block.size += block.lengths[block.count] = lengths[i] * store->type->size;
      block.indices[block.count] = i;
      block.offsets[block.count++] = offset;
    }
    if (block.count)
      status = import_block(store, records, &block, error);
  }
  return status;
}
