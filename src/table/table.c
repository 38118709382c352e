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

/* The fewest positions by which a step fills the index. That takes about a millisecond. */
#define INDEX_STEP ((size_t)16384)

static bool has_index(const struct table *table) {
  return table->index.slots.address;
}

/* Adds at most `most` positions to the index. */
static void fill_index(struct table *table, size_t most) {
  const uint64_t *keys = table->keys.address;
  size_t position = table->unindexed;
  for (size_t end = position - min_size(position, most); position > end;) {
    if (--position >= BATCH)
      __builtin_prefetch(index_home(&table->index, index_hash(keys[position - BATCH])));
    if (position < table->gap_start || position >= table->gap_end)
      index_put(&table->index, keys, keys[position], position);
  }
  table->unindexed = position;
  if (!position)
    mapped_array_free(&table->old_index.slots);
}

bool table_index_more(struct table *table) {
  bool has_work = table->unindexed;
  fill_index(table, INDEX_STEP);
  return has_work;
}

/* Begins an empty index with room for `count` keys. */
static bool begin_index(struct table *table, size_t count) {
  struct table_index index = {.bits = 10};
  while (count > index_most_keys(index.bits))
    index.bits++;
  if (!mapped_array_reserve(&index.slots, sizeof(struct slot) << index.bits))
    return false;
  fill_index(table, SIZE_MAX);
  table->old_index = table->index;
  table->index = index;
  table->unindexed = table->count;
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

void table_truncate(struct table *table, size_t count) {
  const uint64_t *keys = table->keys.address;
  for (; has_index(table) && table->count > max_size(count, table->unindexed); table->count--)
    index_remove(&table->index, keys, keys[table->count - 1]);
  table->count = count;
  table->unindexed = min_size(table->unindexed, count);
}

/* Gives the key at `from` the position `to`, which is the first that holds no key. */
static void move_key(struct table *table, size_t from, size_t to) {
  uint64_t *keys = table->keys.address;
  size_t *starts = table->starts.address;
  if (has_index(table))
    index_put(&table->index, keys, keys[from], to);
  keys[to] = keys[from];
  if (table->is_ragged)
    starts[to + 1] = starts[to] + (starts[from + 1] - starts[from]);
}

void table_drop(struct table *table, size_t first, const char *drops) {
  size_t end = table->count;
  table_truncate(table, first);
  for (size_t i = first; i < end; i++)
    if (!drops[i])
      move_key(table, i, table->count++);
}

void table_pass_gap(struct table *table, bool keeps) {
  const uint64_t *keys = table->keys.address;
  size_t position = table->gap_end++;
  if (keeps && position == table->gap_start) {
    table->gap_start++;
    return;
  }
  if (has_index(table) && position + BATCH < table->count)
    __builtin_prefetch(index_home(&table->index, index_hash(keys[position + BATCH])));
  if (keeps)
    move_key(table, position, table->gap_start++);
  else if (has_index(table))
    index_remove(&table->index, keys, keys[position]);
}

void table_trim_gap(struct table *table, size_t count) {
  mapped_array_trim(&table->keys, count * sizeof(uint64_t), table->count * sizeof(uint64_t));
  mapped_array_trim(&table->starts, (count + 1) * sizeof(size_t),
                    (table->count + 1) * sizeof(size_t));
  table->count = table->gap_end = count;
  if (table->gap_start < count)
    return;
  table->gap_start = table->gap_end = 0;
  /* Without memory for a smaller index, the present one will do. */
  if (table->index.bits > 10 && count < index_most_keys(table->index.bits) / 3)
    (void)begin_index(table, count + count / 2);
}

void table_free(struct table *table) {
  mapped_array_free(&table->keys);
  mapped_array_free(&table->starts);
  mapped_array_free(&table->index.slots);
  mapped_array_free(&table->old_index.slots);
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
  size_t end = table->count;
  if (UNLIKELY(search->guess < table->gap_end))
    end = max_size(search->guess, table->gap_start);
  size_t most = min_size(search->request->key_count - search->done, end - search->guess);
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

/* A request does an amount of work on a new index that is in proportion to its own. */
static void help_fill_index(struct search *search) {
  fill_index(search->table, max_size(INDEX_STEP, 8 * search->request->key_count));
}

/* Makes an index with room for `more` new keys. */
static bool grow_index(struct search *search, size_t more) {
  if (!begin_index(search->table, min_size(search->table->count + more, MAX_KEYS)))
    return false;
  help_fill_index(search);
  return true;
}

/* Makes an index with room for the rest of a push. */
static bool make_room(struct search *search) {
  return grow_index(search, search->request->key_count - search->done);
}

/* Returns the first position below `end` whose key is not below `key`, or `end`. The keys up to
 * there are in sorted order. */
static inline size_t find_sorted(struct table *table, size_t end, size_t guess, uint64_t key) {
  const uint64_t *keys = table->keys.address;
  size_t begin = 0;
  if (UNLIKELY(table->gap_end)) {
    if (table->gap_start && keys[table->gap_start - 1] >= key)
      end = min_size(end, table->gap_start);
    else
      begin = min_size(end, table->gap_end);
  }
  size_t low = min_size(max_size(guess, begin), end), high = end;
  if (low > begin && keys[low - 1] >= key) {
    high = low;
    low = begin;
  } else {
    for (size_t near = min_size(low + NEARBY, high); low < near && keys[low] < key;)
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

/* Returns the position of a key plus one, or 0, as a slot has it. */
static uint32_t find_unindexed(const struct search *search, uint64_t key, uint32_t hash) {
  struct table *table = search->table;
  const uint64_t *keys = table->keys.address;
  size_t position = table->old_index.slots.address
                        ? (size_t)index_find(&table->old_index, keys, key, hash)->next_position - 1
                        : find_sorted(table, table->unindexed, search->guess, key);
  return position < table->unindexed && keys[position] == key ? (uint32_t)position + 1 : 0;
}

/* Returns the key's position plus one, or 0 if it can't be added. */
static uint32_t insert(struct search *search, struct slot *slot, uint32_t hash) {
  struct table *table = search->table;
  uint64_t key = search->request->keys[search->done];
  if (table->count == index_most_keys(table->index.bits)) {
    if (!make_room(search))
      return 0;
    slot = index_find(&table->index, table->keys.address, key, hash);
  }
  if (!append_next(search))
    return 0;
  *slot = (struct slot){hash, (uint32_t)table->count};
  return slot->next_position;
}

static bool look_up_batch(struct search *search) {
  struct table *table = search->table;
  const uint64_t *keys = search->request->keys + search->done;
  size_t count = min_size(search->request->key_count - search->done, BATCH);
  uint32_t hashes[BATCH];
  for (size_t i = 0; i < count; i++) {
    hashes[i] = index_hash(keys[i]);
    __builtin_prefetch(index_home(&table->index, hashes[i]));
  }
  for (size_t i = 0; i < count; i++) {
    uint32_t next_position = index_home(&table->index, hashes[i])->next_position;
    if (next_position)
      __builtin_prefetch((const uint64_t *)table->keys.address + next_position - 1);
  }
  for (size_t i = 0; i < count; i++, search->done++) {
    struct slot *slot = index_find(&table->index, table->keys.address, keys[i], hashes[i]);
    uint32_t next_position = slot->next_position;
    if (!next_position && UNLIKELY(table->unindexed))
      next_position = find_unindexed(search, keys[i], hashes[i]);
    if (!next_position && adds_next(search) && !(next_position = insert(search, slot, hashes[i])))
      return false;
    if (!selection_add(search->selection, (struct run){next_position - 1, 1}))
      return false;
    search->guess = next_position;
  }
  return true;
}

/* Looks up a batch of keys in a table that has no index. It builds the index if a new key would
 * break the sorted order, or if bisecting has cost about as much as building it would. */
static bool walk_batch(struct search *search) {
  struct table *table = search->table;
  size_t end = min_size(search->done + BATCH, search->request->key_count);
  for (; search->done < end; search->done++) {
    uint64_t key = search->request->keys[search->done];
    size_t position = find_sorted(table, table->count, search->guess, key);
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
  return table->bisections <= table->count / 4 + BATCH || grow_index(search, 0);
}

static bool find_all(struct search *search) {
  if (UNLIKELY(search->table->unindexed))
    help_fill_index(search);
  while (search->done < search->request->key_count)
    if (!follow_guess(search) ||
        !(has_index(search->table) ? look_up_batch(search) : walk_batch(search)))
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
