/* Joins a link's messages into its stream, and delivers the frames to the sink in order. */
#ifndef PSLITE_VAN_FABRIC_INBOX_H
#define PSLITE_VAN_FABRIC_INBOX_H

#include "van/fabric/fabric.h"

/* Copies `size` bytes of the stream, which belong at `offset`. Bytes that break the protocol fail
 * the link. It must not be called during a callback of the sink. */
void fabric_inbox_add(struct fabric_link *link, uint64_t offset, const char *bytes, size_t size);

/* Gives the sink a bounded number of frames and landings. Returns whether it gave any. */
bool fabric_inbox_deliver(struct fabric_link *link);

/* Reads the record at `offset`, without checking it. */
static inline struct van_frame fabric_inbox_frame(const struct fabric_inbox *inbox,
                                                  uint64_t offset) {
  const struct fabric_record *record = (const void *)fabric_buffer_at(&inbox->buffer, offset);
  return (struct van_frame){.head = record + 1,
                            .head_size = le32toh(record->head_size),
                            .body_size = le32toh(record->body_size)};
}

/* The bytes that a frame takes in the stream. */
static inline size_t fabric_frame_size(const struct van_frame *frame) {
  size_t size = sizeof(struct fabric_record) + frame->head_size;
  return frame->body_size ? size + sizeof(struct fabric_source) : size;
}

#endif
