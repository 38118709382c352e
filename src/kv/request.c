/* The life of a worker's request. request_issue starts it, part_done runs as each of its parts
 * ends, and complete ends its ticket. The struct is reused once the ticket has been released. */
#include "kv/worker.h"

#include <stdlib.h>

_Static_assert((int)PSLITE_PUSH == (int)WIRE_PUSH && (int)PSLITE_PULL == (int)WIRE_PULL,
               "operations go on the wire as they are");

static struct request *request_of(pslite_ticket *ticket) {
  return CONTAINER_OF(ticket, struct request, ticket);
}

static void put_buffer(const struct request *request, struct buffer *buffer) {
  if (UNLIKELY(buffer->address))
    memory_put_buffer(request->worker->node->memory, buffer);
}

/* Releases everything but the results that the caller may still ask for. */
static void put_working_buffers(struct request *request) {
  for (size_t i = 0; i < request->part_count; i++) {
    struct call *call = &request->parts[i].call;
    put_buffer(request, &call->answer);
    put_buffer(request, &call->answer_lengths);
    if (UNLIKELY(call->failure.status != PSLITE_OK))
      failure_clear(&call->failure);
  }
  put_buffer(request, &request->key_parts);
  put_buffer(request, &request->layout);
  if (UNLIKELY(request->uses_gpu))
    request_close_gpu(request);
}

static void clear_request(struct request *request) {
  request->part_count = 0;
  put_buffer(request, &request->parts_buffer);
  put_buffer(request, &request->answer);
  put_buffer(request, &request->answer_lengths);
  if (UNLIKELY(request->ticket.failure.status != PSLITE_OK))
    failure_clear(&request->ticket.failure);
}

static bool may_use_spares(const pslite_worker *worker) {
  return worker->only_loop && loop_is_in_callback(worker->only_loop);
}

static void recycle(pslite_ticket *ticket) {
  struct request *request = request_of(ticket);
  pslite_worker *worker = request->worker;
  clear_request(request);
  if (may_use_spares(worker) && !worker->spare_request) {
    worker->spare_request = request;
    return;
  }
  spinlock_take(&worker->lock);
  free_list_put(&worker->unused_requests, &request->unused);
  spinlock_give(&worker->lock);
}

static struct request *take_request(pslite_worker *worker) {
  if (may_use_spares(worker) && worker->spare_request) {
    struct request *spare = worker->spare_request;
    worker->spare_request = NULL;
    return spare;
  }
  spinlock_take(&worker->lock);
  struct free_entry *unused = free_list_take(&worker->unused_requests);
  struct request *request =
      LIKELY(unused) ? CONTAINER_OF(unused, struct request, unused) : calloc(1, sizeof *request);
  if (!unused && request) {
    request->worker = worker;
    list_append(&worker->all_requests, &request->entry);
  }
  spinlock_give(&worker->lock);
  return request;
}

void requests_free(pslite_worker *worker) {
  LIST_EACH (entry, &worker->all_requests) {
    struct request *request = CONTAINER_OF(entry, struct request, entry);
    clear_request(request);
    free(request);
  }
}

/* ---- Completing ---- */

/* The request that takes the spare count completes on the same loop, and so only after the callback
 * that issued it has returned. A wait for all requests therefore outlasts that callback. */
static bool take_spare_count(pslite_worker *worker) {
  if (!may_use_spares(worker) || !worker->has_spare_count)
    return false;
  worker->has_spare_count = false;
  return true;
}

static void complete(struct task *task) {
  struct request *request = CONTAINER_OF(task, struct request, completion_task);
  pslite_worker *worker = request->worker;
  if (UNLIKELY(request->ticket.failure.status != PSLITE_OK) && !request->has_ticket_or_callback) {
    spinlock_take(&worker->lock);
    failure_record(&worker->unreported_failure, request->ticket.failure.status,
                   failure_message(&request->ticket.failure));
    spinlock_give(&worker->lock);
  }
  bool offers_count = may_use_spares(worker);
  if (offers_count)
    worker->has_spare_count = true;
  ticket_complete(&request->ticket);
  if (offers_count && !take_spare_count(worker))
    return;
  if (atomic_fetch_sub(&worker->in_flight, 1) == 1 && atomic_load(&worker->waiters))
    wakeup_all(&worker->node->wakeup);
}

/* Returns the failure to report, or NULL. A cancelled part is chosen only if no part failed for
 * another reason, because that other failure may have caused the cancel. */
static const struct failure *choose_failure(const struct request *request) {
  const struct failure *worst = NULL;
  for (size_t i = 0; i < request->part_count; i++) {
    const struct failure *failure = &request->parts[i].call.failure;
    if (failure->status != PSLITE_OK && (!worst || worst->status == PSLITE_CANCELLED))
      worst = failure;
  }
  return worst;
}

/* The message of a failed push names the parts that succeeded, because repeating the whole push
 * would add their keys twice. */
static void fail_request(struct request *request, const struct failure *cause) {
  size_t count = 0;
  int first = 0;
  for (size_t i = 0; i < request->part_count; i++)
    if (request->parts[i].call.failure.status == PSLITE_OK && !count++)
      first = request->parts[i].server;
  if (count && (request->operation & PSLITE_PUSH))
    failure_format(
        &request->ticket.failure, cause->status,
        "%s\n  %zu of this push's %zu parts succeeded, the first on server %d. Those keys have "
        "been pushed, so don't repeat them.",
        failure_message(cause), count, request->part_count, first);
  else
    failure_record(&request->ticket.failure, cause->status, failure_message(cause));
}

static void assemble_answer(struct request *request) {
  struct error error;
  pslite_status status = request_assemble(request, &error);
  if (UNLIKELY(status != PSLITE_OK))
    failure_record(&request->ticket.failure, status, error.text);
}

/* Runs once, when the last part has ended. */
static void finish_request(struct request *request) {
  struct task *task = &request->completion_task;
  const struct failure *failure = choose_failure(request);
  if (UNLIKELY(failure))
    fail_request(request, failure);
  else if (request->operation & PSLITE_PULL)
    assemble_answer(request);
  put_working_buffers(request);
  task->run = complete;
  if (request->ticket.on_callback_thread)
    executor_post(request->worker->node->executor, task);
  else
    complete(task);
}

static void cancel_part(struct task *task) {
  struct part *part = CONTAINER_OF(task, struct part, cancel_task);
  call_cancel(&part->call);
  ticket_drop(&part->request->ticket);
}

static void cancel(pslite_ticket *ticket) {
  struct request *request = request_of(ticket);
  if (atomic_exchange(&request->is_cancelled, true))
    return;
  for (size_t i = 0; i < request->part_count; i++) {
    struct part *part = &request->parts[i];
    ticket_hold(ticket);
    part->cancel_task.run = cancel_part;
    call_post(&part->call, &part->cancel_task);
  }
}

static bool fails_together(const struct request *request) {
  return UNLIKELY(request->worker->options.flags & PSLITE_FAIL_TOGETHER) && request->part_count > 1;
}

/* Under PSLITE_FAIL_TOGETHER, a part that no handler has seen cancels the other parts. Only parts
 * that have been issued can be cancelled, so the later of these two events does it. After
 * STATUS_MOVED, the servers end the other parts themselves. */
enum { ALL_ISSUED = 1, ONE_UNHANDLED = 2 };

static void note_event(struct request *request, unsigned event) {
  if ((atomic_fetch_or(&request->events, event) | event) == (ALL_ISSUED | ONE_UNHANDLED))
    cancel(&request->ticket);
}

static void part_done(struct task *task) {
  const struct part *part = CONTAINER_OF(task, struct part, call.task);
  struct request *request = part->request;
  if (fails_together(request) && part->call.fate != PSLITE_FATE_HANDLED &&
      part->call.failure.status != STATUS_MOVED)
    note_event(request, ONE_UNHANDLED);
  if (request->part_count <= 1 || atomic_fetch_sub(&request->unfinished, 1) == 1)
    finish_request(request);
}

static const struct ticket_kind request_kind = {
    .on_data_path = true, .cancel = cancel, .destroy = recycle};

/* ---- Issuing ---- */

static uint64_t pull_size_of(const struct request *request, const struct call *call) {
  const pslite_transfer *transfer = &request->transfer;
  if (!call->any_lengths)
    return call->out_size;
  if (!(request->worker->options.flags & PSLITE_TELL_OUT_SIZE))
    return 0;
  return request->part_count == 1
             ? transfer->out_size
             : transfer->out_size / transfer->key_count * call->request.wire.key_count;
}

/* Fills in the fields of a part's call that request_split has not set. */
static void describe_call(struct request *request, struct part *part, int64_t deadline,
                          bool unattended, const struct routed_request *routed) {
  struct call *call = &part->call;
  struct wire_message *wire = &call->request.wire;
  wire->extension =
      (struct wire_extension){.tag = request->transfer.tag, .epoch = request->map->epoch};
  if (UNLIKELY(routed)) {
    wire->extension.epoch = routed->epoch;
    wire->extension.sequence = routed->sequence | (routed->is_repeated ? WIRE_REPEATED : 0);
    wire->extension.settled = routed->settled;
  }
  unsigned flags = request->operation | (call->request.lengths ? WIRE_LENGTHS : 0) |
                   wire_extension_flag(&wire->extension);
  wire->head = (struct wire_head){.type = WIRE_REQUEST, .flags = (uint8_t)flags};
  wire->command = request->transfer.command;
  wire->priority = request->transfer.priority;
  wire->app = request->worker->options.app;
  wire->pull_size = pull_size_of(request, call);
  call->request.region = request->layout.region;
  call->request.stream_wait = NULL;
  call->request.gpu = NULL;
  call->out_gpu = NULL;
  if (UNLIKELY(request->uses_gpu))
    request_describe_gpu(request, call);
  call->routing = &request->worker->routing;
  call->deadline = deadline;
  call->type = request->worker->type.text[0] ? &request->worker->type : NULL;
  call->is_unattended = unattended;
  call->done = part_done;
  part->request = request;
}

static void clear_unused_fields(pslite_transfer *transfer, unsigned operation) {
  if (!(operation & PSLITE_PUSH)) {
    transfer->values = NULL;
    transfer->values_size = 0;
    transfer->lengths = NULL;
  }
  if (!(operation & PSLITE_PULL)) {
    transfer->out_size = 0;
    transfer->out_lengths = NULL;
    transfer->found_lengths = NULL;
  }
}

/* With replicas, another server's answer may wait for this node, which follows some of its shards.
 */
static bool needs_own_node(const struct request *request) {
  if (cluster_replicas(request->worker->node->cluster) > 1)
    return true;
  int rank = pslite_rank(request->worker->node, PSLITE_SERVER);
  for (size_t i = 0; i < request->part_count; i++)
    if (request->parts[i].server == rank)
      return true;
  return false;
}

static pslite_status prepare(struct request *request, struct error *error) {
  if (LIKELY(!request->transfer.stream) && !device_in_use())
    return request_split(request, error);
  pslite_status status = request_open_gpu(request, error);
  if (status == PSLITE_OK)
    status = request_split(request, error);
  return status == PSLITE_OK && request->uses_gpu ? request_check_gpu(request, error) : status;
}

static inline pslite_status issue(pslite_worker *worker, unsigned operation,
                                  const pslite_transfer *transfer,
                                  const struct routed_request *routed, pslite_ticket **ticket,
                                  struct error *error) {
  struct request *request = take_request(worker);
  if (UNLIKELY(!request))
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  request->transfer = *transfer;
  transfer = &request->transfer;
  clear_unused_fields(&request->transfer, operation);
  request->operation = operation;
  request->answer_size = 0;
  request->map = routed && routed->map ? routed->map : worker_map(worker);
  request->table = LIKELY(worker->is_placed_by_program)
                       ? worker->view->table
                       : client_update_routes(worker->node->worker);
  pslite_status status = prepare(request, error);
  if (UNLIKELY(status != PSLITE_OK)) {
    request->part_count = 0;
    put_working_buffers(request);
    recycle(&request->ticket);
    return status;
  }
  ticket_init(&request->ticket, &request_kind, worker->node, ticket != NULL);
  request->ticket.callback = transfer->callback;
  request->ticket.context = transfer->context;
  request->ticket.on_callback_thread =
      transfer->callback && (worker->options.flags & PSLITE_CALLBACK_THREAD);
  if (worker->node->server && UNLIKELY(worker_blocks_own_handler(worker)))
    request->ticket.needs_callback_thread = needs_own_node(request);
  request->has_ticket_or_callback = ticket || transfer->callback;
  /* These stores may be relaxed, because call_issue publishes them to the other threads. */
  atomic_store_explicit(&request->is_cancelled, false, memory_order_relaxed);
  atomic_store_explicit(&request->unfinished, request->part_count, memory_order_relaxed);
  if (!take_spare_count(worker))
    atomic_fetch_add(&worker->in_flight, 1);
  if (ticket)
    *ticket = &request->ticket;

  /* Issuing the last part may end the request, so the loop works on copies of its fields. */
  int64_t deadline = transfer->deadline > 0 ? clock_after(transfer->deadline) : NEVER;
  bool unattended = request->ticket.on_callback_thread || (!ticket && transfer->callback);
  struct part *parts = request->parts;
  size_t part_count = request->part_count;
  bool may_cancel_parts = fails_together(request);
  if (may_cancel_parts) {
    atomic_store_explicit(&request->events, 0, memory_order_relaxed);
    ticket_hold(&request->ticket);
  }
  for (size_t i = 0; i < part_count; i++) {
    describe_call(request, &parts[i], deadline, unattended, routed);
    call_issue(&parts[i].call);
  }
  if (may_cancel_parts) {
    note_event(request, ALL_ISSUED);
    ticket_drop(&request->ticket);
  }
  /* A request without keys sends nothing, but completes in the same way as any other. */
  if (UNLIKELY(!part_count)) {
    request->only_part.request = request;
    request->only_part.call.route = request->table->routes[0];
    request->only_part.call.done = part_done;
    call_skip(&request->only_part.call);
  }
  return PSLITE_OK;
}

pslite_status request_issue(pslite_worker *worker, unsigned operation,
                            const pslite_transfer *transfer, pslite_ticket **ticket,
                            struct error *error) {
  return issue(worker, operation, transfer, NULL, ticket, error);
}

pslite_status worker_issue_routed(pslite_worker *worker, unsigned operation,
                                  const pslite_transfer *transfer, struct routed_request routed,
                                  pslite_ticket **ticket, struct error *error) {
  if (UNLIKELY(atomic_load(&worker->node->takes_no_requests)))
    return FAIL(error, PSLITE_FINISHED, "this node has finished");
  return issue(worker, operation, transfer, &routed, ticket, error);
}

/* ---- The results of a request that has ended ---- */

static pslite_status check_ended(pslite_ticket *ticket, const char *call, struct error *error) {
  if (!ticket)
    return FAIL(error, PSLITE_INVALID, "%s: the ticket is NULL", call);
  pslite_status status = node_check(ticket->node, call, error);
  if (status != PSLITE_OK)
    return status;
  if (ticket->kind != &request_kind)
    return FAIL(error, PSLITE_INVALID, "%s: the ticket is not that of a push or a pull", call);
  return ticket_has_ended(ticket)
             ? PSLITE_OK
             : FAIL(error, PSLITE_PENDING, "%s: the request is in flight", call);
}

pslite_status pslite_get_pulled(pslite_ticket *ticket, const void **values, size_t *size,
                                const uint64_t **lengths) {
  pslite_status status = check_ended(ticket, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  const struct request *request = request_of(ticket);
  const pslite_transfer *transfer = &request->transfer;
  if (!(request->operation & PSLITE_PULL))
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_get_pulled: the request was a push");
  if (ticket->failure.status != PSLITE_OK)
    return failure_report(&ticket->failure, &thread_error);
  bool allocates_answer = request_allocates_answer(request);
  const uint64_t *given_lengths =
      transfer->found_lengths ? transfer->found_lengths : transfer->out_lengths;
  if (values)
    *values = allocates_answer ? request->answer.address : transfer->out;
  if (size)
    *size = request->answer_size;
  if (lengths)
    *lengths = allocates_answer ? (const uint64_t *)(void *)request->answer_lengths.address
                                : given_lengths;
  return PSLITE_OK;
}

pslite_status pslite_get_fate(pslite_ticket *ticket, int server, pslite_fate *fate) {
  pslite_status status = check_ended(ticket, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  const struct request *request = request_of(ticket);
  if (!fate)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_get_fate: `fate` is NULL");
  if (server < 0 || server >= pslite_count(ticket->node, PSLITE_SERVER))
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_get_fate: the job has no server %d", server);
  *fate = PSLITE_FATE_NOT_HANDLED;
  bool first = true;
  for (size_t i = 0; i < request->part_count; i++) {
    const struct part *part = &request->parts[i];
    if (part->server != server)
      continue;
    *fate = first || *fate == part->call.fate ? part->call.fate : PSLITE_FATE_UNKNOWN;
    first = false;
  }
  return PSLITE_OK;
}
