#include "van/fabric/tcp_sockets.h"

#include <fcntl.h>
#include <rdma/fi_eq.h>
#include <stdlib.h>
#include <unistd.h>

#define SOCKETS_PER_POLL 64 /* the provider serves at least this many */
#define MOST_PASSES 10000

static FILE *open_set(int descriptor) {
  char path[64];
  snprintf(path, sizeof path, "/proc/self/fdinfo/%d", descriptor);
  return fopen(path, "re");
}

/* Returns the next descriptor in an epoll set, or -1. */
static int next_member(FILE *set) {
  for (char line[256]; set && fgets(line, sizeof line, set);)
    if (strncmp(line, "tfd:", 4) == 0)
      return (int)strtol(line + 4, NULL, 10);
  return -1;
}

/* The listener and the sockets that it has accepted have the endpoint's name as their address. */
static bool has_name(const struct fabric_tcp_sockets *sockets, int socket) {
  union ip_address own = {0};
  socklen_t size = sizeof own;
  return getsockname(socket, &own.any, &size) == 0 && memcmp(&own, &sockets->name, size) == 0;
}

static int read_option(int socket, int name) {
  int value = 0;
  (void)getsockopt(socket, SOL_SOCKET, name, &value, &(socklen_t){sizeof value});
  return value;
}

/* The completion queue's set holds the provider's sets. Version 1.17 has two for each endpoint: one
 * with the listener, and one with the connections. Later versions have one for the whole domain. */
static void examine_set(struct fabric_tcp_sockets *sockets, int descriptor) {
  FILE *set = open_set(descriptor);
  bool has_members = false, has_listener = false;
  for (int member; (member = next_member(set)) >= 0; has_members = true) {
    if (has_name(sockets, member) && read_option(member, SO_ACCEPTCONN)) {
      sockets->listener = member;
      has_listener = true;
    }
  }
  if (has_members && has_listener == sockets->is_shared && !sockets->set)
    sockets->set = set;
  else if (set)
    fclose(set);
}

pslite_status fabric_tcp_sockets_find(struct fabric_tcp_sockets *sockets,
                                      const struct fabric_provider *provider, int wait_fd,
                                      const void *name, size_t name_size, struct error *error) {
  const struct fi_info *info = provider->info;
  sockets->is_shared = provider->library.version >= FI_VERSION(1, 18);
  /* Below ofi_rxm, a later version forgets the unfinished connections along with the endpoint. */
  if (!(fabric_provider_is(info, "tcp") || fabric_provider_is(info, "net")) ||
      (sockets->is_shared && fabric_provider_has_rxm(info)))
    return PSLITE_OK;
  sockets->listener = -1;
  memcpy(&sockets->name, name, min_size(name_size, sizeof sockets->name));
  FILE *outer = open_set(wait_fd);
  for (int member; (member = next_member(outer)) >= 0;)
    examine_set(sockets, member);
  if (outer)
    fclose(outer);
  if (sockets->set && sockets->listener >= 0)
    return PSLITE_OK;
  if (sockets->set)
    fclose(sockets->set);
  sockets->set = NULL;
  return FAIL(error, PSLITE_SYSTEM,
              "the fabric van can't find the sockets of the provider %s in /proc/self/fdinfo. It "
              "needs them to keep a frozen peer from crashing this process.\n  Mount /proc, and "
              "unset FI_OFI_RXM_DEF_WAIT_OBJ, FI_OFI_RXM_DEF_TCP_WAIT_OBJ and FI_TCP_IO_URING. Or "
              "set PSLITE_VAN=tcp.",
              info->fabric_attr->prov_name);
}

/* A thread that polls another endpoint of the domain may close a socket at any time. The copy keeps
 * the descriptor from naming another socket between the check and the shutdown. */
static bool shut_down_if_own(const struct fabric_tcp_sockets *sockets, int member) {
  int copy = fcntl(member, F_DUPFD_CLOEXEC, 0), socket = copy < 0 ? member : copy;
  bool is_own = sockets->is_shared ? has_name(sockets, socket)
                                   : read_option(socket, SO_PROTOCOL) == IPPROTO_TCP;
  if (is_own)
    (void)shutdown(socket, SHUT_RDWR);
  if (copy >= 0)
    close(copy);
  return is_own;
}

/* Shuts the endpoint's connections down, and lets the provider serve each socket of the set.
 * Returns whether the endpoint has no connection left. */
static bool make_pass(const struct fabric_tcp_sockets *sockets, struct fid_cq *completions) {
  size_t members = 0, connections = 0;
  rewind(sockets->set);
  for (int member; (member = next_member(sockets->set)) >= 0; members++)
    connections += shut_down_if_own(sockets, member);
  for (size_t i = 0; i < members / SOCKETS_PER_POLL + 2; i++)
    (void)fi_cq_read(completions, NULL, 0);
  return members && !connections;
}

bool fabric_tcp_sockets_end(struct fabric_tcp_sockets *sockets, struct fid_cq *completions) {
  if (!sockets->set)
    return true;
  (void)shutdown(sockets->listener, SHUT_RDWR);
  /* This waits for the lock of a thread that has just accepted a connection. */
  (void)fi_cq_read(completions, NULL, 0);
  /* One pass ends the connections that await a request. Version 1.17 must read all to their end. */
  bool is_safe = make_pass(sockets, completions) || sockets->is_shared;
  for (int pass = 1; !is_safe && pass < MOST_PASSES; pass++)
    is_safe = make_pass(sockets, completions);
  fclose(sockets->set);
  sockets->set = NULL;
  return is_safe;
}
