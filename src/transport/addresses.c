/* A server's listeners, and the text by which workers find them: the number of its lanes on one
 * line, then "VAN LANE ADDRESS" for each listener. */
#include "base/text.h"
#include "transport/peer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LINE_CAPACITY (VAN_NAME_CAPACITY + VAN_ADDRESS_CAPACITY + 8)

/* The chosen port goes to the first van that can use one, a port for each lane. */
static pslite_status listen_on(struct transport *transport, unsigned van, int *port,
                               struct error *error) {
  const struct settings *settings = transport->config.settings;
  const struct van_ops *ops = vans_ops(transport->config.vans, van);
  bool has_ports = !ops->reach;
  for (unsigned i = 0; i < transport->lane_count; i++) {
    struct lane *lane = &transport->lanes[i];
    int wanted = has_ports && *port ? *port + (int)i : 0;
    pslite_status status = lane_open_port(lane, van, NULL, wanted, error);
    if (status != PSLITE_OK && wanted && settings->port_may_move) {
      log_write(transport->config.log, PSLITE_LOG_INFO, "taking any free port instead: %s",
                error->text);
      failure_clear(&lane->ports[van].failure);
      status = lane_open_port(lane, van, NULL, 0, error);
    }
    if (status != PSLITE_OK)
      return status;
  }
  if (has_ports)
    *port = 0;
  return PSLITE_OK;
}

static void write_listeners(struct transport *transport, unsigned van, size_t capacity) {
  for (unsigned i = 0; i < transport->lane_count; i++) {
    const struct port *port = &transport->lanes[i].ports[van];
    text_append(transport->addresses, capacity, "%s %u %s\n", port->ops->name, i,
                port->endpoint->address);
  }
}

pslite_status addresses_listen(struct transport *transport, struct error *error) {
  struct vans *vans = transport->config.vans;
  const struct settings *settings = transport->config.settings;
  size_t capacity = (size_t)vans_count(vans) * transport->lane_count * LINE_CAPACITY + 8;
  transport->addresses = malloc(capacity);
  if (!transport->addresses)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for this server's addresses");
  (void)snprintf(transport->addresses, capacity, "%u\n", transport->lane_count);

  char reasons[ERROR_CAPACITY] = "", offered[MAX_VANS * VAN_NAME_CAPACITY] = "";
  bool must_warn = false;
  int port = settings->port;
  for (unsigned van = 0; van < vans_count(vans); van++) {
    const struct van_ops *ops = vans_ops(vans, van);
    pslite_status status = listen_on(transport, van, &port, error);
    if (status == PSLITE_OK) {
      write_listeners(transport, van, capacity);
      text_append(offered, sizeof offered, "%s%s", offered[0] ? ", " : "", ops->name);
    } else if (port && !ops->reach && !settings->port_may_move) {
      return FAIL(error, status, "cannot listen on PSLITE_PORT %d: %s", port, error->text);
    } else {
      text_append(reasons, sizeof reasons, "\n  %s: %s", ops->name, error->text);
      must_warn |= vans_are_named(vans) || status != PSLITE_UNAVAILABLE;
    }
  }
  if (!offered[0])
    return FAIL(error, PSLITE_UNAVAILABLE,
                "no van in PSLITE_VAN works on this server. Mend one, or add another (tcp needs "
                "only the network):%s",
                reasons);
  if (must_warn)
    log_step(transport->config.log, PSLITE_STEP_NEXT_VAN,
             "the job continues with this server offering only %s:%s", offered, reasons);
  else if (reasons[0])
    log_write(transport->config.log, PSLITE_LOG_INFO, "offering %s:%s", offered, reasons);
  return PSLITE_OK;
}

unsigned old_lane_count(const char *addresses) {
  unsigned long count = addresses ? strtoul(addresses, NULL, 10) : 0;
  return count <= MAX_THREADS ? (unsigned)count : 0;
}

void addresses_list_vans(const char *addresses, char *names, size_t capacity) {
  names[0] = '\0';
  char address[VAN_ADDRESS_CAPACITY];
  for (const struct van_ops *const *van = van_table; *van; van++)
    if (old_find(addresses, (*van)->name, 0, address))
      text_append(names, capacity, "%s%s", names[0] ? ", " : "", (*van)->name);
}

bool old_find(const char *addresses, const char *van, unsigned lane,
              char address[VAN_ADDRESS_CAPACITY]) {
  char start[VAN_NAME_CAPACITY + 16];
  (void)snprintf(start, sizeof start, "\n%s %u ", van, lane);
  const char *line = addresses ? strstr(addresses, start) : NULL;
  if (!line)
    return false;
  line += strlen(start);
  size_t length = strcspn(line, "\n");
  if (length >= VAN_ADDRESS_CAPACITY)
    return false;
  memcpy(address, line, length);
  address[length] = '\0';
  return true;
}

void addresses_relocate(char address[VAN_ADDRESS_CAPACITY], const char *host) {
  const char *colon = strrchr(address, ':');
  if (!colon)
    return;
  struct address_text joined = net_join(host, (int)strtol(colon + 1, NULL, 10));
  memcpy(address, joined.text, sizeof joined.text);
}
