/* The hash table uses linear probing. A slot holds the high half of an id's hash above the row's
 * position plus 1, or 0 if it is empty. Slots lie nearly in the order of their hashes, so a rebuild
 * reads and writes memory in sequence. */
#include "embedding/row_set.h"

#include "cluster/shard_map.h"
#include "embedding/declaration.h"

#include <string.h>

#define MAX_ROWS ((size_t)1 << 31)

/* So many ids go through each step of a search together, so that their cache misses overlap. */
#define SEARCH_BATCH 64

static uint32_t hash_of(uint64_t id) {
  return (uint32_t)(mix_bits(id) >> 32);
}

static uint64_t *slots_of(const struct row_set *set) {
  return set->slots.address;
}

static uint32_t hash_in(uint64_t slot) {
  return (uint32_t)(slot >> 32);
}

/* It is ROW_ABSENT for an empty slot. */
static uint32_t position_in(uint64_t slot) {
  return (uint32_t)slot - 1;
}

static uint64_t make_slot(uint32_t hash, size_t position) {
  return (uint64_t)hash << 32 | (position + 1);
}

static size_t home_of(const struct row_set *set, uint32_t hash) {
  return key_hash_scale(hash, (uint32_t)set->slot_count);
}

static size_t after(const struct row_set *set, size_t index) {
  return index + 1 < set->slot_count ? index + 1 : 0;
}

/* Returns the first slot from `index` on that is empty or has this hash. */
static inline size_t find_hash(const struct row_set *set, size_t index, uint32_t hash) {
  const uint64_t *slots = slots_of(set);
  while (slots[index] && hash_in(slots[index]) != hash)
    index = after(set, index);
  return index;
}

/* Returns the id's slot, or the empty slot that it would get. */
static size_t find_slot(const struct row_set *set, uint64_t id) {
  uint32_t hash = hash_of(id);
  for (size_t index = home_of(set, hash);; index = after(set, index)) {
    index = find_hash(set, index, hash);
    uint64_t slot = slots_of(set)[index];
    if (!slot || row_set_ids(set)[position_in(slot)] == id)
      return index;
  }
}

static size_t find_batch(const struct row_set *set, const uint64_t *ids, size_t count,
                         uint32_t *positions) {
  const uint64_t *slots = slots_of(set), *stored = row_set_ids(set);
  for (size_t i = 0; i < count; i++) {
    positions[i] = hash_of(ids[i]);
    __builtin_prefetch(&slots[home_of(set, positions[i])]);
  }
  for (size_t i = 0; i < count; i++) {
    positions[i] = position_in(slots[find_hash(set, home_of(set, positions[i]), positions[i])]);
    __builtin_prefetch(&stored[positions[i] == ROW_ABSENT ? 0 : positions[i]]);
  }
  size_t absent = 0;
  for (size_t i = 0; i < count; i++) {
    if (positions[i] != ROW_ABSENT && UNLIKELY(stored[positions[i]] != ids[i]))
      positions[i] = position_in(slots[find_slot(set, ids[i])]);
    absent += positions[i] == ROW_ABSENT;
  }
  return absent;
}

size_t row_set_find(const struct row_set *set, const uint64_t *ids, size_t count,
                    uint32_t *positions) {
  if (!set->count) {
    memset(positions, 0xff, count * sizeof *positions);
    return count;
  }
  size_t absent = 0;
  for (size_t i = 0; i < count; i += SEARCH_BATCH)
    absent += find_batch(set, ids + i, min_size(count - i, SEARCH_BATCH), positions + i);
  return absent;
}

/* ---- Room ---- */

static bool slots_suffice(size_t slot_count, size_t count) {
  return 5 * count <= 4 * slot_count;
}

static size_t slots_for(const struct row_set *set, size_t count) {
  size_t slot_count = 64 + set->phase % 32;
  while (!slots_suffice(slot_count, count))
    slot_count += slot_count / 2;
  return slot_count;
}

static pslite_status rebuild_slots(struct row_set *set, size_t slot_count,
                                   struct allowance *allowance, struct error *error) {
  struct exact_array fresh = {0}, old = set->slots;
  pslite_status status = exact_array_grow(&fresh, slot_count * sizeof(uint64_t), allowance, error);
  if (status != PSLITE_OK)
    return status;
  const uint64_t *from = old.address;
  size_t old_count = set->slot_count;
  uint64_t *slots = fresh.address;
  set->slots = fresh;
  set->slot_count = slot_count;
  for (size_t i = 0; i < old_count; i++) {
    if (!from[i])
      continue;
    size_t index = home_of(set, hash_in(from[i]));
    while (slots[index])
      index = after(set, index);
    slots[index] = from[i];
  }
  exact_array_shrink(&old, 0);
  return PSLITE_OK;
}

/* Room for this many more rows takes 1 to 3 bytes for each of `count` rows. */
static size_t spare_rows(const struct row_set *set, size_t count) {
  return (16 + set->phase % 32) * count / 16 /
         (set->row_size + sizeof(uint64_t) + sizeof(uint32_t));
}

static void update_capacity(struct row_set *set) {
  set->capacity = min_size(set->rows.size / set->row_size, set->ids.size / sizeof(uint64_t));
  if (set->has_stamps)
    set->capacity = min_size(set->capacity, set->stamps.size / sizeof(uint32_t));
}

pslite_status row_set_reserve(struct row_set *set, size_t count, struct allowance *allowance,
                              struct error *error) {
  if (count > MAX_ROWS)
    return FAIL(error, PSLITE_LIMIT, "a shard holds at most %zu rows. Add servers", MAX_ROWS);
  pslite_status status = slots_suffice(set->slot_count, count)
                             ? PSLITE_OK
                             : rebuild_slots(set, slots_for(set, count), allowance, error);
  if (status != PSLITE_OK || count <= set->capacity)
    return status;
  count += spare_rows(set, count);
  status = exact_array_grow(&set->rows, count * set->row_size, allowance, error);
  if (status == PSLITE_OK)
    status = exact_array_grow(&set->ids, count * sizeof(uint64_t), allowance, error);
  if (status == PSLITE_OK && set->has_stamps)
    status = exact_array_grow(&set->stamps, count * sizeof(uint32_t), allowance, error);
  update_capacity(set);
  return status;
}

/* A set whose size wavers keeps its room. If there is no memory for a smaller hash table, the large
 * one stays. */
void row_set_trim(struct row_set *set, size_t count) {
  size_t kept = count + 2 * spare_rows(set, count);
  exact_array_shrink(&set->rows, kept * set->row_size);
  exact_array_shrink(&set->ids, kept * sizeof(uint64_t));
  exact_array_shrink(&set->stamps, kept * sizeof(uint32_t));
  update_capacity(set);
  struct error ignored;
  size_t slot_count = slots_for(set, count + count / 16);
  if (!count) {
    exact_array_shrink(&set->slots, 0);
    set->slot_count = 0;
  } else if (slot_count < set->slot_count) {
    (void)rebuild_slots(set, slot_count, NULL, &ignored);
  }
}

/* ---- Adding and removing ---- */

uint32_t row_set_add(struct row_set *set, uint64_t id) {
  uint64_t *slot = &slots_of(set)[find_slot(set, id)];
  if (!*slot) {
    row_set_ids(set)[set->count] = id;
    *slot = make_slot(hash_of(id), set->count++);
  }
  return position_in(*slot);
}

/* Moves later slots back over the gap, so that no search stops there too early. */
static void empty_slot(struct row_set *set, size_t gap) {
  uint64_t *slots = slots_of(set);
  for (size_t index = after(set, gap); slots[index]; index = after(set, index)) {
    size_t home = home_of(set, hash_in(slots[index]));
    if (gap < index ? home <= gap || home > index : home <= gap && home > index) {
      slots[gap] = slots[index];
      gap = index;
    }
  }
  slots[gap] = 0;
}

static void move_row(struct row_set *set, size_t from, size_t to) {
  if (from == to)
    return;
  uint64_t id = row_set_ids(set)[from];
  slots_of(set)[find_slot(set, id)] = make_slot(hash_of(id), to);
  row_set_ids(set)[to] = id;
  memcpy(row_set_row(set, to), row_set_row(set, from), set->row_size);
  if (set->has_stamps)
    row_set_stamps(set)[to] = row_set_stamps(set)[from];
}

void row_set_remove(struct row_set *set, size_t position) {
  empty_slot(set, find_slot(set, row_set_ids(set)[position]));
  move_row(set, --set->count, position);
  set->layout++;
}

void row_set_clear(struct row_set *set) {
  if (set->count)
    memset(set->slots.address, 0, set->slot_count * sizeof(uint64_t));
  set->count = 0;
  set->layout++;
}
