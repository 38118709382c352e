#include "van/shm/handshake.h"

#include "base/forking.h"
#include "van/shm/events.h"
#include "van/shm/memfd.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#define HEX_DIGITS "0123456789abcdef"

int shm_handshake_socket(void) {
  return forking_socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK);
}

socklen_t shm_handshake_name(const char *address, struct sockaddr_un *name) {
  *name = (struct sockaddr_un){.sun_family = AF_UNIX};
  int length = snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "%s", address);
  return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

pslite_status shm_handshake_identify(struct shm_link *link, struct error *error) {
  struct ucred peer;
  socklen_t size = sizeof peer;
  if (getsockopt(link->socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0)
    return FAIL_ERRNO(error, errno, "cannot learn who is at the other end of a unix socket");
  if (peer.pid)
    snprintf(link->peer, sizeof link->peer, "process %d on this host", (int)peer.pid);
  else
    snprintf(link->peer, sizeof link->peer, "a process in another pid namespace");
  if (peer.uid != geteuid())
    return FAIL(error, PSLITE_UNAVAILABLE,
                "%s runs as user %u, and this one as user %u; shm links only one user's processes",
                link->peer, (unsigned)peer.uid, (unsigned)geteuid());
  return PSLITE_OK;
}

pslite_status shm_handshake_watch(struct shm_link *link, struct error *error) {
  int number = shm_events_watch(link->endpoint, EPOLL_CTL_ADD, link->socket, EPOLLIN, link);
  return number ? FAIL_ERRNO(error, number, "cannot watch the socket of a shm link") : PSLITE_OK;
}

pslite_status shm_handshake_map_rings(struct shm_link *link, int fd, enum shm_side side,
                                      struct error *error) {
  void *mapped;
  pslite_status status =
      shm_memfd_map(fd, sizeof *link->shared, PROT_READ | PROT_WRITE, NULL, &mapped, error);
  if (status != PSLITE_OK)
    return status;
  link->shared = mapped;
  link->ours = &link->shared->signals[side];
  link->theirs = &link->shared->signals[!side];
  link->out.ring = &link->shared->rings[side];
  link->in.ring = &link->shared->rings[!side];
  return PSLITE_OK;
}

pslite_status shm_handshake_make_tables(struct shm_link *link, uint32_t slot_count,
                                        struct error *error) {
  if (slot_count == 0 || slot_count > SHM_MAX_SLOTS)
    return FAIL(error, PSLITE_INVALID, "it offers %u slots, not 1 to %d", (unsigned)slot_count,
                SHM_MAX_SLOTS);
  link->slots.count = slot_count;
  link->slots.used = SHM_TRANSIT_SLOT + 1;
  link->slots.entries = calloc(slot_count, sizeof *link->slots.entries);
  link->views = calloc(link->endpoint->view_count, sizeof *link->views);
  if (!link->slots.entries || !link->views)
    return FAIL_ERRNO(error, ENOMEM, "cannot make the tables of a link");
  return PSLITE_OK;
}

pslite_status shm_handshake_choose_address(char *address, struct error *error) {
  unsigned char random[SHM_ADDRESS_DIGITS];
  ssize_t size;
  do
    size = getrandom(random, sizeof random, 0);
  while (size < 0 && errno == EINTR);
  if (size < 0)
    return FAIL_ERRNO(error, errno, "cannot choose a random name for the shm listener");
  char *digit = stpcpy(address, SHM_ADDRESS_PREFIX);
  for (size_t i = 0; i < sizeof random; i++)
    *digit++ = HEX_DIGITS[random[i] % 16];
  *digit = '\0';
  return PSLITE_OK;
}

/* The address comes from a peer. The check keeps it from naming the socket of another service. */
bool shm_parse_address(struct van_address *parsed) {
  const char *address = parsed->text;
  size_t prefix = strlen(SHM_ADDRESS_PREFIX);
  return strncmp(address, SHM_ADDRESS_PREFIX, prefix) == 0 &&
         strspn(address + prefix, HEX_DIGITS) == SHM_ADDRESS_DIGITS &&
         address[prefix + SHM_ADDRESS_DIGITS] == '\0';
}
