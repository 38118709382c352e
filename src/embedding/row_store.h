/* The rows of one embedding table on one server, divided by shard. Each shard has a lock of its
 * own, and a function holds one such lock at a time. So any thread may call, and sees whole rows.
 * The store can hold any shard, whether the server owns or only follows it. A shard takes memory
 * from its first use on.
 *
 * A request uses the store in three steps: row_store_find, row_store_make_room and row_store_apply.
 * Only the last changes what a worker can see. */
#ifndef PSLITE_EMBEDDING_ROW_STORE_H
#define PSLITE_EMBEDDING_ROW_STORE_H

#include "cluster/shard_map.h"
#include "embedding/row_math.h"
#include "embedding/row_set.h"
#include "embedding/shard_runs.h"
#include "reduce/loops.h"
#include "snapshot/server/source.h"

#include <stdatomic.h>

struct stored_shard {
  uint32_t number;
  pthread_mutex_t lock; /* guards the rest */
  struct row_set set;   /* a row's stamp is the step at which it was last used */
  size_t awaited;       /* rows for which row_store_make_room has made room */
  size_t expected;      /* during a load, the least rows for which it has room */
  size_t sweep_position;
  /* During an export, a bit for each position before `unexported_end`; see row_export.h. */
  uint64_t *unexported;
  size_t unexported_end;
  uint32_t stamp_shift; /* is added to the stamps that the export puts */
};

/* Unless a comment says otherwise, a field is atomic, or fixed once the store is created. */
struct row_store {
  struct declaration declaration; /* declaration_adopt may change it before the first request */
  struct allowance *allowance;
  const struct row_math *math;
  const struct type_loops *type;
  size_t row_size;
  bool has_stamps;
  size_t row_cost; /* what a row counts for in the allowance */
  uint32_t shard_count;
  _Atomic(struct stored_shard *) *shards; /* by number; NULL until a shard is used */

  pthread_mutex_t steps_lock;  /* is held to take a step */
  _Atomic uint64_t *steps;     /* by shard: how many the optimiser has taken */
  _Atomic uint64_t step_count; /* the calls of row_store_take_step */
  _Atomic uint64_t swept_at;   /* `step_count` at the latest row_store_sweep_all */

  /* Only the thread that exports changes these. */
  struct sink *sink;
  uint32_t exported_shards;
  size_t export_position;
};

/* After a failure too, call row_store_destroy. */
pslite_status row_store_init(struct row_store *store, const struct declaration *declaration,
                             uint32_t shard_count, struct allowance *allowance,
                             struct error *error);
void row_store_destroy(struct row_store *store);

/* Returns NULL if the shard has never been used. */
static inline struct stored_shard *row_store_shard(const struct row_store *store, uint32_t number) {
  return atomic_load(&store->shards[number]);
}

/* Returns the first used shard after `shard`, or the first of all if that is NULL. */
struct stored_shard *row_store_next(const struct row_store *store,
                                    const struct stored_shard *shard);

#define EACH_STORED_SHARD(shard, store)                                                            \
  for (struct stored_shard * (shard) = NULL; ((shard) = row_store_next(store, shard));)

static inline uint64_t row_store_steps(const struct row_store *store, uint32_t number) {
  return atomic_load(&store->steps[number]);
}

void row_store_set_steps(struct row_store *store, struct shard_run shards, uint64_t steps);

/* Consecutive ids of an access that belong to one shard. */
struct id_run {
  struct stored_shard *shard;
  uint64_t layout; /* the shard's, when the ids were found */
  uint64_t step;   /* of a push; row_store_take_step sets it */
  uint32_t first, count;
  uint32_t absent;
  bool has_room; /* `absent` is a part of the shard's `awaited` */
};

/* One request's use of a store. */
struct access {
  const uint64_t *ids;
  size_t count;
  /* The caller provides access_scratch_size(count) bytes, which last until the access ends. */
  void *scratch;
  const bool *is_skipped;      /* by shard: the access ignores the shard and its ids; or NULL */
  const struct shard_map *map; /* optional: the server `owner` must have every id in this map */
  uint32_t owner;

  size_t absent;      /* row_store_find sets these three */
  uint64_t absent_id; /* one of them, for messages */
  size_t run_count;
};

static inline size_t access_scratch_size(size_t count) {
  return count * (sizeof(struct id_run) + sizeof(uint32_t));
}

/* Fails if an id belongs to another server, or if there is no memory for a shard. */
pslite_status row_store_find(struct row_store *store, struct access *access, struct error *error);

/* Allocates the memory of the absent rows. After a success, the caller must call row_store_apply or
 * row_store_give_up. */
pslite_status row_store_make_room(struct row_store *store, struct access *access,
                                  struct error *error);
void row_store_give_up(struct access *access);

enum action_kind { ACTION_PULL, ACTION_PEEK, ACTION_PUSH, ACTION_FILL, ACTION_IMPORT };

struct action {
  enum action_kind kind;
  const char *values; /* of a push or a fill, as the store keeps them */
  char *out;          /* of a pull or a peek, in the table's type */
  char *spare_row;    /* of a peek: room for the stored values of one row */
  double lr;
  const struct records *records; /* of an import, with the columns of declaration_layout */
};

/* Counts the rows that it creates as used in the allowance. A peek needs no room. The function
 * fails only if another thread has removed a row since row_store_find, and the kernel refuses the
 * memory to create it again. */
pslite_status row_store_apply(struct row_store *store, struct access *access,
                              const struct action *action, struct error *error);

/* Before row_store_apply of a push, one of these two gives the access its step. The first has
 * `shards` take the optimiser's next step, and returns the new `step_count`. The second is for a
 * later piece of the push to which the first returned `step_count`. With 0, it uses each shard's
 * latest step. */
uint64_t row_store_take_step(struct row_store *store, struct access *access,
                             struct shard_runs shards);
void row_store_rejoin_step(struct row_store *store, struct access *access, uint64_t step_count);

/* Describes rows that lie side by side, in the columns of declaration_layout. */
struct records row_store_describe(const struct row_store *store, size_t count, const uint64_t *ids,
                                  const char *rows, const uint32_t *stamps);

/* These copy from an access that has been applied to `memory`, which has `row_cost` bytes for each
 * id. The first copies the rows, or only those that were absent. The second returns how many ids it
 * has copied. */
struct records row_store_copy_rows(struct row_store *store, const struct access *access,
                                   bool only_absent, void *memory);
size_t row_store_copy_ids(const struct access *access, uint64_t *memory);

/* Returns how many ids of an access that has been found have a row. It may delete those too. */
size_t row_store_count_found(struct row_store *store, const struct access *access, bool deletes);

/* Until row_store_expect, each shard keeps the memory of the rows that it drops. */
void row_store_keep_room(struct row_store *store);

/* Has a shard grow to `count` rows at once, when it next grows. That lets the kernel give it huge
 * pages. With 0, the shard frees the room that it has not used. */
void row_store_expect(struct row_store *store, uint32_t number, size_t count);

/* No export may be open. */
void row_store_drop(struct row_store *store, struct stored_shard *shard);

/* A row that has expired counts as absent at once. These two free its memory. The first is for a
 * step of `shards`, and does work in proportion to the step's `id_count`. With `is_in_step`, it
 * keeps the rows that a later piece of the step could use. The second looks at every row, and
 * returns whether it has freed any. */
void row_store_sweep(struct row_store *store, struct shard_runs shards, size_t id_count,
                     bool is_in_step);
bool row_store_sweep_all(struct row_store *store);

static inline bool row_has_expired(const struct row_store *store, const struct row_set *set,
                                   size_t position, uint64_t steps) {
  return set->has_stamps && (int32_t)((uint32_t)steps - row_set_stamps(set)[position]) >=
                                (int32_t)store->declaration.expire_after;
}

/* Returns how many rows of a shard have not expired, and writes their ids unless `ids` is NULL. The
 * caller holds the shard's lock. */
size_t row_store_list(struct row_store *store, const struct stored_shard *shard, uint64_t *ids);

uint64_t row_store_count(struct row_store *store, uint32_t number, bool counts_expired);

/* A row's parts are its values and each array of the optimiser's state. Returns the size of the
 * part that starts at `offset`. */
static inline size_t row_store_part_size(const struct row_store *store, size_t offset) {
  return min_size(declaration_values_size(&store->declaration), store->row_size - offset);
}

#endif
