/* The structs of the van that joins several rails. An endpoint and its links are touched only under
 * the lane's lock.
 *
 * A path is one link of one rail's van. A joined link has a slot for each pair of rails, and each
 * slot holds one path at a time. A peer with only one rail gets a plain link instead, which is a
 * single path whose calls are passed through.
 *
 * Order. Frames are numbered, and their heads all take one path. The sender keeps a copy of each
 * head until the receiver has delivered the frame. If that path ends, the sender repeats the copies
 * on another, and the receiver drops those that it has.
 *
 * Striping. The receiver gets a body's landings from its transport first, and then pulls pieces of
 * them over the paths. Every piece that arrives thus has its place, no path waits for another, and
 * the receiver can time each rail. A small body is attached to its head instead, if the van can
 * receive into any memory.
 *
 * Fencing. A path that has ended may still write landings and read bodies until its van has stopped
 * it. Until then the link pulls, serves and repeats nothing. Each pull lists the paths that its
 * sender has ended, so the peer also stops its end of them before it sends a piece again. A
 * repeated head never has its body attached, because the transport may release that body as soon as
 * the first copy has arrived.
 *
 * The files are listed from the top down, and each calls only those after it:
 *
 * - van.c provides the operations, and endpoint.c the polling loop.
 * - sink.c takes the calls of the rails' vans.
 * - health.c finds silent rails and reports them, and dial.c makes paths.
 * - receive.c delivers frames and gets landings, and deal.c divides those among the paths.
 * - send.c hands heads, pulls and pieces to the paths.
 * - path.c and link.c hold the two state machines. */
#ifndef PSLITE_VAN_RAILS_RAILS_H
#define PSLITE_VAN_RAILS_RAILS_H

#include "base/clock.h"
#include "base/list.h"
#include "van/rails/wire.h"

#include <stdalign.h>

/* Timeouts are counted in ticks. A tick happens only while the endpoint is polled, so the time in a
 * long callback does not count. */
#define RAILS_TICK (100 * MILLISECOND)
#define RAILS_PAUSE_TICKS 10 /* after an attempt that made no connection */

#define RAILS_MAX_ATTACHED (128 * KIB)

/* A rail as the whole node sees it. */
struct rails_adapter {
  struct van *van;
  const struct van_rail *rail;
  atomic_uint down_links; /* links of any lane that have found the rail down */
};

struct rails_van {
  struct van base;
  struct van_ops ops;
  const struct van_ops *inner;
  struct log *log;
  size_t window;
  struct rails_adapter adapters[VAN_MAX_RAILS];
  unsigned count;
};

/* A rail as one endpoint sees it. */
struct rails_rail {
  struct rails_endpoint *endpoint;
  struct rails_adapter *adapter;
  struct van_endpoint *inner;
  size_t path_count;
};

struct rails_endpoint {
  struct van_endpoint base; /* `fd` is an epoll of the rails' descriptors and of `timer` */
  struct rails_van *van;
  const struct van_ops *inner;
  const struct van_sink *sink; /* NULL while the endpoint closes */
  void *context;
  struct rails_rail rails[VAN_MAX_RAILS];
  unsigned rail_count;
  int timer;
  int64_t next_tick; /* NEVER while there are no paths */

  /* Each path is in one of these, by its state. */
  struct list paths, undecided, ended;
  size_t undecided_count, max_undecided, stopping_count;

  struct list links;   /* the joined ones */
  struct list ready;   /* links that need a turn */
  struct list blocked; /* links with a full path */

  /* All rails share the transport's room for landings, but a van asks again for a landing only
   * after its own deliveries. These tell who must be made to ask again. */
  struct list waiting;    /* links that got no landing */
  unsigned waiting_rails; /* a bit for each rail on which a plain link got none */
  bool has_released;      /* a landing may have become free since the last poll began */
  unsigned first_rail;    /* of the next poll */
};

/* What the transport holds, for either kind of link. */
struct rails_handle {
  struct van_link base;
  const struct van_ops *inner;
  struct van_link *plain; /* NULL for a joined link */
  void *owner;
};

/* A part of a landing that is to be pulled, or a part of a body that is to be sent. */
struct rails_piece {
  struct list entry;
  struct span span;
  uint32_t number, offset;       /* of the frame, and in its body */
  struct rails_landing *landing; /* NULL when sending */
  bool is_placed;
};

/* A frame whose head has arrived. */
struct rails_arrival {
  struct list entry;
  struct van_frame frame;
  uint32_t number;
  bool is_pulled;
  alignas(8) char bytes[]; /* the head, and an attached body */
};

/* How fast a path has been delivering pieces. deal.c owns this. */
struct rails_pace {
  double bytes, time; /* sums in which older pieces count less; 0 if nothing is known */
  size_t backlog;     /* pulled and not landed */
  int64_t since;      /* when the path began on its oldest piece, or ended its last */
};

/* A path only moves down this list. */
enum path_state {
  PATH_CONNECTING,
  PATH_WAITING,   /* connected, until the listener is known to have the link */
  PATH_UNDECIDED, /* accepted, until its first frame */
  PATH_PLAIN,     /* the transport stops and closes it */
  PATH_JOINED,
  PATH_ENDED, /* to be stopped, once its van is not being polled */
  PATH_STOPPING,
  PATH_STOPPED, /* to be closed */
  PATH_LINGERING
};

/* What a path has yet to send. */
enum { OWES_OPENING = 1, OWES_JOIN = 2, OWES_STATUS = 4, OWES_QUESTION = 8 };

struct rails_path {
  struct rails_handle handle; /* of a plain link */
  struct list entry;
  struct rails_rail *rail;
  struct van_link *inner;
  enum path_state state;
  unsigned age; /* in ticks */
  struct address_text peer;

  struct rails_link *link; /* NULL unless it is in a slot, or was joined and has not stopped */
  unsigned slot;
  uint32_t generation;
  unsigned owes;
  bool is_unflushed;
  bool is_heard;  /* since the last tick */
  bool has_asked; /* a QUESTION is unanswered */
  struct list to_pull, pulled, to_serve;
  struct rails_arrival *arriving; /* whose attached body is landing */
  struct rails_pace pace;
};

struct rails_slot {
  struct rails_rail *rail; /* NULL if the slot is unused */
  struct rails_path *path; /* NULL while the rail is down */
  unsigned peer_rail;      /* at the connecting end */
  unsigned silence;        /* ticks in which only other slots have heard the peer */
  unsigned pause, backoff; /* ticks until the next attempt, and after the next early failure */
  bool is_reported;        /* as down */
  struct failure failure;  /* of its latest path */
};

/* A frame that the peer has not yet delivered. */
struct rails_departure {
  struct list entry;
  uint32_t number;
  bool was_sent;
  size_t head_size;
  struct span body;
  alignas(8) char head[];
};

struct rails_outbox {
  struct list sent;   /* on `path` */
  struct list unsent; /* later frames than those in `sent` */
  struct rails_path *path;
  struct rails_departure *reserved;
  uint32_t queued, delivered; /* counts of frames */
  size_t new_size;            /* of the frames that have never been sent */
  size_t serving_count;       /* pieces in the paths' `to_serve` */
  unsigned preferred;         /* the slot that the peer has found fastest */
  int64_t pinged_at;
};

struct rails_landing {
  struct van_landing landing;
  size_t missing;
  bool ends_frame;
};

struct rails_inbox {
  struct list placed;   /* frames that need no more landings */
  struct list unplaced; /* later frames */
  size_t offset;        /* up to which the first of `unplaced` has landings */
  uint32_t received, delivered;
  struct rails_landing landings[VAN_MAX_LANDINGS];
  unsigned opened, closed; /* counts of landings, which wrap */
  struct list wanted;      /* pieces that have no path */
  unsigned fastest;
  int64_t landed_at;
};

/* A joined link only moves down this list. */
enum joined_state {
  JOINED_CONNECTING,
  JOINED_OPEN,
  JOINED_FAILING, /* the frames that are whole are still being delivered */
  JOINED_FAILED,
  JOINED_STOPPING,
  JOINED_STOPPED
};

struct rails_link {
  struct rails_handle handle;
  struct rails_endpoint *endpoint;
  struct list in_links, in_ready, in_blocked, in_waiting;
  enum joined_state state;
  struct failure failure;
  uint8_t id[RAILS_ID_SIZE];
  struct van_address *address; /* of the listener; NULL at its own end */
  bool is_confirmed;           /* the listener has the link */
  bool is_absent;
  size_t widened; /* what `widen` asked for, or 0 */
  struct rails_slot slots[VAN_MAX_RAILS];
  uint32_t ended[VAN_MAX_RAILS]; /* as in a rails_notice */
  unsigned unfenced;             /* paths that were joined, have ended, and have not stopped */
  struct rails_outbox out;
  struct rails_inbox in;
};

#define FIRST_OF(list, type) (list_empty(list) ? NULL : CONTAINER_OF((list)->next, type, entry))

/* Returns NULL unless the slot has a path that can carry frames. */
static inline struct rails_path *rails_joined_path(const struct rails_link *link, unsigned slot) {
  struct rails_path *path = link->slots[slot].path;
  return path && path->state == PATH_JOINED ? path : NULL;
}

/* The rails of one node may differ in the largest head that they take. */
static inline bool rails_takes_heads(const struct rails_path *path) {
  return path &&
         path->inner->max_head >= path->link->handle.base.max_head + sizeof(struct rails_head);
}

static inline struct rails_handle *rails_handle_of(struct van_link *base) {
  return CONTAINER_OF(base, struct rails_handle, base);
}

static inline struct rails_endpoint *rails_endpoint_of(struct van_endpoint *base) {
  return CONTAINER_OF(base, struct rails_endpoint, base);
}

/* endpoint.c */

pslite_status rails_open_endpoint(struct van *base, const struct van_endpoint_config *config,
                                  struct van_endpoint **opened, struct error *error);
void rails_close_endpoint(struct van_endpoint *base);
bool rails_poll(struct van_endpoint *base, bool thorough);
bool rails_arm(struct van_endpoint *base);

/* sink.c */

extern const struct van_sink rails_sink; /* its context is a rails_rail, and its owners are paths */

/* health.c */

void rails_tick(struct rails_endpoint *endpoint);
/* Takes back the link's reports of rails that are down, without a message. */
void rails_withdraw_reports(struct rails_link *link);

/* dial.c */

pslite_status rails_connect(struct van_endpoint *base, const struct van_address *address,
                            void *owner, struct van_link **result, struct error *error);
/* Starts a path for an empty slot. A failure is recorded in the slot. */
void rails_dial(struct rails_link *link, unsigned slot);

/* receive.c */

/* Copies a RAILS_FRAME's head, with room for an attached body. Returns NULL if the link fails. */
struct rails_arrival *rails_copy_frame(struct rails_link *link, const struct rails_head *head,
                                       const struct van_frame *frame);
/* Takes over a frame that has arrived with its attached body, if it has one. */
void rails_add_arrival(struct rails_link *link, struct rails_arrival *arrival);
/* Gets what landings it can, and pulls them. */
void rails_fetch(struct rails_link *link);
/* Delivers a bounded number of frames and landings, and returns whether more are ready. */
bool rails_deliver(struct rails_link *link);

/* deal.c */

/* Moves the wanted pieces to the paths that will finish them soonest. */
void rails_deal(struct rails_link *link);
/* Frees a piece that has landed. */
void rails_note_landed(struct rails_path *path, struct rails_piece *piece);

/* send.c */

void *rails_reserve(struct rails_link *link, size_t head_size);
void rails_send(struct rails_link *link, size_t head_size, const struct span *body);
/* Sends what the paths have room for. It never calls the sink. */
void rails_transmit(struct rails_link *link);
/* Takes the counters that begin every head. */
void rails_take_counters(struct rails_link *link, const struct rails_head *head);
void rails_take_pull(struct rails_path *path, const struct rails_notice *pull);
/* Tells a path that has no link that its link has ended. */
void rails_send_gone(struct rails_path *path);

/* path.c */

/* Returns NULL when out of memory. */
struct rails_path *rails_path_create(struct rails_rail *rail, enum path_state state,
                                     const char *peer);
/* The only function that changes a path's state. */
void rails_path_set_state(struct rails_path *path, enum path_state state);
/* Puts a path in an empty slot. */
void rails_path_attach(struct rails_path *path, struct rails_link *link, unsigned slot,
                       uint32_t generation);
/* Lets an attached path carry frames. */
void rails_path_join(struct rails_path *path, unsigned owes);
/* Takes the path out of use, and out of its slot. It may be called inside a callback. */
void rails_path_end(struct rails_path *path, const char *reason);
/* Stops and closes the paths that have ended. No rail may be inside its `poll`. */
void rails_clear_ended(struct rails_endpoint *endpoint);
/* For a path that has stopped. Returns what the van's `close` did. */
bool rails_path_close(struct rails_path *path);
void rails_path_free(struct rails_path *path);
/* Sets the time of the next tick, which may be NEVER. */
void rails_set_timer(struct rails_endpoint *endpoint, int64_t time);

/* link.c */

/* Returns NULL when out of memory. */
struct rails_link *rails_link_create(struct rails_endpoint *endpoint);
void rails_link_free(struct rails_link *link);
/* The only function that changes a link's state. Returns false if it is that far already. */
bool rails_link_advance(struct rails_link *link, enum joined_state state);
/* The link's next turn reports the first of these reasons. */
COLD void rails_link_fail(struct rails_link *link, const char *format, ...) PRINTF_LIKE(2, 3);
/* Fails the link because the peer sent `what`. */
COLD void rails_link_reject(struct rails_link *link, const char *what);
/* Returns malloc's result, and fails the link if that is NULL. */
void *rails_link_allocate(struct rails_link *link, size_t size);
/* Frees each entry of a list of allocations that begin with their entry. */
void rails_free_all(struct list *list);

static inline void rails_enlist(struct list *list, struct list *entry) {
  if (list_empty(entry))
    list_append(list, entry);
}

static inline void rails_link_make_ready(struct rails_link *link) {
  rails_enlist(&link->endpoint->ready, &link->in_ready);
}

/* Moves every entry of `from` to the start of `to`. */
static inline void rails_prepend_all(struct list *to, struct list *from) {
  list_move_all(from, to);
  list_move_all(to, from);
}

#endif
