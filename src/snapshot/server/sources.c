#include "snapshot/server/sources.h"

#include "base/text.h"
#include "node/reserved_apps.h"
#include "shards/keeper.h"
#include "transport/server/services.h"

#include <inttypes.h>

/* How long a save or a load waits for a server to set the handler of an application. */
#define HANDLER_WAIT (30 * SECOND)

/* The library's own handlers have applications from this number on. They store nothing themselves.
 */
#define FIRST_LIBRARY_APP (UINT32_C(1) << 31)

struct sources {
  struct node_part part;
  _Atomic(struct source *) first;
  atomic_bool is_in_use;
  atomic_int own_load_count;
  void *maker_context; /* set before `maker` */
  _Atomic(table_maker) maker;
};

static void destroy_sources(struct node_part *part) {
  free(CONTAINER_OF(part, struct sources, part));
}

/* Returns NULL when out of memory. */
static struct sources *sources_of(pslite_node *node) {
  struct sources *made;
  if (!node_find_part(node, destroy_sources) && (made = calloc(1, sizeof *made))) {
    made->part.destroy = destroy_sources;
    node_adopt(node, &made->part);
  }
  struct node_part *part = node_find_part(node, destroy_sources);
  return part ? CONTAINER_OF(part, struct sources, part) : NULL;
}

const char *source_kind_name(const struct source *source) {
  static const char *const names[] = {[SOURCE_TABLE] = "table",
                                      [SOURCE_SUMMING] = "summing",
                                      [SOURCE_HANDLER] = "handler",
                                      [SOURCE_PUBLISHED] = "published"};
  return names[source->kind];
}

struct source *sources_first(pslite_node *node) {
  struct sources *sources = sources_of(node);
  return sources ? atomic_load(&sources->first) : NULL;
}

static struct source *find_from(struct source *source, const char *name, int64_t app) {
  while (source && (source_app(source) != app || (app < 0 && strcmp(source->name, name) != 0)))
    source = source->next;
  return source;
}

struct source *sources_find(pslite_node *node, const char *name, int64_t app) {
  return find_from(sources_first(node), name, app);
}

pslite_status sources_add(pslite_node *node, struct source *source, struct error *error) {
  struct sources *sources = sources_of(node);
  if (!sources)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  if (source->kind != SOURCE_TABLE)
    (void)snprintf(source->name, sizeof source->name, "%" PRIu32, source->app);
  source->next = atomic_load(&sources->first);
  do {
    if (find_from(source->next, source->name, source_app(source)))
      return FAIL(error, PSLITE_INVALID, "%s has shard operations already",
                  item_title(source_kind_name(source), source->name).text);
  } while (!atomic_compare_exchange_weak(&sources->first, &source->next, source));
  keeper_add_source(node->keeper, source);
  return PSLITE_OK;
}

pslite_status sources_set_table_maker(pslite_node *node, table_maker make, void *context,
                                      struct error *error) {
  struct sources *sources = sources_of(node);
  if (!sources)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  sources->maker_context = context;
  atomic_store(&sources->maker, make);
  keeper_set_table_maker(node->keeper, make, context);
  return PSLITE_OK;
}

/* Whether a handler that is missing is still worth waiting for. */
static bool may_come(const struct work *work, int64_t deadline) {
  return !atomic_load(&work->node->server->is_finishing) && clock_now() < deadline;
}

pslite_status sources_make_table(struct work *work, const struct item *item, bool awaits_maker,
                                 struct error *error) {
  struct sources *sources = sources_of(work->node);
  pslite_status status = sources ? PSLITE_OK : FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  for (int64_t deadline = clock_now() + HANDLER_WAIT; status == PSLITE_OK && awaits_maker &&
                                                      !atomic_load(&sources->maker) &&
                                                      may_come(work, deadline);)
    status = work_pause(work, error);
  if (status != PSLITE_OK)
    return status;
  table_maker make = atomic_load(&sources->maker);
  if (!make)
    return FAIL(error, PSLITE_INVALID,
                "the snapshot has %s, but this server hosts no tables. Start it with pslite serve "
                "or pslite_aggregate",
                item_title(item->kind, item->name).text);
  return make(sources->maker_context, item->name, &item->declaration, error);
}

static pslite_status refuse_handler(uint32_t app, struct error *error) {
  return FAIL(error, PSLITE_INVALID,
              "the handler of application %" PRIu32
              " lacks the shard operations export_shards, import_shards and drop_shards.\n"
              "  Give them to pslite_serve_shards (in Python, to node.serve as `shards`), or name "
              "another application or a table",
              app);
}

pslite_status sources_find_app(struct work *work, uint32_t app, bool awaits_handler,
                               struct source **found, struct error *error) {
  struct transport *server = work->node->server;
  for (int64_t deadline = clock_now() + HANDLER_WAIT;;) {
    bool is_last = !awaits_handler || !may_come(work, deadline);
    bool is_served = services_find(server, PSLITE_WORKER, app) != NULL;
    *found = app == PUBLISHING_APP ? NULL : sources_find(work->node, "", app);
    if (is_served || (*found && !awaits_handler))
      return *found ? PSLITE_OK : refuse_handler(app, error);
    if (is_last)
      return FAIL(error, PSLITE_INVALID, "this server doesn't serve application %" PRIu32, app);
    pslite_status status = work_pause(work, error);
    if (status != PSLITE_OK)
      return status;
  }
}

pslite_status sources_check_all(struct work *work, struct error *error) {
  const struct server_transport *server = server_of(work->node->server);
  for (unsigned i = 0; i < atomic_load(&server->service_count); i++) {
    uint32_t app = server->services[i]->options.app;
    if (app < FIRST_LIBRARY_APP && !sources_find(work->node, "", app))
      return refuse_handler(app, error);
  }
  pslite_status status = PSLITE_OK;
  for (struct source *source = sources_first(work->node), *found; source && status == PSLITE_OK;
       source = source->next)
    if (source->kind != SOURCE_TABLE && source->kind != SOURCE_PUBLISHED)
      status = sources_find_app(work, source->app, true, &found, error);
  return status;
}

/* Until a job copies a shard, a server has only its own keys, and their placement may be any. */
static pslite_status choose_shards(struct work *work, struct error *error) {
  const struct shard_map *map = work->map;
  if (!map->epoch && !keeper_holds_copies(work->node->keeper))
    return PSLITE_OK;
  bool *has = malloc(map->shard_count * sizeof *has);
  if (!has)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  for (uint32_t shard = 0; shard < map->shard_count; shard++)
    has[shard] = map->servers[shard] == (uint32_t)pslite_rank(work->node, PSLITE_SERVER);
  work->shards = (struct shard_set){map->shard_count, has};
  return PSLITE_OK;
}

pslite_status sources_take_turn(struct work *work, struct error *error) {
  struct sources *sources = sources_of(work->node);
  pslite_status status = sources ? PSLITE_OK : FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  while (status == PSLITE_OK && atomic_exchange(&sources->is_in_use, true))
    status = work_pause(work, error);
  if (status != PSLITE_OK)
    return status;
  if (!keeper_reserve_sources(work->node->keeper)) {
    atomic_store(&sources->is_in_use, false);
    status = work_pause(work, error);
    return status == PSLITE_OK ? FAIL(error, STATUS_MOVED, "shards are moving") : status;
  }
  if ((status = work_await_map(work, error)) != PSLITE_OK ||
      (status = choose_shards(work, error)) != PSLITE_OK)
    sources_end_turn(work);
  return status;
}

void sources_end_turn(struct work *work) {
  free((void *)work->shards.has);
  work->shards = (struct shard_set){0};
  keeper_release_sources(work->node->keeper);
  atomic_store(&sources_of(work->node)->is_in_use, false);
}

pslite_status sources_begin_own_load(pslite_node *node, struct error *error) {
  struct sources *sources = sources_of(node);
  if (!sources)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  atomic_fetch_add(&sources->own_load_count, 1);
  return PSLITE_OK;
}

void sources_end_own_load(pslite_node *node) {
  atomic_fetch_sub(&sources_of(node)->own_load_count, 1);
}

pslite_status sources_await_own_loads(struct work *work, struct error *error) {
  struct sources *sources = sources_of(work->node);
  pslite_status status = sources ? PSLITE_OK : FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  while (status == PSLITE_OK && atomic_load(&sources->own_load_count))
    status = work_pause(work, error);
  return status;
}
