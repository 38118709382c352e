#include "transport/message/receive.h"

#include "transport/gpu/ipc.h"
#include "transport/gpu/receive.h"
#include "transport/message/send.h"

#include <string.h>

bool receive_head(struct link *link, const struct van_frame *from, struct frame *frame) {
  return frame_read(link, from, frame) && send_take_counts(link, &frame->head);
}

static void copy_to_pieces(struct incoming *message, uint64_t offset, const char *bytes,
                           size_t size) {
  while (size) {
    struct piece piece = cursor_at(&message->values, offset);
    size_t part = min_size(piece.size, size);
    memcpy(piece.address, bytes, part);
    bytes += part;
    offset += part;
    size -= part;
  }
}

static bool is_intact(struct link *link) {
  return !link->credit.delivery.is_in_place || link_check_intact(link);
}

/* The message's values turn out not to lie in one place, so the `size` bytes that were left in the
 * sender's memory are copied now. */
static void end_view(struct link *link, struct incoming *message, uint64_t size) {
  const char *view = message->view;
  message->view = NULL;
  link->side->choose(link, message, VIEW_NONE);
  /* This frame may have no body, but it is only now that the earlier bodies are read. */
  link->credit.delivery.is_in_place = true;
  if (is_intact(link) && message->destination == TO_PIECES) {
    copy_to_pieces(message, 0, view, size);
    is_intact(link);
  }
}

static void take_values(struct link *link, struct incoming *message, const char *bytes, size_t size,
                        enum view where, bool lasts_until_reply) {
  uint64_t offset = message->arrived - message->index_size;
  if (message->destination == TO_UNDECIDED) {
    link->side->choose(link, message,
                       lasts_until_reply || size == message->wire.value_size ? where : VIEW_NONE);
    if (message->destination == TO_VIEW)
      message->view = bytes;
  } else if (message->destination == TO_VIEW &&
             (!lasts_until_reply || bytes != message->view + offset)) {
    end_view(link, message, offset);
  }
  if (UNLIKELY(message->gpu) && message->destination == TO_PIECES) {
    gpu_receive_bytes(link, message, offset, bytes, size, where == VIEW_IN_BODY);
  } else if (message->destination == TO_PIECES) {
    copy_to_pieces(message, offset, bytes, size);
    if (where == VIEW_IN_BODY)
      atomic_fetch_add(&link->lane->counters.copied_bytes, size);
  } else if (message->destination == TO_CHUNKS && is_intact(link)) {
    link->side->chunk(link, message, offset, bytes, size);
  }
}

static void take_payload(struct link *link, struct incoming *message, const char *bytes,
                         size_t size, enum view where, bool lasts_until_reply) {
  if (message->arrived < message->index_size) {
    size_t part = min_size(size, message->index_size - message->arrived);
    if (message->index)
      memcpy(message->index + message->arrived, bytes, part);
    message->arrived += part;
    bytes += part;
    size -= part;
  }
  if (size) {
    take_values(link, message, bytes, size, where, lasts_until_reply);
    message->arrived += size;
  }
  message->placed = message->arrived;
}

void receive_inline(struct link *link, struct incoming *message, const struct frame *frame) {
  if (frame->inline_size)
    take_payload(link, message, frame->inline_bytes, frame->inline_size, VIEW_IN_HEAD, false);
}

/* A body in the peer's memory is checked before it is read as well as afterwards, because it may be
 * copied straight into the application's own memory. */
static void take_body(struct link *link, struct incoming *message, const char *body, size_t size,
                      bool lasts_until_reply) {
  link_note_body(link, size);
  if (UNLIKELY(link->gpu))
    gpu_receive_before_body(link, message);
  if (is_intact(link)) {
    take_payload(link, message, body, size, VIEW_IN_BODY, lasts_until_reply);
    is_intact(link);
  }
}

/* The last frame is settled before the side sees the message, unless the side reads it in place. */
static void deliver(struct link *link, struct incoming *message) {
  if (message->destination == TO_UNDECIDED)
    link->side->choose(link, message, VIEW_NONE);
  if (UNLIKELY(message->gpu))
    gpu_receive_finish(link, message);
  if (message->destination == TO_VIEW)
    link->credit.delivery.reader = message;
  else
    credit_end_delivery(link);
  if (link->state == LINK_UP) {
    frame_close_message(link, message);
    link->side->arrived(link, message);
  }
}

void receive_advance(struct link *link, struct incoming *message) {
  if (message && message->arrived == message->total && link->state == LINK_UP)
    deliver(link, message);
  credit_end_delivery(link);
  if (credit_is_due(link))
    send_flush(link);
  else if (link->credit.owes_ack)
    frames_schedule_flush(link);
}

static void abandon(struct link *link, struct incoming *message) {
  frame_close_message(link, message);
  link->side->abandoned(link, message);
}

static void take_notice(struct link *link, const struct frame *frame) {
  if (frame->head.type == WIRE_ABORT && link->side->incoming_type == WIRE_REQUEST) {
    struct incoming *message =
        frame_is_next(link, &frame->head) ? frame_find_message(link, &frame->head) : NULL;
    if (message) {
      gpu_receive_drain(link);
      abandon(link, message);
    }
  } else if (UNLIKELY(frame->head.type == WIRE_WINDOW)) {
    window_take_notice(link, frame->head.id);
  } else if (frame->head.type != WIRE_ACK && credit_charge(link, frame->cost)) {
    link->side->notice(link, frame);
  }
}

void receive_frame(void *owner, const struct van_frame *from, const void *body, bool in_place) {
  struct link *link = owner;
  if (UNLIKELY(link->state != LINK_UP)) {
    if (link->state == LINK_GREETING)
      link->side->greeted(link, from);
    return;
  }
  struct frame frame;
  if (!receive_head(link, from, &frame))
    return;
  credit_begin_delivery(link, frame_debt_of(&frame, from->body_size), in_place && from->body_size);
  struct incoming *message = NULL;
  if (UNLIKELY(frame.head.type >= WIRE_OFFER && frame.head.type <= WIRE_FETCHED)) {
    message = gpu_ipc_receive(link, from, &frame.head);
    if (frame.head.type == WIRE_OFFER)
      send_flush(link); /* the peer is waiting for the verdict */
  } else if (frame.head.type != link->side->incoming_type && frame.head.type != WIRE_DATA) {
    take_notice(link, &frame);
  } else {
    message = frame_accept(link, &frame, from->body_size);
    if (!message)
      return;
    receive_inline(link, message, &frame);
    if (from->body_size)
      take_body(link, message, body, from->body_size,
                in_place && (frame.head.flags & WIRE_LASTS_UNTIL_REPLY));
  }
  receive_advance(link, message);
}

void receive_abandon(struct link *link) {
  while (link->reader.open_count)
    abandon(link, CONTAINER_OF(link->reader.open.next, struct incoming, entry));
}
