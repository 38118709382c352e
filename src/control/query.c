#include "control/query.h"

#include "base/interrupt.h"
#include "base/net_resolve.h"
#include "control/channel.h"
#include "control/codec.h"
#include "control/security.h"

#include <errno.h>

#define QUERY_DESCRIPTORS 20
#define POLL_MILLISECONDS 50

struct query {
  const char *host;
  int port;
  struct address_text address;
  struct security security;
  void *context;
  struct channel channel;
  bool is_connected;
};

static pslite_status start_connecting(struct query *query) {
  query->context = zmq_ctx_new();
  if (!query->context)
    return FAIL_ERRNO(errno, "could not start ZeroMQ");
  int events = ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_CLOSED;
  pslite_status status = control_channel_open(&query->channel, query->context, ZMQ_DEALER, events,
                                              query->host, MAX_SIZE_TO_NODE);
  if (status)
    return status;
  void *socket = query->channel.socket;
  if (!security_guard_node(&query->security, socket) ||
      zmq_connect(socket, control_channel_endpoint(query->host, query->port).text) != 0)
    return FAIL_ERRNO(errno, "could not connect to the scheduler at %s", query->address.text);
  return PSLITE_OK;
}

static pslite_status send_query(struct query *query) {
  Ctl__Query message = CTL__QUERY__INIT;
  message.magic = CONTROL_MAGIC;
  struct packet *packet = codec_encode(TO_SCHEDULER(QUERY, query, &message));
  if (!packet)
    return FAIL(PSLITE_NO_MEMORY, "no memory for a query");
  query->is_connected = true;
  zmq_msg_send(&packet->frame, query->channel.socket, ZMQ_DONTWAIT);
  codec_free(packet);
  return PSLITE_PENDING;
}

static pslite_status explain_hang_up(const struct query *query) {
  const char *fault = NULL;
  enum mechanism mechanism =
      query->is_connected ? MECHANISM_UNKNOWN : security_ask_mechanism(query->host, query->port);
  if (mechanism == MECHANISM_CURVE)
    fault = query->security.has_token ? "the token is not the job's" : "the job needs a token";
  if (mechanism == MECHANISM_OPEN && query->security.has_token)
    fault = "a token was given, and the job has none";
  if (fault)
    return FAIL(PSLITE_REFUSED,
                "the scheduler at %s refused the query: %s.\n  Set PSLITE_TOKEN or "
                "PSLITE_TOKEN_FILE as the job's nodes have it.",
                query->address.text, fault);
  return FAIL(PSLITE_PEER_LOST,
              "%s closed the connection without an answer: its job has just ended, or it is not a "
              "scheduler",
              query->address.text);
}

static pslite_status read_answer(struct query *query, pslite_job_report **report) {
  zmq_msg_t frame;
  zmq_msg_init(&frame);
  pslite_status status = PSLITE_PENDING;
  if (zmq_msg_recv(&frame, query->channel.socket, ZMQ_DONTWAIT) >= 0)
    status =
        query_read_report(zmq_msg_data(&frame), zmq_msg_size(&frame), query->address.text, report);
  zmq_msg_close(&frame);
  return status;
}

static pslite_status read_event(struct query *query, pslite_job_report **report) {
  struct channel_event event;
  if (!control_channel_next_event(&query->channel, &event))
    return PSLITE_PENDING;
  if (event.kind == ZMQ_EVENT_HANDSHAKE_SUCCEEDED)
    return send_query(query);
  if (event.kind == ZMQ_EVENT_CLOSED)
    return FAIL(PSLITE_PEER_LOST,
                "no scheduler can be reached at %s: the job has not started, has ended, or is "
                "elsewhere",
                query->address.text);
  pslite_status status = read_answer(query, report);
  return status == PSLITE_PENDING ? explain_hang_up(query) : status;
}

static pslite_status await_answer(struct query *query, int64_t deadline,
                                  pslite_job_report **report) {
  for (;;) {
    pslite_status status = read_answer(query, report);
    if (status == PSLITE_PENDING)
      status = read_event(query, report);
    if (status != PSLITE_PENDING)
      return status;
    if (interrupted())
      return FAIL(PSLITE_CANCELLED, "the query was interrupted");
    if (clock_now() >= deadline)
      return FAIL(PSLITE_TIMED_OUT,
                  "the scheduler at %s did not answer in time: it is frozen, or cut off from "
                  "here.\n  If it runs inside worker 0, look at that process.",
                  query->address.text);
    zmq_pollitem_t items[] = {{.socket = query->channel.socket, .events = ZMQ_POLLIN},
                              {.socket = query->channel.monitor, .events = ZMQ_POLLIN}};
    zmq_poll(items, COUNT_OF(items), POLL_MILLISECONDS);
  }
}

pslite_status query_job(const struct settings *settings, struct log *log, int64_t deadline,
                        pslite_job_report **report) {
  struct resolved root;
  pslite_status status =
      net_resolve("DMLC_PS_ROOT_URI", settings->scheduler_host, AF_INET, log, 0, &root);
  if (status == PSLITE_TIMED_OUT)
    return FAIL(PSLITE_BAD_SETTING, "the scheduler's host, %s, does not resolve",
                settings->scheduler_host);
  if (status)
    return status;
  struct query query = {.host = root.host,
                        .port = settings->scheduler_port,
                        .address = net_join(root.host, settings->scheduler_port)};
  status = net_reserve_descriptors(QUERY_DESCRIPTORS, "a query to the scheduler");
  if (!status)
    status = security_init(&query.security, settings->token);
  if (!status)
    status = start_connecting(&query);
  if (!status)
    status = await_answer(&query, deadline, report);
  control_channel_close(&query.channel, 0);
  while (query.context && zmq_ctx_term(query.context) && errno == EINTR)
    continue;
  security_forget(&query.security);
  return status;
}
