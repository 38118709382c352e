/* Brings a request from the application's answer to the release of its buffers. */
#ifndef PSLITE_TRANSPORT_SERVER_ANSWER_H
#define PSLITE_TRANSPORT_SERVER_ANSWER_H

#include "transport/server/served.h"

/* ---- For any thread, without a lock. The caller has checked the arguments. ---- */

/* These two follow the change of the stage to SERVED_ANSWERED. After PSLITE_INVALID the request is
 * open again. After any other failure the client has been sent that failure. */
pslite_status answer_send(struct served *served, const pslite_answer *answer, struct error *error);
void answer_reject(struct served *served, pslite_status status, const char *message);

/* Before the answer: gets a buffer from which the reply can be sent without a copy. If
 * `may_overwrite`, that may be the buffer that holds the request's values. */
pslite_status answer_get_buffer(struct served *served, size_t size, bool may_overwrite,
                                void **buffer, struct error *error);

/* Inside the handler: moves the request's values into `served->values`, unless they are there. */
pslite_status answer_own_values(struct served *served, struct error *error);

/* ---- Under the lane's lock ---- */

/* Answers a request that no handler will see with `served->failure`. */
void answer_refuse(struct served *served);

/* Sends an answer that the guard has held. */
void answer_send_held(struct served *served);

/* The side's `sent` and `stream_failed`. */
void answer_sent(struct link *link, struct outgoing *message);
void answer_stream_failed(struct link *link, struct outgoing *message, pslite_status status,
                          const char *reason);

#endif
