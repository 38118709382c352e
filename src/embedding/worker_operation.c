/* The life of an operation: its turn, its requests, the passage from step to step, and its ticket.
 */
#include "embedding/worker.h"
#include "kv/worker.h"
#include "transport/transport.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#define MAX_OVERLAPPING_SIZE (32 * MIB)
#define STREAM_POLL_TIME (20 * MICROSECOND)

static struct table_operation *operation_of(pslite_ticket *ticket) {
  return CONTAINER_OF(ticket, struct table_operation, ticket);
}

struct table_operation *table_operation_create(pslite_table *table) {
  pthread_mutex_lock(&table->lock);
  struct free_entry *unused = free_list_take(&table->unused_operations);
  struct table_operation *operation =
      unused ? CONTAINER_OF(unused, struct table_operation, unused) : calloc(1, sizeof *operation);
  if (unused)
    list_remove(&operation->entry);
  if (operation) {
    *operation = (struct table_operation){
        .table = table, .parts = operation->parts, .part_capacity = operation->part_capacity};
    list_init(&operation->begun_entry);
    list_init(&operation->turn_entry);
    list_append(&table->all_operations, &operation->entry);
  }
  pthread_mutex_unlock(&table->lock);
  return operation;
}

static void put_resources(struct table_operation *operation) {
  struct buffer *buffers[] = {&operation->plan, &operation->requests, &operation->staging,
                              &operation->summed, &operation->done};
  for (size_t i = 0; i < COUNT_OF(buffers); i++)
    memory_put_buffer(operation->table->node->memory, buffers[i]);
  if (stream_wait_is_needed(&operation->stream_wait))
    stream_wait_clear(&operation->stream_wait);
  free(operation->found_ids);
  operation->found_ids = NULL;
  failure_clear(&operation->failure);
  failure_clear(&operation->round_failure);
}

void table_operation_discard(struct table_operation *operation) {
  pslite_table *table = operation->table;
  put_resources(operation);
  failure_clear(&operation->ticket.failure);
  pthread_mutex_lock(&table->lock);
  free_list_put(&table->unused_operations, &operation->unused);
  pthread_mutex_unlock(&table->lock);
}

void table_operations_free(pslite_table *table) {
  LIST_EACH (entry, &table->all_operations) {
    struct table_operation *operation = CONTAINER_OF(entry, struct table_operation, entry);
    put_resources(operation);
    failure_clear(&operation->ticket.failure);
    free(operation->parts);
    free(operation);
  }
}

/* ---- From step to step ---- */

static void run_next_step(struct table_operation *operation) {
  atomic_store(&operation->unanswered, 1);
  operation->next_step(operation);
}

static void run_as_callback(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  (void)status;
  run_next_step(context);
}

static void run_as_task(struct task *task) {
  run_next_step(CONTAINER_OF(task, struct table_operation, task));
}

/* Has a thread of the library run the next step, as the callback of a request without keys. So the
 * operation's own callback never runs inside its public call, and steps never nest. */
static void run_soon(struct table_operation *operation) {
  pslite_transfer nothing = {
      .struct_size = sizeof nothing, .callback = run_as_callback, .context = operation};
  if (pslite_push(operation->table->worker, &nothing, NULL) == PSLITE_OK)
    return;
  operation->task.run = run_as_task;
  executor_post(operation->table->node->executor, &operation->task);
}

void table_operation_continue(struct table_operation *operation, operation_step next) {
  operation->next_step = next;
  if (atomic_fetch_sub(&operation->unanswered, 1) == 1)
    run_soon(operation);
}

/* A server rejects a round with PSLITE_REJECTED when another worker has given up. Any other failure
 * may be the reason for that, and so says more. */
static bool is_consequence(pslite_status status) {
  return status == PSLITE_REJECTED || status == PSLITE_CANCELLED;
}

/* The caller holds the table's lock. Requests that are sent later are cancelled too. */
static void cancel_requests(struct table_operation *operation) {
  operation->is_cancelled = true;
  for (int server = 0; server < operation->part_count && !operation->ignores_cancel; server++)
    if (operation->parts[server].ticket)
      (void)pslite_cancel(operation->parts[server].ticket);
}

/* A round that has failed at one server does not wait for the others, because they wait for workers
 * that may never come. Once shards have moved, a new server may not even know that another worker
 * has given up. */
void table_operation_fail(struct table_operation *operation, pslite_status status,
                          const char *message) {
  if (status == PSLITE_OK)
    return;
  pthread_mutex_lock(&operation->table->lock);
  if (is_consequence(operation->failure.status) && !is_consequence(status))
    failure_clear(&operation->failure);
  failure_record(&operation->failure, status, message);
  if (operation->command == TABLE_SHARE &&
      (!is_consequence(status) || (operation->map && operation->map->epoch)))
    cancel_requests(operation);
  pthread_mutex_unlock(&operation->table->lock);
}

bool table_operation_try(struct table_operation *operation, operation_action action) {
  struct error error;
  pslite_status status = action(operation, &error);
  table_operation_fail(operation, status, error.text);
  return status == PSLITE_OK;
}

bool table_operation_must_stop(struct table_operation *operation) {
  pthread_mutex_lock(&operation->table->lock);
  if (operation->is_cancelled && !operation->ignores_cancel)
    failure_record(&operation->failure, PSLITE_CANCELLED, "it was cancelled");
  if (operation->deadline != NEVER && clock_now() >= operation->deadline)
    failure_record(&operation->failure, PSLITE_TIMED_OUT, "its deadline passed");
  bool has_failed = operation->failure.status != PSLITE_OK;
  pthread_mutex_unlock(&operation->table->lock);
  return has_failed;
}

/* ---- Requests ---- */

static pslite_status read_reply(struct operation_part *part, pslite_ticket *ticket,
                                struct error *error) {
  const void *values = NULL;
  if (pslite_get_pulled(ticket, &values, &part->reply_size, NULL) != PSLITE_OK ||
      part->reply_size < sizeof *part->reply)
    return FAIL(error, PSLITE_PROTOCOL, "the answer of server %td is too short",
                part - part->operation->parts);
  part->reply = values;
  return PSLITE_OK;
}

/* The message loses its first words, because the caller has made no push-pull. */
static pslite_status read_failure(pslite_status status, struct error *error) {
  static const char start[] = "a push-pull to ";
  const char *message = pslite_last_error();
  return FAIL(error, status == PSLITE_REFUSED ? PSLITE_INVALID : status, "%s",
              strncmp(message, start, strlen(start)) == 0 ? message + strlen(start) : message);
}

/* Without replicas a push has no sequence, so a server could not tell that it comes again. */
static bool could_apply_twice(const struct operation_part *part, pslite_ticket *ticket) {
  const struct table_operation *operation = part->operation;
  pslite_fate fate = PSLITE_FATE_NOT_HANDLED;
  if (operation->exchange.command == TABLE_PUSH && !operation->sequence.number)
    (void)pslite_get_fate(ticket, (int)(part - operation->parts), &fate);
  return fate == PSLITE_FATE_UNKNOWN;
}

/* After a failure, the worker can't know what credit the server still honours. */
static void note_answer(void *context, pslite_ticket *ticket, pslite_status status) {
  struct operation_part *part = context;
  struct table_operation *operation = part->operation;
  struct error error;
  part->has_moved = status == STATUS_MOVED;
  if (UNLIKELY(part->has_moved) && could_apply_twice(part, ticket)) {
    part->has_moved = false;
    table_operation_fail(operation, PSLITE_PEER_LOST,
                         "a server gave its shards away, and was lost before it had answered. The "
                         "push may have been applied");
  } else if (LIKELY(!part->has_moved)) {
    status = status == PSLITE_OK ? read_reply(part, ticket, &error) : read_failure(status, &error);
    table_operation_fail(operation, status, error.text);
  }
  pthread_mutex_lock(&operation->table->lock);
  struct table_credit *credit = &operation->table->credits[part - operation->parts];
  if (status == PSLITE_OK)
    credit->granted = max_size(credit->granted, part->reply->granted);
  else
    credit->spent = credit->granted;
  pthread_mutex_unlock(&operation->table->lock);
  if (atomic_fetch_sub(&operation->unanswered, 1) == 1)
    run_next_step(operation);
}

/* Makes `ticket` the part's, and releases the previous one. */
static void replace_ticket(struct operation_part *part, pslite_ticket *ticket) {
  struct table_operation *operation = part->operation;
  pthread_mutex_lock(&operation->table->lock);
  pslite_ticket *previous = part->ticket;
  part->ticket = ticket;
  if (ticket && operation->is_cancelled && !operation->ignores_cancel)
    (void)pslite_cancel(ticket);
  pthread_mutex_unlock(&operation->table->lock);
  pslite_release(previous);
}

void table_operation_send(struct table_operation *operation, int server) {
  pslite_table *table = operation->table;
  struct operation_part *part = &operation->parts[server];
  enum table_command command = operation->exchange.command;
  size_t run_count = table_command_has_shards(command) ? part->run_count : 0;
  pthread_mutex_lock(&table->lock);
  uint64_t spent = table->credits[server].spent;
  pthread_mutex_unlock(&table->lock);
  *part->request =
      (struct table_request){.declaration = *table_declaration(table),
                             .first_epoch = (uint32_t)atomic_load(&table->first_epoch),
                             .restart_count = operation->restart_count,
                             .spent = spent,
                             .number = operation->round_id,
                             .lr = operation->lr,
                             .id_count = (uint16_t)part->id_count,
                             .flags = (uint16_t)(operation->exchange.flags |
                                                 (operation->is_repeating ? TABLE_REPEATS : 0)),
                             .run_count = (uint32_t)run_count};
  int64_t left = operation->deadline == NEVER ? 0 : operation->deadline - clock_now();
  pslite_transfer transfer = {
      .struct_size = sizeof transfer,
      .keys = &part->key,
      .key_count = 1,
      .values = part->request,
      .values_size =
          table_request_size(table_declaration(table), command, part->id_count, run_count),
      .command = (int32_t)command,
      .deadline = operation->deadline == NEVER ? 0 : (double)(left > 0 ? left : 1) / SECOND,
      .callback = note_answer,
      .context = part};
  pslite_ticket *ticket = NULL;
  atomic_fetch_add(&operation->unanswered, 1);
  struct routed_request routed = {.epoch = operation->map->epoch};
  if (operation->sequence.number)
    routed = (struct routed_request){.epoch = routed.epoch,
                                     .sequence = operation->sequence.number,
                                     .settled = operation->settled,
                                     .is_repeated = operation->is_repeating};
  struct error error;
  pslite_status status = worker_issue_routed(table->worker, PSLITE_PUSH | PSLITE_PULL, &transfer,
                                             routed, &ticket, &error);
  if (status != PSLITE_OK) {
    table_operation_fail(operation, status, error.text);
    atomic_fetch_sub(&operation->unanswered, 1);
  }
  replace_ticket(part, ticket);
}

/* ---- Waiting for a GPU stream ---- */

/* The wait polls, so that it ends when the operation is cancelled or the node ends. */
static void await_stream(struct task *task) {
  struct table_operation *operation = CONTAINER_OF(task, struct table_operation, task);
  pslite_status status = PSLITE_OK;
  while ((status = stream_wait_test(&operation->stream_wait)) == PSLITE_PENDING &&
         !table_operation_must_stop(operation)) {
    if (atomic_load(&operation->table->node->takes_no_requests))
      table_operation_fail(operation, PSLITE_FINISHED, "this node has finished");
    nanosleep(&(struct timespec){.tv_nsec = STREAM_POLL_TIME}, NULL);
  }
  if (status != PSLITE_PENDING)
    table_operation_fail(operation, status, failure_message(&operation->stream_wait.failure));
  table_operation_continue(operation, operation->first_step);
}

static void stop_stream_waiter(void *context) {
  executor_destroy(context);
}

static pslite_status start_stream_waiter(pslite_table *table, struct error *error) {
  pslite_status status = executor_create("pslite-table", &table->stream_waiter, error);
  if (status == PSLITE_OK &&
      pslite_at_end(table->node, stop_stream_waiter, table->stream_waiter) != PSLITE_OK) {
    executor_destroy(table->stream_waiter);
    status = FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  }
  if (status != PSLITE_OK)
    table->stream_waiter = NULL;
  return status;
}

/* ---- Maps ---- */

/* The caller holds the table's lock, and none of the operation's requests is in flight. */
static bool make_room_for_servers(struct table_operation *operation, int count) {
  pslite_table *table = operation->table;
  if (UNLIKELY(count > table->credit_count)) {
    struct table_credit *credits = reallocarray(table->credits, (size_t)count, sizeof *credits);
    if (!credits)
      return false;
    for (table->credits = credits; table->credit_count < count; table->credit_count++)
      credits[table->credit_count] = (struct table_credit){0};
  }
  if (UNLIKELY(count > operation->part_capacity)) {
    struct operation_part *parts = reallocarray(operation->parts, (size_t)count, sizeof *parts);
    if (!parts)
      return false;
    operation->parts = parts;
    operation->part_capacity = count;
  }
  for (int server = operation->part_count; server < count; server++)
    operation->parts[server] =
        (struct operation_part){.operation = operation, .key = table_key(table, server)};
  operation->part_count = count;
  return true;
}

static bool pulls(const struct table_operation *operation) {
  return operation->command == TABLE_PULL || operation->command == TABLE_PEEK;
}

/* The caller holds the table's lock. With replicas, a call that reads is made again if its server
 * dies, and must then not see what a later call has changed. */
static bool may_begin(const struct table_operation *operation, const struct shard_map *map) {
  const pslite_table *table = operation->table;
  if (operation->begun_entry.previous == &table->begun_operations)
    return true;
  const struct table_operation *previous =
      CONTAINER_OF(operation->begun_entry.previous, struct table_operation, begun_entry);
  bool disturbs = previous->command == TABLE_COUNT || (pulls(previous) && !pulls(operation));
  return !operation->map && map == table->map && !(table->has_replicas && disturbs);
}

/* Returns false if the operation is held. One that was cancelled goes on at once, to fail. */
static bool take_map(struct table_operation *operation, operation_step step) {
  pslite_table *table = operation->table;
  pthread_mutex_lock(&table->lock);
  if (list_empty(&operation->begun_entry))
    list_append(&table->begun_operations, &operation->begun_entry);
  const struct shard_map *map = worker_map(table->worker);
  bool begins = may_begin(operation, map);
  bool is_held = operation->is_held =
      !begins && (!operation->is_cancelled || operation->ignores_cancel);
  if (is_held) {
    operation->held_step = step;
    operation->held_since = clock_now();
  } else if (make_room_for_servers(operation, (int)map->server_count)) {
    operation->map = map;
    operation->is_placed = false;
    table->map = begins && operation->has_turn ? map : table->map;
  } else {
    failure_record(&operation->failure, PSLITE_NO_MEMORY, "out of memory");
  }
  pthread_mutex_unlock(&table->lock);
  return !is_held;
}

/* The time for which the operation was held does not count against its deadline. */
static void resume(struct table_operation *operation) {
  if (operation->deadline != NEVER)
    operation->deadline += clock_now() - operation->held_since;
  table_operation_change_map(operation, operation->held_step);
}

void table_operation_change_map(struct table_operation *operation, operation_step next) {
  if (take_map(operation, next))
    next(operation);
}

/* The caller holds the table's lock. If the result is true, it must continue with `resume`. */
static bool stop_holding(struct table_operation *operation) {
  bool was_held = operation->is_held;
  operation->is_held = false;
  return was_held;
}

static void leave_begun_operations(struct table_operation *operation) {
  pslite_table *table = operation->table;
  struct list *begun = &table->begun_operations;
  pthread_mutex_lock(&table->lock);
  list_remove(&operation->begun_entry);
  struct table_operation *first =
      list_empty(begun) ? NULL : CONTAINER_OF(begun->next, struct table_operation, begun_entry);
  bool resumes = first && stop_holding(first);
  pthread_mutex_unlock(&table->lock);
  if (resumes)
    table_operation_continue(first, resume);
}

/* ---- Turns ---- */

static void begin_steps(struct table_operation *operation) {
  pslite_table *table = operation->table;
  operation->deadline =
      operation->call.deadline > 0 ? clock_after(operation->call.deadline) : NEVER;
  struct error error;
  bool waits = stream_wait_is_needed(&operation->stream_wait);
  if (waits && !table->stream_waiter)
    table_operation_fail(operation, start_stream_waiter(table, &error), error.text);
  if (waits && table->stream_waiter) {
    operation->task.run = await_stream;
    executor_post(table->stream_waiter, &operation->task);
  } else {
    operation->first_step(operation);
  }
}

static void begin_turn(struct table_operation *operation) {
  operation->has_turn = true;
  table_operation_change_map(operation, begin_steps);
}

static void pass_turn(struct table_operation *operation) {
  pslite_table *table = operation->table;
  if (!operation->has_turn)
    return;
  operation->has_turn = false;
  pthread_mutex_lock(&table->lock);
  struct list *entry = list_pop(&table->waiting_operations);
  table->is_turn_taken = entry != NULL;
  pthread_mutex_unlock(&table->lock);
  if (entry)
    table_operation_continue(CONTAINER_OF(entry, struct table_operation, turn_entry), begin_turn);
}

void table_operation_pass_turn(struct table_operation *operation) {
  size_t size = operation->overlapping_size =
      operation->requests.capacity + operation->plan.capacity + operation->staging.capacity +
      operation->summed.capacity;
  if (atomic_fetch_add(&operation->table->overlapping_size, size) + size < MAX_OVERLAPPING_SIZE)
    pass_turn(operation);
}

/* ---- The ticket ---- */

/* A round keeps its place in the queue, because the other workers count it. */
static void cancel(pslite_ticket *ticket) {
  struct table_operation *operation = operation_of(ticket);
  pslite_table *table = operation->table;
  pthread_mutex_lock(&table->lock);
  cancel_requests(operation);
  bool leaves_queue = !list_empty(&operation->turn_entry) && operation->command != TABLE_SHARE;
  if (leaves_queue) {
    list_remove(&operation->turn_entry);
    failure_record(&operation->failure, PSLITE_CANCELLED, "it was cancelled");
  }
  bool resumes = !operation->ignores_cancel && stop_holding(operation);
  pthread_mutex_unlock(&table->lock);
  if (leaves_queue || resumes)
    table_operation_continue(operation, resumes ? resume : table_operation_complete);
}

static void recycle(pslite_ticket *ticket) {
  table_operation_discard(operation_of(ticket));
}

void table_operation_submit(struct table_operation *operation, operation_step first,
                            pslite_ticket **ticket) {
  static const struct ticket_kind kind = {
      .on_data_path = true, .cancel = cancel, .destroy = recycle};
  pslite_table *table = operation->table;
  ticket_init(&operation->ticket, &kind, table->node, ticket != NULL);
  operation->ticket.callback = operation->call.callback;
  operation->ticket.context = operation->call.context;
  operation->first_step = first;
  operation->deadline = NEVER;
  operation->lr = atomic_load(&table->lr);
  atomic_store(&operation->unanswered, 1);
  if (ticket)
    *ticket = &operation->ticket;
  atomic_fetch_add(&table->in_flight, 1);
  pthread_mutex_lock(&table->lock);
  operation->restart_count = control_restart_count(table->node->control);
  bool waits = table->is_turn_taken;
  table->is_turn_taken = true;
  if (waits)
    list_append(&table->waiting_operations, &operation->turn_entry);
  pthread_mutex_unlock(&table->lock);
  if (!waits)
    begin_turn(operation);
}

void table_operation_complete(struct table_operation *operation) {
  pslite_table *table = operation->table;
  atomic_fetch_sub(&table->overlapping_size, operation->overlapping_size);
  if (operation->command == TABLE_SHARE)
    atomic_store(&table->needed_restart_count,
                 operation->failure.status == PSLITE_OK ? 0 : operation->restart_count + 1);
  leave_begun_operations(operation);
  pass_turn(operation);
  for (int server = 0; server < operation->part_count; server++)
    replace_ticket(&operation->parts[server], NULL);
  if (operation->failure.status != PSLITE_OK) {
    failure_format(&operation->ticket.failure, operation->failure.status, "%s table \"%s\": %s%s",
                   operation->name, table_declaration(table)->name,
                   failure_message(&operation->failure),
                   operation->has_changed_rows ? "\n  A part of the call has been applied." : "");
  } else {
    if (operation->call.found_count)
      *operation->call.found_count = operation->found_count;
    if (operation->command == TABLE_LIST) {
      *operation->call.found_ids = operation->found_ids;
      operation->found_ids = NULL;
    }
  }
  put_resources(operation);
  ticket_complete(&operation->ticket);
  if (UNLIKELY(!transport_in_callback()))
    transport_wake_waiter(table->node->worker);
  if (atomic_fetch_sub(&table->in_flight, 1) == 1 && atomic_load(&table->is_awaited))
    wakeup_all(&table->node->wakeup);
}
