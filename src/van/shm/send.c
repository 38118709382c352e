#include "van/shm/send.h"

#include "van/shm/link.h"
#include "van/shm/slots.h"

#include <inttypes.h>
#include <string.h>

#define BURST_SIZE KIB /* a longer burst is published early, so that both ends can work */

void shm_send_flush(struct van_link *base) {
  struct shm_link *link = shm_link_of(base);
  struct shm_producer *out = &link->out;
  if (out->published == out->written || link->state != SHM_OPEN)
    return;
  if (UNLIKELY(link->slots.transit == SHM_TRANSIT_OWED) && !shm_slots_pass_transit(link))
    return;
  /* The word after these frames must not look like a valid header. It is read first and changed
   * only if necessary, because a read leaves its cache line shared. The accesses are relaxed,
   * since the store of the first header below publishes them. */
  _Atomic uint64_t *next = shm_header_at(out->ring, out->written);
  uint32_t stamp = shm_stamp(out->written);
  if (UNLIKELY((uint32_t)atomic_load_explicit(next, memory_order_relaxed) == stamp))
    atomic_store_explicit(next, ~stamp, memory_order_relaxed);
  atomic_store(shm_header_at(out->ring, out->published), out->first_header);
  out->published = out->written;
  out->is_awaited = false;
  shm_link_wake_peer(link);
}

/* Loads the peer's position again, and returns whether the ring has room up to `end`. */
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
  shm_send_flush(&link->base);
  if (out->blocked)
    return false;
  /* The lane may be asleep already. So either the peer must see this flag, or the second load must
   * see the peer's progress. */
  atomic_store(&link->ours->blocked, 1);
  if (reload_limit(link, end)) {
    atomic_store(&link->ours->blocked, 0);
    return true;
  }
  out->blocked = true;
  out->blocked_limit = out->limit;
  return false;
}

void *shm_send_reserve(struct van_link *base, size_t head_size) {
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
  else /* published by the store of `first_header` in shm_send_flush */
    atomic_store_explicit(shm_header_at(out->ring, out->written), header, memory_order_relaxed);
  out->written += size;
}

void shm_send_frame(struct van_link *base, size_t head_size, const struct span *body) {
  struct shm_link *link = shm_link_of(base);
  struct shm_producer *out = &link->out;
  struct shm_body place;
  if (body && !shm_slots_locate(link, body, &place)) {
    shm_link_break(link, "internal error: a body for %s lies in no memory shared with it",
                   link->peer);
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
  /* The first answer to what has just arrived may be all that the peer waits for. */
  if (out->is_awaited || out->written - out->published >= BURST_SIZE)
    shm_send_flush(base);
}

bool shm_send_has_new_room(struct shm_link *link) {
  return atomic_load(&link->theirs->read) + SHM_RING_SIZE != link->out.blocked_limit;
}
