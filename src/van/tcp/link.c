/* Creating, connecting and closing a tcp link, and the blocks that it borrows from its endpoint. */
#include "van/tcp/tcp.h"

#include "base/error.h"
#include "base/forking.h"
#include "base/text.h"
#include "van/socket_path.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

/* The most unsent bytes that the kernel may hold for a link. The limit matters because an urgent
 * frame cannot overtake them. */
#define KERNEL_BACKLOG MIB

struct tcp_block *tcp_take_block(struct tcp_endpoint *endpoint) {
  struct free_entry *spare = free_list_take(&endpoint->spares);
  if (UNLIKELY(!spare))
    return malloc(sizeof(struct tcp_block));
  return CONTAINER_OF(spare, struct tcp_block, entry);
}

void tcp_return_block(struct tcp_endpoint *endpoint, struct tcp_block **block) {
  if (!*block)
    return;
  free_list_put(&endpoint->spares, &(*block)->entry);
  *block = NULL;
}

void tcp_trim_blocks(struct tcp_endpoint *endpoint, size_t keep) {
  while (endpoint->spares.count > keep)
    free(tcp_take_block(endpoint));
}

void tcp_discard_outbox(struct tcp_link *link) {
  tcp_return_block(link->endpoint, &link->out.block);
  link->out = (struct tcp_outbox){0};
}

bool tcp_watch(struct tcp_link *link) {
  bool writes = link->congested || link->state == TCP_LINK_CONNECTING;
  struct epoll_event event = {.events = writes ? EPOLLIN | EPOLLOUT : EPOLLIN, .data.ptr = link};
  if (event.events == link->watched)
    return true;
  int operation = link->watched ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
  if (epoll_ctl(link->endpoint->base.fd, operation, link->fd, &event) != 0)
    return false;
  link->watched = event.events;
  return true;
}

void tcp_unwatch(struct tcp_link *link) {
  if (link->watched)
    (void)epoll_ctl(link->endpoint->base.fd, EPOLL_CTL_DEL, link->fd, NULL);
  link->watched = 0;
}

struct tcp_link *tcp_link_create(struct tcp_endpoint *endpoint, int fd, enum tcp_state state,
                                 struct address_text peer) {
  const int on = 1;
  const int backlog = KERNEL_BACKLOG;
  (void)setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  (void)setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &backlog, sizeof backlog);
  struct tcp_link *link = malloc(sizeof *link);
  if (link)
    *link = (struct tcp_link){.base.max_head = VAN_MAX_HEAD,
                              .endpoint = endpoint,
                              .fd = fd,
                              .state = state,
                              .in.read_ahead = TCP_FIRST_READ_AHEAD,
                              .peer = peer};
  if (!link || !tcp_watch(link)) {
    int number = errno;
    free(link);
    close(fd);
    errno = number;
    return NULL;
  }
  list_append(&endpoint->links, &link->entry);
  endpoint->link_count++;
  endpoint->connecting_count += state == TCP_LINK_CONNECTING;
  return link;
}

static int open_socket(int family) {
  const int type = SOCK_STREAM | SOCK_NONBLOCK;
  int fd = forking_socket(family, type);
  if (fd >= 0 || errno != EMFILE)
    return fd;
  struct error ignored = {0};
  (void)net_reserve_descriptors(1, "a tcp link", &ignored);
  return forking_socket(family, type);
}

pslite_status tcp_connect(struct van_endpoint *base, const struct van_address *address, void *owner,
                          struct van_link **result, struct error *error) {
  const struct sockaddr *target = &address->ips[0].any;
  struct address_text peer = net_format(target);
  int fd = open_socket(target->sa_family);
  if (fd < 0)
    return FAIL_ERRNO(error, errno, "the tcp van cannot open a socket for %s", peer.text);
  struct tcp_endpoint *endpoint = tcp_endpoint_of(base);
  if (endpoint->avoids_bbr)
    socket_avoid_bbr(fd);
  bool is_bound = !endpoint->rail || tcp_bind_to_rail(endpoint, fd, &address->ips[0]);
  int number = is_bound && connect(fd, target, ip_address_size(target)) == 0 ? 0 : errno;
  struct tcp_link *link = tcp_link_create(endpoint, fd, TCP_LINK_CONNECTING, peer);
  if (!link)
    return FAIL_ERRNO(error, errno, "the tcp van cannot set up a link to %s", peer.text);
  /* A socket that failed at once appears as hung up, so `poll` reports this failure too. */
  link->error = number == EINPROGRESS ? 0 : number;
  link->owner = owner;
  *result = &link->base;
  return PSLITE_OK;
}

/* Connecting to a free local port can pick that very port as the source, and succeed. */
static bool is_connected_to_itself(const struct tcp_link *link) {
  struct sockaddr_storage own = {0};
  socklen_t size = sizeof own;
  return getsockname(link->fd, (struct sockaddr *)&own, &size) == 0 &&
         strcmp(net_format((struct sockaddr *)&own).text, link->peer.text) == 0;
}

void tcp_finish_connecting(struct tcp_link *link) {
  int number = link->error;
  socklen_t size = sizeof number;
  if (!number && getsockopt(link->fd, SOL_SOCKET, SO_ERROR, &number, &size) != 0)
    number = errno;
  if (!number && is_connected_to_itself(link))
    number = ECONNREFUSED;
  if (number) {
    tcp_fail(link, number);
    return;
  }
  tcp_set_state(link, TCP_LINK_OPEN);
  if (tcp_watch(link))
    link->endpoint->sink->connected(link->owner);
  else
    tcp_fail(link, errno);
}

void tcp_break(struct tcp_link *link, int cause) {
  if (!link->error)
    link->error = cause;
  tcp_discard_outbox(link);
  (void)shutdown(link->fd, SHUT_RDWR);
}

void tcp_set_state(struct tcp_link *link, enum tcp_state state) {
  struct tcp_endpoint *endpoint = link->endpoint;
  endpoint->connecting_count -= link->state == TCP_LINK_CONNECTING;
  link->state = state;
  if (state != TCP_LINK_ENDED)
    return;
  endpoint->link_count--;
  list_remove(&link->entry);
  tcp_unwatch(link);
  tcp_discard_outbox(link);
  /* Unlike `close`, this reaches the peer even while a forked child holds the socket. The reading
   * side stays open, or the peer's next frame would cause a reset that drops our unsent bytes. */
  (void)shutdown(link->fd, SHUT_WR);
}

void tcp_fail(struct tcp_link *link, int cause) {
  bool connected = link->state == TCP_LINK_OPEN;
  tcp_set_state(link, TCP_LINK_ENDED);
  struct sockets_reason reason =
      sockets_explain(link->endpoint->base.ops, link->peer.text, connected, cause);
  if (!connected && link->endpoint->binds_interface)
    text_append(reason.text, sizeof reason.text,
                ". Rails that share a subnet and a switch need, on both hosts: sysctl "
                "net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2 "
                "net.ipv4.conf.all.rp_filter=2");
  link->endpoint->sink->failed(link->owner, reason.text, !connected && cause == ECONNREFUSED);
}

bool tcp_close(struct van_link *base) {
  struct tcp_link *link = tcp_link_of(base);
  /* Closing a socket that has unread bytes would reset the connection, so they are dropped first.
   */
  (void)recv(link->fd, NULL, INT32_MAX, MSG_TRUNC);
  close(link->fd);
  tcp_return_block(link->endpoint, &link->in.block);
  free(link);
  return true;
}
