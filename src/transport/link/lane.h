/* A lane is one thread's share of a transport: a loop, an endpoint of each van, and their links.
 * The lane's lock is that of its loop. It guards the lane and everything that belongs to it. */
#ifndef PSLITE_TRANSPORT_LINK_LANE_H
#define PSLITE_TRANSPORT_LINK_LANE_H

#include "base/free_list.h"
#include "memory/arena.h"
#include "transport/link/shared.h"
#include "transport/loop/driver.h"

/* A lane's use of one van. */
struct lane_endpoint {
  struct loop_endpoint polled; /* its `van` is NULL until it is opened */
  struct lane *lane;
  const struct van_ops *ops;
  unsigned connect_count; /* spreads its links over the rails of listeners */
  struct failure failure; /* why it could not be opened */
  /* Room in which bodies are staged on their way out and in, if the van cannot reach them. */
  struct arena staging_out, staging_in;
  size_t staging_per_link; /* the most of `staging_out` that one link may hold */
};

/* Any thread may read these. */
struct lane_counters {
  atomic_uint_fast64_t requests, sent_bytes, received_bytes;
  atomic_uint_fast64_t copied_bytes; /* the only one that is also written without the lock */
  atomic_uint_fast64_t unsent;       /* messages of which nothing has left yet */
  atomic_uint_fast64_t open;         /* requests that have begun and not ended */
  atomic_uint_fast64_t in_handler;
};

enum lane_state {
  LANE_OPEN,
  LANE_ENDING_LINKS,
  LANE_RUNNING_CALLBACKS, /* of the requests that those links carried */
  LANE_CLOSED
};

struct lane {
  struct loop loop;
  struct driver driver;
  struct transport *transport;
  unsigned index;
  struct trace *trace;            /* the transport's */
  _Atomic(enum lane_state) state; /* any thread may read it */
  atomic_uint visitors; /* other threads that are using the lane, which must not stop before them */
  struct task closing;
  struct lane_counters counters;
  struct lane_endpoint endpoints[MAX_VANS]; /* in the order of the node's vans */
  struct list links;                        /* that have not stopped */
  struct list stopped_links; /* whose peers may still be reading this node's memory */

  /* keepalive.c owns this. */
  struct {
    atomic_bool is_posted;
    struct task task;
    int64_t time;
    uint64_t passes;
  } tick;

  struct free_list landing_chunks; /* message/landing.c owns this */
  char *discarded;                 /* LANE_DISCARD_SIZE bytes, for values that nobody wants */
  struct gpu_lane *gpu;            /* NULL until values on a GPU have passed */
};

#define LANE_DISCARD_SIZE (64 * KIB)

/* `lane` is zeroed. Call lane_destroy after a failure too. */
pslite_status lane_init(struct lane *lane, struct transport *transport, unsigned index,
                        const struct loop_ops *ops, struct error *error);

/* The lane has no links any more. */
void lane_destroy(struct lane *lane);

/* Opens an endpoint, unless that has been tried. `first_peer` is NULL for a listener, which takes
 * `port`, or any port if that is 0. */
pslite_status lane_open_endpoint(struct lane_endpoint *endpoint, const struct van_sink *sink,
                                 const struct van_address *first_peer, int port,
                                 struct error *error);

/* Lets lane_open_endpoint try again, if it has failed. */
void lane_allow_reopening(struct lane_endpoint *endpoint);

/* Makes the first `size` bytes of a slab the endpoint's `staging_out`. */
pslite_status lane_set_staging(struct lane_endpoint *endpoint, struct region *slab, size_t size,
                               struct error *error);

/* Moves the lane on towards LANE_CLOSED, as far as it can go. `begins` says that the owner has just
 * broken all the links. The transport's wakeup is raised when the lane is closed. */
void lane_advance_closing(struct lane *lane, bool begins);

/* Has each lane of the transport read the news. Any thread may call. */
void lanes_announce_news(const struct transport *transport);

/* The lock makes this thread the counter's only writer, and its readers need no ordering. */
static inline void lane_count(atomic_uint_fast64_t *counter, int64_t amount) {
  uint64_t value = atomic_load_explicit(counter, memory_order_relaxed);
  atomic_store_explicit(counter, value + (uint64_t)amount, memory_order_relaxed);
}

static inline struct memory *lane_memory(const struct lane *lane) {
  return lane->transport->config.memory;
}

#endif
