/* The worker's side of pushes and pulls. A request takes these steps:
 *   1. worker.c checks the arguments of the public call.
 *   2. split.c divides the keys into parts, one for each route that they take. A route leads to one
 *      thread of one server (see transport/client/route.h).
 *   3. request.c issues a call for each part (see transport/client/call.h).
 *   4. When the last call has ended, assemble.c joins the answers of a pull, and request.c
 *      completes the ticket.
 * gpu.c adds what GPU buffers and streams need. server.c has the public calls of the other side. */
#ifndef PSLITE_KV_WORKER_H
#define PSLITE_KV_WORKER_H

#include "base/error.h"
#include "node/node.h"
#include "node/ticket.h"
#include "pslite/compose.h"
#include "pslite/server.h"
#include "transport/client/call.h"
#include "transport/client/client.h"
#include "transport/gpu/stream_wait.h"
#include "transport/gpu/values.h"

/* The node owns the worker, and frees it when the node ends. Any thread may use it. */
struct pslite_worker {
  struct node_part part;
  pslite_node *node;
  pslite_worker_options options; /* its `type` is NULL, because the next field has a copy */
  struct wire_type_name type;
  struct routing routing;
  bool is_placed_by_program; /* and not by a layer of the library */
  const struct client_view *view;

  atomic_size_t in_flight; /* how many requests have not completed */
  atomic_uint waiters;     /* how many threads wait for `in_flight` to reach 0 */

  /* A callback that issues the next request needs no atomic operation for these two. Only the
   * callbacks of `only_loop` use them. */
  struct loop *only_loop; /* NULL if the node has several lanes */
  struct request *spare_request;
  bool has_spare_count; /* the request that is completing may pass on its place in `in_flight` */

  struct spinlock lock; /* guards the rest */
  struct free_list unused_requests;
  struct list all_requests;
  struct failure unreported_failure; /* the first of a request that has no ticket or callback */
};

/* The keys of a request that take one route, and the call that carries them. */
struct part {
  struct call call;
  struct request *request;
  int server;
  struct piece values, out; /* the part's buffers, unless they need a list of several pieces */
  struct task cancel_task;
};

/* One push, pull or push-pull. The issuing thread owns it until its parts are issued. The thread
 * on which the last part ends then owns it. The worker reuses the struct for later requests. */
struct request {
  pslite_ticket ticket;
  pslite_worker *worker;
  const struct shard_map *map; /* the request is divided by these two */
  const struct route_table *table;
  pslite_transfer transfer;
  unsigned operation;
  bool has_ticket_or_callback;
  bool uses_gpu; /* one of the last four fields is in use */
  atomic_bool is_cancelled;
  atomic_uint events;       /* see note_event in request.c */
  atomic_size_t unfinished; /* how many parts have not ended, if there are several */
  struct part *parts;       /* points to `only_part`, or into `parts_buffer` */
  size_t part_count;
  struct part only_part;

  /* These are used if the request has several parts. */
  struct buffer parts_buffer;
  struct buffer key_parts; /* for each key, the index of its part as a uint32_t */
  struct buffer layout;    /* the parts' keys, lengths, pieces and gathered values */
  bool needs_assembly;     /* each part's answer arrives in a buffer of its own, not in `out` */

  /* The result of a pull. The buffers are kept only if the library allocates the answer. */
  size_t answer_size;
  struct buffer answer, answer_lengths;

  struct task completion_task;
  struct free_entry unused;
  struct list entry; /* in the worker's `all_requests` */

  struct gpu_values gpu_values, gpu_out;
  struct stream_wait stream_wait;
  bool defers_gather; /* the values are copied to the parts only when `stream_wait` ends */
};

/* Whether the issuing thread may not read the values, because they are on a GPU or because a stream
 * has yet to write them. */
static inline bool request_defers_values(const struct request *request) {
  return gpu_values_are_used(&request->gpu_values) || stream_wait_is_needed(&request->stream_wait);
}

/* Whether the request is a pull without `out`, whose answer the library must allocate. */
static inline bool request_allocates_answer(const struct request *request) {
  return (request->operation & PSLITE_PULL) && !request->transfer.out &&
         !request->transfer.out_lengths;
}

/* Whether the servers, and not the caller, decide the lengths of the pulled values. */
static inline bool request_takes_any_lengths(const struct request *request) {
  return request->transfer.found_lengths || request_allocates_answer(request);
}

/* Whether the index of each key's route is the rank that owns the key's shard by its hash. */
static inline bool request_routes_by_hash_alone(const struct request *request) {
  const pslite_worker *worker = request->worker;
  return (worker->routing.kind == ROUTING_BY_KEY || worker->routing.divides_by_key) &&
         !worker->options.placement && request->table->route_count == request->table->server_count;
}

/* The map by which the worker's node routes now. It may lag behind the cluster's. */
static inline const struct shard_map *worker_map(const pslite_worker *worker) {
  return worker->view->map;
}

/* What the issuer says about a request of a ROUTING_TO_OWNER worker. The last three are zero unless
 * servers must recognise a repeat. They go on the wire as they are, in every part. An issuer that
 * shares the client's identity takes them from transport/client/sequence.h. */
struct routed_request {
  uint64_t epoch; /* of the worker_map by which it chose the ranks */
  uint64_t sequence, settled;
  bool is_repeated;
  const struct shard_map *map; /* of that epoch, if the worker's routing has `divides_by_key` */
};

/* worker.c: does what pslite_push, pslite_pull or pslite_push_pull does, with their checks, for a
 * ROUTING_TO_OWNER worker. */
pslite_status worker_check_and_issue(pslite_worker *worker, unsigned operation,
                                     const pslite_transfer *transfer,
                                     const struct routed_request *routed, pslite_ticket **ticket,
                                     struct error *error);

/* worker.c: does what pslite_worker_open does, but takes a reserved application too. */
pslite_status worker_open(pslite_node *node, const pslite_worker_options *options,
                          pslite_worker **opened, struct error *error);

/* worker.c: opens a worker for a layer of the library. It declares no placement, and never blocks.
 * With ROUTING_TO_RANK and ROUTING_TO_OWNER, the options' placement gives the rank of a key. It is
 * told the initial number of servers, but may return any rank that the cluster has. NULL stands for
 * worker_place_by_rank. ROUTING_BY_SHARD ignores the placement. */
pslite_status worker_open_routed(pslite_node *node, const pslite_worker_options *options,
                                 struct routing routing, pslite_worker **opened,
                                 struct error *error);

/* worker.c: whether the calling thread is the one on which the worker's own node handles the
 * application's requests. A wait there for such a request would never end. */
bool worker_blocks_own_handler(const pslite_worker *worker);

/* worker.c: fails if any worker has declared another placement for the application, or if the
 * placement cannot follow shards that move. It may block for an answer from the scheduler. */
pslite_status worker_declare_placement(pslite_node *node, const pslite_worker_options *options,
                                       struct error *error);

/* worker.c: makes a handle from options that have been checked. It declares no placement, and so
 * never waits for the scheduler. Its routing is ROUTING_TO_RANK if the placement is
 * worker_place_by_rank, or if it is not the hash and the job started with several servers.
 * Otherwise it is ROUTING_BY_KEY. */
pslite_status worker_create(pslite_node *node, const pslite_worker_options *options,
                            struct wire_type_name type, pslite_worker **opened,
                            struct error *error);

/* worker.c: the placement of this node's first handle on the application, or on its group. Returns
 * NULL if there is none. It ignores handles whose keys the library places. worker_place_by_rank
 * sends key r to server r. */
pslite_placement worker_find_placement(pslite_node *node, uint32_t app);
int worker_place_by_rank(void *context, uint64_t key, int server_count);

/* request.c: starts a request whose transfer has been checked. If it fails, nothing was sent. */
pslite_status request_issue(pslite_worker *worker, unsigned operation,
                            const pslite_transfer *transfer, pslite_ticket **ticket,
                            struct error *error);

/* request.c: the same for a ROUTING_TO_OWNER worker. Without `routed`, such a worker's requests
 * have the epoch of worker_map. */
pslite_status worker_issue_routed(pslite_worker *worker, unsigned operation,
                                  const pslite_transfer *transfer, struct routed_request routed,
                                  pslite_ticket **ticket, struct error *error);

/* request.c: frees all of the worker's requests, when its node ends. */
void requests_free(pslite_worker *worker);

/* split.c: makes the parts, and fills in the routes and buffers of their calls. */
pslite_status request_split(struct request *request, struct error *error);

/* assemble.c: puts the answer in the caller's order, after every part of a pull has succeeded. */
pslite_status request_assemble(struct request *request, struct error *error);

/* gpu.c: request_open_gpu runs before the split, and sets `uses_gpu`. The others run only if that
 * is set, in this order. request_deliver_to_gpu copies an assembled `answer` to `out`. */
pslite_status request_open_gpu(struct request *request, struct error *error);
pslite_status request_check_gpu(struct request *request, struct error *error);
void request_describe_gpu(struct request *request, struct call *call);
pslite_status request_deliver_to_gpu(struct request *request, struct error *error);
void request_close_gpu(struct request *request);

#endif
