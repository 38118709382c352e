/* The frames of a data link, as fixed little-endian structs.
 *
 * A link runs from a client to a server. The client is a worker, a guest or a server. The client
 * sends HELLO, and the server answers WELCOME or REFUSAL. After that they exchange messages:
 * requests and replies. A message's payload is its index (a request's keys, and then any lengths)
 * followed by its values. The message's first frame and any DATA frames carry the payload in order,
 * either in the head after the struct, or as the frame's body. A more urgent message may pass
 * between the frames of another. */
#ifndef PSLITE_TRANSPORT_LINK_WIRE_H
#define PSLITE_TRANSPORT_LINK_WIRE_H

#include "base/util.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are read as they lie in memory");

#define WIRE_VERSION 6
#define WIRE_SECRET_SIZE 32
#define WIRE_PROOF_SIZE 32
#define WIRE_HANDLE_SIZE 64
#define WIRE_MAX_KEYS ((size_t)1 << 28)
#define WIRE_MAX_VALUE_SIZE ((uint64_t)1 << 44)
#define WIRE_MAX_ERROR_SIZE 2000
#define WIRE_MAX_APPS 1024
#define WIRE_MAX_LINKS 128  /* between one client and one server */
#define WIRE_MAX_NESTING 16 /* messages that have begun and not ended, in one direction */
#define WIRE_MIN_WINDOW (64 * KIB)
#define WIRE_MAX_WINDOW GIB

enum wire_type {
  WIRE_HELLO = 1, /* a wire_greeting */
  WIRE_WELCOME,   /* a wire_greeting */
  WIRE_REFUSAL,   /* the reason follows the head, padded with zeros */
  WIRE_REQUEST,   /* a wire_message */
  WIRE_REPLY,     /* a wire_message */
  WIRE_DONE,      /* a successful reply that has no payload */
  WIRE_DATA,      /* a wire_data */
  WIRE_ABORT,     /* the rest of request `id` will not come, and the request gets no reply */
  WIRE_ACK,       /* carries only the head's counters, and serves as the keepalive */
  WIRE_OPEN,      /* a wire_open: the server has a handler for application `id` */
  WIRE_LAST,      /* a server will add no more handlers, or a client will send no more requests */
  WIRE_OFFER,     /* a wire_offer: the next bytes of message `id` can be copied from a GPU */
  WIRE_VERDICT,   /* answers the offer; `id` is a wire_verdict */
  WIRE_FETCHED,   /* the offered bytes of message `id` count as sent */
  WIRE_WINDOW,    /* from this frame on, its sender's window is `id` */
  WIRE_MOVE       /* later requests take the link of probe `id`, on which the server repeats this */
};

enum wire_verdict { WIRE_COPIED, WIRE_DECLINED, WIRE_FAILED };

/* The flags of a head. */
enum {
  /* Of any frame. */
  WIRE_WANTS_ACK = 16,
  WIRE_LASTS_UNTIL_REPLY =
      32, /* the body stays unchanged until the reply, even after it has been read */
  /* Of a request or a reply. */
  WIRE_LENGTHS = 4,
  WIRE_EXTENDED = 128, /* the struct includes its wire_extension */
  /* Of a request. */
  WIRE_PUSH = 1,
  WIRE_PULL = 2,
  WIRE_FOR_DEVICE = 64, /* the answer goes to a GPU */
  /* Of a failed reply. */
  WIRE_WRONG_EPOCH = 1, /* the request was routed by another shard map than the server's */
  WIRE_UNHANDLED = 8,   /* no handler saw the request */
  /* Of WIRE_OPEN: the two ways in which a handler sees a push before it is whole. */
  WIRE_CHUNKS = 1,
  WIRE_PLACES = 2,
  WIRE_ALL_APPS = 4, /* of WIRE_OPEN too: the handler takes the requests of every application */
  /* Of WIRE_OFFER. */
  WIRE_HAS_HANDLE = 1
};

struct wire_head {
  uint8_t type;
  uint8_t flags;
  uint16_t ordinal;     /* counts the link's REQUEST, REPLY, DATA, ABORT and FETCHED frames */
  uint32_t id;          /* the client's number for a request, which is reused after the reply */
  uint32_t credit;      /* the total cost of the peer's frames that this end has finished with */
  uint32_t bodies_read; /* how many of the peer's bodies this end has read to the end */
};

/* These fields travel only when one of them is not zero. The last three are zero unless the job has
 * replicas. */
struct wire_extension {
  uint64_t tag;
  uint64_t epoch; /* of the shard map by which the client chose the server */
  /* The client's lasting number for a push, from 1. It has WIRE_REPEATED if a server may have
   * applied the push already. */
  uint64_t sequence;
  uint64_t settled; /* the client will repeat no push whose sequence is lower */
  uint64_t origin;  /* of a push that a shard's owner passes on: the client that sent it */
};

#define WIRE_REPEATED (UINT64_C(1) << 63)

struct wire_message {
  struct wire_head head;
  union {
    int32_t command; /* of a request */
    int32_t status;  /* of a reply; the values of a failed reply are the failure's message */
  };
  int32_t priority;
  uint32_t app;
  uint32_t key_count;
  uint64_t value_size;
  uint64_t pull_size;
  struct wire_extension extension;
};

#define WIRE_PLAIN_MESSAGE_SIZE offsetof(struct wire_message, extension)

_Static_assert(WIRE_PLAIN_MESSAGE_SIZE == 48,
               "with a ring's prefix, a key and 64 bytes of value, it must fit two cache lines");

struct wire_data {
  struct wire_head head;
  uint64_t offset;      /* in the payload */
  uint64_t inline_size; /* 0 if the frame has a body */
};

/* The name of a type of values, padded with zeros. It is empty if the type is not declared. */
struct wire_type_name {
  char text[16];
};

struct wire_open {
  struct wire_head head;
  struct wire_type_name type;
};

struct wire_offer {
  struct wire_head head;
  uint64_t offset; /* in the payload */
  uint64_t size;
  uint64_t address; /* this and the rest refer to the sender's process */
  uint64_t allocation_id, allocation_base, allocation_size;
  uint8_t handle[WIRE_HANDLE_SIZE];
};

/* Says which link a greeting is for. The server's WELCOME repeats that of the HELLO. */
struct wire_link_name {
  uint32_t client_role, client_rank, client_incarnation;
  uint32_t server_rank, server_incarnation;
  uint32_t link_index;
  /* One of these two is 0, and the other rises with each HELLO, so that none can be replayed. The
   * link of an attempt replaces the route's link, and that of a probe stands by. */
  uint32_t attempt, probe;
};

struct wire_greeting {
  struct wire_head head;
  uint32_t version; /* keeps this position in every version */
  uint32_t window;
  uint32_t window_bound; /* to which the window may grow; 0 if it is fixed */
  uint32_t unused;
  uint64_t process;     /* a random number that stands for the sender's process */
  int64_t peer_timeout; /* the sender's, in nanoseconds */
  struct wire_link_name link;
  uint8_t proof[WIRE_PROOF_SIZE]; /* a hash of the fields above, keyed with the job's secret */
};

static inline unsigned wire_extension_flag(const struct wire_extension *extension) {
  return extension->tag | extension->epoch | extension->sequence | extension->origin ? WIRE_EXTENDED
                                                                                     : 0;
}

static inline size_t wire_message_size(const struct wire_head *head) {
  return head->flags & WIRE_EXTENDED ? sizeof(struct wire_message) : WIRE_PLAIN_MESSAGE_SIZE;
}

static inline uint64_t wire_index_size(const struct wire_message *message) {
  unsigned arrays = (message->head.type == WIRE_REQUEST) + !!(message->head.flags & WIRE_LENGTHS);
  return (uint64_t)message->key_count * sizeof(uint64_t) * arrays;
}

#endif
