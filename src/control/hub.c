#include "control/hub.h"

#include "control/listener.h"
#include "control/session.h"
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
#define HUB_DESCRIPTORS 4
#define MOST_REFUSALS_LOGGED 8

enum connection_state {
  CONNECTION_STRANGER,
  CONNECTION_MEMBER,
  CONNECTION_AWAY, /* it has no channel, and its node may yet resume the session */
  CONNECTION_ENDED /* the scheduler has yet to be told */
};

struct connection {
  struct caller caller;
  struct hub *hub;
  enum connection_state state;
  int64_t since;
  int64_t answered_at;
  struct list link;  /* in the hub's list for its state, oldest first */
  struct list dirty; /* in the hub's, while it may have something to send */
  struct channel channel;
  uint32_t watched; /* the epoll events */
  bool has_session;
  struct session session;
};

struct hub {
  const struct settings *settings;
  struct log *log;
  struct scheduler *scheduler;
  const struct security *security;
  int listener, port, poller;
  bool is_paused; /* the listener is not watched until the next tick, since accepting failed */
  int64_t awake;
  unsigned refusals;

  struct list in_state[CONNECTION_ENDED + 1];
  struct list dirty;
  size_t open_count; /* strangers and members */
  size_t open_limit;
};

static struct connection *connection_of(struct caller *caller) {
  return CONTAINER_OF(caller, struct connection, caller);
}

static struct connection *oldest(struct hub *hub, enum connection_state state) {
  struct list *list = &hub->in_state[state];
  return list_empty(list) ? NULL : CONTAINER_OF(list->next, struct connection, link);
}

static bool is_open(const struct connection *connection) {
  return connection->state < CONNECTION_AWAY;
}

static void set_state(struct connection *connection, enum connection_state state) {
  struct hub *hub = connection->hub;
  hub->open_count -= is_open(connection);
  connection->state = state;
  hub->open_count += is_open(connection);
  connection->caller.is_away = state == CONNECTION_AWAY;
  connection->since = hub->awake;
  list_remove(&connection->link);
  list_append(&hub->in_state[state], &connection->link);
}

static void touch(struct connection *connection) {
  if (list_empty(&connection->dirty))
    list_append(&connection->hub->dirty, &connection->dirty);
}

static bool watch(struct connection *connection, int operation, uint32_t events) {
  connection->watched = events;
  struct epoll_event event = {.events = events, .data.ptr = connection};
  return epoll_ctl(connection->hub->poller, operation, connection->channel.descriptor, &event) == 0;
}

static void drop_channel(struct connection *connection) {
  if (connection->channel.state == CHANNEL_CLOSED)
    return;
  (void)channel_flush(&connection->channel);
  (void)watch(connection, EPOLL_CTL_DEL, 0);
  channel_close(&connection->channel);
}

static void end(struct connection *connection) {
  drop_channel(connection);
  set_state(connection, CONNECTION_ENDED);
}

/* ---- The scheduler's calls ---- */

static void hang_up(struct caller *caller) {
  end(connection_of(caller));
}

static void set_member(struct caller *caller, bool is_member) {
  if (is_open(connection_of(caller)))
    set_state(connection_of(caller), is_member ? CONNECTION_MEMBER : CONNECTION_STRANGER);
}

static void send_packet(struct caller *caller, struct packet *packet) {
  struct connection *connection = connection_of(caller);
  struct packet *twin = codec_share(packet);
  if (!twin) {
    end(connection);
    return;
  }
  session_queue(&connection->session, twin);
  touch(connection);
}

static const struct caller_operations operations = {send_packet, set_member, hang_up};

/* ---- Reading ---- */

static struct connection *find_session(struct hub *hub, const struct receipt *receipt) {
  for (size_t state = 0; state < CONNECTION_ENDED; state++)
    LIST_EACH (entry, &hub->in_state[state]) {
      struct connection *connection = CONTAINER_OF(entry, struct connection, link);
      if (connection->has_session &&
          sodium_memcmp(connection->session.ours.session, receipt->session, SESSION_ID_SIZE) == 0)
        return connection;
    }
  return NULL;
}

/* Moves the channel to the connection that has the session, which may not have seen its own end
 * yet. */
static void resume(struct connection *fresh, const struct receipt *receipt) {
  struct connection *connection = find_session(fresh->hub, receipt);
  if (!connection || !session_rewind(&connection->session, receipt)) {
    channel_write(&fresh->channel, FRAME_UNKNOWN_SESSION, NULL, 0);
    return;
  }
  drop_channel(connection);
  connection->channel = fresh->channel;
  fresh->channel = (struct channel){0};
  (void)watch(connection, EPOLL_CTL_MOD, EPOLLIN);
  set_state(connection,
            connection->caller.state == CALLER_MEMBER ? CONNECTION_MEMBER : CONNECTION_STRANGER);
  session_send_receipt(&connection->session, &connection->channel, FRAME_RESUME);
  touch(connection);
}

static void find_peer_host(const struct connection *connection, char host[HOST_CAPACITY]) {
  struct sockaddr_storage from = {0};
  socklen_t size = sizeof from;
  (void)getpeername(connection->channel.descriptor, (struct sockaddr *)&from, &size);
  (void)net_split((struct sockaddr *)&from, host);
}

static void begin_session(struct connection *connection, const struct receipt *receipt) {
  connection->has_session = true;
  memcpy(connection->session.ours.session, receipt->session, SESSION_ID_SIZE);
  struct sockaddr_storage own;
  socklen_t size = sizeof own;
  if (getsockname(connection->channel.descriptor, (struct sockaddr *)&own, &size) == 0)
    (void)net_split((struct sockaddr *)&own, connection->caller.reached_at);
  char peer[HOST_CAPACITY] = "";
  find_peer_host(connection, peer);
  connection->caller.is_on_this_host =
      net_is_loopback(peer) || strcmp(peer, connection->caller.reached_at) == 0;
}

/* False if the connection has no further use. */
static bool on_frame(struct connection *connection, const struct channel_frame *frame) {
  struct session *session = &connection->session;
  struct receipt receipt;
  uint32_t kind = frame->kind;
  if (kind == FRAME_MESSAGE && connection->has_session) {
    session_count(session, &connection->channel, frame->size);
    scheduler_receive(connection->hub->scheduler, &connection->caller, frame->bytes, frame->size);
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

static void tell_of_refusal(struct connection *connection) {
  struct hub *hub = connection->hub;
  char host[HOST_CAPACITY];
  find_peer_host(connection, host);
  const char *file = hub->settings->token_file;
  hub->refusals += hub->refusals <= MOST_REFUSALS_LOGGED;
  log_write(hub->log, hub->refusals > MOST_REFUSALS_LOGGED ? PSLITE_LOG_DEBUG : PSLITE_LOG_WARNING,
            "refused a node at %s: it does not have this job's token%s%s%s", host,
            *file ? ".\n  If it belongs to the job, copy " : "", file,
            *file ? " to its host." : "");
}

static bool may_come_back(const struct connection *connection) {
  enum caller_state state = connection->caller.state;
  return connection->channel.error != ENOMEM &&
         (state == CALLER_MEMBER || state == CALLER_DISMISSED);
}

/* Any bytes count, because the node's receipts may be waiting behind a large message. */
static void answer(struct connection *connection) {
  int64_t awake = connection->hub->awake;
  if (connection->state != CONNECTION_MEMBER || awake - connection->answered_at < ANSWER_INTERVAL)
    return;
  connection->answered_at = awake;
  session_send_receipt(&connection->session, &connection->channel, FRAME_RECEIPT);
}

static void read_connection(struct connection *connection) {
  touch(connection);
  enum channel_event event = CHANNEL_FRAME;
  for (int count = 0; count < FRAMES_PER_TURN && event != CHANNEL_IDLE && is_open(connection);
       count++) {
    struct channel_frame frame;
    event = channel_read(&connection->channel, &frame);
    if (event == CHANNEL_REFUSED)
      tell_of_refusal(connection);
    if (event >= CHANNEL_ENDED && may_come_back(connection)) {
      drop_channel(connection);
      set_state(connection, CONNECTION_AWAY);
    } else if (event >= CHANNEL_ENDED ||
               (event == CHANNEL_FRAME && !on_frame(connection, &frame))) {
      end(connection);
    }
  }
  answer(connection);
}

static bool watch_listener(struct hub *hub, int operation, bool is_paused) {
  struct epoll_event event = {.events = is_paused ? 0 : EPOLLIN};
  hub->is_paused = is_paused;
  return epoll_ctl(hub->poller, operation, hub->listener, &event) == 0;
}

/* Returns 0 or an errno. */
static int accept_connection(struct hub *hub) {
  struct connection *connection = malloc(sizeof *connection);
  if (!connection)
    return ENOMEM;
  *connection =
      (struct connection){.caller.operations = &operations, .hub = hub, .state = CONNECTION_ENDED};
  int number =
      channel_accept(&connection->channel, hub->security, hub->listener, hub->settings->launch_id);
  if (!number && !watch(connection, EPOLL_CTL_ADD, EPOLLIN))
    number = errno;
  if (number) {
    channel_close(&connection->channel);
    free(connection);
    return number;
  }
  list_init(&connection->link);
  list_init(&connection->dirty);
  session_init(&connection->session);
  set_state(connection, CONNECTION_STRANGER);
  touch(connection);
  return 0;
}

/* A listener that can't accept stays readable, so it must rest. */
static void accept_connections(struct hub *hub) {
  int number = 0;
  for (int count = 0; count < FEWEST_SPARE_CONNECTIONS / 2 && !number; count++)
    number = accept_connection(hub);
  if (!number || number == EAGAIN || number == ECONNABORTED || number == EINTR)
    return;
  struct connection *stranger = oldest(hub, CONNECTION_STRANGER);
  if (stranger && !stranger->has_session && stranger->since != hub->awake)
    end(stranger);
  else
    (void)watch_listener(hub, EPOLL_CTL_MOD, true);
}

static void end_overdue(struct hub *hub) {
  for (struct connection *stranger;
       (stranger = oldest(hub, CONNECTION_STRANGER)) &&
       (hub->open_count > hub->open_limit || hub->awake - stranger->since >= GREETING_TIME);)
    end(stranger);
  for (struct connection *away;
       (away = oldest(hub, CONNECTION_AWAY)) && hub->awake - away->since >= RECONNECT_TIME;)
    end(away);
}

void hub_read(struct hub *hub, int64_t awake) {
  if (hub->is_paused && awake != hub->awake)
    (void)watch_listener(hub, EPOLL_CTL_MOD, false);
  hub->awake = awake;
  struct epoll_event events[EVENTS_PER_RUN];
  int count = epoll_wait(hub->poller, events, EVENTS_PER_RUN, 0);
  for (int i = 0; i < count; i++) {
    if (events[i].data.ptr)
      read_connection(events[i].data.ptr);
    else
      accept_connections(hub);
  }
  end_overdue(hub);
}

/* ---- Writing ---- */

static void free_connection(struct connection *connection) {
  list_remove(&connection->link);
  list_remove(&connection->dirty);
  channel_close(&connection->channel);
  session_clear(&connection->session);
  free(connection);
}

void hub_flush(struct hub *hub) {
  for (struct list *entry; (entry = list_pop(&hub->in_state[CONNECTION_ENDED]));) {
    struct connection *ended = CONTAINER_OF(entry, struct connection, link);
    scheduler_closed(hub->scheduler, &ended->caller);
    free_connection(ended);
  }
  for (struct list *entry; (entry = list_pop(&hub->dirty));) {
    struct connection *connection = CONTAINER_OF(entry, struct connection, dirty);
    if (!is_open(connection))
      continue;
    session_flush(&connection->session, &connection->channel);
    uint32_t events =
        channel_poll_events(&connection->channel) & POLLOUT ? EPOLLIN | EPOLLOUT : EPOLLIN;
    if (events != connection->watched)
      (void)watch(connection, EPOLL_CTL_MOD, events);
  }
}

/* ---- Its life ---- */

int hub_descriptor(const struct hub *hub) {
  return hub->poller;
}

int hub_port(const struct hub *hub) {
  return hub->port;
}

static pslite_status reserve_descriptors(struct hub *hub, struct error *error) {
  static const char purpose[] = "the scheduler's connection to each node";
  size_t nodes = (size_t)hub->settings->server_count + (size_t)hub->settings->worker_count;
  size_t own = HUB_DESCRIPTORS + FEWEST_SPARE_CONNECTIONS;
  hub->open_limit = nodes + HUB_SPARE_CONNECTIONS;
  if (net_reserve_descriptors(hub->open_limit + own, purpose, error) == PSLITE_OK)
    return PSLITE_OK;
  hub->open_limit = nodes + FEWEST_SPARE_CONNECTIONS;
  return net_reserve_descriptors(hub->open_limit + own, purpose, error);
}

pslite_status hub_open(const struct control_config *config, const struct security *security,
                       struct scheduler *scheduler, struct hub **result, struct error *error) {
  struct hub *hub = malloc(sizeof *hub);
  if (!hub)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the scheduler's socket");
  *hub = (struct hub){.settings = config->settings,
                      .log = config->log,
                      .scheduler = scheduler,
                      .security = security,
                      .listener = -1,
                      .poller = -1};
  list_init(&hub->dirty);
  for (size_t state = 0; state < COUNT_OF(hub->in_state); state++)
    list_init(&hub->in_state[state]);
  pslite_status status = reserve_descriptors(hub, error);
  if (!status)
    status = listener_open(config, security, &hub->listener, &hub->port, error);
  if (!status && ((hub->poller = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
                  !watch_listener(hub, EPOLL_CTL_ADD, false)))
    status = FAIL_ERRNO(error, errno, "could not set up the scheduler's socket");
  if (status)
    hub_close(hub);
  else
    *result = hub;
  return status;
}

void hub_close(struct hub *hub) {
  if (!hub)
    return;
  if (hub->listener >= 0) {
    /* A child that has just been forked may still hold the socket. */
    (void)shutdown(hub->listener, SHUT_RDWR);
    close(hub->listener);
  }
  for (size_t state = 0; state < COUNT_OF(hub->in_state); state++)
    LIST_EACH (entry, &hub->in_state[state])
      free_connection(CONTAINER_OF(entry, struct connection, link));
  if (hub->poller >= 0)
    close(hub->poller);
  free(hub);
}
