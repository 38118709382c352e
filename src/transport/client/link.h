/* What a client keeps for each link: the server's applications, and the calls in flight by their
 * ids. Every function here needs the lane's lock. */
#ifndef PSLITE_TRANSPORT_CLIENT_LINK_H
#define PSLITE_TRANSPORT_CLIENT_LINK_H

#include "transport/message/message_link.h"

struct call;

/* A call's id on the wire is the index of its slot. */
struct call_slot {
  struct call *call; /* NULL in a used slot if the call has ended without its reply */
  uint32_t next_free;
  enum { SLOT_FREE, SLOT_AWAITS_REPLY, SLOT_RECEIVES_REPLY } state;
};

/* An application for which the server has a handler. */
struct server_app {
  uint32_t app;
  unsigned flags; /* those of its WIRE_OPEN */
  struct wire_type_name type;
};

struct client_link {
  struct message_link base;
  struct call_slot *slots;
  uint32_t slot_count, first_free_slot, used_slots;
  struct server_app *apps;
  unsigned app_count;
  bool has_all_apps; /* the server has said that it will add no more */
  bool has_sent_last;
};

static inline struct client_link *client_link_of(const struct link *link) {
  return CONTAINER_OF(link, struct client_link, base.link);
}

/* Gives a call an id. Returns false if there is no room for another. */
bool client_link_add_call(struct link *link, struct call *call, uint32_t *id);
void client_link_remove_call(struct link *link, uint32_t id);

/* Takes a WIRE_OPEN. A failure breaks the link. */
void client_link_add_app(struct link *link, const struct wire_open *open);

/* Returns NULL unless the link is up and its server has announced the application. */
const struct server_app *client_link_find_app(const struct link *link, uint32_t app);

/* Frees what the link keeps, once it has stopped and has no calls. */
void client_link_clear(struct link *link);

#endif
