#include "publishing/server.h"

#include "kv/server.h"
#include "transport/server/services.h"

#include <stdlib.h>

struct publishing_host {
  struct homes *homes;
  struct stripes *stripes;
};

static bool is_piece(const pslite_request *request) {
  return request->command >= 0 && request->key_count == 1;
}

static void *place(void *context, pslite_request *request) {
  struct publishing_host *host = context;
  return is_piece(request) ? stripes_place_piece(host->stripes, request) : NULL;
}

static void abandon(void *context, pslite_request *request) {
  (void)context;
  stripes_abandon_piece(request);
}

static pslite_status serve(struct publishing_host *host, pslite_request *request,
                           struct error *error) {
  if (is_piece(request))
    return stripes_serve_piece(host->stripes, request, error);
  if (request->operation != (PSLITE_PUSH | PSLITE_PULL) || request->command > HOME_OPEN ||
      request->command < STRIPE_CLOSE)
    return refuse_publishing_request(error);
  return request->command >= HOME_CLOSE ? homes_serve(host->homes, request, error)
                                        : stripes_serve_orders(host->stripes, request, error);
}

static void handle(void *context, pslite_request *request) {
  struct error error, ignored;
  pslite_status status = serve(context, request, &error);
  if (status != PSLITE_OK)
    (void)request_reject(request, status, error.text, __func__, &ignored);
}

static void worker_changed(void *context, int rank, pslite_peer_state state) {
  struct publishing_host *host = context;
  (void)state;
  homes_recheck(host->homes, rank);
  stripes_recheck(host->stripes, rank);
}

static void destroy_host(void *context) {
  struct publishing_host *host = context;
  homes_destroy(host->homes);
  stripes_destroy(host->stripes);
  free(host);
}

/* If two threads call at once, one's host stays unused until the node ends. */
pslite_status publishing_host(pslite_node *node, struct allowance *allowance, struct error *error) {
  if (services_find(node->server, PSLITE_WORKER, PUBLISHING_APP))
    return PSLITE_OK;
  struct publishing_host *host = calloc(1, sizeof *host);
  if (!host)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  host->homes = homes_create(node);
  host->stripes = stripes_create(node, allowance);
  if (!host->homes || !host->stripes || pslite_at_end(node, destroy_host, host) != PSLITE_OK) {
    destroy_host(host);
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  }
  pslite_server_options options = {.struct_size = sizeof options,
                                   .app = PUBLISHING_APP,
                                   .flags = PSLITE_SERVE_GUESTS,
                                   .handle = handle,
                                   .place = place,
                                   .abandon = abandon,
                                   .worker_changed = worker_changed,
                                   .context = host};
  pslite_status status = handler_add(node, &options, error);
  return services_find(node->server, PSLITE_WORKER, PUBLISHING_APP) ? PSLITE_OK : status;
}
