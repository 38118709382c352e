#include "control/query.h"

#include "base/interrupt.h"
#include "base/text.h"
#include "control/socket/session.h"
#include "net/resolve.h"

#include <errno.h>
#include <string.h>

struct query {
  const struct settings *settings;
  struct address_text address;
  struct security security;
  struct channel channel;
  const ProtobufCMessage *request;
  pslite_job_report **report; /* NULL if the request is for a drain */
};

static pslite_status send_query(struct query *query, struct error *error) {
  struct packet *packet = codec_encode(query->request);
  if (!packet)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a query");
  channel_write(&query->channel, FRAME_BEGIN, &(struct receipt){0}, sizeof(struct receipt));
  channel_write(&query->channel, FRAME_MESSAGE, packet->bytes, packet->size);
  codec_free(packet);
  return PSLITE_PENDING;
}

static pslite_status explain_end(const struct query *query, int number, struct error *error) {
  if (number == EMFILE || number == ENFILE || number == ENOMEM)
    return FAIL_ERRNO(error, number, "could not ask the scheduler at %s", query->address.text);
  if (number && number != ECONNRESET && number != EPIPE)
    return FAIL(error, PSLITE_PEER_LOST,
                "no scheduler can be reached at %s: the job has not started, has ended, or is "
                "elsewhere, or its scheduler has not been restarted yet",
                query->address.text);
  return FAIL(error, PSLITE_PEER_LOST,
              "%s closed the connection without an answer: its job has just ended, or it is not a "
              "scheduler",
              query->address.text);
}

static pslite_status read_outcome(const struct query *query, const struct channel_frame *frame,
                                  struct error *error) {
  struct decoding decoding;
  const Ctl__ToNode *message = codec_read_to_node(&decoding, frame->bytes, frame->size);
  const Ctl__Outcome *outcome =
      message && message->kind_case == CTL__TO_NODE__KIND_DRAINED ? message->drained : NULL;
  pslite_status status = outcome
                             ? codec_status(outcome->status)
                             : FAIL(error, PSLITE_PROTOCOL,
                                    "%s does not answer as a scheduler does", query->address.text);
  if (outcome && status)
    text_escape_lines(error->text, sizeof error->text, outcome->text, strlen(outcome->text));
  codec_release(&decoding);
  return status;
}

static pslite_status read_answer(struct query *query, struct error *error) {
  pslite_status status = PSLITE_PENDING;
  for (enum channel_event event = CHANNEL_FRAME;
       status == PSLITE_PENDING && event != CHANNEL_IDLE;) {
    struct channel_frame frame;
    event = channel_read(&query->channel, &frame);
    if (event == CHANNEL_OPENED) {
      status = send_query(query, error);
    } else if (event == CHANNEL_FRAME && frame.kind == FRAME_MESSAGE) {
      status = query->report ? query_read_report(frame.bytes, frame.size, query->address.text,
                                                 query->report, error)
                             : read_outcome(query, &frame, error);
    } else if (event == CHANNEL_REFUSED) {
      channel_explain_refusal(&query->channel, query->settings, error);
      status = FAIL(error, PSLITE_REFUSED, "the scheduler at %s refused the query: %s",
                    query->address.text, error->text);
    } else if (event >= CHANNEL_ENDED) {
      status = explain_end(query, query->channel.error, error);
    }
  }
  return status;
}

static pslite_status await_answer(struct query *query, int64_t deadline, struct error *error) {
  for (;;) {
    pslite_status status = read_answer(query, error);
    if (status != PSLITE_PENDING)
      return status;
    (void)channel_flush(&query->channel);
    if (interrupted())
      return FAIL(error, PSLITE_CANCELLED, "the query was interrupted");
    if (clock_now() >= deadline && !query->report)
      return FAIL(error, PSLITE_TIMED_OUT,
                  "the server has not left in time. Its drain may still be going on: see pslite "
                  "status %s",
                  query->address.text);
    if (clock_now() >= deadline)
      return FAIL(error, PSLITE_TIMED_OUT,
                  "the scheduler at %s did not answer in time: it is frozen, or cut off from "
                  "here.\n  If it runs inside worker 0, look at that process.",
                  query->address.text);
    channel_await(&query->channel, interrupt_deadline(deadline));
  }
}

static pslite_status ask(const struct settings *settings, struct log *log, int64_t deadline,
                         const ProtobufCMessage *request, pslite_job_report **report,
                         struct error *error) {
  struct resolved root;
  pslite_status status =
      net_resolve("DMLC_PS_ROOT_URI", settings->scheduler_host, AF_INET, log, 0, &root, error);
  if (status == PSLITE_TIMED_OUT)
    return FAIL(error, PSLITE_BAD_SETTING, "the scheduler's host, %s, does not resolve",
                settings->scheduler_host);
  if (status)
    return status;
  struct query query = {.settings = settings,
                        .request = request,
                        .report = report,
                        .address = net_join(root.host, settings->scheduler_port)};
  status = security_init(&query.security, settings->token, error);
  int number = status ? 0
                      : channel_connect(&query.channel, &query.security, root.host,
                                        settings->scheduler_port);
  if (!status)
    status = number ? explain_end(&query, number, error) : await_answer(&query, deadline, error);
  channel_close(&query.channel);
  security_forget(&query.security);
  return status;
}

pslite_status query_job(const struct settings *settings, struct log *log, int64_t deadline,
                        pslite_job_report **report, struct error *error) {
  Ctl__Query request = CTL__QUERY__INIT;
  request.magic = CONTROL_MAGIC;
  return ask(settings, log, deadline, TO_SCHEDULER(QUERY, query, &request), report, error);
}

pslite_status query_drain(const struct settings *settings, struct log *log, int64_t deadline,
                          int rank, struct error *error) {
  Ctl__Drain request = CTL__DRAIN__INIT;
  request.rank = rank;
  return ask(settings, log, deadline, TO_SCHEDULER(DRAIN, drain, &request), NULL, error);
}
