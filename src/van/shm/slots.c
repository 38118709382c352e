#include "van/shm/slots.h"

#include "van/shm/events.h"
#include "van/shm/link.h"
#include "van/shm/packet.h"

int shm_slots_announce(struct shm_link *link, unsigned index, const struct region *region) {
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

static void fail_passing(struct shm_link *link, int number) {
  struct error error = {0};
  error_set_errno(&error, number, "cannot pass shared memory to %s", link->peer);
  shm_link_break(link, "%s", error.text);
}

bool shm_slots_pass_transit(struct shm_link *link) {
  int number = shm_slots_announce(link, SHM_TRANSIT_SLOT, link->endpoint->base.transit);
  if (!number) {
    link->slots.transit = SHM_TRANSIT_PASSED;
  } else if (shm_packet_may_retry(number)) {
    shm_events_retry_soon(link->endpoint);
  } else if (!shm_packet_peer_gone(number)) {
    fail_passing(link, number);
  }
  return !number;
}

bool shm_slots_locate(struct shm_link *link, const struct span *span, struct shm_body *body) {
  struct shm_slots *slots = &link->slots;
  unsigned index = SHM_TRANSIT_SLOT;
  uint16_t generation = 1; /* the transit slab's slot is announced once */
  if (span->region == link->endpoint->base.transit) {
    /* The slab is passed only when a body first needs it. A peer that has not been trusted with a
     * body never gets it, and an idle peer saves a mapping. */
    if (UNLIKELY(slots->transit == SHM_TRANSIT_UNUSED))
      slots->transit = SHM_TRANSIT_OWED;
  } else if (span->region && shm_slots_find(slots, span->region->id, &index)) {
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
