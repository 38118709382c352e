#include "transport/peer/connect.h"

#include "base/text.h"
#include "transport/message/lifecycle.h"
#include "transport/peer/greeting.h"

#include <string.h>

static pslite_status refuse_missing_van(const struct dialer *dialer, struct error *error) {
  char offered[MAX_VANS * VAN_NAME_CAPACITY] = "";
  struct van_address address;
  for (const struct van_ops *const *van = van_table; *van; van++)
    if (cluster_find_address(dialer_config(dialer)->cluster, dialer->route.peer->rank, *van, 0,
                             &address))
      text_append(offered, sizeof offered, "%s%s", offered[0] ? ", " : "", (*van)->name);
  return FAIL(error, PSLITE_UNAVAILABLE,
              "the server offers only %s: see its log, and its PSLITE_VAN", offered);
}

pslite_status connect_prepare(struct dialer *dialer, unsigned van, struct van_address *address,
                              struct error *error) {
  const struct route *route = &dialer->route;
  struct lane_endpoint *endpoint = dialer_endpoint(dialer, van);
  struct cluster *cluster = dialer_config(dialer)->cluster;
  unsigned lanes = cluster_lane_count(cluster, route->peer->rank);
  if (!lanes || dialer->route_count % lanes)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "the server's PSLITE_THREADS differs from its predecessor's");
  if (endpoint->ops->same_host_only &&
      !peer_member(route->lane->transport, route->peer).is_on_this_machine)
    return FAIL(error, PSLITE_UNAVAILABLE, "the server is on another host");
  unsigned lane = route->index / (dialer->route_count / lanes);
  return cluster_find_address(cluster, route->peer->rank, endpoint->ops, lane, address)
             ? lane_open_endpoint(endpoint, &lifecycle_sink, address, 0, error)
             : refuse_missing_van(dialer, error);
}

static void time_out(struct timer *timer) {
  struct link *link = CONTAINER_OF(timer, struct link, timer);
  link_break(link, CAUSE_SILENT, PSLITE_LINK_BROKEN, "the %s was not answered in time",
             link->state == LINK_CONNECTING ? "connection" : "greeting");
}

pslite_status connect_begin(struct dialer *dialer, unsigned van, const struct van_address *address,
                            int64_t time, struct link **link, struct error *error) {
  struct link *made = NULL;
  pslite_status status = lifecycle_connect(dialer_endpoint(dialer, van), address, &made, error);
  if (status != PSLITE_OK)
    return status;
  made->route = &dialer->route;
  made->timer.fire = time_out;
  loop_set_timer(link_loop(made), &made->timer, clock_now() + time);
  *link = made;
  return PSLITE_OK;
}

static struct wire_link_name name_of(const struct link *link) {
  const struct transport *transport = link_transport(link);
  const struct route *route = link->route;
  bool is_probe = link == route->standby;
  return (struct wire_link_name){.client_role = transport->config.role,
                                 .client_rank = (uint32_t)transport->rank,
                                 .client_incarnation = transport->incarnation,
                                 .server_rank = (uint32_t)route->peer->rank,
                                 .server_incarnation = route->incarnation,
                                 .link_index = route->index,
                                 .attempt = is_probe ? 0 : route->attempt,
                                 .probe = is_probe ? route->probe : 0};
}

void connect_send_hello(struct link *link) {
  struct wire_link_name name = name_of(link);
  greeting_send(link, WIRE_HELLO, &name, window_choose(link), window_offer_bound(link));
}

bool connect_read_welcome(struct link *link, const struct van_frame *frame,
                          struct link_terms *terms) {
  if (greeting_take_refusal(link, frame))
    return false;
  struct wire_link_name answered, asked = name_of(link);
  const char *fault = greeting_read(link, frame, WIRE_WELCOME, &answered, terms);
  if (!fault && memcmp(&answered, &asked, sizeof asked) != 0)
    fault = "it answered another link's greeting";
  if (fault)
    link_break(link, CAUSE_REFUSED, PSLITE_LINK_BROKEN, "%s", fault);
  return !fault;
}
