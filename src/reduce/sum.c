#include "reduce/sum.h"

#include <stdlib.h>
#include <string.h>

const struct type_loops *sum_choose_loops(const struct loops *loops, pslite_type type,
                                          uint64_t divisor) {
  return type == PSLITE_INT32 && divisor > 1 ? &wide_loops[type] : &loops->types[type];
}

void sum_init(struct sum *sum, const struct loops *loops, const struct type_loops *type,
              uint64_t divisor, size_t size, void *sums) {
  sum->loops = loops;
  sum->type = type;
  sum->sums = sums;
  sum->size = size;
  sum->filled = 0;
  sum->has_blocks = false;
  sum->divisor = divisor;
  sum->overflow = (struct overflow){.type = type, .count = size / type->size, .addends = divisor};
}

void sum_destroy(struct sum *sum) {
  free(sum->overflow.is_scaled);
}

/* Returns how many times larger a sum is than a number. */
static size_t widening_of(const struct sum *sum) {
  return addend_widening(ADDEND_PARTIAL_SUM, sum->type);
}

static const struct type_loops *loops_of(const struct sum *sum, enum addend addend) {
  if (addend_widening(addend, sum->type) == 1)
    return sum->type;
  return sum->type->sum_type == PSLITE_INT32 ? &int64_loops
                                             : &sum->loops->types[sum->type->sum_type];
}

static size_t numbers_in(const struct sum *sum, size_t size) {
  return size >> __builtin_ctzl(sum->type->size);
}

static void run_loop(const struct sum *sum, sum_loop loop, struct extent extent,
                     const char *bytes) {
  loop(sum->sums + extent.offset * widening_of(sum), bytes, numbers_in(sum, extent.size));
}

static void add(struct sum *sum, const struct type_loops *type, struct extent extent,
                const char *bytes) {
  if (sum->divisor > 1 && sum->type->add_finite)
    overflow_add(&sum->overflow, type, sum->sums, numbers_in(sum, extent.offset), bytes,
                 numbers_in(sum, extent.size));
  else
    run_loop(sum, type->add, extent, bytes);
}

/* Floats get negative zeros, because -0 + x is x for every x, whereas +0 + -0 is +0. */
static void fill_with_zeros(const struct sum *sum, struct extent extent) {
  static const uint64_t neutral[TYPE_COUNT] = {[PSLITE_FLOAT32] = UINT64_C(0x8000000080000000),
                                               [PSLITE_FLOAT64] = UINT64_C(0x8000000000000000)};
  uint64_t word = neutral[sum->type->sum_type];
  char *place = sum->sums + extent.offset * widening_of(sum);
  size_t size = extent.size * widening_of(sum), done = 0;
  for (; done + sizeof word <= size; done += sizeof word)
    memcpy(place + done, &word, sizeof word);
  memcpy(place + done, &word, size - done);
}

void sum_add(struct sum *sum, enum addend addend, size_t offset, const char *bytes, size_t size) {
  const struct type_loops *type = loops_of(sum, addend);
  size_t widening = addend_widening(addend, sum->type);
  offset /= widening;
  size /= widening;
  if (sum->has_blocks && !sum->filled) {
    for (struct extent gap = {0}; blocks_next(&sum->any, false, &gap);)
      fill_with_zeros(sum, gap);
    sum->filled = sum->size;
  }
  size_t old = min_size(size, sum->filled - offset);
  add(sum, type, (struct extent){offset, old}, bytes);
  run_loop(sum, type->set, (struct extent){offset + old, size - old}, bytes + old * widening);
  sum->filled = max_size(sum->filled, offset + size);
}

/* Copies the blocks that are new, and adds the others. */
static void merge_blocks(struct sum *sum, enum addend addend, const struct blocks *blocks,
                         const char *bytes) {
  const struct type_loops *type = loops_of(sum, addend);
  for (struct extent extent = {0}; blocks_next(blocks, true, &extent);)
    for (size_t offset = extent.offset, end = offset + extent.size; offset < end;) {
      size_t block = offset >> __builtin_ctzl(blocks->block_size);
      bool is_old = sum->filled || (sum->any.bits[block / 64] >> block % 64 & 1);
      size_t size = min_size(blocks->block_size, end - offset);
      if (is_old)
        add(sum, type, (struct extent){offset, size}, bytes);
      else
        run_loop(sum, type->set, (struct extent){offset, size}, bytes);
      bytes += size * addend_widening(addend, sum->type);
      offset += size;
    }
}

void sum_add_blocks(struct sum *sum, enum addend addend, const struct blocks *blocks,
                    const char *bytes) {
  if (!sum->has_blocks) {
    blocks_init(&sum->any, blocks->size, blocks->block_size);
    blocks_init(&sum->all, blocks->size, blocks->block_size);
    memcpy(sum->all.bits, blocks->bits, blocks->words * sizeof(uint64_t));
    sum->has_blocks = true;
  }
  if (sum->filled) {
    fill_with_zeros(sum, (struct extent){sum->filled, sum->size - sum->filled});
    sum->filled = sum->size;
  }
  merge_blocks(sum, addend, blocks, bytes);
  for (size_t i = 0; i < blocks->words; i++) {
    sum->any.bits[i] |= blocks->bits[i];
    sum->all.bits[i] &= blocks->bits[i];
  }
}

/* Adds the blocks of zeros that some workers left out, because they turn a sum of -0 into +0. */
static void add_missing_zeros(struct sum *sum) {
  static const char zeros[4 * KIB];
  struct blocks *partial = &sum->all;
  for (size_t i = 0; i < partial->words; i++)
    partial->bits[i] = sum->any.bits[i] & ~partial->bits[i];
  for (struct extent extent = {0}; blocks_next(partial, true, &extent);)
    for (size_t done = 0; done < extent.size; done += sizeof zeros)
      run_loop(sum, sum->type->add,
               (struct extent){extent.offset + done, min_size(extent.size - done, sizeof zeros)},
               zeros);
}

static void divide_and_narrow(const struct sum *sum, struct extent extent) {
  char *place = sum->sums + extent.offset * widening_of(sum);
  size_t count = numbers_in(sum, extent.size);
  if (sum->overflow.is_scaled)
    overflow_divide(&sum->overflow, sum->sums, numbers_in(sum, extent.offset), count);
  sum->type->get(place, place, count, sum->overflow.is_scaled ? 1 : sum->divisor);
}

void sum_finish(struct sum *sum, enum addend result) {
  if (sum->has_blocks && sum->filled)
    memset(sum->any.bits, 0xff, sum->any.words * sizeof(uint64_t));
  if (sum->has_blocks)
    add_missing_zeros(sum);
  if (result == ADDEND_PARTIAL_SUM)
    return;
  divide_and_narrow(sum, (struct extent){0, sum->filled});
  for (struct extent extent = {0};
       sum->has_blocks && !sum->filled && blocks_next(&sum->any, true, &extent);)
    divide_and_narrow(sum, extent);
}

/* A worker that sums in place does not write the blocks that an answer leaves out. */
void sum_adopt_result(struct sum *sum) {
  if (!sum->has_blocks)
    return;
  blocks_init(&sum->all, sum->size, sum->any.block_size);
  sum->loops->scan(sum->all.bits, sum->sums, sum->size, sum->any.block_size);
  for (size_t i = 0; i < sum->any.words; i++)
    sum->any.bits[i] |= sum->all.bits[i];
}

size_t sum_packed_size(const struct sum *sum, enum addend result) {
  if (!sum->has_blocks)
    return 0;
  return blocks_header_size(&sum->any) +
         blocks_set_size(&sum->any) * addend_widening(result, sum->type);
}

void sum_pack(const struct sum *sum, enum addend result, char *packed) {
  size_t widening = addend_widening(result, sum->type);
  blocks_pack(&sum->any, sum->sums, sum->filled ? widening : widening_of(sum), widening, packed);
}
