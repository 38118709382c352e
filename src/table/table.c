#include "table/table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Keys are looked up this many at a time, so that their cache misses overlap. */
#define BATCH 64

/* In a sorted table, this many keys after the previous match are compared before bisecting. */
#define NEARBY ((size_t)64)

/* A slot is chosen by a hash of 32 bits, which limits the size of the index. */
#define MAX_KEYS ((size_t)1 << 31)

struct slot {
  uint32_t hash;
  uint32_t next_position; /* the position plus one; 0 in a free slot */
};

static uint32_t hash_of(uint64_t key) {
  key = (key ^ key >> 31) * UINT64_C(0x9e3779b97f4a7c15);
  return (uint32_t)((key ^ key >> 29) * UINT64_C(0xbf58476d1ce4e5b9) >> 32);
}

static struct slot *home_of(const struct table *table, uint32_t hash) {
  return (struct slot *)table->slots.address + (hash >> (32 - table->slot_bits));
}

/* Returns the key's slot, or the free slot where the key belongs. */
static inline struct slot *find_slot(const struct table *table, uint64_t key, uint32_t hash) {
  const uint64_t *keys = table->keys.address;
  struct slot *first = table->slots.address, *end = first + ((size_t)1 << table->slot_bits);
  struct slot *slot = home_of(table, hash);
  while (slot->next_position && (slot->hash != hash || keys[slot->next_position - 1] != key))
    slot = slot + 1 == end ? first : slot + 1;
  return slot;
}

static void index_all(struct table *table) {
  const uint64_t *keys = table->keys.address;
  for (size_t i = 0; i < table->count; i++) {
    if (i + BATCH < table->count)
      __builtin_prefetch(home_of(table, hash_of(keys[i + BATCH])));
    uint32_t hash = hash_of(keys[i]);
    *find_slot(table, keys[i], hash) = (struct slot){hash, (uint32_t)i + 1};
  }
}

/* Three quarters of the slots may be used. */
static size_t most_keys(unsigned slot_bits) {
  return (size_t)3 << (slot_bits - 2);
}

static bool grow_index(struct table *table, size_t count) {
  unsigned bits = 10;
  while (count > most_keys(bits))
    bits++;
  struct mapped_array slots = {0};
  if (!mapped_array_reserve(&slots, sizeof(struct slot) << bits))
    return false;
  mapped_array_free(&table->slots);
  table->slots = slots;
  table->slot_bits = bits;
  index_all(table);
  return true;
}

static bool make_ragged(struct table *table) {
  if (!mapped_array_reserve(&table->starts, (table->count + 1) * sizeof(size_t)))
    return false;
  size_t *starts = table->starts.address;
  for (size_t i = 0; i <= table->count; i++)
    starts[i] = i * table->each;
  table->is_ragged = true;
  return true;
}

static bool append(struct table *table, uint64_t key, size_t numbers) {
  size_t count = table->count;
  if (!count)
    table->each = numbers;
  if (!table->is_ragged && numbers != table->each && !make_ragged(table))
    return false;
  if (table->is_ragged) {
    if (!mapped_array_reserve(&table->starts, (count + 2) * sizeof(size_t)))
      return false;
    size_t *starts = table->starts.address;
    starts[count + 1] = starts[count] + numbers;
  }
  if (!mapped_array_reserve(&table->keys, (count + 1) * sizeof key))
    return false;
  ((uint64_t *)table->keys.address)[table->count++] = key;
  return true;
}

/* No earlier key's search passes through a later key's slot, so the latest can just be cleared. */
void table_truncate(struct table *table, size_t count) {
  const uint64_t *keys = table->keys.address;
  for (; table->slots.address && table->count > count; table->count--) {
    uint64_t key = keys[table->count - 1];
    *find_slot(table, key, hash_of(key)) = (struct slot){0};
  }
  table->count = count;
}

void table_drop(struct table *table, size_t first, const char *drops) {
  uint64_t *keys = table->keys.address;
  size_t *starts = table->starts.address, end = table->count;
  table_truncate(table, first);
  for (size_t i = first; i < end; i++) {
    if (drops[i])
      continue;
    size_t position = table->count++;
    keys[position] = keys[i];
    if (table->is_ragged)
      starts[position + 1] = starts[position] + (starts[i + 1] - starts[i]);
    uint32_t hash = hash_of(keys[position]);
    if (table->slots.address)
      *find_slot(table, keys[position], hash) = (struct slot){hash, (uint32_t)position + 1};
  }
}

void table_free(struct table *table) {
  mapped_array_free(&table->keys);
  mapped_array_free(&table->starts);
  mapped_array_free(&table->slots);
}

/* ---- Selecting ---- */

static bool grow_selection(struct selection *selection) {
  size_t capacity = max_size(2 * selection->capacity, 8);
  struct run *runs = realloc(selection->runs, capacity * sizeof *runs);
  if (runs)
    *selection = (struct selection){runs, selection->count, capacity};
  return runs != NULL;
}

inline bool selection_add(struct selection *selection, struct run run) {
  if (selection->count) {
    struct run *last = &selection->runs[selection->count - 1];
    if (run.position == (last->position == ABSENT ? ABSENT : last->position + last->count)) {
      last->count += run.count;
      return true;
    }
  }
  if (selection->count == selection->capacity && !grow_selection(selection))
    return false;
  selection->runs[selection->count++] = run;
  return true;
}

void selection_free(struct selection *selection) {
  free(selection->runs);
  *selection = (struct selection){0};
}

struct search {
  struct table *table;
  const pslite_request *request;
  struct selection *selection;
  size_t number_size;
  size_t each;  /* the bytes of each value, where the request has no lengths */
  size_t done;  /* how many of the request's keys have been looked up */
  size_t guess; /* the position of the next key, if the request repeats the table's order */
};

static size_t length_of(const struct search *search, size_t index) {
  return search->request->lengths ? search->request->lengths[index] : search->each;
}

static bool adds_next(const struct search *search) {
  return (search->request->operation & PSLITE_PUSH) && length_of(search, search->done);
}

static size_t common_prefix(const uint64_t *a, const uint64_t *b, size_t count) {
  enum { STRIDE = 1024 };
  size_t same = 0;
  if (a[0] != b[0])
    return 0;
  while (same + STRIDE <= count && memcmp(a + same, b + same, STRIDE * sizeof *a) == 0)
    same += STRIDE;
  while (same < count && a[same] == b[same])
    same++;
  return same;
}

static bool follow_guess(struct search *search) {
  const struct table *table = search->table;
  size_t most = min_size(search->request->key_count - search->done, table->count - search->guess);
  size_t count = most ? common_prefix(search->request->keys + search->done,
                                      (const uint64_t *)table->keys.address + search->guess, most)
                      : 0;
  struct run run = {(uint32_t)search->guess, (uint32_t)count};
  search->done += count;
  search->guess += count;
  return !count || selection_add(search->selection, run);
}

static bool append_next(struct search *search) {
  /* A number's size is a power of two, and a shift is much faster than a division. */
  return search->table->count < MAX_KEYS &&
         append(search->table, search->request->keys[search->done],
                length_of(search, search->done) >> __builtin_ctzl(search->number_size));
}

/* Makes an index with room for the rest of a push. */
static bool make_room(struct search *search) {
  const pslite_request *request = search->request;
  size_t more = request->operation & PSLITE_PUSH ? request->key_count - search->done : 0;
  return grow_index(search->table, min_size(search->table->count + more, MAX_KEYS));
}

/* Returns NULL if the key can't be added. */
static struct slot *insert(struct search *search, struct slot *slot, uint32_t hash) {
  struct table *table = search->table;
  uint64_t key = search->request->keys[search->done];
  if (table->count == most_keys(table->slot_bits)) {
    if (!make_room(search))
      return NULL;
    slot = find_slot(table, key, hash);
  }
  if (!append_next(search))
    return NULL;
  *slot = (struct slot){hash, (uint32_t)table->count};
  return slot;
}

static bool look_up_batch(struct search *search) {
  struct table *table = search->table;
  const uint64_t *keys = search->request->keys + search->done;
  size_t count = min_size(search->request->key_count - search->done, BATCH);
  uint32_t hashes[BATCH];
  for (size_t i = 0; i < count; i++) {
    hashes[i] = hash_of(keys[i]);
    __builtin_prefetch(home_of(table, hashes[i]));
  }
  for (size_t i = 0; i < count; i++) {
    uint32_t next_position = home_of(table, hashes[i])->next_position;
    if (next_position)
      __builtin_prefetch((const uint64_t *)table->keys.address + next_position - 1);
  }
  for (size_t i = 0; i < count; i++, search->done++) {
    struct slot *slot = find_slot(table, keys[i], hashes[i]);
    if (!slot->next_position && adds_next(search))
      slot = insert(search, slot, hashes[i]);
    if (!slot || !selection_add(search->selection, (struct run){slot->next_position - 1, 1}))
      return false;
    search->guess = slot->next_position;
  }
  return true;
}

/* Returns the first position whose key is not below `key`, in a table that has no index. */
static size_t find_sorted(struct table *table, size_t guess, uint64_t key) {
  const uint64_t *keys = table->keys.address;
  size_t low = guess, high = table->count;
  if (low && keys[low - 1] >= key) {
    high = low;
    low = 0;
  } else {
    for (size_t end = min_size(low + NEARBY, high); low < end && keys[low] < key;)
      low++;
    if (low == high || keys[low] >= key)
      return low;
    if (low + NEARBY * NEARBY < high && keys[low + NEARBY * NEARBY] >= key)
      high = low + NEARBY * NEARBY;
  }
  table->bisections += high - low > NEARBY * NEARBY ? 4 : 1;
  while (low < high) {
    size_t middle = low + (high - low) / 2;
    if (keys[middle] < key)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

/* Looks up a batch of keys in a table that has no index. It builds the index if a new key would
 * break the sorted order, or if bisecting has cost about as much as building it would. */
static bool walk_batch(struct search *search) {
  struct table *table = search->table;
  size_t end = min_size(search->done + BATCH, search->request->key_count);
  for (; search->done < end; search->done++) {
    uint64_t key = search->request->keys[search->done];
    size_t position = find_sorted(table, search->guess, key);
    bool is_there = position < table->count && ((uint64_t *)table->keys.address)[position] == key;
    if (!is_there && adds_next(search)) {
      if (position < table->count)
        return make_room(search);
      is_there = append_next(search);
      if (!is_there)
        return false;
    }
    if (!selection_add(search->selection, (struct run){is_there ? (uint32_t)position : ABSENT, 1}))
      return false;
    search->guess = position + is_there;
  }
  return table->bisections <= table->count / 4 + BATCH || grow_index(table, table->count);
}

static bool find_all(struct search *search) {
  while (search->done < search->request->key_count)
    if (!follow_guess(search) ||
        !(search->table->slots.address ? look_up_batch(search) : walk_batch(search)))
      return false;
  return true;
}

static pslite_status check_whole_numbers(const struct search *search, struct error *error) {
  const pslite_request *request = search->request;
  for (size_t i = 0; i < (request->lengths ? request->key_count : 1); i++)
    if (length_of(search, i) & (search->number_size - 1))
      return FAIL(error, PSLITE_INVALID,
                  "the value of key %" PRIu64 " has %zu bytes, but this server's numbers have %zu "
                  "each. Push the type that the server sums",
                  request->keys[i], length_of(search, i), search->number_size);
  return PSLITE_OK;
}

static pslite_status check_lengths(const struct search *search, struct error *error) {
  const struct table *table = search->table;
  if (!table->is_ragged && !search->request->lengths &&
      search->each == table->each * search->number_size)
    return PSLITE_OK;
  size_t index = 0;
  for (size_t i = 0; i < search->selection->count; i++) {
    struct run run = search->selection->runs[i];
    for (uint32_t j = 0; j < run.count; j++, index++) {
      size_t length =
          run.position == ABSENT ? 0 : table_length(table, run.position + j) * search->number_size;
      if (length != length_of(search, index))
        return FAIL(error, PSLITE_INVALID,
                    "the value of key %" PRIu64 " has %zu bytes, but its first push had %zu. A key "
                    "keeps its length",
                    search->request->keys[index], length_of(search, index), length);
    }
  }
  return PSLITE_OK;
}

pslite_status table_select(struct table *table, const pslite_request *request, size_t number_size,
                           struct selection *selection, struct error *error) {
  struct search search = {.table = table,
                          .request = request,
                          .selection = selection,
                          .number_size = number_size,
                          .each = request->values_size / request->key_count};
  bool pushes = request->operation & PSLITE_PUSH;
  size_t count_before = table->count;
  selection->count = 0;
  pslite_status status = pushes ? check_whole_numbers(&search, error) : PSLITE_OK;
  if (status == PSLITE_OK && !find_all(&search))
    status = table->count == MAX_KEYS
                 ? FAIL(error, PSLITE_LIMIT,
                        "a server's thread holds at most 2^31 keys. Add servers, or "
                        "raise PSLITE_THREADS")
                 : FAIL(error, PSLITE_NO_MEMORY,
                        "there is no memory for more than %zu keys. Add servers", table->count);
  if (status == PSLITE_OK && pushes)
    status = check_lengths(&search, error);
  if (status != PSLITE_OK)
    table_truncate(table, count_before);
  return status;
}
