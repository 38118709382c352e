#include "simulation/network.h"

#include "base/forking.h"
#include "net/local.h"
#include "net/net.h"
#include "simulation/descriptors.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define SUBNET UINT32_C(0xc0000200)

enum segment_kind { SEGMENT_CONNECT, SEGMENT_ACCEPT, SEGMENT_BYTES, SEGMENT_END, SEGMENT_RESET };

struct segment {
  struct list entry;
  enum segment_kind kind;
  int64_t due;
  size_t size, taken;
  char bytes[];
};

struct socket {
  struct descriptor base;
  struct list entry;     /* among all sockets */
  struct process *owner; /* unlike the descriptor's, it is set before the socket is accepted */
  enum { SOCKET_NEW, SOCKET_LISTENING, SOCKET_CONNECTING, SOCKET_OPEN, SOCKET_CLOSED } state;
  unsigned host;
  int port;
  struct socket *peer;
  struct socket *listener; /* at which it waits to be accepted */
  size_t backlog;          /* of a listener */
  int error;
  bool has_sent_end, has_received_end;
  struct list coming, arrived; /* of segments */
  size_t unread;               /* the bytes in both lists */
  struct event arrival;
};

static struct {
  struct list sockets;
  int64_t cut_until[MAX_HOSTS][MAX_HOSTS];
  int64_t longest_delay;
  size_t capacity; /* of a socket, for unread bytes */
  int next_port;
} network;

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name being declared
#define EACH_SOCKET(name)                                                                          \
  for (struct socket *name = CONTAINER_OF(network.sockets.next, struct socket, entry);             \
       &(name)->entry != &network.sockets;                                                         \
       (name) = CONTAINER_OF((name)->entry.next, struct socket, entry))
// NOLINTEND(bugprone-macro-parentheses)

/* ---- Segments ---- */

static struct segment *first_of(struct list *segments) {
  return list_empty(segments) ? NULL : CONTAINER_OF(segments->next, struct segment, entry);
}

static void drop_all(struct socket *socket, struct list *segments) {
  for (struct list *entry; (entry = list_pop(segments));) {
    struct segment *segment = CONTAINER_OF(entry, struct segment, entry);
    socket->unread -= segment->size - segment->taken;
    free(segment);
  }
}

static struct segment *send_segment(struct socket *to, enum segment_kind kind, size_t size) {
  struct segment *segment = malloc(sizeof *segment + size);
  int64_t longest = network.longest_delay * (world_one_in(200) ? 30 : 1);
  *segment =
      (struct segment){.kind = kind, .due = world_now() + world_random_time(longest), .size = size};
  if (list_empty(&to->coming))
    world_set_event(&to->arrival, segment->due);
  list_append(&to->coming, &segment->entry);
  to->unread += size;
  return segment;
}

static void fail_socket(struct socket *socket) {
  if (socket->state == SOCKET_CLOSED)
    return;
  socket->error = socket->state == SOCKET_CONNECTING ? ECONNREFUSED : ECONNRESET;
  socket->state = SOCKET_CLOSED;
  descriptors_announce(socket->owner);
}

static struct socket *find_listener(unsigned host, int port) {
  EACH_SOCKET(socket) {
    if (socket->state == SOCKET_LISTENING && socket->host == host && socket->port == port)
      return socket;
  }
  return NULL;
}

static void take_connection(struct socket *socket) {
  socket->listener = find_listener(socket->host, socket->port);
  socket->state = socket->listener ? SOCKET_OPEN : SOCKET_CLOSED;
  if (socket->listener) {
    socket->owner = socket->listener->owner;
    socket->listener->backlog++;
  }
  send_segment(socket->peer, socket->listener ? SEGMENT_ACCEPT : SEGMENT_RESET, 0);
}

static void take_segment(struct socket *socket, struct segment *segment) {
  if (segment->kind == SEGMENT_BYTES && socket->state == SOCKET_OPEN) {
    list_append(&socket->arrived, &segment->entry);
    return;
  }
  if (segment->kind == SEGMENT_RESET)
    fail_socket(socket);
  else if (socket->state == SOCKET_CLOSED)
    send_segment(socket->peer, SEGMENT_RESET, 0);
  else if (segment->kind == SEGMENT_CONNECT)
    take_connection(socket);
  else if (segment->kind == SEGMENT_ACCEPT)
    socket->state = SOCKET_OPEN;
  else
    socket->has_received_end = true;
  socket->unread -= segment->size;
  free(segment);
}

static void arrive(struct event *event) {
  struct socket *socket = CONTAINER_OF(event, struct socket, arrival);
  int64_t cut_until = network.cut_until[socket->peer->host][socket->host];
  for (struct segment *segment; (segment = first_of(&socket->coming));) {
    int64_t due = segment->due > cut_until ? segment->due : cut_until;
    if (due > world_now()) {
      /* A cut may be shortened. */
      world_set_event(event, clock_earlier(due, world_now() + SECOND / 4));
      return;
    }
    list_pop(&socket->coming);
    take_segment(socket, segment);
    descriptors_announce(socket->owner);
  }
}

/* ---- Sockets ---- */

static unsigned socket_events(struct descriptor *descriptor) {
  struct socket *socket = (struct socket *)descriptor;
  if (socket->state == SOCKET_CLOSED)
    return POLLIN | POLLOUT | POLLHUP | (socket->error ? POLLERR : 0);
  if (socket->state != SOCKET_OPEN)
    return socket->backlog ? POLLIN : 0;
  return (!list_empty(&socket->arrived) || socket->has_received_end ? POLLIN : 0) |
         (socket->peer->unread < network.capacity ? POLLOUT : 0);
}

static void send_end(struct socket *socket) {
  if (socket->state == SOCKET_OPEN && !socket->has_sent_end)
    send_segment(socket->peer, SEGMENT_END, 0);
  socket->has_sent_end = true;
}

static void close_connection(struct socket *socket) {
  if (socket->state == SOCKET_OPEN && !list_empty(&socket->arrived))
    send_segment(socket->peer, SEGMENT_RESET, 0);
  else
    send_end(socket);
  socket->state = SOCKET_CLOSED;
  drop_all(socket, &socket->arrived);
}

static void close_socket(struct descriptor *descriptor) {
  struct socket *socket = (struct socket *)descriptor;
  if (socket->backlog)
    EACH_SOCKET(waiting) {
      if (waiting->listener == socket)
        close_connection(waiting);
    }
  close_connection(socket);
}

static struct socket *make_socket(struct process *owner, unsigned host, int port) {
  struct socket *socket = malloc(sizeof *socket);
  *socket = (struct socket){.base = {.events = socket_events, .close = close_socket},
                            .owner = owner,
                            .host = host,
                            .port = port ? port : network.next_port++,
                            .arrival.fire = arrive};
  list_init(&socket->coming);
  list_init(&socket->arrived);
  list_append(&network.sockets, &socket->entry);
  return socket;
}

static int fail_with(int number) {
  errno = number;
  return -1;
}

static int give_address(const struct socket *socket, struct sockaddr *address, socklen_t *size) {
  struct sockaddr_in own = {.sin_family = AF_INET,
                            .sin_port = htons((uint16_t)socket->port),
                            .sin_addr = {htonl(SUBNET | socket->host)}};
  if (address)
    memcpy(address, &own, *size = sizeof own);
  return 0;
}

/* ---- What the library calls ---- */

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names. */
REPLACE(pslite_status, net_find_hosts,
        (const struct settings *settings, struct log *log, int64_t deadline, struct hosts *hosts,
         struct error *error)) {
  (void)log, (void)deadline, (void)error;
  (void)snprintf(hosts->scheduler, HOST_CAPACITY, "%.15s", settings->scheduler_host);
  (void)snprintf(hosts->advertised, HOST_CAPACITY, "192.0.2.%u", world_process()->host);
  memcpy(hosts->listening, hosts->advertised, HOST_CAPACITY);
  return PSLITE_OK;
}

REPLACE(struct machine_id, net_machine_id, (void)) {
  struct machine_id id;
  (void)snprintf(id.text, sizeof id.text, "machine-%u", world_process()->host);
  return id;
}

REPLACE(pslite_status, net_reserve_descriptors,
        (size_t count, const char *purpose, struct error *error)) {
  (void)count, (void)purpose, (void)error;
  return PSLITE_OK;
}

/* The library uses these two only to learn about the real host. */
REPLACE(int, socket, (int family, int type, int protocol)) {
  (void)family, (void)type, (void)protocol;
  return fail_with(EAFNOSUPPORT);
}

REPLACE(int, getifaddrs, (struct ifaddrs * *all)) {
  (void)all;
  return fail_with(EAFNOSUPPORT);
}

REPLACE(int, forking_socket, (int family, int type)) {
  (void)family, (void)type;
  return descriptor_open(&make_socket(world_process(), world_process()->host, 0)->base);
}

REPLACE(int, net_listen, (const char *host, int *port)) {
  (void)host;
  struct process *process = world_process();
  if (process->is_killed || find_listener(process->host, *port))
    return fail_with(process->is_killed ? EACCES : EADDRINUSE);
  struct socket *socket = make_socket(process, process->host, *port);
  socket->state = SOCKET_LISTENING;
  *port = socket->port;
  return descriptor_open(&socket->base);
}

REPLACE(int, forking_accept, (int number, struct sockaddr *address, socklen_t *size, int flags)) {
  (void)flags;
  struct socket *listener = descriptor_find(number);
  if (listener->backlog)
    EACH_SOCKET(socket) {
      if (socket->listener == listener) {
        socket->listener = NULL;
        listener->backlog--;
        give_address(socket->peer, address, size);
        return descriptor_open(&socket->base);
      }
    }
  return fail_with(EAGAIN);
}

REPLACE(int, connect, (int number, const struct sockaddr *address, socklen_t size)) {
  struct socket *socket = descriptor_find(number);
  struct sockaddr_in target;
  memcpy(&target, address, min_size(size, sizeof target));
  socket->peer = make_socket(NULL, ntohl(target.sin_addr.s_addr) - SUBNET, ntohs(target.sin_port));
  CHECK(socket->peer->host < MAX_HOSTS, "there is no host at %s", net_format(address).text);
  socket->peer->peer = socket;
  socket->state = SOCKET_CONNECTING;
  if (socket->owner->is_killed)
    fail_socket(socket);
  else
    send_segment(socket->peer, SEGMENT_CONNECT, 0);
  return fail_with(EINPROGRESS);
}

REPLACE(ssize_t, sendmsg, (int number, const struct msghdr *message, int flags)) {
  (void)flags;
  world_preempt();
  struct socket *socket = descriptor_find(number);
  if (socket->state == SOCKET_CLOSED || socket->has_sent_end)
    return fail_with(socket->error ? socket->error : EPIPE);
  size_t sent = 0;
  for (size_t i = 0; socket->state == SOCKET_OPEN && i < message->msg_iovlen; i++) {
    const char *bytes = message->msg_iov[i].iov_base;
    for (size_t rest = message->msg_iov[i].iov_len;
         rest && socket->peer->unread < network.capacity;) {
      size_t size = min_size(world_one_in(16) ? 1 + world_random(rest) : rest,
                             network.capacity - socket->peer->unread);
      memcpy(send_segment(socket->peer, SEGMENT_BYTES, size)->bytes, bytes, size);
      world_hash(bytes, size);
      bytes += size, sent += size, rest -= size;
    }
  }
  return sent ? (ssize_t)sent : fail_with(EAGAIN);
}

REPLACE(ssize_t, send, (int number, const void *bytes, size_t size, int flags)) {
  struct iovec piece = {(void *)bytes, size};
  return sendmsg(number, &(struct msghdr){.msg_iov = &piece, .msg_iovlen = 1}, flags);
}

REPLACE(ssize_t, recvmsg, (int number, struct msghdr *message, int flags)) {
  struct socket *socket = descriptor_find(number);
  if (socket->unread >= network.capacity)
    descriptors_announce(socket->peer->owner);
  size_t received = 0;
  for (size_t i = 0; i < message->msg_iovlen; i++) {
    struct iovec piece = message->msg_iov[i];
    size_t filled = 0;
    for (struct segment *segment;
         filled < piece.iov_len && (segment = first_of(&socket->arrived));) {
      size_t size = min_size(piece.iov_len - filled, segment->size - segment->taken);
      if (!(flags & MSG_TRUNC))
        memcpy((char *)piece.iov_base + filled, segment->bytes + segment->taken, size);
      filled += size;
      segment->taken += size;
      if (segment->taken == segment->size)
        free(CONTAINER_OF(list_pop(&socket->arrived), struct segment, entry));
    }
    received += filled;
  }
  socket->unread -= received;
  if (received || socket->has_received_end)
    return (ssize_t)received;
  return fail_with(socket->error ? socket->error : EAGAIN);
}

REPLACE(ssize_t, recv, (int number, void *bytes, size_t size, int flags)) {
  struct iovec piece = {bytes, size};
  return recvmsg(number, &(struct msghdr){.msg_iov = &piece, .msg_iovlen = 1}, flags);
}

/* _FORTIFY_SOURCE calls this in place of recv. */
REPLACE(ssize_t, __recv_chk, (int number, void *bytes, size_t size, size_t room, int flags)) {
  return __wrap_recv(number, bytes, min_size(size, room), flags);
}

REPLACE(int, shutdown, (int number, int how)) {
  struct socket *socket = descriptor_find(number);
  send_end(socket);
  socket->has_received_end |= how == SHUT_RDWR;
  descriptors_announce(socket->owner);
  return 0;
}

REPLACE(int, getsockname, (int number, struct sockaddr *address, socklen_t *size)) {
  return give_address(descriptor_find(number), address, size);
}

REPLACE(int, getpeername, (int number, struct sockaddr *address, socklen_t *size)) {
  return give_address(((struct socket *)descriptor_find(number))->peer, address, size);
}

REPLACE(int, getsockopt, (int number, int level, int option, void *value, const socklen_t *size)) {
  if (level != SOL_SOCKET || option != SO_ERROR)
    return fail_with(ENOPROTOOPT);
  memcpy(value, &((struct socket *)descriptor_find(number))->error, *size);
  return 0;
}

REPLACE(int, setsockopt, (int number, int level, int option, const void *value, socklen_t size)) {
  (void)number, (void)level, (void)option, (void)value, (void)size;
  return 0;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* ---- What a test calls ---- */

void network_begin(void) {
  memset(&network, 0, sizeof network);
  list_init(&network.sockets);
  network.longest_delay = (100 * MICROSECOND) << world_random(7);
  network.capacity = (4 * KIB) << world_random(7);
  network.next_port = 32768;
}

/* A socket that has had a descriptor is freed with the others of those. */
void network_end(void) {
  for (struct list *entry; (entry = list_pop(&network.sockets));) {
    struct socket *socket = CONTAINER_OF(entry, struct socket, entry);
    drop_all(socket, &socket->coming);
    drop_all(socket, &socket->arrived);
    if (!socket->owner || socket->listener)
      free(socket);
  }
  descriptors_free();
}

void network_cut(unsigned from, unsigned to, int64_t time) {
  network.cut_until[from][to] = time;
}

/* One end hears of it at once, and the other later. */
unsigned network_reset(unsigned host, unsigned other) {
  unsigned count = 0;
  EACH_SOCKET(socket) {
    if (socket->state != SOCKET_OPEN || socket->host != host || socket->peer->host != other ||
        (count && world_one_in(2)))
      continue;
    fail_socket(socket);
    if (socket->peer->state == SOCKET_OPEN)
      drop_all(socket->peer, &socket->peer->coming);
    send_segment(socket->peer, SEGMENT_RESET, 0)->due += world_random_time(SECOND / 2);
    count++;
  }
  return count;
}

void network_kill(struct process *process) {
  EACH_SOCKET(socket) {
    if (socket->owner != process)
      continue;
    if (socket->state == SOCKET_OPEN && socket->peer->state == SOCKET_OPEN && world_one_in(2)) {
      drop_all(socket->peer, &socket->peer->coming);
      send_segment(socket->peer, SEGMENT_RESET, 0);
    }
    close_connection(socket);
    socket->error = ECONNRESET;
  }
  descriptors_announce(process);
}
