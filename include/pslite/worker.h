/* A worker pushes values to the servers and pulls values from them.
 *
 * Requests of equal priority from one node to one key reach the server's handler in the order in
 * which they were issued. A request of higher priority may overtake earlier ones. */
#ifndef PSLITE_WORKER_H
#define PSLITE_WORKER_H

#include "pslite/node.h"
#include "pslite/ticket.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A worker node's handle on one application. An application is one table of keys, identified by a
 * number. The handle is freed with the node. */
typedef struct pslite_worker pslite_worker;

/* A placement chooses the server of a key. It returns a rank from 0 to server_count - 1. It runs on
 * the thread that issues the request. `server_count` is the number of servers that the job started
 * with. If that was 1, the keys follow their shards to servers that join, whatever the placement
 * is. */
typedef int (*pslite_placement)(void *context, uint64_t key, int server_count);

/* The default placement. It hashes the key, so that any set of keys is spread evenly over the
 * servers. Every release uses the same hash. */
PSLITE_API int pslite_place_by_hash(void *context, uint64_t key, int server_count);

/* The placement that ps-lite uses, which divides the keys into equal ranges. The range of server r
 * starts at `UINT64_MAX / server_count * r`. */
PSLITE_API int pslite_place_by_range(void *context, uint64_t key, int server_count);

/* The placement that ps-lite uses for 32-bit keys, which divides those keys into equal ranges. The
 * range of server r starts at `UINT32_MAX / server_count * r`. The last server also holds every key
 * that needs more than 32 bits. */
PSLITE_API int pslite_place_by_range32(void *context, uint64_t key, int server_count);

typedef struct pslite_worker_options {
  size_t struct_size;
  uint32_t app; /* requests go to the handler that each server has set for this number */
  uint32_t flags;
  pslite_placement placement; /* NULL means pslite_place_by_hash */
  void *placement_context;

  /* Optional. The name of the values' type, such as "float32", in up to 15 printable characters. If
   * the server names another type, requests fail with PSLITE_INVALID and reach no handler. The
   * library copies the name. */
  const char *type;

  /* Optional. Called when a server is lost, and again when a replacement takes that server's rank.
   * It runs on a separate thread of the library, and may issue requests and wait for them. */
  void (*server_changed)(void *context, int rank, pslite_peer_state state);
  void *context;
} pslite_worker_options;

/* Opens a handle through which this node pushes to and pulls from one application. `options` may be
 * NULL.
 *
 * In a job with several servers, an application can't be placed by hash in one handle and by range
 * in another, even on different nodes. The handle that is opened later fails with PSLITE_INVALID.
 * To check this, the function may block until the scheduler answers. The library doesn't compare
 * placements that you write yourself.
 *
 * Only keys that are placed by hash can follow shards that move. So in a job that started with
 * several servers, any other placement fails with PSLITE_INVALID if the job has replicas or its
 * servers have changed. If it is opened first, no server can join or be drained. */
PSLITE_API pslite_status pslite_worker_open(pslite_node *node, const pslite_worker_options *options,
                                            pslite_worker **worker);

/* A transfer describes one request: what to send, and where to put the answer. The library copies
 * the struct. The arrays that the struct points to belong to the library until the request
 * completes. The values lie one after another without gaps, in the order of the keys. */
typedef struct pslite_transfer {
  size_t struct_size;
  const uint64_t *keys; /* any numbers in any order; a key may appear more than once */
  size_t key_count;

  /* The values that a push sends. */
  const void *values;
  size_t values_size;
  /* The length of each key's value. NULL means that each is values_size / key_count. */
  const uint64_t *lengths;

  /* The buffer that receives a pull's answer. It may be the same buffer as `values`. If `out` is
   * NULL and `out_size` is 0, the library allocates the buffer; see pslite_get_pulled. */
  void *out;
  size_t out_size;
  /* The length that each key's answer must have. NULL means that each is out_size / key_count. An
   * answer with other lengths fails with PSLITE_WRONG_SIZE. */
  const uint64_t *out_lengths;
  /* Set this instead of `out_lengths` if you don't know the lengths. The pull then accepts any
   * lengths that fit in `out_size`, and writes them to this array. */
  uint64_t *found_lengths;

  int32_t command;  /* passed to the handler */
  int32_t priority; /* a request with a higher number is sent first */
  uint64_t tag;     /* passed to the handler */
  /* The request fails with PSLITE_TIMED_OUT after this many seconds. 0 means no deadline. */
  double deadline;
  pslite_callback callback;
  void *context;

  /* A cudaStream_t or hipStream_t, since `values` and `out` may be in GPU memory. The request waits
   * for the work that is on this stream when the request is issued. When the request completes,
   * every stream can see the answer. With NULL, a GPU buffer waits for the default stream and a
   * host buffer waits for nothing. See also PSLITE_NO_STREAM. */
  void *stream;
} pslite_transfer;

/* Each of these functions issues a request, and returns without waiting for the answer. A push
 * sends `values`, a pull fills `out`, and a push-pull does both. The functions block only if the
 * caller already has tens of thousands of unsent requests, and never inside a callback.
 *
 * If the function fails, nothing was sent and no callback runs. `ticket` may be NULL. If it is not,
 * the caller must release the ticket. A pull that fails later may have written to part of `out`. */
PSLITE_API pslite_status pslite_push(pslite_worker *worker, const pslite_transfer *transfer,
                                     pslite_ticket **ticket);
PSLITE_API pslite_status pslite_pull(pslite_worker *worker, const pslite_transfer *transfer,
                                     pslite_ticket **ticket);
PSLITE_API pslite_status pslite_push_pull(pslite_worker *worker, const pslite_transfer *transfer,
                                          pslite_ticket **ticket);

/* Blocks until none of this worker's requests is in flight. Returns PSLITE_PENDING if `seconds`
 * pass first. If requests without a ticket or a callback have failed, the function returns the
 * first of those failures, and reports it only once. */
PSLITE_API pslite_status pslite_wait_all(pslite_worker *worker, double seconds);

/* Gives the answer of a pull that has succeeded. `*lengths` has one entry for each key. If the
 * library allocated the buffer, `*values` and `*lengths` are valid as long as the ticket is.
 * Otherwise they point to the caller's own arrays. Any of the three outputs may be NULL. */
PSLITE_API pslite_status pslite_get_pulled(pslite_ticket *ticket, const void **values, size_t *size,
                                           const uint64_t **lengths);

/* A request's fate at a server tells whether that server's handler has seen the request. */
typedef enum pslite_fate {
  PSLITE_FATE_NOT_HANDLED = 0, /* no handler saw the request, so it is safe to send again */
  PSLITE_FATE_UNKNOWN = 1,     /* the handler may have seen the request, but at most once */
  PSLITE_FATE_HANDLED = 2      /* the handler answered, with values or with an error */
} pslite_fate;

/* Gives the fate of a completed request at the server with the rank `server`. If shards have moved
 * meanwhile, it is the fate of the keys that the request first had for that server. */
PSLITE_API pslite_status pslite_get_fate(pslite_ticket *ticket, int server, pslite_fate *fate);

#ifdef __cplusplus
}
#endif
#endif
