#include "van/zmq/dial.h"

#include "van/zmq/channel.h"
#include "van/zmq/curve.h"
#include "van/zmq/link.h"
#include "van/zmq/monitor.h"
#include "van/zmq/receive.h"
#include "van/zmq/source.h"

#include <errno.h>
#include <stdio.h>

/* This is several days, so ZeroMQ never reconnects in practice. Turning reconnection off would
 * make it drop the messages that are received but unread. */
#define RECONNECT_MILLISECONDS 500000000

/* The transport sets the deadline, so the handshake has none of its own. */
static bool dial(struct zeromq_link *link, bool ipv6) {
  if (!zeromq_open_channel(&link->dealer, ZMQ_DEALER, zeromq_serve_data, zeromq_serve_monitor))
    return false;
  void *dealer = link->dealer.data.socket;
  char url[sizeof link->peer.text + 8];
  (void)snprintf(url, sizeof url, "tcp://%s", link->peer.text);
  return zeromq_set(dealer, ZMQ_IPV6, ipv6) && zeromq_set(dealer, ZMQ_HANDSHAKE_IVL, 0) &&
         zeromq_set(dealer, ZMQ_RECONNECT_IVL, RECONNECT_MILLISECONDS) &&
         zeromq_secure_connector(link->dealer.endpoint->van, dealer) &&
         zmq_connect(dealer, url) == 0;
}

pslite_status zeromq_connect(struct van_endpoint *base, const struct van_address *address,
                             void *owner, struct van_link **result, struct error *error) {
  pslite_status status = net_reserve_descriptors(
      ZEROMQ_LINK_DESCRIPTORS + ZEROMQ_CONTEXT_DESCRIPTORS, "a link of the zmq van", error);
  if (status != PSLITE_OK)
    return status;
  struct zeromq_link *link = zeromq_link_create(zeromq_endpoint_of(base), NULL);
  if (!link)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a link of the zmq van");
  link->owner = owner;
  link->target = address->ips[0];
  link->peer = net_format(&link->target.any);
  if (!dial(link, link->target.any.sa_family == AF_INET6)) {
    status = FAIL_ERRNO(error, errno, "ZeroMQ cannot set up a link to %s", link->peer.text);
    (void)zeromq_close(&link->base);
    return status;
  }
  *result = &link->base;
  return PSLITE_OK;
}
