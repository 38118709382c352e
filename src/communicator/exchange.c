#include "communicator/exchange.h"

#include "base/text.h"
#include "communicator/describe.h"
#include "kv/worker.h"
#include "pslite/memory.h"

#include <stdlib.h>
#include <string.h>

/* A failed exchange waits this long for the rest of a piece that is arriving in its buffers. Then
 * the helper thread resets the link. */
#define PLACED_PIECE_WAIT (300 * MILLISECOND)

#define MAX_NAMED_LOSSES 3

/* ---- Ending ---- */

static void complete_ticket(struct exchange *exchange) {
  struct error error;
  if (exchange_has_failed(exchange))
    error_set(&error, "%s on the communicator %s failed: %s", describe_kind(exchange->call.kind),
              text_quote(exchange->communicator->name).text, failure_message(&exchange->failure));
  (void)pslite_ticket_complete(exchange->ticket, exchange->failure.status,
                               exchange_has_failed(exchange) ? error.text : NULL);
}

static void unlock_and_complete(struct mailbox *mailbox, bool may_run_callbacks) {
  struct list ended;
  list_init(&ended);
  LIST_EACH (entry, &mailbox->ended) {
    if (may_run_callbacks || !CONTAINER_OF(entry, struct exchange, entry)->operation.callback) {
      list_remove(entry);
      list_append(&ended, entry);
    }
  }
  if (!list_empty(&mailbox->ended))
    wakeup_all(&mailbox->wakeup);
  pthread_mutex_unlock(&mailbox->lock);
  for (struct list *entry; (entry = list_pop(&ended));)
    complete_ticket(CONTAINER_OF(entry, struct exchange, entry));
}

void mailbox_unlock(struct mailbox *mailbox) {
  unlock_and_complete(mailbox, true);
}

void mailbox_unlock_in_call(struct mailbox *mailbox) {
  unlock_and_complete(mailbox, false);
}

static void free_working_memory(struct exchange *exchange) {
  for (int rank = 0; rank < members_of(exchange)->count; rank++)
    free(exchange->partners[rank].announcement);
  free(exchange->announcements);
  plan_free(exchange->plan);
  pslite_release(exchange->group_ticket);
  if (kind_is_message(exchange->call.kind) || exchange->stage >= EXCHANGE_STARTED)
    return;
  LIST_EACH (entry, &exchange->communicator->early_notices) {
    if (notice_at(entry)->call.number == exchange->number) {
      list_remove(entry);
      free(notice_at(entry));
    }
  }
}

void exchange_release(struct exchange *exchange) {
  bool is_done = exchange->stage == EXCHANGE_AGREED && !exchange->awaited;
  if (--exchange->users || !(is_done || exchange_has_failed(exchange)))
    return;
  struct mailbox *mailbox = exchange->mailbox;
  pslite_communicator *communicator = exchange->communicator;
  free_working_memory(exchange);
  exchange->stage = EXCHANGE_ENDED;
  list_remove(&exchange->queue_entry);
  list_remove(&exchange->entry);
  list_append(&mailbox->ended, &exchange->entry);
  if ((!list_empty(&communicator->collectives.waiting) ||
       !list_empty(&communicator->messages.waiting)) &&
      list_empty(&communicator->startable_entry)) {
    list_append(&mailbox->startable, &communicator->startable_entry);
    wakeup_all(&mailbox->wakeup);
  }
}

void exchange_set_alarm(struct exchange *exchange, int64_t time) {
  exchange->alarm = time;
  if (time < exchange->mailbox->next_alarm) {
    exchange->mailbox->next_alarm = time;
    wakeup_all(&exchange->mailbox->wakeup);
  }
}

/* ---- Telling other members of a failure ---- */

pslite_status mailbox_issue(struct mailbox *mailbox, unsigned operation, pslite_transfer *transfer,
                            pslite_ticket **ticket, struct error *error) {
  if (atomic_load(&mailbox->node->takes_no_requests))
    return FAIL(error, PSLITE_FINISHED, "this node has finished");
  transfer->struct_size = sizeof *transfer;
  transfer->key_count = 1;
  return request_issue(mailbox->worker, operation, transfer, ticket, error);
}

/* An abort or a withdrawal on its way to one member. It frees itself. */
struct failure_report {
  pslite_communicator *communicator;
  enum request_type type;
  uint64_t key;
  size_t size;
  int64_t deadline;
  struct announcement call;
  char message[];
};

static void send_report(struct failure_report *report);

/* The failure itself may have reset the link, to take back a buffer. */
static void report_ended(void *context, pslite_ticket *ticket, pslite_status status) {
  struct failure_report *report = context;
  (void)ticket;
  if ((status == PSLITE_LINK_BROKEN || status == PSLITE_LIMIT || status == PSLITE_NO_MEMORY) &&
      clock_now() < report->deadline)
    send_report(report);
  else
    free(report);
}

/* The deadline is for a member that never opens a communicator. Its request would otherwise keep
 * this node from finishing. */
static void send_report(struct failure_report *report) {
  struct mailbox *mailbox = report->communicator->mailbox;
  pslite_transfer transfer = {.keys = &report->key,
                              .values = &report->call,
                              .values_size = report->size,
                              .command = (int32_t)report->type,
                              .tag = report->communicator->id,
                              .deadline = (double)mailbox->node->settings.peer_timeout / SECOND,
                              .callback = report_ended,
                              .context = report};
  struct error error;
  pslite_status status = mailbox_issue(mailbox, PSLITE_PUSH, &transfer, NULL, &error);
  if (status == PSLITE_NO_MEMORY)
    resign_for_lack_of_memory(mailbox->node);
  if (status != PSLITE_OK)
    free(report);
}

void communicator_send_failure(pslite_communicator *communicator, enum request_type type,
                               int server, uint64_t number, const struct failure *failure) {
  pslite_node *node = communicator->mailbox->node;
  size_t length = strlen(failure_message(failure));
  struct failure_report *report = malloc(sizeof *report + length);
  if (!report) {
    resign_for_lack_of_memory(node);
    return;
  }
  *report = (struct failure_report){.communicator = communicator,
                                    .type = type,
                                    .key = request_key(server, 0, 0),
                                    .size = sizeof report->call + length,
                                    .deadline = clock_now() + node->settings.peer_timeout,
                                    .call = {.number = number, .status = (int32_t)failure->status}};
  memcpy(report->message, failure_message(failure), length);
  send_report(report);
}

static bool is_gone(const struct exchange *exchange, int rank) {
  return member_is_gone(members_of(exchange), exchange->mailbox->node->cluster, rank);
}

/* A receive needs to tell nobody, because it rejects the pieces that still come. */
static void tell_partners(struct exchange *exchange) {
  const struct member_table *members = members_of(exchange);
  bool is_message = kind_is_message(exchange->call.kind);
  for (int rank = 0; rank < members->count; rank++) {
    bool is_concerned = is_message ? exchange->call.kind == PSLITE_SEND && rank == exchange->peer
                                   : rank != members->own_rank;
    if (is_concerned && !is_gone(exchange, rank))
      communicator_send_failure(
          exchange->communicator, is_message ? REQUEST_WITHDRAW : REQUEST_ABORT,
          members->by_rank[rank].server, exchange->number, &exchange->failure);
  }
}

/* ---- Failing ---- */

void operand_release(struct mailbox *mailbox, struct held_operand operand) {
  if (operand.gpu_buffer)
    gpu_arena_return(&mailbox->gpu_arena, operand.gpu_buffer, operand.gpu_size);
  if (operand.request)
    (void)pslite_reply(operand.request, NULL);
}

static void release_operands(struct exchange *exchange) {
  struct plan *plan = exchange->plan;
  for (int block = 0; plan && block < plan->block_count; block++) {
    struct inflow *inflow = *plan_inflow(plan, REQUEST_OPERAND, block);
    for (size_t piece = 0; inflow && piece < inflow->piece_count; piece++) {
      struct held_operand *operands = inflow->pieces[piece].operands;
      for (size_t i = 0; operands && i < plan_operand_capacity(members_of(exchange)); i++)
        operand_release(exchange->mailbox, operands[i]);
      free(operands);
    }
  }
}

void exchange_fail(struct exchange *exchange, pslite_status status, const char *message) {
  if (exchange->stage == EXCHANGE_ENDED || exchange_has_failed(exchange))
    return;
  failure_record(&exchange->failure, status, message);
  exchange->users++;
  tell_partners(exchange);
  LIST_EACH (entry, &exchange->pushes) {
    pslite_ticket *ticket = CONTAINER_OF(entry, struct push, entry)->ticket;
    if (ticket)
      (void)pslite_cancel(ticket);
  }
  if (exchange->group_ticket)
    (void)pslite_cancel(exchange->group_ticket);
  release_operands(exchange);
  exchange_set_alarm(exchange, exchange->users > 1 ? clock_now() + PLACED_PIECE_WAIT : NEVER);
  exchange_release(exchange);
}

void exchange_fail_here(struct exchange *exchange, pslite_status status, const char *message) {
  if (status == PSLITE_OK)
    return;
  struct error error;
  error_set(&error, "%s reports: %s",
            describe_rank(exchange->communicator, members_of(exchange)->own_rank).text, message);
  exchange_fail(exchange, status, error.text);
}

/* Appends a sentence to the message if the member is gone or has finished. */
static bool explain_absence(const struct exchange *exchange, int rank, struct error *error) {
  struct cluster *cluster = exchange->mailbox->node->cluster;
  const struct communicator_member *member = &members_of(exchange)->by_rank[rank];
  struct error reason = {"it has called pslite_finish"};
  if (is_gone(exchange, rank))
    cluster_explain_loss(cluster, PSLITE_WORKER, member->worker, &reason);
  else if (!cluster_has_finished(cluster, member->worker, member->incarnation))
    return false;
  text_append(error->text, sizeof error->text, "%srank %d is gone: %s",
              error->text[0] ? "\n  " : "", rank, reason.text);
  return true;
}

/* A receive from any member fails if one is lost, or if no other can send any more. */
static bool has_no_sender(const struct exchange *exchange, struct error *error) {
  struct cluster *cluster = exchange->mailbox->node->cluster;
  const struct member_table *members = members_of(exchange);
  int finished = 0;
  for (int rank = 0; rank < members->count; rank++) {
    const struct communicator_member *member = &members->by_rank[rank];
    if (cluster_has_finished(cluster, member->worker, member->incarnation))
      finished++;
    else if (is_gone(exchange, rank))
      return explain_absence(exchange, rank, error);
  }
  error_set(error, "all other members have called pslite_finish");
  return finished && finished == members->count - 1;
}

void exchange_check_members(struct exchange *exchange) {
  const struct member_table *members = members_of(exchange);
  if (cluster_has_all_workers(exchange->mailbox->node->cluster, members->epoch))
    return;
  struct error error = {""};
  int absent = 0;
  for (int rank = 0; rank < members->count && absent < MAX_NAMED_LOSSES; rank++)
    absent += exchange->partners[rank].awaited && explain_absence(exchange, rank, &error);
  if (absent || (exchange->call.kind == PSLITE_RECEIVE && exchange->stage == EXCHANGE_STARTED &&
                 exchange->peer == PSLITE_ANY_MEMBER && has_no_sender(exchange, &error)))
    exchange_fail(exchange, PSLITE_PEER_LOST, error.text);
}

/* ---- Pushing and copying ---- */

static void fail_for_push(const struct push *push, pslite_status status, const char *message) {
  struct exchange *exchange = push->exchange;
  bool is_lost = status == PSLITE_PEER_LOST || status == PSLITE_FINISHED;
  /* A member may complete a collective and exit before its answer to an announcement has left. */
  if (is_lost && push->command == REQUEST_ANNOUNCE && exchange->partners[push->rank].announcement)
    return;
  struct error error;
  if (is_lost)
    error_set(&error, "rank %d is gone: %s", push->rank, message);
  else
    error_set(&error, "a request from rank %d to rank %d failed: %s",
              members_of(exchange)->own_rank, push->rank, message);
  exchange_fail(exchange, is_lost ? PSLITE_PEER_LOST : status, error.text);
}

static void drop_push(struct push *push) {
  if (--push->references)
    return;
  pslite_release(push->ticket);
  free(push);
}

static void end_push(struct push *push, pslite_status status, const char *message) {
  struct exchange *exchange = push->exchange;
  list_remove(&push->entry);
  if (status != PSLITE_OK)
    fail_for_push(push, status, message);
  operand_release(exchange->mailbox, push->held);
  if (push->done && !exchange_has_failed(exchange))
    push->done(push);
  exchange_release(exchange);
}

static void push_ended(void *context, pslite_ticket *ticket, pslite_status status) {
  struct push *push = context;
  struct mailbox *mailbox = push->exchange->mailbox;
  mailbox_lock(mailbox);
  end_push(push, status, failure_message(&ticket->failure));
  drop_push(push);
  mailbox_unlock(mailbox);
}

void exchange_push(struct exchange *exchange, const struct push *given) {
  struct push *push = exchange_has_failed(exchange) ? NULL : malloc(sizeof *push);
  if (!push) {
    exchange_fail_here(exchange, PSLITE_NO_MEMORY, "out of memory");
    operand_release(exchange->mailbox, given->held);
    return;
  }
  *push = *given;
  push->exchange = exchange;
  push->key =
      request_key(members_of(exchange)->by_rank[push->rank].server, push->block, push->piece);
  push->references = 2;
  list_append(&exchange->pushes, &push->entry);
  exchange->users++;
  pslite_transfer transfer = {.keys = &push->key,
                              .values = push->values.address,
                              .values_size = push->values.size,
                              .command = push->command,
                              .tag = exchange->communicator->id,
                              .callback = push_ended,
                              .context = push,
                              .stream = push->values.is_on_gpu ? PSLITE_NO_STREAM : push->stream};
  pslite_ticket *ticket = NULL;
  struct error error;
  if (!given->is_ordered)
    exchange_unlock(exchange);
  pslite_status status = mailbox_issue(exchange->mailbox, PSLITE_PUSH, &transfer, &ticket, &error);
  if (!given->is_ordered)
    exchange_lock(exchange);
  push->ticket = ticket;
  if (status != PSLITE_OK) {
    push->references = 1;
    end_push(push, status, error.text);
  } else if (exchange_has_failed(exchange)) {
    (void)pslite_cancel(ticket);
  }
  drop_push(push);
}

pslite_status exchange_copy(const struct exchange *exchange, struct range to, struct range from,
                            struct error *error) {
  if (!from.size || to.address == from.address)
    return PSLITE_OK;
  if (!to.is_on_gpu && !from.is_on_gpu) {
    memcpy(to.address, from.address, from.size);
    return PSLITE_OK;
  }
  enum device_direction direction = !to.is_on_gpu    ? DEVICE_TO_HOST
                                    : from.is_on_gpu ? DEVICE_WITHIN
                                                     : DEVICE_FROM_HOST;
  return device_copy(exchange->gpu.device, direction, to.address, from.address, from.size, error);
}
