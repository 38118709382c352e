/* Turns a link's messages into frames, the most urgent first, as far as its credit goes. */
#include "transport/device_link.h"
#include "transport/gate.h"
#include "transport/link.h"

#include <string.h>

/* Past this much, frames gain nothing from waiting for company. */
#define FLUSH_SIZE (64 * KIB)

/* After this much a link lets the driver look for answers, urgent messages and other links. */
#define TURN_SIZE (512 * KIB)

static bool has_credit(const struct link *link) {
  return link->spent - link->peer_credit < link->send_limit;
}

static uint64_t payload_size(const struct outgoing *message) {
  return wire_index_size(&message->wire) + message->wire.value_size;
}

/* Every head carries the counters, so any frame serves as an acknowledgement. */
static void stamp(struct link *link, struct wire_head *head) {
  if (!link_is_backed_up(link))
    link->granted = link->consumed;
  head->credit = link->granted;
  head->taken = link->taken;
  link->owes_ack = false;
  link->spoke = true;
}

static void hand_over(struct link *link, size_t head_size, const struct span *body) {
  const struct van_ops *ops = link->port->ops;
  ops->send(link->van, head_size, body);
  size_t size = head_size + (body ? body->size : 0);
  lane_count(&link->lane->counters.sent_bytes, (int64_t)size);
  link->unflushed += size;
  if (link->unflushed >= FLUSH_SIZE) {
    link->unflushed = 0;
    ops->flush(link->van);
  }
}

static void copy_payload(struct outgoing *message, uint64_t offset, char *to, size_t size) {
  size_t padding = round_up(size, 8) - size;
  while (size) {
    struct piece source = body_source(message, offset, SIZE_MAX);
    size_t part = min_size(source.size, size);
    memcpy(to, source.address, part);
    to += part;
    offset += part;
    size -= part;
  }
  if (padding)
    memset(to, 0, padding);
}

/* ---- Messages that fit in one head ---- */

static size_t whole_size(const struct outgoing *message) {
  return message->wire.head.type == WIRE_DONE
             ? sizeof(struct wire_head)
             : wire_message_size(&message->wire.head) + round_up(payload_size(message), 8);
}

static bool fits_whole(const struct link *link, const struct outgoing *message) {
  return whole_size(message) <= link->max_head && LIKELY(!message->device);
}

void *send_reserve_whole(struct link *link, const struct outgoing *message) {
  if (link->state != LINK_UP || link->queue.first || link->nesting || link->has_notices ||
      !has_credit(link) || !fits_whole(link, message))
    return NULL;
  return link->port->ops->reserve(link->van, whole_size(message));
}

void send_whole(struct link *link, struct outgoing *message, void *head) {
  struct wire_message *wire = &message->wire;
  size_t size = whole_size(message);
  stamp(link, &wire->head);
  if (wire->head.type == WIRE_DONE) {
    memcpy(head, &wire->head, sizeof wire->head);
  } else {
    wire->head.ordinal = link->next_ordinal++;
    memcpy(head, wire, offsetof(struct wire_message, tag));
    if (wire->head.flags & WIRE_TAG)
      memcpy((char *)head + offsetof(struct wire_message, tag), &wire->tag, sizeof wire->tag);
    copy_payload(message, 0, (char *)head + wire_message_size(&wire->head), payload_size(message));
  }
  message->state = OUTGOING_SENT;
  link->spent += link_cost(link, size, 0, wire->pull_size);
  hand_over(link, size, NULL);
  link_touch(link);
}

/* ---- Messages of any size ---- */

/* What one frame of a message will carry. */
struct plan {
  size_t struct_size;
  size_t inline_size;
  struct sent_body body;
  struct span span;
};

/* False if the link must wait for the peer to take a staged body. */
static bool plan_frame(struct link *link, struct outgoing *message, struct plan *plan) {
  bool first = message->state == OUTGOING_QUEUED;
  *plan = (struct plan){.struct_size = first ? wire_message_size(&message->wire.head)
                                             : sizeof(struct wire_data)};
  size_t room = link->max_head - plan->struct_size;
  uint64_t index_size = wire_index_size(&message->wire);
  uint64_t rest = payload_size(message) - message->sent;
  if (!first && rest <= room && !message->device) {
    plan->inline_size = rest;
    return true;
  }
  if (first && index_size <= room)
    plan->inline_size = index_size;
  bool go_inline = false;
  body_choose(link, message, message->sent + plan->inline_size, &plan->body, &plan->span,
              &go_inline);
  if (go_inline && !first)
    plan->inline_size = body_source(message, message->sent, room).size;
  return plan->body.size || go_inline;
}

/* False if the link has broken. */
static bool write_head(struct link *link, struct outgoing *message, const struct plan *plan,
                       char *head) {
  struct wire_message first = message->wire;
  struct wire_data data = {
      {.type = WIRE_DATA, .id = first.head.id}, message->sent, plan->inline_size};
  struct wire_head *common = message->state == OUTGOING_QUEUED ? &first.head : &data.head;
  stamp(link, common);
  common->ordinal = link->next_ordinal++;
  /* A request's own memory is freed by its reply; all else waits for the peer to say "taken". */
  if (plan->body.staged || (plan->body.size && first.head.type == WIRE_REPLY))
    common->flags |= WIRE_ANSWER;
  if (message->staying && plan->body.region == message->staying)
    common->flags |= WIRE_STAYS;
  memcpy(head, common, plan->struct_size);
  if (UNLIKELY(message->device) && plan->inline_size && message->sent >= wire_index_size(&first))
    return device_send_inline(link, message, head + plan->struct_size, plan->inline_size);
  copy_payload(message, message->sent, head + plan->struct_size, plan->inline_size);
  return true;
}

static void dequeue(struct link *link, struct outgoing *message) {
  heap_remove(&link->queue, &message->queued);
  lane_count(&link->lane->counters.unsent, -1);
}

static void stop_sending(struct link *link, struct outgoing *message) {
  list_remove(&message->sending);
  link->nesting--;
}

static void end_if_sent(struct link *link, struct outgoing *message) {
  if (message->sent != payload_size(message))
    return;
  stop_sending(link, message);
  message->state = OUTGOING_SENT;
  if (!message->exposed)
    link_side(link)->sent(link, message);
}

static bool goes_by_ipc(struct link *link, struct outgoing *message) {
  uint64_t index_size = wire_index_size(&message->wire);
  return message->sent >= index_size &&
         device_ipc_is_due(link, message, message->sent - index_size);
}

static enum progress send_queued_whole(struct link *link, struct outgoing *message) {
  void *head = link->port->ops->reserve(link->van, whole_size(message));
  if (!head)
    return VAN_IS_FULL;
  dequeue(link, message);
  send_whole(link, message, head);
  link_side(link)->sent(link, message);
  return MOVED;
}

static enum progress send_frame(struct link *link, struct outgoing *message) {
  bool first = message->state == OUTGOING_QUEUED;
  if (first && fits_whole(link, message))
    return send_queued_whole(link, message);
  if (UNLIKELY(message->device) && !first && goes_by_ipc(link, message)) {
    enum progress progress = device_ipc_send(link, message);
    end_if_sent(link, message);
    return progress;
  }
  struct plan plan;
  if (!plan_frame(link, message, &plan))
    return WAITS_FOR_PEER;
  size_t head_size = plan.struct_size + round_up(plan.inline_size, 8);
  char *head = link->port->ops->reserve(link->van, head_size);
  if (!head) {
    if (!plan.body.is_prefetched)
      body_release(link, &plan.body);
    return VAN_IS_FULL;
  }
  if (!write_head(link, message, &plan, head))
    return WAITS_FOR_PEER;
  message->sent += plan.inline_size;
  if (plan.body.size)
    body_commit(link, message, message->sent, &plan.body);
  link_note_body(link, plan.body.size);
  message->sent += plan.body.size;
  link->spent += link_cost(link, head_size, plan.body.size, first ? message->wire.pull_size : 0);
  hand_over(link, head_size, plan.body.size ? &plan.span : NULL);

  if (first) {
    dequeue(link, message);
    message->state = OUTGOING_SENDING;
    list_append(&link->sending, &message->sending);
    link->nesting++;
  }
  end_if_sent(link, message);
  return MOVED;
}

/* A begun message yields only to a higher priority, which keeps equal ones in order. */
static struct outgoing *most_urgent(struct link *link) {
  struct outgoing *queued =
      link->queue.first ? CONTAINER_OF(link->queue.first, struct outgoing, queued) : NULL;
  if (!link->nesting)
    return queued;
  struct outgoing *begun = CONTAINER_OF(link->sending.previous, struct outgoing, sending);
  bool passes =
      queued && queued->wire.priority > begun->wire.priority && link->nesting < WIRE_MAX_NESTING;
  return passes ? queued : begun;
}

/* ---- Notices, which need no credit ---- */

bool send_control(struct link *link, struct wire_head *head, size_t size) {
  void *room = link->port->ops->reserve(link->van, size);
  if (!room)
    return false;
  if (head->type == WIRE_ABORT || head->type == WIRE_FETCHED)
    head->ordinal = link->next_ordinal++;
  stamp(link, head);
  memcpy(room, head, size);
  hand_over(link, size, NULL);
  return true;
}

static bool send_notice(struct link *link, enum wire_type type, unsigned flags, uint32_t id) {
  struct wire_head head = {.type = (uint8_t)type, .flags = (uint8_t)flags, .id = id};
  return send_control(link, &head, sizeof head);
}

static bool send_notices(struct link *link) {
  struct transport *transport = link->lane->transport;
  for (; link->abort_count; link->abort_count--)
    if (!send_notice(link, WIRE_ABORT, 0, link->aborts[link->abort_count - 1]))
      return false;
  if (link->device && !device_ipc_send_verdict(link))
    return false;
  bool finishing = atomic_load(&transport->finishing);
  for (; link->apps_announced < atomic_load(&transport->service_count); link->apps_announced++) {
    struct wire_open open = transport->services[link->apps_announced]->open;
    if (!send_control(link, &open.head, sizeof open))
      return false;
  }
  if (finishing && !link->said_last) {
    if (!send_notice(link, WIRE_LAST, 0, 0))
      return false;
    link->said_last = true;
  }
  link->has_notices = false;
  return true;
}

/* False if the van is full, or the link has had its turn. */
static bool pump(struct link *link) {
  if (UNLIKELY(link->has_notices) && !send_notices(link))
    return false;
  for (uint32_t start = link->spent; link->state == LINK_UP && has_credit(link);) {
    struct outgoing *message = most_urgent(link);
    if (message && link->spent - start >= TURN_SIZE) {
      link->lane->has_more_to_send = true;
      link->lane->needs_driver = true;
      return false;
    }
    enum progress progress = message ? send_frame(link, message) : WAITS_FOR_PEER;
    if (progress != MOVED)
      return progress != VAN_IS_FULL;
  }
  return true;
}

void send_flush(struct link *link) {
  bool through = link->state != LINK_UP || pump(link);
  if (link->state == LINK_UP && (link->owes_ack || link->wants_ack || link_owes_credit(link))) {
    if (send_notice(link, WIRE_ACK, link->wants_ack ? WIRE_ANSWER : 0, 0))
      link->wants_ack = false;
    else
      through = false;
  }
  if (link->unflushed) {
    link->unflushed = 0;
    link->port->ops->flush(link->van);
  }
  if (through)
    list_remove(&link->dirty);
  else
    link_touch(link);
}

void send_message(struct link *link, struct outgoing *message) {
  message->exposed = 0;
  message->staying = NULL;
  if (LIKELY(!message->gate && list_empty(&link->gated)) || !gates_hold(link, message))
    send_ungated(link, message);
}

void send_ungated(struct link *link, struct outgoing *message) {
  void *head = send_reserve_whole(link, message);
  if (head) {
    send_whole(link, message, head);
    link_side(link)->sent(link, message);
    return;
  }
  message->state = OUTGOING_QUEUED;
  message->sent = 0;
  if (message->chunked)
    message->cutter = cutter_for(&message->wire, message->lengths);
  heap_push(&link->queue, &message->queued, -(int64_t)message->wire.priority);
  lane_count(&link->lane->counters.unsent, 1);
  link_touch(link);
  pump(link);
}

void send_withdraw(struct link *link, struct outgoing *message) {
  if (link->device && link->device->out.message == message)
    device_send_discard(link);
  if (message->state == OUTGOING_GATED) {
    gates_withdraw(link, message);
  } else if (message->state == OUTGOING_QUEUED) {
    dequeue(link, message);
  } else {
    stop_sending(link, message);
    link->aborts[link->abort_count++] = message->wire.head.id;
    link->has_notices = true;
  }
  /* It will reach no handler, so nothing of it need stay beyond the bodies that are exposed. */
  if (message->staying)
    region_drop(message->staying);
  message->staying = NULL;
  message->state = OUTGOING_IDLE;
  link_touch(link);
}

/* Heads can be read out of order where a van runs ahead, so an older count is no error. */
bool send_take_counters(struct link *link, const struct wire_head *head) {
  if ((int32_t)(link->spent - head->credit) < 0 || (int32_t)(link->bodies_sent - head->taken) < 0)
    return false;
  if ((int32_t)(head->credit - link->peer_credit) > 0)
    link->peer_credit = head->credit;
  if ((int32_t)(head->taken - link->bodies_taken) > 0)
    bodies_taken(link, head->taken);
  if (link->queue.first || link->nesting)
    link_touch(link);
  return true;
}

void send_abandon(struct link *link) {
  bodies_detach(link);
  LIST_EACH (entry, &link->gated) {
    struct outgoing *message = CONTAINER_OF(entry, struct outgoing, sending);
    gates_withdraw(link, message);
    link_side(link)->sent(link, message);
  }
  while (link->nesting) {
    struct outgoing *message = CONTAINER_OF(link->sending.next, struct outgoing, sending);
    stop_sending(link, message);
    link_side(link)->sent(link, message);
  }
  while (link->queue.first) {
    struct outgoing *message = CONTAINER_OF(link->queue.first, struct outgoing, queued);
    dequeue(link, message);
    link_side(link)->sent(link, message);
  }
}
