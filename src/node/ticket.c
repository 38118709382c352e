#include "node/ticket.h"

#include "base/await.h"
#include "node/node.h"
#include "transport/transport.h"

#include <math.h>

/* The bits of a ticket's state. ENDED is set before its callback runs, and COMPLETE afterwards.
 * AWAITED means that a thread may be sleeping on it. The higher bits count the references. */
enum { ENDED = 1, COMPLETE = 2, AWAITED = 4, REFERENCE = 8 };

void ticket_init(pslite_ticket *ticket, const struct ticket_kind *kind, pslite_node *node,
                 bool has_handle) {
  ticket->kind = kind;
  ticket->node = node;
  /* Relaxed is enough: the lock or queue that hands the ticket to another thread orders this
   * store. */
  atomic_store_explicit(&ticket->state, (1U + has_handle) * REFERENCE, memory_order_relaxed);
  ticket->on_callback_thread = false;
  ticket->needs_callback_thread = false;
  ticket->failure = (struct failure){0};
  ticket->callback = NULL;
  ticket->context = NULL;
}

/* If the caller holds the only reference, no other thread can change the state. */
static bool has_one_reference(unsigned state) {
  return state < 2 * REFERENCE;
}

static void mark_ended(pslite_ticket *ticket) {
  unsigned state = atomic_load(&ticket->state);
  /* The store is relaxed, because another thread can then get the ticket only from this one. */
  if (has_one_reference(state))
    atomic_store_explicit(&ticket->state, state | ENDED, memory_order_relaxed);
  else
    atomic_fetch_or(&ticket->state, ENDED);
}

/* Drops a reference and sets `flags`. Returns the state before that. */
static unsigned drop_reference(pslite_ticket *ticket, unsigned flags) {
  unsigned state = atomic_load(&ticket->state);
  return has_one_reference(state) ? state : atomic_fetch_add(&ticket->state, flags - REFERENCE);
}

void ticket_complete(pslite_ticket *ticket) {
  unsigned flags = ENDED | COMPLETE;
  if (ticket->callback) {
    mark_ended(ticket);
    flags = COMPLETE;
    pslite_status status = ticket->failure.status;
    /* The callback reads the message with pslite_last_error. */
    if (UNLIKELY(status != PSLITE_OK))
      failure_report(&ticket->failure, &thread_error);
    ticket->callback(ticket->context, ticket, status);
  }
  pslite_node *node = ticket->node;
  unsigned before = drop_reference(ticket, flags);
  if (before & AWAITED)
    wakeup_all(&node->wakeup);
  if (has_one_reference(before))
    ticket->kind->destroy(ticket);
}

bool ticket_has_ended(pslite_ticket *ticket) {
  return atomic_load(&ticket->state) & ENDED;
}

void ticket_hold(pslite_ticket *ticket) {
  atomic_fetch_add(&ticket->state, REFERENCE);
}

void ticket_drop(pslite_ticket *ticket) {
  if (has_one_reference(drop_reference(ticket, 0)))
    ticket->kind->destroy(ticket);
}

pslite_status node_check_wait(const pslite_node *node, bool ends_on_callback_thread, double seconds,
                              const char *call, struct error *error) {
  if (isnan(seconds))
    return FAIL(error, PSLITE_INVALID, "%s: the time to wait is not a number", call);
  if (seconds == 0)
    return PSLITE_OK;
  if (transport_in_callback())
    return FAIL(error, PSLITE_DEADLOCK,
                "%s was called from a callback or a handler, whose thread must go on for the wait "
                "to end. Use PSLITE_CALLBACK_THREAD for code that waits",
                call);
  if (ends_on_callback_thread && executor_is_current(node->executor))
    return FAIL(
        error, PSLITE_DEADLOCK,
        "%s was called on the node's callback thread, which is needed to end the wait. Wait "
        "on another thread, or go on in a callback",
        call);
  return PSLITE_OK;
}

bool node_wait(pslite_node *node, bool on_data_path, bool (*done)(void *context), void *context,
               int64_t deadline) {
  if (done(context))
    return true;
  if (on_data_path && deadline != NEVER && deadline <= clock_now()) {
    transport_poll(node->worker);
    return done(context);
  }
  if (!on_data_path && node->worker)
    transport_urge(node->worker);
  for (;;) {
    int64_t until = interrupt_deadline(deadline);
    bool is_done = on_data_path ? transport_wait(node->worker, done, context, until)
                                : wakeup_await(&node->wakeup, done, context, until);
    if (is_done || until == deadline || interrupted())
      return is_done;
  }
}

static bool is_complete(void *context) {
  pslite_ticket *ticket = context;
  return atomic_load(&ticket->state) & COMPLETE;
}

static pslite_status check_ticket(const pslite_ticket *ticket, const char *call,
                                  struct error *error) {
  return LIKELY(ticket) ? node_check(ticket->node, call, error)
                        : FAIL(error, PSLITE_INVALID, "%s: the ticket is NULL", call);
}

static pslite_status wait_for(pslite_ticket *ticket, double seconds, const char *call,
                              struct error *error) {
  pslite_status status = check_ticket(ticket, call, error);
  if (UNLIKELY(status != PSLITE_OK))
    return status;
  if (!is_complete(ticket)) {
    status =
        node_check_wait(ticket->node, ticket->on_callback_thread || ticket->needs_callback_thread,
                        seconds, call, error);
    if (UNLIKELY(status != PSLITE_OK))
      return status;
    if (seconds != 0)
      atomic_fetch_or(&ticket->state, AWAITED);
    bool helps = ticket->kind->on_data_path && !ticket->on_callback_thread;
    if (!node_wait(ticket->node, helps, is_complete, ticket, clock_after(seconds)))
      return FAIL(error, PSLITE_PENDING, "not complete yet");
  }
  return LIKELY(ticket->failure.status == PSLITE_OK) ? PSLITE_OK
                                                     : failure_report(&ticket->failure, error);
}

pslite_status pslite_wait(pslite_ticket *ticket, double seconds) {
  return wait_for(ticket, seconds, __func__, &thread_error);
}

pslite_status pslite_test(pslite_ticket *ticket) {
  return wait_for(ticket, 0, __func__, &thread_error);
}

pslite_status pslite_cancel(pslite_ticket *ticket) {
  pslite_status status = check_ticket(ticket, __func__, &thread_error);
  if (status == PSLITE_OK && !ticket_has_ended(ticket))
    ticket->kind->cancel(ticket);
  return status;
}

void pslite_release(pslite_ticket *ticket) {
  if (ticket && *ticket->node->fork_marker)
    ticket_drop(ticket);
}
