/* A worker or a guest publishes a set of tensors under a name, and other nodes fetch that set. Each
 * publish makes a new version. A fetch gets one whole version, and never a mixture of two. Every
 * server calls pslite_aggregate, which also holds the versions. */
#ifndef PSLITE_PUBLISH_H
#define PSLITE_PUBLISH_H

#include "pslite/node.h"
#include "pslite/ticket.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One contiguous tensor, in host or GPU memory. The library doesn't interpret its type or its
 * shape, but a fetch compares both with those that were published. Tensors that have the same
 * address and size are tied, and their bytes travel once. */
typedef struct pslite_tensor {
  const char *name; /* differs from the names of the other tensors in its set */
  const char *type; /* any text, such as "float32" */
  const int64_t *shape;
  size_t dimension_count; /* the length of `shape`; 0 for a scalar */
  void *address;
  size_t size;
  /* A CUDA or HIP stream, as in pslite_transfer. The call waits for the work that is on this stream
   * when the call is made. */
  void *stream;
} pslite_tensor;

/* Describes one publish. The library copies everything except the tensors' bytes, which must not
 * change until the call completes. */
typedef struct pslite_publish_options {
  size_t struct_size;
  const char *name; /* 1 to 255 bytes */
  const pslite_tensor *tensors;
  size_t tensor_count;
  uint64_t *version; /* optional; receives the new version's number if the call succeeds */
  /* The call fails with PSLITE_TIMED_OUT after this many seconds. The time that it waits behind
   * this node's earlier publishes of the name is not counted. 0 means no deadline. */
  double deadline;
  pslite_callback callback;
  void *context;
} pslite_publish_options;

/* Makes the tensors the newest version of the name. The versions of a name are numbered 1, 2, 3 and
 * so on, except that the numbers may jump forwards after a server has been replaced. Several nodes
 * may publish one name. One node's publishes of a name take effect in the order of their calls.
 *
 * A publish that is cancelled leaves the previous version in place. So does one that fails, unless
 * its message says that the version may have been published. It fails with PSLITE_LIMIT if the
 * version would pass a server's memory limit.
 *
 * The function returns without waiting for the servers. If it fails, nothing was sent and no
 * callback runs. `ticket` may be NULL only if there is a callback. If it is not NULL, the caller
 * must release the ticket. */
PSLITE_API pslite_status pslite_publish(pslite_node *node, const pslite_publish_options *options,
                                        pslite_ticket **ticket);

/* Describes one fetch. The library copies everything except the bytes of `out`, which belong to the
 * library until the call completes. */
typedef struct pslite_fetch_options {
  size_t struct_size;
  const char *name;
  /* The tensors that receive the version, in any order. Unless they have the version's names,
   * types, shapes and sizes, the call fails with PSLITE_WRONG_SIZE and writes nothing. */
  const pslite_tensor *out;
  size_t out_count;
  /* Set these two instead of `out` to have the library allocate. If the call succeeds, they receive
   * an array of tensors in host memory, in the publisher's order. One call of free() on the array
   * frees the tensors too. */
  pslite_tensor **allocated;
  size_t *allocated_count;
  uint64_t newer_than; /* the call waits for a version with a higher number; 0 accepts any */
  uint64_t *version;   /* optional; receives the version's number if the call succeeds */
  double deadline;     /* in seconds, including the wait for a version; 0 means none */
  pslite_callback callback;
  void *context;
} pslite_fetch_options;

/* Fetches the newest version of the name. The servers keep that version until the call completes,
 * even if newer ones are published meanwhile. A fetch that is cancelled or fails may have written
 * to a part of `out`. The function returns, and treats `ticket`, as pslite_publish does.
 *
 * If the newest version was lost with a replaced server, the call waits for the next version. A
 * wait fails when every worker that is not waiting for the name too has ended, and the name's
 * latest publisher has ended. The status is then PSLITE_PEER_LOST if a worker was lost, and
 * otherwise PSLITE_FINISHED. */
PSLITE_API pslite_status pslite_fetch(pslite_node *node, const pslite_fetch_options *options,
                                      pslite_ticket **ticket);

/* From now on, each fetch of this node that waits for a version fails with PSLITE_FINISHED. Fetches
 * that have found their version continue. pslite_finish does this too, so call this function only
 * if you must wait for the callbacks of your fetches before you finish. */
PSLITE_API pslite_status pslite_stop_awaiting_versions(pslite_node *node);

#ifdef __cplusplus
}
#endif
#endif
