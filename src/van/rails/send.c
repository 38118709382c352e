/* The sending half of a joined link. Each path sends its notices first, then the pulls, then the
 * heads if it carries those, and the pieces last. */
#include "van/rails/rails.h"

#include <stdlib.h>
#include <string.h>

/* A link holds back at most this much. Further frames stay in the transport, where an urgent frame
 * can overtake them. */
#define QUEUE_LIMIT (64 * KIB)

/* Far more than a peer can have pulled for its VAN_MAX_LANDINGS landings. */
#define MAX_SERVING 1024

static bool is_attached(const struct rails_link *link, const struct rails_departure *frame) {
  return !link->handle.inner->reach && frame->body.size <= RAILS_MAX_ATTACHED && !frame->was_sent;
}

static size_t new_size(const struct rails_link *link, const struct rails_departure *frame) {
  return frame->was_sent ? 0 : frame->head_size + (is_attached(link, frame) ? frame->body.size : 0);
}

static struct rails_head make_head(const struct rails_link *link, enum rails_type type,
                                   uint32_t number, size_t size) {
  return (struct rails_head){(uint16_t)type, (uint16_t)link->in.fastest, link->in.delivered, number,
                             (uint32_t)size};
}

/* Each of the next functions returns false if the path is full. */
static bool send_struct(struct rails_path *path, const void *head, size_t size,
                        const struct span *body) {
  void *room = path->handle.inner->reserve(path->inner, size);
  path->is_unflushed = true;
  if (!room)
    return false;
  memcpy(room, head, size);
  path->handle.inner->send(path->inner, size, body);
  return true;
}

static bool send_notice(struct rails_path *path, enum rails_type type,
                        const struct rails_piece *piece) {
  const struct van_ops *inner = path->handle.inner;
  struct rails_notice notice = {.head =
                                    make_head(path->link, type, piece->number, piece->span.size),
                                .offset = piece->offset};
  memcpy(notice.ended, path->link->ended, sizeof notice.ended);
  if (type == RAILS_PIECE && inner->can_send_from &&
      !inner->can_send_from(path->inner, piece->span.region)) {
    rails_link_fail(path->link, "the rail %s cannot send from the memory of a value",
                    van_rail_name(path->rail->adapter->rail));
    return false;
  }
  return send_struct(path, &notice, sizeof notice, type == RAILS_PIECE ? &piece->span : NULL);
}

static bool send_owed(struct rails_path *path) {
  if (path->owes & OWES_JOIN) {
    struct rails_join join = {.magic = RAILS_MAGIC,
                              .generation = path->generation,
                              .slot = (uint16_t)path->slot,
                              .opens = path->owes & OWES_OPENING};
    memcpy(join.id, path->link->id, sizeof join.id);
    if (!send_struct(path, &join, sizeof join, NULL))
      return false;
    path->owes &= OWES_STATUS | OWES_QUESTION;
  }
  if (path->owes && !send_notice(path, path->owes & OWES_QUESTION ? RAILS_QUESTION : RAILS_STATUS,
                                 &(struct rails_piece){0}))
    return false;
  path->owes = 0;
  return true;
}

static bool send_pulls(struct rails_path *path) {
  for (struct rails_piece *piece; (piece = FIRST_OF(&path->to_pull, struct rails_piece));) {
    if (!send_notice(path, RAILS_PULL, piece))
      return false;
    list_append(&path->pulled, list_pop(&path->to_pull));
  }
  return true;
}

static bool send_pieces(struct rails_path *path) {
  for (struct rails_piece *piece; (piece = FIRST_OF(&path->to_serve, struct rails_piece));) {
    if (!send_notice(path, RAILS_PIECE, piece))
      return false;
    free(list_pop(&path->to_serve));
    path->link->out.serving_count--;
  }
  return true;
}

static bool send_heads(struct rails_path *path) {
  struct rails_link *link = path->link;
  struct rails_outbox *out = &link->out;
  for (struct rails_departure *frame; (frame = FIRST_OF(&out->unsent, struct rails_departure));) {
    bool attaches = frame->body.size && is_attached(link, frame);
    struct rails_head head =
        make_head(link, RAILS_FRAME, frame->number, attaches ? 0 : frame->body.size);
    size_t size = sizeof head + frame->head_size;
    char *room = path->handle.inner->reserve(path->inner, size);
    path->is_unflushed = true;
    if (!room)
      return false;
    memcpy(mempcpy(room, &head, sizeof head), frame->head, frame->head_size);
    path->handle.inner->send(path->inner, size, attaches ? &frame->body : NULL);
    out->new_size -= new_size(link, frame);
    frame->was_sent = true;
    list_append(&out->sent, list_pop(&out->unsent));
  }
  return true;
}

/* The heads change their path only while none is on its way, so that they cannot pass each other.
 */
static void choose_path_for_heads(struct rails_link *link) {
  struct rails_outbox *out = &link->out;
  struct rails_path *preferred = rails_joined_path(link, out->preferred);
  if (list_empty(&out->sent) && rails_takes_heads(preferred))
    out->path = preferred;
  for (unsigned i = 0; !out->path && i < VAN_MAX_RAILS; i++)
    if (rails_takes_heads(rails_joined_path(link, i)))
      out->path = link->slots[i].path;
}

static bool send_all(struct rails_path *path) {
  struct rails_link *link = path->link;
  if (UNLIKELY(path->owes) && !send_owed(path))
    return false;
  return link->unfenced ||
         (send_pulls(path) && (path != link->out.path || send_heads(path)) && send_pieces(path));
}

void rails_transmit(struct rails_link *link) {
  choose_path_for_heads(link);
  for (unsigned i = 0; i < VAN_MAX_RAILS && link->state == JOINED_OPEN; i++) {
    struct rails_path *path = rails_joined_path(link, i);
    if (!path)
      continue;
    if (!send_all(path) && link->state == JOINED_OPEN)
      rails_enlist(&link->endpoint->blocked, &link->in_blocked);
    if (path->is_unflushed)
      path->handle.inner->flush(path->inner);
    path->is_unflushed = false;
  }
}

/* During a long callback this end answers no questions, but other threads still send keepalives and
 * replies. The peer must hear this end on every rail then, or it would take the others for dead. */
static void ping_if_not_polled(struct rails_link *link) {
  int64_t now = clock_tick();
  if (LIKELY(now - RAILS_TICK < link->endpoint->next_tick) ||
      now - RAILS_TICK < link->out.pinged_at)
    return;
  link->out.pinged_at = now;
  for (unsigned i = 0; i < VAN_MAX_RAILS; i++)
    if (rails_joined_path(link, i))
      link->slots[i].path->owes |= OWES_STATUS;
  rails_transmit(link);
}

void *rails_reserve(struct rails_link *link, size_t head_size) {
  struct rails_outbox *out = &link->out;
  ping_if_not_polled(link);
  if (out->new_size >= QUEUE_LIMIT)
    rails_transmit(link);
  if (link->state != JOINED_OPEN || out->new_size >= QUEUE_LIMIT ||
      out->queued - out->delivered == VAN_MAX_UNREAD)
    return NULL;
  free(out->reserved);
  out->reserved = rails_link_allocate(link, sizeof *out->reserved + head_size);
  return out->reserved ? out->reserved->head : NULL;
}

void rails_send(struct rails_link *link, size_t head_size, const struct span *body) {
  struct rails_outbox *out = &link->out;
  struct rails_departure *frame = out->reserved;
  out->reserved = NULL;
  frame->number = out->queued++;
  frame->was_sent = false;
  frame->head_size = head_size;
  frame->body = body ? *body : (struct span){0};
  out->new_size += new_size(link, frame);
  list_append(&out->unsent, &frame->entry);
}

/* Heads that come over different paths may bring an older count, which is no error. */
void rails_take_counters(struct rails_link *link, const struct rails_head *head) {
  struct rails_outbox *out = &link->out;
  out->preferred = head->fastest % VAN_MAX_RAILS;
  for (; (int32_t)(head->delivered - out->delivered) > 0; out->delivered++) {
    struct list *frames = list_empty(&out->sent) ? &out->unsent : &out->sent;
    struct rails_departure *frame = FIRST_OF(frames, struct rails_departure);
    if (!frame || !frame->was_sent) {
      rails_link_reject(link, "an acknowledgement of more than was sent");
      return;
    }
    free(list_pop(frames));
  }
}

static const struct rails_departure *find_frame(struct list *frames, uint32_t number) {
  LIST_EACH (entry, frames) {
    const struct rails_departure *frame = CONTAINER_OF(entry, struct rails_departure, entry);
    if (frame->number == number)
      return frame;
  }
  return NULL;
}

void rails_take_pull(struct rails_path *path, const struct rails_notice *pull) {
  struct rails_link *link = path->link;
  const struct rails_departure *frame = find_frame(&link->out.sent, pull->head.number);
  if (!frame)
    frame = find_frame(&link->out.unsent, pull->head.number);
  size_t size = pull->head.size;
  if (!frame || pull->offset > frame->body.size || size > frame->body.size - pull->offset ||
      size == 0 || link->out.serving_count == MAX_SERVING) {
    rails_link_reject(link, "a request for bytes that were not offered");
    return;
  }
  struct rails_piece *piece = rails_link_allocate(link, sizeof *piece);
  if (!piece)
    return;
  *piece =
      (struct rails_piece){.span = {frame->body.address + pull->offset, size, frame->body.region},
                           .number = frame->number,
                           .offset = (uint32_t)pull->offset};
  list_append(&path->to_serve, &piece->entry);
  link->out.serving_count++;
}

void rails_send_gone(struct rails_path *path) {
  struct rails_notice notice = {.head.type = RAILS_GONE};
  if (send_struct(path, &notice, sizeof notice, NULL))
    path->handle.inner->flush(path->inner);
}
