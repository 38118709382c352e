/* The shm van's own structs, and what its files offer each other. Everything here belongs to the
 * lane that owns the endpoint, under the rules of van.h.
 *
 * endpoint.c listens and polls; handshake.c makes links and link.c ends them; ring.c moves frames;
 * slots.c lends our regions to the peer and views.c maps the peer's; packet.c speaks on the socket;
 * memfd.c makes and checks shared memory. */
#ifndef PSLITE_VAN_SHM_LINK_H
#define PSLITE_VAN_SHM_LINK_H

#include "base/clock.h"
#include "base/error.h"
#include "base/list.h"
#include "van/shm/wire.h"
#include "van/van.h"

#include <sys/types.h>
#include <sys/un.h>

#define SHM_RETRY_INTERVAL (20 * MILLISECOND) /* after the kernel said "not now" */

extern const struct van_ops shm_van;

struct shm_endpoint {
  struct van_endpoint base;
  struct list busy;  /* open links that every poll looks at */
  struct list quiet; /* open links that polls look at in turn */
  bool armed;

  const struct van_sink *sink;
  void *context;
  struct memory *memory;
  struct log *log;
  unsigned view_count; /* slots that each link offers its peer */

  struct list links;     /* all of them, oldest first */
  size_t stranger_count; /* of them, those in SHM_AWAITING_HELLO */
  size_t stranger_limit;
  int listener; /* or -1 */
  bool listener_paused;
  bool warned; /* that a peer could not be accepted */
  int timer;
  int64_t next_tick;
};

/* In the order of a link's life. */
enum shm_state {
  SHM_DIALING,  /* the listener's backlog was full */
  SHM_GREETING, /* connected, but the hello has yet to go */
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
  uint64_t published;     /* where the burst that the peer can't see yet starts */
  uint64_t first_header;  /* of that burst; storing it publishes them all */
  uint64_t limit;         /* how far the peer's last known position lets us write */
  size_t skip;            /* what the current reservation leaves out at the ring's end */
  bool blocked;           /* `reserve` has said NULL, and no poll has found room since */
  uint64_t blocked_limit; /* what `limit` was then */
};

struct shm_consumer {
  union shm_ring *ring;
  uint64_t position;
  uint64_t announced; /* the position that the peer knows */
};

/* One of our regions that the peer has mapped. It holds no reference. */
struct shm_slot {
  uint64_t region; /* its id; 0: the slot is free */
  uint16_t generation;
};

enum shm_transit { SHM_TRANSIT_UNUSED, SHM_TRANSIT_OWED, SHM_TRANSIT_PASSED };

struct shm_slots {
  struct shm_slot *entries;
  unsigned count;   /* that the peer offers */
  unsigned used;    /* no slot from here on has been taken yet */
  unsigned last;    /* the one found most recently */
  unsigned suspect; /* the one last asked about when all were taken */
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

/* One of the peer's slots. */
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
  struct list
      poll_entry; /* in `busy` or `quiet` from SHM_OPEN until the sink is told or stops it */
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
  int shared_fd;    /* until the hello has gone; or -1 */
  int64_t deadline; /* for a stranger's hello */
  struct failure failure;
  bool absent;
  char address[sizeof SHM_ADDRESS_PREFIX + SHM_ADDRESS_DIGITS]; /* that it connects to */
  char peer[64];                                                /* for messages */
};

static inline struct shm_endpoint *shm_endpoint_of(struct van_endpoint *endpoint) {
  return CONTAINER_OF(endpoint, struct shm_endpoint, base);
}

static inline struct shm_link *shm_link_of(struct van_link *link) {
  return CONTAINER_OF(link, struct shm_link, base);
}

/* ---- endpoint.c ---- */

pslite_status shm_endpoint_open(const struct van_config *van_config,
                                const struct van_endpoint_config *config,
                                struct van_endpoint **opened, struct error *error);
void shm_endpoint_close(struct van_endpoint *base);
bool shm_endpoint_poll(struct van_endpoint *base, bool thorough);
bool shm_endpoint_arm(struct van_endpoint *base);

/* Has every link ticked by `time` at the latest, waking the lane if it sleeps. */
void shm_endpoint_schedule(struct shm_endpoint *endpoint, int64_t time);

static inline void shm_endpoint_retry_soon(struct shm_endpoint *endpoint) {
  shm_endpoint_schedule(endpoint, clock_now() + SHM_RETRY_INTERVAL);
}

/* epoll_ctl. Returns 0 or an errno. */
int shm_endpoint_watch(struct shm_endpoint *endpoint, int operation, int fd, uint32_t events,
                       void *source);

/* ---- handshake.c ---- */

/* Gives the endpoint an address and a listener. */
pslite_status shm_listen(struct shm_endpoint *endpoint, struct error *error);
void shm_stop_listening(struct shm_endpoint *endpoint);
void shm_accept(struct shm_endpoint *endpoint);
bool shm_parse_address(struct van_address *address);
pslite_status shm_connect(struct van_endpoint *base, const struct van_address *address, void *owner,
                          struct van_link **made, struct error *error);

/* Takes a link that is not yet open as far as it can go. May free one that awaits a hello. */
void shm_handshake(struct shm_link *link);

/* ---- link.c ---- */

/* Takes over `socket`, on failure too. */
pslite_status shm_link_create(struct shm_endpoint *endpoint, int socket, enum shm_state state,
                              struct shm_link **created, struct error *error);
void shm_link_destroy(struct shm_link *link);

/* Ends the link with this thread's error message. Doesn't call the sink. */
void shm_link_break(struct shm_link *link);

/* As shm_link_break, for a peer that has broken the protocol. */
void shm_link_reject(struct shm_link *link, const char *format, ...) PRINTF_LIKE(2, 3);

void shm_link_ring_doorbell(struct shm_link *link);

/* Reads packets until the peer's slot has that generation. False if the link broke. */
bool shm_link_await_slot(struct shm_link *link, unsigned slot, uint16_t generation);

/* For an event on the socket, and for the timer. Both may call the sink and free the link. */
void shm_link_attend(struct shm_link *link);
void shm_link_tick(struct shm_link *link, int64_t now);

bool shm_link_intact(struct van_link *base);
bool shm_link_peer_is_reading(struct van_link *base);
bool shm_link_stop(struct van_link *base);
bool shm_link_close(struct van_link *base);

/* ---- ring.c ---- */

void shm_ring_attach(struct shm_link *link, enum shm_side side);
void *shm_ring_reserve(struct van_link *base, size_t head_size);
void shm_ring_send(struct van_link *base, size_t head_size, const struct span *body);
void shm_ring_flush(struct van_link *base);

/* Delivers the frames that have arrived and start before `end`, a ring's worth at most. */
void shm_ring_deliver(struct shm_link *link, uint64_t end);

/* Does a bounded part of what shm_ring_has_work found. */
void shm_ring_work(struct shm_link *link);

/* The loads are sequentially consistent, because `arm` calls this after it has set `asleep`. */
static inline bool shm_ring_has_frame(struct shm_link *link) {
  uint64_t header = atomic_load(shm_header_at(link->in.ring, link->in.position));
  return (uint32_t)header == shm_stamp(link->in.position);
}

bool shm_ring_has_new_room(struct shm_link *link);

static inline bool shm_ring_has_work(struct shm_link *link) {
  return shm_ring_has_frame(link) || (UNLIKELY(link->out.blocked) && shm_ring_has_new_room(link));
}

/* ---- slots.c ---- */

bool shm_slots_offer(struct van_link *base, struct region *region);

/* Describes a body in the transit slab or in an offered region. False if it lies elsewhere. */
bool shm_slots_locate(struct shm_link *link, const struct span *span, struct shm_body *body);

/* Passes the transit slab, which is owed. False if that must be tried again. */
bool shm_slots_pass_transit(struct shm_link *link);

/* Now and then, has the peer unmap the regions that we have freed. */
void shm_slots_sweep(struct shm_link *link, int64_t now);

/* ---- views.c ---- */

/* Acts on a SHM_PACKET_REGION or a SHM_PACKET_RETIRE. `fd` is borrowed, or -1. */
void shm_views_update(struct shm_link *link, const struct shm_packet *packet, int fd);

/* Checks a body and finds it in our mappings. NULL if the link broke. */
const char *shm_views_find(struct shm_link *link, const struct shm_body *body);

pslite_status shm_views_pin(struct van_link *base, const void *body, int device,
                            struct error *error);
void shm_views_unmap(struct shm_link *link);

/* ---- packet.c ---- */

/* Fills in the protocol. `fd` goes along unless it is -1. Returns 0 or an errno. */
int shm_packet_send(int socket, struct shm_packet packet, int fd);

/* Whether that errno means that the peer's end is gone, which the socket will report by itself. */
bool shm_packet_peer_gone(int number);

/* Whether it means that the same packet may well go later. */
bool shm_packet_may_retry(int number);

enum shm_receipt {
  SHM_RECEIVED,
  SHM_NOTHING_YET,
  SHM_HUNG_UP,
  SHM_GARBLED,       /* not a packet of this protocol */
  SHM_RECEIVE_FAILED /* our own fault; the thread's message says what */
};

/* With SHM_RECEIVED, `*fd` is the caller's if the packet's kind has one. Otherwise it is -1. */
enum shm_receipt shm_packet_receive(int socket, struct shm_packet *packet, int *fd);

/* ---- memfd.c ---- */

pslite_status shm_memfd_create(size_t size, int *fd, struct error *error);

/* Whether a peer's descriptor is plain shared memory that will always have `size` bytes, so that no
 * access can raise SIGBUS. */
pslite_status shm_memfd_check(int fd, size_t size, struct error *error);

/* Maps it so that forked children don't inherit it: over what is at `address`, unless NULL. */
pslite_status shm_memfd_map(int fd, size_t size, int protection, void *address, void **mapped,
                            struct error *error);

#endif
