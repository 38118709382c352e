/* A server's handlers, one for each application. They are only ever added. Any thread may call. */
#ifndef PSLITE_TRANSPORT_SERVER_SERVICES_H
#define PSLITE_TRANSPORT_SERVER_SERVICES_H

#include "pslite/server.h"
#include "transport/link/shared.h"

/* What a handler does when shards move or have replicas. */
enum service_kind {
  SERVICE_BY_RANK, /* nothing: its requests name a server, and it keeps no values of shards */
  SERVICE_FIXED,   /* a program's handler without shard operations, which prevents both */
  /* Its source's followers repeat each push that it has not rejected, with their own handlers. They
   * get the pushes of a key in the same order, without PSLITE_PULL. It answers each request without
   * waiting for another. */
  SERVICE_REPEATED,
  /* It tells the keeper what it has changed, if anything (see shards/keeper.h). It may leave
   * requests unanswered. */
  SERVICE_REPORTING
};

struct service_sharding {
  enum service_kind kind;
  /* Optional. Runs when the server has taken up a map with a new epoch, while no `handle` of a
   * worker's request runs, and before any request of that epoch. It must not block. It answers the
   * requests that can no longer complete here with request_reject and STATUS_MOVED. */
  void (*map_changed)(void *context, const struct shard_map *map);
};

struct service {
  unsigned client_role;          /* of the nodes whose requests it takes */
  pslite_server_options options; /* without `type` */
  struct service_sharding sharding;
  struct wire_open open; /* announces it to those clients */
};

struct guard;

struct server_transport {
  struct transport transport;
  char *addresses;
  struct guard *guard;                     /* see gate.h; NULL if there is none */
  struct service *services[WIRE_MAX_APPS]; /* an entry is fixed once `service_count` covers it */
  atomic_uint service_count;
  pthread_mutex_t notices_lock;
  struct list guest_notices; /* those of guests.h that are under way */
};

static inline struct server_transport *server_of(struct transport *transport) {
  return CONTAINER_OF(transport, struct server_transport, transport);
}

/* For options that services_find has returned. */
static inline const struct service *service_of(const pslite_server_options *options) {
  return CONTAINER_OF(options, struct service, options);
}

/* The `client_role` of the handlers for a peer. Guests have those of the workers. */
static inline unsigned services_role_of(const struct peer *peer) {
  return peer->role == PSLITE_SERVER ? PSLITE_SERVER : PSLITE_WORKER;
}

/* Adds a handler for the requests of workers or of other servers. `options` has been checked. */
pslite_status services_add(struct transport *transport, unsigned client_role,
                           const pslite_server_options *options, const struct wire_type_name *type,
                           struct error *error);

/* The same for a handler of workers that is not SERVICE_BY_RANK. */
pslite_status services_add_sharded(struct transport *transport,
                                   const pslite_server_options *options,
                                   const struct wire_type_name *type,
                                   struct service_sharding sharding, struct error *error);

/* Returns NULL if the application has no handler for that role. */
const pslite_server_options *services_find(struct transport *transport, unsigned client_role,
                                           uint32_t app);

/* Calls each handler's `worker_changed`, on this thread. */
void services_report_worker(struct transport *transport, int worker, pslite_peer_state state);

#endif
