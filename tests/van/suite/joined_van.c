#include "van/suite/joined_van.h"

#include "van/addresses.h"
#include "van/rails/join.h"

#include <string.h>

#define LOOPBACK_RAILS 3

static const struct van_ops *inner;
static struct van_ops ops, joined;

static pslite_status connect_plain(struct van_endpoint *endpoint, const struct van_address *address,
                                   void *owner, struct van_link **link, struct error *error) {
  static unsigned turn;
  struct van_address rail;
  van_address_take_rail(inner, address, turn++ % van_address_count_rails(address), &rail);
  return joined.connect(endpoint, &rail, owner, link, error);
}

static unsigned list_loopback_rails(struct van_rail *rails) {
  for (unsigned i = 0; i < LOOPBACK_RAILS; i++)
    rails[i] = (struct van_rail){
        .interface = "lo",
        .address.v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK + i)},
        .mask.v4.sin_addr.s_addr = INADDR_NONE};
  return LOOPBACK_RAILS;
}

static pslite_status open_joined(const struct van_config *given, struct van **van,
                                 struct error *error) {
  static struct van_rail found[VAN_MAX_RAILS];
  struct van_config config = *given;
  struct opened_rails rails = {0};
  pslite_status status = PSLITE_OK;
  if (config.settings->interfaces.count > 1)
    status = inner->find_rails(given, found, &config.rail_count, error);
  else
    config.rail_count = list_loopback_rails(found);
  if (status == PSLITE_OK && config.rail_count < 2)
    return FAIL(error, PSLITE_UNAVAILABLE, "DMLC_INTERFACE lists fewer than two working rails");
  for (; status == PSLITE_OK && rails.count < config.rail_count; rails.count++) {
    config.rail = rails.rails[rails.count] = &found[rails.count];
    status = inner->open(&config, &rails.vans[rails.count], error);
  }
  if (status == PSLITE_OK)
    status = rails_join(&config, &rails, van, error);
  if (status != PSLITE_OK)
    return status;
  const char *name = ops.name;
  ops = joined = *(*van)->ops;
  ops.name = name;
  ops.open = open_joined;
  if (strncmp(name, "plain-", strlen("plain-")) == 0)
    ops.connect = connect_plain;
  return PSLITE_OK;
}

/* The other operations are known once a van has been joined. */
const struct van_ops *joined_van(const char *name) {
  const char *dash = strchr(name, '-');
  inner = dash ? van_named(dash + 1) : NULL;
  if (!inner)
    return NULL;
  ops = (struct van_ops){.name = name, .parse_address = inner->parse_address, .open = open_joined};
  return &ops;
}
