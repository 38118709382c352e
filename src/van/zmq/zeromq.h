/* The zmq van: a DEALER for each outgoing link, and one ROUTER for all that an endpoint accepts.
 * Each endpoint has a ZeroMQ context, and so an I/O thread, of its own. Everything here is touched
 * only under the lane's lock.
 *
 * A message is a batch of prefixed heads. If the last of them has a body, that is a second part,
 * which ZeroMQ reads from the sender's memory. Nothing is held back by high-water marks: the
 * transport bounds what is in flight, and an I/O thread that stopped reading would miss hang-ups.
 *
 * ZeroMQ hides its connections, so the van follows them through monitor events, and keeps its own
 * descriptor for each, with which to force it down. Names start with zeromq_, as zmq_ is taken. */
#ifndef PSLITE_VAN_ZMQ_ZEROMQ_H
#define PSLITE_VAN_ZMQ_ZEROMQ_H

#include "base/error.h"
#include "base/list.h"
#include "van/framing.h"
#include "van/sockets.h"

#include <zmq.h>

#define ZEROMQ_KEY_SIZE 32
#define ZEROMQ_ROUTE_SIZE 5 /* of the routing ids that a ROUTER makes up */
#define ZEROMQ_BUCKETS 256
#define ZEROMQ_LINK_DESCRIPTORS 5 /* three ZeroMQ sockets, the connection and our handle */
/* What ZeroMQ's threads open along with a context's first socket. It aborts if they can't. */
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

/* A member of the endpoint's epoll set. ZMQ_FD only tells of changes, and any call on the socket
 * may swallow one, so a source is pending from such a call until a read finds it empty. */
struct zeromq_source {
  void *socket;      /* NULL if it is closed, or a plain descriptor */
  struct list entry; /* in the endpoint's `pending` */
  /* Reads a bounded amount, and returns whether there was any. */
  bool (*serve)(struct zeromq_source *source);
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
  ZEROMQ_LINK_CONNECTING, /* up to the end of ZeroMQ's handshake */
  ZEROMQ_LINK_DIAGNOSING, /* ZeroMQ could not connect, and `handle` is finding out why */
  ZEROMQ_LINK_OPEN,
  ZEROMQ_LINK_ENDED
};

/* What the monitor has told of a link's connection. */
struct zeromq_connection {
  int number; /* ZeroMQ's descriptor, which it may have closed by now; or -1 */
  int handle; /* ours, until the connection is gone; or -1 */
  bool shook_hands;
  bool gone; /* the I/O thread is done with it, or could not make it */
  /* Of the endpoint's `arrivals`: when it came, and when it went. See zeromq_sender. */
  uint64_t first_arrival, last_arrival;
};

struct zeromq_link {
  struct van_link base;
  struct zeromq_channel *channel;
  void *owner;
  enum zeromq_state state;
  int error; /* why we forced it down */
  struct zeromq_connection connection;
  struct list changed_entry, unclaimed_entry, bucket_entry;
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

/* What only an endpoint that listens uses. */
struct zeromq_listener {
  struct zeromq_channel router;
  struct zeromq_source gate; /* answers ZAP requests */
  int number;                /* the listening descriptor, which ZeroMQ owns; or -1 */
  int waiting;               /* that descriptor until ZeroMQ has started; or -1 */
  struct zeromq_source first_caller;
  int spare; /* closed to let ZeroMQ accept when descriptors run out */
  int64_t spare_closed_at;
  bool starved; /* an accept has failed for lack of descriptors */
  uint64_t arrivals;
  struct list buckets[ZEROMQ_BUCKETS]; /* accepted links, by connection number */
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
  atomic_uintptr_t awaited_marker; /* cleared by ZeroMQ's threads; see stop.c */
  bool armed;
  bool warned;
  int bell;    /* an eventfd, for work that appears while the lane sleeps */
  int reserve; /* a descriptor to overwrite when no new one can be had */
  struct zeromq_listener listener;

  char *aligned[2]; /* for a batch and a body that ZeroMQ has not aligned */
  size_t aligned_capacity[2];
  zmq_msg_t plug; /* see `release_body` */
  unsigned plug_age;
};

extern const struct van_ops zmq_van;

/* context.c. Blocks briefly. */
pslite_status zeromq_start_context(struct zeromq_endpoint *endpoint, struct error *error);

/* source.c. Those that return false or NULL set errno. */

/* Opens a socket with no linger and no high-water marks, and puts it in the epoll set. */
bool zeromq_open_source(struct zeromq_endpoint *endpoint, struct zeromq_source *source, int type);
/* Harmless if it is closed. */
void zeromq_close_source(struct zeromq_endpoint *endpoint, struct zeromq_source *source);
bool zeromq_set(void *socket, int option, int value);
bool zeromq_has_input(const struct zeromq_source *source);
int zeromq_descriptor(const struct zeromq_source *source);
void zeromq_mark_pending(struct zeromq_endpoint *endpoint, struct zeromq_source *source);
void zeromq_ring(struct zeromq_endpoint *endpoint);

/* Receives one message into up to `capacity` parts, which the caller closes, and drops any others.
 * Returns how many parts it had; 0 if there was none, and the source is then no longer pending. */
size_t zeromq_read(struct zeromq_source *source, zmq_msg_t *parts, size_t capacity);
/* Sends and closes the parts. */
bool zeromq_write(struct zeromq_source *source, zmq_msg_t *parts, size_t count);
void zeromq_close_parts(zmq_msg_t *parts, size_t count);
/* Makes `part` a copy of the bytes; or empty, if there is no memory. */
bool zeromq_copy_part(zmq_msg_t *part, const void *bytes, size_t size);

/* channel.c */

void zeromq_init_channel(struct zeromq_endpoint *endpoint, struct zeromq_channel *channel);
/* Sets errno when it fails, and the channel must still be closed. */
bool zeromq_open_channel(struct zeromq_channel *channel, int type);
void zeromq_close_channel(struct zeromq_channel *channel);
/* Brings the links' connections up to date. Never calls the sink. */
bool zeromq_read_monitor(struct zeromq_channel *channel);

/* listener.c */

pslite_status zeromq_listen(struct zeromq_endpoint *endpoint, int port, struct error *error);
void zeromq_note_arrival(struct zeromq_endpoint *endpoint, int number);
/* The accepted link that is connected through ZeroMQ's descriptor `number` now, or NULL. */
struct zeromq_link *zeromq_connected_link(struct zeromq_listener *listener, int number);
/* The accepted link that `part` came over, or NULL if that is closed. */
struct zeromq_link *zeromq_sender(struct zeromq_listener *listener, zmq_msg_t *part);
void zeromq_relieve_starvation(struct zeromq_endpoint *endpoint);
void zeromq_restore_spare(struct zeromq_endpoint *endpoint);

/* curve.c */

pslite_status zeromq_derive_keys(struct zeromq *van, const char *token, struct error *error);
/* Both do nothing unless the van encrypts. */
bool zeromq_secure_listener(const struct zeromq *van, void *socket);
bool zeromq_secure_connector(const struct zeromq *van, void *socket);
/* Whether a peer that has proved to hold this public key (NULL: none) may connect. */
bool zeromq_admits(const struct zeromq *van, zmq_msg_t *key);

/* link.c */

/* NULL when out of memory. With `channel` NULL, the link has a DEALER of its own. */
struct zeromq_link *zeromq_link_create(struct zeromq_endpoint *endpoint,
                                       struct zeromq_channel *channel);
pslite_status zeromq_connect(struct van_endpoint *base, const struct van_address *address,
                             void *owner, struct van_link **result, struct error *error);
void zeromq_mark_changed(struct zeromq_link *link);
/* Tells the sink what has become of the link. It may free one that has just arrived. */
void zeromq_advance(struct zeromq_link *link);
/* Forces the connection down. `poll` reports `cause` once it is gone. */
void zeromq_break(struct zeromq_link *link, int cause);
/* Shuts the handle down and closes it, if there is one. */
void zeromq_release_handle(struct zeromq_link *link);
bool zeromq_close(struct van_link *base);

/* stop.c */

bool zeromq_stop(struct van_link *base);

/* send.c */

void *zeromq_reserve(struct van_link *base, size_t head_size);
void zeromq_send(struct van_link *base, size_t head_size, const struct span *body);
void zeromq_flush(struct van_link *base);
/* Sends the batch, which may be empty, and then `body` unless that is NULL. Closes `body`. */
void zeromq_send_batch(struct zeromq_link *link, zmq_msg_t *body);

/* receive.c */

bool zeromq_serve_data(struct zeromq_source *source);
void zeromq_release_plug(struct zeromq_endpoint *endpoint);

static inline struct zeromq_link *zeromq_link_of(struct van_link *base) {
  return CONTAINER_OF(base, struct zeromq_link, base);
}

static inline struct zeromq_endpoint *zeromq_endpoint_of(struct van_endpoint *base) {
  return CONTAINER_OF(base, struct zeromq_endpoint, base);
}

#endif
