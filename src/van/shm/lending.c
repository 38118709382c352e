#include "van/shm/lending.h"

#include "base/clock.h"
#include "van/shm/events.h"
#include "van/shm/send.h"
#include "van/shm/slots.h"

#define SWEEP_INTERVAL SECOND

static bool has_ended(struct shm_link *link, const struct shm_slot *slot) {
  return slot->region && !memory_has_region(link->endpoint->memory, slot->region);
}

/* Returns whether any slot is still taken. */
static bool retire_freed(struct shm_link *link) {
  shm_send_flush(&link->base);
  if (link->out.published != link->out.written)
    return true; /* the frames held back may name any slot */
  bool taken = false;
  for (unsigned i = SHM_TRANSIT_SLOT + 1; i < link->slots.used; i++) {
    if (has_ended(link, &link->slots.entries[i]) && shm_slots_announce(link, i, NULL) != 0)
      return true;
    taken |= link->slots.entries[i].region != 0;
  }
  return taken;
}

void shm_lending_sweep(struct shm_link *link, int64_t now) {
  struct shm_slots *slots = &link->slots;
  if (now >= slots->next_sweep)
    slots->next_sweep = retire_freed(link) ? (now / SWEEP_INTERVAL + 1) * SWEEP_INTERVAL : NEVER;
  shm_events_schedule(link->endpoint, slots->next_sweep);
}

/* When the table is full, each call checks only one slot for a freed region, so that a refusal
 * stays cheap. */
static bool choose_slot(struct shm_link *link, unsigned *index) {
  struct shm_slots *slots = &link->slots;
  if (shm_slots_find(slots, 0, index))
    return true;
  if (slots->used < slots->count) {
    *index = slots->used++;
    return true;
  }
  if (slots->count == 1)
    return false;
  *index = slots->next_to_check = slots->next_to_check % (slots->count - 1) + 1;
  if (!has_ended(link, &slots->entries[*index]))
    return false;
  shm_send_flush(&link->base);
  return link->out.published == link->out.written;
}

bool shm_lending_offer(struct van_link *base, struct region *region) {
  struct shm_link *link = shm_link_of(base);
  struct shm_slots *slots = &link->slots;
  unsigned index;
  if (region == link->endpoint->base.transit)
    return true;
  if (link->state != SHM_OPEN)
    return false;
  if (shm_slots_find(slots, region->id, &index))
    return true;
  if (region->fd < 0 || region->size > SHM_MAX_REGION || !choose_slot(link, &index) ||
      shm_slots_announce(link, index, region) != 0)
    return false;
  slots->last = index;
  if (slots->next_sweep == NEVER) {
    slots->next_sweep = clock_now() + SWEEP_INTERVAL;
    shm_events_schedule(link->endpoint, slots->next_sweep);
  }
  return true;
}
