/* A worker's request: cut into a part for each route that its keys take, and put together again. */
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

struct pslite_worker {
  struct node_part part;
  pslite_node *node;
  pslite_worker_options options; /* without `type` */
  struct wire_type_name type;
  struct route_table table;
  const struct shard_map *shard_map;

  atomic_size_t in_flight;
  atomic_uint waiters; /* for none to be in flight */

  struct spinlock lock; /* of the rest */
  struct free_list unused_requests;
  struct list all_requests;
  struct failure unwatched;
};

struct part {
  struct call call;
  struct request *request;
  int server;
  struct piece values, out; /* where one piece holds them */
  struct task cancelling;
};

/* The issuing thread's until its parts are issued, and then that of the last part to end. */
struct request {
  pslite_ticket ticket;
  pslite_worker *worker;
  pslite_transfer transfer;
  unsigned operation;
  bool is_watched;
  bool uses_gpu; /* any of the last four fields */
  atomic_bool is_cancelled;
  atomic_uint events;       /* under PSLITE_FAIL_TOGETHER */
  atomic_size_t unfinished; /* parts, where there are several */
  struct part *parts;
  size_t part_count;
  struct part only;

  /* Of a request with several parts. */
  struct buffer parts_buffer;
  struct buffer owners; /* for each key, the index of its part */
  struct buffer layout; /* the parts' keys, lengths, pieces and gathered values */
  bool is_assembled;    /* the parts' answers land in buffers of their own */

  /* A pull's outcome; the buffers only where the library sizes them. */
  size_t answer_size;
  struct buffer answer, answer_lengths;

  struct task completing;
  struct free_entry unused;
  struct list entry; /* in the worker's `all_requests` */

  struct gpu_values gpu_values, gpu_out;
  struct stream_wait stream_wait;
  bool gathers_late; /* when the gate opens */
};

/* Whether the issuing thread may not read the values. */
static inline bool request_values_come_late(const struct request *request) {
  return gpu_values_are_used(&request->gpu_values) || stream_wait_is_needed(&request->stream_wait);
}

static inline bool request_sizes_answer(const struct request *request) {
  return (request->operation & PSLITE_PULL) && !request->transfer.out &&
         !request->transfer.out_lengths;
}

static inline bool request_takes_any_lengths(const struct request *request) {
  return request->transfer.found_lengths || request_sizes_answer(request);
}

/* Whether shard_map_first_server alone gives the route of each of the worker's keys. */
static inline bool worker_routes_by_hash_alone(const pslite_worker *worker) {
  return !worker->options.placement && worker->shard_map->epoch == 0 &&
         worker->table.route_count == worker->table.server_count;
}

/* The lengths of values that lie back to back. */
struct lengths {
  const uint64_t *array; /* NULL: all are `each` */
  uint64_t each;
};

static inline struct lengths lengths_of(const uint64_t *array, uint64_t size, size_t count) {
  return (struct lengths){array, array ? 0 : size / count};
}

static inline uint64_t length_at(struct lengths lengths, size_t index) {
  return lengths.array ? lengths.array[index] : lengths.each;
}

/* worker.c: whether this thread is the one on which the worker's own node handles its requests. */
bool worker_blocks_own_handler(const pslite_worker *worker);

/* worker.c: fails if a worker has declared another placement for the application. It may block for
 * an answer from the scheduler. */
pslite_status worker_declare_placement(pslite_node *node, const pslite_worker_options *options,
                                       struct error *error);

/* split.c: makes the parts, and fills in their calls' routes and buffers. */
pslite_status request_split(struct request *request, struct error *error);

/* assemble.c: after every part of a pull has succeeded, puts the answer in the caller's order. */
pslite_status request_assemble(struct request *request, struct error *error);

/* device.c: the first before the split; the others only with `uses_gpu`, in this order. */
pslite_status request_open_gpu(struct request *request, struct error *error);
pslite_status request_check_gpu(struct request *request, struct error *error);
void request_describe_gpu(struct request *request, struct call *call);
pslite_status request_deliver_to_gpu(struct request *request,
                                     struct error *error); /* from `answer` */
void request_close_gpu(struct request *request);

/* request.c */
pslite_status request_issue(pslite_worker *worker, unsigned operation,
                            const pslite_transfer *transfer, pslite_ticket **ticket,
                            struct error *error);
void requests_free(pslite_worker *worker);

#endif
