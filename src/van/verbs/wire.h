/* What two RDMA vans say to each other. Every field is little-endian.
 *
 * A message is one SEND, and holds one or more frames. A frame is a `rdma_record`, then its
 * head, then a `rdma_source` if it has a body. The receiver fetches the body with READs. */
#ifndef PSLITE_VAN_VERBS_WIRE_H
#define PSLITE_VAN_VERBS_WIRE_H

#include <endian.h>
#include <stdint.h>

#define WIRE_MAGIC UINT32_C(0x524c5350) /* "PSLR" */
#define WIRE_VERSION 1

/* The private data of a connect and of its accept. */
struct rdma_hello {
  uint32_t magic;
  uint16_t version;
  uint16_t size;        /* of this struct; the device may pad it with zeros */
  uint32_t slot_size;   /* the largest message that the sender receives */
  uint32_t max_message; /* its port's max_msg_sz */
};

/* The private data of a reject. */
struct rdma_refusal {
  uint32_t magic;
  char reason[144]; /* terminated, unless it is full */
};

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
