/* Which IP addresses belong to RDMA ports: listing the ports as rails, explaining why a port is
 * none, and choosing the addresses of a link. */
#include "van/verbs/device.h"

#include "base/file.h"
#include "van/affinity.h"
#include "van/efa.h"
#include "van/ranking.h"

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

static bool is_wanted(const struct settings *settings, const struct van_rail *rail) {
  return (!settings->rdma_device[0] || strcmp(settings->rdma_device, rail->device) == 0) &&
         (settings->rdma_port == 0 || (unsigned)settings->rdma_port == rail->port);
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
    } else if (rail.port &&
               (config->rail ? ranking_is_same_rail(config->settings, &rail, config->rail)
                             : is_wanted(config->settings, &rail))) {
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

/* The ports of this host, by what keeps them from being used. */
struct survey {
  char all[256];
  char down[256];
  char active[256];
};

static void list_port(char *text, size_t capacity, const struct van_rail *port) {
  text_append(text, capacity, "%s%s port %u", text[0] ? ", " : "", port->device, port->port);
}

static void survey_port(const struct van_config *config, const struct addresses *found,
                        const struct van_rail *port, bool is_active, struct survey *survey) {
  list_port(survey->all, sizeof survey->all, port);
  bool has_address = false;
  for (size_t i = 0; i < found->count; i++)
    has_address |=
        found->list[i].port == port->port && !strcmp(found->list[i].device, port->device);
  if (!is_wanted(config->settings, port)) {
    ranking_pass_over(config, port, "PSLITE_RDMA_DEVICE or PSLITE_RDMA_PORT names another");
  } else if (!has_address) {
    list_port(is_active ? survey->active : survey->down, sizeof survey->down, port);
    ranking_pass_over(config, port, is_active ? "it has no IP address" : "the port is down");
  }
}

static pslite_status survey_device(const struct rdma_device *device,
                                   const struct van_config *config, const struct addresses *found,
                                   struct ibv_device *entry, struct survey *survey,
                                   struct error *error) {
  const struct verbs_calls *verbs = &device->libraries.verbs;
  struct van_rail port = {0};
  snprintf(port.device, sizeof port.device, "%s", entry->name);
  struct ibv_context *context = verbs->open_device(entry);
  struct ibv_device_attr limits = {0};
  int number = context ? verbs->query_device(context, &limits) : errno;
  pslite_status status = PSLITE_OK;
  if (!context)
    status = FAIL_ERRNO(error, number,
                        "ibv_open_device failed on %s, which needs access to /dev/infiniband",
                        entry->name);
  else if (number)
    status = FAIL_ERRNO(error, number, "ibv_query_device failed on %s", entry->name);
  while (status == PSLITE_OK && port.port < limits.phys_port_cnt) {
    struct ibv_port_attr attributes;
    status = query_port(device, context, (uint8_t)++port.port, &attributes, error);
    port.bits_per_second = read_speed(entry, port.port);
    survey_port(config, found, &port, attributes.state == IBV_PORT_ACTIVE, survey);
  }
  if (status != PSLITE_OK)
    ranking_pass_over(config, &port, "%s", error->text);
  if (context)
    verbs->close_device(context);
  return status;
}

/* Opens every device, to find out why the ports that are not among `found` can't be used. */
static pslite_status survey_devices(const struct rdma_device *device,
                                    const struct van_config *config, const struct addresses *found,
                                    struct ibv_device **list, struct survey *survey,
                                    struct error *error) {
  pslite_status status = PSLITE_OK;
  for (; *list; list++)
    if (!efa_is_device("", (*list)->name) && /* the fabric van takes those */
        survey_device(device, config, found, *list, survey, error) != PSLITE_OK)
      status = PSLITE_SYSTEM;
  return status;
}

static pslite_status explain_absence(const struct settings *settings, const struct survey *survey,
                                     struct error *error) {
  if (survey->active[0])
    return FAIL(error, PSLITE_SYSTEM,
                "RDMA can't use %s: it is active, but has no IP address, which connecting needs.\n"
                "  Give its network interface one (on InfiniBand, through IPoIB); `rdma link` "
                "names the interface.",
                survey->active);
  if (survey->down[0])
    return FAIL(error, PSLITE_SYSTEM,
                "RDMA can't use %s: the port is down.\n  Check `rdma link`, the cable, that the "
                "network interface is up and, on InfiniBand, the subnet manager.",
                survey->down);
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
              asked, survey->all);
}

static pslite_status list_rails(const struct rdma_device *device, const struct van_config *config,
                                struct ibv_device **list, struct van_rail rails[VAN_MAX_RAILS],
                                unsigned *count, struct error *error) {
  struct addresses found = {0};
  pslite_status status = gather(device, config, &found, error);
  struct survey survey = {0};
  if (found.count > 0 ? config->observer != NULL : status == PSLITE_OK)
    status = survey_devices(device, config, &found, list, &survey, error);
  if (found.count > 0)
    status = ranking_choose(config, found.list, found.count, rails, count, error);
  else if (status == PSLITE_OK)
    status = explain_absence(config->settings, &survey, error);
  if (status == PSLITE_OK && *count == 0)
    status = FAIL(error, PSLITE_UNAVAILABLE,
                  "no interface in DMLC_INTERFACE belongs to an active RDMA port");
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
                                   struct error *error) {
  const struct van_rail *rail = config->rail;
  struct addresses found = {0};
  pslite_status status = gather(device, config, &found, error);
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
