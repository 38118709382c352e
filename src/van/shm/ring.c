/* Writes frames into one ring of a link and reads them from the other.
 *
 * While both ends are busy, only the frames' own cache lines move between cores. Nobody sleeps
 * through work: each end stores its news and then loads the other's `asleep`, while `arm` stores
 * `asleep` and then loads the news, all sequentially consistent. */
#include "van/shm/link.h"

#include <inttypes.h>
#include <string.h>

#define BURST_SIZE KIB          /* a longer burst is published early, so that both ends can work */
#define TURN_SIZE (8 * KIB)     /* what one link may deliver in one poll */
#define TURN_BODIES (512 * KIB) /* and of bodies, which the sink takes time to read */
#define ANNOUNCE_LAG (SHM_RING_SIZE / 4)

_Static_assert(ANNOUNCE_LAG + (size_t)2 * (SHM_MAX_HEAD + CACHE_LINE) <= SHM_RING_SIZE,
               "a drained ring must take a skip and the largest frame, however the position lags");

void shm_ring_attach(struct shm_link *link, enum shm_side side) {
  link->ours = &link->shared->signals[side];
  link->theirs = &link->shared->signals[!side];
  link->out.ring = &link->shared->rings[side];
  link->in.ring = &link->shared->rings[!side];
}

static void wake_peer(struct shm_link *link) {
  if (UNLIKELY(atomic_load(&link->theirs->asleep)) && atomic_exchange(&link->theirs->asleep, 0))
    shm_link_ring_doorbell(link);
}

/* ---- Writing ---- */

void shm_ring_flush(struct van_link *base) {
  struct shm_link *link = shm_link_of(base);
  struct shm_producer *out = &link->out;
  if (out->published == out->written || link->state != SHM_OPEN)
    return;
  if (UNLIKELY(link->slots.transit == SHM_TRANSIT_OWED) && !shm_slots_pass_transit(link))
    return;
  /* Reading the next header leaves its line shared, where clearing it always would move the line
   * twice more. Relaxed: the store of the first header below publishes it. */
  _Atomic uint64_t *next = shm_header_at(out->ring, out->written);
  uint32_t stamp = shm_stamp(out->written);
  if (UNLIKELY((uint32_t)atomic_load_explicit(next, memory_order_relaxed) == stamp))
    atomic_store_explicit(next, ~stamp, memory_order_relaxed);
  atomic_store(shm_header_at(out->ring, out->published), out->first_header);
  out->published = out->written;
  wake_peer(link);
}

/* Whether the peer's position, loaded afresh, lets us write up to `end`. */
static bool reload_limit(struct shm_link *link, uint64_t end) {
  struct shm_producer *out = &link->out;
  uint64_t read = atomic_load(&link->theirs->read);
  if (read > out->published || read + SHM_RING_SIZE < out->limit || read % CACHE_LINE) {
    shm_link_reject(link, "it claims to have read %" PRIu64 " bytes of %" PRIu64, read,
                    out->published);
    return false;
  }
  out->limit = read + SHM_RING_SIZE;
  return end <= out->limit;
}

static bool find_room(struct shm_link *link, uint64_t end) {
  struct shm_producer *out = &link->out;
  if (link->state == SHM_OPEN && reload_limit(link, end))
    return true;
  if (link->state != SHM_OPEN)
    return false;
  shm_ring_flush(&link->base);
  if (out->blocked)
    return false;
  /* The lane may be asleep already, so the peer must see the flag or we must see its progress. */
  atomic_store(&link->ours->blocked, 1);
  if (reload_limit(link, end)) {
    atomic_store(&link->ours->blocked, 0);
    return true;
  }
  out->blocked = true;
  out->blocked_limit = out->limit;
  return false;
}

void *shm_ring_reserve(struct van_link *base, size_t head_size) {
  struct shm_link *link = shm_link_of(base);
  struct shm_producer *out = &link->out;
  size_t size = shm_frame_size(head_size, true);
  size_t left = SHM_RING_SIZE - out->written % SHM_RING_SIZE;
  size_t skip = size > left ? left : 0;
  uint64_t start = out->written + skip;
  if (UNLIKELY(start + size > out->limit) && !find_room(link, start + size))
    return NULL;
  out->skip = skip;
  return out->ring->bytes + start % SHM_RING_SIZE + SHM_HEADER_SIZE;
}

static void append(struct shm_producer *out, unsigned kind, size_t head_size, size_t size) {
  uint64_t header = shm_header(out->written, kind, head_size);
  if (out->written == out->published)
    out->first_header = header;
  else /* published by the store of `first_header` in shm_ring_flush */
    atomic_store_explicit(shm_header_at(out->ring, out->written), header, memory_order_relaxed);
  out->written += size;
}

void shm_ring_send(struct van_link *base, size_t head_size, const struct span *body) {
  struct shm_link *link = shm_link_of(base);
  struct shm_producer *out = &link->out;
  struct shm_body place;
  if (body && !shm_slots_locate(link, body, &place)) {
    error_set(&thread_error, "internal error: a body for %s lies in no memory shared with it",
              link->peer);
    shm_link_break(link);
    return;
  }
  if (UNLIKELY(out->skip))
    append(out, SHM_FRAME_SKIP, 0, out->skip);
  if (body) {
    char *head = out->ring->bytes + out->written % SHM_RING_SIZE + SHM_HEADER_SIZE;
    memcpy(head + head_size, &place, sizeof place);
    link->has_lent = true;
  }
  append(out, body ? SHM_FRAME_BODY : SHM_FRAME_PLAIN, head_size,
         shm_frame_size(head_size, body != NULL));
  if (out->written - out->published >= BURST_SIZE)
    shm_ring_flush(base);
}

bool shm_ring_has_new_room(struct shm_link *link) {
  return atomic_load(&link->theirs->read) + SHM_RING_SIZE != link->out.blocked_limit;
}

/* ---- Reading ---- */

static void advance(struct shm_link *link, size_t size) {
  struct shm_consumer *in = &link->in;
  in->position += size;
  if (LIKELY(in->position - in->announced < ANNOUNCE_LAG))
    return;
  in->announced = in->position;
  atomic_store(&link->ours->read, in->position);
  if (atomic_load(&link->theirs->blocked))
    wake_peer(link);
}

/* The peer can change the ring at any time, so each number is loaded once. */
static struct shm_body load_body(union shm_ring *ring, uint64_t position) {
  /* Relaxed: they follow the load of the header in `deliver`. */
  uint64_t words[] = {
      atomic_load_explicit(shm_header_at(ring, position), memory_order_relaxed),
      atomic_load_explicit(shm_header_at(ring, position + sizeof(uint64_t)), memory_order_relaxed)};
  struct shm_body body;
  _Static_assert(sizeof body == sizeof words, "a body's place is two words");
  memcpy(&body, words, sizeof body);
  return body;
}

/* Returns the size of its body. */
static size_t deliver_frame(struct shm_link *link, uint64_t header) {
  struct shm_consumer *in = &link->in;
  size_t offset = in->position % SHM_RING_SIZE;
  unsigned kind = shm_header_kind(header);
  if (UNLIKELY(kind == SHM_FRAME_SKIP)) {
    advance(link, SHM_RING_SIZE - offset);
    return 0;
  }
  struct van_frame frame = {.head = in->ring->bytes + offset + SHM_HEADER_SIZE,
                            .head_size = shm_header_head_size(header)};
  bool has_body = kind == SHM_FRAME_BODY;
  size_t size = shm_frame_size(frame.head_size, has_body);
  if (UNLIKELY((kind != SHM_FRAME_PLAIN && !has_body) || frame.head_size > SHM_MAX_HEAD ||
               frame.head_size % 8 || size > SHM_RING_SIZE - offset)) {
    shm_link_reject(link, "its ring has a frame of kind %u with a head of %zu bytes at offset %zu",
                    kind, frame.head_size, offset);
    return 0;
  }
  const char *body = NULL;
  if (has_body) {
    struct shm_body place = load_body(in->ring, in->position + SHM_HEADER_SIZE + frame.head_size);
    body = shm_views_find(link, &place);
    if (!body)
      return 0;
    frame.body_size = place.size;
    atomic_store(&link->ours->reading, 1);
  }
  link->endpoint->sink->frame(link->owner, &frame, body, has_body);
  /* Pairs with the load in shm_link_peer_is_reading. */
  if (has_body)
    atomic_store_explicit(&link->ours->reading, 0, memory_order_release);
  advance(link, size);
  return frame.body_size;
}

static void deliver(struct shm_link *link, uint64_t end, size_t body_budget) {
  struct shm_consumer *in = &link->in;
  for (size_t lent = 0; in->position < end && lent < body_budget && link->state == SHM_OPEN;) {
    uint64_t header = atomic_load(shm_header_at(in->ring, in->position));
    if ((uint32_t)header != shm_stamp(in->position))
      return;
    lent += deliver_frame(link, header);
  }
}

void shm_ring_deliver(struct shm_link *link, uint64_t end) {
  deliver(link, min_size(end, link->in.position + SHM_RING_SIZE), SIZE_MAX);
}

void shm_ring_work(struct shm_link *link) {
  if (UNLIKELY(link->out.blocked) && shm_ring_has_new_room(link)) {
    link->out.blocked = false;
    atomic_store(&link->ours->blocked, 0);
  }
  deliver(link, link->in.position + TURN_SIZE, TURN_BODIES);
}
