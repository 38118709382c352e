/* The rows of one embedding table on one server, divided by shard. Each shard has a lock of its
 * own, and a function holds one such lock at a time. So any thread may call, and sees whole rows.
 *
 * A request uses the store in three steps: row_store_find, row_store_make_room and row_store_apply.
 * Only the last changes what a worker can see. */
#ifndef PSLITE_EMBEDDING_ROW_STORE_H
#define PSLITE_EMBEDDING_ROW_STORE_H

#include "cluster/shard_map.h"
#include "embedding/row_math.h"
#include "embedding/row_set.h"
#include "reduce/loops.h"
#include "snapshot/server/source.h"

#include <stdatomic.h>

struct stored_shard {
  pthread_mutex_t lock; /* guards the rest */
  struct row_set set;   /* a row's stamp is the step at which it was last used */
  size_t awaited;       /* rows for which row_store_make_room has made room */
  size_t expected;      /* during a load, the least rows for which it has room */
  size_t sweep_position;
  /* During an export, a bit for each position before `unexported_end`; see row_export.h. */
  uint64_t *unexported;
  size_t unexported_end;
};

/* Unless a comment says otherwise, a field is atomic, or fixed once the store is created. */
struct row_store {
  struct declaration declaration; /* declaration_adopt may change it before the first request */
  struct allowance *allowance;
  const struct row_math *math;
  const struct type_loops *type;
  size_t row_size;
  size_t row_cost;               /* what a row counts for in the allowance */
  atomic_uint_fast64_t steps;    /* how many the optimiser has taken */
  atomic_uint_fast64_t swept_at; /* `steps` at the latest row_store_sweep_all */
  uint32_t shard_count, held_count;
  struct stored_shard **shards; /* by number; NULL for the shards of other servers */
  struct stored_shard *held;    /* this server's shards, in one array */

  /* Only the thread that exports changes these. */
  struct sink *sink;
  size_t exported_shards, export_position;
};

/* The store holds the shards that `map` gives to the server `rank`. After a failure too, call
 * row_store_destroy. */
pslite_status row_store_init(struct row_store *store, const struct declaration *declaration,
                             const struct shard_map *map, int rank, struct allowance *allowance,
                             struct error *error);
void row_store_destroy(struct row_store *store);

/* Consecutive ids of an access that belong to one shard. */
struct id_run {
  struct stored_shard *shard;
  uint64_t layout; /* the shard's, when the ids were found */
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

  size_t absent;      /* row_store_find sets these three */
  uint64_t absent_id; /* one of them, for messages */
  size_t run_count;
};

static inline size_t access_scratch_size(size_t count) {
  return count * (sizeof(struct id_run) + sizeof(uint32_t));
}

/* Fails if an id belongs to another server. */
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
  uint64_t step;      /* of a push: its number, from row_store_take_step */
  double lr;
  const struct records *records; /* of an import, with the columns of declaration_layout */
};

/* Counts the rows that it creates as used in the allowance. A peek needs no room. The function
 * fails only if another thread has removed a row since row_store_find, and the kernel refuses the
 * memory to create it again. */
pslite_status row_store_apply(struct row_store *store, struct access *access,
                              const struct action *action, struct error *error);

/* Returns the number of the optimiser's next step. */
static inline uint64_t row_store_take_step(struct row_store *store) {
  return atomic_fetch_add(&store->steps, 1) + 1;
}

/* Deletes the rows of an access that has been found, and returns how many there were. */
size_t row_store_delete(struct row_store *store, const struct access *access);

/* Until row_store_expect, each shard keeps the memory of the rows that it drops. */
void row_store_keep_room(struct row_store *store);

/* Has each shard grow to `count` rows at once, when it next grows. That lets the kernel give it
 * huge pages. With 0, the shards free the room that they have not used. */
void row_store_expect(struct row_store *store, size_t count);

/* No export may be open. */
void row_store_drop(struct row_store *store, const struct shard_set *shards);

/* A row that has expired counts as absent at once. These two free its memory. The first is for the
 * end of a step, and does work in proportion to the step's `id_count`. The second looks at every
 * row, and returns whether it has freed any. */
void row_store_sweep(struct row_store *store, uint64_t step, size_t id_count);
bool row_store_sweep_all(struct row_store *store);

static inline bool row_has_expired(const struct row_store *store, const struct row_set *set,
                                   size_t position, uint64_t steps) {
  return set->has_stamps && (int32_t)((uint32_t)steps - row_set_stamps(set)[position]) >=
                                (int32_t)store->declaration.expire_after;
}

/* Returns how many rows of a shard have not expired, and writes their ids unless `ids` is NULL. The
 * caller holds the shard's lock. */
size_t row_store_list(struct row_store *store, const struct stored_shard *shard, uint64_t *ids);

uint64_t row_store_count(struct row_store *store, bool counts_expired);

/* A row's parts are its values and each array of the optimiser's state. Returns the size of the
 * part that starts at `offset`. */
static inline size_t row_store_part_size(const struct row_store *store, size_t offset) {
  return min_size(declaration_values_size(&store->declaration), store->row_size - offset);
}

#endif
