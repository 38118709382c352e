/* What a worker and the servers agree on about one save or load, and how a server's part of it
 * reports progress and learns that it must stop. */
#ifndef PSLITE_SNAPSHOT_SERVER_WORK_H
#define PSLITE_SNAPSHOT_SERVER_WORK_H

#include "node/node.h"
#include "pslite/snapshot.h"
#include "snapshot/server/owners.h"
#include "snapshot/server/source.h"

#include <limits.h>

/* What a save or a load covers. With no table and no application, it covers everything. */
struct subject {
  char table[SOURCE_NAME_CAPACITY];
  int64_t app;             /* or -1 */
  uint64_t has_all_tables; /* beside the application */
};

static inline bool subject_is_everything(const struct subject *subject) {
  return !subject->table[0] && subject->app < 0;
}

/* `app` is -1 for a table. */
static inline bool subject_has(const struct subject *subject, const char *name, int64_t app) {
  return subject_is_everything(subject) ||
         (app < 0 ? subject->has_all_tables || strcmp(subject->table, name) == 0
                  : subject->app == app);
}

struct work {
  pslite_node *node;
  uint64_t id;
  struct subject subject;
  char path[PATH_MAX];
  uint64_t epoch;              /* of the one shard map that all servers use */
  const struct shard_map *map; /* that map; a server has it after work_await_map */
  struct shard_set shards;     /* what a server saves or replaces, during its turn */
  /* Called between pieces, and while the work waits. A failure ends the work. */
  pslite_status (*check)(struct work *work, struct error *error);
  /* A load sets this when it begins to replace what the server holds. From then on, only the end of
   * the node may fail `check`. */
  bool must_go_on;
  _Atomic uint64_t done, total; /* in bytes; any thread may use these two */
};

/* Reads a public call's options into `options`, and into the path and the subject of `work`. */
pslite_status work_read_options(struct work *work, const pslite_snapshot_options *given,
                                pslite_snapshot_options *options, struct error *error);

/* Sleeps for a moment, and then calls `check`. */
pslite_status work_pause(struct work *work, struct error *error);

/* Waits until the server serves by the map of the work's epoch, and sets `map`. Fails with
 * STATUS_MOVED if the server has a later map. */
pslite_status work_await_map(struct work *work, struct error *error);

/* Tells the program and the log how far a save or a load has come. One thread uses it. */
struct progress_report {
  const struct work *work;
  bool is_save;
  pslite_progress progress;
  void *context;
  int64_t began_at, told_at, logged_at;
};

struct progress_report progress_begin(const struct work *work, bool is_save,
                                      const pslite_snapshot_options *options);
void progress_tell(struct progress_report *report);

/* Reports a success. For a failure, it adds to the message what was being done. */
pslite_status progress_end(struct progress_report *report, pslite_status status,
                           struct error *error);

#endif
