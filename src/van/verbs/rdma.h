/* The RDMA van's structs, and what its files call in each other.
 *
 * Heads travel in SENDs, and the receiver fetches bodies with READs (see wire.h). The links of an
 * endpoint share one completion queue, one receive queue and one slab of message slots, so that
 * only a queue pair is added for each peer. Everything of an endpoint and its links is under the
 * lane's lock, except the atomic fields, which whoever reads the device's events writes. */
#ifndef PSLITE_VAN_VERBS_RDMA_H
#define PSLITE_VAN_VERBS_RDMA_H

#include "base/error.h"
#include "base/list.h"
#include "van/verbs/device.h"
#include "van/verbs/plan.h"
#include "van/verbs/wire.h"

#include <pthread.h>

#define NO_SLOT (-1)
#define NO_EVENT (-1)
#define LINK_BUCKETS 1024

/* In a work request's id: a receive, with its slot. Otherwise the id is a link's work number. */
#define RECEIVE_ID (UINT64_C(1) << 63)

struct rdma_van {
  struct van base;
  const struct settings *settings;
  struct log *log;
  struct memory *memory;
  struct rdma_device device;
  struct rdma_needs needs;
  struct rdma_budget budget;

  atomic_bool device_failed;
  atomic_int silent_drains; /* see await_last_receive */

  pthread_mutex_t lock; /* for the two counts, and the room set aside for the rest */
  size_t endpoint_count;
  size_t link_count;
};

struct rdma_endpoint {
  struct van_endpoint base; /* its `fd` is an epoll of the sources below */
  struct rdma_van *van;
  const struct verbs_calls *verbs;
  const struct cm_calls *cm;
  const struct van_sink *sink;
  void *context;
  struct rdma_plan plan;

  struct ibv_cq *completion_queue;
  struct ibv_srq *receive_queue;
  size_t promised_completions; /* to the receives and the links */
  struct region *messages;     /* the receive slots, then the send slots */
  uint32_t message_key;
  int *free_slots; /* a stack of send slots */
  unsigned free_count;

  /* Completions that rdma_progress_reap has met, and left for `poll`. */
  struct ibv_wc *set_aside;
  size_t set_aside_count, set_aside_capacity;
  int64_t reaped_at;

  struct ibv_comp_channel *completion_channel;
  struct rdma_event_channel *connection_channel;
  struct rdma_cm_id *listeners[MAX_INTERFACES];
  int wake_fd;

  struct list links;
  struct list ready;                       /* links that may have something to tell the sink */
  struct list waiting;                     /* links with a body that the sink has yet to place */
  struct rdma_link *buckets[LINK_BUCKETS]; /* by queue pair number */
  size_t expected_links;
  size_t accepting_count;

  bool notifying;    /* the next completion will raise an event */
  bool sleeping;     /* between `arm` and `poll` */
  bool retry_places; /* something has happened that `waiting` waits for */
  bool short_of_slots;
  bool room_made; /* a `reserve` that failed may now succeed */
  bool warned_of_refusal, warned_of_fault;
  atomic_bool has_device_events;
  atomic_int fatal_event; /* of the completion or receive queue, or NO_EVENT */
  struct failure ruin;    /* why no link can work any more */
};

/* An entry of a link's send queue. */
struct rdma_work {
  char *address;
  uint32_t size;
  uint32_t key;
  uint64_t remote_address; /* of a READ */
  uint32_t remote_key;
  int slot; /* that a SEND holds, or NO_SLOT if it is inline */
  bool reads;
  bool ends_landing;
};

/* The sending half of a link. Work numbers only grow: completed <= posted <= queued. */
struct rdma_outbox {
  struct rdma_work work[FULL_DEPTH];
  uint64_t queued, posted, completed;
  unsigned depth;
  unsigned sends, max_sends; /* in the send queue */
  unsigned reads, max_reads;
  unsigned unsignalled;
  unsigned slots_held;
  bool full; /* `reserve` has failed for want of a place in the send queue */

  /* The message being built, in `small` or in a slot; NULL if there is none. */
  char *message;
  size_t used, capacity;
  int slot;
  _Alignas(8) char small[MAX_INLINE];
};

/* A landing that READs are filling. */
struct rdma_fetch {
  struct van_landing landing;
  size_t requested;
  uint64_t remote_address;
  uint32_t remote_key;
  bool ends_frame;
};

/* The receiving half of a link. Frames are copied here as they come, so that a link whose bodies
 * can't be placed holds no receive slot. Offsets in `bytes`: delivered <= placing <= size. */
struct rdma_inbox {
  char *bytes;
  size_t capacity, size;
  size_t delivered;
  size_t placing; /* the first frame whose body is not wholly placed, or one before it */
  size_t placed;  /* of that frame's body */
  size_t frame_count;
  struct rdma_fetch fetches[VAN_MAX_LANDINGS];
  unsigned opened, filled, closed; /* counts of fetches, which wrap */
};

enum link_state {
  LINK_RESOLVING,   /* the address, then the route */
  LINK_CONNECTING,  /* until the peer accepts */
  LINK_ACCEPTING,   /* until the peer confirms; it has no owner */
  LINK_ESTABLISHED, /* and the sink has yet to hear of it */
  LINK_OPEN,
  LINK_ENDED /* the sink has heard `failed`, or the link is stopped */
};

struct rdma_link {
  struct van_link base;
  struct rdma_endpoint *endpoint;
  void *owner;
  enum link_state state;
  bool incoming;
  struct address_text peer;
  struct rdma_cm_id *id;
  struct ibv_qp *pair;
  size_t message_size; /* the largest that both ends take */
  size_t max_read;
  bool readable; /* the peer may READ */

  /* Once set, nothing more is posted or received; what has arrived is delivered, then this. */
  struct failure fault;
  bool absent;
  atomic_int fatal_event; /* of the queue pair, or NO_EVENT */
  atomic_bool drained;    /* in the error state, the queue pair will take no more receives */

  struct list in_links, in_ready, in_waiting;
  struct rdma_link *next_in_bucket;
  struct rdma_outbox outbox;
  struct rdma_inbox inbox;
};

static inline struct rdma_link *rdma_link_of(struct van_link *link) {
  return CONTAINER_OF(link, struct rdma_link, base);
}

static inline struct rdma_endpoint *rdma_endpoint_of(struct van_endpoint *endpoint) {
  return CONTAINER_OF(endpoint, struct rdma_endpoint, base);
}

static inline char *rdma_slot(const struct rdma_endpoint *endpoint, size_t slot) {
  return endpoint->messages->address + slot * endpoint->plan.slot_size;
}

static inline void rdma_link_make_ready(struct rdma_link *link) {
  if (list_empty(&link->in_ready))
    list_append(&link->endpoint->ready, &link->in_ready);
}

/* ---- van.c ---- */

/* Counts endpoints and links as they come and go, and keeps room for those still expected. */
void rdma_van_account(struct rdma_van *van, int endpoints, int links);

/* ---- endpoint.c ---- */

pslite_status rdma_endpoint_open(struct van *van, const struct van_endpoint_config *config,
                                 struct van_endpoint **opened, struct error *error);
void rdma_endpoint_close(struct van_endpoint *base);

/* Returns 0 or an errno. */
int rdma_endpoint_post_receives(struct rdma_endpoint *endpoint, const unsigned *slots,
                                unsigned count);

/* Makes `fd` readable. From any thread. */
void rdma_endpoint_wake(struct rdma_endpoint *endpoint);

/* Stops watching a source of events that can't be read, and would keep `fd` readable for ever. */
void rdma_endpoint_ignore(struct rdma_endpoint *endpoint, int source);

/* Fails every link, now and to come, with this thread's error message. */
void rdma_endpoint_ruin(struct rdma_endpoint *endpoint);

/* ---- link.c ---- */

/* NULL, with a message, when out of memory. */
struct rdma_link *rdma_link_create(struct rdma_endpoint *endpoint, const struct sockaddr *peer);
pslite_status rdma_link_make_pair(struct rdma_link *link, struct error *error);
struct rdma_link *rdma_link_find(const struct rdma_endpoint *endpoint, uint32_t pair_number);

/* Records why the link has ended, unless that is known already; `poll` reports it. The arguments
 * may include pslite_last_error(). */
void rdma_link_fail(struct rdma_link *link, const char *format, ...) PRINTF_LIKE(2, 3);

/* The same, for a cause that lies on this host. The peer sees only a disconnection, and no request
 * of a listener's fails with the cause, so it is logged, once. */
void rdma_link_fail_here(struct rdma_link *link, const char *format, ...) PRINTF_LIKE(2, 3);
bool rdma_link_stop(struct van_link *base);
bool rdma_link_close(struct van_link *base);

/* Stops and frees a link that has no owner. */
void rdma_link_discard(struct rdma_link *link);

/* ---- connection.c ---- */

pslite_status rdma_connection_listen(struct rdma_endpoint *endpoint, int port, struct error *error);
pslite_status rdma_connection_start(struct van_endpoint *base, const struct van_address *address,
                                    void *owner, struct van_link **started, struct error *error);
void rdma_connection_confirm(struct rdma_link *link);
void rdma_connection_read_events(struct rdma_endpoint *endpoint);

/* ---- outbox.c ---- */

void *rdma_outbox_reserve(struct van_link *base, size_t head_size);
void rdma_outbox_send(struct van_link *base, size_t head_size, const struct span *body);
void rdma_outbox_flush(struct van_link *base);

/* Queues a READ, for which the caller has checked that there is room. */
void rdma_outbox_read(struct rdma_link *link, const struct rdma_work *work);

/* Retires the work up to `number`, which has completed. */
void rdma_outbox_complete(struct rdma_link *link, uint64_t number);

/* Gives back the slots of a link whose queue pair is gone. */
void rdma_outbox_abandon(struct rdma_link *link);

/* ---- inbox.c ---- */

/* Checks and copies a message that has arrived. */
void rdma_inbox_add(struct rdma_link *link, const char *message, size_t size);

/* Gives the sink a bounded number of frames and landings. Returns whether more may be ready. */
bool rdma_inbox_deliver(struct rdma_link *link);

/* Has bodies placed, and starts their READs. Returns whether it placed any. */
bool rdma_inbox_fetch(struct rdma_link *link, bool *deferred);

/* ---- progress.c ---- */

bool rdma_progress_poll(struct van_endpoint *base, bool thorough);
bool rdma_progress_arm(struct van_endpoint *base);

/* Takes in every completion that is in the queue now. Doesn't call the sink. */
void rdma_progress_drain(struct rdma_endpoint *endpoint);

/* Retires the sends and READs that have completed, unless it has just done so. It touches no frame
 * that has arrived, so it may run while the sink is reading one. */
void rdma_progress_reap(struct rdma_endpoint *endpoint);

/* Passes the device's events on to the endpoints and links that they concern. Needs no lock. */
void rdma_progress_read_device_events(struct rdma_van *van);

/* Has a sleeping lane poll, for work that came by no event. */
static inline void rdma_progress_prompt(struct rdma_endpoint *endpoint) {
  if (UNLIKELY(endpoint->sleeping))
    rdma_endpoint_wake(endpoint);
}

#endif
