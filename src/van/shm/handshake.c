/* Makes links. The listener is an abstract unix socket with a random name, so whoever reaches it is
 * on this host. Such sockets have no permissions: each end checks the other's uid. The connector
 * makes the rings and sends them with its hello, so a silent stranger costs the listener little. */
#include "base/text.h"

#include "base/forking.h"
#include "van/shm/link.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#define HELLO_TIMEOUT (10 * SECOND)
#define ACCEPTS_PER_POLL 32
#define BACKLOG 4096
#define HEX_DIGITS "0123456789abcdef"

static int make_socket(void) {
  return forking_socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK);
}

static socklen_t abstract_name(const char *address, struct sockaddr_un *name) {
  *name = (struct sockaddr_un){.sun_family = AF_UNIX};
  int length = snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "%s", address);
  return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

/* Learns who the peer is, and fails unless it is our own user. */
static pslite_status identify_peer(struct shm_link *link, struct error *error) {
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

static pslite_status watch_socket(struct shm_link *link, struct error *error) {
  int number = shm_endpoint_watch(link->endpoint, EPOLL_CTL_ADD, link->socket, EPOLLIN, link);
  return number ? FAIL_ERRNO(error, number, "cannot watch the socket of a shm link") : PSLITE_OK;
}

static pslite_status map_rings(struct shm_link *link, int fd, enum shm_side side,
                               struct error *error) {
  void *mapped;
  pslite_status status =
      shm_memfd_map(fd, sizeof *link->shared, PROT_READ | PROT_WRITE, NULL, &mapped, error);
  if (status != PSLITE_OK)
    return status;
  link->shared = mapped;
  shm_ring_attach(link, side);
  return PSLITE_OK;
}

/* `slot_count` is the peer's offer. */
static pslite_status make_tables(struct shm_link *link, uint32_t slot_count, struct error *error) {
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

static void open_link(struct shm_link *link) {
  link->state = SHM_OPEN;
  link->out.limit = SHM_RING_SIZE;
  list_append(&link->endpoint->busy, &link->poll_entry);
}

/* ---- The listener ---- */

static pslite_status choose_address(char *address, struct error *error) {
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

pslite_status shm_listen(struct shm_endpoint *endpoint, struct error *error) {
  pslite_status status = choose_address(endpoint->base.address, error);
  if (status != PSLITE_OK)
    return status;
  struct sockaddr_un name;
  socklen_t size = abstract_name(endpoint->base.address, &name);
  int listener = endpoint->listener = make_socket();
  int number;
  if (listener < 0 || bind(listener, (struct sockaddr *)&name, size) != 0 ||
      listen(listener, BACKLOG) != 0)
    number = errno;
  else
    number = shm_endpoint_watch(endpoint, EPOLL_CTL_ADD, listener, EPOLLIN, &endpoint->listener);
  return number ? FAIL_ERRNO(error, number, "cannot listen for shm links on a unix socket")
                : PSLITE_OK;
}

/* Closing alone would leave peers waiting, should a forked child hold the listener too. */
void shm_stop_listening(struct shm_endpoint *endpoint) {
  shutdown(endpoint->listener, SHUT_RDWR);
  for (int socket; (socket = accept4(endpoint->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;)
    close(socket);
  close(endpoint->listener);
  endpoint->listener = -1;
}

/* For the thread's message, where the fault is ours and not a stranger's. */
static void warn_of_refusal(struct shm_endpoint *endpoint) {
  log_write(endpoint->log, endpoint->warned ? PSLITE_LOG_DEBUG : PSLITE_LOG_WARNING,
            "cannot accept a shm link for now: %s", pslite_last_error());
  endpoint->warned = true;
}

/* Ends a link that awaits its hello, for `status` and the thread's message. */
static void turn_away(struct shm_link *link, pslite_status status) {
  struct shm_endpoint *endpoint = link->endpoint;
  if (status == PSLITE_SYSTEM)
    warn_of_refusal(endpoint);
  else
    log_write(endpoint->log, PSLITE_LOG_DEBUG, "refused a shm link from %s: %s", link->peer,
              pslite_last_error());
  endpoint->stranger_count--;
  shm_link_destroy(link);
}

static pslite_status answer_hello(struct shm_link *link, const struct shm_packet *hello, int fd,
                                  struct error *error) {
  if (hello->kind != SHM_PACKET_HELLO)
    return FAIL(error, PSLITE_INVALID, "it did not begin with a hello");
  if (shm_memfd_check(fd, sizeof *link->shared, error) != PSLITE_OK)
    return PSLITE_INVALID;
  pslite_status status = make_tables(link, hello->slot, error);
  if (status == PSLITE_OK)
    status = map_rings(link, fd, SHM_ACCEPTOR, error);
  if (status != PSLITE_OK)
    return status;
  struct shm_packet welcome = {.kind = SHM_PACKET_WELCOME, .slot = link->endpoint->view_count};
  int number = shm_packet_send(link->socket, welcome, -1);
  if (shm_packet_peer_gone(number))
    return FAIL(error, PSLITE_UNAVAILABLE, "it hung up");
  return number ? FAIL_ERRNO(error, number, "cannot answer %s", link->peer) : PSLITE_OK;
}

static void await_hello(struct shm_link *link) {
  struct shm_endpoint *endpoint = link->endpoint;
  struct shm_packet hello;
  int fd;
  enum shm_receipt receipt = shm_packet_receive(link->socket, &hello, &fd);
  if (receipt == SHM_NOTHING_YET && clock_now() < link->deadline) {
    shm_endpoint_schedule(endpoint, link->deadline);
    return;
  }
  pslite_status status = PSLITE_SYSTEM;
  if (receipt == SHM_RECEIVED)
    status = answer_hello(link, &hello, fd, &thread_error);
  else if (receipt != SHM_RECEIVE_FAILED)
    status = FAIL(&thread_error, PSLITE_INVALID, "it sent no hello of this version");
  if (fd >= 0)
    close(fd);
  if (status != PSLITE_OK) {
    turn_away(link, status);
    return;
  }
  endpoint->stranger_count--;
  open_link(link);
  link->owner = endpoint->sink->accepted(endpoint->context, &link->base, link->peer);
  if (!link->owner) {
    shm_link_stop(&link->base);
    shm_link_destroy(link);
  }
}

static void evict_oldest_stranger(struct shm_endpoint *endpoint) {
  LIST_EACH (entry, &endpoint->links) {
    struct shm_link *link = CONTAINER_OF(entry, struct shm_link, entry);
    if (link->state == SHM_AWAITING_HELLO) {
      link->deadline = 0; /* its hello may have come by now */
      await_hello(link);
      return;
    }
  }
}

static void admit(struct shm_endpoint *endpoint, int socket) {
  struct shm_link *link;
  if (shm_link_create(endpoint, socket, SHM_AWAITING_HELLO, &link, &thread_error) != PSLITE_OK) {
    warn_of_refusal(endpoint);
    return;
  }
  endpoint->stranger_count++;
  link->deadline = clock_now() + HELLO_TIMEOUT;
  pslite_status status = identify_peer(link, &thread_error);
  if (status == PSLITE_OK)
    status = watch_socket(link, &thread_error);
  if (status == PSLITE_OK)
    await_hello(link);
  else
    turn_away(link, status);
  if (endpoint->stranger_count > endpoint->stranger_limit)
    evict_oldest_stranger(endpoint);
}

/* A listener that can't accept stays readable, so it is left unwatched until the next tick. */
static void pause_listener(struct shm_endpoint *endpoint, bool paused) {
  if (paused != endpoint->listener_paused)
    (void)shm_endpoint_watch(endpoint, EPOLL_CTL_MOD, endpoint->listener, paused ? 0 : EPOLLIN,
                             &endpoint->listener);
  endpoint->listener_paused = paused;
  if (paused)
    shm_endpoint_retry_soon(endpoint);
}

void shm_accept(struct shm_endpoint *endpoint) {
  bool refused = false;
  for (int i = 0; i < ACCEPTS_PER_POLL; i++) {
    int socket = forking_accept(endpoint->listener, NULL, NULL, SOCK_NONBLOCK);
    if (socket >= 0) {
      admit(endpoint, socket);
    } else if (errno != EINTR && errno != ECONNABORTED) {
      refused = errno != EAGAIN;
      break;
    }
  }
  if (refused) {
    error_set_errno(&thread_error, errno, "accept");
    warn_of_refusal(endpoint);
  }
  pause_listener(endpoint, refused);
}

/* ---- The connector ---- */

static void give_up(struct shm_link *link, bool absent) {
  link->absent = absent;
  error_set(&thread_error, "cannot make a shm link to @%s: %s", link->address, pslite_last_error());
  shm_link_break(link);
}

static void dial(struct shm_link *link) {
  struct sockaddr_un name;
  socklen_t size = abstract_name(link->address, &name);
  if (connect(link->socket, (struct sockaddr *)&name, size) != 0) {
    int number = errno;
    if (number == EAGAIN || number == EINTR) {
      shm_endpoint_retry_soon(link->endpoint);
      return;
    }
    bool absent = number == ECONNREFUSED || number == ENOENT;
    if (absent)
      error_set(&thread_error,
                "nothing listens there; the peer has ended, or is on another host or in another "
                "network namespace");
    else
      error_set_errno(&thread_error, number, "connect");
    /* A security policy that forbids the connection makes the peer just as unreachable. */
    give_up(link, absent || number == EACCES || number == EPERM);
    return;
  }
  pslite_status status = identify_peer(link, &thread_error);
  if (status == PSLITE_OK)
    status = watch_socket(link, &thread_error);
  if (status == PSLITE_OK)
    status = shm_memfd_create(sizeof *link->shared, &link->shared_fd, &thread_error);
  if (status == PSLITE_OK)
    status = map_rings(link, link->shared_fd, SHM_CONNECTOR, &thread_error);
  if (status == PSLITE_OK)
    link->state = SHM_GREETING;
  else
    give_up(link, status == PSLITE_UNAVAILABLE);
}

static void greet(struct shm_link *link) {
  struct shm_packet hello = {.kind = SHM_PACKET_HELLO, .slot = link->endpoint->view_count};
  int number = shm_packet_send(link->socket, hello, link->shared_fd);
  if (!number) {
    close(link->shared_fd);
    link->shared_fd = -1;
    link->state = SHM_AWAITING_WELCOME;
  } else if (shm_packet_may_retry(number)) {
    shm_endpoint_retry_soon(link->endpoint);
  } else {
    error_set_errno(&thread_error, number, "cannot greet %s", link->peer);
    give_up(link, false);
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
  pslite_status status = PSLITE_SYSTEM;
  if (receipt == SHM_RECEIVED && welcome.kind == SHM_PACKET_WELCOME)
    status = make_tables(link, welcome.slot, &thread_error);
  else if (receipt == SHM_HUNG_UP)
    error_set(&thread_error,
              "%s hung up; it has ended, lacks file descriptors (see its log), or runs another "
              "version of pslite",
              link->peer);
  else if (receipt != SHM_RECEIVE_FAILED)
    error_set(&thread_error, "%s does not speak this version of the shm protocol", link->peer);
  if (status != PSLITE_OK) {
    give_up(link, false);
    return;
  }
  open_link(link);
  link->endpoint->sink->connected(link->owner);
}

/* Never calls the sink. */
static void approach(struct shm_link *link) {
  if (link->state == SHM_DIALING)
    dial(link);
  if (link->state == SHM_GREETING)
    greet(link);
}

void shm_handshake(struct shm_link *link) {
  if (link->state == SHM_AWAITING_HELLO)
    await_hello(link);
  else if (link->state == SHM_AWAITING_WELCOME)
    await_welcome(link);
  else
    approach(link);
}

/* The address comes from a peer, and must not lead us to some other service's socket. */
bool shm_parse_address(struct van_address *parsed) {
  const char *address = parsed->text;
  size_t prefix = strlen(SHM_ADDRESS_PREFIX);
  return strncmp(address, SHM_ADDRESS_PREFIX, prefix) == 0 &&
         strspn(address + prefix, HEX_DIGITS) == SHM_ADDRESS_DIGITS &&
         address[prefix + SHM_ADDRESS_DIGITS] == '\0';
}

pslite_status shm_connect(struct van_endpoint *base, const struct van_address *address, void *owner,
                          struct van_link **made, struct error *error) {
  int socket = make_socket();
  if (socket < 0)
    return FAIL_ERRNO(error, errno, "cannot make a unix socket for a shm link");
  struct shm_link *link;
  pslite_status status = shm_link_create(shm_endpoint_of(base), socket, SHM_DIALING, &link, error);
  if (status != PSLITE_OK)
    return status;
  link->owner = owner;
  memcpy(link->address, address->text, sizeof link->address);
  approach(link);
  *made = &link->base;
  return PSLITE_OK;
}
