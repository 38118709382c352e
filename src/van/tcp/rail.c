/* Finds the interfaces that DMLC_INTERFACE lists, and keeps a socket's packets on one of them. */
#include "van/tcp/tcp.h"

#include "base/text.h"
#include "net/local.h"
#include "van/affinity.h"

#include <errno.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <unistd.h>

/* Link-local addresses are left out, because a peer could not tell which of its links is meant. */
static bool read_rail(const struct ifaddrs *entry, struct van_rail *rail,
                      char host[HOST_CAPACITY]) {
  if (!entry->ifa_addr || !entry->ifa_netmask || net_split(entry->ifa_addr, host) < 0 ||
      net_is_link_local(host))
    return false;
  *rail = (struct van_rail){0};
  (void)snprintf(rail->interface, sizeof rail->interface, "%s", entry->ifa_name);
  memcpy(&rail->address, entry->ifa_addr, ip_address_size(entry->ifa_addr));
  memcpy(&rail->mask, entry->ifa_netmask, ip_address_size(entry->ifa_addr));
  return true;
}

/* Finds the interface `name`, or if that is NULL, the one with the address `own`. Of several
 * addresses it takes `own`, and otherwise the first of that family. */
static bool find_rail(const struct ifaddrs *all, const char *name, const char *own,
                      struct van_rail *found) {
  int best = 0;
  for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
    struct van_rail rail;
    char host[HOST_CAPACITY];
    if (!read_rail(entry, &rail, host) ||
        strcmp(name ? entry->ifa_name : host, name ? name : own) != 0)
      continue;
    int merit = 1 + (net_family(host) == net_family(own)) + (strcmp(host, own) == 0);
    if (merit > best) {
      best = merit;
      *found = rail;
    }
  }
  return best > 0;
}

/* An interface that is down is listed too, since it may come up. */
pslite_status tcp_find_rails(const struct van_config *config, struct van_rail rails[VAN_MAX_RAILS],
                             unsigned *count, struct error *error) {
  const struct interface_list *named = &config->settings->interfaces;
  const char *own = config->hosts->advertised;
  struct ifaddrs *all = NULL;
  *count = 0;
  if (getifaddrs(&all) != 0)
    return named->count > 1 ? FAIL_ERRNO(error, errno, "the tcp van cannot list the interfaces")
                            : PSLITE_OK;
  for (unsigned i = 0; i < max_size(named->count, 1); i++)
    *count += find_rail(all, named->count ? named->names[i] : NULL, own, &rails[*count]);
  freeifaddrs(all);
  return PSLITE_OK;
}

static bool shares_subnet(const struct van_rail *rail) {
  struct ifaddrs *all = NULL;
  if (getifaddrs(&all) != 0)
    return false;
  bool shares = false;
  for (const struct ifaddrs *entry = all; entry && !shares; entry = entry->ifa_next) {
    struct van_rail other;
    char host[HOST_CAPACITY];
    shares = read_rail(entry, &other, host) && strcmp(other.interface, rail->interface) != 0 &&
             affinity_of(rail, &other.address) == AFFINITY_SUBNET;
  }
  freeifaddrs(all);
  return shares;
}

bool tcp_bind_to_interface(int fd, const struct van_rail *rail) {
  return setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, rail->interface,
                    (socklen_t)strlen(rail->interface)) == 0;
}

/* A socket that is bound to an interface also receives only from that interface, which the answers
 * to ARP must then respect. So sockets are bound only where the routes cannot tell rails apart. */
bool tcp_needs_interface(const struct van_rail *rail, struct log *log) {
  if (!shares_subnet(rail))
    return false;
  int fd = socket(rail->address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  bool can_bind = fd >= 0 && tcp_bind_to_interface(fd, rail);
  if (!can_bind)
    log_write(log, PSLITE_LOG_WARNING,
              "the rail %s shares its subnet with another interface, and a socket cannot be bound "
              "to it: %s.\n  The job continues; the routes decide which interface carries its "
              "values.\n  Give each rail a subnet of its own, or use Linux 5.7 or later.",
              rail->interface, errno_text(errno).text);
  if (fd >= 0)
    close(fd);
  return can_bind;
}

bool tcp_bind_to_rail(const struct tcp_endpoint *endpoint, int fd, const union ip_address *peer) {
  const struct van_rail *rail = endpoint->rail;
  const int on = 1;
  (void)setsockopt(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &on, sizeof on);
  /* An interface that is down has no route, and the default route must not take its place. */
  if (affinity_of(rail, peer) == AFFINITY_SUBNET)
    (void)setsockopt(fd, SOL_SOCKET, SO_DONTROUTE, &on, sizeof on);
  return (!endpoint->binds_interface || tcp_bind_to_interface(fd, rail)) &&
         bind(fd, &rail->address.any, ip_address_size(&rail->address.any)) == 0;
}
