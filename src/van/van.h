/* What a van is: a way to move frames, reliably and in order, over links between two nodes. It
 * knows nothing of keys, roles or ranks.
 *
 * A frame is a small head, which the sender builds in the van's own buffer, and optionally a large
 * body, which stays in the sender's memory. The transport above does the flow control: it bounds
 * the frames in flight, and it leaves a body unchanged until the peer's transport has said that it
 * has all of it, or the link is stopped. A van therefore reports no completion of a send, and may
 * queue what arrives. (A peer with more than VAN_MAX_UNREAD frames unread is breaking the rules,
 * unless `widen` has been called for the link.)
 *
 * A node opens a van once, and one endpoint of it for each lane. Every call on an endpoint and its
 * links is made under that lane's lock, though not always by the same thread, and none blocks
 * unless its comment says so. The sink's callbacks may release the lock while they run: `reserve`,
 * `send`, `flush` and `can_send_from` can then be called on any link of the endpoint, but nothing
 * else. Those four never call the sink; an error that they meet is kept and reported by `poll`. */
#ifndef PSLITE_VAN_VAN_H
#define PSLITE_VAN_VAN_H

#include "base/error.h"
#include "memory/memory.h"
#include "net/net.h"

#include <net/if.h>
#include <netinet/in.h>

#define VAN_MIN_HEAD 256        /* every link takes heads of this size */
#define VAN_MAX_HEAD (16 * KIB) /* and none takes larger ones than this */
#define VAN_MAX_BODY (1 * MIB)
#define VAN_MAX_UNREAD 8192
#define VAN_SECRET_SIZE 32
#define VAN_ADDRESS_CAPACITY 1024
#define VAN_MAX_IP_ADDRESSES 8 /* of one listener; that many always fit in its address text */

union ip_address {
  struct sockaddr any;
  struct sockaddr_in v4;
  struct sockaddr_in6 v6;
};

static inline socklen_t ip_address_size(const struct sockaddr *address) {
  return address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
}

/* Where a listener is, as van_address_parse has read it. It may be copied. */
struct van_address {
  char text[VAN_ADDRESS_CAPACITY];            /* for messages */
  unsigned ip_count;                          /* 0 for a van that does not use IP */
  union ip_address ips[VAN_MAX_IP_ADDRESSES]; /* with their ports */
};

/* Each van embeds the next three structs in its own. The van fills them in, and the transport
 * reads them. */
struct van {
  const struct van_ops *ops;
};

struct van_endpoint {
  const struct van_ops *ops;
  /* After `arm`, this descriptor becomes readable when `poll` has work. It is -1 for a van that can
   * only be polled. Such a van needs no `arm`, and the transport polls it at short intervals
   * instead of sleeping. */
  int fd;
  /* A listener's address, which peers parse and pass to `connect`. Printable, without newlines.
   * The van of a single rail leaves VAN_RAIL_SEPARATOR out of it. */
  char address[VAN_ADDRESS_CAPACITY];
  /* If `ops->reach` is set, this is a slab with those traits, of at least 8 KiB. The transport
   * copies bodies through it when they lie in other memory. The endpoint owns it. */
  struct region *transit;
  uint64_t work_requests, doorbells, completions; /* see pslite_stats */
};

struct van_link {
  size_t max_head; /* known once connected */
  size_t window;   /* the bytes in flight that the link's speed calls for, or 0 for the default */
  /* A van that may hold frames back sets this when frames arrive. The transport clears it. */
  bool heard;
};

/* Where a part of a body is to go. */
struct van_landing {
  struct span span; /* not empty; in a region with `ops->reach`, if that is set */
  void *cookie;     /* the transport's */
};

/* A frame as it arrives. `head` is aligned to 8 bytes and valid during the callback. It may lie in
 * memory that the peer can write, so the transport copies it before checking it. */
struct van_frame {
  const void *head;
  size_t head_size;
  size_t body_size; /* the van has checked both sizes against the maxima */
};

/* The callbacks through which a van reports to the transport. Only `poll` calls them. `owner` is
 * the transport's handle for a link. */
struct van_sink {
  /* A peer has connected to a listener, and `link` can send. Returns its owner, or NULL to have the
   * van close it. `from` describes the peer, for messages. */
  void *(*accepted)(void *context, struct van_link *link, const char *from);

  /* A link made by `connect` can now send. */
  void (*connected)(void *owner);

  /* The link could not be made, or has ended. The van first delivers the frames that had arrived
   * whole, if it can. It calls this at most once, and reports no more traffic for the link
   * afterwards. `reason` is a message for users. `absent` means that nothing listens at the
   * address. The transport will stop the link. */
  void (*failed)(void *owner, const char *reason, bool absent);

  /* A frame with no body, or with one that the van has in memory already: `body` is then readable
   * during the call, and is aligned to 8 bytes or as the sender's was. If `in_place`, it is the
   * sender's very memory, and stays mapped until `close`. */
  void (*frame)(void *owner, const struct van_frame *frame, const void *body, bool in_place);

  /* A van that can put a body wherever the transport wants it may use these two for that body. Each
   * body is delivered either by `frame` or by these. `place` asks for a landing for the body's
   * bytes from `offset` on. If the landing holds only some of them, the van asks again for the
   * rest. The van calls `landed` when a landing is full.
   *
   * Bodies are placed in order, and `landed` and `frame` are called in the order of sending. To
   * keep several transfers going, a van may place a body while earlier frames or landings of the
   * link are undelivered. It then passes true for `ahead`.
   *
   * `place` returns false if the transport has no landing now. The van then asks again after the
   * next `landed` or `frame` on any link of the endpoint, in every thorough `poll`, and in the
   * first `poll` after any `close`, which `arm` covers. `place` never returns false to a van that
   * has no `reach` and does not place ahead. A link may have at most VAN_MAX_LANDINGS open
   * landings. The open landings of a stopped link get no `landed`. */
  bool (*place)(void *owner, const struct van_frame *frame, size_t offset, bool ahead,
                struct van_landing *landing);
  void (*landed)(void *owner, const struct van_landing *landing);

  /* Ends a `stop` that returned false. */
  void (*stopped)(void *owner);

  /* Ends a `close` that returned false. */
  void (*closed)(void *owner);
};

#define VAN_MAX_LANDINGS 32

#define VAN_MAX_RAILS 8
#define VAN_RAIL_SEPARATOR "|" /* between the addresses of a listener's rails */

/* A rail is one network interface, with its address on the network that it leads to. */
struct van_rail {
  char interface[IF_NAMESIZE];
  union ip_address address, mask; /* with port 0 */
  char device[64];                /* the van's own name for the adapter, or empty */
  unsigned port;                  /* of `device` */
  uint64_t bits_per_second;       /* 0 if unknown */
  bool is_advertised;             /* the node listens, and advertises `address` as its own */
};

/* Hears how a node chooses its rails, for pslite doctor. `reason` says why the node passes the rail
 * over, or is NULL if the node has opened it. A later call about a rail replaces an earlier one. */
struct rail_observer {
  void (*hear)(void *context, const struct van_rail *rail, const char *reason);
  void *context;
};

static inline const char *van_rail_name(const struct van_rail *rail) {
  return rail->interface[0] ? rail->interface : rail->device;
}

/* What a van is opened with. The pointers outlive the van. */
struct van_config {
  const struct settings *settings;
  const struct hosts *hosts;
  struct log *log;
  struct memory *memory;
  unsigned endpoint_count; /* how many endpoints the node may open */
  size_t link_count;       /* how many links it expects over all of them */
  /* The address that the first link will go to; NULL on a node that listens. Valid during `open`.
   */
  const struct van_address *first_peer;
  /* One of the rails that `find_rails` listed, or NULL for a van without that operation or when it
   * listed none. The van listens and connects on this rail alone. */
  const struct van_rail *rail;
  /* On how many rails the node opens this van, each with an `open` of its own; 0 means 1. They
   * share one budget of pinned memory. */
  unsigned rail_count;
  const struct rail_observer *observer; /* may be NULL */
};

struct van_endpoint_config {
  const struct van_sink *sink; /* outlives the endpoint */
  void *context;               /* for `accepted` */
  bool listens;
  int port;              /* to listen on, for a van that has ports; 0: any */
  size_t link_count;     /* how many links to expect; more may come */
  bool needs_no_transit; /* the endpoint of another rail has the slab that serves both */
  /* The job's secret, for a van whose links expose memory before the transport's greeting. It
   * outlives the endpoint, and is filled in before the first `connect` or `poll`. With NULL, such a
   * van lets the endpoint link only to itself. */
  const uint8_t *secret;
};

struct van_ops {
  const char *name;
  /* REGION_SHARED or REGION_PINNED: bodies and landings must lie in such regions. 0: anywhere. */
  unsigned reach;
  bool same_host_only;
  bool has_ports;       /* its addresses are a host and a TCP port */
  bool accepts_in_poll; /* `connected` comes only once the listener has polled */
  bool has_threads;     /* it has its own threads, which move the bytes */
  bool can_encrypt;     /* honours settings->encrypt */
  bool lends_bodies;    /* delivers every body through `frame`, and never calls `place` */
  unsigned descriptors; /* the most file descriptors that one link takes */

  /* Optional, and called only by van_address_parse. Checks `address->text`, which came from a peer,
   * and fills in the other fields, which are zero. Returns false if the text is not an address of
   * this van. Any thread may call it, and the van need not be open. */
  bool (*parse_address)(struct van_address *address);

  /* Optional, and called before `open`; it may block briefly. Lists the rails on which the van
   * could work, the best for this process first. If DMLC_INTERFACE names several interfaces, it
   * lists exactly those of them that the van can use, in that order. It fails as `open` does. */
  pslite_status (*find_rails)(const struct van_config *config, struct van_rail rails[VAN_MAX_RAILS],
                              unsigned *count, struct error *error);

  /* These two may block briefly, and release everything when they fail. PSLITE_UNAVAILABLE from
   * `open` means that the host does not have this van. Any other failure deserves a warning. */
  pslite_status (*open)(const struct van_config *config, struct van **van, struct error *error);
  pslite_status (*open_endpoint)(struct van *van, const struct van_endpoint_config *config,
                                 struct van_endpoint **endpoint, struct error *error);

  /* Called after `close` on each of the endpoint's links. It frees the links that still linger,
   * without calling the sink. It may block briefly. */
  void (*close_endpoint)(struct van_endpoint *endpoint);

  /* Called after the van's endpoints are closed. */
  void (*close_van)(struct van *van);

  /* Starts one attempt at a link: `connected` or `failed` follows. The transport sets the deadline
   * and does the retrying. The connecting side always sends first. `address` comes from
   * van_address_parse, and is valid during the call. */
  pslite_status (*connect)(struct van_endpoint *endpoint, const struct van_address *address,
                           void *owner, struct van_link **link, struct error *error);

  /* Returns room for a head of `head_size` bytes, aligned to 8 bytes. `head_size` is a multiple of
   * 8, and at most `max_head`. Returns NULL if the link is full for now. The `poll` that later
   * makes room counts that as work, and `arm` covers it too. A reservation need not be sent. */
  void *(*reserve)(struct van_link *link, size_t head_size);

  /* Queues the frame whose head was just reserved and filled. `body` is NULL, or not empty. */
  void (*send)(struct van_link *link, size_t head_size, const struct span *body);

  /* Starts sending the queued frames. Those that cannot go now are sent during later calls of
   * `poll`. A van may also send frames before they are flushed. */
  void (*flush)(struct van_link *link);

  /* Optional. Whether bodies in `region`, which has the traits of `reach`, can go over this link;
   * always true for the transit slab. Called before each such `reserve`. */
  bool (*can_send_from)(struct van_link *link, struct region *region);

  /* Optional. The shortest round trip that a connected link's network path has shown, or 0 if that
   * is unknown. It does not include the time that the peer takes to answer. */
  int64_t (*round_trip)(struct van_link *link);

  /* A van that has `round_trip` has this too. It prepares a link on a long path to have `size`
   * bytes in flight, and may block briefly. Returns the most that the kernel allows. */
  size_t (*widen)(struct van_link *link, size_t size);

  /* Optional. False if the peer has stopped the link, so that bodies lent in place may have changed
   * while they were read. */
  bool (*intact)(struct van_link *link);

  /* A van that has `intact` has this too. It is called after `stop`, and returns whether the peer
   * may still be reading a body that it had found intact. */
  bool (*peer_is_reading)(struct van_link *link);

  /* Optional, and called only inside `frame`. It pins the memory of a body that is lent in place,
   * for copies to a GPU, and may block. The first refusal for a region is PSLITE_SYSTEM. Later
   * ones are PSLITE_UNAVAILABLE, and set no message. */
  pslite_status (*pin_body)(struct van_link *link, const void *body, int device,
                            struct error *error);

  /* Does a bounded amount of work, fairly among the links, and returns whether it did any. It is
   * called in a tight loop, so it should be cheap when idle: it may leave rare events (connections,
   * hang-ups) until `thorough`, which is true after every sleep and about every millisecond. */
  bool (*poll)(struct van_endpoint *endpoint, bool thorough);

  /* Called before the lane sleeps on `fd`. Returns false if there is work already. The next `poll`
   * undoes it. If another thread calls `reserve`, `send` or `flush` during the sleep and that
   * leaves work for `poll`, `fd` must become readable. */
  bool (*arm)(struct van_endpoint *endpoint);

  /* Ends the link's traffic, and makes the peer's end fail. Frames not yet sent may be lost. It may
   * block briefly, but not on the peer. Once the link has stopped, no landing will be written and
   * no body will be read by this process or its devices.
   *
   * Returns true if the link has stopped. Returns false if it is still stopping: the sink's
   * `stopped` then follows from a later `poll`, which `arm` covers, and until then the van may
   * still write landings and read bodies. After this call the sink gets no calls for the link other
   * than `stopped` and `closed`. */
  bool (*stop)(struct van_link *link);

  /* Frees a link that has stopped, once the transport reads nothing in place any more. Returns
   * false if the peer may still be reading our memory: the link then lingers until the peer has
   * closed its end or died, and `closed` follows. */
  bool (*close)(struct van_link *link);
};

/* Every van of this build, fastest first, up to a NULL. */
extern const struct van_ops *const van_table[];

/* Returns NULL if no van has that name. */
const struct van_ops *van_named(const char *name);

#endif
