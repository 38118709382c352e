/* The pushes of an exchange, its failure and its end.
 *
 * A member whose collective fails tells every other member, so the collective fails for all that
 * still wait for it. An exchange ends only when no request can touch its buffers any more. */
#ifndef PSLITE_COMMUNICATOR_EXCHANGE_H
#define PSLITE_COMMUNICATOR_EXCHANGE_H

#include "communicator/plan.h"

static inline void mailbox_lock(struct mailbox *mailbox) {
  pthread_mutex_lock(&mailbox->lock);
}

/* Releases the lock, and then completes the tickets of the exchanges that have ended. Only a thread
 * that may run callbacks calls this. */
void mailbox_unlock(struct mailbox *mailbox);

/* The same for any thread. It leaves the tickets that have callbacks to the helper thread. */
void mailbox_unlock_in_call(struct mailbox *mailbox);

/* These two enclose long work of a user of the exchange. */
static inline void exchange_unlock(struct exchange *exchange) {
  pthread_mutex_unlock(&exchange->mailbox->lock);
}

static inline void exchange_lock(struct exchange *exchange) {
  mailbox_lock(exchange->mailbox);
}

/* Ends one use of the exchange. The exchange may end, so the caller must not use it afterwards. */
void exchange_release(struct exchange *exchange);

/* Fails the exchange, unless it has failed or ended. If it has no users, it ends. The message must
 * make sense on other members too. */
void exchange_fail(struct exchange *exchange, pslite_status status, const char *message);

/* The same for a failure of this member's own, whose message does not name the member. It does
 * nothing for PSLITE_OK. */
void exchange_fail_here(struct exchange *exchange, pslite_status status, const char *message);

/* Fails the exchange if it waits for a member that is lost or has finished. */
void exchange_check_members(struct exchange *exchange);

/* Has the helper thread look at the exchange at that time. */
void exchange_set_alarm(struct exchange *exchange, int64_t time);

/* Copies between host memory and the exchange's GPU. No lock is needed. */
pslite_status exchange_copy(const struct exchange *exchange, struct range to, struct range from,
                            struct error *error);

/* Answers the request of an operand, and frees its buffer. No lock is needed. */
void operand_release(struct mailbox *mailbox, struct held_operand operand);

/* A push of an exchange, and one of its users. */
struct push {
  /* The caller fills in these. */
  int rank;
  int block;
  size_t piece;
  int32_t command;
  struct range values;
  void *stream;    /* NULL if the values are ready */
  bool is_ordered; /* the lock stays held while it is issued */
  /* Optional. Runs when the push has ended, unless the exchange has failed. */
  void (*done)(struct push *push);
  struct outflow *outflow;  /* for `done` */
  struct held_operand held; /* is released when the push has ended */

  /* These belong to exchange.c. */
  struct exchange *exchange;
  struct list entry;
  uint64_t key;
  pslite_ticket *ticket;
  unsigned references; /* one for the thread that issues it, and one for its callback */
};

/* Issues a copy of the push, unless the exchange has failed. Releases the lock for a while. */
void exchange_push(struct exchange *exchange, const struct push *given);

/* Tells a member that a collective or a send has failed. */
void communicator_send_failure(pslite_communicator *communicator, enum request_type type,
                               int server, uint64_t number, const struct failure *failure);

/* Issues a request without ever blocking, so the lock may be held. */
pslite_status mailbox_issue(struct mailbox *mailbox, unsigned operation, pslite_transfer *transfer,
                            pslite_ticket **ticket, struct error *error);

#endif
