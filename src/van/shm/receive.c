#include "van/shm/receive.h"

#include "van/shm/link.h"
#include "van/shm/send.h"
#include "van/shm/views.h"

#include <string.h>

#define TURN_SIZE (8 * KIB)     /* what one link may deliver in one poll */
#define TURN_BODIES (512 * KIB) /* the same for bodies, which the sink must read */
#define ANNOUNCE_LAG (SHM_RING_SIZE / 4)

_Static_assert(ANNOUNCE_LAG + (size_t)2 * (SHM_MAX_HEAD + CACHE_LINE) <= SHM_RING_SIZE,
               "a drained ring must take a skip and the largest frame, however the position lags");

static void advance(struct shm_link *link, size_t size) {
  struct shm_consumer *in = &link->in;
  in->position += size;
  if (LIKELY(in->position - in->announced < ANNOUNCE_LAG))
    return;
  in->announced = in->position;
  atomic_store(&link->ours->read, in->position);
  if (atomic_load(&link->theirs->blocked))
    shm_link_wake_peer(link);
}

/* The peer can change the ring at any time, so each number is loaded once. */
static struct shm_body load_body(union shm_ring *ring, uint64_t position) {
  /* These loads are relaxed, because they follow the load of the header in `deliver`. */
  uint64_t words[] = {
      atomic_load_explicit(shm_header_at(ring, position), memory_order_relaxed),
      atomic_load_explicit(shm_header_at(ring, position + sizeof(uint64_t)), memory_order_relaxed)};
  struct shm_body body;
  _Static_assert(sizeof body == sizeof words, "a body's place is two words");
  memcpy(&body, words, sizeof body);
  return body;
}

/* Returns the size of the frame's body. */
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

void shm_receive_until(struct shm_link *link, uint64_t end) {
  deliver(link, min_size(end, link->in.position + SHM_RING_SIZE), SIZE_MAX);
}

void shm_receive_turn(struct shm_link *link) {
  if (UNLIKELY(link->out.blocked) && shm_send_has_new_room(link)) {
    link->out.blocked = false;
    atomic_store(&link->ours->blocked, 0);
  }
  link->out.is_awaited = true;
  /* The rest of a small frame and the next header then arrive together, not one after another. */
  __builtin_prefetch(shm_header_at(link->in.ring, link->in.position + CACHE_LINE));
  __builtin_prefetch(shm_header_at(link->in.ring, link->in.position + (size_t)2 * CACHE_LINE));
  deliver(link, link->in.position + TURN_SIZE, TURN_BODIES);
}
