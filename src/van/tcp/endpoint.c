/* The tcp van's operations, and an endpoint's loop: accepting, polling and arming. */
#include "van/tcp/tcp.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/forking.h"
#include "van/socket_path.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

/* Up to this many links, trying each socket is quicker than asking epoll first. */
#define MAX_DIRECT_LINKS 2
/* A socket in an epoll set costs a wake-up for each packet. Removing it and adding it again
 * costs more than that, so links are removed only after this many busy polls without a sleep. */
#define BUSY_POLLS_TO_UNWATCH 32
#define MAX_EVENTS 64
#define MAX_ACCEPTS 32
#define ACCEPT_PAUSE (100 * MILLISECOND)
#define SPARE_BLOCKS 16 /* that a sleeping endpoint keeps */
#define ENDPOINT_DESCRIPTORS 3

struct tcp {
  struct van base;
  struct van_config config; /* its `rail` is NULL unless the node has several */
  struct hosts rail_hosts;
  bool binds_interface;
};

static bool watch_listener(struct tcp_endpoint *endpoint, int operation, uint32_t events) {
  struct epoll_event event = {.events = events, .data.ptr = &endpoint->listener};
  return epoll_ctl(endpoint->base.fd, operation, endpoint->listener, &event) == 0;
}

/* A connection that cannot be accepted keeps the listener readable, which would keep the lane
 * awake. */
static void pause_accepting(struct tcp_endpoint *endpoint) {
  struct itimerspec pause = {.it_value = clock_timespec(ACCEPT_PAUSE)};
  if (timerfd_settime(endpoint->retry_timer, 0, &pause, NULL) == 0)
    (void)watch_listener(endpoint, EPOLL_CTL_MOD, 0);
}

static void resume_accepting(struct tcp_endpoint *endpoint) {
  uint64_t expirations;
  if (read(endpoint->retry_timer, &expirations, sizeof expirations) > 0)
    (void)watch_listener(endpoint, EPOLL_CTL_MOD, EPOLLIN);
}

/* Returns 0, or the errno value of the failure. */
static int accept_link(struct tcp_endpoint *endpoint) {
  struct sockaddr_storage from = {0};
  socklen_t size = sizeof from;
  int fd = forking_accept(endpoint->listener, (struct sockaddr *)&from, &size, SOCK_NONBLOCK);
  if (fd < 0)
    return errno;
  struct tcp_link *link =
      tcp_link_create(endpoint, fd, TCP_LINK_OPEN, net_format((struct sockaddr *)&from));
  if (!link)
    return errno;
  link->owner = endpoint->sink->accepted(endpoint->context, &link->base, link->peer.text);
  if (!link->owner) {
    (void)tcp_stop(&link->base);
    (void)tcp_close(&link->base);
  }
  return 0;
}

static void accept_links(struct tcp_endpoint *endpoint) {
  for (int i = 0; i < MAX_ACCEPTS; i++) {
    int number = accept_link(endpoint);
    if (number == EAGAIN)
      return;
    if (number == 0 || number == ECONNABORTED || number == EINTR)
      continue;
    if (!sockets_make_room(&endpoint->base, endpoint->log, number, &endpoint->warned)) {
      pause_accepting(endpoint);
      return;
    }
  }
}

static bool serve_link(struct tcp_link *link, uint32_t events) {
  bool worked = link->congested && (events & EPOLLOUT) && tcp_resume_sending(link);
  if (events != EPOLLOUT)
    worked |= tcp_receive(link);
  return worked;
}

static bool poll_events(struct tcp_endpoint *endpoint) {
  struct epoll_event events[MAX_EVENTS];
  int count = epoll_wait(endpoint->base.fd, events, MAX_EVENTS, 0);
  for (int i = 0; i < count; i++) {
    void *source = events[i].data.ptr;
    struct tcp_link *link = source;
    if (source == &endpoint->listener)
      accept_links(endpoint);
    else if (source == &endpoint->retry_timer)
      resume_accepting(endpoint);
    else if (link->state == TCP_LINK_CONNECTING)
      tcp_finish_connecting(link);
    else if (link->state == TCP_LINK_OPEN)
      (void)serve_link(link, events[i].events);
  }
  return count > 0;
}

/* Returns false if a link could not be put back. That link is broken, and `poll` fails it. */
static bool watch_all(struct tcp_endpoint *endpoint) {
  endpoint->busy_polls = 0;
  if (!endpoint->unwatched)
    return true;
  endpoint->unwatched = false;
  LIST_EACH (entry, &endpoint->links) {
    struct tcp_link *link = CONTAINER_OF(entry, struct tcp_link, entry);
    if (!tcp_watch(link)) {
      tcp_break(link, errno);
      endpoint->unwatched = true;
    }
  }
  return !endpoint->unwatched;
}

static void unwatch_all(struct tcp_endpoint *endpoint) {
  endpoint->unwatched = true;
  LIST_EACH (entry, &endpoint->links)
    tcp_unwatch(CONTAINER_OF(entry, struct tcp_link, entry));
}

static bool poll_directly(struct tcp_endpoint *endpoint) {
  bool worked = false;
  LIST_EACH (entry, &endpoint->links) {
    struct tcp_link *link = CONTAINER_OF(entry, struct tcp_link, entry);
    if (link->state == TCP_LINK_OPEN)
      worked |= serve_link(link, EPOLLIN | EPOLLOUT);
  }
  return worked;
}

static bool poll_endpoint(struct van_endpoint *base, bool thorough) {
  struct tcp_endpoint *endpoint = tcp_endpoint_of(base);
  if (endpoint->link_count > MAX_DIRECT_LINKS || endpoint->connecting_count > 0) {
    bool worked = !watch_all(endpoint) && poll_directly(endpoint);
    return poll_events(endpoint) || worked;
  }
  bool worked = poll_directly(endpoint);
  if (worked && ++endpoint->busy_polls == BUSY_POLLS_TO_UNWATCH)
    unwatch_all(endpoint);
  if (thorough && endpoint->listener >= 0)
    worked |= poll_events(endpoint);
  return worked;
}

/* A complete frame never waits in a block, so the sockets alone show whether there is work. */
static bool arm_endpoint(struct van_endpoint *base) {
  struct tcp_endpoint *endpoint = tcp_endpoint_of(base);
  tcp_trim_blocks(endpoint, SPARE_BLOCKS);
  return watch_all(endpoint);
}

static void close_endpoint(struct van_endpoint *base) {
  struct tcp_endpoint *endpoint = tcp_endpoint_of(base);
  if (endpoint->listener >= 0) {
    /* This frees the port even while a forked child holds the socket. */
    (void)shutdown(endpoint->listener, SHUT_RDWR);
    close(endpoint->listener);
  }
  if (endpoint->retry_timer >= 0)
    close(endpoint->retry_timer);
  if (base->fd >= 0)
    close(base->fd);
  tcp_trim_blocks(endpoint, 0);
  free(endpoint);
}

static pslite_status start_listening(struct tcp_endpoint *endpoint, const struct van_config *config,
                                     int port, struct error *error) {
  pslite_status status = sockets_listen(&endpoint->base, config, port, &endpoint->listener, error);
  if (status != PSLITE_OK)
    return status;
  if (endpoint->binds_interface && !tcp_bind_to_interface(endpoint->listener, endpoint->rail))
    return FAIL_ERRNO(error, errno, "the tcp van cannot bind its listener to %s",
                      endpoint->rail->interface);
  if (endpoint->avoids_bbr)
    socket_avoid_bbr(endpoint->listener);
  endpoint->retry_timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
  struct epoll_event event = {.events = EPOLLIN, .data.ptr = &endpoint->retry_timer};
  if (endpoint->retry_timer < 0 ||
      epoll_ctl(endpoint->base.fd, EPOLL_CTL_ADD, endpoint->retry_timer, &event) != 0 ||
      !watch_listener(endpoint, EPOLL_CTL_ADD, EPOLLIN))
    return FAIL_ERRNO(error, errno, "the tcp van cannot watch its listener on %s",
                      endpoint->base.address);
  return PSLITE_OK;
}

static pslite_status open_endpoint(struct van *base, const struct van_endpoint_config *config,
                                   struct van_endpoint **result, struct error *error) {
  struct tcp *van = CONTAINER_OF(base, struct tcp, base);
  pslite_status status = net_reserve_descriptors(ENDPOINT_DESCRIPTORS, "the tcp van", error);
  if (status != PSLITE_OK)
    return status;
  struct tcp_endpoint *endpoint = malloc(sizeof *endpoint);
  if (!endpoint)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for an endpoint of the tcp van");
  *endpoint = (struct tcp_endpoint){.base = {.ops = &tcp_van, .fd = epoll_create1(EPOLL_CLOEXEC)},
                                    .avoids_bbr = !van->config.settings->keep_bbr,
                                    .rail = van->config.rail,
                                    .binds_interface = van->binds_interface,
                                    .sink = config->sink,
                                    .context = config->context,
                                    .log = van->config.log,
                                    .listener = -1,
                                    .retry_timer = -1};
  list_init(&endpoint->links);
  if (endpoint->base.fd < 0)
    status = FAIL_ERRNO(error, errno, "the tcp van cannot create an epoll set");
  else if (config->listens)
    status = start_listening(endpoint, &van->config, config->port, error);
  if (status == PSLITE_OK)
    *result = &endpoint->base;
  else
    close_endpoint(&endpoint->base);
  return status;
}

static pslite_status open_van(const struct van_config *config, struct van **result,
                              struct error *error) {
  struct tcp *van = malloc(sizeof *van);
  if (!van)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the tcp van");
  *van = (struct tcp){.base.ops = &tcp_van, .config = *config};
  if (config->rail_count > 1) {
    (void)net_split(&config->rail->address.any, van->rail_hosts.listening);
    (void)net_split(&config->rail->address.any, van->rail_hosts.advertised);
    van->config.hosts = &van->rail_hosts;
    van->binds_interface = tcp_needs_interface(config->rail, config->log);
  } else {
    van->config.rail = NULL;
  }
  *result = &van->base;
  return PSLITE_OK;
}

static void close_van(struct van *base) {
  free(CONTAINER_OF(base, struct tcp, base));
}

static int64_t round_trip(struct van_link *link) {
  return socket_round_trip(tcp_link_of(link)->fd);
}

static size_t widen(struct van_link *link, size_t size) {
  if (tcp_link_of(link)->endpoint->avoids_bbr)
    socket_restore_bbr(tcp_link_of(link)->fd);
  return socket_widen(tcp_link_of(link)->fd, size);
}

const struct van_ops tcp_van = {
    .name = "tcp",
    .has_ports = true,
    .descriptors = 1,
    .parse_address = sockets_parse_address,
    .find_rails = tcp_find_rails,
    .open = open_van,
    .open_endpoint = open_endpoint,
    .close_endpoint = close_endpoint,
    .close_van = close_van,
    .connect = tcp_connect,
    .reserve = tcp_reserve,
    .send = tcp_send,
    .flush = tcp_flush,
    .round_trip = round_trip,
    .widen = widen,
    .poll = poll_endpoint,
    .arm = arm_endpoint,
    .stop = tcp_stop,
    .close = tcp_close,
};
