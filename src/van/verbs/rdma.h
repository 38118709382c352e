/* The structs of the RDMA van. Everything in an endpoint and its links is touched only under the
 * lane's lock. The exceptions are the atomic fields, which are written by whichever thread reads
 * the device's events.
 *
 * Heads travel in SENDs, and the receiver fetches bodies with READs (see wire.h). The links of
 * an endpoint share one completion queue and one slab of message slots. Where the device allows,
 * they share one receive queue too.
 *
 * The files are listed from the top down, and each calls only those after it:
 *
 * - van.c, endpoint.c and progress.c provide the operations and the polling loop.
 * - connection.c makes links. hello.c writes and checks their greetings, ece.c agrees on vendors'
 *   options, and pair.c creates their queue pairs and ends them.
 * - fetch.c starts the READs of bodies, and outbox.c builds messages.
 * - completions.c reads the completion queue for inbox.c, receive_queue.c and send_queue.c.
 * - link.c holds a link's state machine and its failure.
 * - events.c routes the device's events, and budget.c reserves pinned memory.
 * - device.c and interface.c choose and open the device, provider.c knows its quirks, and fork.c
 *   protects registrations. plan.c sizes the queues, and library.c loads rdma-core. */
#ifndef PSLITE_VAN_VERBS_RDMA_H
#define PSLITE_VAN_VERBS_RDMA_H

#include "base/error.h"
#include "base/hash_table.h"
#include "base/list.h"
#include "van/verbs/device.h"
#include "van/verbs/plan.h"
#include "van/verbs/wire.h"

#include <pthread.h>

#define NO_SLOT (-1)
#define NO_EVENT (-1)

_Static_assert(MAX_READS <= VAN_MAX_LANDINGS, "each READ may fill a landing of its own");

/* This bit marks the id of a receive, whose other bits are its slot. Any other work request's id
 * is its work number in its link. */
#define RECEIVE_ID (UINT64_C(1) << 63)

struct rdma_van {
  struct van base;
  const struct settings *settings;
  struct log *log;
  struct memory *memory;
  struct rdma_device device;
  struct rdma_needs needs;
  struct rdma_budget budget;

  atomic_bool has_pinned_existing;
  atomic_bool device_failed;
  atomic_int silent_drains; /* see await_last_receive */
  atomic_uint next_vector;  /* the interrupt for the next completion queue, modulo their number */

  pthread_mutex_t lock; /* guards the two counts; see budget.h */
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
  struct ibv_srq *receive_queue; /* NULL if each link has its own */
  size_t promised_completions;   /* entries that the receives and the links may fill */
  struct region *messages;       /* the receive slots, then the send slots */
  uint32_t message_key;
  int *free_slots; /* a stack of send slots */
  unsigned free_count;
  char **free_blocks; /* a stack of blocks of `plan.link_slots` receive slots */
  unsigned free_block_count;

  const uint8_t *secret; /* the job's, or else `own_secret` */
  uint8_t own_secret[VAN_SECRET_SIZE];
  struct hash_table used_nonces; /* of the requests that have proved the secret */

  /* Completions that rdma_completions_retire_sends has met, and left for `poll`. */
  struct ibv_wc *set_aside;
  size_t set_aside_count, set_aside_capacity;
  int64_t sends_retired_at;

  struct ibv_comp_channel *completion_channel;
  struct rdma_event_channel *connection_channel;
  struct rdma_cm_id *listeners[MAX_INTERFACES];
  int wakeup_fd;

  struct list links;
  struct list ready;               /* links that may have something to tell the sink */
  struct list waiting;             /* links with a body that the sink has yet to place */
  struct hash_table links_by_pair; /* from a queue pair's number to its link */
  bool needs_no_transit;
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
  struct failure failure; /* why no link can work any more */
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
  bool returns_credits; /* it is a credit message, which holds no slot and is not inline */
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
  bool full; /* `reserve` has failed for want of a place in the send queue, or of a credit */

  /* See wire.h. */
  unsigned peer_slots;   /* 0 if the link counts no credits */
  unsigned credits;      /* for messages that are not queued yet */
  unsigned owed_credits; /* for slots that this end has posted again */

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

/* The slots into which a link's messages arrive. They may be those of the shared queue. */
struct rdma_receive_slots {
  char *address;
  uint32_t key;
  struct region *own_slab; /* only for a link beyond those that were planned */
  int refusal;             /* the errno value with which the device refused a slot, or 0 */
};

/* The states of a link, in the order of its life. rdma_link_set_state moves between them. */
enum link_state {
  LINK_RESOLVING,   /* until the address and the route are resolved */
  LINK_CONNECTING,  /* until the peer accepts */
  LINK_ACCEPTING,   /* until the peer confirms; it has no owner */
  LINK_ESTABLISHED, /* connected, but the sink has not been told */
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
  uint64_t nonce; /* of the request for the link */
  struct rdma_receive_slots slots;
  size_t message_size; /* the largest message that both ends accept */
  size_t max_read;
  bool readable; /* the peer may READ */

  /* Once this is set, the link posts and receives nothing more. The frames that have arrived are
   * delivered, and then the sink is told of this failure. */
  struct failure fault;
  bool absent;
  atomic_int fatal_event; /* of the queue pair, or NO_EVENT */
  atomic_bool drained;    /* in the error state, the queue pair will take no more receives */

  struct list in_links, in_ready, in_waiting;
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

#endif
