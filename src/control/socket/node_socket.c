#include "control/socket/node_socket.h"

#include <errno.h>
#include <sodium.h>
#include <string.h>

#define RETRY_INTERVAL (50 * MILLISECOND)
#define CONNECT_TIME (3 * SECOND)
#define FRAMES_PER_RUN 256

/* The only function that changes the state. */
static void set_state(struct node_socket *socket, enum node_socket_state state,
                      int64_t awake_time) {
  if (state == NODE_SOCKET_CONNECTING) {
    session_clear(&socket->session);
    socket->others.hosts[0][0] = '\0';
    socket->tried_host = 0;
  }
  if (state != NODE_SOCKET_RESUMING)
    socket->working_host = socket->tried_host;
  else
    socket->was_refused = false;
  /* A resumed session keeps its time, so that its next receipt is not delayed. */
  if (socket->state != NODE_SOCKET_RESUMING)
    socket->since = awake_time;
  socket->state = state;
}

void node_socket_init(struct node_socket *socket, struct client *client,
                      const struct security *security) {
  *socket = (struct node_socket){.client = client, .security = security};
  session_init(&socket->session);
}

void node_socket_close(struct node_socket *socket) {
  channel_close(&socket->channel);
  channel_close(&socket->spare);
  set_state(socket, NODE_SOCKET_CONNECTING, 0);
}

static const struct control_config *config_of(const struct node_socket *socket) {
  return &socket->client->config;
}

static const char *tried_host(const struct node_socket *socket) {
  return socket->tried_host ? socket->others.hosts[socket->tried_host - 1]
                            : config_of(socket)->hosts->scheduler;
}

static void try_next_host(struct node_socket *socket) {
  unsigned next = socket->tried_host;
  socket->tried_host = next < MAX_NAMED_INTERFACES && socket->others.hosts[next][0] ? next + 1 : 0;
}

/* Only a refusal at the address that has been working shows that the scheduler is gone. */
static void note_failed_attempt(struct node_socket *socket, bool was_refused) {
  socket->was_refused = was_refused && socket->tried_host == socket->working_host;
  if (!socket->was_refused)
    try_next_host(socket);
}

static void retry(struct node_socket *socket) {
  channel_close(&socket->channel);
  socket->next_step = clock_now() + RETRY_INTERVAL;
}

static void end_session(struct node_socket *socket) {
  node_socket_close(socket);
  retry(socket);
  client_on_closed(socket->client);
}

static bool is_short_of_resources(int number) {
  return number == EMFILE || number == ENFILE || number == ENOMEM || number == ENOBUFS;
}

static void fail_for(struct node_socket *socket, int number) {
  struct error error = {0};
  error_set_errno(&error, number, "this node could not keep a connection to the scheduler at %s",
                  net_join(config_of(socket)->hosts->scheduler, socket->port).text);
  node_socket_close(socket);
  client_fail(socket->client, PSLITE_SYSTEM, error.text);
}

/* Every second attempt goes to the first of the possible ports, because the scheduler is nearly
 * always there. */
static int choose_port(struct node_socket *socket) {
  const struct settings *settings = config_of(socket)->settings;
  unsigned attempt = socket->attempts++;
  bool is_first = !settings->scheduler_port_may_move || attempt % 2 == 0;
  return settings_scheduler_port(settings,
                                 is_first ? 0 : 1 + attempt / 2 % (SCHEDULER_PORT_CHOICES - 1));
}

static void start_connecting(struct node_socket *socket) {
  if (socket->state == NODE_SOCKET_CONNECTING)
    socket->port = choose_port(socket);
  int number =
      channel_connect(&socket->channel, socket->security, tried_host(socket), socket->port);
  socket->was_refused = false;
  if (number)
    note_failed_attempt(socket, number == ECONNREFUSED);
  if (is_short_of_resources(number))
    fail_for(socket, number);
  else
    socket->next_step = clock_now() + (number ? RETRY_INTERVAL : CONNECT_TIME);
}

/* Closes the current attempt, and schedules the next. The user is told only what was found at the
 * first port. */
static void abandon_attempt(struct node_socket *socket, bool was_refused, const char *reason) {
  note_failed_attempt(socket, was_refused);
  if (socket->state == NODE_SOCKET_CONNECTING &&
      socket->port == config_of(socket)->settings->scheduler_port)
    client_on_connect_failed(socket->client, reason);
  retry(socket);
}

static void on_greeted(struct node_socket *socket) {
  const struct settings *settings = config_of(socket)->settings;
  uint64_t theirs = socket->channel.theirs.launch_id;
  /* The scheduler of another launch is acceptable if the job has a PSLITE_JOB_ID or either side has
   * no launch id, because a job may be made of several launches. It never is if the scheduler's
   * port may move. */
  bool must_match = settings->scheduler_port_may_move ||
                    (theirs && settings->launch_id && !settings_name_job(settings));
  if (must_match && theirs != settings->launch_id)
    abandon_attempt(socket, true, "is that of another launch");
  else
    socket->next_step = clock_now() + GREETING_TIME;
}

static void on_opened(struct node_socket *socket, int64_t awake_time) {
  if (socket->state == NODE_SOCKET_RESUMING) {
    session_send_receipt(&socket->session, &socket->channel, FRAME_RESUME);
    return;
  }
  randombytes_buf(socket->session.ours.session, SESSION_ID_SIZE);
  session_send_receipt(&socket->session, &socket->channel, FRAME_BEGIN);
  set_state(socket, NODE_SOCKET_CONNECTED, awake_time);
  client_on_connected(socket->client, socket->port);
}

static void on_refused(struct node_socket *socket) {
  if (socket->state == NODE_SOCKET_RESUMING && socket->tried_host != socket->working_host) {
    abandon_attempt(socket, true, "is that of another job");
    return;
  }
  if (socket->state != NODE_SOCKET_CONNECTING) {
    end_session(socket);
    return;
  }
  struct error error = {0};
  channel_explain_refusal(&socket->channel, config_of(socket)->settings, &error);
  error_set(&error, "the scheduler at %s refused this node: %s",
            net_join(config_of(socket)->hosts->scheduler, socket->port).text, error.text);
  node_socket_close(socket);
  client_fail(socket->client, PSLITE_REFUSED, error.text);
}

/* Drops the current channel, and continues with the spare one, which may be closed or open. */
static void begin_resuming(struct node_socket *socket, int64_t awake_time) {
  channel_close(&socket->channel);
  socket->channel = socket->spare;
  sodium_memzero(&socket->spare, sizeof socket->spare);
  set_state(socket, NODE_SOCKET_RESUMING, awake_time);
}

static void on_ended(struct node_socket *socket, int64_t awake_time) {
  int number = socket->channel.error;
  if (is_short_of_resources(number)) {
    fail_for(socket, number);
  } else if (socket->state == NODE_SOCKET_CONNECTED) {
    channel_close(&socket->spare);
    socket->tried_host = socket->working_host;
    begin_resuming(socket, awake_time);
    socket->next_step = 0;
  } else if (number && number != ECONNRESET && number != EPIPE) {
    abandon_attempt(socket, number == ECONNREFUSED, "does not answer");
  } else {
    /* A proxy in front of a closed port accepts the connection, and then ends it. */
    abandon_attempt(socket, socket->channel.state == CHANNEL_GREETING,
                    "does not answer as one; another program may have its port");
  }
}

static bool take_other_hosts(struct node_socket *socket, const struct channel_frame *frame) {
  if (frame->size != sizeof socket->others)
    return false;
  memcpy(&socket->others, frame->bytes, frame->size);
  for (size_t i = 0; i < MAX_NAMED_INTERFACES; i++)
    socket->others.hosts[i][HOST_CAPACITY - 1] = '\0';
  return true;
}

/* Returns false if the session cannot continue. */
static bool on_frame(struct node_socket *socket, const struct channel_frame *frame,
                     int64_t awake_time) {
  struct receipt receipt;
  uint32_t kind = frame->kind;
  if (kind == FRAME_MESSAGE && socket->state == NODE_SOCKET_CONNECTED) {
    session_count(&socket->session, &socket->channel, frame->size);
    return client_on_message(socket->client, frame->bytes, frame->size);
  }
  if (kind == FRAME_OTHER_HOSTS)
    return take_other_hosts(socket, frame);
  if (!session_read_receipt(frame, &receipt))
    return false;
  if (kind == FRAME_RECEIPT && socket->state == NODE_SOCKET_CONNECTED)
    return session_confirm(&socket->session, &receipt);
  if (kind != FRAME_RESUME || !session_rewind(&socket->session, &receipt))
    return false;
  set_state(socket, NODE_SOCKET_CONNECTED, awake_time);
  log_write(config_of(socket)->log, PSLITE_LOG_INFO,
            "the connection to the scheduler broke, and has been made again at %s",
            tried_host(socket));
  return true;
}

/* Returns false if nothing has arrived. */
static bool read_event(struct node_socket *socket, int64_t awake_time) {
  struct channel_frame frame;
  size_t arrived = socket->channel.arrived;
  enum channel_event event = channel_read(&socket->channel, &frame);
  if (event != CHANNEL_IDLE || socket->channel.arrived != arrived)
    socket->heard_at = awake_time;
  if (event == CHANNEL_GREETED)
    on_greeted(socket);
  else if (event == CHANNEL_OPENED)
    on_opened(socket, awake_time);
  else if (event == CHANNEL_FRAME && !on_frame(socket, &frame, awake_time))
    end_session(socket);
  else if (event == CHANNEL_REFUSED)
    on_refused(socket);
  else if (event == CHANNEL_FOREIGN && socket->state != NODE_SOCKET_CONNECTED)
    abandon_attempt(socket, true,
                    "does not answer as one; another program or release may have its port");
  else if (event == CHANNEL_ENDED || event == CHANNEL_FOREIGN)
    on_ended(socket, awake_time);
  return event != CHANNEL_IDLE;
}

static bool has_channel(const struct node_socket *socket) {
  return socket->channel.state != CHANNEL_CLOSED;
}

static enum client_phase flush(struct node_socket *socket, int64_t awake_time) {
  struct list outbox;
  enum client_phase phase = client_take_outbox(socket->client, &outbox);
  for (struct packet *packet; (packet = codec_pop(&outbox));)
    session_queue(&socket->session, packet);
  if (socket->state == NODE_SOCKET_CONNECTING)
    session_clear(&socket->session);
  if (socket->state == NODE_SOCKET_CONNECTED && awake_time - socket->since >= RECEIPT_INTERVAL) {
    socket->since = awake_time;
    session_send_receipt(&socket->session, &socket->channel, FRAME_RECEIPT);
  }
  if (socket->state == NODE_SOCKET_CONNECTED)
    session_flush(&socket->session, &socket->channel);
  else if (has_channel(socket))
    (void)channel_flush(&socket->channel);
  return phase;
}

/* Advances the spare connection. The silent connection stays open until the spare one is, because a
 * scheduler that was only frozen would take a closed connection for this node's death. */
static void open_spare(struct node_socket *socket, int64_t awake_time) {
  struct channel *spare = &socket->spare;
  if (clock_now() >= socket->next_step) {
    channel_close(spare);
    try_next_host(socket);
    int number = channel_connect(spare, socket->security, tried_host(socket), socket->port);
    socket->next_step = clock_now() + (number ? RETRY_INTERVAL : CONNECT_TIME);
  }
  if (spare->state == CHANNEL_CLOSED)
    return;
  struct channel_frame none;
  enum channel_event event = channel_read(spare, &none);
  if (event == CHANNEL_GREETED)
    event = channel_read(spare, &none);
  if (event == CHANNEL_IDLE) {
    (void)channel_flush(spare);
  } else if (event == CHANNEL_OPENED) {
    begin_resuming(socket, awake_time);
    on_opened(socket, awake_time);
    socket->next_step = clock_now() + GREETING_TIME;
  } else {
    channel_close(spare);
  }
}

/* Nothing polls the spare channel, so this returns the time at which to check it again. */
static int64_t watch_silence(struct node_socket *socket, int64_t awake_time) {
  if (awake_time - socket->heard_at >= SILENCE_TIME) {
    open_spare(socket, awake_time);
    return clock_now() + RETRY_INTERVAL;
  }
  if (socket->spare.state != CHANNEL_CLOSED)
    channel_close(&socket->spare);
  socket->tried_host = socket->working_host;
  socket->next_step = 0;
  return NEVER;
}

/* Whether to give up resuming the session. If the scheduler's host does not answer at all, an
 * admitted client keeps trying until its peer timeout. */
static bool should_stop_resuming(const struct node_socket *socket, enum client_phase phase,
                                 int64_t awake_time) {
  return socket->state == NODE_SOCKET_RESUMING && awake_time - socket->since >= RECONNECT_TIME &&
         (socket->was_refused || phase == CLIENT_JOINING);
}

int64_t node_socket_run(struct node_socket *socket, int64_t awake_time) {
  for (int count = 0;
       count < FRAMES_PER_RUN && has_channel(socket) && read_event(socket, awake_time);)
    count++;
  enum client_phase phase = flush(socket, awake_time);
  if (should_stop_resuming(socket, phase, awake_time)) {
    end_session(socket);
    phase = flush(socket, awake_time);
  }
  if (phase >= CLIENT_ENDED ||
      (socket->state == NODE_SOCKET_CONNECTING && !client_wants_session(socket->client))) {
    node_socket_close(socket);
    return NEVER;
  }
  if (socket->state == NODE_SOCKET_CONNECTED)
    return watch_silence(socket, awake_time);
  if (clock_now() >= socket->next_step && has_channel(socket))
    abandon_attempt(socket, false, "does not answer");
  else if (clock_now() >= socket->next_step)
    start_connecting(socket);
  return socket->next_step;
}

struct pollfd node_socket_poll_item(const struct node_socket *socket) {
  return (struct pollfd){.fd = has_channel(socket) ? socket->channel.descriptor : -1,
                         .events = channel_poll_events(&socket->channel)};
}
