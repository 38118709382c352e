/* Which IP addresses belong to RDMA ports, and which of them reaches a peer. */
#include "van/verbs/device.h"

#include "base/file.h"
#include "van/affinity.h"
#include "van/sockets.h"
#include "van/verbs/nearness.h"

#include <errno.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

pslite_status rdma_interfaces_route(const struct rdma_device *device,
                                    const struct van_address *peer, union ip_address *from,
                                    union ip_address *to, struct error *error) {
  enum affinity best = AFFINITY_OTHER_FAMILY;
  for (unsigned theirs = 0; theirs < peer->ip_count; theirs++)
    for (unsigned ours = 0; ours < device->interface_count; ours++) {
      enum affinity affinity = affinity_of(&device->interfaces[ours], &peer->ips[theirs]);
      if (affinity > best) {
        best = affinity;
        *from = device->interfaces[ours].address;
        *to = peer->ips[theirs];
      }
    }
  if (best != AFFINITY_OTHER_FAMILY)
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

/* The kernel derives this text, such as "400 Gb/sec (4X NDR)", from the port's width and speed. It
 * covers speeds that are newer than the rdma-core of the build or of the host. */
static uint64_t read_speed(const struct ibv_device *device, unsigned port) {
  struct short_text rate = file_first_line("%s/ports/%u/rate", device->ibdev_path, port);
  char *rest = NULL;
  uint64_t tenths = 10 * strtoull(rate.text, &rest, 10);
  return (tenths + (*rest == '.' ? strtoull(rest + 1, NULL, 10) : 0)) * 100000000;
}

/* Binds to the rail's address, to learn from the kernel which RDMA port has it. Leaves
 * `rail->port` 0 if no active port has it. */
static pslite_status identify(const struct rdma_device *device, struct rdma_event_channel *channel,
                              struct van_rail *rail, uint32_t *max_message, struct error *error) {
  const struct cm_calls *cm = &device->libraries.cm;
  struct rdma_cm_id *id = NULL;
  if (cm->create_id(channel, &id, NULL, RDMA_PS_TCP))
    return FAIL_ERRNO(error, errno, "rdma_create_id failed");
  pslite_status status = PSLITE_OK;
  if (cm->bind_addr(id, &rail->address.any)) {
    int number = errno;
    if (number != ENODEV && number != EADDRNOTAVAIL && number != ENOENT)
      status = FAIL_ERRNO(error, number, "rdma_bind_addr failed for %s",
                          net_format(&rail->address.any).text);
  } else if (id->verbs) {
    struct ibv_port_attr port;
    status = query_port(device, id->verbs, id->port_num, &port, error);
    if (status == PSLITE_OK && port.state == IBV_PORT_ACTIVE) {
      snprintf(rail->device, sizeof rail->device, "%s", id->verbs->device->name);
      rail->port = id->port_num;
      rail->bits_per_second = read_speed(id->verbs->device, id->port_num);
      *max_message = port.max_msg_sz;
    }
  }
  cm->destroy_id(id);
  return status;
}

/* The addresses of the active ports. A port that has several appears once for each. */
struct addresses {
  struct van_rail *list;
  size_t count;
  uint32_t max_message; /* of the last one's port */
};

static bool is_same_port(const struct van_rail *a, const struct van_rail *b) {
  return a->port == b->port && strcmp(a->device, b->device) == 0;
}

/* Two named interfaces, such as VLANs, are two rails even if they share a port. */
static bool is_same_rail(const struct settings *settings, const struct van_rail *a,
                         const struct van_rail *b) {
  return is_same_port(a, b) &&
         (settings->interfaces.count < 2 || strcmp(a->interface, b->interface) == 0);
}

static bool is_allowed(const struct van_config *config, const struct van_rail *rail) {
  const struct settings *settings = config->settings;
  if (config->rail)
    return is_same_rail(settings, rail, config->rail);
  return rail->port && is_wanted(settings, rail->device, (int)rail->port);
}

/* Fails with the last failure that it met, though it goes on to the other addresses. */
static pslite_status identify_all(const struct rdma_device *device, const struct van_config *config,
                                  const struct ifaddrs *entries, struct addresses *found,
                                  struct error *error) {
  struct rdma_event_channel *channel = NULL;
  pslite_status status = rdma_device_open_channel(device, &channel, error);
  if (status != PSLITE_OK)
    return status;
  for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
    if (!is_routable(entry))
      continue;
    struct van_rail rail = {0};
    snprintf(rail.interface, sizeof rail.interface, "%s", entry->ifa_name);
    memcpy(&rail.address, entry->ifa_addr, ip_address_size(entry->ifa_addr));
    memcpy(&rail.mask, entry->ifa_netmask, ip_address_size(entry->ifa_addr));
    uint32_t max_message = 0;
    pslite_status identified = identify(device, channel, &rail, &max_message, error);
    if (identified != PSLITE_OK) {
      status = identified;
    } else if (is_allowed(config, &rail)) {
      found->list[found->count++] = rail;
      found->max_message = max_message;
    }
  }
  rdma_device_close_channel(device, channel);
  return status;
}

/* Gathers the addresses of `config->rail`, or if that is NULL, all that the settings allow. */
static pslite_status gather(const struct rdma_device *device, const struct van_config *config,
                            struct addresses *found, struct error *error) {
  struct ifaddrs *entries = NULL;
  if (getifaddrs(&entries))
    return FAIL_ERRNO(error, errno, "can't list the network interfaces for RDMA");
  size_t count = 1;
  for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next)
    count++;
  found->list = calloc(count, sizeof *found->list);
  pslite_status status =
      found->list ? identify_all(device, config, entries, found, error)
                  : FAIL(error, PSLITE_NO_MEMORY, "no memory to list the RDMA interfaces");
  freeifaddrs(entries);
  return status;
}

/* Higher is better, and below 0 the rail is left out. */
static int score(const struct van_config *config, const struct van_rail *rail) {
  const struct interface_list *named = &config->settings->interfaces;
  if (named->count > 1) {
    int index = settings_interface_index(named, rail->interface);
    return index < 0 ? -1 : MAX_NAMED_INTERFACES - index;
  }
  struct van_address own = {0};
  text_append(own.text, sizeof own.text, "%s", net_join(config->hosts->advertised, 1).text);
  (void)sockets_parse_address(&own);
  return 1000 * (int)affinity_to_peer(rail, config->first_peer ? config->first_peer : &own) +
         rdma_nearness("/sys", rail->device, memory_gpu_bus(config->memory));
}

static unsigned rank(const struct van_config *config, const struct addresses *found,
                     struct van_rail rails[VAN_MAX_RAILS]) {
  unsigned count = 0;
  for (; count < VAN_MAX_RAILS; count++) {
    int best = -1;
    for (size_t i = 0; i < found->count; i++) {
      int points = score(config, &found->list[i]);
      for (unsigned taken = 0; taken < count; taken++)
        points = is_same_rail(config->settings, &rails[taken], &found->list[i]) ? -1 : points;
      if (points > best) {
        best = points;
        rails[count] = found->list[i];
      }
    }
    if (best < 0)
      break;
  }
  return count;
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

static pslite_status list_rails(const struct rdma_device *device, const struct van_config *config,
                                struct ibv_device **list, struct van_rail rails[VAN_MAX_RAILS],
                                unsigned *count, struct error *error) {
  struct addresses found = {0};
  pslite_status status = gather(device, config, &found, error);
  *count = rank(config, &found, rails);
  if (*count > 0)
    status = PSLITE_OK;
  else if (found.count > 0)
    status = FAIL(error, PSLITE_UNAVAILABLE,
                  "no interface in DMLC_INTERFACE belongs to an active RDMA port");
  else if (status == PSLITE_OK)
    status = explain_absence(device, config->settings, list, error);
  free(found.list);
  return status;
}

pslite_status rdma_find_rails(const struct van_config *config, struct van_rail rails[VAN_MAX_RAILS],
                              unsigned *count, struct error *error) {
  struct rdma_device device = {0};
  struct ibv_device **list = NULL;
  pslite_status status = rdma_libraries_load(&device.libraries, error);
  if (status == PSLITE_OK)
    status = rdma_device_list(&device, &list, error);
  if (status == PSLITE_OK)
    status = list_rails(&device, config, list, rails, count, error);
  if (list)
    device.libraries.verbs.free_device_list(list);
  rdma_libraries_unload(&device.libraries);
  return status;
}

pslite_status rdma_interfaces_find(struct rdma_device *device, const struct van_config *config,
                                   struct ibv_device **list, struct error *error) {
  struct van_rail rails[VAN_MAX_RAILS];
  struct van_config on_rail = *config;
  if (!config->rail) {
    unsigned count = 0;
    pslite_status status = list_rails(device, config, list, rails, &count, error);
    if (status != PSLITE_OK)
      return status;
    on_rail.rail = rails;
  }
  const struct van_rail *rail = on_rail.rail;
  struct addresses found = {0};
  pslite_status status = gather(device, &on_rail, &found, error);
  device->interfaces[device->interface_count++] = *rail;
  device->name = device->interfaces[0].device;
  device->max_message = found.max_message;
  for (size_t i = 0; i < found.count && device->interface_count < MAX_INTERFACES; i++)
    if (!affinity_is_own(rail, &found.list[i].address))
      device->interfaces[device->interface_count++] = found.list[i];
  free(found.list);
  if (found.count == 0 && status == PSLITE_OK)
    return FAIL(error, PSLITE_SYSTEM,
                "%s port %u went down or lost its address while it was opened", rail->device,
                rail->port);
  return found.count > 0 ? PSLITE_OK : status;
}
