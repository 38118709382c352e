/* The life of an operation: its turn, its streams, the passage from step to step, and its ticket.
 */
#include "publishing/worker.h"

#include "base/text.h"
#include "transport/transport.h"

#include <stdlib.h>

#define STREAM_POLL_TIME (20 * MICROSECOND)
#define MAX_RESTARTS 1000

static struct publishing_operation *operation_of(pslite_ticket *ticket) {
  return CONTAINER_OF(ticket, struct publishing_operation, ticket);
}

static void put_attempt(struct publishing_operation *operation) {
  for (size_t i = 0; operation->senders && operation->senders[i].operation; i++)
    free(operation->senders[i].joined_bytes);
  free(operation->pieces);
  free(operation->parts);
  free(operation->senders);
  free(operation->allocated);
  operation->pieces = operation->parts = NULL;
  operation->senders = NULL;
  operation->allocated = NULL;
}

/* Frees all that the ticket doesn't need. A second call does nothing. */
static void put_resources(struct publishing_operation *operation) {
  for (; operation->stream_count; operation->stream_count--)
    device_event_end(&operation->streams[operation->stream_count - 1].event);
  tensor_list_clear(&operation->given);
  tensor_list_clear(&operation->published);
  free(operation->streams);
  free(operation->home_request);
  free(operation->orders);
  free(operation->stripe_replies);
  put_attempt(operation);
  operation->streams = NULL;
  operation->home_request = NULL;
  operation->orders = NULL;
  operation->stripe_replies = NULL;
}

void publishing_free(struct publishing_operation *operation) {
  put_resources(operation);
  failure_clear(&operation->failure);
  failure_clear(&operation->ticket.failure);
  free(operation);
}

/* ---- From step to step ---- */

static void run_as_callback(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  (void)status;
  publishing_run_next_step(context);
}

static void run_as_task(struct task *task) {
  publishing_run_next_step(CONTAINER_OF(task, struct publishing_operation, task));
}

/* If nothing is unanswered, a thread of the library runs the step as the callback of a request
 * without keys. So the operation's callback never runs inside its public call, and no steps nest.
 */
void publishing_continue(struct publishing_operation *operation, publishing_step next) {
  struct publishing_client *client = operation->client;
  operation->next_step = next;
  if (atomic_fetch_sub(&operation->unanswered, 1) > 1)
    return;
  pslite_transfer nothing = {
      .struct_size = sizeof nothing, .callback = run_as_callback, .context = operation};
  if (pslite_push(client->worker, &nothing, NULL) == PSLITE_OK)
    return;
  operation->task.run = run_as_task;
  executor_post(client->node->executor, &operation->task);
}

/* ---- Waiting for GPU streams ---- */

/* Returns PSLITE_PENDING while a stream has work left. */
static pslite_status test_streams(struct publishing_operation *operation, struct error *error) {
  pslite_status status = PSLITE_OK;
  for (size_t i = 0; i < operation->stream_count && status == PSLITE_OK; i++)
    status = device_event_test(&operation->streams[i].event, error);
  return status;
}

static void poll_streams(struct task *task);

/* The client stops the thread when its node ends, so the check and the post are under its lock. */
static pslite_status post_poll(struct publishing_operation *operation, struct error *error) {
  struct publishing_client *client = operation->client;
  pslite_status status = PSLITE_OK;
  operation->task.run = poll_streams;
  pthread_mutex_lock(&client->lock);
  if (atomic_load(&client->node->takes_no_requests))
    status = FAIL(error, PSLITE_FINISHED, "this node has finished");
  else if (!client->stream_waiter)
    status = executor_create("pslite-publish", &client->stream_waiter, error);
  if (status == PSLITE_OK)
    executor_post(client->stream_waiter, &operation->task);
  pthread_mutex_unlock(&client->lock);
  return status;
}

/* Each poll is a task of its own, so that a stalled stream delays no other operation. */
static void begin_when_streams_are_done(struct publishing_operation *operation) {
  struct error error;
  pslite_status status = test_streams(operation, &error);
  if (status == PSLITE_PENDING && !publishing_must_stop(operation)) {
    status = post_poll(operation, &error);
    if (status == PSLITE_OK)
      return;
  }
  publishing_fail(operation, status == PSLITE_PENDING ? PSLITE_OK : status, error.text);
  if (publishing_must_stop(operation))
    publishing_continue(operation, publishing_complete);
  else
    operation->first_step(operation);
}

static void poll_streams(struct task *task) {
  nanosleep(&(struct timespec){.tv_nsec = STREAM_POLL_TIME}, NULL);
  begin_when_streams_are_done(CONTAINER_OF(task, struct publishing_operation, task));
}

/* ---- Turns ---- */

static void begin(struct publishing_operation *operation) {
  double seconds = operation->call.deadline;
  operation->has_turn = operation->is_publish;
  operation->began_in = cluster_epoch(operation->client->node->cluster);
  operation->deadline = seconds > 0 ? clock_after(seconds) : NEVER;
  begin_when_streams_are_done(operation);
}

static void pass_turn(struct publishing_operation *operation) {
  pthread_mutex_lock(&operation->client->lock);
  struct list *entry = list_pop(&operation->name->waiting_publishes);
  operation->name->is_turn_taken = entry != NULL;
  pthread_mutex_unlock(&operation->client->lock);
  if (entry)
    publishing_continue(CONTAINER_OF(entry, struct publishing_operation, turn_entry), begin);
}

/* ---- The ticket ---- */

static void cancel(pslite_ticket *ticket) {
  struct publishing_operation *operation = operation_of(ticket);
  pthread_mutex_lock(&operation->client->lock);
  publishing_cancel_requests(operation);
  bool leaves_queue = !list_empty(&operation->turn_entry);
  list_remove(&operation->turn_entry);
  if (leaves_queue)
    failure_record(&operation->failure, PSLITE_CANCELLED, "it was cancelled");
  pthread_mutex_unlock(&operation->client->lock);
  if (leaves_queue)
    publishing_continue(operation, publishing_complete);
}

static void destroy(pslite_ticket *ticket) {
  struct publishing_operation *operation = operation_of(ticket);
  pthread_mutex_lock(&operation->client->lock);
  list_remove(&operation->entry);
  pthread_mutex_unlock(&operation->client->lock);
  publishing_free(operation);
}

void publishing_submit(struct publishing_operation *operation, publishing_step first,
                       pslite_ticket **ticket) {
  static const struct ticket_kind kind = {
      .on_data_path = true, .cancel = cancel, .destroy = destroy};
  struct publishing_client *client = operation->client;
  struct published_name *name = operation->name;
  ticket_init(&operation->ticket, &kind, client->node, ticket != NULL);
  ticket_hold(&operation->ticket); /* until the last step */
  operation->ticket.callback = operation->call.callback;
  operation->ticket.context = operation->call.context;
  operation->first_step = first;
  atomic_store(&operation->unanswered, 1);
  list_init(&operation->turn_entry);
  if (ticket)
    *ticket = &operation->ticket;
  atomic_fetch_add(&client->in_flight, 1);
  pthread_mutex_lock(&client->lock);
  list_append(&client->operations, &operation->entry);
  bool waits = operation->is_publish && name->is_turn_taken;
  name->is_turn_taken |= operation->is_publish;
  if (waits)
    list_append(&name->waiting_publishes, &operation->turn_entry);
  pthread_mutex_unlock(&client->lock);
  if (!waits)
    begin(operation);
}

/* ---- Starting again ---- */

static bool has_lost_server(const struct publishing_operation *operation) {
  struct cluster *cluster = operation->client->node->cluster;
  for (int rank = 0; rank < cluster_count(cluster, PSLITE_SERVER); rank++) {
    struct member server = cluster_member(cluster, PSLITE_SERVER, rank);
    if (server.lacks_values && server.joined_in > operation->began_in)
      return true;
  }
  return false;
}

/* A server answers PSLITE_VALUES_LOST if it lacks the call's upload, or the version that the call
 * has pinned. Neither need move with a shard. */
void publishing_end_attempt(struct publishing_operation *operation) {
  struct publishing_client *client = operation->client;
  pthread_mutex_lock(&client->lock);
  bool restarts = operation->failure.status == PSLITE_VALUES_LOST &&
                  operation->restart_count++ < MAX_RESTARTS && !has_lost_server(operation);
  if (restarts) {
    failure_clear(&operation->failure);
    operation->ignores_cancel = false;
  }
  pthread_mutex_unlock(&client->lock);
  if (!restarts || publishing_must_stop(operation)) {
    publishing_complete(operation);
    return;
  }
  publishing_release_requests(operation);
  put_attempt(operation);
  operation->first_step(operation);
}

/* ---- The end ---- */

static void retire(struct publishing_operation *operation) {
  struct publishing_client *client = operation->client;
  publishing_release_requests(operation);
  put_resources(operation);
  ticket_drop(&operation->ticket);
  if (atomic_fetch_sub(&client->in_flight, 1) == 1 && atomic_load(&client->is_finishing))
    wakeup_all(&client->node->wakeup);
}

/* Returns the failure so far, and forgets it. The steps that follow can't be cancelled. */
static struct failure take_failure(struct publishing_operation *operation) {
  pthread_mutex_lock(&operation->client->lock);
  struct failure failure = operation->failure;
  operation->failure = (struct failure){0};
  operation->ignores_cancel = true;
  operation->awaits_version = false;
  pthread_mutex_unlock(&operation->client->lock);
  return failure;
}

/* The home is closed first, because its answer tells the stripes whether an upload was committed.
 */
static void send_close(struct publishing_operation *operation) {
  if (operation->must_close_home)
    publishing_send_to_home(operation, HOME_CLOSE, 0);
  else if (operation->must_close_stripes)
    publishing_send_to_stripes(operation, STRIPE_CLOSE, 0);
}

/* A close is repeated after a broken link, because a living server would otherwise keep the call's
 * memory for as long as this node lives. */
static void after_close(struct publishing_operation *operation) {
  if (operation->must_close_home)
    (void)publishing_read_home_reply(operation, NULL);
  struct failure failure = take_failure(operation);
  if (failure.status != PSLITE_LINK_BROKEN)
    *(operation->must_close_home ? &operation->must_close_home : &operation->must_close_stripes) =
        false;
  failure_clear(&failure);
  if (!operation->must_close_home && !operation->must_close_stripes) {
    retire(operation);
    return;
  }
  send_close(operation);
  publishing_continue(operation, after_close);
}

static void set_outcome(struct publishing_operation *operation) {
  const pslite_fetch_options *call = &operation->call;
  struct failure failure = take_failure(operation);
  if (failure.status != PSLITE_OK)
    failure_format(&operation->ticket.failure, failure.status, "%s %s: %s",
                   operation->is_publish ? "publishing" : "fetching",
                   text_quote(operation->home_request->name).text, failure_message(&failure));
  if (failure.status == PSLITE_OK && call->version)
    *call->version = operation->news.version;
  if (failure.status == PSLITE_OK && call->allocated) {
    *call->allocated = operation->allocated;
    *call->allocated_count = operation->published.count;
    operation->allocated = NULL;
  }
  failure_clear(&failure);
}

/* The ticket doesn't wait for the close, which a frozen server would delay. The close is sent
 * first, so that the servers see it before this node's next call. */
void publishing_complete(struct publishing_operation *operation) {
  set_outcome(operation);
  operation->deadline = NEVER;
  send_close(operation);
  if (operation->has_turn)
    pass_turn(operation);
  ticket_complete(&operation->ticket);
  if (UNLIKELY(!transport_in_callback()))
    transport_wake_waiter(operation->client->node->worker);
  publishing_continue(operation, after_close);
}
