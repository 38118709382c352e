#include "control/query.h"

#include "base/interrupt.h"
#include "control/socket/session.h"
#include "net/resolve.h"

#include <errno.h>

struct query {
  const struct settings *settings;
  struct address_text address;
  struct security security;
  struct channel channel;
};

static pslite_status send_query(struct query *query, struct error *error) {
  Ctl__Query message = CTL__QUERY__INIT;
  message.magic = CONTROL_MAGIC;
  struct packet *packet = codec_encode(TO_SCHEDULER(QUERY, query, &message));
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
                "elsewhere",
                query->address.text);
  return FAIL(error, PSLITE_PEER_LOST,
              "%s closed the connection without an answer: its job has just ended, or it is not a "
              "scheduler",
              query->address.text);
}

static pslite_status read_answer(struct query *query, pslite_job_report **report,
                                 struct error *error) {
  pslite_status status = PSLITE_PENDING;
  for (enum channel_event event = CHANNEL_FRAME;
       status == PSLITE_PENDING && event != CHANNEL_IDLE;) {
    struct channel_frame frame;
    event = channel_read(&query->channel, &frame);
    if (event == CHANNEL_OPENED) {
      status = send_query(query, error);
    } else if (event == CHANNEL_FRAME && frame.kind == FRAME_MESSAGE) {
      status = query_read_report(frame.bytes, frame.size, query->address.text, report, error);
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

static pslite_status await_answer(struct query *query, int64_t deadline, pslite_job_report **report,
                                  struct error *error) {
  for (;;) {
    pslite_status status = read_answer(query, report, error);
    if (status != PSLITE_PENDING)
      return status;
    (void)channel_flush(&query->channel);
    if (interrupted())
      return FAIL(error, PSLITE_CANCELLED, "the query was interrupted");
    if (clock_now() >= deadline)
      return FAIL(error, PSLITE_TIMED_OUT,
                  "the scheduler at %s did not answer in time: it is frozen, or cut off from "
                  "here.\n  If it runs inside worker 0, look at that process.",
                  query->address.text);
    channel_await(&query->channel, interrupt_deadline(deadline));
  }
}

pslite_status query_job(const struct settings *settings, struct log *log, int64_t deadline,
                        pslite_job_report **report, struct error *error) {
  struct resolved root;
  pslite_status status =
      net_resolve("DMLC_PS_ROOT_URI", settings->scheduler_host, AF_INET, log, 0, &root, error);
  if (status == PSLITE_TIMED_OUT)
    return FAIL(error, PSLITE_BAD_SETTING, "the scheduler's host, %s, does not resolve",
                settings->scheduler_host);
  if (status)
    return status;
  struct query query = {.settings = settings,
                        .address = net_join(root.host, settings->scheduler_port)};
  status = security_init(&query.security, settings->token, error);
  int number = status ? 0
                      : channel_connect(&query.channel, &query.security, root.host,
                                        settings->scheduler_port);
  if (!status)
    status =
        number ? explain_end(&query, number, error) : await_answer(&query, deadline, report, error);
  channel_close(&query.channel);
  security_forget(&query.security);
  return status;
}
