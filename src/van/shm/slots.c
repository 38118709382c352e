/* The sender's record of which of its regions the peer has mapped.
 *
 * The peer may read a body long after its frame, so a slot is retired only once its region has been
 * freed, which the transport does not allow while a body in it is lent. With every slot taken by a
 * live region, bodies in further ones go through the transit slab. */
#include "van/shm/link.h"

#define SWEEP_INTERVAL SECOND

/* Tells the peer what the slot stands for from now on: `region`, or nothing. Returns an errno. */
static int announce(struct shm_link *link, unsigned index, const struct region *region) {
  struct shm_slot *slot = &link->slots.entries[index];
  struct shm_packet packet = {.kind = region ? SHM_PACKET_REGION : SHM_PACKET_RETIRE,
                              .slot = index,
                              .generation = (uint16_t)(slot->generation + 1),
                              .size = region ? region->size : 0,
                              .position = link->out.published};
  int number = shm_packet_send(link->socket, packet, region ? region->fd : -1);
  if (!number)
    *slot = (struct shm_slot){region ? region->id : 0, (uint16_t)packet.generation};
  return number;
}

bool shm_slots_pass_transit(struct shm_link *link) {
  int number = announce(link, SHM_TRANSIT_SLOT, link->endpoint->base.transit);
  if (!number) {
    link->slots.transit = SHM_TRANSIT_PASSED;
  } else if (shm_packet_may_retry(number)) {
    shm_endpoint_retry_soon(link->endpoint);
  } else if (!shm_packet_peer_gone(number)) {
    error_set_errno(&thread_error, number, "cannot pass shared memory to %s", link->peer);
    shm_link_break(link);
  }
  return !number;
}

/* Looks among the slots taken so far, for a free one if `region` is 0. */
static bool find_slot(struct shm_slots *slots, uint64_t region, unsigned *index) {
  if (slots->last != SHM_TRANSIT_SLOT && slots->entries[slots->last].region == region) {
    *index = slots->last;
    return true;
  }
  for (unsigned i = SHM_TRANSIT_SLOT + 1; i < slots->used; i++)
    if (slots->entries[i].region == region) {
      *index = slots->last = i;
      return true;
    }
  return false;
}

static bool has_ended(struct shm_link *link, const struct shm_slot *slot) {
  return slot->region && !memory_has_region(link->endpoint->memory, slot->region);
}

/* Returns whether any slot is still taken. */
static bool retire_freed(struct shm_link *link) {
  shm_ring_flush(&link->base);
  if (link->out.published != link->out.written)
    return true; /* the frames held back may name any slot */
  bool taken = false;
  for (unsigned i = SHM_TRANSIT_SLOT + 1; i < link->slots.used; i++) {
    if (has_ended(link, &link->slots.entries[i]) && announce(link, i, NULL) != 0)
      return true;
    taken |= link->slots.entries[i].region != 0;
  }
  return taken;
}

void shm_slots_sweep(struct shm_link *link, int64_t now) {
  struct shm_slots *slots = &link->slots;
  if (now >= slots->next_sweep)
    slots->next_sweep = retire_freed(link) ? (now / SWEEP_INTERVAL + 1) * SWEEP_INTERVAL : NEVER;
  shm_endpoint_schedule(link->endpoint, slots->next_sweep);
}

/* With the table full, each call tries one more slot, so that a refusal stays cheap. */
static bool choose_slot(struct shm_link *link, unsigned *index) {
  struct shm_slots *slots = &link->slots;
  if (find_slot(slots, 0, index))
    return true;
  if (slots->used < slots->count) {
    *index = slots->used++;
    return true;
  }
  if (slots->count == 1)
    return false;
  *index = slots->suspect = slots->suspect % (slots->count - 1) + 1;
  if (!has_ended(link, &slots->entries[*index]))
    return false;
  shm_ring_flush(&link->base);
  return link->out.published == link->out.written;
}

bool shm_slots_offer(struct van_link *base, struct region *region) {
  struct shm_link *link = shm_link_of(base);
  struct shm_slots *slots = &link->slots;
  unsigned index;
  if (region == link->endpoint->base.transit)
    return true;
  if (link->state != SHM_OPEN)
    return false;
  if (find_slot(slots, region->id, &index))
    return true;
  if (region->fd < 0 || region->size > SHM_MAX_REGION || !choose_slot(link, &index) ||
      announce(link, index, region) != 0)
    return false;
  slots->last = index;
  if (slots->next_sweep == NEVER) {
    slots->next_sweep = clock_now() + SWEEP_INTERVAL;
    shm_endpoint_schedule(link->endpoint, slots->next_sweep);
  }
  return true;
}

bool shm_slots_locate(struct shm_link *link, const struct span *span, struct shm_body *body) {
  struct shm_slots *slots = &link->slots;
  unsigned index = SHM_TRANSIT_SLOT;
  uint16_t generation = 1; /* the transit slab's slot is announced once */
  if (span->region == link->endpoint->base.transit) {
    /* Passing it no sooner keeps it from strangers, and spares idle peers a mapping. */
    if (UNLIKELY(slots->transit == SHM_TRANSIT_UNUSED))
      slots->transit = SHM_TRANSIT_OWED;
  } else if (span->region && find_slot(slots, span->region->id, &index)) {
    generation = slots->entries[index].generation;
  } else {
    return false;
  }
  *body = (struct shm_body){.offset = (uint64_t)(span->address - span->region->address),
                            .size = (uint32_t)span->size,
                            .slot = (uint16_t)index,
                            .generation = generation};
  return true;
}
