/* The receiving half of a joined link. Heads wait here until their turn, so that the transport is
 * never called while a rail's van is in the middle of a poll. */
#include "van/rails/rails.h"

#include <stdlib.h>
#include <string.h>

#define TURN 64 /* frames and landings that a link delivers at once */

struct rails_arrival *rails_copy_frame(struct rails_link *link, const struct rails_head *head,
                                       const struct van_frame *frame) {
  size_t attachable = head->size || link->handle.inner->reach ? 0 : RAILS_MAX_ATTACHED;
  if (head->size > VAN_MAX_BODY || frame->body_size > attachable) {
    rails_link_reject(link, "a frame of impossible size");
    return NULL;
  }
  size_t head_size = frame->head_size - sizeof *head;
  struct rails_arrival *arrival =
      rails_link_allocate(link, sizeof *arrival + head_size + frame->body_size);
  if (!arrival)
    return NULL;
  arrival->frame = (struct van_frame){arrival->bytes, head_size, head->size + frame->body_size};
  arrival->number = head->number;
  arrival->is_pulled = head->size > 0;
  memcpy(arrival->bytes, (const char *)frame->head + sizeof *head, head_size);
  return arrival;
}

void rails_add_arrival(struct rails_link *link, struct rails_arrival *arrival) {
  struct rails_inbox *in = &link->in;
  if (LIKELY(arrival->number == in->received && in->received - in->delivered < VAN_MAX_UNREAD)) {
    in->received++;
    list_append(&in->unplaced, &arrival->entry);
    return;
  }
  if ((int32_t)(arrival->number - in->received) >= 0)
    rails_link_reject(link, "a frame out of order");
  free(arrival);
}

/* When a landing has just become free, the links that have been waiting for one go first. */
static bool ask_for_landing(struct rails_link *link, const struct rails_arrival *arrival,
                            struct van_landing *landing) {
  struct rails_endpoint *endpoint = link->endpoint;
  struct rails_inbox *in = &link->in;
  bool ahead = !list_empty(&in->placed) || in->opened != in->closed;
  bool gives_way = endpoint->has_released && !list_empty(&endpoint->waiting);
  if (!gives_way &&
      endpoint->sink->place(link->handle.owner, &arrival->frame, in->offset, ahead, landing))
    return true;
  if (!ahead && link->state == JOINED_OPEN)
    rails_enlist(&endpoint->waiting, &link->in_waiting);
  return false;
}

static bool open_landing(struct rails_link *link, const struct rails_arrival *arrival) {
  struct rails_inbox *in = &link->in;
  struct van_landing given;
  if (in->opened - in->closed == VAN_MAX_LANDINGS || !ask_for_landing(link, arrival, &given))
    return false;
  struct rails_piece *piece = rails_link_allocate(link, sizeof *piece);
  if (!piece)
    return false;
  struct rails_landing *landing = &in->landings[in->opened++ % VAN_MAX_LANDINGS];
  *piece = (struct rails_piece){.span = given.span,
                                .number = arrival->number,
                                .offset = (uint32_t)in->offset,
                                .landing = landing};
  list_append(&in->wanted, &piece->entry);
  in->offset = (in->offset + given.span.size) % arrival->frame.body_size;
  *landing = (struct rails_landing){given, given.span.size, in->offset == 0};
  return true;
}

void rails_fetch(struct rails_link *link) {
  struct rails_inbox *in = &link->in;
  while (!list_empty(&in->unplaced) && link->state == JOINED_OPEN) {
    struct rails_arrival *arrival = CONTAINER_OF(in->unplaced.next, struct rails_arrival, entry);
    if (arrival->is_pulled && !open_landing(link, arrival))
      break;
    if (in->offset == 0)
      list_append(&in->placed, list_pop(&in->unplaced));
  }
  rails_deal(link);
  rails_transmit(link);
}

/* A frame counts as delivered before the sink sees it, so that the transport's own acknowledgement
 * never travels ahead of that count. */
bool rails_deliver(struct rails_link *link) {
  struct rails_endpoint *endpoint = link->endpoint;
  struct rails_inbox *in = &link->in;
  for (int turn = TURN; turn > 0; turn--) {
    struct list *frames = list_empty(&in->placed) ? &in->unplaced : &in->placed;
    struct rails_arrival *arrival = FIRST_OF(frames, struct rails_arrival);
    const struct rails_landing *landing = &in->landings[in->closed % VAN_MAX_LANDINGS];
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a freed frame has been removed from its list
    if (!arrival || (arrival->is_pulled && (in->closed == in->opened || landing->missing)))
      return false;
    bool ends_frame = !arrival->is_pulled || landing->ends_frame;
    if (ends_frame) {
      list_remove(&arrival->entry);
      in->delivered++;
    }
    in->closed += arrival->is_pulled;
    endpoint->has_released = true;
    const struct van_frame *frame = &arrival->frame;
    if (arrival->is_pulled)
      endpoint->sink->landed(link->handle.owner, &landing->landing);
    else
      endpoint->sink->frame(link->handle.owner, frame,
                            frame->body_size ? arrival->bytes + frame->head_size : NULL, false);
    if (ends_frame)
      free(arrival);
  }
  return true;
}
