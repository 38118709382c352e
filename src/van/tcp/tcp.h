/* The tcp van: one non-blocking socket for each link, with no thread of its own. Everything here is
 * touched only under the lane's lock.
 *
 * A link borrows a block from its endpoint while it has a part of a frame to send or to receive, so
 * an idle link holds no buffer and busy ones reuse the block that is in the cache. */
#ifndef PSLITE_VAN_TCP_TCP_H
#define PSLITE_VAN_TCP_TCP_H

#include "base/error.h"
#include "base/free_list.h"
#include "base/list.h"
#include "van/framing.h"
#include "van/sockets.h"

#include <stdalign.h>
#include <sys/uio.h>

#define TCP_BLOCK_SIZE (68 * KIB) /* four of the largest heads, with their prefixes */
#define TCP_MAX_PIECES 128

struct tcp_block {
  struct free_entry entry;             /* while it is a spare */
  struct iovec pieces[TCP_MAX_PIECES]; /* when sending: runs of `bytes`, and bodies */
  alignas(FRAMING_ALIGNMENT) char bytes[TCP_BLOCK_SIZE];
};

/* What is queued and not yet in the kernel. All zero when there is no block. */
struct tcp_outbox {
  struct tcp_block *block;
  size_t used;                   /* of the block's bytes */
  size_t first_piece, end_piece; /* the unsent ones */
  size_t unsent;                 /* bytes, with bodies */
};

/* What a link has read and not delivered. An offset in the block has the same alignment as its
 * position in the stream. `start` is greater than `end` while the padding of a body has not
 * arrived. */
struct tcp_inbox {
  struct tcp_block *block;
  size_t start, end;
  size_t read_ahead; /* how much to read beyond what is known to be a head */

  /* A body on its way into landings. Its head stays in the block meanwhile. */
  struct van_frame frame; /* `body_size` is 0 if there is none */
  struct van_landing landing;
  size_t placed;  /* bytes of the body that have a landing */
  size_t missing; /* of the current landing */
};

enum tcp_state { TCP_LINK_CONNECTING, TCP_LINK_OPEN, TCP_LINK_ENDED };

struct tcp_link {
  struct van_link base;
  struct tcp_endpoint *endpoint;
  struct list entry; /* in the endpoint's `links` until it ends */
  void *owner;
  int fd;
  enum tcp_state state;
  int error;        /* found outside `poll`; reported after the frames that arrived */
  bool congested;   /* the kernel took less than it was offered, so `poll` does the sending */
  uint32_t watched; /* its events in the epoll set; 0 if it is not in the set */
  int64_t retried_at;
  struct tcp_outbox out;
  struct tcp_inbox in;
  struct address_text peer;
};

struct tcp_endpoint {
  struct van_endpoint base; /* `fd` is a level-triggered epoll set */
  const struct van_sink *sink;
  void *context;
  struct log *log;
  struct list links;
  size_t link_count, connecting_count;
  unsigned busy_polls;     /* polls that found work since the last `arm` */
  bool unwatched;          /* some links are not in the epoll set */
  struct free_list spares; /* blocks that no link is using */
  int listener;            /* or -1 */
  int retry_timer;         /* ends a pause in accepting */
  bool warned;
  bool avoids_bbr;
  const struct van_rail *rail; /* NULL unless the node has several */
  bool binds_interface;
};

extern const struct van_ops tcp_van;

/* rail.c */

pslite_status tcp_find_rails(const struct van_config *config, struct van_rail rails[VAN_MAX_RAILS],
                             unsigned *count, struct error *error);
/* Whether the rail's sockets must be bound to its interface, and can be. */
bool tcp_needs_interface(const struct van_rail *rail, struct log *log);
/* These two set errno when they fail. The second is for a socket that will connect to `peer`. */
bool tcp_bind_to_interface(int fd, const struct van_rail *rail);
bool tcp_bind_to_rail(const struct tcp_endpoint *endpoint, int fd, const union ip_address *peer);

/* link.c */

/* Returns a spare block or a new one, or NULL if there is no memory. */
struct tcp_block *tcp_take_block(struct tcp_endpoint *endpoint);
/* Makes `*block` a spare and sets it to NULL. Does nothing if it is NULL already. */
void tcp_return_block(struct tcp_endpoint *endpoint, struct tcp_block **block);
/* Frees the spare blocks beyond `keep`. */
void tcp_trim_blocks(struct tcp_endpoint *endpoint, size_t keep);

/* Drops what the link has queued and not sent. */
void tcp_discard_outbox(struct tcp_link *link);

/* The only function that changes a link's state. A link never returns to an earlier one. */
void tcp_set_state(struct tcp_link *link, enum tcp_state state);

/* Takes over `fd`. Returns NULL and sets errno when it fails. */
struct tcp_link *tcp_link_create(struct tcp_endpoint *endpoint, int fd, enum tcp_state state,
                                 struct address_text peer);
pslite_status tcp_connect(struct van_endpoint *base, const struct van_address *address, void *owner,
                          struct van_link **result, struct error *error);
/* Called when the socket of a connecting link has an event. */
void tcp_finish_connecting(struct tcp_link *link);

/* Puts the link in the epoll set, with the events that its state calls for. */
bool tcp_watch(struct tcp_link *link);
void tcp_unwatch(struct tcp_link *link);

/* Records an error for `poll` to report, and makes the socket readable so that the lane polls. */
void tcp_break(struct tcp_link *link, int cause);
/* Ends the link and tells the sink. Only inside `poll`. */
void tcp_fail(struct tcp_link *link, int cause);
bool tcp_close(struct van_link *base);

/* send.c */

void *tcp_reserve(struct van_link *base, size_t head_size);
void tcp_send(struct van_link *base, size_t head_size, const struct span *body);
void tcp_flush(struct van_link *base);
bool tcp_stop(struct van_link *base);
/* Sends more on a congested link, and returns whether that changed anything. */
bool tcp_resume_sending(struct tcp_link *link);

/* receive.c */

#define TCP_FIRST_READ_AHEAD (4 * KIB)

/* Reads and delivers a bounded amount, and returns whether anything happened. */
bool tcp_receive(struct tcp_link *link);

static inline struct tcp_link *tcp_link_of(struct van_link *base) {
  return CONTAINER_OF(base, struct tcp_link, base);
}

static inline struct tcp_endpoint *tcp_endpoint_of(struct van_endpoint *base) {
  return CONTAINER_OF(base, struct tcp_endpoint, base);
}

#endif
