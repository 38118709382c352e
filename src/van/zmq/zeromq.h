/* The structs of the zmq van. Everything here is touched only under the lane's lock. Names start
 * with zeromq_, because libzmq uses zmq_.
 *
 * Each outgoing link has a DEALER socket, and one ROUTER socket serves all the links that an
 * endpoint accepts. Each endpoint has its own ZeroMQ context, and therefore its own I/O thread.
 *
 * A message is a batch of heads, each with a prefix. If the last head has a body, the body is a
 * second part, which ZeroMQ reads from the sender's memory. The sockets have no high-water
 * marks, because the transport limits what is in flight, and an I/O thread that stopped reading
 * would miss hang-ups.
 *
 * ZeroMQ hides its connections. The van follows them through monitor events, and keeps a
 * duplicate of each connection's descriptor (its handle), with which it can shut the connection
 * down.
 *
 * The files are listed from the top down, and each calls only those after it:
 *
 * - endpoint.c provides the operations and the polling loop.
 * - listener.c and dial.c make links.
 * - receive.c reads frames, and send.c writes them and stops links.
 * - progress.c tells the sink how links have changed.
 * - monitor.c follows the connections.
 * - link.c holds a link's state machine, and accepted.c finds accepted links.
 * - channel.c, curve.c, source.c and context.c wrap ZeroMQ. */
#ifndef PSLITE_VAN_ZMQ_ZEROMQ_H
#define PSLITE_VAN_ZMQ_ZEROMQ_H

#include "base/error.h"
#include "base/hash_table.h"
#include "base/list.h"
#include "van/framing.h"
#include "van/sockets.h"

#include <zmq.h>

#define ZEROMQ_KEY_SIZE 32
#define ZEROMQ_ROUTE_SIZE 5       /* of the routing ids that a ROUTER makes up */
#define ZEROMQ_LINK_DESCRIPTORS 5 /* three ZeroMQ sockets, the connection and our handle */
/* The descriptors that ZeroMQ's threads open with a context's first socket. ZeroMQ aborts the
 * process if it cannot open them. */
#define ZEROMQ_CONTEXT_DESCRIPTORS 8

struct zeromq_key_pair {
  unsigned char public_key[ZEROMQ_KEY_SIZE], secret_key[ZEROMQ_KEY_SIZE];
};

struct zeromq {
  struct van base;
  struct van_config config;
  bool encrypts;
  struct zeromq_key_pair listener_keys, connector_keys;
};

struct zeromq_source;

/* Reads a bounded amount from a source, and returns whether there was anything to read. */
typedef bool zeromq_serve(struct zeromq_source *source);

/* A member of the endpoint's epoll set. ZMQ_FD signals only changes, and any call on the socket
 * may consume such a signal. So a source is pending from such a call until a read finds it
 * empty. */
struct zeromq_source {
  void *socket;      /* NULL if it is closed, or a plain descriptor */
  struct list entry; /* in the endpoint's `pending` */
  zeromq_serve *serve;
};

/* A DEALER or a ROUTER, with its monitor. */
struct zeromq_channel {
  struct zeromq_endpoint *endpoint;
  struct zeromq_link *link; /* a DEALER's one link; NULL for the ROUTER */
  struct zeromq_source data, monitor;
  struct list unclaimed;      /* links whose connection has no handle yet */
  uint64_t received, emptied; /* counts of messages, and of reads that found none */
};

enum zeromq_state {
  ZEROMQ_LINK_ARRIVED,    /* accepted by ZeroMQ; the sink doesn't know yet */
  ZEROMQ_LINK_CONNECTING, /* until ZeroMQ's handshake ends */
  ZEROMQ_LINK_DIAGNOSING, /* ZeroMQ could not connect, and `handle` is finding out why */
  ZEROMQ_LINK_OPEN,
  ZEROMQ_LINK_ENDED
};

/* What the monitor has reported about a link's connection. */
struct zeromq_connection {
  int number; /* ZeroMQ's descriptor, which it may have closed by now; or -1 */
  int handle; /* the van's duplicate of it, until the connection is gone; or -1 */
  bool handshake_done;
  bool gone; /* the I/O thread is done with it, or could not make it */
  /* The listener's count of arrivals when this connection came, and when it ended. See accepted.h.
   */
  uint64_t first_arrival, last_arrival;
};

struct zeromq_link {
  struct van_link base;
  struct zeromq_channel *channel;
  void *owner;
  enum zeromq_state state;
  int error; /* the cause that zeromq_break was given, or 0 */
  struct zeromq_connection connection;
  struct list changed_entry, unclaimed_entry;
  struct zeromq_link *older; /* an accepted link whose connection had the same number before */
  uint64_t last_received, last_emptied; /* the channel's counts; see `drained` */

  char *batch; /* heads that are not flushed yet */
  size_t batch_size, batch_capacity;
  bool has_sent;
  bool has_route; /* an accepted link has none until its first message */
  unsigned char route[ZEROMQ_ROUTE_SIZE];

  struct address_text peer;
  union ip_address target;      /* of an outgoing link */
  struct zeromq_channel dealer; /* of an outgoing link */
  struct zeromq_source diagnosis;
};

/* The part of an endpoint that is used only if it listens. */
struct zeromq_listener {
  struct zeromq_channel router;
  struct zeromq_source zap; /* answers ZAP requests */
  int number;               /* the listening descriptor, which ZeroMQ owns; or -1 */
  int waiting;              /* that descriptor until ZeroMQ has started; or -1 */
  struct zeromq_source first_connection;
  int spare; /* closed to let ZeroMQ accept when descriptors run out */
  int64_t spare_closed_at;
  bool lacks_descriptors; /* an accept has failed for lack of descriptors */
  uint64_t arrivals;
  struct hash_table links; /* from a connection number to the newest accepted link that has it */
};

struct zeromq_endpoint {
  struct van_endpoint base; /* `fd` is a level-triggered epoll set */
  const struct zeromq *van;
  const struct van_sink *sink;
  void *sink_context;
  void *context;       /* NULL until ZeroMQ has started */
  struct list pending; /* sources */
  struct list changed; /* links that the sink may have to hear of */
  size_t link_count, expected_links;
  uint64_t monitor_count;
  uintptr_t marker_count;
  atomic_uintptr_t awaited_marker; /* cleared by ZeroMQ's threads; see send.c */
  bool armed;
  bool warned;
  int wakeup_fd;  /* an eventfd, for work that appears while the lane sleeps */
  int scratch_fd; /* a descriptor to overwrite when no new one can be had */
  struct zeromq_listener listener;

  char *aligned[2]; /* for a batch and a body that ZeroMQ has not aligned */
  size_t aligned_capacity[2];
  zmq_msg_t held_body; /* see hold_body in receive.c */
  unsigned held_body_age;
};

extern const struct van_ops zmq_van;

static inline struct zeromq_link *zeromq_link_of(struct van_link *base) {
  return CONTAINER_OF(base, struct zeromq_link, base);
}

static inline struct zeromq_endpoint *zeromq_endpoint_of(struct van_endpoint *base) {
  return CONTAINER_OF(base, struct zeromq_endpoint, base);
}

#endif
