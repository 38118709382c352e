/* pslite_accept_loss: pushes PSLITE_COMMAND_ACCEPT_LOSS to one server, or to all. */
#include "collective/collective.h"
#include "kv/worker.h"

#include <stdlib.h>

/* A pslite_worker cannot be closed, so the node keeps one for each application, and every call
 * reuses it. */
struct loss_sender {
  struct node_part part;
  uint32_t app;
  pslite_worker *worker;
};

static void destroy_sender(struct node_part *part) {
  free(CONTAINER_OF(part, struct loss_sender, part));
}

/* Two threads may each create a sender for the same application, which does no harm. */
static pslite_status find_sender(pslite_node *node, uint32_t app, struct loss_sender **found,
                                 struct error *error) {
  for (struct node_part *part = atomic_load(&node->parts); part; part = part->next) {
    *found = part->destroy == destroy_sender ? CONTAINER_OF(part, struct loss_sender, part) : NULL;
    if (*found && (*found)->app == app)
      return PSLITE_OK;
  }
  struct loss_sender *sender = *found = calloc(1, sizeof *sender);
  if (!sender)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  sender->part.destroy = destroy_sender;
  sender->app = app;
  pslite_worker_options options = {
      .struct_size = sizeof options, .app = app, .placement = worker_place_by_rank};
  pslite_status status = public_result(pslite_worker_open(node, &options, &sender->worker), error);
  if (status == PSLITE_OK)
    node_adopt(node, &sender->part);
  else
    free(sender);
  return status;
}

static void free_key(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  (void)status;
  free(context);
}

static bool is_vacant(const struct loss_sender *sender, int rank) {
  const struct shard_map *map = cluster_shard_map(sender->worker->node->cluster);
  return (uint32_t)rank >= map->server_count || !map->ranks[rank].shard_count;
}

/* The key is the rank. It is allocated, because a push outlives a wait that is refused. */
static pslite_status tell_server(const struct loss_sender *sender, int rank, struct error *error) {
  uint64_t *key = malloc(sizeof *key);
  if (!key)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  *key = (uint64_t)rank;
  pslite_transfer push = {.struct_size = sizeof push,
                          .keys = key,
                          .key_count = 1,
                          .command = PSLITE_COMMAND_ACCEPT_LOSS,
                          .callback = free_key,
                          .context = key};
  pslite_ticket *ticket = NULL;
  pslite_status status = public_result(pslite_push(sender->worker, &push, &ticket), error);
  if (status == PSLITE_OK)
    status = public_result(pslite_wait(ticket, PSLITE_FOREVER), error);
  else
    free(key);
  pslite_release(ticket);
  return is_vacant(sender, rank) ? PSLITE_OK : status;
}

pslite_status pslite_accept_loss(pslite_node *node, uint32_t app, int server) {
  struct error *error = &thread_error;
  pslite_status status = node_check(node, __func__, error);
  if (status != PSLITE_OK)
    return status;
  int count = pslite_count(node, PSLITE_SERVER);
  if (server < -1 || server >= count)
    return FAIL(error, PSLITE_INVALID,
                "pslite_accept_loss: `server` is %d, but must be from 0 to %d, or -1 for all",
                server, count - 1);
  struct loss_sender *sender = NULL;
  status = find_sender(node, app, &sender, error);
  for (int rank = 0; rank < count && status == PSLITE_OK; rank++)
    if ((server < 0 || rank == server) && !is_vacant(sender, rank))
      status = tell_server(sender, rank, error);
  return status == PSLITE_OK ? status : FAIL(error, status, "%s: %s", __func__, error->text);
}
