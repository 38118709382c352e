#include "van/affinity.h"

#include <linux/rtnetlink.h>
#include <string.h>
#include <unistd.h>

static size_t bits_size(const union ip_address *address) {
  return address->any.sa_family == AF_INET ? sizeof(struct in_addr) : sizeof(struct in6_addr);
}

/* A mask may have no family of its own, so `like` gives the family. */
static const uint8_t *bits_of(const union ip_address *address, const union ip_address *like) {
  return like->any.sa_family == AF_INET ? (const uint8_t *)&address->v4.sin_addr
                                        : address->v6.sin6_addr.s6_addr;
}

bool affinity_is_own(const struct van_rail *rail, const union ip_address *address) {
  return rail->address.any.sa_family == address->any.sa_family &&
         memcmp(bits_of(&rail->address, address), bits_of(address, address), bits_size(address)) ==
             0;
}

static bool is_in_subnet(const struct van_rail *rail, const union ip_address *to) {
  for (size_t i = 0; i < bits_size(to); i++)
    if ((bits_of(&rail->address, to)[i] ^ bits_of(to, to)[i]) & bits_of(&rail->mask, to)[i])
      return false;
  return true;
}

struct route_message {
  struct nlmsghdr header;
  struct rtmsg route;
  char attributes[2 * KIB];
};

static void add_attribute(struct route_message *message, unsigned short type, const void *value,
                          size_t size) {
  struct rtattr attribute = {.rta_len = (unsigned short)RTA_LENGTH(size), .rta_type = type};
  char *end = (char *)message + message->header.nlmsg_len;
  memcpy(end, &attribute, sizeof attribute);
  memcpy(end + sizeof attribute, value, size);
  message->header.nlmsg_len += attribute.rta_len;
}

/* For IPv6 the interface in a request is only a preference, so the answer may name another. */
static bool names_other_interface(struct route_message *answer, unsigned index) {
  int left = (int)RTM_PAYLOAD(&answer->header);
  for (struct rtattr *next = RTM_RTA(&answer->route); RTA_OK(next, left);
       next = RTA_NEXT(next, left))
    if (next->rta_type == RTA_OIF)
      return memcmp(RTA_DATA(next), &index, sizeof index) != 0;
  return false;
}

/* Asks what `ip route get fibmatch TO from ADDRESS oif INTERFACE` asks. A routed RDMA network gives
 * each rail a table or a metric of its own, which a connected socket would not reveal. */
static enum affinity find_route(const struct van_rail *rail, const union ip_address *to) {
  unsigned index = if_nametoindex(rail->interface);
  size_t size = bits_size(to);
  struct route_message message = {.header = {.nlmsg_len = NLMSG_LENGTH(sizeof message.route),
                                             .nlmsg_type = RTM_GETROUTE,
                                             .nlmsg_flags = NLM_F_REQUEST},
                                  .route = {.rtm_family = (uint8_t)to->any.sa_family,
                                            .rtm_dst_len = (uint8_t)(8 * size),
                                            .rtm_src_len = (uint8_t)(8 * size),
                                            .rtm_flags = RTM_F_FIB_MATCH | RTM_F_LOOKUP_TABLE}};
  add_attribute(&message, RTA_DST, bits_of(to, to), size);
  add_attribute(&message, RTA_SRC, bits_of(&rail->address, to), size);
  add_attribute(&message, RTA_OIF, &index, sizeof index);
  int fd = index ? socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE) : -1;
  if (fd < 0)
    return AFFINITY_NO_ROUTE;
  /* The kernel has answered by the time that `send` returns. */
  bool is_found = send(fd, &message, message.header.nlmsg_len, 0) > 0 &&
                  recv(fd, &message, sizeof message, MSG_DONTWAIT) > 0 &&
                  message.header.nlmsg_len <= sizeof message &&
                  message.header.nlmsg_type == RTM_NEWROUTE;
  close(fd);
  if (!is_found || names_other_interface(&message, index))
    return AFFINITY_NO_ROUTE;
  return message.route.rtm_dst_len == 0 && message.route.rtm_table == RT_TABLE_MAIN
             ? AFFINITY_DEFAULT_ROUTE
             : AFFINITY_ROUTE;
}

enum affinity affinity_of(const struct van_rail *rail, const union ip_address *to) {
  if (rail->address.any.sa_family != to->any.sa_family)
    return AFFINITY_OTHER_FAMILY;
  if (affinity_is_own(rail, to))
    return AFFINITY_SAME_ADDRESS;
  return is_in_subnet(rail, to) ? AFFINITY_SUBNET : find_route(rail, to);
}

enum affinity affinity_to_peer(const struct van_rail *rail, const struct van_address *peer) {
  enum affinity best = AFFINITY_OTHER_FAMILY;
  for (unsigned i = 0; i < peer->ip_count; i++) {
    enum affinity affinity = affinity_of(rail, &peer->ips[i]);
    best = affinity > best ? affinity : best;
  }
  return best;
}
