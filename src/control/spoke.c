#include "control/spoke.h"

#include <errno.h>

/* ZeroMQ waits between once and twice this long before it tries a closed port again. */
#define RECONNECT_MILLISECONDS 50
#define CONNECT_MILLISECONDS 3000
#define GOODBYE_MILLISECONDS 200
#define RETRY_INTERVAL (100 * MILLISECOND)
#define MESSAGES_PER_RUN 256
/* A scheduler that is shedding strangers may hang up on a good handshake, but hardly so often. */
#define HANDSHAKES_TO_BLAME_TOKEN 4

static pslite_status start_connecting(struct spoke *spoke) {
  const struct control_config *config = &spoke->client->config;
  const char *host = config->hosts->scheduler;
  int port = config->settings->scheduler_port;
  pslite_status status = control_channel_open(
      &spoke->channel, spoke->context, ZMQ_DEALER,
      ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED, host, MAX_SIZE_TO_NODE);
  if (status)
    return status;
  void *socket = spoke->channel.socket;
  if (control_socket_set(socket, ZMQ_RECONNECT_IVL, RECONNECT_MILLISECONDS) &&
      control_socket_set(socket, ZMQ_CONNECT_TIMEOUT, CONNECT_MILLISECONDS) &&
      security_guard_node(spoke->security, socket) &&
      zmq_connect(socket, control_channel_endpoint(host, port).text) == 0)
    return PSLITE_OK;
  return FAIL_ERRNO(errno, "could not connect to the scheduler at %s", net_join(host, port).text);
}

static void disconnect(struct spoke *spoke, int linger) {
  control_channel_close(&spoke->channel, linger);
  spoke->is_connected = false;
  spoke->retry_at = clock_now() + RETRY_INTERVAL;
}

void spoke_close(struct spoke *spoke) {
  disconnect(spoke, spoke->is_connected ? GOODBYE_MILLISECONDS : 0);
}

/* What is wrong with the token, or NULL if the handshake may have failed for another reason. */
static const char *blame_token(struct spoke *spoke, enum mechanism mechanism) {
  bool has_token = spoke->security->has_token;
  if (mechanism == MECHANISM_CURVE && !has_token)
    return "the job needs a token, and this node has none";
  if (mechanism == MECHANISM_OPEN && has_token)
    return "this node has a token, and the scheduler has none";
  spoke->failed_handshakes = mechanism == MECHANISM_CURVE ? spoke->failed_handshakes + 1 : 0;
  return spoke->failed_handshakes >= HANDSHAKES_TO_BLAME_TOKEN
             ? "its token is not the job's, so it may be left over from another job"
             : NULL;
}

static void on_failed_handshake(struct spoke *spoke) {
  const struct control_config *config = &spoke->client->config;
  const char *host = config->hosts->scheduler;
  int port = config->settings->scheduler_port;
  const char *fault = blame_token(spoke, security_ask_mechanism(host, port));
  if (fault)
    client_fail(spoke->client, FAIL(PSLITE_REFUSED,
                                    "the scheduler at %s refused this node: %s.\n"
                                    "  Give every node the same PSLITE_TOKEN or PSLITE_TOKEN_FILE.",
                                    net_join(host, port).text, fault));
  else
    client_on_closed(spoke->client);
}

/* Returns false if there was no message. */
static bool read_message(struct spoke *spoke) {
  if (!spoke->channel.socket)
    return false;
  zmq_msg_t frame;
  zmq_msg_init(&frame);
  bool found = zmq_msg_recv(&frame, spoke->channel.socket, ZMQ_DONTWAIT) >= 0;
  if (found) {
    control_socket_skip_frames(spoke->channel.socket);
    if (!client_on_message(spoke->client, zmq_msg_data(&frame), zmq_msg_size(&frame))) {
      disconnect(spoke, 0);
      client_on_closed(spoke->client);
    }
  }
  zmq_msg_close(&frame);
  return found;
}

/* ZeroMQ would connect again by itself, and hide that messages were lost in between. */
static void on_disconnected(struct spoke *spoke) {
  bool was_connected = spoke->is_connected;
  while (read_message(spoke))
    continue;
  disconnect(spoke, 0);
  if (was_connected)
    client_on_closed(spoke->client);
  else
    on_failed_handshake(spoke);
}

static void read_events(struct spoke *spoke) {
  struct channel_event event;
  while (spoke->channel.socket && control_channel_next_event(&spoke->channel, &event)) {
    if (event.kind == ZMQ_EVENT_DISCONNECTED) {
      on_disconnected(spoke);
    } else if (event.kind == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
      spoke->is_connected = true;
      spoke->failed_handshakes = 0;
      client_on_connected(spoke->client);
    }
  }
}

/* A send fails only on a connection that is closing, which the monitor reports. */
static enum client_phase flush(struct spoke *spoke) {
  struct list outbox;
  enum client_phase phase = client_take_outbox(spoke->client, &outbox);
  for (struct packet *packet; (packet = codec_pop(&outbox)); codec_free(packet))
    if (spoke->is_connected)
      zmq_msg_send(&packet->frame, spoke->channel.socket, ZMQ_DONTWAIT);
  return phase;
}

int64_t spoke_run(struct spoke *spoke) {
  for (int count = 0; count < MESSAGES_PER_RUN && read_message(spoke);)
    count++;
  read_events(spoke);
  enum client_phase phase = flush(spoke);
  if (phase == CLIENT_ENDED)
    spoke_close(spoke);
  if (phase != CLIENT_KNOCKING || spoke->channel.socket)
    return NEVER;
  if (clock_now() < spoke->retry_at)
    return spoke->retry_at;
  pslite_status status = start_connecting(spoke);
  if (status)
    client_fail(spoke->client, status);
  return NEVER;
}

int spoke_poll_items(const struct spoke *spoke, zmq_pollitem_t items[SPOKE_POLL_ITEMS]) {
  if (!spoke->channel.socket)
    return 0;
  items[0] = (zmq_pollitem_t){.socket = spoke->channel.socket, .events = ZMQ_POLLIN};
  items[1] = (zmq_pollitem_t){.socket = spoke->channel.monitor, .events = ZMQ_POLLIN};
  return SPOKE_POLL_ITEMS;
}
