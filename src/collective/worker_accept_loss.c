#include "base/error.h"
#include "pslite/aggregate.h"

#include <stdlib.h>

static int place_by_rank(void *context, uint64_t key, int server_count) {
  (void)context;
  (void)server_count;
  return (int)key;
}

static void free_key(void *key, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  (void)status;
  free(key);
}

/* The key is on the heap, because the request outlives a wait that is refused. */
static pslite_status tell_server(pslite_worker *worker, int rank, struct error *error) {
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
  pslite_status status = pslite_push(worker, &push, &ticket);
  if (status != PSLITE_OK)
    free(key);
  else
    status = pslite_wait(ticket, PSLITE_FOREVER);
  pslite_release(ticket);
  return status;
}

pslite_status pslite_accept_loss(pslite_node *node, uint32_t app, int server) {
  int count = pslite_count(node, PSLITE_SERVER);
  if (node && (server < -1 || server >= count))
    return FAIL(&thread_error, PSLITE_INVALID,
                "pslite_accept_loss: `server` is %d, but must be from 0 to %d, or -1 for all",
                server, count - 1);
  pslite_worker_options options = {
      .struct_size = sizeof options, .app = app, .placement = place_by_rank};
  pslite_worker *worker = NULL;
  pslite_status status = pslite_worker_open(node, &options, &worker);
  for (int rank = 0; rank < count && status == PSLITE_OK; rank++)
    if (server < 0 || rank == server)
      status = tell_server(worker, rank, &thread_error);
  return status == PSLITE_OK ? status
                             : FAIL(&thread_error, status, "%s: %s", __func__, pslite_last_error());
}
