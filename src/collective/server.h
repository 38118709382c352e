/* The summing server of one application. server.c receives every request and passes it on: a plain
 * push or pull to server_plain.c, a piece of an all-reduce or a broadcast to server_pieces.c, and a
 * part of a round to server_rounds.c. The node owns the server, and frees it when the node ends. */
#ifndef PSLITE_COLLECTIVE_SERVER_H
#define PSLITE_COLLECTIVE_SERVER_H

#include "collective/membership.h"
#include "collective/server_request.h"
#include "shards/keeper.h"

/* The most that PSLITE_THREADS allows. A given key always arrives on the same thread. */
#define MAX_SERVER_THREADS 64

/* How many rounds the job has applied, as far as this server knows. */
struct round_count {
  uint64_t total;
  uint64_t latest; /* the id of the latest of them plus one, or 0 */
};

/* The fields are fixed once the server is created. `pieces`, `rounds` and each store have locks. */
struct summing_server {
  pslite_node *node;
  struct keeper *keeper; /* NULL if the server ignores the shard map, as its groups then do */
  int worker_count;
  pslite_aggregate_options options;
  const struct loops *loops;
  struct pieces *pieces;
  struct rounds *rounds;
  struct value_loss loss;
  struct store stores[MAX_SERVER_THREADS];
  struct source source;
  size_t exported_stores; /* belongs to the thread that exports */
};

/* How one kind of request is served. The functions run on the thread that receives the request. */
struct request_ops {
  /* Optional. Runs before the first chunk. */
  void (*begin)(struct summing_server *server, struct chunked_request *chunked);
  void (*chunk)(struct summing_server *server, struct chunked_request *chunked, size_t offset,
                const void *bytes, size_t size);
  /* Runs after the last chunk. It must answer the request and free `chunked`, now or later. */
  void (*arrived)(struct summing_server *server, struct chunked_request *chunked);
  /* Optional. Runs instead of `arrived` if the rest will never come, as `error` explains. The
   * caller frees `chunked`. */
  void (*abandoned)(struct summing_server *server, struct chunked_request *chunked,
                    struct error *error);
};

static inline size_t thread_of(const pslite_request *request) {
  return request->thread % MAX_SERVER_THREADS;
}

/* Whether a request may break off because the job has gone on without this server, which need not
 * know that yet. */
static inline bool may_be_superseded(const struct summing_server *server) {
  return cluster_replicas(server->node->cluster) > 1;
}

/* Whether the sender of a request has chosen this server by the map that the server has now. */
static inline bool is_of_current_map(const struct summing_server *server,
                                     const pslite_request *request) {
  return !server->keeper || keeper_request_epoch(request) == keeper_map(server->keeper)->epoch;
}

/* server_plain.c: the ops serve PSLITE_APPLY_IN_PIECES, and the handler serves whole requests. */
extern const struct request_ops plain_ops;
void plain_handle(void *context, pslite_request *request);

/* server_pieces.c and server_rounds.c. A `create` function returns NULL if there is no memory, and
 * `destroy` accepts NULL. Any thread may call `recheck`, which fails the calls that can no longer
 * complete, and returns to the workers what a new shard map has taken from this server. */
extern const struct request_ops piece_ops, abort_ops, round_ops;
struct pieces *pieces_create(struct summing_server *server);
void pieces_recheck(struct pieces *pieces);
void pieces_destroy(struct pieces *pieces);
struct rounds *rounds_create(struct summing_server *server);
void rounds_recheck(struct rounds *rounds);
void rounds_destroy(struct rounds *rounds);

/* No round opens or ends between these two. The next two functions are called between them, and
 * rounds_fail takes the stores' locks to fail the open round, if there is one. */
void rounds_lock(struct rounds *rounds);
void rounds_unlock(struct rounds *rounds);
struct round_count *rounds_completed(struct rounds *rounds);
void rounds_fail(struct rounds *rounds, const char *message);

/* server_source.c: offers the server's shard operations to its node, which is a server. */
pslite_status source_add(struct summing_server *server, struct error *error);

/* server_source.c: describes a count as the state that belongs to no key. */
void source_describe_count(struct round_count count, struct fields *state);

/* server_update.c: calls the application's `update` with the keys of the open round. The caller
 * holds the locks of the first `store_count` stores. `memory` is reused from call to call. */
pslite_status update_run(struct summing_server *server, size_t store_count, uint64_t round_number,
                         struct mapped_array *memory, struct error *error);

/* server.c: starts a summing server for all-reduces alone. It is for groups that keep their
 * servers. It hosts no tables, and has nothing for a snapshot. `app` may be a reserved one. */
pslite_status summing_server_serve_only_groups(pslite_node *node, uint32_t app,
                                               struct error *error);

#endif
