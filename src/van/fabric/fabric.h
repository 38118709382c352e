/* The fabric van, over libfabric's reliable datagrams. This header has the structs that its files
 * share. An endpoint and its links are used under their lane's lock.
 *
 * All links of an endpoint share one set of the provider's queues. libfabric gives those no
 * connections, no event for a peer's death, and no way to end the transfers of one peer. So each
 * link also has a TCP connection, for notices. fence.h explains how a link stops.
 *
 * From the lowest file to the highest:
 *   library, aborts, provider, domain           libfabric itself
 *   tcp_sockets, queues                         a libfabric endpoint, and closing it safely
 *   link, notices, operations                   a link's life, its socket, and the posted work
 *   inbox, fetch, outbox                        frames and bodies
 *   completions, connection, fence              what the provider and the peers report
 *   slabs, progress, van                        opening, polling, and the table of operations */
#ifndef PSLITE_VAN_FABRIC_FABRIC_H
#define PSLITE_VAN_FABRIC_FABRIC_H

#include "base/clock.h"
#include "base/hash_table.h"
#include "base/list.h"
#include "van/fabric/queues.h"

/* How long the van waits for a peer's help before it does without. */
#define FABRIC_PEER_WAIT (100 * MILLISECOND)

struct fabric_van {
  struct van base;
  struct van_config config;
  struct fabric_domain domain;
  size_t pinned_share, pool_share; /* the most that one endpoint may take, or SIZE_MAX */
  atomic_uint endpoint_count;
};

/* A part of a stream, in ordinary memory. */
struct fabric_buffer {
  char *bytes;
  size_t capacity;
  uint64_t start; /* the offset in the stream of bytes[0] */
};

/* The offsets are in this end's stream: consumed <= posted <= end. */
struct fabric_outbox {
  struct fabric_buffer buffer; /* keeps the bytes from `consumed` on, to send them again */
  uint64_t consumed, posted, end;
  uint64_t last_body; /* where the last frame with a body ends */
  unsigned sends;     /* in flight */
  bool is_header_due; /* a message must go even if it has no bytes */
};

/* One landing, and the READ that fills it. */
struct fabric_fetch {
  struct van_landing landing;
  uint64_t address, key;
  enum { FETCH_DUE, FETCH_POSTED, FETCH_FILLED } state;
  bool ends_frame;
};

/* The offsets are in the peer's stream: reported <= consumed <= placing <= checked <= received <=
 * furthest. */
struct fabric_inbox {
  struct fabric_buffer buffer;
  uint64_t reported; /* the peer has been sent this value of `consumed` */
  uint64_t consumed; /* the frames before it have been delivered */
  uint64_t placing;  /* the frames before it have landings for their whole bodies */
  uint64_t checked;  /* the frames before it are whole and valid */
  uint64_t received; /* no byte before it is missing */
  uint64_t furthest;
  uint64_t *early;   /* a ring with a bit for each 8 bytes that came beyond `received`, or NULL */
  int64_t gap_since; /* when bytes were first seen to be missing at `received`, or 0 */
  size_t placed;     /* of the body at `placing` */
  struct fabric_fetch fetches[VAN_MAX_LANDINGS];
  unsigned opened, closed; /* count the fetches */
  unsigned reads;          /* in flight */
};

enum fabric_link_state {
  FABRIC_DIALING,  /* the socket is connecting */
  FABRIC_GREETING, /* awaits the peer's hello */
  FABRIC_PROBING,  /* awaits the peer's first message, which shows that the fabric reaches it */
  FABRIC_REACHED,  /* the sink has yet to hear `connected` */
  FABRIC_OPEN,
  FABRIC_FAILED, /* the sink has heard `failed` */
  FABRIC_STOPPING,
  FABRIC_STOPPED
};

/* Where the peer is in renewing its queues. The link posts only while the peer is steady. */
enum fabric_peer_state {
  PEER_STEADY,
  PEER_RENEWING, /* it awaits NOTICE_PAUSED */
  PEER_PAUSED,
  PEER_RENEWED /* READs from its old queues are still in flight */
};

struct fabric_link {
  struct van_link base;
  struct fabric_endpoint *endpoint;
  void *owner;
  enum fabric_link_state state;
  bool is_incoming;
  bool is_waiting;   /* it needs another turn even if nothing arrives for it */
  bool has_retried;  /* it has posted at the start of this turn */
  bool has_reported; /* the sink got something in the last turn, so there may be more */
  struct list in_links, in_active;
  uint64_t token;

  int socket; /* -1 once it has ended */
  struct fabric_notice notice;
  size_t notice_size; /* how much of `notice` has arrived */
  int64_t alive_sent_at;

  struct {
    struct address_text text;
    enum fabric_peer_state state;
    uint8_t name[FABRIC_NAME_CAPACITY];
    fi_addr_t address;
    uint64_t token;
    size_t slot_size;
    uint64_t last_posted; /* from its NOTICE_END */
    bool is_done;         /* it cannot read this node's memory through this link any more */
    bool owes_pause;      /* it has not answered this end's NOTICE_RENEWING */
  } peer;

  struct fabric_outbox outbox;
  struct fabric_inbox inbox;

  /* An operation has failed. That ends the link, unless the peer turns out to be renewing. */
  const char *failed_call;
  int failed_result;

  struct failure fault; /* once it is set, the link posts nothing */
  bool is_absent;
  bool has_said_done;
  bool has_lost_read; /* a READ has ended here that the peer's queues may still be serving */
  int64_t deadline;   /* of the wait that the link is in, after a fault or while PEER_RENEWED */
};

enum fabric_operation_kind { OPERATION_RECEIVE, OPERATION_SEND, OPERATION_READ, OPERATION_KINDS };

struct fabric_operation {
  struct fi_context2 context; /* the provider's */
  enum fabric_operation_kind kind;
  struct fabric_operation *next; /* in the list of free or of completed operations */
  char *slot;                    /* of a receive or a send */
  struct fabric_link *link;      /* of a send or a READ in flight; NULL for an abandoned send */
  struct fabric_fetch *fetch;    /* of a READ */
  size_t size;                   /* of a completed receive */
  int error;                     /* of a completed operation, or 0 */
};

struct fabric_endpoint {
  struct van_endpoint base;
  struct fabric_van *van;
  struct fabric_domain *domain;
  const struct van_sink *sink;
  void *context;
  uint8_t own_secret[VAN_SECRET_SIZE];
  const uint8_t *secret;

  struct fabric_queues queues;
  size_t packets;
  struct region *messages; /* the slots */
  size_t slot_size;
  struct fabric_operation *operations;
  size_t operation_count;
  struct {
    struct fabric_operation *first_free;
    unsigned free, total;
  } kinds[OPERATION_KINDS];
  struct fabric_operation *first_completed, *last_completed;
  unsigned abandoned_sends;
  int64_t abandoned_at;
  bool is_asked_to_renew;
  int64_t renew_by; /* 0 unless the queues are about to be renewed */

  struct list links;
  struct list active; /* the links that get a turn in each poll */
  struct hash_table links_by_token;

  int events; /* an epoll set of the descriptors below, the sockets, and the queues' wait_fd */
  int listener, timer;
  int64_t accepting_paused_at; /* or 0 */
  bool has_warned_of_accepting, has_logged_event;
  bool has_work; /* `arm` must return false */
  bool is_asleep;
  int64_t polled_at; /* the time of the last thorough poll */
  int64_t timer_at;  /* 0 if the timer is not set */
  int64_t nap;       /* how long the next sleep may last */
};

static inline struct fabric_endpoint *fabric_endpoint_of(struct van_endpoint *base) {
  return CONTAINER_OF(base, struct fabric_endpoint, base);
}

static inline struct fabric_link *fabric_link_of(struct van_link *base) {
  return CONTAINER_OF(base, struct fabric_link, base);
}

static inline char *fabric_buffer_at(const struct fabric_buffer *buffer, uint64_t offset) {
  return buffer->bytes + (offset - buffer->start);
}

static inline bool fabric_link_is_sound(const struct fabric_link *link) {
  return link->fault.status == PSLITE_OK;
}

static inline bool fabric_link_may_post(const struct fabric_link *link) {
  return fabric_link_is_sound(link) && link->state >= FABRIC_PROBING && !link->failed_call &&
         link->peer.state == PEER_STEADY && !link->endpoint->renew_by;
}

#endif
