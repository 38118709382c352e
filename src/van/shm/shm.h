/* The shm van links the processes of one user on one host. Heads travel through a pair of rings
 * in a memfd, and the receiver reads bodies in place from the sender's own memfds. A unix socket
 * carries the descriptors, the wake-ups and the hang-up. wire.h has the formats.
 *
 * Each struct here belongs to the lane that owns its endpoint, under the rules of van.h.
 *
 * The files are listed from the top down, and each calls only those after it:
 *
 * - endpoint.c provides the operations and the polling loop.
 * - progress.c handles a link's socket events and timer ticks.
 * - listener.c and dial.c make links with the steps in handshake.c, and close.c frees them.
 * - receive.c reads frames, and views.c maps the peer's regions that hold their bodies.
 * - lending.c offers this node's regions, send.c writes frames, and slots.c records what the
 *   peer has mapped.
 * - link.c holds a link's state machine.
 * - events.c, packet.c and memfd.c wrap the system calls. */
#ifndef PSLITE_VAN_SHM_SHM_H
#define PSLITE_VAN_SHM_SHM_H

#include "base/clock.h"
#include "base/error.h"
#include "base/list.h"
#include "van/shm/wire.h"
#include "van/van.h"

#include <sys/un.h>

extern const struct van_ops shm_van;

struct shm_endpoint {
  struct van_endpoint base;
  struct list busy;  /* open links that every poll checks */
  struct list quiet; /* open links that polls check a few at a time */
  bool armed;

  const struct van_sink *sink;
  void *context;
  struct memory *memory;
  struct log *log;
  unsigned view_count; /* slots that each link offers its peer */

  struct list links;      /* all links, oldest first */
  size_t ungreeted_count; /* links in the state SHM_AWAITING_HELLO */
  size_t ungreeted_limit;
  int listener; /* or -1 */
  bool listener_paused;
  bool warned; /* the log has a warning about a failed accept */
  int timer;
  int64_t next_tick;
};

/* The states of a link, in the order of its life. shm_link_set_state moves between them. */
enum shm_state {
  SHM_DIALING,  /* not connected yet; the listener's backlog may be full */
  SHM_GREETING, /* connected, but the hello has not been sent */
  SHM_AWAITING_WELCOME,
  SHM_AWAITING_HELLO, /* accepted by the kernel; the sink doesn't know of it */
  SHM_OPEN,
  SHM_BROKEN, /* the next tick tells the sink */
  SHM_FAILED, /* the sink has been told */
  SHM_STOPPED,
  SHM_LINGERING
};

struct shm_producer {
  union shm_ring *ring;
  uint64_t written;       /* where the next frame goes */
  uint64_t published;     /* where the frames start that the peer cannot see yet */
  uint64_t first_header;  /* their first header; storing it publishes them all */
  uint64_t limit;         /* how far the peer's last known position lets us write */
  bool is_awaited;        /* frames have arrived since the last publication */
  size_t skip;            /* what the current reservation leaves out at the ring's end */
  bool blocked;           /* `reserve` returned NULL, and no poll has found room since */
  uint64_t blocked_limit; /* what `limit` was then */
};

struct shm_consumer {
  union shm_ring *ring;
  uint64_t position;
  uint64_t announced; /* the position that the peer knows */
};

/* One of this node's regions that the peer has mapped. The slot holds no reference to the
 * region. */
struct shm_slot {
  uint64_t region; /* its id; 0: the slot is free */
  uint16_t generation;
};

enum shm_transit { SHM_TRANSIT_UNUSED, SHM_TRANSIT_OWED, SHM_TRANSIT_PASSED };

struct shm_slots {
  struct shm_slot *entries;
  unsigned count;         /* how many slots the peer offers */
  unsigned used;          /* no slot from here on has been taken yet */
  unsigned last;          /* the slot that was found most recently */
  unsigned next_to_check; /* with a full table: the slot that was last checked for reuse */
  enum shm_transit transit;
  int64_t next_sweep;
};

/* Address space in which one of the peer's regions is, or was, mapped. */
struct shm_window {
  struct shm_window *next;
  char *address;
  size_t capacity;
  bool taken;
};

/* This node's mapping of the region in one of the peer's slots. */
struct shm_view {
  const char *address;
  size_t size; /* 0: the slot is free */
  struct shm_window *window;
  uint16_t generation;
  enum { SHM_UNPINNED, SHM_PINNED, SHM_PIN_REFUSED } pin; /* for a GPU */
  int device;
};

struct shm_link {
  struct van_link base;
  enum shm_state state;
  unsigned idle_polls;
  struct list poll_entry; /* in `busy` or `quiet`, in the states SHM_OPEN and SHM_BROKEN */
  struct shm_consumer in;
  struct shm_producer out;
  struct shm_signals *ours;
  struct shm_signals *theirs;
  struct shm_endpoint *endpoint;
  void *owner;

  struct shm_slots slots;
  struct shm_view *views; /* endpoint->view_count of them */
  struct shm_window *windows;
  bool has_lent;

  struct list entry;
  int socket;
  bool owes_doorbell;
  struct shm_shared *shared;
  int shared_fd;    /* the rings' memfd until the hello is sent; otherwise -1 */
  int64_t deadline; /* by which an ungreeted link must send its hello */
  struct failure failure;
  bool absent;
  char address[sizeof SHM_ADDRESS_PREFIX + SHM_ADDRESS_DIGITS]; /* of the listener that it dials */
  char peer[64];                                                /* for messages */
};

static inline struct shm_endpoint *shm_endpoint_of(struct van_endpoint *endpoint) {
  return CONTAINER_OF(endpoint, struct shm_endpoint, base);
}

static inline struct shm_link *shm_link_of(struct van_link *link) {
  return CONTAINER_OF(link, struct shm_link, base);
}

#endif
