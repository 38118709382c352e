/* A link is one connection between a worker and a server, over one van. Everything here needs its
 * lane's lock. */
#ifndef PSLITE_TRANSPORT_LINK_H
#define PSLITE_TRANSPORT_LINK_H

#include "base/error.h"
#include "transport/peer.h"

enum link_state {
  LINK_CONNECTING,
  LINK_GREETING,
  LINK_UP,
  LINK_BROKEN, /* what arrives is ignored, until the driver ends it */
  LINK_ENDED
};

enum link_cause {
  CAUSE_FAILED,   /* the van says so */
  CAUSE_ABSENT,   /* nothing listens */
  CAUSE_SILENT,   /* the peer has said nothing for too long */
  CAUSE_REFUSED,  /* by the server */
  CAUSE_PROTOCOL, /* the peer broke it */
  CAUSE_OURS      /* this end chose to */
};

/* A body that the peer has yet to take. */
struct sent_body {
  struct outgoing *message; /* NULL if the body is staged, or the message has gone */
  struct region *region;    /* held, or NULL */
  char *staged;
  char *address; /* in `region` */
  size_t size;
  bool is_prefetched; /* from a GPU */
};

/* A part of a body that the van is putting in place. */
struct landing {
  struct incoming *message;
  uint64_t offset;
  struct span span;
  enum { LANDING_DIRECT, LANDING_STAGED, LANDING_CHUNK, LANDING_FOR_DEVICE } kind;
  struct device_chunk *chunk; /* of the last kind */
  char *target;               /* to copy a staged part to */
  /* If this is its frame's last part. */
  uint32_t cost;
  bool answer;
};

struct call_slot {
  struct call *call; /* NULL if it has given up waiting for its reply */
  uint32_t next_free;
  enum { SLOT_FREE, SLOT_AWAITS, SLOT_RECEIVES } state;
};

struct open_app {
  uint32_t app;
  unsigned flags;
  struct wire_type_name type;
};

struct link {
  struct lane *lane;
  struct port *port;
  struct van_link *van;
  struct route *route; /* NULL for a stranger */
  enum link_state state;
  unsigned references;
  struct list entry; /* in the lane's `links` or `lingering` */
  struct list dirty;
  struct list broken;
  struct list stranger;
  struct timer timer; /* for connecting and greeting */
  char from[HOST_CAPACITY + 16];
  bool was_up;
  enum link_cause cause;
  struct failure failure;

  /* Agreed in the greeting. */
  uint32_t window;
  uint32_t frame_cost;
  size_t max_head;
  size_t max_body;
  int64_t shorter_timeout; /* of the two ends; it paces the keepalive */
  uint64_t peer_process;
  bool is_in_process;

  /* Sending. */
  struct heap queue;
  struct list sending; /* begun and not ended, the most urgent last */
  unsigned nesting;
  uint16_t next_ordinal;
  bool has_priorities;
  uint32_t spent, peer_credit;
  uint32_t send_limit; /* the window, or less */
  uint32_t bodies_sent, bodies_taken;
  struct sent_body *bodies; /* a ring, indexed by those counts */
  uint32_t body_capacity;
  size_t staged_size;
  size_t unflushed; /* bytes */
  uint32_t aborts[WIRE_MAX_NESTING];
  unsigned abort_count;
  bool has_notices; /* an ABORT, OPEN, LAST or VERDICT may be due */
  unsigned apps_announced;
  bool said_last;
  bool owes_ack, wants_ack;

  /* Receiving. */
  struct list open; /* messages begun and not ended */
  unsigned open_count;
  uint16_t expected_ordinal;
  uint32_t received, consumed, granted; /* costs */
  uint32_t taken;
  size_t backlog; /* bytes held for the peer; credit is withheld while they are many */
  struct {
    const struct incoming *borrower;
    uint32_t cost;
    bool body, answer, in_place;
  } unsettled; /* the frame being delivered */
  struct {
    struct incoming *message;
    uint64_t end;
    uint32_t cost;
    bool answer;
  } placing; /* the frame whose body is being placed */
  struct landing landings[VAN_MAX_LANDINGS];
  unsigned landings_made, landings_done;

  /* Messages that wait for a stream, in the order issued; and values on a GPU. */
  struct list gated;
  struct timer gate_timer;
  int64_t gated_since;
  struct device_link *device; /* NULL until it is needed */

  /* The keepalive. */
  bool heard, spoke;
  int64_t silence, spoke_at;

  uint64_t unanswered; /* a server's requests, until their replies have left */

  /* A worker's. */
  struct call_slot *slots;
  uint32_t slot_count, free_slot, calls_in_flight;
  struct open_app *apps;
  unsigned app_count;
  bool heard_last;
};

/* ---- link.c ---- */

extern const struct van_sink link_sink;

/* With one reference, which the van's link holds. NULL when out of memory. */
struct link *link_create(struct port *port);
void link_drop(struct link *link);

/* What this end would let the link have in flight. */
uint32_t link_choose_window(const struct link *link);

/* A request with a priority has passed. From here on the link gives up a little bandwidth, to keep
 * less in the van where an urgent frame can't pass it. */
void link_heed_priorities(struct link *link);

/* The greeting has succeeded. */
void link_rise(struct link *link, uint32_t window);

/* Marks the link for the driver to end, with this thread's message as the reason. */
void link_break(struct link *link, enum link_cause cause, pslite_status status);

/* Breaks the link because the peer sent `what`. */
void link_violation(struct link *link, const char *what);

void link_end(struct link *link);
void link_closed(struct link *link);
void links_keep_alive(struct lane *lane);

static inline void link_touch(struct link *link) {
  if (list_empty(&link->dirty) && link->state == LINK_UP)
    list_append(&link->lane->dirty, &link->dirty);
}

static inline const struct side *link_side(const struct link *link) {
  return link->lane->transport->side;
}

/* What a frame counts against the window. A pull also pays for some of its answer, which bounds the
 * answers that a server must build for a worker that is slow to take them. */
static inline uint32_t link_cost(const struct link *link, size_t head_size, size_t body_size,
                                 uint64_t pull_size) {
  return link->frame_cost + (uint32_t)(head_size + body_size) +
         (uint32_t)min_size(pull_size, link->window / 16);
}

static inline void link_note_body(struct link *link, size_t size) {
  if (size >= LARGE_WORK && link->port->ops->has_threads)
    link->lane->has_busy_neighbour = true;
}

static inline bool link_is_backed_up(const struct link *link) {
  return link->backlog > 2 * (size_t)link->window;
}

static inline bool link_owes_credit(const struct link *link) {
  return link->consumed - link->granted >= link->window / 4 && !link_is_backed_up(link);
}

/* ---- send.c ---- */

/* Queues a message on a link that is up, and sends what it can. `sent` follows, perhaps at once. */
void send_message(struct link *link, struct outgoing *message);

/* The same for a message that has passed its gate. */
void send_ungated(struct link *link, struct outgoing *message);

enum progress { MOVED, WAITS_FOR_PEER, VAN_IS_FULL };

/* Sends a frame of `size` bytes that needs no credit. False if the van is full. */
bool send_control(struct link *link, struct wire_head *head, size_t size);

/* Room for the whole of a message in one head, if it can go now; or NULL. */
void *send_reserve_whole(struct link *link, const struct outgoing *message);

/* Sends it there. No `sent` follows. */
void send_whole(struct link *link, struct outgoing *message, void *head);

/* Sends no more of a message that is queued or begun. Its bodies may still be exposed. */
void send_withdraw(struct link *link, struct outgoing *message);

/* Sends what can go, and sets it on its way. */
void send_flush(struct link *link);

/* Takes the counters of a head from the peer. False if they are impossible. */
bool send_take_counters(struct link *link, const struct wire_head *head);

/* After the van's stop: ends every outgoing message. */
void send_abandon(struct link *link);

/* ---- body.c: the bodies of outgoing frames ---- */

/* Chooses the next body of a message, from `offset` in its payload. `body->size` is 0 if the link
 * must wait, or if `*go_inline` says that there is no room to stage it and none is coming. */
void body_choose(struct link *link, struct outgoing *message, uint64_t offset,
                 struct sent_body *body, struct span *span, bool *go_inline);

/* The payload's contiguous bytes from `offset`, at most `limit`, ending where a cut may fall. */
struct piece body_source(struct outgoing *message, uint64_t offset, size_t limit);

/* The same from `offset` in the values, through a cursor of the caller's. */
struct piece body_cut(struct outgoing *message, struct cursor *values, uint64_t offset,
                      size_t limit);

/* One of these two follows a choice. The first fills a staged body. */
void body_commit(struct link *link, struct outgoing *message, uint64_t offset,
                 const struct sent_body *body);
void body_release(struct link *link, struct sent_body *body);

/* The peer has taken `count` bodies in all. */
void bodies_taken(struct link *link, uint32_t count);

/* After the van's stop: frees the messages from their bodies, and quarantines the memory. Where a
 * handler is still reading a request's values in place, the owner's later writes won't reach it. */
void bodies_detach(struct link *link);

/* Once the peer reads nothing any more. */
void bodies_release(struct link *link);

/* The same for the values of a request that has `staying`, which this clears. */
void bodies_detach_staying(struct link *link, struct outgoing *request);

/* ---- receive.c ---- */

/* A frame's head, copied and checked. */
struct frame {
  union {
    struct wire_head head;
    struct wire_message message;
    struct wire_data data;
    struct wire_open open;
  };
  const char *inline_bytes;
  size_t inline_size;
  uint32_t cost;
};

void receive_frame(void *owner, const struct van_frame *from, const void *body, bool in_place);

/* Tells the peer, with the next head, that the frame being delivered has been read. */
void receive_settle(struct link *link);

/* After the van's stop: ends every incoming message. */
void receive_abandon(struct link *link);

/* The steps that other files share. Each has broken the link if it fails. */
bool receive_is_next(struct link *link, const struct wire_head *head);
struct incoming *receive_find(struct link *link, const struct wire_head *head);
bool receive_head(struct link *link, const struct van_frame *from, struct frame *frame);
struct incoming *receive_open(struct link *link, struct frame *frame, size_t body_size);
void receive_inline(struct link *link, struct incoming *message, const struct frame *frame);
void receive_advance(struct link *link, struct incoming *message);

/* ---- landing.c ---- */

bool landing_place(void *owner, const struct van_frame *frame, size_t offset, bool ahead,
                   struct van_landing *landing);
void landing_landed(void *owner, const struct van_landing *landed);
void landing_forget_all(struct link *link);

/* A buffer for all of a message's values, which the van can reach if the pool has one. */
pslite_status landing_get_buffer(struct link *link, struct incoming *message, struct buffer *buffer,
                                 struct error *error);

/* Frees the lane's spare chunks but for `keep`. */
void landing_trim(struct lane *lane, unsigned keep);

#endif
