#include "transport/message/body.h"

#include "base/text.h"
#include "transport/gpu/ipc.h"
#include "transport/gpu/send.h"

#include <stdlib.h>
#include <string.h>

/* The size of a staged body that the peer processes as it arrives. Such a body is still in the
 * cache when the peer reads it, and the next one is being staged meanwhile. */
#define STREAMED_BODY (256 * KIB)

/* A van that needs no staging normally gets the largest bodies, since each body has a cost. They
 * are cut to this size in two cases. A van that lends bodies has copied each one whole, and
 * streamed values should still be in the cache then. On other vans, an urgent frame should not wait
 * long. */
#define SHORT_BODY (512 * KIB)

/* A GPU fetches staged bodies several times as fast as one core stages them. So several threads
 * stage values of at least this size. */
#define LEAST_PARALLEL_STAGING (2 * MIB)

static struct sent_bodies *bodies_of(const struct link *link) {
  return &message_link_of(link)->bodies;
}

static struct sent_body *body_at(struct sent_bodies *bodies, uint32_t number) {
  return &bodies->ring[number & (bodies->capacity - 1)];
}

static bool make_room(struct sent_bodies *bodies) {
  uint32_t count = bodies->sent_count - bodies->read_count;
  if (LIKELY(count < bodies->capacity))
    return true;
  uint32_t capacity = count ? 2 * count : 16;
  struct sent_body *ring = calloc(capacity, sizeof *ring);
  if (!ring)
    return false;
  for (uint32_t number = bodies->read_count; number != bodies->sent_count; number++)
    ring[number & (capacity - 1)] = *body_at(bodies, number);
  free(bodies->ring);
  bodies->ring = ring;
  bodies->capacity = capacity;
  return true;
}

/* ---- Choosing ---- */

/* Whether the peer processes the values as they arrive, rather than when they are whole. */
static bool is_streamed(const struct outgoing *message) {
  return message->is_chunked || message->wire.head.type == WIRE_REPLY;
}

static bool is_staged_in_parallel(const struct link *link, const struct outgoing *message) {
  return message->wire.head.type == WIRE_REPLY && message->is_for_gpu && link->ops->lends_bodies &&
         message->wire.value_size >= LEAST_PARALLEL_STAGING;
}

/* Returns a reference to a region that holds the start of `rest` and that the link can send from,
 * or NULL. */
static struct region *find_region(struct link *link, struct outgoing *message, struct piece rest) {
  const struct van_ops *ops = link->ops;
  struct memory *memory = lane_memory(link->lane);
  struct region *region = message->region;
  if (region && region_has(region, ops->reach) &&
      (uintptr_t)rest.address - (uintptr_t)region->address < region->size)
    region_hold(region);
  else
    region = memory_find(memory, rest.address, ops->reach);
  if (!region && ops->reach == REGION_PINNED && !message->gpu)
    region = memory_pin_transient(memory, rest.address, rest.size, 0, &message->transient);
  if (region && ops->can_send_from && !ops->can_send_from(link->van, region)) {
    region_drop(region);
    return NULL;
  }
  return region;
}

/* A peer on this host can read the values of several bodies in place, as one, if they stay
 * unchanged until it replies. */
static bool should_lend_until_reply(const struct link *link, const struct outgoing *message,
                                    const struct piece *rest, size_t reachable) {
  return link->ops->lends_bodies && !is_streamed(message) && !message->lent_region &&
         message->wire.value_size > link->terms.max_body &&
         rest->size == message->wire.value_size && rest->size <= reachable;
}

static bool choose_from_region(struct link *link, struct outgoing *message, uint64_t offset,
                               struct sent_body *body) {
  struct piece rest = outgoing_payload(message, offset, SIZE_MAX);
  struct region *region = find_region(link, message, rest);
  if (!region)
    return false;
  size_t reachable = region_reach(region, rest.address, rest.size);
  size_t limit = min_size(reachable, link->terms.max_body);
  size_t size = reachable ? outgoing_payload(message, offset, limit).size : 0;
  if (!size) {
    region_drop(region);
    return false;
  }
  if (offset == wire_index_size(&message->wire) &&
      should_lend_until_reply(link, message, &rest, reachable)) {
    region_hold(region);
    message->lent_region = region;
  }
  *body = (struct sent_body){BODY_DIRECT, message, {rest.address, size, region}};
  return true;
}

static void choose_from_anywhere(struct link *link, struct outgoing *message, uint64_t offset,
                                 struct sent_body *body) {
  bool is_short = link->ops->lends_bodies ? is_streamed(message) : link->credit.has_priorities;
  size_t limit = min_size(is_short ? SHORT_BODY : VAN_MAX_BODY, link->terms.max_body);
  struct piece source = outgoing_payload(message, offset, limit);
  *body = (struct sent_body){BODY_DIRECT, message, {source.address, source.size, NULL}};
}

static bool choose_staged(struct link *link, struct outgoing *message, uint64_t offset,
                          struct sent_body *body) {
  struct arena *room = &link->endpoint->staging_out;
  if (link->writer.staged_size >= link->endpoint->staging_per_link)
    return false;
  bool stays_whole = link->ops->lends_bodies && !is_streamed(message);
  bool is_large = stays_whole || is_staged_in_parallel(link, message);
  size_t limit = min_size(is_large ? VAN_MAX_BODY : STREAMED_BODY, link->terms.max_body);
  limit = min_size(limit, max_size(round_down(room->size / 4, CHUNK_SIZE), CHUNK_SIZE));
  for (; limit >= CHUNK_SIZE; limit /= 2) {
    size_t size = outgoing_payload(message, offset, limit).size;
    char *staged = arena_take(room, size);
    if (staged) {
      *body = (struct sent_body){BODY_STAGED, NULL, {staged, size, room->region}};
      return true;
    }
    if (link->writer.staged_size)
      break;
  }
  return false;
}

/* A link that found no staging room waits only for its own peer to free some. If other links hold
 * all of it, their peers may be stuck, so this link sends the bytes in heads. */
static bool can_do_without_staging(const struct link *link) {
  return link->writer.staged_size == 0 && link->state == LINK_UP;
}

static bool choose_from_gpu(struct link *link, struct outgoing *message, uint64_t offset,
                            struct sent_body *body) {
  uint64_t in_values = offset - wire_index_size(&message->wire);
  if (gpu_ipc_is_due(link, message, in_values) ||
      ((link->ops->reach & REGION_PINNED) && choose_from_region(link, message, offset, body)))
    return true;
  struct piece staged = gpu_send_stage(link, message, in_values);
  if (!staged.size)
    return can_do_without_staging(link);
  struct region *region = link->endpoint->staging_out.region;
  *body = (struct sent_body){BODY_STAGED_FROM_GPU, NULL, {staged.address, staged.size, region}};
  return true;
}

bool body_choose(struct link *link, struct outgoing *message, uint64_t offset,
                 struct sent_body *body) {
  *body = (struct sent_body){.kind = BODY_NONE};
  if (!make_room(bodies_of(link)))
    return true;
  if (UNLIKELY(message->gpu) && offset >= wire_index_size(&message->wire))
    return choose_from_gpu(link, message, offset, body);
  if (!link->ops->reach) {
    choose_from_anywhere(link, message, offset, body);
    return true;
  }
  return choose_from_region(link, message, offset, body) ||
         choose_staged(link, message, offset, body) || can_do_without_staging(link);
}

/* ---- Keeping and releasing ---- */

static void stage(struct link *link, struct outgoing *message, uint64_t offset, struct span to) {
  const char *from = outgoing_payload(message, offset, SIZE_MAX).address;
  if (is_staged_in_parallel(link, message))
    copy_threads_copy(&link_transport(link)->copy_threads, to.address, from, to.size);
  else
    memcpy(to.address, from, to.size);
}

void body_commit(struct link *link, struct outgoing *message, uint64_t offset,
                 const struct sent_body *body) {
  size_t size = body->span.size;
  if (body->kind == BODY_DIRECT) {
    message->exposed++;
  } else {
    if (body->kind == BODY_STAGED)
      stage(link, message, offset, body->span);
    else
      gpu_send_commit(link);
    link->writer.staged_size += size;
    atomic_fetch_add(&link->lane->counters.copied_bytes, size);
  }
  struct sent_bodies *bodies = bodies_of(link);
  *body_at(bodies, bodies->sent_count++) = *body;
}

static struct region *held_region(const struct sent_body *body) {
  return body->kind == BODY_DIRECT ? body->span.region : NULL;
}

/* A body that was staged from a GPU stays staged for the next attempt. */
void body_cancel(struct link *link, const struct sent_body *body) {
  if (body->kind == BODY_STAGED)
    arena_give(&link->endpoint->staging_out, body->span.address, body->span.size);
  else if (held_region(body))
    region_drop(body->span.region);
}

static void release(struct link *link, const struct sent_body *body) {
  if (body->kind != BODY_DIRECT) {
    arena_give(&link->endpoint->staging_out, body->span.address, body->span.size);
    link->writer.staged_size -= body->span.size;
  } else if (body->span.region) {
    region_drop(body->span.region);
  }
}

static void end_exposure(struct link *link, struct outgoing *message) {
  if (message && --message->exposed == 0 && message->state == OUTGOING_SENT)
    message_link_release(link, message);
}

/* A van may place bodies ahead of earlier frames, so an older count is no error. */
bool bodies_take_count(struct link *link, uint32_t read_count) {
  struct sent_bodies *bodies = bodies_of(link);
  if ((int32_t)(bodies->sent_count - read_count) < 0)
    return false;
  while ((int32_t)(read_count - bodies->read_count) > 0) {
    struct sent_body *body = body_at(bodies, bodies->read_count++);
    release(link, body);
    end_exposure(link, body->message);
  }
  return true;
}

/* A peer checks that what it has copied was intact, but a handler acts on what it reads in place.
 * So pages that a handler is reading are made private before their owner can write to them. */
static void take_back(struct link *link, const struct outgoing *message, struct span lent) {
  if (message->wire.head.type != WIRE_REQUEST || !link->ops->peer_is_reading ||
      !link->ops->peer_is_reading(link->van))
    return;
  struct log *log = link_transport(link)->config.log;
  struct member_name server = peer_name(link_transport(link), link->peer);
  int number = region_detach(lent.region, lent.address, lent.size);
  if (number)
    log_write(log, PSLITE_LOG_ERROR,
              "cannot take back %s at %p, which %s is still reading: %s.\n  Do not write there "
              "before pslite_free. Check the sysctl vm.max_map_count, and ulimit -d.",
              size_text(lent.size).text, (void *)lent.address, server.text,
              errno_text(number).text);
  else
    log_step(
        log, PSLITE_STEP_STAGING,
        "a request was given up while %s was reading its values in place, so their pages are "
        "no longer shared.\n  The job continues; that buffer is copied when it is sent. To end "
        "that, free it and allocate another.",
        server.text);
}

void bodies_detach(struct link *link) {
  struct sent_bodies *bodies = bodies_of(link);
  for (uint32_t number = bodies->read_count; number != bodies->sent_count; number++) {
    struct sent_body *body = body_at(bodies, number);
    if (held_region(body)) {
      region_quarantine(body->span.region);
      take_back(link, body->message, body->span);
    }
    end_exposure(link, body->message);
    body->message = NULL;
  }
}

/* If there is no memory to record the region, it stays quarantined for good. */
void bodies_detach_lent(struct link *link, struct outgoing *request) {
  struct sent_bodies *bodies = bodies_of(link);
  struct piece values = *request->values.piece;
  struct span lent = {values.address, values.size, request->lent_region};
  request->lent_region = NULL;
  region_quarantine(lent.region);
  take_back(link, request, lent);
  if (make_room(bodies))
    *body_at(bodies, bodies->sent_count++) = (struct sent_body){BODY_DIRECT, NULL, lent};
  else
    region_drop(lent.region);
}

void bodies_release_all(struct link *link) {
  struct sent_bodies *bodies = bodies_of(link);
  while (bodies->read_count != bodies->sent_count) {
    struct sent_body *body = body_at(bodies, bodies->read_count++);
    if (held_region(body))
      region_end_quarantine(body->span.region);
    release(link, body);
  }
  free(bodies->ring);
}
