/* What two RDMA vans say to each other. Every field is little-endian.
 *
 * A message is one SEND, and holds one or more frames. A frame is a `rdma_record`, then its
 * head, then a `rdma_source` if it has a body. The receiver fetches the body with READs.
 *
 * If both ends have a receive queue for each link, they count credits, so that a SEND always finds
 * a free slot. On iWARP, a SEND that finds none ends the connection. A message costs one credit,
 * and an end starts with one fewer than its peer has slots. A credit message is a SEND of
 * CREDIT_SIZE bytes of any content. It costs nothing and takes the remaining slot. It returns more
 * than half of all credits, so two are never on their way at once. */
#ifndef PSLITE_VAN_VERBS_WIRE_H
#define PSLITE_VAN_VERBS_WIRE_H

#include <endian.h>
#include <stdint.h>

#define WIRE_MAGIC UINT32_C(0x524c5350) /* "PSLR" */
#define WIRE_VERSION 2

/* The private data of a connect, which holds at most 56 bytes, and of its accept. */
struct rdma_hello {
  uint32_t magic;
  uint16_t version;
  uint16_t size;        /* of this struct; the device may pad it with zeros */
  uint32_t slot_size;   /* the largest message that the sender receives */
  uint32_t max_message; /* its port's max_msg_sz */
  uint64_t nonce;       /* random in a connect; an accept repeats it */
  uint32_t link_slots;  /* in the link's own receive queue, or 0 if its links share one */
  uint8_t proof[28];    /* see hello.h */
};

/* The private data of a reject. */
struct rdma_refusal {
  uint32_t magic;
  uint32_t is_other_job; /* the proof was wrong */
  char reason[140];      /* terminated, unless it is full */
};

#define MIN_LINK_SLOTS 2
#define CREDIT_SIZE 1

/* How many credits one credit message returns to the sender that fills `link_slots` slots. */
static inline unsigned rdma_credit_batch(unsigned link_slots) {
  return link_slots - link_slots / 2;
}

struct rdma_record {
  uint32_t head_size; /* a multiple of 8 */
  uint32_t body_size;
};

struct rdma_source {
  uint64_t address;
  uint32_t key;
  uint32_t unused;
};

#define FRAME_OVERHEAD (sizeof(struct rdma_record) + sizeof(struct rdma_source))
#define MIN_SLOT_SIZE 512

#endif
