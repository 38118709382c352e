/* pslite_accept_loss: pushes PSLITE_COMMAND_ACCEPT_LOSS to one server, or to all. */
#include "collective/collective.h"
#include "kv/worker.h"

#include <stdlib.h>

/* A pslite_worker cannot be closed, so the node keeps one for each application, and every call
 * reuses it. The keys are kept here because a push outlives a wait that is refused. */
struct loss_sender {
  struct node_part part;
  uint32_t app;
  pslite_worker *worker;
  uint64_t keys[]; /* key i is i, and goes to server i */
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
  size_t count = (size_t)pslite_count(node, PSLITE_SERVER);
  struct loss_sender *sender = *found = calloc(1, sizeof *sender + count * sizeof(uint64_t));
  if (!sender)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  sender->part.destroy = destroy_sender;
  sender->app = app;
  for (size_t rank = 0; rank < count; rank++)
    sender->keys[rank] = rank;
  pslite_worker_options options = {
      .struct_size = sizeof options, .app = app, .placement = worker_place_by_rank};
  pslite_status status = public_result(pslite_worker_open(node, &options, &sender->worker), error);
  if (status == PSLITE_OK)
    node_adopt(node, &sender->part);
  else
    free(sender);
  return status;
}

static pslite_status tell_server(const struct loss_sender *sender, int rank, struct error *error) {
  pslite_transfer push = {.struct_size = sizeof push,
                          .keys = &sender->keys[rank],
                          .key_count = 1,
                          .command = PSLITE_COMMAND_ACCEPT_LOSS};
  pslite_ticket *ticket = NULL;
  pslite_status status = public_result(pslite_push(sender->worker, &push, &ticket), error);
  if (status == PSLITE_OK)
    status = public_result(pslite_wait(ticket, PSLITE_FOREVER), error);
  pslite_release(ticket);
  return status;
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
    if (server < 0 || rank == server)
      status = tell_server(sender, rank, error);
  return status == PSLITE_OK ? status : FAIL(error, status, "%s: %s", __func__, error->text);
}
