/* Two processes poll one TCP connection on loopback, and never sleep. Messages that are ready
 * together share a system call, the server sums a push piece by piece while it is in cache, and
 * answers land straight in the worker's buffers. */
#include "bare.h"

#include <errno.h>
#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define PIECE_SIZE ((size_t)128 << 10)

const char bare_name[] = "socket";
const bool bare_sums = true;

/* Ranges of memory that are still to be sent, or still to be filled. */
struct queue {
  struct iovec *ranges;
  size_t capacity;
  size_t first;
  size_t end;
  uint64_t done; /* ranges, since the start */
};

struct link {
  const struct work *work;
  int connection;
  struct queue outgoing;
  struct queue incoming;
  uint64_t awaited; /* incoming ranges of the requests that have been waited for */
  struct header reply;
};

struct server {
  const struct work *work;
  char *store;
  struct queue outgoing;
  struct header current;
  size_t missing; /* of the current request's values */
};

/* A request has two ranges at most; the rest of the room makes moving them rare. */
static struct queue queue_make(const struct work *work) {
  size_t capacity = 8 * work->inflight;
  return (struct queue){.ranges = bare_allocate(capacity * sizeof(struct iovec)),
                        .capacity = capacity};
}

static void queue_add(struct queue *queue, void *bytes, size_t size) {
  if (queue->end == queue->capacity) {
    queue->end -= queue->first;
    memmove(queue->ranges, queue->ranges + queue->first, queue->end * sizeof *queue->ranges);
    queue->first = 0;
  }
  queue->ranges[queue->end++] = (struct iovec){bytes, size};
}

static size_t moved(ssize_t result) {
  if (result == 0)
    errno = ECONNRESET;
  bare_require(result > 0 || errno == EAGAIN, "using the connection");
  return result > 0 ? (size_t)result : 0;
}

static void queue_move(struct queue *queue, int connection, bool sending) {
  size_t count = queue->end - queue->first;
  if (count == 0)
    return;
  struct msghdr message = {.msg_iov = queue->ranges + queue->first,
                           .msg_iovlen = count < IOV_MAX ? count : IOV_MAX};
  size_t size = moved(sending ? sendmsg(connection, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                              : recvmsg(connection, &message, MSG_DONTWAIT));
  while (size > 0) {
    struct iovec *range = &queue->ranges[queue->first];
    size_t part = size < range->iov_len ? size : range->iov_len;
    *range = (struct iovec){(char *)range->iov_base + part, range->iov_len - part};
    size -= part;
    queue->first += range->iov_len == 0;
    queue->done += range->iov_len == 0;
  }
}

static void send_at_once(int connection) {
  bare_require(setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0,
               "setting up the connection");
}

/* Takes a header or some floats from `bytes`, and returns how much that was. */
static size_t take(struct server *server, const char *bytes, size_t size) {
  static struct header reply;
  const struct work *work = server->work;
  bool fresh = server->missing == 0;
  size_t taken = sizeof server->current;
  if (fresh) {
    if (size < taken)
      return 0;
    memcpy(&server->current, bytes, taken);
    bare_require(server->current.key < work->inflight, "reading a key");
    server->missing = server->current.mode == MODE_PULL ? 0 : work->size;
  }
  char *value = server->store + server->current.key * work->stride;
  if (!fresh) {
    taken = size < server->missing ? size - size % sizeof(float) : server->missing;
    floats_add((float *)(value + work->size - server->missing), (const float *)bytes, taken);
    server->missing -= taken;
  }
  if (server->missing == 0) {
    queue_add(&server->outgoing, &reply, sizeof reply);
    if (server->current.mode != MODE_PUSH)
      queue_add(&server->outgoing, value, work->size);
  }
  return taken;
}

static void serve(const struct work *work, int listener, char *store) {
  struct server server = {.work = work, .store = store, .outgoing = queue_make(work)};
  int connection = accept(listener, NULL, NULL);
  send_at_once(connection);
  char *piece = bare_allocate(PIECE_SIZE);
  for (size_t held = 0;;) {
    held += moved(recv(connection, piece + held, PIECE_SIZE - held, MSG_DONTWAIT));
    size_t used = 0;
    for (size_t taken; (taken = take(&server, piece + used, held - used)) > 0;)
      used += taken;
    held -= used;
    memmove(piece, piece + used, held);
    queue_move(&server.outgoing, connection, true);
  }
}

struct link *link_open(const struct work *work) {
  int port;
  bare_start_server(serve, work, bare_listen(&port));
  struct link *link = bare_allocate(sizeof *link);
  *link = (struct link){.work = work,
                        .connection = socket(AF_INET, SOCK_STREAM, 0),
                        .outgoing = queue_make(work),
                        .incoming = queue_make(work)};
  struct sockaddr_in address = {.sin_family = AF_INET,
                                .sin_port = htons((uint16_t)port),
                                .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  bare_require(connect(link->connection, (struct sockaddr *)&address, sizeof address) == 0,
               "connecting");
  send_at_once(link->connection);
  return link;
}

void link_issue(struct link *link, struct request *request) {
  queue_add(&link->outgoing, &request->header, sizeof request->header);
  if (request->header.mode != MODE_PULL)
    queue_add(&link->outgoing, request->values, link->work->size);
  queue_add(&link->incoming, &link->reply, sizeof link->reply);
  if (request->header.mode != MODE_PUSH)
    queue_add(&link->incoming, request->out, link->work->size);
}

void link_await(struct link *link, struct request *request) {
  link->awaited += request->header.mode == MODE_PUSH ? 1 : 2;
  while (link->incoming.done < link->awaited) {
    queue_move(&link->outgoing, link->connection, true);
    queue_move(&link->incoming, link->connection, false);
  }
}

void link_close(struct link *link) {
  bare_stop_server();
  close(link->connection);
  free(link->outgoing.ranges);
  free(link->incoming.ranges);
  free(link);
}
