/* The public calls on a communicator. state.h follows an operation through this folder. */
#include "base/sized.h"
#include "base/text.h"
#include "communicator/agreement.h"
#include "communicator/arguments.h"
#include "communicator/blame.h"
#include "communicator/exchange.h"
#include "communicator/group_sum.h"
#include "communicator/mailbox.h"
#include "communicator/messages.h"
#include "communicator/reduction.h"
#include "pslite/memory.h"

#include <stdlib.h>
#include <string.h>

/* ---- Opening and closing ---- */

static uint64_t hash_name(const char *name) {
  uint64_t hash = 0;
  for (; *name; name++)
    hash = hash_next(hash, (unsigned char)*name);
  return hash;
}

/* Takes ownership of `members` if it succeeds. */
static pslite_status adopt(pslite_communicator *communicator, const char *name,
                           const struct member_table *members, struct error *error) {
  if (communicator && communicator->state != COMMUNICATOR_UNOPENED)
    return FAIL(error, PSLITE_INVALID,
                "this node has opened a communicator with the name %s before. Use a new name",
                text_quote(name).text);
  char *copy = strdup(name);
  struct probe_result *probes = calloc((size_t)members->count, sizeof *probes);
  if (!communicator || !copy || !probes) {
    free(copy);
    free(probes);
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  }
  for (int rank = 0; rank < members->count; rank++)
    probes[rank].awaited_worker = -1;
  communicator->name = copy;
  communicator->probes = probes;
  communicator->members = *members;
  communicator->state = COMMUNICATOR_OPEN;
  return PSLITE_OK;
}

static pslite_status check_options(pslite_node *node, const pslite_communicator_options *options,
                                   struct error *error) {
  if (!node->worker || !node->server)
    return FAIL(error, PSLITE_INVALID,
                "a member must be a server and a worker at once. Start it with DMLC_ROLE=joint");
  if (!(options->timeout >= 0))
    return FAIL(error, PSLITE_INVALID, "`timeout` is %g, but must be seconds, or 0 for none",
                options->timeout);
  if (options->flags & ~(uint32_t)PSLITE_CALLBACK_THREAD)
    return FAIL(error, PSLITE_INVALID, "unknown flags %#x", options->flags);
  return PSLITE_OK;
}

static pslite_status open_communicator(pslite_node *node,
                                       const pslite_communicator_options *options,
                                       pslite_communicator **opened, struct error *error) {
  const char *name = options->name ? options->name : "";
  struct member_table members = {0};
  struct mailbox *mailbox = NULL;
  pslite_status status = node_refuse_guest(node, "communicators", error);
  if (status == PSLITE_OK)
    status = check_options(node, options, error);
  if (status == PSLITE_OK)
    status = members_init(&members, node, options->members, options->member_count, error);
  if (status == PSLITE_OK)
    status = mailbox_open(node, &mailbox, error);
  if (status == PSLITE_OK) {
    mailbox_lock(mailbox);
    pslite_communicator *communicator = mailbox_find(mailbox, hash_name(name));
    status = adopt(communicator, name, &members, error);
    if (status == PSLITE_OK) {
      communicator->timeout = options->timeout;
      communicator->flags = options->flags;
      *opened = communicator;
    }
    mailbox_unlock_in_call(mailbox);
  }
  if (status != PSLITE_OK)
    members_free(&members);
  return status;
}

pslite_status pslite_communicator_open(pslite_node *node, const pslite_communicator_options *given,
                                       pslite_communicator **opened) {
  struct error *error = &thread_error;
  if (!opened)
    return FAIL(error, PSLITE_INVALID, "%s: `communicator` is NULL", __func__);
  *opened = NULL;
  pslite_status status = node_check(node, __func__, error);
  if (status != PSLITE_OK)
    return status;
  pslite_communicator_options options;
  status = sized_read(&options, sizeof options, given, "pslite_communicator_options", error);
  if (status == PSLITE_OK)
    status = open_communicator(node, &options, opened, error);
  return status == PSLITE_OK ? status : FAIL(error, status, "%s: %s", __func__, error->text);
}

/* Fails the collectives that other members have announced, and that this one will never call. */
static void abort_early_collectives(pslite_communicator *communicator) {
  struct cluster *cluster = communicator->mailbox->node->cluster;
  struct failure failure = {0};
  failure_format(&failure, PSLITE_REJECTED, "rank %d reports: " CLOSED_REASON,
                 communicator->members.own_rank);
  for (struct list *entry; (entry = list_pop(&communicator->early_notices));) {
    struct notice *notice = notice_at(entry);
    if (notice->type == REQUEST_ANNOUNCE)
      communicator_send_failure(communicator, REQUEST_ABORT,
                                cluster_server_of_worker(cluster, notice->worker),
                                notice->call.number, &failure);
    free(notice);
  }
  failure_clear(&failure);
}

void pslite_communicator_close(pslite_communicator *communicator) {
  if (!communicator || !*communicator->mailbox->node->fork_marker)
    return;
  struct mailbox *mailbox = communicator->mailbox;
  mailbox_lock(mailbox);
  communicator->state = COMMUNICATOR_CLOSED;
  LIST_EACH (entry, &mailbox->exchanges) {
    struct exchange *exchange = CONTAINER_OF(entry, struct exchange, entry);
    if (exchange->communicator == communicator)
      exchange_fail_here(exchange, PSLITE_CANCELLED, CLOSED_REASON);
  }
  messages_reject_offers(communicator, CLOSED_REASON);
  abort_early_collectives(communicator);
  mailbox_unlock_in_call(mailbox);
}

/* ---- The ticket of an exchange ---- */

static void run_callback(void *context, pslite_ticket *ticket, pslite_status status) {
  const pslite_operation *operation = &((struct exchange *)context)->operation;
  if (operation->callback)
    operation->callback(operation->context, ticket, status);
}

static void cancel(void *context) {
  struct exchange *exchange = context;
  mailbox_lock(exchange->mailbox);
  exchange_fail_here(exchange, PSLITE_CANCELLED, "it was cancelled");
  mailbox_unlock_in_call(exchange->mailbox);
}

static void free_exchange(void *context) {
  failure_clear(&((struct exchange *)context)->failure);
  free(context);
}

static pslite_status open_ticket(struct exchange *exchange, struct error *error) {
  pslite_ticket_options options = {.struct_size = sizeof options,
                                   .flags = exchange->communicator->flags,
                                   .callback = exchange->operation.callback ? run_callback : NULL,
                                   .cancel = cancel,
                                   .destroy = free_exchange,
                                   .context = exchange};
  return public_result(pslite_ticket_open(exchange->mailbox->node, &options, &exchange->ticket),
                       error);
}

/* ---- Starting an operation ---- */

static void start_when_due(struct exchange *exchange) {
  exchange->stage = EXCHANGE_QUEUED;
  (kind_is_message(exchange->call.kind) ? messages_start_waiting
                                        : agreement_start_waiting)(exchange->communicator);
}

static void stream_done(struct push *push) {
  start_when_due(push->exchange);
}

/* Sets `*is_busy` if the operation's stream has work that must end first. No lock is needed. */
static pslite_status check_stream(const struct exchange *exchange, bool *is_busy,
                                  struct error *error) {
  void *stream = exchange->operation.stream;
  if (stream == PSLITE_NO_STREAM || (!stream && exchange->gpu.kind == DEVICE_NONE))
    return PSLITE_OK;
  struct device_event event;
  pslite_status status = device_event_begin(&exchange->gpu, stream, &event, error);
  *is_busy = event.event != NULL;
  device_event_end(&event);
  return status;
}

/* The transport holds a push back until its stream's work is done. So an empty push to this node
 * ends at the moment when the buffers are ready. Its key is unique, so it waits for no other. */
static void await_stream(struct exchange *exchange) {
  struct push push = {.rank = members_of(exchange)->own_rank,
                      .block = kind_is_message(exchange->call.kind),
                      .piece = exchange->number + 1,
                      .command = REQUEST_NOTHING,
                      .stream = exchange->operation.stream,
                      .done = stream_done};
  bool uses_gpu = exchange->gpu.kind != DEVICE_NONE;
  struct gpu_scope scope;
  struct error error = {""};
  pslite_status status =
      uses_gpu ? device_enter(&exchange->gpu, &push.stream, &scope, &error) : PSLITE_OK;
  exchange_fail_here(exchange, status, error.text);
  exchange_push(exchange, &push);
  if (uses_gpu && status == PSLITE_OK)
    device_leave(&scope);
}

static pslite_status enqueue(struct exchange *exchange, bool awaits_stream, struct error *error) {
  pslite_communicator *communicator = exchange->communicator;
  if (communicator->state != COMMUNICATOR_OPEN)
    return FAIL(error, PSLITE_INVALID, "the communicator has been closed");
  if (exchange->mailbox->has_finished)
    return FAIL(error, PSLITE_FINISHED, "this node has finished");
  struct exchange_queue *queue =
      kind_is_message(exchange->call.kind) ? &communicator->messages : &communicator->collectives;
  exchange->number = queue->next_number++;
  group_sum_offer(exchange);
  list_append(&queue->waiting, &exchange->queue_entry);
  list_append(&exchange->mailbox->exchanges, &exchange->entry);
  exchange_set_alarm(exchange, exchange->deadline == NEVER
                                   ? NEVER
                                   : exchange->deadline - blame_lead_time(exchange));
  exchange->users++;
  (awaits_stream ? await_stream : start_when_due)(exchange);
  exchange_release(exchange);
  return PSLITE_OK;
}

static pslite_status prepare(struct exchange *exchange, const pslite_operation *operation,
                             bool *awaits_stream, struct error *error) {
  double seconds = operation->deadline > 0 ? operation->deadline : exchange->communicator->timeout;
  exchange->deadline = seconds > 0 ? clock_after(seconds) : NEVER;
  exchange->timeout = exchange->deadline == NEVER ? NEVER : (int64_t)(seconds * SECOND);
  list_init(&exchange->pushes);
  pslite_status status = arguments_read(exchange, operation, error);
  if (status != PSLITE_OK)
    return status;
  exchange->piece_shift = exchange->call.piece_shift = plan_choose_piece_shift(exchange);
  reduction_prepare(exchange);
  status = check_stream(exchange, awaits_stream, error);
  return status == PSLITE_OK ? open_ticket(exchange, error) : status;
}

static pslite_status communicate(pslite_communicator *communicator,
                                 const pslite_operation *operation, pslite_ticket **ticket,
                                 struct error *error) {
  if (!operation->callback && !ticket)
    return FAIL(error, PSLITE_INVALID,
                "give a ticket or a callback, to learn when it has completed");
  struct mailbox *mailbox = communicator->mailbox;
  struct exchange *exchange =
      calloc(1, sizeof *exchange + (size_t)communicator->members.count * sizeof(struct partner));
  if (!exchange)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  exchange->mailbox = mailbox;
  exchange->communicator = communicator;
  bool awaits_stream = false;
  pslite_status status = prepare(exchange, operation, &awaits_stream, error);
  if (status != PSLITE_OK) {
    free(exchange);
    return status;
  }
  pslite_ticket *handle = exchange->ticket;
  if (ticket)
    *ticket = handle;
  mailbox_lock(mailbox);
  status = enqueue(exchange, awaits_stream, error);
  mailbox_unlock_in_call(mailbox);
  if (status != PSLITE_OK) {
    exchange->operation.callback = NULL;
    (void)pslite_ticket_complete(handle, PSLITE_OK, NULL);
    if (ticket)
      *ticket = NULL;
  }
  if (!ticket || status != PSLITE_OK)
    pslite_release(handle);
  return status;
}

pslite_status pslite_communicate(pslite_communicator *communicator, const pslite_operation *given,
                                 pslite_ticket **ticket) {
  struct error *error = &thread_error;
  if (ticket)
    *ticket = NULL;
  if (!communicator || !given)
    return FAIL(error, PSLITE_INVALID, "%s: the %s is NULL", __func__,
                communicator ? "operation" : "communicator");
  pslite_status status = node_check(communicator->mailbox->node, __func__, error);
  if (status != PSLITE_OK)
    return status;
  pslite_operation operation;
  status = sized_read(&operation, sizeof operation, given, "pslite_operation", error);
  if (status == PSLITE_OK)
    status = communicate(communicator, &operation, ticket, error);
  return status == PSLITE_OK ? status : FAIL(error, status, "%s: %s", __func__, error->text);
}
