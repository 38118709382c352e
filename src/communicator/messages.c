#include "communicator/messages.h"

#include "communicator/describe.h"
#include "communicator/pieces.h"

#include <stdlib.h>
#include <string.h>

/* ---- Sending ---- */

static void offer_taken(struct push *push) {
  struct exchange *exchange = push->exchange;
  exchange->stage = EXCHANGE_AGREED;
  if (pieces_plan(exchange, exchange->piece_shift))
    pieces_start(exchange);
}

/* A replacement would take the offer for a lost member, and hold it for ever. From the offer on, a
 * loss fails the send's own push. */
static void check_receiver(struct exchange *exchange) {
  exchange_await(exchange, exchange->peer, 1);
  exchange_check_members(exchange);
  exchange_await(exchange, exchange->peer, -1);
}

static void start_send(struct exchange *exchange) {
  check_receiver(exchange);
  struct range input = exchange->partners[exchange->peer].sent;
  struct announcement call = exchange->call;
  call.number = exchange->number;
  call.sends = input.size;
  if (!is_inline(exchange, input.size))
    input.size = 0;
  char *offer = exchange->announcements = malloc(sizeof call + input.size);
  if (!offer) {
    exchange_fail_here(exchange, PSLITE_NO_MEMORY, "out of memory");
    return;
  }
  struct range payload = {mempcpy(offer, &call, sizeof call), input.size, false};
  struct error error;
  exchange_fail_here(exchange, exchange_copy(exchange, payload, input, &error), error.text);
  exchange_push(exchange, &(struct push){.rank = exchange->peer,
                                         .command = REQUEST_OFFER,
                                         .values = {offer, sizeof call + input.size, false},
                                         .is_ordered = true,
                                         .done = offer_taken});
}

/* ---- Receiving ---- */

static int sender_of(const struct exchange *exchange, const struct notice *notice) {
  return members_of(exchange)->rank_of_worker[notice->worker];
}

static bool can_take(const struct exchange *exchange, const struct notice *offer) {
  int sender = sender_of(exchange, offer);
  return exchange->call.kind == PSLITE_RECEIVE && exchange->stage == EXCHANGE_STARTED &&
         !exchange_has_failed(exchange) && exchange->call.tag == offer->call.tag && sender >= 0 &&
         (exchange->peer == sender || exchange->peer == PSLITE_ANY_MEMBER);
}

static pslite_status read_offer(struct exchange *exchange, struct notice *offer,
                                struct error *error) {
  struct range out = exchange->partners[exchange->peer].received;
  struct announcement call = exchange->call;
  call.expects = out.size;
  pslite_status status = compare_announcements(&call, &offer->call, error);
  if (status != PSLITE_OK)
    return status;
  if (offer->payload_size != (is_inline(exchange, out.size) ? out.size : 0) ||
      offer->call.piece_shift < MIN_PIECE_SHIFT || offer->call.piece_shift > MAX_PIECE_SHIFT)
    return FAIL(error, PSLITE_PROTOCOL, "worker %d sent a malformed offer", offer->worker);
  return exchange_copy(exchange, out, (struct range){offer->payload, offer->payload_size, false},
                       error);
}

static void take_offer(struct exchange *exchange, struct notice *offer) {
  exchange->users++;
  if (exchange->peer != PSLITE_ANY_MEMBER)
    exchange_await(exchange, exchange->peer, -1);
  exchange->peer = sender_of(exchange, offer);
  exchange->number = offer->call.number;
  exchange->stage = EXCHANGE_AGREED;
  if (exchange->operation.sender)
    *exchange->operation.sender = exchange->peer;
  struct error error;
  pslite_status status = read_offer(exchange, offer, &error);
  if (status != PSLITE_OK)
    exchange_fail(exchange, status, error.text);
  if (pieces_plan(exchange, offer->call.piece_shift))
    (void)pslite_reply(offer->request, NULL);
  else
    (void)pslite_reject(offer->request, failure_message(&exchange->failure));
  exchange_release(exchange);
}

static void start_receive(struct exchange *exchange) {
  if (exchange->peer != PSLITE_ANY_MEMBER)
    exchange_await(exchange, exchange->peer, 1);
  LIST_EACH (entry, &exchange->communicator->offers) {
    if (can_take(exchange, notice_at(entry))) {
      list_remove(entry);
      take_offer(exchange, notice_at(entry));
      return;
    }
  }
  exchange_check_members(exchange);
}

static void hear_offer(pslite_communicator *communicator, struct notice *offer) {
  LIST_EACH (entry, &communicator->messages.started) {
    if (can_take(exchange_in_queue(entry), offer)) {
      take_offer(exchange_in_queue(entry), offer);
      return;
    }
  }
  list_append(&communicator->offers, &offer->entry);
}

static void reject_offer(struct notice *offer, const char *reason) {
  list_remove(&offer->entry);
  (void)pslite_reject(offer->request, reason);
}

static void hear_withdrawal(pslite_communicator *communicator, const struct notice *notice) {
  LIST_EACH (entry, &communicator->offers) {
    struct notice *offer = notice_at(entry);
    if (offer->worker == notice->worker && offer->call.number == notice->call.number)
      reject_offer(offer, notice->payload);
  }
  LIST_EACH (entry, &communicator->messages.started) {
    struct exchange *exchange = exchange_in_queue(entry);
    if (exchange->call.kind == PSLITE_RECEIVE && exchange->stage == EXCHANGE_AGREED &&
        exchange->peer == sender_of(exchange, notice) && exchange->number == notice->call.number)
      exchange_fail(exchange, (pslite_status)notice->call.status, notice->payload);
  }
}

void messages_hear(pslite_communicator *communicator, struct notice *notice) {
  if (notice->type == REQUEST_OFFER) {
    hear_offer(communicator, notice);
  } else {
    hear_withdrawal(communicator, notice);
    free(notice);
  }
}

void messages_reject_offers(pslite_communicator *communicator, const char *reason) {
  LIST_EACH (entry, &communicator->offers) {
    reject_offer(notice_at(entry), reason);
  }
}

void messages_start_waiting(pslite_communicator *communicator) {
  struct exchange_queue *queue = &communicator->messages;
  while (!list_empty(&queue->waiting)) {
    struct exchange *exchange = exchange_in_queue(queue->waiting.next);
    if (exchange->stage != EXCHANGE_QUEUED || exchange_has_failed(exchange))
      return;
    list_remove(&exchange->queue_entry);
    list_append(&queue->started, &exchange->queue_entry);
    exchange->stage = EXCHANGE_STARTED;
    exchange->users++;
    (exchange->call.kind == PSLITE_SEND ? start_send : start_receive)(exchange);
    exchange_release(exchange);
  }
}
