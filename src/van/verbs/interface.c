/* Which IP addresses belong to RDMA ports, and which of them reaches a peer. */
#include "van/verbs/device.h"

#include "base/text.h"
#include "van/sockets.h"
#include "van/verbs/nearness.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* From worst to best. */
enum affinity { OTHER_FAMILY, SAME_FAMILY, ROUTED, SAME_SUBNET, SAME_ADDRESS };

/* Of two addresses in one family. `mask` NULL compares every bit. */
static bool same_under(const union ip_address *a, const union ip_address *b,
                       const union ip_address *mask) {
  bool v4 = a->any.sa_family == AF_INET;
  size_t first =
      v4 ? offsetof(struct sockaddr_in, sin_addr) : offsetof(struct sockaddr_in6, sin6_addr);
  for (size_t i = first; i < first + (v4 ? sizeof(struct in_addr) : sizeof(struct in6_addr)); i++) {
    unsigned bits = mask ? ((const uint8_t *)mask)[i] : UINT8_MAX;
    if ((((const uint8_t *)a)[i] ^ ((const uint8_t *)b)[i]) & bits)
      return false;
  }
  return true;
}

/* Connecting a datagram socket looks the route up, and sends nothing. */
static bool routes_through(const struct rdma_interface *interface, const union ip_address *to) {
  int fd = socket(to->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (fd < 0)
    return false;
  union ip_address source = {0};
  socklen_t size = sizeof source;
  bool found = connect(fd, &to->any, ip_address_size(&to->any)) == 0 &&
               getsockname(fd, &source.any, &size) == 0;
  close(fd);
  return found && same_under(&interface->address, &source, NULL);
}

static enum affinity affinity_of(const struct rdma_interface *interface,
                                 const union ip_address *to) {
  if (interface->address.any.sa_family != to->any.sa_family)
    return OTHER_FAMILY;
  if (same_under(&interface->address, to, NULL))
    return SAME_ADDRESS;
  if (same_under(&interface->address, to, &interface->mask))
    return SAME_SUBNET;
  return routes_through(interface, to) ? ROUTED : SAME_FAMILY;
}

pslite_status rdma_interfaces_route(const struct rdma_device *device,
                                    const struct van_address *peer, union ip_address *from,
                                    union ip_address *to, struct error *error) {
  enum affinity best = OTHER_FAMILY;
  for (unsigned theirs = 0; theirs < peer->ip_count; theirs++)
    for (unsigned ours = 0; ours < device->interface_count; ours++) {
      enum affinity affinity = affinity_of(&device->interfaces[ours], &peer->ips[theirs]);
      if (affinity > best) {
        best = affinity;
        *from = device->interfaces[ours].address;
        *to = peer->ips[theirs];
      }
    }
  if (best != OTHER_FAMILY)
    return PSLITE_OK;
  char shown[VAN_ADDRESS_CAPACITY];
  text_escape(shown, sizeof shown, peer->text, strlen(peer->text));
  return FAIL(error, PSLITE_UNAVAILABLE,
              "can't reach %s over RDMA: %s has no address of that IP version.\n  Give the RDMA "
              "interfaces of both hosts addresses in one network.",
              shown, device->name);
}

static bool is_wanted(const struct settings *settings, const char *device, int port) {
  return (!settings->rdma_device[0] || strcmp(settings->rdma_device, device) == 0) &&
         (settings->rdma_port == 0 || settings->rdma_port == port);
}

static bool is_routable(const struct ifaddrs *entry) {
  if (!entry->ifa_addr || !entry->ifa_netmask || (entry->ifa_flags & IFF_LOOPBACK))
    return false;
  const union ip_address *address = (const void *)entry->ifa_addr;
  return entry->ifa_addr->sa_family == AF_INET ||
         (entry->ifa_addr->sa_family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr));
}

static pslite_status query_port(const struct rdma_device *device, struct ibv_context *context,
                                uint8_t port, struct ibv_port_attr *attributes,
                                struct error *error) {
  *attributes = (struct ibv_port_attr){0};
  int number = (device->libraries.verbs.query_port)(context, port, (void *)attributes);
  if (number)
    return FAIL_ERRNO(error, number, "ibv_query_port failed on %s port %u", context->device->name,
                      port);
  return PSLITE_OK;
}

/* Binds to the address, to learn from the kernel which RDMA port has it. Leaves
 * `interface->port` 0 if no active port has it. */
static pslite_status identify(const struct rdma_device *device, struct rdma_event_channel *channel,
                              struct rdma_interface *interface, struct error *error) {
  const struct cm_calls *cm = &device->libraries.cm;
  struct rdma_cm_id *id = NULL;
  if (cm->create_id(channel, &id, NULL, RDMA_PS_TCP))
    return FAIL_ERRNO(error, errno, "rdma_create_id failed");
  pslite_status status = PSLITE_OK;
  if (cm->bind_addr(id, &interface->address.any)) {
    int number = errno;
    if (number != ENODEV && number != EADDRNOTAVAIL && number != ENOENT)
      status = FAIL_ERRNO(error, number, "rdma_bind_addr failed for %s",
                          net_format(&interface->address.any).text);
  } else if (id->verbs) {
    struct ibv_port_attr port;
    status = query_port(device, id->verbs, id->port_num, &port, error);
    if (status == PSLITE_OK && port.state == IBV_PORT_ACTIVE) {
      snprintf(interface->device, sizeof interface->device, "%s", id->verbs->device->name);
      interface->port = id->port_num;
      interface->max_message = port.max_msg_sz;
    }
  }
  cm->destroy_id(id);
  return status;
}

struct candidates {
  struct rdma_interface *list;
  size_t count;
};

/* Gathers the interfaces that the settings allow. Fails with the last failure that it met, though
 * it goes on to the others. */
static pslite_status identify_all(const struct rdma_device *device, const struct settings *settings,
                                  const struct ifaddrs *entries, struct candidates *found,
                                  struct error *error) {
  struct rdma_event_channel *channel = NULL;
  pslite_status status = rdma_device_open_channel(device, &channel, error);
  if (status != PSLITE_OK)
    return status;
  for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
    if (!is_routable(entry))
      continue;
    struct rdma_interface interface = {0};
    memcpy(&interface.address, entry->ifa_addr, ip_address_size(entry->ifa_addr));
    memcpy(&interface.mask, entry->ifa_netmask, ip_address_size(entry->ifa_addr));
    pslite_status identified = identify(device, channel, &interface, error);
    if (identified != PSLITE_OK)
      status = identified;
    else if (interface.port && is_wanted(settings, interface.device, interface.port))
      found->list[found->count++] = interface;
  }
  rdma_device_close_channel(device, channel);
  return status;
}

static pslite_status gather(const struct rdma_device *device, const struct settings *settings,
                            struct candidates *found, struct error *error) {
  struct ifaddrs *entries = NULL;
  if (getifaddrs(&entries))
    return FAIL_ERRNO(error, errno, "can't list the network interfaces for RDMA");
  size_t count = 1;
  for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next)
    count++;
  found->list = calloc(count, sizeof *found->list);
  pslite_status status =
      found->list ? identify_all(device, settings, entries, found, error)
                  : FAIL(error, PSLITE_NO_MEMORY, "no memory to list the RDMA interfaces");
  freeifaddrs(entries);
  return status;
}

/* A node that connects prefers the interface nearest to its first peer, and a node that listens
 * prefers the one nearest to its own address. Among equal interfaces, the one nearest to the GPU
 * is chosen. */
static const struct rdma_interface *choose(const struct candidates *found,
                                           const struct van_config *config) {
  struct van_address own = {0};
  const struct van_address *near = config->first_peer;
  if (!near) {
    text_append(own.text, sizeof own.text, "%s", net_join(config->hosts->advertised, 1).text);
    (void)sockets_parse_address(&own);
    near = &own;
  }
  const struct rdma_interface *chosen = found->list;
  enum affinity best = OTHER_FAMILY;
  int nearest = 0;
  for (unsigned theirs = 0; theirs < near->ip_count; theirs++)
    for (size_t ours = 0; ours < found->count; ours++) {
      enum affinity affinity = affinity_of(&found->list[ours], &near->ips[theirs]);
      int nearness =
          rdma_nearness("/sys", found->list[ours].device, memory_gpu_bus(config->memory));
      if (affinity > best || (affinity == best && nearness > nearest)) {
        best = affinity;
        nearest = nearness;
        chosen = &found->list[ours];
      }
    }
  return chosen;
}

static void adopt(struct rdma_device *device, const struct candidates *found,
                  const struct rdma_interface *chosen) {
  device->interfaces[device->interface_count++] = *chosen;
  device->name = device->interfaces[0].device;
  device->max_message = chosen->max_message;
  for (size_t i = 0; i < found->count && device->interface_count < MAX_INTERFACES; i++) {
    const struct rdma_interface *other = &found->list[i];
    if (other == chosen || strcmp(other->device, chosen->device) != 0)
      continue;
    device->interfaces[device->interface_count++] = *other;
    device->max_message = (uint32_t)min_size(device->max_message, other->max_message);
  }
}

/* The ports of this host, by what keeps them from being used. */
struct survey {
  char all[256];
  char down[256];
  char active[256];
};

static void list_port(char *text, size_t capacity, const char *device, unsigned port) {
  text_append(text, capacity, "%s%s port %u", text[0] ? ", " : "", device, port);
}

static pslite_status survey_device(const struct rdma_device *device,
                                   const struct settings *settings, struct ibv_device *entry,
                                   struct survey *survey, struct error *error) {
  const struct verbs_calls *verbs = &device->libraries.verbs;
  struct ibv_context *context = verbs->open_device(entry);
  if (!context)
    return FAIL_ERRNO(error, errno,
                      "ibv_open_device failed on %s, which needs access to /dev/infiniband",
                      entry->name);
  struct ibv_device_attr limits = {0};
  int number = verbs->query_device(context, &limits);
  pslite_status status =
      number ? FAIL_ERRNO(error, number, "ibv_query_device failed on %s", entry->name) : PSLITE_OK;
  for (unsigned port = 1; status == PSLITE_OK && port <= limits.phys_port_cnt; port++) {
    struct ibv_port_attr attributes;
    status = query_port(device, context, (uint8_t)port, &attributes, error);
    list_port(survey->all, sizeof survey->all, entry->name, port);
    if (is_wanted(settings, entry->name, (int)port))
      list_port(attributes.state == IBV_PORT_ACTIVE ? survey->active : survey->down,
                sizeof survey->down, entry->name, port);
  }
  verbs->close_device(context);
  return status;
}

static pslite_status explain_absence(const struct rdma_device *device,
                                     const struct settings *settings, struct ibv_device **list,
                                     struct error *error) {
  struct survey survey = {0};
  for (; *list; list++) {
    pslite_status status = survey_device(device, settings, *list, &survey, error);
    if (status != PSLITE_OK)
      return status;
  }
  if (survey.active[0])
    return FAIL(error, PSLITE_SYSTEM,
                "RDMA can't use %s: it is active, but has no IP address, which connecting needs.\n"
                "  Give its network interface one (on InfiniBand, through IPoIB); `rdma link` "
                "names the interface. AWS EFA has none, and is not supported.",
                survey.active);
  if (survey.down[0])
    return FAIL(error, PSLITE_SYSTEM,
                "RDMA can't use %s: the port is down.\n  Check `rdma link`, the cable, that the "
                "network interface is up and, on InfiniBand, the subnet manager.",
                survey.down);
  char asked[SETTING_TEXT_CAPACITY + 64] = "";
  if (settings->rdma_device[0]) {
    char name[SETTING_TEXT_CAPACITY];
    text_escape(name, sizeof name, settings->rdma_device, strlen(settings->rdma_device));
    text_append(asked, sizeof asked, " PSLITE_RDMA_DEVICE=%s", name);
  }
  if (settings->rdma_port)
    text_append(asked, sizeof asked, " PSLITE_RDMA_PORT=%d", settings->rdma_port);
  return FAIL(error, PSLITE_BAD_SETTING,
              "no RDMA port matches%s: this host has %s.\n  Name one of those, or leave the "
              "setting out to take an active port.",
              asked, survey.all);
}

pslite_status rdma_interfaces_find(struct rdma_device *device, const struct van_config *config,
                                   struct ibv_device **list, struct error *error) {
  struct candidates found = {0};
  pslite_status status = gather(device, config->settings, &found, error);
  if (found.count > 0) {
    adopt(device, &found, choose(&found, config));
    status = PSLITE_OK;
  } else if (status == PSLITE_OK) {
    status = explain_absence(device, config->settings, list, error);
  }
  free(found.list);
  return status;
}
