#include "transport/peer/listen.h"

#include "base/text.h"
#include "transport/message/lifecycle.h"

#include <stdlib.h>

/* The lanes take consecutive ports from `port`, or any ports if that is 0. */
static pslite_status listen_on(struct transport *transport, unsigned van, int port,
                               struct error *error) {
  for (unsigned i = 0; i < transport->lane_count; i++) {
    struct lane_endpoint *endpoint = &transport->lanes[i]->endpoints[van];
    pslite_status status =
        lane_open_endpoint(endpoint, &lifecycle_sink, NULL, port ? port + (int)i : 0, error);
    if (status != PSLITE_OK && port && transport->config.settings->port_may_move) {
      log_write(transport->config.log, PSLITE_LOG_INFO, "taking any free port instead: %s",
                error->text);
      failure_clear(&endpoint->failure);
      status = lane_open_endpoint(endpoint, &lifecycle_sink, NULL, 0, error);
    }
    if (status != PSLITE_OK)
      return status;
  }
  return PSLITE_OK;
}

pslite_status listen_on_all_vans(struct transport *transport, char **addresses,
                                 struct error *error) {
  struct vans *vans = transport->config.vans;
  const struct settings *settings = transport->config.settings;
  size_t capacity = (size_t)vans_count(vans) * transport->lane_count * ADDRESSES_LINE_CAPACITY + 8;
  *addresses = malloc(capacity);
  if (!*addresses)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for this server's addresses");
  addresses_write_lane_count(*addresses, capacity, transport->lane_count);

  char reasons[ERROR_CAPACITY] = "", offered[MAX_VANS * VAN_NAME_CAPACITY] = "";
  bool must_warn = false;
  int unused_port = settings->port; /* it goes to the first van that can listen on it */
  for (unsigned van = 0; van < vans_count(vans); van++) {
    const struct van_ops *ops = vans_ops(vans, van);
    int port = ops->has_ports ? unused_port : 0;
    struct error refusal;
    pslite_status status = listen_on(transport, van, port, &refusal);
    if (status == PSLITE_OK) {
      unused_port -= port;
      for (unsigned i = 0; i < transport->lane_count; i++)
        addresses_write_listener(*addresses, capacity,
                                 transport->lanes[i]->endpoints[van].polled.van, i);
      text_append(offered, sizeof offered, "%s%s", offered[0] ? ", " : "", ops->name);
    } else if (port && !settings->port_may_move && status != PSLITE_UNAVAILABLE) {
      return FAIL(error, status, "cannot listen on PSLITE_PORT %d: %s", port, refusal.text);
    } else {
      text_append(reasons, sizeof reasons, "\n  %s: %s", ops->name, refusal.text);
      must_warn |= vans_are_named(vans) || status != PSLITE_UNAVAILABLE;
    }
  }
  if (!offered[0])
    return FAIL(error, PSLITE_UNAVAILABLE,
                "no van in PSLITE_VAN works on this server. Fix one, or add another (tcp needs "
                "only the network):%s",
                reasons);
  if (must_warn)
    log_step(transport->config.log, PSLITE_STEP_NEXT_VAN,
             "the job continues with this server offering only %s:%s", offered, reasons);
  else if (reasons[0])
    log_write(transport->config.log, PSLITE_LOG_INFO, "offering %s:%s", offered, reasons);
  return PSLITE_OK;
}
