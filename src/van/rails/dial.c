/* Makes the paths of the connecting end. All rails of a new link are tried at once, and the first
 * that connects begins the link. */
#include "van/rails/rails.h"

#include "van/addresses.h"
#include "van/pairing.h"

#include <sodium.h>
#include <stdlib.h>

static pslite_status connect_path(struct rails_rail *rail, const struct van_address *address,
                                  enum path_state state, struct rails_path **made,
                                  struct error *error) {
  struct rails_path *path = rails_path_create(rail, state, address->text);
  if (!path)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a link");
  pslite_status status =
      path->handle.inner->connect(rail->inner, address, path, &path->inner, error);
  if (status == PSLITE_OK)
    *made = path;
  else
    rails_path_free(path);
  return status;
}

void rails_dial(struct rails_link *link, unsigned slot) {
  struct rails_slot *own = &link->slots[slot];
  struct van_address address;
  van_address_take_rail(link->handle.inner, link->address, own->peer_rail, &address);
  struct rails_path *path = NULL;
  struct error error;
  pslite_status status = connect_path(own->rail, &address, PATH_CONNECTING, &path, &error);
  if (status == PSLITE_OK) {
    rails_path_attach(path, link, slot, link->ended[slot] + 1);
    return;
  }
  failure_clear(&own->failure);
  failure_record(&own->failure, status, error.text);
  own->pause = RAILS_PAUSE_TICKS;
  rails_link_make_ready(link);
}

static pslite_status connect_plain(struct rails_rail *rail, const struct van_address *address,
                                   void *owner, struct van_link **result, struct error *error) {
  struct rails_path *path = NULL;
  pslite_status status = connect_path(rail, address, PATH_PLAIN, &path, error);
  if (status != PSLITE_OK)
    return status;
  path->handle.plain = path->inner;
  path->handle.owner = owner;
  *result = &path->handle.base;
  return PSLITE_OK;
}

pslite_status rails_connect(struct van_endpoint *base, const struct van_address *address,
                            void *owner, struct van_link **result, struct error *error) {
  struct rails_endpoint *endpoint = rails_endpoint_of(base);
  const struct van_rail *own[VAN_MAX_RAILS];
  unsigned partners[VAN_MAX_RAILS];
  for (unsigned i = 0; i < endpoint->rail_count; i++)
    own[i] = endpoint->rails[i].adapter->rail;
  pairing_match(endpoint->inner, own, endpoint->rail_count, address, partners);
  for (unsigned i = 0; i < endpoint->rail_count; i++)
    if (partners[i] != PAIRING_NONE && van_address_count_rails(address) == 1)
      return connect_plain(&endpoint->rails[i], address, owner, result, error);

  struct van_address *copy = malloc(sizeof *copy);
  struct rails_link *link = copy ? rails_link_create(endpoint) : NULL;
  if (!link) {
    free(copy);
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a link with several rails");
  }
  *copy = *address;
  link->address = copy;
  link->handle.owner = owner;
  randombytes_buf(link->id, sizeof link->id);
  for (unsigned i = 0; i < endpoint->rail_count; i++) {
    if (partners[i] == PAIRING_NONE)
      continue;
    link->slots[i] = (struct rails_slot){.rail = &endpoint->rails[i], .peer_rail = partners[i]};
    rails_dial(link, i);
  }
  *result = &link->handle.base;
  return PSLITE_OK;
}
