/* What a lane and a link keep in order to move values that lie on a GPU. Both are made when first
 * needed. Values that a van can reach through GPUDirect are sent like any others; for the rest see
 * send.h, receive.h and ipc.h.
 *
 * Every function in those three and here needs the lane's lock, and breaks the link if it fails. A
 * lane waits for its own copies, but never for the program's work: see stream_wait.h. */
#ifndef PSLITE_TRANSPORT_GPU_LINK_H
#define PSLITE_TRANSPORT_GPU_LINK_H

#include "transport/gpu/values.h"
#include "transport/link/link.h"

#define GPU_MAX_PREFETCHES 8

/* Each direction has a queue of its own, so that their copies overlap. */
enum gpu_flow { FLOW_OUT, FLOW_IN, FLOW_COUNT };

/* Pinned host memory in which incoming bytes wait for their copy to a GPU. */
struct gpu_chunk {
  struct free_entry entry;
  struct region *region;
  struct device_queue *queue; /* of the latest copy from this chunk, or NULL */
  uint64_t copy;
};

struct gpu_lane {
  struct device_queue *queues[MAX_DEVICES][FLOW_COUNT];
  struct free_list chunks;          /* the longest unused first */
  struct region *staging[MAX_VANS]; /* for the vans that have no transit slab */
};

/* send.c owns this: the next bodies of one message, on their way to the endpoint's staging room. */
struct gpu_sender {
  struct outgoing *message;
  struct device_queue *queue;
  struct cursor values;
  uint64_t next; /* the offset in the values that follows the last of those bodies */
  size_t size;   /* of those bodies together */
  unsigned made, used;
  struct prefetch {
    struct piece staged;
    uint64_t copy;
  } ring[GPU_MAX_PREFETCHES];
};

/* receive.c owns this. */
struct gpu_receiver {
  struct device_queue *queue;
  uint64_t copy; /* the latest in that queue */
  /* The message of a body that is being copied from the peer's own memory, or NULL. That body's
   * frame is settled only when the copy has ended. */
  const struct incoming *lender;
  struct frame_debt debt;
  struct timer timer;
};

/* ipc.c owns this. */
struct gpu_ipc {
  struct outgoing *offered; /* until the peer's verdict */
  bool offer_had_handle;
  unsigned declines; /* in a row */
  int64_t resume_at; /* no offer is made before this, after a failure */
  bool peer_needs_handles;
  bool owes_verdict;
  enum wire_verdict verdict;
};

struct gpu_link {
  struct link *link;
  struct gpu_sender sender;
  struct gpu_receiver receiver;
  struct gpu_ipc ipc;
};

/* Both return NULL after a failure. */
struct gpu_link *gpu_link_of(struct link *link);
struct device_queue *gpu_link_queue(struct link *link, int device, enum gpu_flow flow);

/* Returns true if `status` is PSLITE_OK, and otherwise breaks the link. */
bool gpu_link_check(struct link *link, pslite_status status, const struct error *error);

/* Blocks until a copy has ended. Returns false after a failure. */
bool gpu_link_await(struct link *link, struct device_queue *queue, uint64_t copy);

/* Pins a slab, which makes copies between it and a GPU fast. A refusal is only a warning. */
void gpu_link_pin(struct link *link, struct region *slab, int device);

/* NULL is allowed. */
void gpu_lane_destroy(struct gpu_lane *lane);

#endif
