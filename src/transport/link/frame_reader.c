#include "transport/link/frame_reader.h"

#include <string.h>

#define MAX_OPEN_MESSAGES (WIRE_MAX_NESTING + VAN_MAX_LANDINGS + 2)

/* Copies the rest of a struct of `size` bytes, whose wire_head has been copied. */
static inline bool read_struct(struct link *link, const struct van_frame *from, struct frame *frame,
                               size_t size) {
  if (from->head_size < size) {
    link_reject(link, "a frame that is cut short");
    return false;
  }
  size_t common = sizeof frame->head;
  memcpy((char *)frame + common, (const char *)from->head + common, size - common);
  frame->inline_bytes = (const char *)from->head + size;
  frame->inline_size = from->head_size - size;
  return true;
}

static bool read_message(struct link *link, const struct van_frame *from, struct frame *frame) {
  const struct wire_message *wire = &frame->message;
  frame->message.extension = (struct wire_extension){0};
  if (!(frame->head.flags & WIRE_EXTENDED
            ? read_struct(link, from, frame, sizeof *wire)
            : read_struct(link, from, frame, WIRE_PLAIN_MESSAGE_SIZE)))
    return false;
  if (wire->key_count > WIRE_MAX_KEYS || wire->value_size > WIRE_MAX_VALUE_SIZE)
    return link_reject(link, "a message beyond the limits");
  uint64_t index_size = wire_index_size(wire);
  if (frame->inline_size >= index_size + wire->value_size)
    frame->inline_size = index_size + wire->value_size;
  else if (frame->inline_size != 0 && frame->inline_size != index_size)
    return link_reject(link, "a message whose head holds only a part of it");
  frame->cost = credit_cost(link, from->head_size, from->body_size, wire->pull_size);
  return true;
}

static bool read_data(struct link *link, const struct van_frame *from, struct frame *frame) {
  if (!read_struct(link, from, frame, sizeof frame->data))
    return false;
  if (frame->data.inline_size > frame->inline_size || !frame->data.inline_size == !from->body_size)
    return link_reject(link, "a data frame of impossible size");
  frame->inline_size = frame->data.inline_size;
  frame->cost = credit_cost(link, from->head_size, from->body_size, 0);
  return true;
}

bool frame_read(struct link *link, const struct van_frame *from, struct frame *frame) {
  link->keepalive.has_received = true;
  if (from->head_size < sizeof frame->head)
    return link_reject(link, "a frame that is cut short");
  memcpy(&frame->head, from->head, sizeof frame->head);
  if (frame->head.type == link->side->incoming_type)
    return read_message(link, from, frame);
  if (frame->head.type == WIRE_DATA)
    return read_data(link, from, frame);
  if (UNLIKELY(frame->head.type == WIRE_OPEN) &&
      !read_struct(link, from, frame, sizeof frame->open))
    return false;
  frame->inline_size = 0;
  frame->cost = frame->head.type == WIRE_DONE ? credit_cost(link, from->head_size, 0, 0) : 0;
  return from->body_size == 0 || link_reject(link, "a body with a frame that takes none");
}

bool frame_is_next(struct link *link, const struct wire_head *head) {
  return head->ordinal == link->reader.next_ordinal++ || link_reject(link, "a frame out of order");
}

struct incoming *frame_find_message(struct link *link, const struct wire_head *head) {
  struct list *open = &link->reader.open;
  for (struct list *entry = open->previous; entry != open; entry = entry->previous) {
    struct incoming *message = CONTAINER_OF(entry, struct incoming, entry);
    if (message->wire.head.id == head->id && message->placed < message->total)
      return message;
  }
  link_reject(link, "more of a message that it had not begun");
  return NULL;
}

static struct incoming *begin_message(struct link *link, const struct wire_message *wire) {
  if (link->reader.open_count == MAX_OPEN_MESSAGES) {
    link_reject(link, "too many unfinished messages");
    return NULL;
  }
  struct incoming *message = link->side->begin(link, wire);
  if (!message)
    return NULL;
  message->wire = *wire;
  message->index_size = wire_index_size(wire);
  message->total = message->index_size + wire->value_size;
  message->placed = 0;
  message->arrived = 0;
  message->landings = 0;
  message->transient = NULL;
  message->view = NULL;
  message->region = NULL;
  message->gpu = NULL;
  message->fetched = 0;
  message->destination = TO_UNDECIDED;
  list_append(&link->reader.open, &message->entry);
  link->reader.open_count++;
  return message;
}

struct incoming *frame_accept(struct link *link, const struct frame *frame, size_t body_size) {
  if (!frame_is_next(link, &frame->head) || !credit_charge(link, frame->cost))
    return NULL;
  size_t size = frame->inline_size + body_size;
  lane_count(&link->lane->counters.received_bytes, (int64_t)size);
  bool continues = frame->head.type == WIRE_DATA;
  struct incoming *message =
      continues ? frame_find_message(link, &frame->head) : begin_message(link, &frame->message);
  if (message && ((continues && frame->data.offset != message->placed) ||
                  size > message->total - message->placed)) {
    link_reject(link, "data beyond the end of its message");
    return NULL;
  }
  return message;
}
