/* The ROUTER: admitting connections, and telling which of them a message came over.
 *
 * A message names its connection only by a descriptor number, which a newer connection may have by
 * the time that it is read. So every handshake waits at the gate, a ZAP handler, whose answer
 * stamps the connection's messages with the count of arrivals at that moment. Only one connection
 * had that number while the count stood there. */
#include "van/zmq/zeromq.h"

#include "base/clock.h"
#include "base/error.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#define HANDSHAKE_MILLISECONDS 30000
#define MAX_REQUESTS 32 /* in one poll */
#define SPARE_PAUSE (100 * MILLISECOND)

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

static struct list *bucket_of(struct zeromq_listener *listener, int number) {
  return &listener->buckets[(unsigned)number % ZEROMQ_BUCKETS];
}

static struct zeromq_link *find_link(struct zeromq_listener *listener, int number,
                                     uint64_t arrivals) {
  LIST_EACH (entry, bucket_of(listener, number)) {
    struct zeromq_link *link = CONTAINER_OF(entry, struct zeromq_link, bucket_entry);
    const struct zeromq_connection *connection = &link->connection;
    if (connection->number == number && connection->first_arrival <= arrivals &&
        arrivals <= connection->last_arrival)
      return link;
  }
  return NULL;
}

struct zeromq_link *zeromq_connected_link(struct zeromq_listener *listener, int number) {
  return find_link(listener, number, UINT64_MAX);
}

struct zeromq_link *zeromq_sender(struct zeromq_listener *listener, zmq_msg_t *part) {
  const char *stamp = zmq_msg_gets(part, "User-Id");
  if (!stamp)
    return NULL;
  return find_link(listener, zmq_msg_get(part, ZMQ_SRCFD), strtoull(stamp, NULL, 10));
}

/* Without memory for a link, the connection's messages are dropped until the peer gives up. */
void zeromq_note_arrival(struct zeromq_endpoint *endpoint, int number) {
  struct zeromq_listener *listener = &endpoint->listener;
  listener->arrivals++;
  struct zeromq_link *link = zeromq_link_create(endpoint, &listener->router);
  if (!link)
    return;
  link->connection.number = number;
  link->connection.first_arrival = listener->arrivals;
  list_append(bucket_of(listener, number), &link->bucket_entry);
  list_append(&listener->router.unclaimed, &link->unclaimed_entry);
  zeromq_mark_changed(link);
}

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
  (void)zeromq_write(&listener->gate, parts, ZAP_REPLY_PARTS);
}

static bool serve_gate(struct zeromq_source *source) {
  struct zeromq_endpoint *endpoint = CONTAINER_OF(source, struct zeromq_endpoint, listener.gate);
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

/* The I/O thread retries a failed accept without a pause. Given the spare descriptor it takes the
 * waiting connections one by one, and each is turned away for want of a handle. */
void zeromq_relieve_starvation(struct zeromq_endpoint *endpoint) {
  struct zeromq_listener *listener = &endpoint->listener;
  listener->starved = false;
  if (sockets_make_room(&endpoint->base, endpoint->van->config.log, EMFILE, &endpoint->warned))
    return;
  if (listener->spare >= 0)
    close(listener->spare);
  listener->spare = -1;
  listener->spare_closed_at = clock_now();
}

void zeromq_restore_spare(struct zeromq_endpoint *endpoint) {
  struct zeromq_listener *listener = &endpoint->listener;
  if (listener->spare < 0 && clock_now() - listener->spare_closed_at > SPARE_PAUSE)
    listener->spare = fcntl(endpoint->bell, F_DUPFD_CLOEXEC, 0);
}

/* A ZAP domain makes peers without CURVE wait at the gate too, and shuts out the old versions of
 * the protocol, for which any HTTP request would pass. */
static bool open_router(struct zeromq_endpoint *endpoint, int fd) {
  static const char domain[] = "pslite";
  struct zeromq_listener *listener = &endpoint->listener;
  listener->gate.serve = serve_gate;
  if (!zeromq_open_source(endpoint, &listener->gate, ZMQ_ROUTER) ||
      zmq_bind(listener->gate.socket, "inproc://zeromq.zap.01") != 0 ||
      !zeromq_open_channel(&listener->router, ZMQ_ROUTER))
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
  listener->spare = fcntl(endpoint->bell, F_DUPFD_CLOEXEC, 0);
  if (listener->spare < 0 || !open_router(endpoint, listener->waiting))
    return FAIL_ERRNO(error, errno, "ZeroMQ cannot listen on %s", endpoint->base.address);
  listener->number = listener->waiting;
  listener->waiting = -1;
  return PSLITE_OK;
}

static bool serve_first_caller(struct zeromq_source *source) {
  struct zeromq_endpoint *endpoint =
      CONTAINER_OF(source, struct zeromq_endpoint, listener.first_caller);
  struct zeromq_listener *listener = &endpoint->listener;
  list_remove(&source->entry);
  (void)epoll_ctl(endpoint->base.fd, EPOLL_CTL_DEL, listener->waiting, NULL);
  if (start_listening(endpoint, &thread_error) != PSLITE_OK) {
    log_write(endpoint->van->config.log, PSLITE_LOG_WARNING,
              "this server no longer offers the zmq van: %s", pslite_last_error());
    close(listener->waiting);
    listener->waiting = -1;
  }
  return true;
}

/* Where zmq is only the last of several vans, most jobs never use it. ZeroMQ then starts when
 * somebody connects, so that those jobs have none of its threads, and it can't abort them. */
pslite_status zeromq_listen(struct zeromq_endpoint *endpoint, int port, struct error *error) {
  struct zeromq_listener *listener = &endpoint->listener;
  const struct van_config *config = &endpoint->van->config;
  for (size_t i = 0; i < ZEROMQ_BUCKETS; i++)
    list_init(&listener->buckets[i]);
  pslite_status status = sockets_listen(&endpoint->base, config, port, &listener->waiting, error);
  if (status != PSLITE_OK)
    return status;
  if (endpoint->van->encrypts || settings_van_index(&config->settings->vans, zmq_van.name) == 0)
    return start_listening(endpoint, error);
  listener->first_caller.serve = serve_first_caller;
  struct epoll_event event = {.events = EPOLLIN, .data.ptr = &listener->first_caller};
  if (epoll_ctl(endpoint->base.fd, EPOLL_CTL_ADD, listener->waiting, &event) != 0)
    return FAIL_ERRNO(error, errno, "the zmq van cannot watch %s", endpoint->base.address);
  return PSLITE_OK;
}
