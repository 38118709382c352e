#include "van/shm/listener.h"

#include "base/clock.h"
#include "base/forking.h"
#include "van/shm/close.h"
#include "van/shm/events.h"
#include "van/shm/handshake.h"
#include "van/shm/link.h"
#include "van/shm/memfd.h"
#include "van/shm/packet.h"

#include <errno.h>
#include <sys/epoll.h>
#include <unistd.h>

#define HELLO_TIMEOUT (10 * SECOND)
#define ACCEPTS_PER_POLL 32
#define BACKLOG 4096

pslite_status shm_listener_open(struct shm_endpoint *endpoint, struct error *error) {
  pslite_status status = shm_handshake_choose_address(endpoint->base.address, error);
  if (status != PSLITE_OK)
    return status;
  struct sockaddr_un name;
  socklen_t size = shm_handshake_name(endpoint->base.address, &name);
  int listener = endpoint->listener = shm_handshake_socket();
  int number;
  if (listener < 0 || bind(listener, (struct sockaddr *)&name, size) != 0 ||
      listen(listener, BACKLOG) != 0)
    number = errno;
  else
    number = shm_events_watch(endpoint, EPOLL_CTL_ADD, listener, EPOLLIN, &endpoint->listener);
  return number ? FAIL_ERRNO(error, number, "cannot listen for shm links on a unix socket")
                : PSLITE_OK;
}

/* If a forked child also holds the listener, closing it is not enough: peers would keep waiting. */
void shm_listener_close(struct shm_endpoint *endpoint) {
  shutdown(endpoint->listener, SHUT_RDWR);
  for (int socket; (socket = accept4(endpoint->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;)
    close(socket);
  close(endpoint->listener);
  endpoint->listener = -1;
}

/* Logs a failure of this node's own, as a warning the first time. */
static void warn_of_refusal(struct shm_endpoint *endpoint, const char *reason) {
  log_write(endpoint->log, endpoint->warned ? PSLITE_LOG_DEBUG : PSLITE_LOG_WARNING,
            "cannot accept a shm link for now: %s", reason);
  endpoint->warned = true;
}

/* Frees an ungreeted link. Only PSLITE_SYSTEM deserves a warning, since the other failures are
 * the peer's. */
static void refuse_link(struct shm_link *link, pslite_status status, const char *reason) {
  struct shm_endpoint *endpoint = link->endpoint;
  if (status == PSLITE_SYSTEM)
    warn_of_refusal(endpoint, reason);
  else
    log_write(endpoint->log, PSLITE_LOG_DEBUG, "refused a shm link from %s: %s", link->peer,
              reason);
  shm_close_now(link);
}

static pslite_status answer_hello(struct shm_link *link, const struct shm_packet *hello, int fd,
                                  struct error *error) {
  if (hello->kind != SHM_PACKET_HELLO)
    return FAIL(error, PSLITE_INVALID, "it did not begin with a hello");
  if (shm_memfd_check(fd, sizeof *link->shared, error) != PSLITE_OK)
    return PSLITE_INVALID;
  pslite_status status = shm_handshake_make_tables(link, hello->slot, error);
  if (status == PSLITE_OK)
    status = shm_handshake_map_rings(link, fd, SHM_ACCEPTOR, error);
  if (status != PSLITE_OK)
    return status;
  struct shm_packet welcome = {.kind = SHM_PACKET_WELCOME, .slot = link->endpoint->view_count};
  int number = shm_packet_send(link->socket, welcome, -1);
  if (shm_packet_peer_gone(number))
    return FAIL(error, PSLITE_UNAVAILABLE, "it hung up");
  return number ? FAIL_ERRNO(error, number, "cannot answer %s", link->peer) : PSLITE_OK;
}

void shm_listener_read_hello(struct shm_link *link) {
  struct shm_endpoint *endpoint = link->endpoint;
  struct shm_packet hello;
  int fd;
  enum shm_receipt receipt = shm_packet_receive(link->socket, &hello, &fd);
  if (receipt == SHM_NOTHING_YET && clock_now() < link->deadline) {
    shm_events_schedule(endpoint, link->deadline);
    return;
  }
  struct error error = {0};
  pslite_status status;
  if (receipt == SHM_RECEIVED)
    status = answer_hello(link, &hello, fd, &error);
  else if (receipt == SHM_RECEIVE_FAILED)
    status = shm_packet_explain(errno, &error);
  else
    status = FAIL(&error, PSLITE_INVALID, "it sent no hello of this version");
  if (fd >= 0)
    close(fd);
  if (status != PSLITE_OK) {
    refuse_link(link, status, error.text);
    return;
  }
  shm_link_set_state(link, SHM_OPEN);
  link->owner = endpoint->sink->accepted(endpoint->context, &link->base, link->peer);
  if (!link->owner) {
    shm_link_stop(&link->base);
    shm_close_now(link);
  }
}

static void evict_oldest_ungreeted(struct shm_endpoint *endpoint) {
  LIST_EACH (entry, &endpoint->links) {
    struct shm_link *link = CONTAINER_OF(entry, struct shm_link, entry);
    if (link->state == SHM_AWAITING_HELLO) {
      link->deadline = 0; /* its hello may have come by now */
      shm_listener_read_hello(link);
      return;
    }
  }
}

static void add_connection(struct shm_endpoint *endpoint, int socket) {
  struct error error = {0};
  struct shm_link *link;
  if (shm_link_create(endpoint, socket, SHM_AWAITING_HELLO, &link, &error) != PSLITE_OK) {
    warn_of_refusal(endpoint, error.text);
    return;
  }
  link->deadline = clock_now() + HELLO_TIMEOUT;
  pslite_status status = shm_handshake_identify(link, &error);
  if (status == PSLITE_OK)
    status = shm_handshake_watch(link, &error);
  if (status == PSLITE_OK)
    shm_listener_read_hello(link);
  else
    refuse_link(link, status, error.text);
  if (endpoint->ungreeted_count > endpoint->ungreeted_limit)
    evict_oldest_ungreeted(endpoint);
}

/* A listener that cannot accept stays readable and would keep the lane awake, so epoll ignores
 * it until the next tick. */
static void pause_listener(struct shm_endpoint *endpoint, bool paused) {
  if (paused != endpoint->listener_paused)
    (void)shm_events_watch(endpoint, EPOLL_CTL_MOD, endpoint->listener, paused ? 0 : EPOLLIN,
                           &endpoint->listener);
  endpoint->listener_paused = paused;
  if (paused)
    shm_events_retry_soon(endpoint);
}

void shm_listener_accept(struct shm_endpoint *endpoint) {
  bool refused = false;
  for (int i = 0; i < ACCEPTS_PER_POLL; i++) {
    int socket = forking_accept(endpoint->listener, NULL, NULL, SOCK_NONBLOCK);
    if (socket >= 0) {
      add_connection(endpoint, socket);
    } else if (errno != EINTR && errno != ECONNABORTED) {
      refused = errno != EAGAIN;
      break;
    }
  }
  if (refused) {
    struct error error = {0};
    error_set_errno(&error, errno, "accept");
    warn_of_refusal(endpoint, error.text);
  }
  pause_listener(endpoint, refused);
}
