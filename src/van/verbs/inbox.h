/* Holds the frames that a link has received, and delivers them to the sink in order. */
#ifndef PSLITE_VAN_VERBS_INBOX_H
#define PSLITE_VAN_VERBS_INBOX_H

#include "van/verbs/rdma.h"

#include <string.h>

/* Checks and copies a message that has arrived. A malformed message fails the link. */
void rdma_inbox_add(struct rdma_link *link, const char *message, size_t size);

/* Gives the sink a bounded number of frames and landings. Returns whether more may be ready. */
bool rdma_inbox_deliver(struct rdma_link *link);

/* Reads the record at the start of `bytes`, without checking it. */
static inline struct van_frame rdma_frame_at(const char *bytes) {
  struct rdma_record record;
  memcpy(&record, bytes, sizeof record);
  return (struct van_frame){.head = bytes + sizeof record,
                            .head_size = le32toh(record.head_size),
                            .body_size = le32toh(record.body_size)};
}

/* The bytes that a frame takes in a message. */
static inline size_t rdma_frame_size(const struct van_frame *frame) {
  return sizeof(struct rdma_record) + frame->head_size +
         (frame->body_size ? sizeof(struct rdma_source) : 0);
}

#endif
