#include "van/zmq/progress.h"

#include "base/forking.h"
#include "base/text.h"
#include "van/zmq/link.h"

#include <errno.h>
#include <sys/epoll.h>

/* ZeroMQ looks for newly readable connections only once in 100 messages, so `drained` waits for
 * many more than that. */
#define DRAIN_MARGIN 1024

static void fail(struct zeromq_link *link) {
  bool connected = link->state == ZEROMQ_LINK_OPEN;
  int cause = link->error ? link->error : SOCKETS_CLOSED;
  struct sockets_reason reason =
      sockets_explain(link->channel->endpoint->base.ops, link->peer.text, connected, cause);
  if (!connected && cause == SOCKETS_CLOSED)
    text_append(reason.text, sizeof reason.text,
                " during the handshake; check that PSLITE_ENCRYPT and the token are the same on "
                "both nodes, and see that node's log");
  zeromq_set_state(link, ZEROMQ_LINK_ENDED);
  link->channel->endpoint->sink->failed(link->owner, reason.text,
                                        !connected && cause == ECONNREFUSED);
}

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

/* ZeroMQ does not say why it could not connect. This makes one more attempt with a plain socket,
 * to learn the reason. */
static void diagnose(struct zeromq_link *link) {
  const struct sockaddr *target = &link->target.any;
  struct epoll_event event = {.events = EPOLLOUT, .data.ptr = &link->diagnosis};
  int fd = forking_socket(target->sa_family, SOCK_STREAM | SOCK_NONBLOCK);
  zeromq_set_state(link, ZEROMQ_LINK_DIAGNOSING);
  link->diagnosis.serve = serve_diagnosis;
  link->connection.handle = fd;
  if (fd >= 0 && (connect(fd, target, ip_address_size(target)) == 0 || errno == EINPROGRESS) &&
      epoll_ctl(link->channel->endpoint->base.fd, EPOLL_CTL_ADD, fd, &event) == 0)
    return;
  link->error = errno;
  zeromq_release_handle(link);
  fail(link);
}

static void report_accepted(struct zeromq_link *link) {
  struct zeromq_endpoint *endpoint = link->channel->endpoint;
  struct sockaddr_storage from = {0};
  socklen_t size = sizeof from;
  if (getpeername(link->connection.handle, (struct sockaddr *)&from, &size) == 0) {
    link->peer = net_format((struct sockaddr *)&from);
    zeromq_set_state(link, ZEROMQ_LINK_OPEN);
    link->owner = endpoint->sink->accepted(endpoint->sink_context, &link->base, link->peer.text);
  }
  if (!link->owner)
    (void)zeromq_close(&link->base);
}

/* Whether every message of an ended connection has been read. A busy ROUTER may never be empty,
 * but it reads its connections in turn. So a connection that has missed its turn has no more
 * messages. */
static bool drained(const struct zeromq_link *link) {
  const struct zeromq_channel *channel = link->channel;
  return channel->emptied != link->last_emptied ||
         channel->received - link->last_received > DRAIN_MARGIN + channel->endpoint->link_count;
}

static void finish_connecting(struct zeromq_link *link) {
  if (link->connection.handshake_done && !link->error) {
    zeromq_set_state(link, ZEROMQ_LINK_OPEN);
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
    report_accepted(link);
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
