#include "control/spoke.h"

#include <errno.h>
#include <sodium.h>

#define RETRY_INTERVAL (50 * MILLISECOND)
#define CONNECT_TIME (3 * SECOND)
#define FRAMES_PER_RUN 256

void spoke_init(struct spoke *spoke, struct client *client, const struct security *security) {
  *spoke = (struct spoke){.client = client, .security = security};
  session_init(&spoke->session);
}

void spoke_close(struct spoke *spoke) {
  channel_close(&spoke->channel);
  channel_close(&spoke->spare);
  session_clear(&spoke->session);
  spoke->state = SPOKE_SEEKING;
}

static const struct control_config *config_of(const struct spoke *spoke) {
  return &spoke->client->config;
}

static void retry(struct spoke *spoke) {
  channel_close(&spoke->channel);
  spoke->next_step = clock_now() + RETRY_INTERVAL;
}

static void end_session(struct spoke *spoke) {
  spoke_close(spoke);
  retry(spoke);
  client_on_closed(spoke->client);
}

static bool is_short_of_resources(int number) {
  return number == EMFILE || number == ENFILE || number == ENOMEM || number == ENOBUFS;
}

static void fail_for(struct spoke *spoke, int number) {
  error_set_errno(&thread_error, number,
                  "this node could not keep a connection to the scheduler at %s",
                  net_join(config_of(spoke)->hosts->scheduler, spoke->port).text);
  spoke_close(spoke);
  client_fail(spoke->client, PSLITE_SYSTEM);
}

/* Every second attempt is for the first port, where the scheduler nearly always is. */
static int choose_port(struct spoke *spoke) {
  const struct settings *settings = config_of(spoke)->settings;
  unsigned attempt = spoke->attempts++;
  bool is_first = !settings->scheduler_port_may_move || attempt % 2 == 0;
  return settings_scheduler_port(settings,
                                 is_first ? 0 : 1 + attempt / 2 % (SCHEDULER_PORT_CHOICES - 1));
}

static void start_connecting(struct spoke *spoke) {
  if (spoke->state == SPOKE_SEEKING)
    spoke->port = choose_port(spoke);
  int number = channel_connect(&spoke->channel, spoke->security, config_of(spoke)->hosts->scheduler,
                               spoke->port);
  spoke->is_turned_away = number == ECONNREFUSED;
  if (is_short_of_resources(number))
    fail_for(spoke, number);
  else
    spoke->next_step = clock_now() + (number ? RETRY_INTERVAL : CONNECT_TIME);
}

/* Only what is at the first port is worth telling of. */
static void pass_over(struct spoke *spoke, bool is_turned_away, const char *reason) {
  spoke->is_turned_away = is_turned_away;
  if (spoke->state == SPOKE_SEEKING && spoke->port == config_of(spoke)->settings->scheduler_port)
    client_on_absence(spoke->client, reason);
  retry(spoke);
}

static void on_greeted(struct spoke *spoke) {
  const struct settings *settings = config_of(spoke)->settings;
  uint64_t theirs = spoke->channel.theirs.launch_id;
  /* Separate launches may make up a job that has been given an id, or a scheduler of its own. */
  bool must_match = settings->scheduler_port_may_move ||
                    (theirs && settings->launch_id && !settings_name_job(settings));
  if (must_match && theirs != settings->launch_id)
    pass_over(spoke, true, "is that of another launch");
  else
    spoke->next_step = clock_now() + GREETING_TIME;
}

static void on_opened(struct spoke *spoke, int64_t awake) {
  if (spoke->state == SPOKE_RESUMING) {
    session_send_receipt(&spoke->session, &spoke->channel, FRAME_RESUME);
    return;
  }
  randombytes_buf(spoke->session.ours.session, SESSION_ID_SIZE);
  session_send_receipt(&spoke->session, &spoke->channel, FRAME_BEGIN);
  spoke->state = SPOKE_CONNECTED;
  spoke->since = awake;
  client_on_connected(spoke->client, spoke->port);
}

static void on_refused(struct spoke *spoke) {
  if (spoke->state != SPOKE_SEEKING) {
    end_session(spoke);
    return;
  }
  channel_explain_refusal(&spoke->channel, config_of(spoke)->settings);
  error_set(&thread_error, "the scheduler at %s refused this node: %s",
            net_join(config_of(spoke)->hosts->scheduler, spoke->port).text, pslite_last_error());
  spoke_close(spoke);
  client_fail(spoke->client, PSLITE_REFUSED);
}

/* Goes on with the spare channel, which is closed or open. */
static void begin_resuming(struct spoke *spoke, int64_t awake) {
  channel_close(&spoke->channel);
  spoke->channel = spoke->spare;
  sodium_memzero(&spoke->spare, sizeof spoke->spare);
  spoke->state = SPOKE_RESUMING;
  spoke->since = awake;
  spoke->is_turned_away = false;
}

static void on_ended(struct spoke *spoke, int64_t awake) {
  int number = spoke->channel.error;
  if (is_short_of_resources(number)) {
    fail_for(spoke, number);
  } else if (spoke->state == SPOKE_CONNECTED) {
    channel_close(&spoke->spare);
    begin_resuming(spoke, awake);
    spoke->next_step = 0;
  } else if (number && number != ECONNRESET && number != EPIPE) {
    pass_over(spoke, number == ECONNREFUSED, "does not answer");
  } else {
    /* A proxy in front of a closed port accepts the connection, and then ends it. */
    pass_over(spoke, spoke->channel.state == CHANNEL_GREETING,
              "does not answer as one; another program may have its port");
  }
}

/* False if the session can't go on. */
static bool on_frame(struct spoke *spoke, const struct channel_frame *frame) {
  struct receipt receipt;
  uint32_t kind = frame->kind;
  if (kind == FRAME_MESSAGE && spoke->state == SPOKE_CONNECTED) {
    session_count(&spoke->session, &spoke->channel, frame->size);
    return client_on_message(spoke->client, frame->bytes, frame->size);
  }
  if (!session_read_receipt(frame, &receipt))
    return false;
  if (kind == FRAME_RECEIPT && spoke->state == SPOKE_CONNECTED)
    return session_confirm(&spoke->session, &receipt);
  if (kind != FRAME_RESUME || !session_rewind(&spoke->session, &receipt))
    return false;
  spoke->state = SPOKE_CONNECTED;
  log_write(config_of(spoke)->log, PSLITE_LOG_INFO,
            "the connection to the scheduler broke, and has been made again");
  return true;
}

/* Returns false if nothing has come. */
static bool read_event(struct spoke *spoke, int64_t awake) {
  struct channel_frame frame;
  size_t arrived = spoke->channel.arrived;
  enum channel_event event = channel_read(&spoke->channel, &frame);
  if (event != CHANNEL_IDLE || spoke->channel.arrived != arrived)
    spoke->heard_at = awake;
  if (event == CHANNEL_GREETED)
    on_greeted(spoke);
  else if (event == CHANNEL_OPENED)
    on_opened(spoke, awake);
  else if (event == CHANNEL_FRAME && !on_frame(spoke, &frame))
    end_session(spoke);
  else if (event == CHANNEL_REFUSED)
    on_refused(spoke);
  else if (event == CHANNEL_FOREIGN && spoke->state != SPOKE_CONNECTED)
    pass_over(spoke, true, "does not answer as one; another program or release may have its port");
  else if (event == CHANNEL_ENDED || event == CHANNEL_FOREIGN)
    on_ended(spoke, awake);
  return event != CHANNEL_IDLE;
}

static bool has_channel(const struct spoke *spoke) {
  return spoke->channel.state != CHANNEL_CLOSED;
}

static enum client_phase flush(struct spoke *spoke, int64_t awake) {
  struct list outbox;
  enum client_phase phase = client_take_outbox(spoke->client, &outbox);
  for (struct packet *packet; (packet = codec_pop(&outbox));)
    session_queue(&spoke->session, packet);
  if (spoke->state == SPOKE_SEEKING)
    session_clear(&spoke->session);
  if (spoke->state == SPOKE_CONNECTED && awake - spoke->since >= RECEIPT_INTERVAL) {
    spoke->since = awake;
    session_send_receipt(&spoke->session, &spoke->channel, FRAME_RECEIPT);
  }
  if (spoke->state == SPOKE_CONNECTED)
    session_flush(&spoke->session, &spoke->channel);
  else if (has_channel(spoke))
    (void)channel_flush(&spoke->channel);
  return phase;
}

/* The silent connection stays until the spare one is open. A scheduler that was only frozen would
 * take its end for this node's death. */
static void open_spare(struct spoke *spoke, int64_t awake) {
  struct channel *spare = &spoke->spare;
  if (clock_now() >= spoke->next_step) {
    channel_close(spare);
    (void)channel_connect(spare, spoke->security, config_of(spoke)->hosts->scheduler, spoke->port);
    spoke->next_step = clock_now() + CONNECT_TIME;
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
    begin_resuming(spoke, awake);
    on_opened(spoke, awake);
    spoke->next_step = clock_now() + GREETING_TIME;
  } else {
    channel_close(spare);
  }
}

/* Nobody polls the spare channel, so this returns when to look at it again. */
static int64_t watch_silence(struct spoke *spoke, int64_t awake) {
  if (awake - spoke->heard_at >= SILENCE_TIME) {
    open_spare(spoke, awake);
    return clock_now() + RETRY_INTERVAL;
  }
  if (spoke->spare.state != CHANNEL_CLOSED)
    channel_close(&spoke->spare);
  spoke->next_step = 0;
  return NEVER;
}

/* Where nothing answers, a client that has a place gives up by itself, at the peer timeout. */
static bool is_past_resuming(const struct spoke *spoke, enum client_phase phase, int64_t awake) {
  return spoke->state == SPOKE_RESUMING && awake - spoke->since >= RECONNECT_TIME &&
         (spoke->is_turned_away || phase == CLIENT_KNOCKING);
}

int64_t spoke_run(struct spoke *spoke, int64_t awake) {
  for (int count = 0; count < FRAMES_PER_RUN && has_channel(spoke) && read_event(spoke, awake);)
    count++;
  enum client_phase phase = flush(spoke, awake);
  if (is_past_resuming(spoke, phase, awake)) {
    end_session(spoke);
    phase = flush(spoke, awake);
  }
  if (phase == CLIENT_ENDED || (spoke->state == SPOKE_SEEKING && phase != CLIENT_KNOCKING)) {
    spoke_close(spoke);
    return NEVER;
  }
  if (spoke->state == SPOKE_CONNECTED)
    return watch_silence(spoke, awake);
  if (clock_now() >= spoke->next_step && has_channel(spoke))
    pass_over(spoke, false, "does not answer");
  else if (clock_now() >= spoke->next_step)
    start_connecting(spoke);
  return spoke->next_step;
}

struct pollfd spoke_poll_item(const struct spoke *spoke) {
  return (struct pollfd){.fd = has_channel(spoke) ? spoke->channel.descriptor : -1,
                         .events = channel_poll_events(&spoke->channel)};
}
