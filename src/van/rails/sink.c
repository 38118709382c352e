/* Takes the calls of the rails' vans. Those for a plain link go on to the transport. Those for a
 * joined link are recorded, and the link's next turn acts on them. */
#include "van/rails/rails.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

static struct rails_endpoint *endpoint_of(const struct rails_path *path) {
  return path->rail->endpoint;
}

/* ---- Beginnings ---- */

static void *on_accepted(void *context, struct van_link *inner, const char *from) {
  struct rails_rail *rail = context;
  struct rails_endpoint *endpoint = rail->endpoint;
  if (endpoint->undecided_count == endpoint->max_undecided)
    rails_path_end(CONTAINER_OF(endpoint->undecided.next, struct rails_path, entry), "");
  struct rails_path *path = endpoint->sink ? rails_path_create(rail, PATH_UNDECIDED, from) : NULL;
  if (path)
    path->inner = inner;
  return path;
}

static void on_connected(void *owner) {
  struct rails_path *path = owner;
  struct rails_link *link = path->link;
  if (path->state == PATH_PLAIN) {
    path->handle.base = *path->inner;
    endpoint_of(path)->sink->connected(path->handle.owner);
  } else if (path->state == PATH_CONNECTING && rails_link_advance(link, JOINED_OPEN)) {
    rails_path_join(path, OWES_JOIN | OWES_OPENING);
    endpoint_of(path)->sink->connected(link->handle.owner);
  } else if (path->state == PATH_CONNECTING) {
    rails_path_set_state(path, PATH_WAITING);
    rails_link_make_ready(link);
  }
}

static void accept_plain(struct rails_path *path) {
  struct rails_endpoint *endpoint = endpoint_of(path);
  rails_path_set_state(path, PATH_PLAIN);
  path->handle.plain = path->inner;
  path->handle.base = *path->inner;
  path->handle.owner =
      endpoint->sink->accepted(endpoint->context, &path->handle.base, path->peer.text);
  if (!path->handle.owner)
    rails_path_end(path, "");
}

static struct rails_link *find_link(struct rails_endpoint *endpoint, const uint8_t *id) {
  LIST_EACH (entry, &endpoint->links) {
    struct rails_link *link = CONTAINER_OF(entry, struct rails_link, in_links);
    if (!link->address && link->state == JOINED_OPEN &&
        sodium_memcmp(link->id, id, RAILS_ID_SIZE) == 0)
      return link;
  }
  return NULL;
}

/* Returns false if the slot has had this path's generation already. */
static bool take_slot(struct rails_path *path, struct rails_link *link,
                      const struct rails_join *join) {
  struct rails_slot *slot = &link->slots[join->slot];
  if (join->generation <= link->ended[join->slot] ||
      (slot->path && join->generation <= slot->path->generation) ||
      (slot->rail && slot->rail != path->rail))
    return false;
  if (slot->path)
    rails_path_end(slot->path, "the peer has made its connection again");
  slot->rail = path->rail;
  rails_path_attach(path, link, join->slot, join->generation);
  rails_path_join(path, OWES_STATUS);
  return true;
}

static bool open_link(struct rails_path *path, const struct rails_join *join) {
  struct rails_endpoint *endpoint = endpoint_of(path);
  struct rails_link *link = rails_link_create(endpoint);
  if (!link)
    return false;
  memcpy(link->id, join->id, sizeof link->id);
  rails_link_advance(link, JOINED_OPEN);
  (void)take_slot(path, link, join);
  link->handle.owner =
      endpoint->sink->accepted(endpoint->context, &link->handle.base, path->peer.text);
  if (link->handle.owner)
    return true;
  path->link = NULL;
  rails_link_advance(link, JOINED_STOPPED);
  rails_link_free(link);
  return false;
}

static bool admit(struct rails_path *path, const struct rails_join *join) {
  if (join->slot >= VAN_MAX_RAILS || join->generation == 0)
    return false;
  struct rails_link *link = find_link(endpoint_of(path), join->id);
  if (join->opens)
    return !link && open_link(path, join);
  if (!link)
    rails_send_gone(path);
  return link && take_slot(path, link, join);
}

/* Decides by its first frame what an accepted path is. Returns whether it is a plain link. */
static bool decide(struct rails_path *path, const struct van_frame *frame) {
  struct rails_join join = {0};
  if (frame->head_size == sizeof join && frame->body_size == 0)
    memcpy(&join, frame->head, sizeof join);
  if (join.magic != RAILS_MAGIC)
    accept_plain(path);
  else if (!admit(path, &join))
    rails_path_end(path, "");
  return path->state == PATH_PLAIN;
}

static bool is_plain(struct rails_path *path, const struct van_frame *frame) {
  return path->state == PATH_PLAIN || (path->state == PATH_UNDECIDED && decide(path, frame));
}

/* ---- Frames of a joined link ---- */

static bool is_in_use(const struct rails_path *path) {
  return path->state == PATH_JOINED && path->link->state == JOINED_OPEN;
}

static void hear(struct rails_path *path) {
  struct rails_link *link = path->link;
  path->is_heard = link->handle.base.heard = true;
  rails_link_make_ready(link);
}

static void take_ended(struct rails_link *link, const struct rails_notice *notice) {
  for (unsigned i = 0; i < VAN_MAX_RAILS; i++) {
    if (LIKELY(notice->ended[i] <= link->ended[i]))
      continue;
    link->ended[i] = notice->ended[i];
    struct rails_path *path = link->slots[i].path;
    if (path && path->generation <= notice->ended[i]) {
      struct error reason;
      error_set(&reason, "%s has stopped using it", path->peer.text);
      rails_path_end(path, reason.text);
    }
  }
}

/* Copies a head, and takes what every head says. Returns false if the rest is to be ignored. */
static bool read_head(struct rails_path *path, const struct van_frame *frame,
                      struct rails_notice *notice) {
  if (!is_in_use(path))
    return false;
  struct rails_link *link = path->link;
  *notice = (struct rails_notice){0};
  memcpy(notice, frame->head, min_size(frame->head_size, sizeof *notice));
  enum rails_type type = notice->head.type;
  if (frame->head_size < (type == RAILS_FRAME ? sizeof notice->head : sizeof *notice) ||
      type > RAILS_GONE || (frame->body_size && type != RAILS_FRAME && type != RAILS_PIECE)) {
    rails_link_reject(link, "a malformed head");
  } else if (type == RAILS_GONE) {
    rails_link_fail(link, "%s has ended the link", path->peer.text);
  } else {
    hear(path);
    link->is_confirmed = true;
    rails_take_counters(link, &notice->head);
    if (type != RAILS_FRAME)
      take_ended(link, notice);
  }
  return is_in_use(path);
}

static struct rails_piece *find_piece(struct rails_path *path, const struct rails_notice *notice,
                                      size_t size) {
  LIST_EACH (entry, &path->pulled) {
    struct rails_piece *piece = CONTAINER_OF(entry, struct rails_piece, entry);
    if (piece->number == notice->head.number && piece->offset == notice->offset &&
        piece->span.size == size && !piece->is_placed)
      return piece;
  }
  rails_link_reject(path->link, "bytes that were not asked for");
  return NULL;
}

static void take_frame(struct rails_path *path, const struct van_frame *frame, const void *body) {
  struct rails_notice notice;
  if (!read_head(path, frame, &notice))
    return;
  if (notice.head.type == RAILS_FRAME) {
    struct rails_arrival *arrival = rails_copy_frame(path->link, &notice.head, frame);
    if (arrival && frame->body_size)
      memcpy(arrival->bytes + arrival->frame.head_size, body, frame->body_size);
    if (arrival)
      rails_add_arrival(path->link, arrival);
  } else if (notice.head.type == RAILS_PIECE) {
    struct rails_piece *piece = find_piece(path, &notice, frame->body_size);
    if (piece) {
      memcpy(piece->span.address, body, piece->span.size);
      rails_note_landed(path, piece);
    }
  } else if (notice.head.type == RAILS_PULL) {
    rails_take_pull(path, &notice);
  } else if (notice.head.type == RAILS_QUESTION) {
    path->owes |= OWES_STATUS;
  }
}

/* Every body gets one landing for all of it. It is refused only on a path that is about to be
 * stopped, or while an attached body before it is landing. */
static bool place_body(struct rails_path *path, const struct van_frame *frame,
                       struct van_landing *landing) {
  struct rails_notice notice;
  if (path->arriving || !read_head(path, frame, &notice))
    return false;
  if (notice.head.type == RAILS_FRAME) {
    struct rails_arrival *arrival = rails_copy_frame(path->link, &notice.head, frame);
    if (arrival)
      *landing = (struct van_landing){
          {arrival->bytes + arrival->frame.head_size, frame->body_size, NULL}, NULL};
    path->arriving = arrival;
    return arrival != NULL;
  }
  struct rails_piece *piece = find_piece(path, &notice, frame->body_size);
  if (piece) {
    piece->is_placed = true;
    *landing = (struct van_landing){piece->span, piece};
  }
  return piece != NULL;
}

/* ---- Frames of either kind of link ---- */

static void on_frame(void *owner, const struct van_frame *frame, const void *body, bool in_place) {
  struct rails_path *path = owner;
  if (path->state == PATH_JOINED) {
    take_frame(path, frame, body);
  } else if (is_plain(path, frame)) {
    endpoint_of(path)->has_released = true;
    endpoint_of(path)->sink->frame(path->handle.owner, frame, body, in_place);
  }
}

/* When a landing has just become free, those that have been waiting for one go first. */
static bool on_place(void *owner, const struct van_frame *frame, size_t offset, bool ahead,
                     struct van_landing *landing) {
  struct rails_path *path = owner;
  if (!is_plain(path, frame))
    return place_body(path, frame, landing);
  struct rails_endpoint *endpoint = endpoint_of(path);
  unsigned bit = 1U << (path->rail - endpoint->rails);
  bool gives_way = endpoint->inner->reach && endpoint->has_released &&
                   ((endpoint->waiting_rails & ~bit) || !list_empty(&endpoint->waiting));
  if (!gives_way && endpoint->sink->place(path->handle.owner, frame, offset, ahead, landing))
    return true;
  if (!ahead)
    endpoint->waiting_rails |= bit;
  return false;
}

static void on_landed(void *owner, const struct van_landing *landing) {
  struct rails_path *path = owner;
  if (path->state == PATH_PLAIN) {
    endpoint_of(path)->has_released = true;
    endpoint_of(path)->sink->landed(path->handle.owner, landing);
    return;
  }
  if (!is_in_use(path))
    return;
  hear(path);
  if (landing->cookie) {
    rails_note_landed(path, landing->cookie);
  } else {
    rails_add_arrival(path->link, path->arriving);
    path->arriving = NULL;
  }
}

/* ---- Ends ---- */

static void on_failed(void *owner, const char *reason, bool absent) {
  struct rails_path *path = owner;
  if (path->state == PATH_PLAIN) {
    endpoint_of(path)->sink->failed(path->handle.owner, reason, absent);
    return;
  }
  if (path->link)
    path->link->is_absent |= absent;
  rails_path_end(path, reason);
}

static void on_stopped(void *owner) {
  struct rails_path *path = owner;
  if (path->state == PATH_PLAIN)
    endpoint_of(path)->sink->stopped(path->handle.owner);
  else
    rails_path_set_state(path, PATH_STOPPED);
}

static void on_closed(void *owner) {
  struct rails_path *path = owner;
  if (path->handle.owner && endpoint_of(path)->sink)
    endpoint_of(path)->sink->closed(path->handle.owner);
  rails_path_free(path);
}

const struct van_sink rails_sink = {.accepted = on_accepted,
                                    .connected = on_connected,
                                    .failed = on_failed,
                                    .frame = on_frame,
                                    .place = on_place,
                                    .landed = on_landed,
                                    .stopped = on_stopped,
                                    .closed = on_closed};
