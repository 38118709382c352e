#include "snapshot/items.h"

#include "cluster/placement.h"
#include "kv/worker.h"
#include "snapshot/server/key_filter.h"

static const char *text_in(const json_t *object, const char *name) {
  const char *text = json_string_value(json_object_get(object, name));
  return text ? text : "";
}

static uint32_t app_named(const char *name) {
  return (uint32_t)strtoul(name, NULL, 10);
}

/* Returns NULL if neither the call nor a handle of this node tells the placement. */
static const char *known_placement(pslite_node *node, pslite_placement given, const char *app) {
  if (!given && !(given = worker_find_placement(node, app_named(app))))
    return NULL;
  return placement_name(given) ? placement_name(given) : "custom";
}

/* Whether a built-in placement puts the keys of each file on the server that wrote the file. */
static bool explains_files(const char *placement, const json_t *files, int server_count) {
  for (size_t i = 0; i < json_array_size(files); i++) {
    struct file_entry entry;
    (void)file_entry_from_json(json_array_get(files, i), &entry);
    struct key_filter filter = {placement_named(placement), NULL, (int)entry.server, server_count,
                                NULL};
    if (key_filter_share(&filter, &entry) != SHARE_ALL)
      return false;
  }
  return true;
}

static const char *saved_placement(const struct leader *leader, pslite_placement given,
                                   const json_t *item) {
  if (strcmp(text_in(item, "kind"), "table") == 0)
    return "hash";
  const char *known = known_placement(leader->work.node, given, text_in(item, "name"));
  if (leader->work.node->settings.server_count == 1)
    return known ? known : "any";
  if (places_by_shard(leader->work.node->cluster, leader->work.map))
    return "hash";
  const char *candidates[] = {known, "hash", "range", "range32"};
  for (size_t i = !known; i < COUNT_OF(candidates); i++)
    if (explains_files(candidates[i], json_object_get(item, "files"), leader->server_count))
      return candidates[i];
  return "custom";
}

/* A server lacks an item if nothing has been pushed to it there, unless it has lost its values. */
static pslite_status add_part(const struct leader *leader, json_t *item, int rank,
                              struct error *error) {
  static const char *const shared[] = {"kind", "declaration", "tensors"};
  struct item_title title = item_title(text_in(item, "kind"), text_in(item, "name"));
  const json_t *part = items_find(leader->answers[rank].result, item);
  if (!part && cluster_member(leader->work.node->cluster, PSLITE_SERVER, rank).lacks_values)
    return FAIL(error, PSLITE_VALUES_LOST,
                "server %d was restarted and has lost its part of %s. Load a snapshot first", rank,
                title.text);
  for (size_t i = 0; part && i < COUNT_OF(shared); i++)
    if (!json_equal(json_object_get(part, shared[i]), json_object_get(item, shared[i])))
      return FAIL(error, PSLITE_INVALID, "server %d declares %s differently from an earlier server",
                  rank, title.text);
  json_t *state = part ? json_incref(json_object_get(part, "state")) : json_object();
  if (json_array_append_new(json_object_get(item, "states"), state) != 0 ||
      (part &&
       json_array_extend(json_object_get(item, "files"), json_object_get(part, "files")) != 0))
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory for the manifest");
  return PSLITE_OK;
}

/* A job that started with one server has never used the program's placement function. A load must
 * not take the servers that the job has gained for that function's choice. */
static void attribute_to_one_server(json_t *item) {
  json_t *states = json_object_get(item, "states"), *files = json_object_get(item, "files");
  while (json_array_size(states) > 1)
    (void)json_array_remove(states, 1);
  for (size_t i = 0; i < json_array_size(files); i++)
    (void)json_integer_set(json_object_get(json_array_get(files, i), "server"), 0);
}

static pslite_status add_item(const struct leader *leader, pslite_placement given,
                              const json_t *part, json_t *items, struct error *error) {
  char saved_at[32] = "";
  time_t now = time(NULL);
  struct tm utc;
  if (gmtime_r(&now, &utc))
    (void)strftime(saved_at, sizeof saved_at, "%Y-%m-%dT%H:%M:%SZ", &utc);
  json_t *item = json_pack("{ss ss sO ss sn sO s[] s[]}", "kind", text_in(part, "kind"), "name",
                           text_in(part, "name"), "declaration",
                           json_object_get(part, "declaration"), "saved_at", saved_at, "placement",
                           "tensors", json_object_get(part, "tensors"), "states", "files");
  if (json_array_append_new(items, item) != 0)
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory for the manifest");
  pslite_status status = PSLITE_OK;
  for (int rank = 0; rank < leader->server_count && status == PSLITE_OK; rank++)
    if (is_owner(leader->work.map, rank))
      status = add_part(leader, item, rank, error);
  if (status != PSLITE_OK)
    return status;
  const char *placement = saved_placement(leader, given, item);
  if (leader->work.node->settings.server_count == 1 && strcmp(placement, "custom") == 0)
    attribute_to_one_server(item);
  if (json_object_set_new(item, "placement", json_string(placement)) != 0)
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory for the manifest");
  return PSLITE_OK;
}

pslite_status items_join(const struct leader *leader, pslite_placement given, json_t *items,
                         struct error *error) {
  pslite_status status = PSLITE_OK;
  for (int rank = 0; rank < leader->server_count; rank++) {
    const json_t *parts = leader->answers[rank].result;
    for (size_t i = 0; i < json_array_size(parts) && status == PSLITE_OK; i++)
      if (!items_find(items, json_array_get(parts, i)))
        status = add_item(leader, given, json_array_get(parts, i), items, error);
  }
  if (status == PSLITE_OK && !json_array_size(items))
    return FAIL(error, PSLITE_INVALID, "the servers hold no table and no application");
  return status;
}

pslite_status items_choose_placements(const struct work *work, pslite_placement given,
                                      json_t *placements, struct error *error) {
  bool needs_hash =
      places_by_shard(work->node->cluster, work->map) && work->node->settings.server_count > 1;
  for (void *at = json_object_iter(placements); at; at = json_object_iter_next(placements, at)) {
    const char *app = json_object_iter_key(at), *saved = text_in(placements, app);
    const char *name = known_placement(work->node, given, app);
    if (!name && (needs_hash || strcmp(saved, "any") == 0))
      name = "hash";
    if (name && json_object_iter_set_new(placements, at, json_string(name)) != 0)
      return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  }
  return PSLITE_OK;
}

pslite_status items_declare_placements(pslite_node *node, json_t *placements, struct error *error) {
  for (void *at = json_object_iter(placements); at; at = json_object_iter_next(placements, at)) {
    const char *app = json_object_iter_key(at);
    pslite_worker_options options = {.app = app_named(app),
                                     .placement = placement_named(text_in(placements, app))};
    pslite_status status =
        options.placement ? worker_declare_placement(node, &options, error) : PSLITE_OK;
    if (status != PSLITE_OK)
      return FAIL(error, status, "application %u: %s, and give it to the load", options.app,
                  error->text);
  }
  return PSLITE_OK;
}
