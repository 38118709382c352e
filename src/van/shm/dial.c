#include "van/shm/dial.h"

#include "van/shm/events.h"
#include "van/shm/handshake.h"
#include "van/shm/link.h"
#include "van/shm/memfd.h"
#include "van/shm/packet.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

static void fail_dial(struct shm_link *link, bool absent, const char *reason) {
  link->absent = absent;
  shm_link_break(link, "cannot make a shm link to @%s: %s", link->address, reason);
}

static void dial(struct shm_link *link) {
  struct error error = {0};
  struct sockaddr_un name;
  socklen_t size = shm_handshake_name(link->address, &name);
  if (connect(link->socket, (struct sockaddr *)&name, size) != 0) {
    int number = errno;
    if (number == EAGAIN || number == EINTR) {
      shm_events_retry_soon(link->endpoint);
      return;
    }
    bool absent = number == ECONNREFUSED || number == ENOENT;
    if (absent)
      error_set(&error,
                "nothing listens there; the peer has ended, or is on another host or in another "
                "network namespace");
    else
      error_set_errno(&error, number, "connect");
    /* A security policy that forbids the connection makes the peer just as unreachable. */
    fail_dial(link, absent || number == EACCES || number == EPERM, error.text);
    return;
  }
  pslite_status status = shm_handshake_identify(link, &error);
  if (status == PSLITE_OK)
    status = shm_handshake_watch(link, &error);
  if (status == PSLITE_OK)
    status = shm_memfd_create(sizeof *link->shared, &link->shared_fd, &error);
  if (status == PSLITE_OK)
    status = shm_handshake_map_rings(link, link->shared_fd, SHM_CONNECTOR, &error);
  if (status == PSLITE_OK)
    shm_link_set_state(link, SHM_GREETING);
  else
    fail_dial(link, status == PSLITE_UNAVAILABLE, error.text);
}

static void greet(struct shm_link *link) {
  struct error error = {0};
  struct shm_packet hello = {.kind = SHM_PACKET_HELLO, .slot = link->endpoint->view_count};
  int number = shm_packet_send(link->socket, hello, link->shared_fd);
  if (!number) {
    close(link->shared_fd);
    link->shared_fd = -1;
    shm_link_set_state(link, SHM_AWAITING_WELCOME);
  } else if (shm_packet_may_retry(number)) {
    shm_events_retry_soon(link->endpoint);
  } else {
    error_set_errno(&error, number, "cannot greet %s", link->peer);
    fail_dial(link, false, error.text);
  }
}

static void await_welcome(struct shm_link *link) {
  struct shm_packet welcome;
  int fd;
  enum shm_receipt receipt = shm_packet_receive(link->socket, &welcome, &fd);
  if (fd >= 0)
    close(fd);
  if (receipt == SHM_NOTHING_YET)
    return;
  struct error error = {0};
  pslite_status status = PSLITE_SYSTEM;
  if (receipt == SHM_RECEIVED && welcome.kind == SHM_PACKET_WELCOME)
    status = shm_handshake_make_tables(link, welcome.slot, &error);
  else if (receipt == SHM_HUNG_UP)
    error_set(&error,
              "%s hung up; it has ended, lacks file descriptors (see its log), or runs another "
              "version of pslite",
              link->peer);
  else if (receipt == SHM_RECEIVE_FAILED)
    status = shm_packet_explain(errno, &error);
  else
    error_set(&error, "%s does not speak this version of the shm protocol", link->peer);
  if (status != PSLITE_OK) {
    fail_dial(link, false, error.text);
    return;
  }
  shm_link_set_state(link, SHM_OPEN);
  link->endpoint->sink->connected(link->owner);
}

/* This does not call the sink, so `connect` may use it. */
static void connect_and_greet(struct shm_link *link) {
  if (link->state == SHM_DIALING)
    dial(link);
  if (link->state == SHM_GREETING)
    greet(link);
}

void shm_dial_continue(struct shm_link *link) {
  if (link->state == SHM_AWAITING_WELCOME)
    await_welcome(link);
  else
    connect_and_greet(link);
}

pslite_status shm_dial_start(struct van_endpoint *base, const struct van_address *address,
                             void *owner, struct van_link **made, struct error *error) {
  int socket = shm_handshake_socket();
  if (socket < 0)
    return FAIL_ERRNO(error, errno, "cannot make a unix socket for a shm link");
  struct shm_link *link;
  pslite_status status = shm_link_create(shm_endpoint_of(base), socket, SHM_DIALING, &link, error);
  if (status != PSLITE_OK)
    return status;
  link->owner = owner;
  memcpy(link->address, address->text, sizeof link->address);
  connect_and_greet(link);
  *made = &link->base;
  return PSLITE_OK;
}
