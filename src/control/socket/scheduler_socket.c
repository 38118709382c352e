#include "control/socket/scheduler_socket.h"

#include "control/socket/listener.h"
#include "control/socket/session.h"
#include "net/local.h"

#include <errno.h>
#include <poll.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define EVENTS_PER_RUN 64
#define FRAMES_PER_TURN 32
#define FEWEST_SPARE_CONNECTIONS 8
#define OWN_DESCRIPTORS 4
#define MOST_REFUSALS_LOGGED 8

enum tcp_state {
  TCP_STATE_OUTSIDER, /* it is open, and does not belong to a member */
  TCP_STATE_MEMBER,
  TCP_STATE_DISCONNECTED, /* it has no channel, but its node may still resume the session */
  TCP_STATE_ENDED         /* the scheduler has not been told yet */
};

struct tcp_connection {
  struct connection base;
  struct scheduler_socket *socket;
  enum tcp_state state;
  int64_t since;
  int64_t answered_at;
  struct list link;  /* in the socket's list for its state, oldest first */
  struct list dirty; /* in the socket's list while it may have something to send */
  struct channel channel;
  uint32_t watched; /* the epoll events */
  bool has_session;
  struct session session;
};

struct scheduler_socket {
  const struct settings *settings;
  struct log *log;
  struct scheduler *scheduler;
  const struct security *security;
  struct listener listener;
  int poller;
  bool is_paused; /* Accepting has failed, so the listener is not watched until the next tick. */
  int64_t awake_time;
  unsigned refusals;

  struct list in_state[TCP_STATE_ENDED + 1];
  struct list dirty;
  size_t open_count; /* outsiders and members */
  size_t open_limit;
};

static struct tcp_connection *connection_of(struct connection *base) {
  return CONTAINER_OF(base, struct tcp_connection, base);
}

static struct tcp_connection *oldest(struct scheduler_socket *socket, enum tcp_state state) {
  struct list *list = &socket->in_state[state];
  return list_empty(list) ? NULL : CONTAINER_OF(list->next, struct tcp_connection, link);
}

static bool is_open(const struct tcp_connection *connection) {
  return connection->state < TCP_STATE_DISCONNECTED;
}

static void set_state(struct tcp_connection *connection, enum tcp_state state) {
  struct scheduler_socket *socket = connection->socket;
  socket->open_count -= is_open(connection);
  connection->state = state;
  socket->open_count += is_open(connection);
  connection->base.is_disconnected = state == TCP_STATE_DISCONNECTED;
  connection->since = socket->awake_time;
  list_remove(&connection->link);
  list_append(&socket->in_state[state], &connection->link);
}

static void mark_dirty(struct tcp_connection *connection) {
  if (list_empty(&connection->dirty))
    list_append(&connection->socket->dirty, &connection->dirty);
}

static bool watch_events(struct tcp_connection *connection, int operation, uint32_t events) {
  connection->watched = events;
  struct epoll_event event = {.events = events, .data.ptr = connection};
  return epoll_ctl(connection->socket->poller, operation, connection->channel.descriptor, &event) ==
         0;
}

static void drop_channel(struct tcp_connection *connection) {
  if (connection->channel.state == CHANNEL_CLOSED)
    return;
  (void)channel_flush(&connection->channel);
  (void)watch_events(connection, EPOLL_CTL_DEL, 0);
  channel_close(&connection->channel);
}

static void end(struct tcp_connection *connection) {
  drop_channel(connection);
  set_state(connection, TCP_STATE_ENDED);
}

/* ---- What the scheduler calls ---- */

static void disconnect(struct connection *base) {
  end(connection_of(base));
}

static void set_member(struct connection *base, bool is_member) {
  struct tcp_connection *connection = connection_of(base);
  if (!is_open(connection))
    return;
  set_state(connection, is_member ? TCP_STATE_MEMBER : TCP_STATE_OUTSIDER);
  const struct other_hosts *others = &connection->socket->listener.others;
  if (is_member && others->hosts[0][0]) {
    channel_write(&connection->channel, FRAME_OTHER_HOSTS, others, sizeof *others);
    mark_dirty(connection);
  }
}

static void send_packet(struct connection *base, struct packet *packet) {
  struct tcp_connection *connection = connection_of(base);
  struct packet *copy = codec_share(packet);
  if (!copy) {
    end(connection);
    return;
  }
  session_queue(&connection->session, copy);
  mark_dirty(connection);
}

static const struct connection_operations operations = {send_packet, set_member, disconnect};

/* ---- Reading ---- */

static struct tcp_connection *find_session(struct scheduler_socket *socket,
                                           const struct receipt *receipt) {
  for (size_t state = 0; state < TCP_STATE_ENDED; state++)
    LIST_EACH (entry, &socket->in_state[state]) {
      struct tcp_connection *connection = CONTAINER_OF(entry, struct tcp_connection, link);
      if (connection->has_session &&
          sodium_memcmp(connection->session.ours.session, receipt->session, SESSION_ID_SIZE) == 0)
        return connection;
    }
  return NULL;
}

/* Moves the channel of a fresh connection to the connection that has the session. That connection
 * may not have noticed yet that its old channel has ended. */
static void resume(struct tcp_connection *fresh, const struct receipt *receipt) {
  struct tcp_connection *connection = find_session(fresh->socket, receipt);
  if (!connection || !session_rewind(&connection->session, receipt)) {
    channel_write(&fresh->channel, FRAME_UNKNOWN_SESSION, NULL, 0);
    return;
  }
  drop_channel(connection);
  connection->channel = fresh->channel;
  fresh->channel = (struct channel){0};
  (void)watch_events(connection, EPOLL_CTL_MOD, EPOLLIN);
  set_state(connection, TCP_STATE_OUTSIDER);
  session_send_receipt(&connection->session, &connection->channel, FRAME_RESUME);
  set_member(&connection->base, connection_may_last(&connection->base));
  mark_dirty(connection);
}

static void find_peer_host(const struct tcp_connection *connection, char host[HOST_CAPACITY]) {
  struct sockaddr_storage from = {0};
  socklen_t size = sizeof from;
  (void)getpeername(connection->channel.descriptor, (struct sockaddr *)&from, &size);
  (void)net_split((struct sockaddr *)&from, host);
}

static void begin_session(struct tcp_connection *connection, const struct receipt *receipt) {
  connection->has_session = true;
  memcpy(connection->session.ours.session, receipt->session, SESSION_ID_SIZE);
  struct sockaddr_storage own;
  socklen_t size = sizeof own;
  if (getsockname(connection->channel.descriptor, (struct sockaddr *)&own, &size) == 0)
    (void)net_split((struct sockaddr *)&own, connection->base.reached_at);
  char peer[HOST_CAPACITY] = "";
  find_peer_host(connection, peer);
  connection->base.is_on_this_host =
      net_is_loopback(peer) || strcmp(peer, connection->base.reached_at) == 0;
}

/* Returns false if the connection should be closed. */
static bool on_frame(struct tcp_connection *connection, const struct channel_frame *frame) {
  struct session *session = &connection->session;
  struct receipt receipt;
  uint32_t kind = frame->kind;
  if (kind == FRAME_MESSAGE && connection->has_session) {
    session_count(session, &connection->channel, frame->size);
    scheduler_receive(connection->socket->scheduler, &connection->base, frame->bytes, frame->size);
    return true;
  }
  if (!session_read_receipt(frame, &receipt))
    return false;
  if (kind == FRAME_RECEIPT && connection->has_session) {
    if (session->unconfirmed_bytes)
      session_send_receipt(session, &connection->channel, FRAME_RECEIPT);
    return session_confirm(session, &receipt);
  }
  if (kind == FRAME_BEGIN && !connection->has_session) {
    begin_session(connection, &receipt);
    return true;
  }
  if (kind == FRAME_RESUME && !connection->has_session)
    resume(connection, &receipt);
  return false;
}

static void log_refusal(struct tcp_connection *connection) {
  struct scheduler_socket *socket = connection->socket;
  char host[HOST_CAPACITY];
  find_peer_host(connection, host);
  const char *file = socket->settings->token_file;
  socket->refusals += socket->refusals <= MOST_REFUSALS_LOGGED;
  log_write(
      socket->log, socket->refusals > MOST_REFUSALS_LOGGED ? PSLITE_LOG_DEBUG : PSLITE_LOG_WARNING,
      "refused a node at %s: it does not have this job's token%s%s%s", host,
      *file ? ".\n  If it belongs to the job, copy " : "", file, *file ? " to its host." : "");
}

static bool may_resume(const struct tcp_connection *connection) {
  return connection->channel.error != ENOMEM &&
         (connection_may_last(&connection->base) || connection->base.state == CONNECTION_DISMISSED);
}

/* Any bytes from the node lead to a receipt, not only its receipts, because those may be queued
 * behind a large message. */
static void send_receipt_if_due(struct tcp_connection *connection) {
  int64_t awake_time = connection->socket->awake_time;
  if (connection->state != TCP_STATE_MEMBER ||
      awake_time - connection->answered_at < ANSWER_INTERVAL)
    return;
  connection->answered_at = awake_time;
  session_send_receipt(&connection->session, &connection->channel, FRAME_RECEIPT);
}

static void read_connection(struct tcp_connection *connection) {
  mark_dirty(connection);
  enum channel_event event = CHANNEL_FRAME;
  for (int count = 0; count < FRAMES_PER_TURN && event != CHANNEL_IDLE && is_open(connection);
       count++) {
    struct channel_frame frame;
    event = channel_read(&connection->channel, &frame);
    if (event == CHANNEL_REFUSED)
      log_refusal(connection);
    if (event >= CHANNEL_ENDED && may_resume(connection)) {
      drop_channel(connection);
      set_state(connection, TCP_STATE_DISCONNECTED);
    } else if (event >= CHANNEL_ENDED ||
               (event == CHANNEL_FRAME && !on_frame(connection, &frame))) {
      end(connection);
    }
  }
  send_receipt_if_due(connection);
}

static bool watch_listener(struct scheduler_socket *socket, int operation, bool is_paused) {
  struct epoll_event event = {.events = is_paused ? 0 : EPOLLIN};
  socket->is_paused = is_paused;
  bool is_watched = true;
  for (unsigned i = 0; i < socket->listener.count; i++)
    is_watched &=
        epoll_ctl(socket->poller, operation, socket->listener.descriptors[i], &event) == 0;
  return is_watched;
}

/* Returns 0 or an errno. */
static int accept_connection(struct scheduler_socket *socket, int listener) {
  struct tcp_connection *connection = malloc(sizeof *connection);
  if (!connection)
    return ENOMEM;
  *connection = (struct tcp_connection){
      .base.operations = &operations, .socket = socket, .state = TCP_STATE_ENDED};
  int number =
      channel_accept(&connection->channel, socket->security, listener, socket->settings->launch_id);
  if (!number && !watch_events(connection, EPOLL_CTL_ADD, EPOLLIN))
    number = errno;
  if (number) {
    channel_close(&connection->channel);
    free(connection);
    return number;
  }
  list_init(&connection->link);
  list_init(&connection->dirty);
  session_init(&connection->session);
  set_state(connection, TCP_STATE_OUTSIDER);
  mark_dirty(connection);
  return 0;
}

/* A listener stays readable when accepting fails, for example for lack of descriptors. To avoid
 * spinning, this then closes an idle outsider or pauses the listener. */
static void accept_connections(struct scheduler_socket *socket, int listener) {
  int number = 0;
  for (int count = 0; count < FEWEST_SPARE_CONNECTIONS / 2 && !number; count++)
    number = accept_connection(socket, listener);
  if (!number || number == EAGAIN || number == ECONNABORTED || number == EINTR)
    return;
  struct tcp_connection *outsider = oldest(socket, TCP_STATE_OUTSIDER);
  if (outsider && !outsider->has_session && outsider->since != socket->awake_time)
    end(outsider);
  else
    (void)watch_listener(socket, EPOLL_CTL_MOD, true);
}

static void end_overdue(struct scheduler_socket *socket) {
  size_t limit = socket->open_limit + scheduler_later_node_count(socket->scheduler);
  for (struct tcp_connection *outsider;
       (outsider = oldest(socket, TCP_STATE_OUTSIDER)) &&
       (socket->open_count > limit || socket->awake_time - outsider->since >= GREETING_TIME);)
    end(outsider);
  for (struct tcp_connection *disconnected;
       (disconnected = oldest(socket, TCP_STATE_DISCONNECTED)) &&
       socket->awake_time - disconnected->since >= RECONNECT_TIME;)
    end(disconnected);
}

void scheduler_socket_read(struct scheduler_socket *socket, int64_t awake_time) {
  if (socket->is_paused && awake_time != socket->awake_time)
    (void)watch_listener(socket, EPOLL_CTL_MOD, false);
  socket->awake_time = awake_time;
  struct epoll_event events[EVENTS_PER_RUN];
  int count = epoll_wait(socket->poller, events, EVENTS_PER_RUN, 0);
  for (int i = 0; i < count; i++) {
    if (events[i].data.ptr)
      read_connection(events[i].data.ptr);
    else
      for (unsigned j = 0; j < socket->listener.count; j++)
        accept_connections(socket, socket->listener.descriptors[j]);
  }
  end_overdue(socket);
}

/* ---- Writing ---- */

static void free_connection(struct tcp_connection *connection) {
  list_remove(&connection->link);
  list_remove(&connection->dirty);
  channel_close(&connection->channel);
  session_clear(&connection->session);
  free(connection);
}

void scheduler_socket_flush(struct scheduler_socket *socket) {
  for (struct list *entry; (entry = list_pop(&socket->in_state[TCP_STATE_ENDED]));) {
    struct tcp_connection *ended = CONTAINER_OF(entry, struct tcp_connection, link);
    scheduler_closed(socket->scheduler, &ended->base);
    free_connection(ended);
  }
  for (struct list *entry; (entry = list_pop(&socket->dirty));) {
    struct tcp_connection *connection = CONTAINER_OF(entry, struct tcp_connection, dirty);
    if (!is_open(connection))
      continue;
    session_flush(&connection->session, &connection->channel);
    uint32_t events =
        channel_poll_events(&connection->channel) & POLLOUT ? EPOLLIN | EPOLLOUT : EPOLLIN;
    if (events != connection->watched)
      (void)watch_events(connection, EPOLL_CTL_MOD, events);
  }
}

/* ---- Opening and closing ---- */

int scheduler_socket_descriptor(const struct scheduler_socket *socket) {
  return socket->poller;
}

int scheduler_socket_port(const struct scheduler_socket *socket) {
  return socket->listener.port;
}

static pslite_status reserve_descriptors(struct scheduler_socket *socket, struct error *error) {
  static const char purpose[] = "the scheduler's connection to each node";
  size_t nodes = (size_t)socket->settings->server_count + (size_t)socket->settings->worker_count;
  size_t own = OWN_DESCRIPTORS + FEWEST_SPARE_CONNECTIONS;
  socket->open_limit = nodes + SPARE_CONNECTIONS;
  struct error ignored = {0};
  if (net_reserve_descriptors(socket->open_limit + own, purpose, &ignored) == PSLITE_OK)
    return PSLITE_OK;
  socket->open_limit = nodes + FEWEST_SPARE_CONNECTIONS;
  return net_reserve_descriptors(socket->open_limit + own, purpose, error);
}

pslite_status scheduler_socket_open(const struct control_config *config,
                                    const struct security *security, struct scheduler *scheduler,
                                    struct scheduler_socket **result, struct error *error) {
  struct scheduler_socket *socket = malloc(sizeof *socket);
  if (!socket)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the scheduler's socket");
  *socket = (struct scheduler_socket){.settings = config->settings,
                                      .log = config->log,
                                      .scheduler = scheduler,
                                      .security = security,
                                      .poller = -1};
  list_init(&socket->dirty);
  for (size_t state = 0; state < COUNT_OF(socket->in_state); state++)
    list_init(&socket->in_state[state]);
  pslite_status status = reserve_descriptors(socket, error);
  if (!status)
    status = listener_open(config, security, &socket->listener, error);
  if (!status && ((socket->poller = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
                  !watch_listener(socket, EPOLL_CTL_ADD, false)))
    status = FAIL_ERRNO(error, errno, "could not set up the scheduler's socket");
  if (status)
    scheduler_socket_close(socket);
  else
    *result = socket;
  return status;
}

void scheduler_socket_close(struct scheduler_socket *socket) {
  if (!socket)
    return;
  listener_close(&socket->listener);
  for (size_t state = 0; state < COUNT_OF(socket->in_state); state++)
    LIST_EACH (entry, &socket->in_state[state])
      free_connection(CONTAINER_OF(entry, struct tcp_connection, link));
  if (socket->poller >= 0)
    close(socket->poller);
  free(socket);
}
