/* Reports the RDMA ports. They are read from sysfs, so they appear even if libibverbs or
 * /dev/infiniband is missing. */
#include "doctor/host.h"

#include "doctor/files.h"
#include "net/net.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

struct port {
  const char *path;
  char device_path[PATH_MAX];
  size_t number;
  struct short_text interface;
  char addresses[512];
  char gids[2048];
};

/* Turns "4: ACTIVE" into "ACTIVE". */
static const char *without_number(const char *state) {
  const char *space = strchr(state, ' ');
  return space ? space + 1 : state;
}

/* Lists the port's GIDs. On RoCE, they also give the port's network interface. */
static void read_gids(struct port *port) {
  for (unsigned index = 0;; index++) {
    struct short_text line = files_line("%s/gids/%u", port->path, index);
    struct in6_addr gid;
    if (inet_pton(AF_INET6, line.text, &gid) != 1)
      return;
    static const uint8_t unused[8];
    if (memcmp(&gid.s6_addr[8], unused, sizeof unused) == 0)
      continue;
    char brief[INET6_ADDRSTRLEN];
    inet_ntop(AF_INET6, &gid, brief, sizeof brief);
    struct short_text type = files_line("%s/gid_attrs/types/%u", port->path, index);
    text_append(port->gids, sizeof port->gids, "%s%u: %s", port->gids[0] ? ", " : "", index, brief);
    if (type.text[0])
      text_append(port->gids, sizeof port->gids, " (%s)", type.text);
    if (!port->interface.text[0])
      port->interface = files_line("%s/gid_attrs/ndevs/%u", port->path, index);
  }
}

/* Finds the IPoIB interface of an InfiniBand port. sysfs lists these interfaces under the same PCI
 * device, and numbers their ports from 0. */
static void find_sibling_interface(struct port *port) {
  glob_t found = files_matching("%s/device/net/*", port->device_path);
  for (size_t i = 0; i < found.gl_pathc && !port->interface.text[0]; i++) {
    const char *name = files_name(found.gl_pathv[i]);
    if (files_number(files_line("%s/dev_port", found.gl_pathv[i])) == port->number - 1)
      text_escape(port->interface.text, sizeof port->interface.text, name, strlen(name));
  }
  globfree(&found);
}

static void find_addresses(struct port *port, const struct ifaddrs *entries) {
  for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
    char host[HOST_CAPACITY];
    bool is_usable = entry->ifa_addr && strcmp(entry->ifa_name, port->interface.text) == 0 &&
                     net_split(entry->ifa_addr, host) >= 0 && strncmp(host, "fe80:", 5) != 0;
    if (is_usable)
      text_append(port->addresses, sizeof port->addresses, "%s%s", port->addresses[0] ? ", " : "",
                  host);
  }
}

static struct short_text link_type(const struct port *port) {
  struct short_text layer = files_line("%s/link_layer", port->path);
  if (strstr(files_line("%s/node_type", port->device_path).text, "RNIC"))
    return (struct short_text){"iWARP"};
  return strcmp(layer.text, "Ethernet") == 0 ? (struct short_text){"RoCE"} : layer;
}

static void report_port(struct report *report, const char *path, const struct ifaddrs *entries) {
  struct port port = {.path = path};
  struct short_text number = {""}, device;
  text_append(number.text, sizeof number.text, "%s", files_name(path));
  port.number = files_number(number);
  int device_length = (int)(files_name(path) - path - strlen("/ports/"));
  snprintf(port.device_path, sizeof port.device_path, "%.*s", device_length, path);
  const char *name = files_name(port.device_path);
  text_escape(device.text, sizeof device.text, name, strlen(name));
  read_gids(&port);
  find_sibling_interface(&port);
  find_addresses(&port, entries);
  struct short_text state = files_line("%s/state", path);
  struct short_text rate = files_line("%s/rate", path);

  char network[1024] = "no network interface, so no IP address";
  if (port.interface.text[0])
    snprintf(network, sizeof network, "%s has %s", port.interface.text,
             port.addresses[0] ? port.addresses : "no IP address");
  report_heading(report, PSLITE_FACT_ITEM, "rdma_ports", "%s port %zu: %s, %s, %s; %s\n  GIDs: %s",
                 device.text, port.number, without_number(state.text), link_type(&port).text,
                 rate.text[0] ? rate.text : "no rate", network, port.gids[0] ? port.gids : "none");
  report_text(report, "device", device.text);
  report_number(report, "port", port.number);
  report_text(report, "state", without_number(state.text));
  report_text(report, "link", link_type(&port).text);
  report_text(report, "rate", rate.text);
  report_text(report, "firmware", files_line("%s/fw_ver", port.device_path).text);
  report_number(report, "numa_node",
                files_number(files_line("%s/device/numa_node", port.device_path)));
  report_text(report, "interface", port.interface.text);
  report_text(report, "addresses", port.addresses);
  report_text(report, "gids", port.gids);
}

size_t ports_report(struct report *report, const char *root) {
  glob_t ports = files_matching("%s/sys/class/infiniband/*/ports/*", root);
  size_t count = ports.gl_pathc;
  struct ifaddrs *entries = NULL;
  if (getifaddrs(&entries) != 0)
    entries = NULL;
  report_list(report, "rdma_ports", count, "none");
  for (size_t i = 0; i < count; i++)
    report_port(report, ports.gl_pathv[i], entries);
  if (entries)
    freeifaddrs(entries);
  globfree(&ports);
  return count;
}
