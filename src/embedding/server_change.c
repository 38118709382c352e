/* Passes changes from a shard's owner to its followers. A follower gets the resulting rows, and an
 * `extra`: a `struct extra_head`, followed by a `struct step_run` for the shards whose count of
 * steps it gives. Each follower frees expired rows by itself. */
#include "embedding/server.h"

#include <stdlib.h>
#include <string.h>

struct extra_head {
  struct declaration declaration;
  uint64_t first_epoch;
  uint64_t is_declared;
};

struct step_run {
  struct shard_run shards;
  uint64_t steps;
};

pslite_status table_match_declaration(struct hosted_table *table,
                                      const struct declaration *declaration, struct error *error) {
  struct declaration *own = &table->store.declaration;
  if (LIKELY(!atomic_load(&table->is_undeclared)) && declarations_are_equal(own, declaration))
    return PSLITE_OK;
  pslite_status status = declaration_check(declaration, error);
  if (status != PSLITE_OK)
    return status;
  pthread_mutex_lock(&table->declaration_lock);
  if (atomic_load(&table->is_undeclared))
    atomic_store(&table->is_undeclared, !declaration_adopt(own, declaration));
  if (!declarations_are_equal(own, declaration))
    status = FAIL(error, PSLITE_INVALID,
                  "the table has another declaration. Make them equal, or choose another name.\n"
                  "  The server has: %s\n  This worker has: %s",
                  declaration_describe(own).text, declaration_describe(declaration).text);
  pthread_mutex_unlock(&table->declaration_lock);
  return status;
}

/* ---- The owner ---- */

static size_t extra_capacity(const struct row_store *store) {
  return sizeof(struct extra_head) + store->shard_count * sizeof(struct step_run);
}

/* Gives the counts of steps of the shards that `has` names, which may be NULL for none. Returns the
 * size. */
static size_t write_extra(struct hosted_table *table, const bool *has, struct extra_head *head) {
  const struct row_store *store = &table->store;
  *head = (struct extra_head){store->declaration, atomic_load(&table->first_epoch),
                              !atomic_load(&table->is_undeclared)};
  struct step_run *runs = (struct step_run *)(head + 1);
  size_t count = 0;
  for (uint32_t number = 0; has && number < store->shard_count; number++) {
    if (!has[number])
      continue;
    uint64_t steps = row_store_steps(store, number);
    if (!count || runs[count - 1].shards.end != number || runs[count - 1].steps != steps)
      runs[count++] = (struct step_run){{number, number}, steps};
    runs[count - 1].shards.end++;
  }
  return sizeof *head + count * sizeof *runs;
}

void *table_make_extra(struct hosted_table *table, const struct shard_set *shards, size_t *size) {
  struct extra_head *head = malloc(extra_capacity(&table->store));
  *size = head ? write_extra(table, shards->has, head) : 0;
  return head;
}

/* The buffer has two arrays of a flag for each shard, and then, with followers, room for the extra
 * and for the rows. */
static size_t flags_size(const struct row_store *store) {
  return round_up(2 * (size_t)store->shard_count, CACHE_LINE);
}

pslite_status table_change_open(struct hosted_table *table, struct table_change *change,
                                size_t id_count, struct error *error) {
  const struct row_store *store = &table->store;
  bool has_followers = change->message->has_followers;
  if (LIKELY(!has_followers && !change->id.sequence))
    return PSLITE_OK;
  size_t size =
      flags_size(store) + (has_followers ? extra_capacity(store) + id_count * store->row_cost : 0);
  pslite_status status = memory_get_buffer(table->node->memory, size, &change->buffer, error);
  bool *is_applied = (bool *)change->buffer.address;
  if (status == PSLITE_OK && change->id.is_repeated &&
      keeper_find_applied(table->node->keeper, change->id, 0, is_applied))
    change->is_applied = is_applied;
  return status;
}

void table_change_close(struct hosted_table *table, struct table_change *change) {
  if (change->buffer.address)
    memory_put_buffer(table->node->memory, &change->buffer);
}

/* A pull names no shards, and changes only rows that are absent or have a stamp. */
void table_change_commit(struct hosted_table *table, const struct table_change *change,
                         enum table_command command, const struct access *access) {
  struct row_store *store = &table->store;
  bool pulls = command == TABLE_PULL;
  if (LIKELY(!change->buffer.address) || (pulls && !access->absent && !store->has_stamps))
    return;
  bool *has = memset(change->buffer.address + store->shard_count, 0, store->shard_count);
  EACH_SHARD (number, change->message->shards)
    has[number] = true;
  struct source_change result = {0};
  struct records records;
  if (change->message->has_followers) {
    void *extra = change->buffer.address + flags_size(store);
    void *copy = (char *)extra + extra_capacity(store);
    result.extra = extra;
    result.extra_size = write_extra(table, command == TABLE_PUSH ? has : NULL, extra);
    if (command == TABLE_DELETE) {
      result.removed_keys = copy;
      result.removed_count = row_store_copy_ids(access, copy);
    } else {
      records = row_store_copy_rows(store, access, pulls && !store->has_stamps, copy);
      result.records = &records;
    }
  }
  keeper_commit(table->node->keeper, &table->source, &result, change->id,
                pulls ? NULL : &(struct shard_set){store->shard_count, has});
}

/* ---- The follower ---- */

static void take_first_epoch(struct hosted_table *table, uint64_t first_epoch) {
  if (first_epoch < atomic_load(&table->first_epoch))
    atomic_store(&table->first_epoch, first_epoch);
}

/* An undeclared table frees no rows, because its expiry may yet change. */
pslite_status table_follow_extra(struct hosted_table *table, const struct source_change *change,
                                 struct error *error) {
  struct row_store *store = &table->store;
  struct extra_head head;
  if (change->extra_size < sizeof head)
    return PSLITE_OK;
  memcpy(&head, change->extra, sizeof head);
  take_first_epoch(table, head.first_epoch);
  pslite_status status =
      head.is_declared ? table_match_declaration(table, &head.declaration, error) : PSLITE_OK;
  size_t count = (change->extra_size - sizeof head) / sizeof(struct step_run);
  for (size_t i = 0; i < count && status == PSLITE_OK; i++) {
    struct step_run run;
    memcpy(&run, (const char *)change->extra + sizeof head + i * sizeof run, sizeof run);
    if (run.shards.first >= run.shards.end || run.shards.end > store->shard_count)
      return FAIL(error, PSLITE_PROTOCOL, "a change names a shard that the job does not have");
    row_store_set_steps(store, run.shards, run.steps);
    if (head.is_declared)
      row_store_sweep(store, (struct shard_runs){&run.shards, 1},
                      change->records ? change->records->count / count : 0, true);
  }
  return status;
}
