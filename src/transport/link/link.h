/* A link is one connection between a client and a server, over one van. This module keeps the
 * link's state and lifetime. Every function here needs the lane's lock. */
#ifndef PSLITE_TRANSPORT_LINK_LINK_H
#define PSLITE_TRANSPORT_LINK_LINK_H

#include "transport/link/lane.h"

/* A link only moves down this list, and may skip states up to LINK_BROKEN. */
enum link_state {
  LINK_CONNECTING,
  LINK_GREETING,
  LINK_UP,
  LINK_BROKEN,   /* what arrives is ignored, and the driver will soon stop the van's link */
  LINK_STOPPING, /* the van may still use the buffers of the link's messages */
  LINK_STOPPED
};

enum link_cause {
  CAUSE_FAILED,   /* the van reported a failure */
  CAUSE_ABSENT,   /* nothing listens at the server's address */
  CAUSE_SILENT,   /* the peer has sent nothing for too long */
  CAUSE_REFUSED,  /* the server refused the greeting */
  CAUSE_PROTOCOL, /* the peer broke the protocol */
  CAUSE_OURS      /* this end chose to break the link */
};

/* What the greeting has settled. It is all zeros unless the link has been up. */
struct link_terms {
  uint32_t window;     /* the total cost of the frames that each end may have in flight at first */
  uint32_t max_window; /* the same at any time; it is larger only on a long path */
  uint32_t frame_cost; /* what a frame costs beside its bytes */
  size_t max_head, max_body;
  int64_t shorter_timeout; /* of the two ends' peer timeouts */
  uint64_t peer_process;
  bool is_in_process; /* the peer runs in this process */
};

/* What this end owes the peer when it has finished with one of the peer's frames. */
struct frame_debt {
  uint32_t cost;
  bool has_body;
  bool wants_ack;
};

/* credit.h owns this. The counts are totals since the link began, and they wrap around. */
struct credit {
  uint32_t spent;         /* the cost of the frames that this end has sent */
  uint32_t returned;      /* the part of that which the peer has finished with */
  uint32_t limit;         /* on the difference of those two; at most `max_window` */
  uint32_t max_pull_cost; /* window.h sets this */
  bool has_priorities;
  uint32_t received; /* the cost of the frames that the peer has sent */
  uint32_t consumed; /* the part of that which this end has finished with */
  uint32_t granted;  /* the part of that which the peer has been told of */
  uint32_t bodies_read;
  size_t backlog; /* bytes that this end holds for the peer's requests */
  bool owes_ack, wants_ack;
  struct {
    struct frame_debt debt;
    bool is_in_place;              /* its body lies in the peer's own memory */
    const struct incoming *reader; /* whose handler is reading the frame, or NULL */
  } delivery;                      /* the frame that is being delivered */
};

/* window.h owns this. */
struct window_growth {
  int64_t round_trip;
  size_t kernel_limit; /* on the bytes in flight */
  uint32_t wanted;     /* the limit that takes effect when the peer has been told */
  /* When the current measurement began, or 0, and the counts of credit at that time. */
  int64_t since;
  uint32_t returned, in_flight;
};

/* frame_writer.h owns this. */
struct frame_writer {
  struct list entry; /* in the loop's list of what must be flushed */
  size_t unflushed_size;
  size_t staged_size; /* of the bodies in the endpoint's `staging_out` that the peer has not read */
  uint16_t next_ordinal;
  bool has_notices; /* an ABORT, an OPEN, a LAST, a VERDICT or a WINDOW may be due */
};

/* frame_reader.h owns this. */
struct frame_reader {
  struct list open; /* the incoming messages that have begun and not ended, the oldest first */
  unsigned open_count;
  uint16_t next_ordinal;
};

/* keepalive.h owns this. */
struct keepalive {
  bool has_received, has_sent; /* since the last tick */
  int64_t silence, sent_at;
};

struct link {
  struct lane *lane;
  const struct side *side;
  struct lane_endpoint *endpoint;
  const struct van_ops *ops;
  struct van_link *van;
  enum link_state state;
  unsigned references;
  struct link_terms terms;
  struct credit credit;
  struct frame_writer writer;
  struct frame_reader reader;
  struct keepalive keepalive;
  struct gpu_link *gpu; /* NULL until values on a GPU have passed */
  struct peer *peer;    /* NULL until the link is up */
  struct route *route;  /* NULL for an accepted link until it is up */
  struct timer timer;   /* the deadline for connecting and greeting */
  struct list entry;    /* in the lane's `links` or `stopped_links` */
  struct task ending;   /* runs on the driver when the link has broken */
  enum link_cause cause;
  struct failure failure;
  struct window_growth growth;
  struct list retired_entry; /* in its route's `retired` */
};

/* Returns a zeroed struct of the side's `link_size`, or NULL when out of memory. The link's first
 * reference belongs to the van's link. */
struct link *link_create(struct lane_endpoint *endpoint, void (*end)(struct task *ending));
void link_drop(struct link *link);

/* Moves the link to a later state. Returns false if it has reached that state already. */
bool link_advance(struct link *link, enum link_state state);

/* Brings the link up. Of `terms`, the two windows and the fields that describe the peer are set. */
void link_establish(struct link *link, struct peer *peer, struct link_terms terms);

/* Records why the link can't go on, and has the driver end it. The first reason stays. */
COLD void link_break(struct link *link, enum link_cause cause, pslite_status status,
                     const char *format, ...) PRINTF_LIKE(4, 5);

/* Breaks the link because the peer sent `what`. Returns false. */
COLD bool link_reject(struct link *link, const char *what);

/* Returns false, and breaks the link, if the peer has stopped it. A body that was read in place may
 * then have changed while it was read. */
bool link_check_intact(struct link *link);

static inline bool link_was_up(const struct link *link) {
  return link->terms.window != 0;
}

/* Whether the link's route has moved to another link, and keeps this one for its last replies. */
static inline bool link_is_retired(const struct link *link) {
  return !list_empty(&link->retired_entry);
}

static inline struct loop *link_loop(const struct link *link) {
  return &link->lane->loop;
}

static inline struct transport *link_transport(const struct link *link) {
  return link->lane->transport;
}

/* Tells the driver to leave the cores to the van's threads, if those will copy a large body. */
static inline void link_note_body(struct link *link, size_t size) {
  if (size >= LARGE_WORK && link->ops->has_threads)
    link_loop(link)->has_busy_thread = true;
}

#endif
