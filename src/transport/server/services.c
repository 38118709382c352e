#include "transport/server/services.h"

#include "transport/link/lane.h"

#include <stdlib.h>

const pslite_server_options *services_find(struct transport *transport, unsigned client_role,
                                           uint32_t app) {
  struct server_transport *server = server_of(transport);
  for (unsigned i = 0, count = atomic_load(&server->service_count); i < count; i++)
    if (server->services[i]->options.app == app && server->services[i]->client_role == client_role)
      return &server->services[i]->options;
  return NULL;
}

void services_report_worker(struct transport *transport, int worker, pslite_peer_state state) {
  struct server_transport *server = server_of(transport);
  for (unsigned i = 0; i < atomic_load(&server->service_count); i++) {
    const pslite_server_options *options = &server->services[i]->options;
    if (options->worker_changed)
      options->worker_changed(options->context, worker, state);
  }
}

static pslite_status add(struct server_transport *server, const struct service *service,
                         struct error *error) {
  uint32_t app = service->options.app;
  unsigned count = atomic_load(&server->service_count);
  if (atomic_load(&server->transport.is_finishing))
    return FAIL(error, PSLITE_FINISHED, "pslite_serve: this node has called pslite_finish");
  if (services_find(&server->transport, service->client_role, app))
    return FAIL(error, PSLITE_INVALID, "pslite_serve: application %u has a handler already", app);
  if (count == WIRE_MAX_APPS)
    return FAIL(error, PSLITE_LIMIT, "pslite_serve: a node serves at most %d applications",
                WIRE_MAX_APPS);
  server->services[count] = malloc(sizeof *service);
  if (!server->services[count])
    return FAIL(error, PSLITE_NO_MEMORY, "pslite_serve: out of memory");
  *server->services[count] = *service;
  atomic_store(&server->service_count, count + 1);
  return PSLITE_OK;
}

static pslite_status add_service(struct transport *transport, unsigned client_role,
                                 const pslite_server_options *options,
                                 const struct wire_type_name *type,
                                 struct service_sharding sharding, struct error *error) {
  unsigned flags = (options->chunk ? WIRE_CHUNKS : 0) | (options->place ? WIRE_PLACES : 0);
  struct service service = {
      client_role,
      *options,
      sharding,
      {{.type = WIRE_OPEN, .flags = (uint8_t)flags, .id = options->app}, *type}};
  service.options.type = NULL;
  pthread_mutex_lock(&transport->finish_lock);
  pslite_status status = add(server_of(transport), &service, error);
  pthread_mutex_unlock(&transport->finish_lock);
  lanes_announce_news(transport);
  return status;
}

pslite_status services_add(struct transport *transport, unsigned client_role,
                           const pslite_server_options *options, const struct wire_type_name *type,
                           struct error *error) {
  return add_service(transport, client_role, options, type, (struct service_sharding){0}, error);
}

pslite_status services_add_sharded(struct transport *transport,
                                   const pslite_server_options *options,
                                   const struct wire_type_name *type,
                                   struct service_sharding sharding, struct error *error) {
  return add_service(transport, PSLITE_WORKER, options, type, sharding, error);
}
