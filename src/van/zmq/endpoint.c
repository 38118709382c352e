/* The zmq van's table of operations, and the opening, polling and closing of its endpoints.
 * zeromq.h lists the van's files. */
#include "van/zmq/zeromq.h"

#include "van/socket_path.h"
#include "van/zmq/channel.h"
#include "van/zmq/context.h"
#include "van/zmq/curve.h"
#include "van/zmq/dial.h"
#include "van/zmq/link.h"
#include "van/zmq/listener.h"
#include "van/zmq/monitor.h"
#include "van/zmq/progress.h"
#include "van/zmq/send.h"
#include "van/zmq/source.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define MAX_EVENTS 64
#define ENDPOINT_DESCRIPTORS (ZEROMQ_CONTEXT_DESCRIPTORS + 10) /* with a listener's */

static void collect_events(struct zeromq_endpoint *endpoint) {
  struct epoll_event events[MAX_EVENTS];
  int count = epoll_wait(endpoint->base.fd, events, MAX_EVENTS, 0);
  for (int i = 0; i < count; i++) {
    eventfd_t wakeups;
    if (events[i].data.ptr)
      zeromq_mark_pending(endpoint, events[i].data.ptr);
    else
      (void)eventfd_read(endpoint->wakeup_fd, &wakeups);
  }
}

/* A source stays pending until a read finds it empty. */
static bool serve_sources(struct zeromq_endpoint *endpoint) {
  struct list round;
  list_init(&round);
  list_move_all(&round, &endpoint->pending);
  bool worked = false;
  for (struct list *entry; (entry = list_pop(&round));) {
    struct zeromq_source *source = CONTAINER_OF(entry, struct zeromq_source, entry);
    list_append(&endpoint->pending, entry);
    worked |= source->serve(source);
  }
  return worked;
}

static bool advance_links(struct zeromq_endpoint *endpoint) {
  struct list round;
  list_init(&round);
  list_move_all(&round, &endpoint->changed);
  bool worked = !list_empty(&round);
  for (struct list *entry; (entry = list_pop(&round));)
    zeromq_advance(CONTAINER_OF(entry, struct zeromq_link, changed_entry));
  return worked;
}

static bool poll_endpoint(struct van_endpoint *base, bool thorough) {
  struct zeromq_endpoint *endpoint = zeromq_endpoint_of(base);
  endpoint->armed = false;
  if (!thorough && endpoint->link_count == 0 && list_empty(&endpoint->pending))
    return false;
  if (thorough && endpoint->listener.number >= 0)
    zeromq_restore_spare(endpoint);
  collect_events(endpoint);
  bool worked = serve_sources(endpoint);
  return advance_links(endpoint) || worked;
}

static bool arm_endpoint(struct van_endpoint *base) {
  struct zeromq_endpoint *endpoint = zeromq_endpoint_of(base);
  if (!list_empty(&endpoint->changed))
    return false;
  LIST_EACH (entry, &endpoint->pending) {
    if (zeromq_has_input(CONTAINER_OF(entry, struct zeromq_source, entry)))
      return false;
    list_remove(entry);
  }
  endpoint->armed = true;
  return true;
}

static void close_descriptor(int fd) {
  if (fd >= 0)
    close(fd);
}

static void close_endpoint(struct van_endpoint *base) {
  struct zeromq_endpoint *endpoint = zeromq_endpoint_of(base);
  struct zeromq_listener *listener = &endpoint->listener;
  /* The transport has closed its links, so only links that the sink never knew of are left. */
  for (struct list *entry; (entry = list_pop(&endpoint->changed));)
    (void)zeromq_close(&CONTAINER_OF(entry, struct zeromq_link, changed_entry)->base);
  bool holds_port =
      listener->number >= 0 && dup3(listener->number, endpoint->scratch_fd, O_CLOEXEC) >= 0;
  zeromq_close_channel(&listener->router);
  zeromq_close_source(endpoint, &listener->zap);
  zmq_msg_close(&endpoint->held_body);
  while (endpoint->context && zmq_ctx_term(endpoint->context) != 0 && errno == EINTR)
    continue;
  /* The shutdown frees the port even while a newly forked child holds the socket. It must follow
   * the end of the context, or ZeroMQ's next accept would abort the process. */
  if (holds_port)
    (void)shutdown(endpoint->scratch_fd, SHUT_RDWR);
  close_descriptor(listener->waiting);
  close_descriptor(listener->spare);
  close_descriptor(endpoint->scratch_fd);
  close_descriptor(endpoint->wakeup_fd);
  close_descriptor(base->fd);
  for (size_t i = 0; i < COUNT_OF(endpoint->aligned); i++)
    free(endpoint->aligned[i]);
  hash_table_clear(&listener->links);
  free(endpoint);
}

/* Sets errno when it fails. */
static bool start_endpoint(struct zeromq_endpoint *endpoint) {
  struct epoll_event event = {.events = EPOLLIN};
  endpoint->base.fd = epoll_create1(EPOLL_CLOEXEC);
  if (endpoint->base.fd < 0)
    return false;
  endpoint->wakeup_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  if (endpoint->wakeup_fd < 0 ||
      epoll_ctl(endpoint->base.fd, EPOLL_CTL_ADD, endpoint->wakeup_fd, &event) != 0)
    return false;
  endpoint->scratch_fd = fcntl(endpoint->wakeup_fd, F_DUPFD_CLOEXEC, 0);
  return endpoint->scratch_fd >= 0;
}

static pslite_status open_endpoint(struct van *base, const struct van_endpoint_config *config,
                                   struct van_endpoint **result, struct error *error) {
  pslite_status status = net_reserve_descriptors(ENDPOINT_DESCRIPTORS, "the zmq van", error);
  if (status != PSLITE_OK)
    return status;
  struct zeromq_endpoint *endpoint = malloc(sizeof *endpoint);
  if (!endpoint)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for an endpoint of the zmq van");
  *endpoint = (struct zeromq_endpoint){
      .base = {.ops = &zmq_van, .fd = -1},
      .van = CONTAINER_OF(base, struct zeromq, base),
      .sink = config->sink,
      .sink_context = config->context,
      .expected_links = config->link_count,
      .wakeup_fd = -1,
      .scratch_fd = -1,
      .listener = {
          .number = -1, .spare = -1, .waiting = -1, .links = HASH_TABLE_OF(struct zeromq_link *)}};
  list_init(&endpoint->pending);
  list_init(&endpoint->changed);
  list_init(&endpoint->listener.zap.entry);
  list_init(&endpoint->listener.first_connection.entry);
  zeromq_init_channel(endpoint, &endpoint->listener.router);
  zmq_msg_init(&endpoint->held_body);
  if (!start_endpoint(endpoint))
    status = FAIL_ERRNO(error, errno, "the zmq van cannot set up an endpoint");
  else if (config->listens)
    status = zeromq_listen(endpoint, config->port, error);
  else
    status = zeromq_start_context(endpoint, error);
  if (status == PSLITE_OK)
    *result = &endpoint->base;
  else
    close_endpoint(&endpoint->base);
  return status;
}

static void close_van(struct van *base) {
  struct zeromq *van = CONTAINER_OF(base, struct zeromq, base);
  sodium_memzero(van, sizeof *van);
  free(van);
}

static pslite_status open_van(const struct van_config *config, struct van **result,
                              struct error *error) {
  struct zeromq *van = malloc(sizeof *van);
  if (!van)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the zmq van");
  *van = (struct zeromq){
      .base.ops = &zmq_van, .config = *config, .encrypts = config->settings->encrypt};
  pslite_status status =
      van->encrypts ? zeromq_derive_keys(van, config->settings->token, error) : PSLITE_OK;
  if (status == PSLITE_OK)
    *result = &van->base;
  else
    close_van(&van->base);
  return status;
}

static int64_t round_trip(struct van_link *link) {
  return socket_round_trip(zeromq_link_of(link)->connection.handle);
}

static size_t widen(struct van_link *link, size_t size) {
  int handle = zeromq_link_of(link)->connection.handle;
  if (!zeromq_link_of(link)->channel->endpoint->van->config.settings->keep_bbr)
    socket_restore_bbr(handle);
  return socket_widen(handle, size);
}

const struct van_ops zmq_van = {
    .name = "zmq",
    .has_ports = true,
    .accepts_in_poll = true,
    .has_threads = true,
    .can_encrypt = true,
    .lends_bodies = true,
    .descriptors = ZEROMQ_LINK_DESCRIPTORS,
    .parse_address = sockets_parse_address,
    .open = open_van,
    .open_endpoint = open_endpoint,
    .close_endpoint = close_endpoint,
    .close_van = close_van,
    .connect = zeromq_connect,
    .reserve = zeromq_reserve,
    .send = zeromq_send,
    .flush = zeromq_flush,
    .round_trip = round_trip,
    .widen = widen,
    .poll = poll_endpoint,
    .arm = arm_endpoint,
    .stop = zeromq_stop,
    .close = zeromq_close,
};
