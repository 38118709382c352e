#include "van/zmq/listener.h"

#include "van/socket_path.h"
#include "van/zmq/channel.h"
#include "van/zmq/context.h"
#include "van/zmq/curve.h"
#include "van/zmq/monitor.h"
#include "van/zmq/receive.h"
#include "van/zmq/source.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define HANDSHAKE_MILLISECONDS 30000
#define MAX_REQUESTS 32 /* in one poll */

/* The parts of ZAP messages (ZeroMQ RFC 27), as a ROUTER sees them. Both begin alike. */
enum { ZAP_ROUTE, ZAP_DELIMITER, ZAP_VERSION, ZAP_REQUEST_ID, ZAP_SHARED_PARTS };
enum {
  ZAP_DOMAIN = ZAP_SHARED_PARTS,
  ZAP_ADDRESS,
  ZAP_IDENTITY,
  ZAP_MECHANISM,
  ZAP_KEY,
  ZAP_PARTS
};
enum { ZAP_STATUS = ZAP_SHARED_PARTS, ZAP_TEXT, ZAP_USER, ZAP_METADATA, ZAP_REPLY_PARTS };

/* Turns the request into the reply, and sends that. */
static void answer(struct zeromq_endpoint *endpoint, zmq_msg_t *parts, size_t count) {
  struct zeromq_listener *listener = &endpoint->listener;
  bool admitted = zeromq_admits(endpoint->van, count > ZAP_KEY ? &parts[ZAP_KEY] : NULL);
  zeromq_close_parts(parts + ZAP_SHARED_PARTS, count - ZAP_SHARED_PARTS);
  (void)zeromq_read_monitor(&listener->router); /* so that the count includes this connection */
  char stamp[24];
  (void)snprintf(stamp, sizeof stamp, "%" PRIu64, listener->arrivals);
  (void)zeromq_copy_part(&parts[ZAP_STATUS], admitted ? "200" : "400", 3);
  zmq_msg_init(&parts[ZAP_TEXT]);
  (void)zeromq_copy_part(&parts[ZAP_USER], stamp, strlen(stamp));
  zmq_msg_init(&parts[ZAP_METADATA]);
  (void)zeromq_write(&listener->zap, parts, ZAP_REPLY_PARTS);
}

static bool serve_zap(struct zeromq_source *source) {
  struct zeromq_endpoint *endpoint = CONTAINER_OF(source, struct zeromq_endpoint, listener.zap);
  for (int served = 0; served < MAX_REQUESTS; served++) {
    zmq_msg_t parts[ZAP_PARTS];
    size_t count = min_size(zeromq_read(source, parts, ZAP_PARTS), ZAP_PARTS);
    if (count == 0)
      return served > 0;
    if (count > ZAP_MECHANISM)
      answer(endpoint, parts, count);
    else
      zeromq_close_parts(parts, count);
  }
  return true;
}

/* With a ZAP domain, peers without CURVE also wait for the ZAP handler. The domain also excludes
 * the old versions of ZeroMQ's protocol, which would accept any HTTP request as a peer. */
static bool open_router(struct zeromq_endpoint *endpoint, int fd) {
  static const char domain[] = "pslite";
  struct zeromq_listener *listener = &endpoint->listener;
  listener->zap.serve = serve_zap;
  if (!zeromq_open_source(endpoint, &listener->zap, ZMQ_ROUTER) ||
      zmq_bind(listener->zap.socket, "inproc://zeromq.zap.01") != 0 ||
      !zeromq_open_channel(&listener->router, ZMQ_ROUTER, zeromq_serve_data, zeromq_serve_monitor))
    return false;
  void *router = listener->router.data.socket;
  return zmq_setsockopt(router, ZMQ_ZAP_DOMAIN, domain, sizeof domain - 1) == 0 &&
         zeromq_set(router, ZMQ_HANDSHAKE_IVL, HANDSHAKE_MILLISECONDS) &&
         zeromq_set(router, ZMQ_ROUTER_MANDATORY, 1) && zeromq_set(router, ZMQ_USE_FD, fd) &&
         zeromq_secure_listener(endpoint->van, router) &&
         zmq_bind(router, "tcp://*:*") == 0; /* `fd` takes the place of this address */
}

/* Hands the waiting listener over to ZeroMQ. */
static pslite_status start_listening(struct zeromq_endpoint *endpoint, struct error *error) {
  struct zeromq_listener *listener = &endpoint->listener;
  pslite_status status = zeromq_start_context(endpoint, error);
  if (status != PSLITE_OK)
    return status;
  listener->spare = fcntl(endpoint->wakeup_fd, F_DUPFD_CLOEXEC, 0);
  if (listener->spare < 0 || !open_router(endpoint, listener->waiting))
    return FAIL_ERRNO(error, errno, "ZeroMQ cannot listen on %s", endpoint->base.address);
  listener->number = listener->waiting;
  listener->waiting = -1;
  return PSLITE_OK;
}

static bool serve_first_connection(struct zeromq_source *source) {
  struct zeromq_endpoint *endpoint =
      CONTAINER_OF(source, struct zeromq_endpoint, listener.first_connection);
  struct zeromq_listener *listener = &endpoint->listener;
  list_remove(&source->entry);
  (void)epoll_ctl(endpoint->base.fd, EPOLL_CTL_DEL, listener->waiting, NULL);
  struct error error = {0};
  if (start_listening(endpoint, &error) != PSLITE_OK) {
    log_write(endpoint->van->config.log, PSLITE_LOG_WARNING,
              "this server no longer offers the zmq van: %s", error.text);
    close(listener->waiting);
    listener->waiting = -1;
  }
  return true;
}

/* If zmq is not the first of several vans, most jobs never use it. ZeroMQ then starts only when
 * a peer connects, so that those jobs have none of its threads and it cannot abort them. */
pslite_status zeromq_listen(struct zeromq_endpoint *endpoint, int port, struct error *error) {
  struct zeromq_listener *listener = &endpoint->listener;
  const struct van_config *config = &endpoint->van->config;
  pslite_status status = sockets_listen(&endpoint->base, config, port, &listener->waiting, error);
  if (status != PSLITE_OK)
    return status;
  if (!config->settings->keep_bbr)
    socket_avoid_bbr(listener->waiting);
  if (endpoint->van->encrypts ||
      settings_van_index(&config->settings->vans, endpoint->base.ops->name) == 0)
    return start_listening(endpoint, error);
  listener->first_connection.serve = serve_first_connection;
  struct epoll_event event = {.events = EPOLLIN, .data.ptr = &listener->first_connection};
  if (epoll_ctl(endpoint->base.fd, EPOLL_CTL_ADD, listener->waiting, &event) != 0)
    return FAIL_ERRNO(error, errno, "the zmq van cannot watch %s", endpoint->base.address);
  return PSLITE_OK;
}
