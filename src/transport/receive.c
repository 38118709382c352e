/* Checks a link's frames and joins them into messages. Bodies that the van has in memory are
 * handled here; those that it puts in place, in landing.c. */
#include "transport/device_link.h"
#include "transport/link.h"

#include <string.h>

#define MAX_OPEN_MESSAGES (WIRE_MAX_NESTING + VAN_MAX_LANDINGS + 2)

static bool violation(struct link *link, const char *what) {
  link_violation(link, what);
  return false;
}

static inline bool read_struct(struct link *link, const struct van_frame *from, struct frame *frame,
                               size_t size) {
  if (from->head_size < size)
    return violation(link, "a frame that is cut short");
  size_t common = sizeof frame->head;
  memcpy((char *)frame + common, (const char *)from->head + common, size - common);
  frame->inline_bytes = (const char *)from->head + size;
  frame->inline_size = from->head_size - size;
  return true;
}

static bool read_message(struct link *link, const struct van_frame *from, struct frame *frame) {
  const struct wire_message *wire = &frame->message;
  frame->message.tag = 0;
  if (!(frame->head.flags & WIRE_TAG
            ? read_struct(link, from, frame, sizeof *wire)
            : read_struct(link, from, frame, offsetof(struct wire_message, tag))))
    return false;
  if (wire->key_count > WIRE_MAX_KEYS || wire->value_size > WIRE_MAX_VALUE_SIZE)
    return violation(link, "a message beyond the limits");
  uint64_t index_size = wire_index_size(wire);
  if (frame->inline_size >= index_size + wire->value_size)
    frame->inline_size = index_size + wire->value_size;
  else if (frame->inline_size != 0 && frame->inline_size != index_size)
    return violation(link, "a message whose head holds only a part of it");
  frame->cost = link_cost(link, from->head_size, from->body_size, wire->pull_size);
  return true;
}

static bool read_data(struct link *link, const struct van_frame *from, struct frame *frame) {
  if (!read_struct(link, from, frame, sizeof frame->data))
    return false;
  if (frame->data.inline_size > frame->inline_size || !frame->data.inline_size == !from->body_size)
    return violation(link, "a data frame of impossible size");
  frame->inline_size = frame->data.inline_size;
  frame->cost = link_cost(link, from->head_size, from->body_size, 0);
  return true;
}

bool receive_head(struct link *link, const struct van_frame *from, struct frame *frame) {
  link->heard = true;
  if (from->head_size < sizeof frame->head)
    return violation(link, "a frame that is cut short");
  memcpy(&frame->head, from->head, sizeof frame->head);
  if (!send_take_counters(link, &frame->head))
    return violation(link, "an acknowledgement of more than was sent");
  if (frame->head.type == link_side(link)->incoming_type)
    return read_message(link, from, frame);
  if (frame->head.type == WIRE_DATA)
    return read_data(link, from, frame);
  if (UNLIKELY(frame->head.type == WIRE_OPEN) &&
      !read_struct(link, from, frame, sizeof frame->open))
    return false;
  frame->inline_size = 0;
  frame->cost = frame->head.type == WIRE_DONE ? link_cost(link, from->head_size, 0, 0) : 0;
  return from->body_size == 0 || violation(link, "a body with a frame that takes none");
}

static bool charge(struct link *link, const struct frame *frame, size_t body_size) {
  link->received += frame->cost;
  lane_count(&link->lane->counters.received_bytes, (int64_t)(frame->inline_size + body_size));
  /* A sender with any credit left may send one whole frame. */
  return link->received - link->granted <= link->window + link->window / 2 ||
         violation(link, "more than its credit allows");
}

struct incoming *receive_find(struct link *link, const struct wire_head *head) {
  for (struct list *entry = link->open.previous; entry != &link->open; entry = entry->previous) {
    struct incoming *message = CONTAINER_OF(entry, struct incoming, open);
    if (message->wire.head.id == head->id && message->placed < message->total)
      return message;
  }
  link_violation(link, "more of a message that it had not begun");
  return NULL;
}

static struct incoming *begin(struct link *link, const struct wire_message *wire) {
  if (link->open_count == MAX_OPEN_MESSAGES) {
    link_violation(link, "too many unfinished messages");
    return NULL;
  }
  struct incoming *message = link_side(link)->begin(link, wire);
  if (!message)
    return NULL;
  message->wire = *wire;
  message->index_size = wire_index_size(wire);
  message->total = message->index_size + wire->value_size;
  message->placed = 0;
  message->arrived = 0;
  message->landings = 0;
  message->view = NULL;
  message->region = NULL;
  message->device = NULL;
  message->fetched = 0;
  message->destination = TO_UNDECIDED;
  list_append(&link->open, &message->open);
  link->open_count++;
  return message;
}

static void close_message(struct link *link, struct incoming *message) {
  list_remove(&message->open);
  link->open_count--;
}

bool receive_is_next(struct link *link, const struct wire_head *head) {
  return head->ordinal == link->expected_ordinal++ || violation(link, "a frame out of order");
}

struct incoming *receive_open(struct link *link, struct frame *frame, size_t body_size) {
  if (!receive_is_next(link, &frame->head) || !charge(link, frame, body_size))
    return NULL;
  bool continues = frame->head.type == WIRE_DATA;
  struct incoming *message =
      continues ? receive_find(link, &frame->head) : begin(link, &frame->message);
  if (!message)
    return NULL;
  if ((continues && frame->data.offset != message->placed) ||
      frame->inline_size + body_size > message->total - message->placed) {
    link_violation(link, "data beyond the end of its message");
    return NULL;
  }
  return message;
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
  const struct van_ops *ops = link->port->ops;
  if (!link->unsettled.in_place || !ops->intact || ops->intact(link->van))
    return true;
  error_set(&thread_error, "the peer closed it while a value was being read");
  link_break(link, CAUSE_FAILED, PSLITE_LINK_BROKEN);
  return false;
}

/* A view can grow only by bytes that follow it in the sender's own memory. */
static void leave_view(struct link *link, struct incoming *message, uint64_t size) {
  const char *view = message->view;
  message->view = NULL;
  link_side(link)->choose(link, message, OFFER_NONE);
  /* This frame may have no body, but those of earlier ones are read only now. */
  link->unsettled.in_place = true;
  if (is_intact(link) && message->destination == TO_PIECES) {
    copy_to_pieces(message, 0, view, size);
    is_intact(link);
  }
}

static void absorb_values(struct link *link, struct incoming *message, const char *bytes,
                          size_t size, enum offer offer, bool stays) {
  uint64_t offset = message->arrived - message->index_size;
  if (message->destination == TO_UNDECIDED) {
    link_side(link)->choose(link, message,
                            stays || size == message->wire.value_size ? offer : OFFER_NONE);
    if (message->destination == TO_VIEW)
      message->view = bytes;
  } else if (message->destination == TO_VIEW && (!stays || bytes != message->view + offset)) {
    leave_view(link, message, offset);
  }
  if (UNLIKELY(message->device) && message->destination == TO_PIECES) {
    device_receive_bytes(link, message, offset, bytes, size, offer == OFFER_BODY);
  } else if (message->destination == TO_PIECES) {
    copy_to_pieces(message, offset, bytes, size);
    if (offer == OFFER_BODY)
      atomic_fetch_add(&link->lane->counters.copied_bytes, size);
  } else if (message->destination == TO_CHUNKS && is_intact(link)) {
    link_side(link)->chunk(link, message, offset, bytes, size);
  }
}

static void absorb(struct link *link, struct incoming *message, const char *bytes, size_t size,
                   enum offer offer, bool stays) {
  if (message->arrived < message->index_size) {
    size_t part = min_size(size, message->index_size - message->arrived);
    if (message->index)
      memcpy(message->index + message->arrived, bytes, part);
    message->arrived += part;
    bytes += part;
    size -= part;
  }
  if (size) {
    absorb_values(link, message, bytes, size, offer, stays);
    message->arrived += size;
  }
  message->placed = message->arrived;
}

void receive_inline(struct link *link, struct incoming *message, const struct frame *frame) {
  if (frame->inline_size)
    absorb(link, message, frame->inline_bytes, frame->inline_size, OFFER_INLINE, false);
}

void receive_settle(struct link *link) {
  link->consumed += link->unsettled.cost;
  link->taken += link->unsettled.body;
  link->owes_ack |= link->unsettled.answer;
  memset(&link->unsettled, 0, sizeof link->unsettled);
}

/* The frame is settled before the application sees its message, unless that reads it in place. */
void receive_advance(struct link *link, struct incoming *message) {
  if (message && message->arrived == message->total && link->state == LINK_UP) {
    if (message->destination == TO_UNDECIDED)
      link_side(link)->choose(link, message, OFFER_NONE);
    if (UNLIKELY(message->device))
      device_receive_finish(link, message);
    if (message->destination == TO_VIEW)
      link->unsettled.borrower = message;
    else
      receive_settle(link);
    if (link->state == LINK_UP) {
      close_message(link, message);
      link_side(link)->arrived(link, message);
    }
  }
  receive_settle(link);
  if (link_owes_credit(link))
    send_flush(link);
  else if (link->owes_ack)
    link_touch(link);
}

static void receive_notice(struct link *link, const struct frame *frame) {
  if (frame->head.type == WIRE_ABORT && link_side(link)->incoming_type == WIRE_REQUEST) {
    struct incoming *message =
        receive_is_next(link, &frame->head) ? receive_find(link, &frame->head) : NULL;
    if (message) {
      device_receive_drain(link);
      close_message(link, message);
      link_side(link)->abandoned(link, message);
    }
  } else if (frame->head.type != WIRE_ACK && charge(link, frame, 0)) {
    link_side(link)->notice(link, frame);
  }
}

void receive_frame(void *owner, const struct van_frame *from, const void *body, bool in_place) {
  struct link *link = owner;
  if (UNLIKELY(link->state != LINK_UP)) {
    if (link->state == LINK_GREETING)
      link_side(link)->greet(link, from);
    return;
  }
  struct frame frame;
  if (!receive_head(link, from, &frame))
    return;
  link->unsettled.cost = frame.cost;
  link->unsettled.body = from->body_size != 0;
  link->unsettled.answer = frame.head.flags & WIRE_ANSWER;
  link->unsettled.in_place = in_place && from->body_size;
  struct incoming *message = NULL;
  if (UNLIKELY(frame.head.type >= WIRE_OFFER && frame.head.type <= WIRE_FETCHED)) {
    message = device_ipc_receive(link, from, &frame.head);
  } else if (frame.head.type != link_side(link)->incoming_type && frame.head.type != WIRE_DATA) {
    receive_notice(link, &frame);
  } else {
    message = receive_open(link, &frame, from->body_size);
    if (!message)
      return;
    receive_inline(link, message, &frame);
    if (from->body_size) {
      link_note_body(link, from->body_size);
      if (UNLIKELY(link->device))
        device_receive_next(link, message);
      /* What `place` returns is the application's own memory, so a check after the copy is late. */
      if (is_intact(link)) {
        absorb(link, message, body, from->body_size, OFFER_BODY,
               in_place && (frame.head.flags & WIRE_STAYS));
        is_intact(link);
      }
    }
  }
  receive_advance(link, message);
}

void receive_abandon(struct link *link) {
  while (link->open_count) {
    struct incoming *message = CONTAINER_OF(link->open.next, struct incoming, open);
    close_message(link, message);
    link_side(link)->abandoned(link, message);
  }
}
