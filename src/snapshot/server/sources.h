/* The sources of one server, as a save or a load finds them. Sources are only ever added. Any
 * thread may call. */
#ifndef PSLITE_SNAPSHOT_SERVER_SOURCES_H
#define PSLITE_SNAPSHOT_SERVER_SOURCES_H

#include "snapshot/format/manifest.h"
#include "snapshot/server/work.h"

/* Returns the newest source, whose `next` leads to the others. */
struct source *sources_first(pslite_node *node);

/* `app` is -1 for a table. Returns NULL if there is no such source. */
struct source *sources_find(pslite_node *node, const char *name, int64_t app);

/* Finds an application's source. With `awaits_handler`, it waits until the application is served,
 * as a request would. */
pslite_status sources_find_app(struct work *work, uint32_t app, bool awaits_handler,
                               struct source **found, struct error *error);

/* Refuses a handler that has no source, and waits until every source is served. */
pslite_status sources_check_all(struct work *work, struct error *error);

/* With `awaits_maker`, it waits until the server hosts tables. */
pslite_status sources_make_table(struct work *work, const struct item *item, bool awaits_maker,
                                 struct error *error);

/* Waits until no other save or load uses the sources, and no shard is being copied. It then sets
 * the work's `shards`, which the server keeps until the turn ends. It fails with STATUS_MOVED if
 * shards have moved or are about to. sources_end_turn must follow a success. */
pslite_status sources_take_turn(struct work *work, struct error *error);
void sources_end_turn(struct work *work);

/* The first two enclose a load that this server does alone. A worker's save or load waits for such
 * loads with the third, because it would otherwise find sources that are still empty. */
pslite_status sources_begin_own_load(pslite_node *node, struct error *error);
void sources_end_own_load(pslite_node *node);
pslite_status sources_await_own_loads(struct work *work, struct error *error);

/* These give a source's kind, name and application as a manifest's item has them. */
const char *source_kind_name(const struct source *source);

static inline int64_t source_app(const struct source *source) {
  return source->kind == SOURCE_TABLE ? -1 : (int64_t)source->app;
}

#endif
