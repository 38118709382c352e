/* Which changes a server's shards have had, as far as those changes may be asked for again. A
 * change has a client and a sequence number, and reaches each lane of each shard separately. A note
 * is kept until its client says that the change is settled. The owner does any locking. */
#ifndef PSLITE_SHARDS_LEDGER_H
#define PSLITE_SHARDS_LEDGER_H

#include "base/hash_table.h"
#include "shards/shard_bits.h"

struct note {
  uint64_t client, sequence;
  uint32_t lane;
  uint32_t shard;       /* if `bits` is NULL */
  const uint64_t *bits; /* the shards, if there may be several */
};

struct ledger {
  uint32_t shard_count;
  struct hash_table clients;
};

void ledger_init(struct ledger *ledger, uint32_t shard_count);
void ledger_clear(struct ledger *ledger);

/* Copies the note, and forgets its client's notes below `settled`. Returns false when out of
 * memory. */
bool ledger_add(struct ledger *ledger, const struct note *note, uint64_t settled);

/* Adds to `bits` the shards that have had the change, and returns whether there are any. */
bool ledger_find(const struct ledger *ledger, uint64_t client, uint64_t sequence, unsigned lane,
                 uint64_t *bits);

/* Removes shards from every note, because their state is being replaced. */
void ledger_forget_shards(struct ledger *ledger, const uint64_t *bits);

/* Forgets each client for which `is_gone` is true in two calls in a row. */
void ledger_forget_clients(struct ledger *ledger, bool (*is_gone)(void *context, uint64_t client),
                           void *context);

void ledger_visit(const struct ledger *ledger,
                  void (*visit)(void *context, const struct note *note), void *context);

#endif
