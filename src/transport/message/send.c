#include "transport/message/send.h"

#include "transport/gpu/ipc.h"
#include "transport/gpu/send.h"
#include "transport/message/body.h"
#include "transport/message/held.h"
#include "transport/message/passing.h"

#include <string.h>

/* After sending this much, a link lets the driver look for replies, urgent messages and other
 * links' work. */
#define TURN_SIZE (512 * KIB)

static struct sender *sender_of(const struct link *link) {
  return &message_link_of(link)->sender;
}

static void copy_payload(struct outgoing *message, uint64_t offset, char *to, size_t size) {
  size_t padding = round_up(size, 8) - size;
  while (size) {
    struct piece source = outgoing_payload(message, offset, SIZE_MAX);
    size_t part = min_size(source.size, size);
    memcpy(to, source.address, part);
    to += part;
    offset += part;
    size -= part;
  }
  if (padding)
    memset(to, 0, padding);
}

/* Moves a message that is queued or being sent to another state, and to that state's container. */
static void move_message(struct link *link, struct outgoing *message, enum outgoing_state state) {
  struct sender *sender = sender_of(link);
  if (message->state == OUTGOING_QUEUED) {
    heap_remove(&sender->queue, &message->queued);
    lane_count(&link->lane->counters.unsent, -1);
  } else {
    sender->sending_count--;
  }
  list_remove(&message->entry);
  message->state = state;
  if (state == OUTGOING_SENDING) {
    list_append(&sender->sending, &message->entry);
    sender->sending_count++;
  } else {
    memory_drop_transient(&message->transient);
  }
}

/* ---- Messages that fit in one head ---- */

static size_t whole_size(const struct outgoing *message) {
  return message->wire.head.type == WIRE_DONE
             ? sizeof(struct wire_head)
             : wire_message_size(&message->wire.head) + round_up(outgoing_size(message), 8);
}

static bool fits_whole(const struct link *link, const struct outgoing *message) {
  return whole_size(message) <= link->terms.max_head && LIKELY(!message->gpu);
}

static struct head_room reserve_whole(struct link *link, const struct outgoing *message) {
  size_t size = whole_size(message);
  return (struct head_room){link->ops->reserve(link->van, size), size};
}

struct head_room send_reserve_whole(struct link *link, const struct outgoing *message) {
  const struct sender *sender = sender_of(link);
  if (link->state != LINK_UP || sender->queue.first || sender->sending_count ||
      link->writer.has_notices || !credit_is_left(link) || !fits_whole(link, message))
    return (struct head_room){0};
  return reserve_whole(link, message);
}

/* Copies one array of the index, which may be NULL. Returns where the copy ends. */
static inline char *copy_array(char *to, const uint64_t *array, size_t count) {
  if (!array)
    return to;
  if (count == 1)
    memcpy(to, array, sizeof *array);
  else
    memcpy(to, array, count * sizeof *array);
  return to + count * sizeof *array;
}

/* Fills in all that follows the wire_head. The padding is zeroed before the values reach into it.
 */
static void write_whole(struct outgoing *message, struct head_room room) {
  const struct wire_message *wire = &message->wire;
  size_t common = sizeof wire->head;
  memset(room.address + room.size - 8, 0, 8);
  memcpy(room.address + common, (const char *)wire + common, WIRE_PLAIN_MESSAGE_SIZE - common);
  char *to = room.address + WIRE_PLAIN_MESSAGE_SIZE;
  if (wire->head.flags & WIRE_EXTENDED)
    to = mempcpy(to, &wire->extension, sizeof wire->extension);
  to = copy_array(to, message->keys, wire->key_count);
  to = copy_array(to, message->lengths, wire->key_count);
  const struct piece *piece = message->values.piece;
  for (const char *end = to + wire->value_size; to < end; piece++)
    to = mempcpy(to, piece->address, min_size(piece->size, (size_t)(end - to)));
}

void send_whole(struct link *link, struct outgoing *message, struct head_room room) {
  const struct wire_message *wire = &message->wire;
  struct wire_head *head = (struct wire_head *)(void *)room.address;
  head->type = wire->head.type;
  head->flags = wire->head.flags;
  head->ordinal = 0;
  head->id = wire->head.id;
  frame_stamp(link, head, wire->head.type != WIRE_DONE);
  if (wire->head.type != WIRE_DONE)
    write_whole(message, room);
  message->state = OUTGOING_SENT;
  credit_spend(link, credit_cost(link, room.size, 0, wire->pull_size));
  frame_send(link, room.size, NULL);
  frames_schedule_flush(link);
}

static enum send_result send_queued_whole(struct link *link, struct outgoing *message) {
  struct head_room room = reserve_whole(link, message);
  if (!room.address)
    return SEND_VAN_IS_FULL;
  move_message(link, message, OUTGOING_SENT);
  send_whole(link, message, room);
  message_link_release(link, message);
  return SEND_DONE;
}

/* ---- Messages of any size ---- */

/* What a message's next frame will carry. */
struct frame_plan {
  size_t struct_size;
  size_t inline_size;
  struct sent_body body;
};

/* Returns false if the link must wait for the peer to read a staged body. */
static bool plan_frame(struct link *link, struct outgoing *message, struct frame_plan *plan) {
  bool is_first = message->state == OUTGOING_QUEUED;
  *plan = (struct frame_plan){.struct_size = is_first ? wire_message_size(&message->wire.head)
                                                      : sizeof(struct wire_data)};
  size_t room = link->terms.max_head - plan->struct_size;
  uint64_t index_size = wire_index_size(&message->wire);
  uint64_t rest = outgoing_size(message) - message->sent;
  if (!is_first && rest <= room && !message->gpu) {
    plan->inline_size = rest;
    return true;
  }
  if (is_first && index_size <= room)
    plan->inline_size = index_size;
  if (!body_choose(link, message, message->sent + plan->inline_size, &plan->body))
    return false;
  if (plan->body.kind == BODY_NONE && !is_first)
    plan->inline_size = outgoing_payload(message, message->sent, room).size;
  return true;
}

/* A body in a request's own memory needs no ACK, because the reply acknowledges it. Every other
 * body asks for one. */
static unsigned body_flags(const struct outgoing *message, const struct sent_body *body) {
  if (body->kind == BODY_NONE)
    return 0;
  if (body->kind != BODY_DIRECT || message->wire.head.type == WIRE_REPLY)
    return WIRE_WANTS_ACK;
  return message->lent_region && body->span.region == message->lent_region ? WIRE_LASTS_UNTIL_REPLY
                                                                           : 0;
}

/* Returns false if the link has broken. */
static bool write_head(struct link *link, struct outgoing *message, const struct frame_plan *plan,
                       char *head) {
  struct wire_message first = message->wire;
  struct wire_data data = {
      {.type = WIRE_DATA, .id = first.head.id}, message->sent, plan->inline_size};
  struct wire_head *common = message->state == OUTGOING_QUEUED ? &first.head : &data.head;
  frame_stamp(link, common, true);
  common->flags |= body_flags(message, &plan->body);
  memcpy(head, common, plan->struct_size);
  if (UNLIKELY(message->gpu) && plan->inline_size && message->sent >= wire_index_size(&first))
    return gpu_send_inline(link, message, head + plan->struct_size, plan->inline_size);
  copy_payload(message, message->sent, head + plan->struct_size, plan->inline_size);
  return true;
}

static void end_if_sent(struct link *link, struct outgoing *message) {
  if (message->sent != outgoing_size(message))
    return;
  move_message(link, message, OUTGOING_SENT);
  if (!message->exposed)
    message_link_release(link, message);
}

static bool goes_by_ipc(struct link *link, struct outgoing *message) {
  uint64_t index_size = wire_index_size(&message->wire);
  return message->sent >= index_size && gpu_ipc_is_due(link, message, message->sent - index_size);
}

static enum send_result send_next_frame(struct link *link, struct outgoing *message) {
  bool is_first = message->state == OUTGOING_QUEUED;
  if (is_first && fits_whole(link, message))
    return send_queued_whole(link, message);
  if (UNLIKELY(message->gpu) && !is_first && goes_by_ipc(link, message)) {
    enum send_result result = gpu_ipc_send(link, message);
    end_if_sent(link, message);
    return result;
  }
  struct frame_plan plan;
  if (!plan_frame(link, message, &plan))
    return SEND_WAITS_FOR_PEER;
  size_t head_size = plan.struct_size + round_up(plan.inline_size, 8);
  size_t body_size = plan.body.span.size;
  char *head = link->ops->reserve(link->van, head_size);
  if (!head) {
    body_cancel(link, &plan.body);
    return SEND_VAN_IS_FULL;
  }
  if (!write_head(link, message, &plan, head))
    return SEND_WAITS_FOR_PEER;
  message->sent += plan.inline_size;
  if (body_size)
    body_commit(link, message, message->sent, &plan.body);
  link_note_body(link, body_size);
  message->sent += body_size;
  passing_note_sent(link, message, plan.inline_size + body_size);
  credit_spend(link,
               credit_cost(link, head_size, body_size, is_first ? message->wire.pull_size : 0));
  frame_send(link, head_size, body_size ? &plan.body.span : NULL);
  if (is_first)
    move_message(link, message, OUTGOING_SENDING);
  end_if_sent(link, message);
  return SEND_DONE;
}

/* A message that has begun gives way only to a lower position, which keeps equal ones in order. */
static struct outgoing *most_urgent(struct sender *sender) {
  struct outgoing *queued =
      sender->queue.first ? CONTAINER_OF(sender->queue.first, struct outgoing, queued) : NULL;
  if (!sender->sending_count)
    return queued;
  struct outgoing *begun = CONTAINER_OF(sender->sending.previous, struct outgoing, entry);
  bool passes =
      queued && queued->queued.key < begun->queued.key && sender->sending_count < WIRE_MAX_NESTING;
  return passes ? queued : begun;
}

/* Returns false if the van is full. */
static bool send_notices(struct link *link) {
  struct sender *sender = sender_of(link);
  for (; sender->abort_count; sender->abort_count--)
    if (!frame_send_notice(link, WIRE_ABORT, sender->aborts[sender->abort_count - 1]))
      return false;
  if ((link->gpu && !gpu_ipc_send_verdict(link)) || !window_send_notice(link) ||
      !link->side->send_notices(link))
    return false;
  link->writer.has_notices = false;
  return true;
}

/* Returns false if more could be sent, but the van is full or the link has had its turn. */
static bool send_frames(struct link *link) {
  if (UNLIKELY(link->writer.has_notices) && !send_notices(link))
    return false;
  for (uint32_t start = link->credit.spent; link->state == LINK_UP && credit_is_left(link);) {
    struct outgoing *message = most_urgent(sender_of(link));
    if (message && link->credit.spent - start >= TURN_SIZE) {
      link_loop(link)->has_more_work = true;
      link_loop(link)->needs_driver = true;
      return false;
    }
    enum send_result result = message ? send_next_frame(link, message) : SEND_WAITS_FOR_PEER;
    if (result != SEND_DONE)
      return result != SEND_VAN_IS_FULL;
  }
  return true;
}

bool send_is_idle(const struct link *link) {
  const struct sender *sender = sender_of(link);
  return !sender->queue.first && !sender->sending_count && !sender->abort_count &&
         !held_has_any(link);
}

void send_flush(struct link *link) {
  bool is_through = link->state != LINK_UP || send_frames(link);
  if (link->state == LINK_UP && !frame_send_due_ack(link))
    is_through = false;
  frames_flush(link);
  if (is_through)
    list_remove(&link->writer.entry);
  else
    frames_schedule_flush(link);
}

void send_message(struct link *link, struct outgoing *message) {
  message->exposed = 0;
  message->lent_region = NULL;
  if (LIKELY(!message->stream_wait && !held_has_any(link)) || !held_try_hold(link, message))
    send_enqueue(link, message);
}

void send_enqueue(struct link *link, struct outgoing *message) {
  struct head_room room = send_reserve_whole(link, message);
  if (room.address) {
    send_whole(link, message, room);
    message_link_release(link, message);
    return;
  }
  message->state = OUTGOING_QUEUED;
  message->sent = 0;
  message->transient = NULL;
  if (message->is_chunked)
    message->cutter = cutter_for(&message->wire, message->lengths);
  heap_push(&sender_of(link)->queue, &message->queued, passing_choose_position(link, message));
  if (passing_was_allowed(message))
    list_init(&message->entry);
  else
    list_append(&sender_of(link)->waiting, &message->entry);
  lane_count(&link->lane->counters.unsent, 1);
  frames_schedule_flush(link);
  send_frames(link);
}

void send_withdraw(struct link *link, struct outgoing *message) {
  struct sender *sender = sender_of(link);
  gpu_send_discard(link, message);
  if (message->state == OUTGOING_SENDING) {
    sender->aborts[sender->abort_count++] = message->wire.head.id;
    frames_schedule_notices(link);
  }
  if (message->state == OUTGOING_HELD)
    held_remove(link, message);
  else
    move_message(link, message, OUTGOING_IDLE);
  /* No handler will read the message in place, so only its exposed bodies must stay unchanged. */
  if (message->lent_region)
    region_drop(message->lent_region);
  message->lent_region = NULL;
  frames_schedule_flush(link);
}

bool send_take_counts(struct link *link, const struct wire_head *head) {
  if (!credit_take_back(link, head->credit) || !bodies_take_count(link, head->bodies_read))
    return link_reject(link, "an acknowledgement of more than was sent");
  if (sender_of(link)->queue.first || sender_of(link)->sending_count) {
    if (UNLIKELY(window_can_grow(link)))
      window_adapt(link);
    frames_schedule_flush(link);
  }
  return true;
}

void send_abandon(struct link *link) {
  bodies_detach(link);
  held_abandon(link);
  for (struct outgoing *message; (message = most_urgent(sender_of(link)));) {
    bool had_begun = message->state == OUTGOING_SENDING;
    move_message(link, message, had_begun ? OUTGOING_CUT_SHORT : OUTGOING_IDLE);
    message_link_release(link, message);
  }
}
