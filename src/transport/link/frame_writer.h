/* Hands single frames to a link's van. Every function here needs the lane's lock. */
#ifndef PSLITE_TRANSPORT_LINK_FRAME_WRITER_H
#define PSLITE_TRANSPORT_LINK_FRAME_WRITER_H

#include "transport/link/credit.h"

/* Once this much is unflushed, batching further frames gains nothing. */
#define FRAME_FLUSH_SIZE (64 * KIB)

/* What came of an attempt to send a frame. */
enum send_result { SEND_DONE, SEND_WAITS_FOR_PEER, SEND_VAN_IS_FULL };

/* Has the loop flush the link, at the latest when the lane's lock is released. */
static inline void frames_schedule_flush(struct link *link) {
  if (list_empty(&link->writer.entry) && link->state == LINK_UP)
    list_append(&link_loop(link)->unflushed, &link->writer.entry);
}

/* Has the next flush send the notices that are due. */
static inline void frames_schedule_notices(struct link *link) {
  link->writer.has_notices = true;
  frames_schedule_flush(link);
}

/* Has the van send the frames that it has queued. */
static inline void frames_flush(struct link *link) {
  if (link->writer.unflushed_size) {
    link->writer.unflushed_size = 0;
    link->ops->flush(link->van);
  }
}

/* Fills in the counters of a head. `is_ordered` is true for the types that have an ordinal. */
static inline void frame_stamp(struct link *link, struct wire_head *head, bool is_ordered) {
  credit_stamp(link, head);
  if (is_ordered)
    head->ordinal = link->writer.next_ordinal++;
  link->keepalive.has_sent = true;
}

/* Queues the frame whose head has just been reserved and filled. `body` may be NULL. */
static inline void frame_send(struct link *link, size_t head_size, const struct span *body) {
  link->ops->send(link->van, head_size, body);
  size_t size = head_size + (body ? body->size : 0);
  lane_count(&link->lane->counters.sent_bytes, (int64_t)size);
  link->writer.unflushed_size += size;
  if (link->writer.unflushed_size >= FRAME_FLUSH_SIZE)
    frames_flush(link);
}

/* These two send a frame that needs no credit. They return false if the van is full. The first
 * takes a struct of `size` bytes that begins with `head`. */
bool frame_send_control(struct link *link, struct wire_head *head, size_t size);
bool frame_send_notice(struct link *link, enum wire_type type, uint32_t id);

/* Sends an ACK if one is due. Returns false if the van is full. */
bool frame_send_due_ack(struct link *link);

#endif
