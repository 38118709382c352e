/* The requests that workers send to the servers of embedding tables. The files worker*.c run on a
 * worker, and the files server*.c on a server, which keeps each table's rows in a row store.
 *
 * Each request is a push-pull of one key in the application TABLE_APP. The key names the server,
 * and is the same for all requests of one worker on one table, so they arrive in order. The command
 * is an `enum table_command`. The value is a `struct table_request`, then the ids, then the shards
 * for which the request is meant, and then, from table_rows_offset on, a row for each id. The ids
 * are distinct, and sorted by shard. The answer is a `struct table_reply`, followed by the rows of
 * a pull or the ids of a list.
 *
 * Each shard counts the optimiser's steps for itself. When shards have moved, a worker sends a
 * request again for those that have not had it, so one server's counts can differ for a while.
 *
 * A call that creates rows must be refused by all servers or by none. So each server gives each
 * worker credit, which is room for a number of rows. A worker that has credit for all its ids sends
 * them at once. Otherwise it first sends TABLE_RESERVE. Credit is counted in totals since the
 * start, so that a request or an answer that is lost does no lasting harm.
 *
 * In a round, a worker sends its gradients with TABLE_SHARE, and then TABLE_READY. A server answers
 * that when all workers are ready and it has room for the round. The worker then sends TABLE_COMMIT
 * to every server if all have answered, and else TABLE_ABORT. A server applies the round when every
 * worker has committed. An attempt at a round belongs to one shard map. If the map changes, every
 * worker repeats the round, and the shards that have applied it ignore that. */
#ifndef PSLITE_EMBEDDING_PROTOCOL_H
#define PSLITE_EMBEDDING_PROTOCOL_H

#include "embedding/declaration.h"
#include "embedding/shard_runs.h"
#include "node/reserved_apps.h"

/* The most that one request names, unless it is a single row. That bounds the memory that a call
 * needs on a server, and the time for which it keeps other calls waiting there. */
#define TABLE_MAX_IDS 32768
#define TABLE_MAX_ROWS_SIZE (8 * MIB)

enum table_command {
  /* These have ids and rows. */
  TABLE_PUSH = 1,
  TABLE_FILL,
  TABLE_SHARE,
  /* These have ids. */
  TABLE_PULL,
  TABLE_PEEK, /* a pull that creates no rows */
  TABLE_DELETE,
  TABLE_FIND,    /* counts the ids that have a row */
  TABLE_RESERVE, /* keeps room for the absent rows, until a request without TABLE_IS_RESERVED */
  /* These have neither. */
  TABLE_RELEASE, /* ends a reservation */
  TABLE_DECLARE,
  TABLE_COUNT,
  TABLE_LIST, /* lists the first of the request's shards */
  TABLE_ACCEPT_LOSS,
  TABLE_READY,
  TABLE_COMMIT,
  TABLE_ABORT,
  TABLE_COMMAND_END
};

static inline bool table_command_has_rows(enum table_command command) {
  return command <= TABLE_SHARE;
}

/* Whether a request with this command names its shards. */
static inline bool table_command_has_shards(enum table_command command) {
  return table_command_has_rows(command) || command == TABLE_DELETE || command > TABLE_RELEASE;
}

/* The flags of a request. */
enum {
  TABLE_CONTINUES = 1,   /* it is not the first piece of its push or reservation */
  TABLE_IS_RESERVED = 2, /* it uses the reservation, and not credit */
  TABLE_IS_LAST = 4,     /* it is the last piece of its call */
  TABLE_REPLACES = 8,    /* of TABLE_RESERVE: it is for a fill, which needs no old values */
  TABLE_AVERAGES = 16,   /* of TABLE_READY */
  TABLE_COMMITS = 32,    /* of TABLE_READY: it stands for TABLE_COMMIT too */
  TABLE_REPEATS = 64     /* it is not the first attempt */
};

struct table_request {
  struct declaration declaration;
  /* The epoch of the cluster in which the table was first declared, or 0 if that is not known. A
   * server that joined later has lost rows. */
  uint32_t first_epoch;
  uint32_t restart_count; /* of a round: control_restart_count when the worker issued it */
  uint64_t spent;         /* all the credit of this server that the worker has used or given up */
  uint64_t number;        /* the id of a round */
  double lr;
  uint16_t id_count, flags;
  uint32_t run_count; /* how many `struct shard_run` follow the ids */
};

struct table_reply {
  uint64_t granted; /* all the credit that the worker has been given */
  /* The rows that were counted, listed or deleted. For TABLE_ABORT, how many of the request's
   * shards have applied the round. */
  uint64_t count;
  /* The table's first epoch. For TABLE_DELETE, 1 if `count` lacks rows that an earlier attempt has
   * deleted. */
  uint64_t number;
  uint64_t unused[5];
};

_Static_assert(sizeof(struct table_request) == 256 && sizeof(struct table_reply) == CACHE_LINE,
               "neither has padding, and what follows them starts on a cache line");

static inline size_t table_runs_offset(size_t id_count) {
  return sizeof(struct table_request) + id_count * sizeof(uint64_t);
}

static inline size_t table_rows_offset(size_t id_count, size_t run_count) {
  return round_up(table_runs_offset(id_count) + run_count * sizeof(struct shard_run), CACHE_LINE);
}

/* The size of a request's value. */
static inline size_t table_request_size(const struct declaration *declaration,
                                        enum table_command command, size_t id_count,
                                        size_t run_count) {
  return table_rows_offset(id_count, run_count) +
         (table_command_has_rows(command) ? id_count * declaration_values_size(declaration) : 0);
}

/* A round's id is an epoch of the cluster, above a count of the rounds since then. The count starts
 * again when a worker is replaced, or a server whose values were lost, because the loss may have
 * ended the workers' steps at different points. It also starts again when `restart_count` rises,
 * which is at the barrier that follows a failed round. So rounds are ordered by their epoch, then
 * by `restart_count`, and then by their count. */
#define ROUND_COUNT_BITS 42

#endif
