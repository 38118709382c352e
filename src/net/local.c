#include "net/local.h"

#include "base/error.h"
#include "base/forking.h"
#include "base/text.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define DISCARD_PORT 9

int net_family(const char *host) {
  return strchr(host, ':') ? AF_INET6 : AF_INET;
}

bool net_is_loopback(const char *host) {
  return strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0;
}

bool net_is_wildcard(const char *host) {
  return strcmp(host, "0.0.0.0") == 0 || strcmp(host, "::") == 0;
}

/* Binds or connects a datagram socket, which sends no packet, and writes the socket's own address.
 * Returns 0 or an errno. */
static int probe(const char *host, bool outward, char own[HOST_CAPACITY]) {
  struct sockaddr_storage storage;
  struct sockaddr *address = (struct sockaddr *)&storage;
  socklen_t size = 0;
  if (!net_parse(net_join(host, outward ? DISCARD_PORT : 0).text, &storage, &size))
    return EINVAL;
  int descriptor = socket(storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (descriptor < 0)
    return errno;
  int result = outward ? connect(descriptor, address, size) : bind(descriptor, address, size);
  if (result == 0)
    result = getsockname(descriptor, address, &size);
  int number = result == 0 ? 0 : errno;
  close(descriptor);
  if (result == 0)
    net_split(address, own);
  return number;
}

/* If the process is out of descriptors, the address counts as local. The listener will then fail
 * and report the real cause. */
bool net_is_local(const char *host) {
  char own[HOST_CAPACITY];
  int number = probe(host, false, own);
  return number == 0 || number == EMFILE || number == ENFILE;
}

int net_route(const char *host, char source[HOST_CAPACITY]) {
  return probe(host, true, source);
}

int net_hold_port(const char *host, int *port, int *holder) {
  struct sockaddr_storage storage;
  struct sockaddr *address = (struct sockaddr *)&storage;
  socklen_t size = 0;
  *holder = -1;
  if (!net_parse(net_join(host, *port).text, &storage, &size))
    return EINVAL;
  *holder = forking_socket(storage.ss_family, SOCK_STREAM);
  if (*holder < 0 || setsockopt(*holder, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
      bind(*holder, address, size) != 0 || getsockname(*holder, address, &size) != 0)
    return errno;
  char own[HOST_CAPACITY];
  *port = net_split(address, own);
  return 0;
}

int net_listen(const char *host, int *port) {
  struct sockaddr_storage storage;
  struct sockaddr *address = (struct sockaddr *)&storage;
  socklen_t size = 0;
  if (!net_parse(net_join(host, *port).text, &storage, &size)) {
    errno = EADDRNOTAVAIL;
    return -1;
  }
  int listener = forking_socket(storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK);
  if (listener < 0)
    return -1;
  if (storage.ss_family == AF_INET6)
    (void)setsockopt(listener, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
  if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
      bind(listener, address, size) != 0 || listen(listener, SOMAXCONN) != 0 ||
      getsockname(listener, address, &size) != 0) {
    int number = errno;
    close(listener);
    errno = number;
    return -1;
  }
  char own[HOST_CAPACITY];
  *port = net_split(address, own);
  return listener;
}

const char *net_any_address(void) {
  return net_is_local("::") ? "::" : "0.0.0.0";
}

bool net_is_link_local(const char *host) {
  return strncasecmp(host, "fe80:", 5) == 0;
}

void net_take_scope(char host[HOST_CAPACITY], const char *own) {
  const char *scope = strchr(own, '%');
  if (!scope || !net_is_link_local(host))
    return;
  host[strcspn(host, "%")] = '\0';
  text_append(host, HOST_CAPACITY, "%s", scope);
}

struct mtu_advice net_advise_on_mtu(const char *host) {
  enum { ETHERNET_MTU = 1500 };
  struct mtu_advice advice = {""};
  struct sockaddr_storage storage;
  socklen_t size = 0, mtu_size = sizeof(int);
  bool is_six = net_family(host) == AF_INET6;
  int mtu = 0, descriptor = -1;
  if (!net_is_local(host) && net_parse(net_join(host, DISCARD_PORT).text, &storage, &size))
    descriptor = socket(storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (descriptor >= 0 && connect(descriptor, (struct sockaddr *)&storage, size) == 0)
    (void)getsockopt(descriptor, is_six ? IPPROTO_IPV6 : IPPROTO_IP, is_six ? IPV6_MTU : IP_MTU,
                     &mtu, &mtu_size);
  if (descriptor >= 0)
    close(descriptor);
  if (mtu > ETHERNET_MTU)
    text_append(advice.text, sizeof advice.text,
                "\n  The MTU of the route to it is %d. A switch with a smaller MTU drops large "
                "packets silently; to find out: ping -M do -s %d %s. If that gets no answer, raise "
                "the switch's MTU or lower the hosts'.",
                mtu, mtu - (is_six ? 48 : 28), host);
  return advice;
}

static bool entry_host(const struct ifaddrs *entry, char host[HOST_CAPACITY]) {
  return entry->ifa_addr && net_split(entry->ifa_addr, host) >= 0;
}

static void append_interface(struct interfaces_text *list, const struct ifaddrs *all,
                             const struct ifaddrs *interface) {
  char details[256] = "";
  if (!(interface->ifa_flags & IFF_UP))
    text_append(details, sizeof details, "down");
  char host[HOST_CAPACITY];
  for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
    if (strcmp(entry->ifa_name, interface->ifa_name) == 0 && entry_host(entry, host) &&
        !strchr(host, '%'))
      text_append(details, sizeof details, "%s%s", details[0] ? ", " : "", host);
  text_append(list->text, sizeof list->text, "%s%s (%s)", list->text[0] ? ", " : "",
              interface->ifa_name, details[0] ? details : "no address");
}

static const struct ifaddrs *first_named(const struct ifaddrs *all, const char *name) {
  while (all && strcmp(all->ifa_name, name) != 0)
    all = all->ifa_next;
  return all;
}

struct interfaces_text net_list_interfaces(void) {
  struct ifaddrs *all = NULL;
  if (getifaddrs(&all) != 0)
    return (struct interfaces_text){"interfaces that could not be listed"};
  struct interfaces_text list = {""};
  for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next)
    if (first_named(all, entry->ifa_name) == entry)
      append_interface(&list, all, entry);
  freeifaddrs(all);
  return list;
}

bool net_find_link(const char *host, const char *name, char own[HOST_CAPACITY]) {
  struct ifaddrs *all = NULL;
  if (getifaddrs(&all) != 0)
    return false;
  size_t length = strcspn(host, "%");
  const char *chosen = NULL;
  bool is_ambiguous = false, is_own = false;
  for (const struct ifaddrs *entry = all; entry && !is_own; entry = entry->ifa_next) {
    char found[HOST_CAPACITY];
    if (!entry_host(entry, found) || !strchr(found, '%') || !(entry->ifa_flags & IFF_UP) ||
        (*name && strcmp(entry->ifa_name, name) != 0))
      continue;
    is_own = strncasecmp(found, host, length) == 0 && found[length] == '%';
    is_ambiguous |= chosen && strcmp(chosen, entry->ifa_name) != 0;
    chosen = entry->ifa_name;
    memcpy(own, found, sizeof found);
  }
  freeifaddrs(all);
  return is_own || (chosen && !is_ambiguous);
}

/* Finds the best address of the interface `name`, or of any interface except loopback if `name` is
 * NULL. A link-local address is the last choice, and is taken only from a named interface. */
static bool best_address(const struct ifaddrs *all, const char *name, int family,
                         char host[HOST_CAPACITY]) {
  int best = 0;
  for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
    char found[HOST_CAPACITY];
    bool wanted = name ? strcmp(entry->ifa_name, name) == 0 : !(entry->ifa_flags & IFF_LOOPBACK);
    if (!wanted || !(entry->ifa_flags & IFF_UP) || !entry_host(entry, found) ||
        (!name && strchr(found, '%')))
      continue;
    int merit = 1 + (net_family(found) == family) + (entry->ifa_flags & IFF_RUNNING ? 2 : 0) +
                (strchr(found, '%') ? 0 : 4);
    if (merit > best) {
      best = merit;
      memcpy(host, found, sizeof found);
    }
  }
  return best > 0;
}

static const char *find_fault(const struct ifaddrs *all, const char *name, int family,
                              char host[HOST_CAPACITY]) {
  const struct ifaddrs *interface = first_named(all, name);
  if (!interface)
    return strpbrk(name, "; \t")
               ? "there is no such interface (a list has commas between its names)"
               : "there is no such interface";
  if (!(interface->ifa_flags & IFF_UP))
    return "that interface is down";
  return best_address(all, name, family, host)
             ? NULL
             : "that interface has no address that peers could use";
}

const char *net_interface_fault(const char *name, int family, char host[HOST_CAPACITY]) {
  struct ifaddrs *all = NULL;
  if (getifaddrs(&all) != 0)
    return "the interfaces could not be listed";
  const char *fault = find_fault(all, name, family, host);
  freeifaddrs(all);
  return fault;
}

pslite_status net_interface_address(const char *name, int family, char host[HOST_CAPACITY],
                                    struct error *error) {
  struct ifaddrs *all = NULL;
  if (getifaddrs(&all) != 0)
    return FAIL_ERRNO(error, errno, "could not list the network interfaces to find DMLC_INTERFACE");
  const char *fault = find_fault(all, name, family, host);
  freeifaddrs(all);
  if (!fault)
    return PSLITE_OK;
  return FAIL(
      error, PSLITE_BAD_SETTING,
      "DMLC_INTERFACE is %s, but %s.\n  This host has %s.\n  Name one of those, or unset it "
      "to use the one that routes to the scheduler.",
      text_quote(name).text, fault, net_list_interfaces().text);
}

/* Finds the interface of the first default route, which is the one with the lowest metric. */
static bool default_interface(char name[IF_NAMESIZE]) {
  FILE *routes = fopen("/proc/net/route", "re");
  if (!routes)
    return false;
  bool found = false;
  char line[256];
  char mask[9];
  while (!found && fgets(line, sizeof line, routes))
    found = sscanf(line, "%15s %*s %*s %*s %*s %*s %*s %8s", name, mask) == 2 &&
            strcmp(mask, "00000000") == 0;
  fclose(routes);
  return found;
}

bool net_main_address(char host[HOST_CAPACITY]) {
  struct ifaddrs *all = NULL;
  if (getifaddrs(&all) != 0)
    return false;
  char name[IF_NAMESIZE];
  bool found = (default_interface(name) && best_address(all, name, AF_INET, host)) ||
               best_address(all, NULL, AF_INET, host);
  freeifaddrs(all);
  return found;
}
