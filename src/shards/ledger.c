#include "shards/ledger.h"

#include <stdlib.h>
#include <string.h>

#define NO_SHARD UINT32_MAX
#define FIRST_CAPACITY 16
#define MOST_FORGOTTEN 256 /* clients in one call */

struct kept_note {
  uint64_t sequence;
  uint32_t lane, shard;
  uint64_t *bits;
};

/* The notes from `first` to `end` are in use, sorted by sequence. They mostly come in that order.
 */
struct client_notes {
  struct kept_note *notes;
  size_t first, end, capacity;
  bool was_gone;
};

void ledger_init(struct ledger *ledger, uint32_t shard_count) {
  *ledger = (struct ledger){shard_count, HASH_TABLE_OF(struct client_notes)};
}

static void forget_below(struct client_notes *own, uint64_t sequence) {
  for (; own->first < own->end && own->notes[own->first].sequence < sequence; own->first++)
    free(own->notes[own->first].bits);
}

static void free_notes(struct client_notes *own) {
  for (size_t i = own->first; i < own->end; i++)
    free(own->notes[i].bits);
  free(own->notes);
}

void ledger_clear(struct ledger *ledger) {
  size_t position = 0;
  for (struct client_notes *own; (own = hash_table_next(&ledger->clients, &position, NULL));)
    free_notes(own);
  hash_table_clear(&ledger->clients);
}

static bool make_room(struct client_notes *own) {
  size_t count = own->end - own->first;
  if (2 * count >= own->capacity) {
    size_t capacity = max_size(2 * own->capacity, FIRST_CAPACITY);
    struct kept_note *notes = realloc(own->notes, capacity * sizeof *notes);
    if (!notes)
      return false;
    own->notes = notes;
    own->capacity = capacity;
  }
  memmove(own->notes, own->notes + own->first, count * sizeof *own->notes);
  own->first = 0;
  own->end = count;
  return true;
}

bool ledger_add(struct ledger *ledger, const struct note *note, uint64_t settled) {
  struct client_notes *own = hash_table_find(&ledger->clients, note->client);
  if (!own && hash_table_put(&ledger->clients, note->client, &(struct client_notes){0}))
    own = hash_table_find(&ledger->clients, note->client);
  if (!own)
    return false;
  forget_below(own, settled);
  struct kept_note kept = {note->sequence, note->lane, note->shard, NULL};
  size_t size = bits_size(ledger->shard_count);
  if ((own->end == own->capacity && !make_room(own)) || (note->bits && !(kept.bits = malloc(size))))
    return false;
  if (note->bits)
    memcpy(kept.bits, note->bits, size);
  size_t position = own->end++;
  for (; position > own->first && own->notes[position - 1].sequence > kept.sequence; position--)
    own->notes[position] = own->notes[position - 1];
  own->notes[position] = kept;
  return true;
}

static size_t find_first(const struct client_notes *own, uint64_t sequence) {
  size_t low = own->first, high = own->end;
  while (low < high) {
    size_t middle = low + (high - low) / 2;
    if (own->notes[middle].sequence < sequence)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

bool ledger_find(const struct ledger *ledger, uint64_t client, uint64_t sequence, unsigned lane,
                 uint64_t *bits) {
  const struct client_notes *own = hash_table_find(&ledger->clients, client);
  if (!own)
    return false;
  uint64_t any = 0;
  for (size_t i = find_first(own, sequence); i < own->end && own->notes[i].sequence == sequence;
       i++) {
    const struct kept_note *note = &own->notes[i];
    if (note->lane != lane)
      continue;
    for (uint32_t word = 0; note->bits && word < ledger->shard_count / 64; word++) {
      bits[word] |= note->bits[word];
      any |= note->bits[word];
    }
    if (!note->bits && note->shard != NO_SHARD) {
      bits_add(bits, note->shard);
      any = 1;
    }
  }
  return any != 0;
}

void ledger_forget_shards(struct ledger *ledger, const uint64_t *bits) {
  size_t position = 0;
  for (struct client_notes *own; (own = hash_table_next(&ledger->clients, &position, NULL));)
    for (size_t i = own->first; i < own->end; i++) {
      struct kept_note *note = &own->notes[i];
      for (uint32_t word = 0; note->bits && word < ledger->shard_count / 64; word++)
        note->bits[word] &= ~bits[word];
      if (!note->bits && note->shard != NO_SHARD && bits_have(bits, note->shard))
        note->shard = NO_SHARD;
    }
}

void ledger_forget_clients(struct ledger *ledger, bool (*is_gone)(void *context, uint64_t client),
                           void *context) {
  uint64_t forgotten[MOST_FORGOTTEN], client = 0;
  size_t position = 0, count = 0;
  for (struct client_notes *own; (own = hash_table_next(&ledger->clients, &position, &client));) {
    bool was_gone = own->was_gone;
    own->was_gone = is_gone(context, client);
    if (was_gone && own->was_gone && count < MOST_FORGOTTEN) {
      free_notes(own);
      forgotten[count++] = client;
    }
  }
  while (count)
    hash_table_remove(&ledger->clients, forgotten[--count]);
}

void ledger_visit(const struct ledger *ledger,
                  void (*visit)(void *context, const struct note *note), void *context) {
  uint64_t client = 0;
  size_t position = 0;
  for (struct client_notes *own; (own = hash_table_next(&ledger->clients, &position, &client));)
    for (size_t i = own->first; i < own->end; i++) {
      const struct kept_note *kept = &own->notes[i];
      if (kept->bits || kept->shard != NO_SHARD)
        visit(context, &(struct note){client, kept->sequence, kept->lane, kept->shard, kept->bits});
    }
}
