#include "van/fabric/connection.h"

#include "base/forking.h"
#include "van/fabric/link.h"
#include "van/fabric/notices.h"
#include "van/fabric/operations.h"
#include "van/fabric/outbox.h"
#include "van/sockets.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#define ACCEPTS_AT_ONCE 32
#define NOTICES_AT_ONCE 64

/* The queues are missing after a renewal that failed. */
static pslite_status require_queues(struct fabric_endpoint *endpoint, struct error *error) {
  return endpoint->queues.handle ? PSLITE_OK : fabric_operations_restart(endpoint, error);
}

static void fail_to_dial(struct fabric_link *link, int number) {
  link->is_absent = number == ECONNREFUSED;
  failure_record(
      &link->fault, PSLITE_LINK_BROKEN,
      sockets_explain(link->endpoint->base.ops, link->peer.text.text, false, number).text);
  fabric_link_close_socket(link);
  fabric_link_activate(link);
}

pslite_status fabric_connection_start(struct van_endpoint *base, const struct van_address *address,
                                      void *owner, struct van_link **started, struct error *error) {
  struct fabric_endpoint *endpoint = fabric_endpoint_of(base);
  pslite_status status = require_queues(endpoint, error);
  if (status != PSLITE_OK)
    return status;
  const struct sockaddr *peer = &address->ips[0].any;
  int socket = forking_socket(peer->sa_family, SOCK_STREAM | SOCK_NONBLOCK);
  int number = socket < 0 || connect(socket, peer, ip_address_size(peer)) == 0 ? 0 : errno;
  struct fabric_link *link =
      socket < 0 ? NULL : fabric_link_create(endpoint, socket, peer, FABRIC_DIALING);
  if (!link)
    return FAIL_ERRNO(error, errno, "the fabric van cannot set up a link to %s", address->text);
  link->owner = owner;
  if (number && number != EINPROGRESS)
    fail_to_dial(link, number);
  *started = &link->base;
  return PSLITE_OK;
}

/* The sink hears of a link before its hello, so that the transport's limits on strangers apply. */
static int accept_one(struct fabric_endpoint *endpoint) {
  union ip_address from = {0};
  socklen_t size = sizeof from;
  int socket = forking_accept(endpoint->listener, &from.any, &size, SOCK_NONBLOCK);
  struct fabric_link *link =
      socket < 0 ? NULL : fabric_link_create(endpoint, socket, &from.any, FABRIC_GREETING);
  if (!link)
    return errno;
  link->owner = endpoint->sink->accepted(endpoint->context, &link->base, link->peer.text.text);
  if (!link->owner)
    fabric_link_free(link);
  return 0;
}

static void watch_listener(struct fabric_endpoint *endpoint, bool is_watched) {
  struct epoll_event event = {.events = is_watched ? EPOLLIN : 0, .data.ptr = &endpoint->listener};
  (void)epoll_ctl(endpoint->events, EPOLL_CTL_MOD, endpoint->listener, &event);
  endpoint->accepting_paused_at = is_watched ? 0 : clock_now();
}

void fabric_connection_accept(struct fabric_endpoint *endpoint) {
  int number = 0;
  for (int i = 0; i < ACCEPTS_AT_ONCE && number != EAGAIN; i++) {
    number = accept_one(endpoint);
    if (number && number != EAGAIN && number != ECONNABORTED && number != EINTR &&
        !sockets_make_room(&endpoint->base, endpoint->van->config.log, number,
                           &endpoint->has_warned_of_accepting)) {
      watch_listener(endpoint, false);
      return;
    }
  }
}

void fabric_connection_resume_accepting(struct fabric_endpoint *endpoint) {
  if (endpoint->accepting_paused_at &&
      clock_now() - endpoint->accepting_paused_at >= FABRIC_PEER_WAIT)
    watch_listener(endpoint, true);
}

/* ---- Hellos ---- */

static void send_hello(struct fabric_link *link) {
  fabric_notice_send(link, NOTICE_HELLO);
  if (link->endpoint->renew_by)
    fabric_notice_send(link, NOTICE_RENEWING);
}

static void finish_dialing(struct fabric_link *link) {
  int number = 0;
  socklen_t size = sizeof number;
  struct epoll_event event = {.events = EPOLLIN, .data.ptr = link};
  if (getsockopt(link->socket, SOL_SOCKET, SO_ERROR, &number, &size) != 0 ||
      epoll_ctl(link->endpoint->events, EPOLL_CTL_MOD, link->socket, &event) != 0)
    number = errno;
  if (number) {
    fail_to_dial(link, number);
    return;
  }
  link->state = FABRIC_GREETING;
  send_hello(link);
}

static void take_name(struct fabric_link *link, const struct fabric_notice *notice) {
  const struct fabric_endpoint *endpoint = link->endpoint;
  const char *own = endpoint->domain->provider.info->fabric_attr->prov_name;
  char theirs[4 * sizeof notice->provider];
  text_escape(theirs, sizeof theirs, notice->provider,
              strnlen(notice->provider, sizeof notice->provider));
  if (strncmp(own, theirs, sizeof notice->provider - 1) != 0) {
    fabric_link_fail(link,
                     "the peer uses the provider %s.\n  Give every node the same FI_PROVIDER and "
                     "the same release of libfabric.",
                     theirs);
  } else if (le32toh(notice->name_size) != endpoint->queues.name_size) {
    fabric_link_fail(link, "the peer's address is of another kind, such as IPv6 and not IPv4.\n  "
                           "Choose the addresses with DMLC_NODE_HOST or DMLC_INTERFACE.");
  } else {
    memcpy(link->peer.name, notice->name, sizeof link->peer.name);
    fabric_link_resolve_peer(link);
  }
}

/* A listener tells the address of its queues only to a peer that has proved the secret. */
static void take_hello(struct fabric_link *link, const struct fabric_notice *hello) {
  struct fabric_endpoint *endpoint = link->endpoint;
  size_t slot_size = le32toh(hello->slot_size);
  struct error error;
  if (le32toh(hello->kind) != NOTICE_HELLO || !fabric_notice_is_proved(link, hello) ||
      slot_size < FABRIC_MIN_SLOT) {
    fabric_link_fail(link, "the two ends belong to different jobs");
  } else if (hello->token == htole64(link->token)) {
    /* A socket that connects to a free local port can get that very port as its own. */
    fail_to_dial(link, ECONNREFUSED);
  } else if (require_queues(endpoint, &error) != PSLITE_OK) {
    fabric_link_fail(link, "%s", error.text);
  } else {
    link->peer.token = le64toh(hello->token);
    link->peer.slot_size = round_down(min_size(slot_size, endpoint->slot_size), 8);
    if (link->is_incoming)
      send_hello(link);
    link->outbox.is_header_due = !link->is_incoming;
    link->state = FABRIC_PROBING;
    take_name(link, hello);
  }
}

/* ---- Later notices ---- */

static void take_renewed(struct fabric_link *link, const struct fabric_notice *notice) {
  take_name(link, notice);
  fabric_operations_abandon_sends(link);
  fabric_outbox_rewind(link);
  link->failed_call = NULL;
  link->has_lost_read = false;
  link->peer.state = PEER_RENEWED;
  link->deadline = clock_now() + FABRIC_PEER_WAIT;
}

static void take_notice(struct fabric_link *link, const struct fabric_notice *notice) {
  switch (le32toh(notice->kind)) {
  case NOTICE_ALIVE:
    link->base.heard = true;
    break;
  case NOTICE_RESEND:
    fabric_outbox_rewind(link);
    break;
  case NOTICE_RENEWING:
    link->failed_call = NULL;
    link->peer.state = PEER_RENEWING;
    break;
  case NOTICE_PAUSED:
    link->peer.owes_pause = false;
    break;
  case NOTICE_RENEWED:
    if (fabric_link_is_sound(link))
      take_renewed(link, notice);
    break;
  case NOTICE_RENEW_TOO:
    link->endpoint->is_asked_to_renew = true;
    break;
  case NOTICE_END:
    link->peer.last_posted = le64toh(notice->offset);
    fabric_link_fail(link, "the peer closed it");
    break;
  case NOTICE_DONE:
    link->peer.is_done = true;
    fabric_link_fail(link, "the peer closed it");
    break;
  default:
    fabric_link_fail(link, "the peer sent an unknown notice");
  }
}

void fabric_connection_serve(struct fabric_link *link) {
  if (link->state == FABRIC_DIALING) {
    finish_dialing(link);
    return;
  }
  const struct fabric_notice *notice;
  for (int i = 0; i < NOTICES_AT_ONCE && (notice = fabric_notice_receive(link)); i++) {
    if (link->peer.slot_size)
      take_notice(link, notice);
    else if (fabric_link_is_sound(link))
      take_hello(link, notice);
    fabric_link_activate(link);
  }
}
