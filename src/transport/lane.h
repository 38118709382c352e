/* A lane is one thread's worth of the data plane: an endpoint of each van, and their links.
 *
 * One thread at a time is its driver, which polls the vans and runs the application's callbacks:
 * the lane's own thread, or a caller who waits. The lock guards everything that isn't marked. The
 * driver holds it except in callbacks and asleep, so other threads never wait for it: they post a
 * task, which runs at once if the lock is free and otherwise on the thread that holds it. */
#ifndef PSLITE_TRANSPORT_LANE_H
#define PSLITE_TRANSPORT_LANE_H

#include "base/error.h"
#include "base/heap.h"
#include "base/list.h"
#include "base/lock.h"
#include "memory/arena.h"
#include "van/van.h"

struct link;

/* A lane's use of one van. */
struct port {
  struct lane *lane;
  const struct van_ops *ops;
  struct van_endpoint *endpoint; /* NULL until it is opened */
  struct failure failure;        /* why it could not be */
  /* Where the van has a reach: the transit slab, for bodies on their way out and in. */
  struct arena out, in;
  size_t share; /* of `out`, that one link may hold */
  size_t link_count;
  bool woken; /* its descriptor ended the last sleep */
};

static inline size_t port_share(size_t size, size_t link_count) {
  return max_size(size / max_size(link_count, 1), min_size(size / 2, 512 * KIB));
}

/* Fires on the driver, outside any van's poll. Zero is one that isn't set. */
struct timer {
  struct heap_entry entry;
  void (*fire)(struct timer *timer);
};

struct task_queue {
  struct task *first;
  struct task *last;
};

/* Any thread may read these. */
struct lane_counters {
  atomic_uint_fast64_t requests, sent_bytes, received_bytes, copied_bytes;
  atomic_uint_fast64_t work_requests, doorbells, completions;
  atomic_uint_fast64_t unsent; /* calls of which nothing has left yet */
  atomic_uint_fast64_t open;   /* calls or requests that have begun and not ended */
  atomic_uint_fast64_t in_handler;
};

enum driver { DRIVER_NONE, DRIVER_OWN_THREAD, DRIVER_WAITER };

struct lane {
  struct transport *transport;
  unsigned index;
  struct trace *trace; /* the transport's, or NULL */

  /* Not under the lock. */
  struct lock lock;
  _Atomic(struct task *) inbox; /* the latest first */
  atomic_size_t inbox_size;     /* about */
  _Atomic(enum driver) driver;
  atomic_uint waiters;   /* callers who would like to drive */
  atomic_uint answerers; /* threads in an answer, which may let the job end before they return */
  atomic_uint turns;     /* that waiters have ended */
  atomic_bool asleep;    /* the driver is, until `bell` is written */
  atomic_bool urged;     /* the lane's own thread should drive now */
  atomic_bool parked;    /* that thread sleeps until the waiter's turn ends */
  atomic_bool has_news;  /* of peers, or of the transport's state */
  atomic_bool ticking;   /* `tick` is posted */
  atomic_bool closed;    /* its links and calls have all ended */
  atomic_bool stopping;
  struct wakeup standby;
  int bell;
  pthread_t thread;
  bool has_thread;

  /* The driver's alone. */
  int64_t now;
  int64_t next_thorough;
  int64_t spin;          /* how long to poll before sleeping */
  int64_t crowded_until; /* another thread needs the core: don't spin until then */
  bool is_alone;         /* no other thread took its core between the last two looks */
  unsigned yields;
  long switches;
  struct task_queue afterwards;

  struct port ports[MAX_VANS];
  struct port *open_ports[MAX_VANS];
  unsigned open_port_count;
  struct list routes;
  struct list links;     /* that are not stopped */
  struct list lingering; /* stopped links whose peers may still be reading */
  struct list dirty;     /* links with something to send or to flush */
  struct list broken;    /* links for the driver to end */
  struct list strangers; /* accepted links that have not greeted, the oldest first */
  size_t stranger_count;
  struct heap timers;
  struct task_queue ready; /* to run on the driver, without the lock */
  bool needs_driver;       /* rouse one when the lock is released */
  bool has_more_to_send;   /* a link has stopped only to give others a turn */
  bool has_busy_neighbour; /* a van's thread, or the application's, has LARGE_WORK or a burst */
  bool is_calling;         /* the driver is in the application's callbacks */
  bool may_delay;          /* leave the flush to the next driver, this once */
  bool slow_callbacks;     /* so what they send is flushed at once */
  int64_t flushed_at;
  int64_t issued_at; /* the latest frame that could have been part of a burst */
  uint64_t passes, passes_at_tick;
  int64_t ticked_at;
  struct task tick;
  struct task closing;
  struct lane_counters counters;

  void *spare_chunks; /* a chain of buffers to land in; see landing.c */
  char *drain;        /* where bytes land that nobody wants */
  struct list spares; /* recycled structs for incoming messages */
  size_t spare_count;
  uint64_t max_unanswered;    /* on one link of a server: its share of the hold limit */
  struct list made;           /* all of those, in use or not */
  struct device_lane *device; /* NULL until values on a GPU have passed */
};

#define LANE_DRAIN_SIZE (64 * KIB)
#define LARGE_WORK (256 * KIB)

/* The lane whose callback this thread is running, or NULL. */
extern _Thread_local struct lane *lane_calling;

pslite_status lane_init(struct lane *lane, struct transport *transport, unsigned index,
                        struct error *error);
void lane_destroy(struct lane *lane);

/* Opens the lane's endpoint of a van, unless that has been tried. */
pslite_status lane_open_port(struct lane *lane, unsigned van, const struct van_address *first_peer,
                             int listening_port, struct error *error);

/* ---- Without the lock ---- */

/* Fails if another thread holds it, except in this lane's own callbacks. */
bool lane_try_lock(struct lane *lane);
void lane_unlock(struct lane *lane);

/* Runs `task` under the lock. One thread's tasks run in the order posted. */
void lane_post(struct lane *lane, struct task *task);

/* Makes sure that a driver soon makes a pass. */
void lane_rouse(struct lane *lane);

/* ---- Under the lock ---- */

/* Has the driver run `task`, without the lock. */
void lane_make_ready(struct lane *lane, struct task *task);

/* After a small frame that others are likely to follow. If they come in quick succession, the flush
 * is left to the driver, so that they share a system call. */
void lane_join_burst(struct lane *lane, const struct link *link);

void lane_set_timer(struct lane *lane, struct timer *timer, int64_t time);

static inline void lane_clear_timer(struct lane *lane, struct timer *timer) {
  if (timer->entry.origin)
    heap_remove(&lane->timers, &timer->entry);
}

void lane_flush(struct lane *lane);

/* The lock makes this the only writer, and readers need no order. */
static inline void lane_count(atomic_uint_fast64_t *counter, int64_t amount) {
  uint64_t value = atomic_load_explicit(counter, memory_order_relaxed);
  atomic_store_explicit(counter, value + (uint64_t)amount, memory_order_relaxed);
}

/* ---- For the driver ---- */

void lane_lock(struct lane *lane);

/* One round of all the lane's work. Returns whether there was any. */
bool lane_pass(struct lane *lane);

/* These bracket the application's callbacks. The first releases the lock and runs what is ready. */
void lane_leave(struct lane *lane);
void lane_return(struct lane *lane);

/* From a task that was ready: runs `task` when the driver has the lock again. */
void lane_run_afterwards(struct lane *lane, struct task *task);

/* ---- drive.c ---- */

pslite_status lane_start_thread(struct lane *lane, struct error *error);

/* Ends the thread, and runs what was left ready. */
void lane_stop_thread(struct lane *lane);

#endif
