/* A link's life: connecting, the moves from state to state that the sink hears of, and closing. */
#include "van/zmq/zeromq.h"

#include "base/error.h"
#include "base/forking.h"
#include "base/text.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

/* Days, so in effect never: turning reconnection off would drop what is received and unread. */
#define RECONNECT_MILLISECONDS 500000000
/* ZeroMQ looks for newly readable connections once in 100 messages. */
#define DRAIN_MARGIN 1024

static bool serve_diagnosis(struct zeromq_source *source) {
  struct zeromq_link *link = CONTAINER_OF(source, struct zeromq_link, diagnosis);
  socklen_t size = sizeof link->error;
  (void)getsockopt(link->connection.handle, SOL_SOCKET, SO_ERROR, &link->error, &size);
  if (!link->error) /* a listener has come up since */
    link->error = ECONNREFUSED;
  zeromq_release_handle(link);
  zeromq_mark_changed(link);
  return true;
}

struct zeromq_link *zeromq_link_create(struct zeromq_endpoint *endpoint,
                                       struct zeromq_channel *channel) {
  struct zeromq_link *link = malloc(sizeof *link);
  if (!link)
    return NULL;
  *link =
      (struct zeromq_link){.base.max_head = VAN_MAX_HEAD,
                           .channel = channel ? channel : &link->dealer,
                           .state = channel ? ZEROMQ_LINK_ARRIVED : ZEROMQ_LINK_CONNECTING,
                           .connection = {.number = -1, .handle = -1, .last_arrival = UINT64_MAX},
                           .diagnosis.serve = serve_diagnosis};
  zeromq_init_channel(endpoint, &link->dealer);
  link->dealer.link = link;
  list_init(&link->changed_entry);
  list_init(&link->unclaimed_entry);
  list_init(&link->bucket_entry);
  list_init(&link->diagnosis.entry);
  endpoint->link_count++;
  return link;
}

void zeromq_release_handle(struct zeromq_link *link) {
  int handle = link->connection.handle;
  if (handle < 0)
    return;
  if (link->state == ZEROMQ_LINK_DIAGNOSING)
    (void)epoll_ctl(link->channel->endpoint->base.fd, EPOLL_CTL_DEL, handle, NULL);
  list_remove(&link->diagnosis.entry);
  (void)shutdown(handle, SHUT_RDWR);
  close(handle);
  link->connection.handle = -1;
}

bool zeromq_close(struct van_link *base) {
  struct zeromq_link *link = zeromq_link_of(base);
  struct zeromq_endpoint *endpoint = link->channel->endpoint;
  zeromq_release_handle(link);
  zeromq_close_channel(&link->dealer);
  list_remove(&link->changed_entry);
  list_remove(&link->bucket_entry);
  if (--endpoint->link_count == 0)
    zeromq_release_plug(endpoint);
  free(link->batch);
  free(link);
  return true;
}

/* The transport sets the deadline, so the handshake has none of its own. */
static bool dial(struct zeromq_link *link, bool ipv6) {
  if (!zeromq_open_channel(&link->dealer, ZMQ_DEALER))
    return false;
  void *dealer = link->dealer.data.socket;
  char url[sizeof link->peer.text + 8];
  (void)snprintf(url, sizeof url, "tcp://%s", link->peer.text);
  return zeromq_set(dealer, ZMQ_IPV6, ipv6) && zeromq_set(dealer, ZMQ_HANDSHAKE_IVL, 0) &&
         zeromq_set(dealer, ZMQ_RECONNECT_IVL, RECONNECT_MILLISECONDS) &&
         zeromq_secure_connector(link->dealer.endpoint->van, dealer) &&
         zmq_connect(dealer, url) == 0;
}

pslite_status zeromq_connect(struct van_endpoint *base, const struct van_address *address,
                             void *owner, struct van_link **result, struct error *error) {
  pslite_status status = net_reserve_descriptors(
      ZEROMQ_LINK_DESCRIPTORS + ZEROMQ_CONTEXT_DESCRIPTORS, "a link of the zmq van", error);
  if (status != PSLITE_OK)
    return status;
  struct zeromq_link *link = zeromq_link_create(zeromq_endpoint_of(base), NULL);
  if (!link)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a link of the zmq van");
  link->owner = owner;
  link->target = address->ips[0];
  link->peer = net_format(&link->target.any);
  if (!dial(link, link->target.any.sa_family == AF_INET6)) {
    status = FAIL_ERRNO(error, errno, "ZeroMQ cannot set up a link to %s", link->peer.text);
    (void)zeromq_close(&link->base);
    return status;
  }
  *result = &link->base;
  return PSLITE_OK;
}

void zeromq_mark_changed(struct zeromq_link *link) {
  struct zeromq_endpoint *endpoint = link->channel->endpoint;
  if (list_empty(&link->changed_entry))
    list_append(&endpoint->changed, &link->changed_entry);
  zeromq_ring(endpoint);
}

void zeromq_break(struct zeromq_link *link, int cause) {
  if (!link->error)
    link->error = cause;
  if (link->connection.handle >= 0)
    (void)shutdown(link->connection.handle, SHUT_RDWR);
}

static void fail(struct zeromq_link *link) {
  bool connected = link->state == ZEROMQ_LINK_OPEN;
  int cause = link->error ? link->error : SOCKETS_CLOSED;
  struct sockets_reason reason = sockets_explain(&zmq_van, link->peer.text, connected, cause);
  if (!connected && cause == SOCKETS_CLOSED)
    text_append(reason.text, sizeof reason.text,
                " during the handshake; check that PSLITE_ENCRYPT and the token are the same on "
                "both nodes, and see that node's log");
  link->state = ZEROMQ_LINK_ENDED;
  link->channel->endpoint->sink->failed(link->owner, reason.text,
                                        !connected && cause == ECONNREFUSED);
}

/* ZeroMQ does not say why it could not connect, so make one more attempt to learn that. */
static void diagnose(struct zeromq_link *link) {
  const struct sockaddr *target = &link->target.any;
  struct epoll_event event = {.events = EPOLLOUT, .data.ptr = &link->diagnosis};
  int fd = forking_socket(target->sa_family, SOCK_STREAM | SOCK_NONBLOCK);
  link->state = ZEROMQ_LINK_DIAGNOSING;
  link->connection.handle = fd;
  if (fd >= 0 && (connect(fd, target, ip_address_size(target)) == 0 || errno == EINPROGRESS) &&
      epoll_ctl(link->channel->endpoint->base.fd, EPOLL_CTL_ADD, fd, &event) == 0)
    return;
  link->error = errno;
  zeromq_release_handle(link);
  fail(link);
}

static void introduce(struct zeromq_link *link) {
  struct zeromq_endpoint *endpoint = link->channel->endpoint;
  struct sockaddr_storage from = {0};
  socklen_t size = sizeof from;
  if (getpeername(link->connection.handle, (struct sockaddr *)&from, &size) == 0) {
    link->peer = net_format((struct sockaddr *)&from);
    link->state = ZEROMQ_LINK_OPEN;
    link->owner = endpoint->sink->accepted(endpoint->sink_context, &link->base, link->peer.text);
  }
  if (!link->owner)
    (void)zeromq_close(&link->base);
}

/* Whether all that came over a connection that is gone has been read. A busy ROUTER may never be
 * empty, but it takes its connections in turn, so one that misses its turn has no more. */
static bool drained(const struct zeromq_link *link) {
  const struct zeromq_channel *channel = link->channel;
  return channel->emptied != link->last_emptied ||
         channel->received - link->last_received > DRAIN_MARGIN + channel->endpoint->link_count;
}

static void finish_connecting(struct zeromq_link *link) {
  if (link->connection.shook_hands && !link->error) {
    link->state = ZEROMQ_LINK_OPEN;
    if (link->connection.gone)
      zeromq_mark_changed(link);
    link->channel->endpoint->sink->connected(link->owner);
  } else if (link->connection.gone && link->connection.number < 0) {
    diagnose(link);
  } else if (link->connection.gone) {
    fail(link);
  }
}

void zeromq_advance(struct zeromq_link *link) {
  switch (link->state) {
  case ZEROMQ_LINK_ARRIVED:
    introduce(link);
    break;
  case ZEROMQ_LINK_CONNECTING:
    finish_connecting(link);
    break;
  case ZEROMQ_LINK_DIAGNOSING:
    fail(link);
    break;
  case ZEROMQ_LINK_OPEN:
    if (link->connection.gone && drained(link))
      fail(link);
    else if (link->connection.gone)
      zeromq_mark_changed(link);
    break;
  case ZEROMQ_LINK_ENDED:
    break;
  }
}
