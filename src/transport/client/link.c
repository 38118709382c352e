#include "transport/client/link.h"

#include "base/text.h"

#include <stdlib.h>

#define MAX_SLOTS ((uint32_t)1 << 26)

static bool grow_slots(struct client_link *link) {
  uint32_t count = link->slot_count ? 2 * link->slot_count : 64;
  struct call_slot *slots = count <= MAX_SLOTS ? realloc(link->slots, count * sizeof *slots) : NULL;
  if (!slots)
    return false;
  for (uint32_t id = link->slot_count; id < count; id++)
    slots[id] = (struct call_slot){.next_free = id + 1};
  link->slots = slots;
  link->slot_count = count;
  return true;
}

bool client_link_add_call(struct link *link, struct call *call, uint32_t *id) {
  struct client_link *own = client_link_of(link);
  if (UNLIKELY(own->first_free_slot == own->slot_count) && !grow_slots(own))
    return false;
  *id = own->first_free_slot;
  own->first_free_slot = own->slots[*id].next_free;
  own->slots[*id] = (struct call_slot){.call = call, .state = SLOT_AWAITS_REPLY};
  own->used_slots++;
  return true;
}

void client_link_remove_call(struct link *link, uint32_t id) {
  struct client_link *own = client_link_of(link);
  own->slots[id] = (struct call_slot){.next_free = own->first_free_slot};
  own->first_free_slot = id;
  own->used_slots--;
}

void client_link_add_app(struct link *link, const struct wire_open *open) {
  struct client_link *own = client_link_of(link);
  if (!text_is_word(open->type.text, sizeof open->type.text)) {
    link_reject(link, "a malformed name of a type");
    return;
  }
  if (own->app_count == WIRE_MAX_APPS) {
    link_reject(link, "too many applications");
    return;
  }
  struct server_app *apps = realloc(own->apps, (own->app_count + 1) * sizeof *apps);
  if (!apps) {
    link_break(link, CAUSE_OURS, PSLITE_NO_MEMORY, "there is no memory to note its applications");
    return;
  }
  own->apps = apps;
  apps[own->app_count++] = (struct server_app){open->head.id, open->head.flags, open->type};
}

const struct server_app *client_link_find_app(const struct link *link, uint32_t app) {
  const struct client_link *own = client_link_of(link);
  for (unsigned i = 0; link->state == LINK_UP && i < own->app_count; i++)
    if (own->apps[i].app == app || (own->apps[i].flags & WIRE_ALL_APPS))
      return &own->apps[i];
  return NULL;
}

void client_link_clear(struct link *link) {
  free(client_link_of(link)->slots);
  free(client_link_of(link)->apps);
}
