#include "van/suite/mock_van.h"

#include "van/suite/harness.h"

#include <stdlib.h>

struct mock_endpoint {
  struct van_endpoint base;
  struct van_endpoint *tcp;
  struct van_endpoint_config config;
};

static struct van_ops ops;
static const struct van_ops *tcp;

static struct mock_endpoint *mock_of(struct van_endpoint *base) {
  return CONTAINER_OF(base, struct mock_endpoint, base);
}

static pslite_status open_van(const struct van_config *config, struct van **van,
                              struct error *error) {
  pslite_status status = tcp->open(config, van, error);
  if (status == PSLITE_OK)
    (*van)->ops = &ops;
  return status;
}

static pslite_status open_endpoint(struct van *van, const struct van_endpoint_config *config,
                                   struct van_endpoint **opened, struct error *error) {
  struct van_endpoint *inner = NULL;
  pslite_status status = tcp->open_endpoint(van, config, &inner, error);
  if (status != PSLITE_OK)
    return status;
  struct mock_endpoint *endpoint = malloc(sizeof *endpoint);
  *endpoint = (struct mock_endpoint){*inner, inner, *config};
  endpoint->base.ops = &ops;
  endpoint->base.fd = -1;
  *opened = &endpoint->base;
  return PSLITE_OK;
}

static void close_endpoint(struct van_endpoint *base) {
  tcp->close_endpoint(mock_of(base)->tcp);
  free(mock_of(base));
}

static pslite_status connect_link(struct van_endpoint *base, const struct van_address *address,
                                  void *owner, struct van_link **link, struct error *error) {
  return tcp->connect(mock_of(base)->tcp, address, owner, link, error);
}

static bool poll_endpoint(struct van_endpoint *base, bool thorough) {
  struct mock_endpoint *endpoint = mock_of(base);
  struct side *side = endpoint->config.context;
  bool worked = tcp->poll(endpoint->tcp, thorough);
  LIST_EACH (entry, &side->ends) {
    struct end *end = CONTAINER_OF(entry, struct end, entry);
    worked |= end->stopping;
    if (end->stopping)
      endpoint->config.sink->stopped(end);
  }
  return worked;
}

static bool stop_later(struct van_link *link) {
  (void)tcp->stop(link);
  return false;
}

const struct van_ops *mock_van(void) {
  tcp = van_named("tcp");
  ops = *tcp;
  ops.name = "mock";
  ops.open = open_van;
  ops.open_endpoint = open_endpoint;
  ops.close_endpoint = close_endpoint;
  ops.connect = connect_link;
  ops.poll = poll_endpoint;
  ops.arm = NULL;
  ops.stop = stop_later;
  return &ops;
}
