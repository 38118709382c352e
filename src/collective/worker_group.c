#include "collective/worker_group.h"

#include "base/sized.h"
#include "collective/worker_abort.h"
#include "collective/worker_operation.h"
#include "kv/worker.h"
#include "node/reserved_apps.h"

#include <stdlib.h>

pslite_status group_check_call(const pslite_group *group, const void *arguments, double deadline,
                               pslite_callback callback, pslite_ticket **ticket,
                               struct error *error) {
  if (!group || !arguments)
    return FAIL(error, PSLITE_INVALID, "the %s argument is NULL", group ? "second" : "first");
  if (!(deadline >= 0))
    return FAIL(error, PSLITE_INVALID,
                "`deadline` is %g, but must be seconds from now, or 0 for none", deadline);
  if (!callback && !ticket)
    return FAIL(error, PSLITE_INVALID,
                "give a ticket or a callback, to learn when it has completed");
  return PSLITE_OK;
}

pslite_status group_make_id(const pslite_group *group, uint64_t number, uint64_t *id,
                            struct error *error) {
  *id = with_epoch(group->epoch, number);
  if (number >> NUMBER_BITS)
    return FAIL(error, PSLITE_LIMIT, "a group takes at most 2^%d calls. Use another application",
                NUMBER_BITS);
  return PSLITE_OK;
}

pslite_status group_declare_placement(pslite_group *group, struct error *error) {
  pslite_status status = group->has_declared_placement
                             ? PSLITE_OK
                             : worker_declare_placement(group->node, &group->options, error);
  group->has_declared_placement = status == PSLITE_OK;
  return status;
}

static void destroy_group(struct node_part *part) {
  pslite_group *group = CONTAINER_OF(part, pslite_group, part);
  for (struct free_entry *entry; (entry = free_list_take(&group->free_subrequests));) {
    struct subrequest *subrequest = CONTAINER_OF(entry, struct subrequest, free_entry);
    free(subrequest->state.buffer);
    free(subrequest);
  }
  for (size_t i = 0; i < COUNT_OF(group->latest_failed); i++)
    failure_clear(&group->latest_failed[i].failure);
  host_layout_free(&group->host);
  gpu_arena_destroy(&group->gpu_arena);
  device_unmap_process(DEVICE_ANY_PROCESS);
  pthread_mutex_destroy(&group->lock);
  free(group);
}

/* Two groups of one application and one epoch would give their calls the same ids. The parts that
 * follow the group's own are those that the node adopted earlier. */
static pslite_status check_unique(const pslite_group *group, struct error *error) {
  for (struct node_part *part = group->part.next; part; part = part->next) {
    const pslite_group *other =
        part->destroy == destroy_group ? CONTAINER_OF(part, pslite_group, part) : NULL;
    if (other && other->options.app == group->options.app && other->epoch == group->epoch &&
        !atomic_load(&other->failed_to_open))
      return FAIL(error, PSLITE_INVALID,
                  "this node has a group for application %u already, and no worker has been "
                  "replaced since. Go on with that one, or use another application",
                  group->options.app);
  }
  return PSLITE_OK;
}

static int place_piece(void *context, uint64_t key, int server_count) {
  (void)context;
  return piece_server(key, server_count);
}

static uint32_t find_shard(void *context, uint64_t key, uint32_t shard_count) {
  (void)context;
  return piece_shard(key, shard_count);
}

static int place_by_number(void *context, uint64_t key, int server_count) {
  (void)context;
  (void)server_count;
  return (int)low_bits(key, PIECE_BITS);
}

static int place_on_host(void *context, uint64_t key, int server_count) {
  (void)server_count;
  return host_server_of(context, key)->rank;
}

static void server_changed(void *context, int rank, pslite_peer_state state) {
  pslite_group *group = context;
  if (state != PSLITE_PEER_STATE_ALIVE || (group->keeps_servers && rank >= group->server_count))
    return;
  host_forget_server(&group->host, rank);
  abort_on_replacement(group, rank);
}

static void map_changed(struct node_part *part) {
  pslite_group *group = CONTAINER_OF(part, pslite_group, part);
  pthread_mutex_lock(&group->lock);
  const struct shard_map *old = group->told_map, *map = cluster_shard_map(group->node->cluster);
  if (old)
    group->told_map = map;
  pthread_mutex_unlock(&group->lock);
  if (!old)
    return;
  for (uint32_t rank = 0; rank < map->server_count; rank++)
    if (map->ranks[rank].shard_count &&
        (rank >= old->server_count || !old->ranks[rank].shard_count))
      abort_on_replacement(group, (int)rank);
  if (!old->epoch && map->epoch && group->by_host)
    log_write(group->node->log, PSLITE_LOG_WARNING,
              "the job's servers have changed, so the %d workers of this host no longer add up "
              "their tensors before those leave the host.\n  All-reduces and broadcasts go on, but "
              "send more. To have the sums back, restart the job with the servers that it needs.",
              group->host.local_count);
}

static pslite_status open_for_rounds(pslite_group *group, const char *type, struct error *error) {
  pslite_worker_options by_key = group->options;
  by_key.struct_size = sizeof by_key;
  by_key.app |= GROUP_APP_BIT;
  by_key.flags = PSLITE_FAIL_TOGETHER;
  by_key.type = type;
  pslite_status status = worker_open(group->node, &by_key, &group->by_key, error);
  if (status != PSLITE_OK)
    return status;
  if (group->by_key->routing.kind == ROUTING_BY_KEY)
    group->by_key->routing = (struct routing){.kind = ROUTING_TO_OWNER, .divides_by_key = true};
  pslite_worker_options by_owner = {.app = by_key.app, .placement = place_by_number};
  return worker_open_routed(group->node, &by_owner, (struct routing){.kind = ROUTING_TO_OWNER},
                            &group->by_owner, error);
}

static pslite_status open_workers(pslite_group *group, const char *type, struct error *error) {
  uint32_t app = group->options.app | GROUP_APP_BIT;
  pslite_worker_options by_piece = {
      .app = app, .placement = place_piece, .server_changed = server_changed, .context = group};
  pslite_worker_options by_host = {
      .app = app, .placement = place_on_host, .placement_context = &group->host};
  pslite_worker_options by_rank = {.app = app, .placement = place_by_number};
  struct routing to_rank = {.kind = ROUTING_TO_RANK}, to_owner = {.kind = ROUTING_TO_OWNER},
                 by_shard = {.kind = ROUTING_BY_SHARD, .find_shard = find_shard};
  pslite_node *node = group->node;
  bool is_fixed = group->keeps_servers;
  if (group->rank >= 0 &&
      !host_layout_init(&group->host, node->cluster, group->rank, group->server_count))
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  pslite_status status = is_fixed ? PSLITE_OK : open_for_rounds(group, type, error);
  if (status == PSLITE_OK && host_sums_first(&group->host))
    status =
        worker_open_routed(node, &by_host, is_fixed ? to_rank : to_owner, &group->by_host, error);
  if (status == PSLITE_OK)
    status = worker_open_routed(node, &by_rank, to_rank, &group->by_rank, error);
  if (status == PSLITE_OK)
    status =
        worker_open_routed(node, &by_piece, is_fixed ? to_rank : by_shard, &group->by_piece, error);
  pthread_mutex_lock(&group->lock);
  if (status == PSLITE_OK && !is_fixed)
    group->told_map = cluster_shard_map(node->cluster);
  pthread_mutex_unlock(&group->lock);
  return status;
}

pslite_status group_create(pslite_node *node, const pslite_worker_options *options,
                           bool keeps_servers, pslite_group **opened, struct error *error) {
  if (node_refuse_guest(node, "groups", error))
    return PSLITE_INVALID;
  if (options->app & GROUP_APP_BIT)
    return FAIL(error, PSLITE_INVALID, "`app` is %u, but must be below 2^31", options->app);
  if (options->flags & ~(uint32_t)PSLITE_CALLBACK_THREAD)
    return FAIL(error, PSLITE_INVALID, "unknown flags %#x", options->flags);
  uint64_t epoch = cluster_summarize_workers(node->cluster).epoch;
  if (epoch >> EPOCH_BITS)
    return FAIL(error, PSLITE_LIMIT,
                "the job has replaced 2^%d nodes, which is all that groups allow", EPOCH_BITS);
  pslite_group *group = malloc(sizeof *group);
  if (!group)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  *group = (pslite_group){.part = {.map_changed = map_changed, .destroy = destroy_group},
                          .node = node,
                          .options = *options,
                          .loops = loops_available(0),
                          .rank = pslite_rank(node, PSLITE_WORKER),
                          .worker_count = pslite_count(node, PSLITE_WORKER),
                          .server_count = node->settings.server_count,
                          .keeps_servers = keeps_servers,
                          .epoch = epoch};
  group->options.type = NULL;
  pthread_mutex_init(&group->lock, NULL);
  gpu_arena_init(&group->gpu_arena);
  list_init(&group->queue);
  node_adopt(node, &group->part);
  /* A node that is no worker declares nothing, and open_workers refuses it. */
  bool declares =
      group->rank >= 0 && options->placement && options->placement != pslite_place_by_hash;
  pslite_status status = declares ? group_declare_placement(group, error) : PSLITE_OK;
  if (status == PSLITE_OK)
    status = check_unique(group, error);
  if (status == PSLITE_OK)
    status = open_workers(group, options->type, error);
  if (status == PSLITE_OK)
    *opened = group;
  else
    atomic_store(&group->failed_to_open, true);
  return status;
}

pslite_status pslite_group_open(pslite_node *node, const pslite_worker_options *given,
                                pslite_group **opened) {
  struct error *error = &thread_error;
  if (!opened)
    return FAIL(error, PSLITE_INVALID, "pslite_group_open: `group` is NULL");
  *opened = NULL;
  pslite_status status = node_check(node, __func__, error);
  if (status != PSLITE_OK)
    return status;
  pslite_worker_options options;
  status = sized_read(&options, sizeof options, given, "pslite_worker_options", error);
  if (status == PSLITE_OK &&
      reserved_apps_check_requests(options.app, __func__, error) != PSLITE_OK)
    return PSLITE_INVALID;
  if (status == PSLITE_OK)
    status = group_create(node, &options, false, opened, error);
  return status == PSLITE_OK ? status : FAIL(error, status, "%s: %s", __func__, error->text);
}
