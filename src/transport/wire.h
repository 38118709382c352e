/* The frames of a data link: fixed little-endian structs.
 *
 * A link runs from a worker to a server, and opens with HELLO and WELCOME (or REFUSAL). A message
 * is a request or a reply. Its payload is its index (a request's keys, then any lengths) followed
 * by its values. The first frame and any DATA frames carry the payload in order: in the head, after
 * the struct, or as the frame's body. A more urgent message may pass between another's frames. */
#ifndef PSLITE_TRANSPORT_WIRE_H
#define PSLITE_TRANSPORT_WIRE_H

#include "base/util.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are read as they lie in memory");

#define WIRE_VERSION 2
#define WIRE_SECRET_SIZE 32
#define WIRE_PROOF_SIZE 32
#define WIRE_HANDLE_SIZE 64
#define WIRE_MAX_KEYS ((size_t)1 << 28)
#define WIRE_MAX_VALUE_SIZE ((uint64_t)1 << 44)
#define WIRE_MAX_ERROR_SIZE 2000
#define WIRE_MAX_APPS 1024
#define WIRE_MAX_LINKS 128  /* between one worker and one server */
#define WIRE_MAX_NESTING 16 /* messages begun and not ended, in one direction */
#define WIRE_MIN_WINDOW (64 * KIB)
#define WIRE_MAX_WINDOW GIB

enum wire_type {
  WIRE_HELLO = 1, /* wire_greeting */
  WIRE_WELCOME,   /* wire_greeting */
  WIRE_REFUSAL,   /* the reason follows, padded with zeros */
  WIRE_REQUEST,   /* wire_message */
  WIRE_REPLY,     /* wire_message */
  WIRE_DONE,      /* the whole of a successful reply with no payload */
  WIRE_DATA,      /* wire_data */
  WIRE_ABORT,     /* the rest of request `id` will not come, and it gets no reply */
  WIRE_ACK,       /* carries only the counters; also the keepalive */
  WIRE_OPEN,      /* wire_open: the server has a handler for application `id` */
  WIRE_LAST,      /* from a server: it will open no more; from a worker: it has finished */
  WIRE_OFFER,     /* wire_offer: the next bytes of message `id` can be copied from a GPU */
  WIRE_VERDICT,   /* on the open offer; `id` is a wire_verdict */
  WIRE_FETCHED    /* the offered bytes of message `id` count as sent */
};

enum wire_verdict { WIRE_COPIED, WIRE_DECLINED, WIRE_FAILED };

enum {
  /* Of a message. */
  WIRE_PUSH = 1,
  WIRE_PULL = 2,
  WIRE_LENGTHS = 4,
  WIRE_UNHANDLED = 8,   /* of a failed reply: no handler saw the request */
  WIRE_FOR_DEVICE = 64, /* of a request: its answer goes to a GPU */
  WIRE_TAG = 128,
  /* Of any frame. */
  WIRE_ANSWER = 16, /* send the counters back soon */
  WIRE_STAYS = 32,  /* the body stays unchanged until the reply, also once it is taken */
  /* Of WIRE_OPEN: the handler sees a push before it is whole. */
  WIRE_CHUNKS = 1,
  WIRE_PLACES = 2,
  /* Of WIRE_OFFER. */
  WIRE_HAS_HANDLE = 1
};

struct wire_head {
  uint8_t type;
  uint8_t flags;
  uint16_t ordinal; /* counts REQUEST, REPLY, DATA, ABORT and FETCHED frames */
  uint32_t id;      /* the worker's number for a request, reused after the reply */
  uint32_t credit;  /* the total cost of the peer's frames that no longer count against it */
  uint32_t taken;   /* how many of the peer's bodies have been read to the end */
};

struct wire_message {
  struct wire_head head;
  int32_t command; /* in a reply, the status; after a failure the values are its message */
  int32_t priority;
  uint32_t app;
  uint32_t key_count;
  uint64_t value_size;
  uint64_t pull_size;
  uint64_t tag; /* travels only with WIRE_TAG */
};

struct wire_data {
  struct wire_head head;
  uint64_t offset;      /* in the payload */
  uint64_t inline_size; /* 0 if the frame has a body */
};

/* Padded with zeros; all zeros where the type is not declared. */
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
  uint64_t address; /* in the sender's process, as are the rest */
  uint64_t allocation_id, allocation_base, allocation_size;
  uint8_t handle[WIRE_HANDLE_SIZE];
};

struct wire_greeting {
  struct wire_head head;
  uint32_t version; /* stays here in every version */
  uint32_t window;
  uint64_t process;     /* a random number that stands for the sender's */
  int64_t peer_timeout; /* the sender's, in nanoseconds */
  uint32_t worker_rank, worker_incarnation;
  uint32_t server_rank, server_incarnation;
  uint32_t link_index;
  uint32_t attempt; /* rises with each HELLO for this link, so that none can be replayed */
  uint8_t proof[WIRE_PROOF_SIZE]; /* a hash of the above, keyed with the job's secret */
};

/* Without a tag, a key and 64 bytes of value fill just two cache lines of a shm ring. */
static inline size_t wire_message_size(const struct wire_head *head) {
  return head->flags & WIRE_TAG ? sizeof(struct wire_message) : offsetof(struct wire_message, tag);
}

static inline uint64_t wire_index_size(const struct wire_message *message) {
  unsigned arrays = (message->head.type == WIRE_REQUEST) + !!(message->head.flags & WIRE_LENGTHS);
  return (uint64_t)message->key_count * sizeof(uint64_t) * arrays;
}

#endif
