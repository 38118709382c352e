/* How a link moves values that lie on a GPU. Everything here needs the lane's lock, and a failure
 * breaks the link. The lane waits for its own copies, never for the program's work: see gate.h.
 *
 * device_send.c stages outgoing values, device_receive.c delivers incoming ones, device_ipc.c has a
 * peer on this host fetch them, and device_link.c keeps what those share. Values in a region go
 * like any others. */
#ifndef PSLITE_TRANSPORT_DEVICE_LINK_H
#define PSLITE_TRANSPORT_DEVICE_LINK_H

#include "transport/device_values.h"
#include "transport/link.h"

#define MAX_PREFETCHES 8

/* Copies in the two directions overlap. */
enum device_flow { FLOW_OUT, FLOW_IN, FLOW_COUNT };

/* Pinned memory in which bytes wait for their copy to a GPU. */
struct device_chunk {
  struct list entry;
  struct region *region;
  struct device_queue *queue; /* of the latest copy from it, or NULL */
  uint64_t copy;
};

/* Both are made when first needed. */
struct device_lane {
  struct device_queue *queues[MAX_DEVICES][FLOW_COUNT];
  struct list chunks; /* that no van is filling, the longest unused first */
  unsigned chunk_count;
  struct region *stages[MAX_VANS]; /* for vans with no transit slab */
};

struct device_link {
  struct link *link;

  /* The next bodies of one message, on their way into the port's `out`. */
  struct {
    struct outgoing *message;
    struct device_queue *queue;
    struct cursor values;
    uint64_t next; /* the offset in the values after the last of them */
    size_t size;
    unsigned made, used;
    struct prefetch {
      char *staged;
      size_t size;
      uint64_t copy;
    } ring[MAX_PREFETCHES];
  } out;

  /* The copies of what has arrived. A lent body is settled only once it has been read. */
  struct {
    struct device_queue *queue;
    uint64_t copy; /* the latest */
    const struct incoming *lender;
    uint32_t cost;
    bool answer;
    struct timer timer;
  } in;

  struct {
    struct outgoing *offered; /* until the verdict */
    bool had_handle;
    unsigned declines; /* in a row */
    int64_t resume_at; /* after a failure */
    bool peer_needs_handles;
    bool owes_verdict;
    enum wire_verdict verdict;
    struct timer sweep;
  } ipc;
};

/* ---- device_link.c ---- */

/* Each is NULL after a failure. */
struct device_link *device_link_of(struct link *link);
struct device_queue *device_link_queue(struct link *link, int device, enum device_flow flow);

/* Breaks the link, with this thread's message, unless `status` is PSLITE_OK. Returns which. */
bool device_link_survives(struct link *link, pslite_status status);

/* Makes copies to and from a slab fast, if it can. */
void device_link_pin(struct link *link, struct region *slab, int device);

/* After the van's stop, if the link has `device`: no copy is under way on return. */
void device_link_end(struct link *link);
void device_lane_destroy(struct lane *lane);

/* ---- device_send.c ---- */

/* As body_choose, for the values from `offset` in them. A chosen body is filled already, and stays
 * this module's until device_send_commit. */
void device_send_choose(struct link *link, struct outgoing *message, uint64_t offset,
                        struct sent_body *body, struct span *span, bool *go_inline);
void device_send_commit(struct link *link);

/* Fills a head with the next `size` bytes of the values. */
bool device_send_inline(struct link *link, struct outgoing *message, char *to, size_t size);

/* Ends the copies of bodies that have not been sent. */
void device_send_discard(struct link *link);

/* ---- device_receive.c ---- */

/* Copies bytes of the frame being delivered to `offset` in the message's values. */
void device_receive_bytes(struct link *link, struct incoming *message, uint64_t offset,
                          const char *bytes, size_t size, bool is_body);

/* For a van without a reach: gives a landing a chunk, on its way to `target`. */
bool device_receive_place(struct link *link, struct landing *landing, struct piece target);
void device_receive_landed(struct link *link, const struct landing *landing);
void device_receive_release(struct lane *lane, struct device_chunk *chunk);

/* Before a body of `message` is delivered, since bodies are taken in order. */
void device_receive_next(struct link *link, const struct incoming *message);

/* Waits for the copies of what has arrived. */
void device_receive_drain(struct link *link);

/* The same for a whole message, which the GPU can then see. */
void device_receive_finish(struct link *link, const struct incoming *message);

/* ---- device_ipc.c ---- */

/* Whether the values from `offset` in them are to be offered to the peer, rather than sent. */
bool device_ipc_is_due(struct link *link, struct outgoing *message, uint64_t offset);

/* Takes such a message a step further. */
enum progress device_ipc_send(struct link *link, struct outgoing *message);

/* False if the van is full. */
bool device_ipc_send_verdict(struct link *link);

/* An OFFER, a VERDICT or a FETCHED. Returns a message that it has advanced, or NULL. */
struct incoming *device_ipc_receive(struct link *link, const struct van_frame *from,
                                    const struct wire_head *head);

void device_ipc_end(struct link *link);

#endif
