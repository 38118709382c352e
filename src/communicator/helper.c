#include "communicator/helper.h"

#include "communicator/agreement.h"
#include "communicator/blame.h"
#include "communicator/exchange.h"
#include "communicator/messages.h"
#include "transport/server/server.h"

/* A sender that has stopped in the middle of a piece would keep the buffer for as long. */
static void take_back_buffers(struct exchange *exchange) {
  const struct member_table *members = members_of(exchange);
  for (int rank = 0; rank < members->count; rank++)
    if (exchange->partners[rank].placed)
      server_reset_links(exchange->mailbox->node->server, members->by_rank[rank].worker,
                         "it was reset to take back the buffers of an operation that has failed");
}

static void ring_alarm(struct exchange *exchange, int64_t now) {
  int64_t delay = now - exchange->alarm;
  exchange->alarm = NEVER;
  if (exchange_has_failed(exchange)) {
    take_back_buffers(exchange);
  } else if (now < exchange->deadline) {
    blame_ask_members(exchange);
    exchange->alarm = exchange->deadline;
  } else {
    struct error error;
    blame_explain(exchange, delay, &error);
    exchange_fail(exchange, PSLITE_TIMED_OUT, error.text);
  }
}

static void ring_alarms(struct mailbox *mailbox, int64_t now) {
  mailbox->next_alarm = NEVER;
  LIST_EACH (entry, &mailbox->exchanges) {
    struct exchange *exchange = CONTAINER_OF(entry, struct exchange, entry);
    if (exchange->alarm <= now)
      ring_alarm(exchange, now);
    mailbox->next_alarm = clock_earlier(mailbox->next_alarm, exchange->alarm);
  }
}

/* The thread looks for other work between slices. memcpy is fastest for one that fits the cache. */
static void copy_slice(struct exchange *exchange) {
  size_t size = exchange->gpu.kind == DEVICE_NONE ? 512 * KIB : 256 * MIB;
  const struct partner *own = &exchange->partners[members_of(exchange)->own_rank];
  struct range from = range_part(own->sent, exchange->copied, size);
  struct range to = range_part(own->received, exchange->copied, size);
  struct error error;
  exchange_unlock(exchange);
  pslite_status status = PSLITE_OK;
  if (own->sent.size >= UNCACHED_SIZE && !to.is_on_gpu && !from.is_on_gpu)
    copy_uncached(to.address, from.address, from.size);
  else
    status = exchange_copy(exchange, to, from, &error);
  exchange_lock(exchange);
  exchange_fail_here(exchange, status, error.text);
  exchange->copied += from.size;
  if (exchange->copied == own->sent.size || exchange_has_failed(exchange)) {
    list_remove(&exchange->copy_entry);
    exchange_release(exchange);
  }
}

/* Returns false if there was nothing to do. */
static bool do_work(struct mailbox *mailbox) {
  int64_t now = clock_now();
  if (now >= mailbox->next_alarm) {
    ring_alarms(mailbox, now);
  } else if (!list_empty(&mailbox->startable)) {
    pslite_communicator *communicator =
        CONTAINER_OF(list_pop(&mailbox->startable), pslite_communicator, startable_entry);
    messages_start_waiting(communicator);
    agreement_start_waiting(communicator);
  } else if (!list_empty(&mailbox->copying)) {
    copy_slice(CONTAINER_OF(mailbox->copying.next, struct exchange, copy_entry));
  } else {
    return false;
  }
  return true;
}

void *helper_run(void *context) {
  struct mailbox *mailbox = context;
  transport_mark_callback_thread(mailbox->node->worker);
  for (;;) {
    unsigned count = wakeup_count(&mailbox->wakeup);
    mailbox_lock(mailbox);
    bool has_worked = do_work(mailbox), is_stopping = mailbox->is_stopping;
    int64_t next_alarm = mailbox->next_alarm;
    mailbox_unlock(mailbox);
    if (!has_worked && is_stopping)
      return NULL;
    if (!has_worked)
      wakeup_sleep(&mailbox->wakeup, count, next_alarm);
  }
}
