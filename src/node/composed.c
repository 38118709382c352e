/* Composed tickets: those that the application opens with pslite_ticket_open and completes itself,
 * to make several requests look like one. */
#include "base/sized.h"
#include "node/node.h"
#include "node/ticket.h"
#include "pslite/compose.h"
#include "transport/transport.h"

#include <stdlib.h>

/* Keeps the composed tickets of one node, so that the node can wait for them when it finishes. */
struct composer {
  struct node_part part;
  pslite_node *node;
  atomic_size_t in_flight;
  atomic_bool is_awaited;
  /* Counts the threads inside complete(). They still use the node after the wait for their ticket
   * has ended. */
  atomic_uint completers;
  pthread_mutex_t lock;
  struct list tickets;
};

struct composed {
  pslite_ticket ticket;
  struct composer *composer;
  pslite_ticket_options options;
  atomic_bool is_completed;
  struct list entry;
  struct task completing;
};

static void free_composed(struct composed *composed) {
  if (composed->options.destroy)
    composed->options.destroy(composed->options.context);
  failure_clear(&composed->ticket.failure);
  free(composed);
}

static bool is_idle(void *context) {
  struct composer *composer = context;
  return atomic_load(&composer->in_flight) == 0;
}

static bool composer_is_idle(struct node_part *part) {
  return is_idle(CONTAINER_OF(part, struct composer, part));
}

static pslite_status finish_composer(struct node_part *part, struct error *error) {
  (void)error;
  struct composer *composer = CONTAINER_OF(part, struct composer, part);
  atomic_store(&composer->is_awaited, true);
  node_wait(composer->node, false, is_idle, composer, NEVER);
  return PSLITE_OK;
}

static void destroy_composer(struct node_part *part) {
  struct composer *composer = CONTAINER_OF(part, struct composer, part);
  while (atomic_load(&composer->completers))
    nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
  LIST_EACH (entry, &composer->tickets) {
    free_composed(CONTAINER_OF(entry, struct composed, entry));
  }
  pthread_mutex_destroy(&composer->lock);
  free(composer);
}

/* Returns the node's composer, and makes it on first use. Two threads may each make one, which does
 * no harm. */
static struct composer *composer_of(pslite_node *node) {
  for (struct node_part *part = atomic_load(&node->parts); part; part = part->next)
    if (part->destroy == destroy_composer)
      return CONTAINER_OF(part, struct composer, part);
  struct composer *composer = calloc(1, sizeof *composer);
  if (!composer)
    return NULL;
  composer->part = (struct node_part){
      .finish = finish_composer, .is_idle = composer_is_idle, .destroy = destroy_composer};
  composer->node = node;
  pthread_mutex_init(&composer->lock, NULL);
  list_init(&composer->tickets);
  node_adopt(node, &composer->part);
  return composer;
}

static void cancel(pslite_ticket *ticket) {
  const pslite_ticket_options *options = &CONTAINER_OF(ticket, struct composed, ticket)->options;
  if (options->cancel)
    options->cancel(options->context);
}

static void destroy(pslite_ticket *ticket) {
  struct composed *composed = CONTAINER_OF(ticket, struct composed, ticket);
  pthread_mutex_lock(&composed->composer->lock);
  list_remove(&composed->entry);
  pthread_mutex_unlock(&composed->composer->lock);
  free_composed(composed);
}

static const struct ticket_kind composed_kind = {
    .on_data_path = true, .cancel = cancel, .destroy = destroy};

pslite_status pslite_ticket_open(pslite_node *node, const pslite_ticket_options *given,
                                 pslite_ticket **ticket) {
  if (!ticket)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_ticket_open: `ticket` is NULL");
  *ticket = NULL;
  pslite_status status = node_check(node, __func__, &thread_error);
  pslite_ticket_options options;
  if (status == PSLITE_OK)
    status = sized_read(&options, sizeof options, given, "pslite_ticket_options", &thread_error);
  if (status != PSLITE_OK)
    return status;
  if (!node->worker)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_ticket_open: this node is no worker");
  if (options.flags & ~(uint32_t)PSLITE_CALLBACK_THREAD)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_ticket_open: `flags` has unknown bits");
  if (atomic_load(&node->takes_no_requests))
    return FAIL(&thread_error, PSLITE_FINISHED, "this node has finished");
  struct composer *composer = composer_of(node);
  struct composed *composed = composer ? calloc(1, sizeof *composed) : NULL;
  if (!composed)
    return FAIL(&thread_error, PSLITE_NO_MEMORY, "pslite_ticket_open: out of memory");
  composed->composer = composer;
  composed->options = options;
  ticket_init(&composed->ticket, &composed_kind, node, true);
  composed->ticket.callback = options.callback;
  composed->ticket.context = options.context;
  composed->ticket.on_callback_thread = options.callback && options.flags;
  atomic_fetch_add(&composer->in_flight, 1);
  pthread_mutex_lock(&composer->lock);
  list_append(&composer->tickets, &composed->entry);
  pthread_mutex_unlock(&composer->lock);
  /* A thread that waits for this ticket does not drive the transport, so the library's threads
   * must. */
  if (composed->ticket.on_callback_thread)
    transport_urge(node->worker);
  *ticket = &composed->ticket;
  return PSLITE_OK;
}

static void complete(struct task *task) {
  struct composed *composed = CONTAINER_OF(task, struct composed, completing);
  struct composer *composer = composed->composer;
  pslite_node *node = composer->node;
  /* A waiting thread that drives the transport sleeps inside it, where the node's wakeup does not
   * reach it. */
  bool waiter_may_sleep = !composed->ticket.on_callback_thread;
  atomic_fetch_add(&composer->completers, 1);
  ticket_complete(&composed->ticket);
  if (waiter_may_sleep)
    transport_wake_waiter(node->worker);
  if (atomic_fetch_sub(&composer->in_flight, 1) == 1 && atomic_load(&composer->is_awaited))
    wakeup_all(&node->wakeup);
  atomic_fetch_sub(&composer->completers, 1);
}

pslite_status pslite_ticket_complete(pslite_ticket *ticket, pslite_status status,
                                     const char *message) {
  if (!ticket)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_ticket_complete: the ticket is NULL");
  pslite_status usable = node_check(ticket->node, __func__, &thread_error);
  if (usable != PSLITE_OK)
    return usable;
  if (ticket->kind != &composed_kind)
    return FAIL(&thread_error, PSLITE_INVALID,
                "pslite_ticket_complete: the ticket is not pslite_ticket_open's");
  if (status == PSLITE_PENDING)
    return FAIL(&thread_error, PSLITE_INVALID,
                "pslite_ticket_complete: PSLITE_PENDING is no outcome");
  struct composed *composed = CONTAINER_OF(ticket, struct composed, ticket);
  if (atomic_exchange(&composed->is_completed, true))
    return FAIL(&thread_error, PSLITE_INVALID,
                "pslite_ticket_complete: the ticket is complete already");
  if (status != PSLITE_OK)
    failure_record(&ticket->failure, status, message ? message : pslite_status_name(status));
  composed->completing.run = complete;
  if (ticket->on_callback_thread)
    executor_post(ticket->node->executor, &composed->completing);
  else
    complete(&composed->completing);
  return PSLITE_OK;
}
