/* Pushing and pulling. Requests of equal priority from one node to one key reach the handler in
 * the order issued; a higher priority may pass. */
#ifndef PSLITE_WORKER_H
#define PSLITE_WORKER_H

#include "pslite/node.h"
#include "pslite/ticket.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A worker node's handle on one application (a table of keys). Freed with the node. */
typedef struct pslite_worker pslite_worker;

/* Maps a key to a server's rank in [0, server_count). Runs on the thread that issues a request. */
typedef int (*pslite_placement)(void *context, uint64_t key, int server_count);

/* The default placement: a hash, which spreads any set of keys evenly. The same in every release.
 */
PSLITE_API int pslite_place_by_hash(void *context, uint64_t key, int server_count);

/* ps-lite's placement: server r holds the keys from UINT64_MAX / server_count * r. */
PSLITE_API int pslite_place_by_range(void *context, uint64_t key, int server_count);

/* ps-lite's placement of 32-bit keys: server r holds the keys from UINT32_MAX / server_count * r.
 * The last server also holds every wider key. */
PSLITE_API int pslite_place_by_range32(void *context, uint64_t key, int server_count);

typedef struct pslite_worker_options {
  size_t struct_size;
  uint32_t app; /* requests go to the handler that servers set for this number */
  uint32_t flags;
  pslite_placement placement; /* NULL: pslite_place_by_hash */
  void *placement_context;

  /* Optional. Names the type of the values in up to 15 printable characters, such as "float32".
   * If the server names another, requests fail with PSLITE_INVALID and reach no handler. Copied. */
  const char *type;

  /* Optional. Told on a thread of its own when a server is lost, and when a replacement takes its
   * rank. It may issue requests and wait for them. */
  void (*server_changed)(void *context, int rank, pslite_peer_state state);
  void *context;
} pslite_worker_options;

/* `options` may be NULL. In a job with several servers, an application that is placed by hash
 * anywhere in the job can't be placed by range too: the later opening fails with PSLITE_INVALID. To
 * learn that, the call may wait for the scheduler's answer. Placements of your own aren't compared.
 */
PSLITE_API pslite_status pslite_worker_open(pslite_node *node, const pslite_worker_options *options,
                                            pslite_worker **worker);

/* What to send and where the answer goes. The struct itself is copied; the arrays that it points to
 * are the library's until the request completes. Values lie back to back, in the keys' order. */
typedef struct pslite_transfer {
  size_t struct_size;
  const uint64_t *keys; /* any numbers, in any order, repeats allowed */
  size_t key_count;

  /* What a push sends. */
  const void *values;
  size_t values_size;
  const uint64_t *lengths; /* one for each key; NULL: all are values_size / key_count */

  /* Where a pull's answer goes; it may be `values` itself. With `out` NULL and `out_size` 0 the
   * library sizes a buffer: see pslite_get_pulled. */
  void *out;
  size_t out_size;
  /* The length to expect for each key; NULL: all are out_size / key_count. Any other answer fails
   * with PSLITE_WRONG_SIZE. */
  const uint64_t *out_lengths;
  /* In place of `out_lengths`: accept any lengths that fit in `out_size`, and write them here. */
  uint64_t *found_lengths;

  int32_t command;  /* passed to the handler */
  int32_t priority; /* higher goes first */
  uint64_t tag;     /* passed to the handler */
  double deadline;  /* seconds from now, after which it fails with PSLITE_TIMED_OUT; 0: none */
  pslite_callback callback;
  void *context;

  /* `values` and `out` may lie on a GPU. The request waits for the work that is queued on this
   * cudaStream_t now, and at completion the answer is visible to every stream. NULL: the default
   * stream of a GPU's buffer, and no wait for the host's. See also PSLITE_NO_STREAM. */
  void *stream;
} pslite_transfer;

/* These issue a request and return. (Only a caller that is tens of thousands of unsent requests
 * ahead of its servers is held back, and never inside a callback.) If they fail, nothing was sent
 * and no callback runs. `ticket` may be NULL; otherwise release the ticket. A failed pull may have
 * written to part of `out`. */
PSLITE_API pslite_status pslite_push(pslite_worker *worker, const pslite_transfer *transfer,
                                     pslite_ticket **ticket);
PSLITE_API pslite_status pslite_pull(pslite_worker *worker, const pslite_transfer *transfer,
                                     pslite_ticket **ticket);
PSLITE_API pslite_status pslite_push_pull(pslite_worker *worker, const pslite_transfer *transfer,
                                          pslite_ticket **ticket);

/* Waits until none of this worker's requests is in flight, or returns PSLITE_PENDING after
 * `seconds`. Returns, once, the first failure among requests with neither ticket nor callback. */
PSLITE_API pslite_status pslite_wait_all(pslite_worker *worker, double seconds);

/* The answer of a pull that has succeeded. Where the library sized the buffer, `*values` and
 * `*lengths` (one for each key) last as long as the ticket; otherwise they are the caller's own
 * arrays. Any of the three outputs may be NULL. */
PSLITE_API pslite_status pslite_get_pulled(pslite_ticket *ticket, const void **values, size_t *size,
                                           const uint64_t **lengths);

typedef enum pslite_fate {
  PSLITE_FATE_NOT_HANDLED = 0, /* certainly reached no handler there: safe to send again */
  PSLITE_FATE_UNKNOWN = 1,     /* may have reached it, once */
  PSLITE_FATE_HANDLED = 2      /* the handler answered, with values or an error */
} pslite_fate;

/* What became of a completed request's keys at one server. */
PSLITE_API pslite_status pslite_get_fate(pslite_ticket *ticket, int server, pslite_fate *fate);

#ifdef __cplusplus
}
#endif
#endif
