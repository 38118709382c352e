#include "collective/worker_operation.h"

#include "base/clock.h"
#include "collective/worker_abort.h"

#include <stdlib.h>

/* ---- The caller of these functions holds the group's lock. ---- */

/* Whichever of a cancel and a commit comes first decides the state. */
static void change_state(struct operation *operation, enum operation_state state) {
  if (operation->state == OPERATION_RUNNING)
    operation->state = state;
}

static void release_subrequest(pslite_group *group, struct subrequest *subrequest) {
  if (--subrequest->references)
    return;
  pslite_release(subrequest->ticket);
  free_list_put(&group->free_subrequests, &subrequest->free_entry);
}

static bool has_more_to_send(const struct operation *operation) {
  return operation->failure.status == PSLITE_OK &&
         operation->next_index < operation->subrequest_count;
}

/* Queues the operation if it has more to send, unless it is queued already. An operation without a
 * window goes to the front. */
static void enqueue(struct operation *operation) {
  struct list *queue = &operation->group->queue;
  if (has_more_to_send(operation) && list_empty(&operation->entry))
    list_append(operation->window == SIZE_MAX ? queue->next : queue, &operation->entry);
}

/* Returns NULL if there is no memory. */
static struct subrequest *add_subrequest(struct operation *operation, size_t index) {
  pslite_group *group = operation->group;
  struct free_entry *unused = free_list_take(&group->free_subrequests);
  struct subrequest *subrequest =
      unused ? CONTAINER_OF(unused, struct subrequest, free_entry) : calloc(1, sizeof *subrequest);
  if (!subrequest)
    return NULL;
  subrequest->operation = operation;
  subrequest->index = index;
  subrequest->awaits_stream = operation->awaits_stream;
  subrequest->ignores_cancel = operation->state == OPERATION_COMMITTED ||
                               (operation->has_commit && index == operation->first_of_attempt);
  subrequest->is_continuation = subrequest->continues = false;
  subrequest->ticket = NULL;
  subrequest->references = 2;
  list_append(&operation->subrequests, &subrequest->entry);
  group->in_flight++;
  return subrequest;
}

/* Creates the operation's next subrequest. Returns NULL if there is no memory. */
static struct subrequest *create_subrequest(struct operation *operation) {
  struct subrequest *subrequest = add_subrequest(operation, operation->next_index);
  if (!subrequest)
    return NULL;
  operation->next_index++;
  if (!has_more_to_send(operation))
    list_remove(&operation->entry);
  return subrequest;
}

/* A continuation needs a struct of its own, because the thread that sent the ended subrequest may
 * still use that one. The two swap their states, so that each keeps a buffer. */
static struct subrequest *create_continuation(struct subrequest *ended) {
  struct subrequest *subrequest = add_subrequest(ended->operation, ended->index);
  if (!subrequest)
    return NULL;
  struct subrequest_state unused = subrequest->state;
  subrequest->state = ended->state;
  ended->state = unused;
  subrequest->awaits_stream = ended->awaits_stream;
  subrequest->is_continuation = true;
  return subrequest;
}

static void remove_subrequest(pslite_group *group, struct subrequest *subrequest) {
  list_remove(&subrequest->entry);
  group->in_flight--;
  release_subrequest(group, subrequest);
}

/* Returns true if `status` is the operation's first failure, which stops it from sending more. */
static bool record_failure(struct operation *operation, pslite_status status, const char *message) {
  if (status == PSLITE_OK || operation->failure.status != PSLITE_OK)
    return false;
  failure_record(&operation->failure, status, message);
  list_remove(&operation->entry);
  return true;
}

static void cancel_subrequests(struct operation *operation, bool cancels_all) {
  LIST_EACH (entry, &operation->subrequests) {
    const struct subrequest *subrequest = CONTAINER_OF(entry, struct subrequest, entry);
    if (subrequest->ticket && (cancels_all || !subrequest->ignores_cancel))
      (void)pslite_cancel(subrequest->ticket);
  }
}

/* ---- The caller of these functions holds no lock. ---- */

static void subrequest_ended(void *context, pslite_ticket *ticket, pslite_status status);

/* If this succeeds, the operation may already have ended. If it fails, the caller must still remove
 * the subrequest. */
static pslite_status send_subrequest(pslite_group *group, struct subrequest *subrequest,
                                     struct error *error) {
  struct operation *operation = subrequest->operation;
  pslite_transfer transfer = {
      .struct_size = sizeof transfer, .callback = subrequest_ended, .context = subrequest};
  if (operation->deadline != NEVER && !subrequest->ignores_cancel) {
    int64_t left = operation->deadline - clock_now();
    transfer.deadline = (double)(left > 0 ? left : 1) / (double)SECOND;
  }
  pslite_ticket *ticket = NULL;
  pslite_status status = operation->ops->send(subrequest, &transfer,
                                              operation->is_cancellable ? &ticket : NULL, error);
  pthread_mutex_lock(&group->lock);
  subrequest->ticket = ticket;
  if (ticket && subrequest->references == 2 && operation->state == OPERATION_CANCELLED)
    (void)pslite_cancel(ticket);
  release_subrequest(group, subrequest);
  pthread_mutex_unlock(&group->lock);
  return status;
}

static void complete(struct operation *operation) {
  pslite_status status = operation->failure.status;
  struct error error;
  if (status != PSLITE_OK)
    error_set(&error, "%s failed: %s", operation->ops->name, failure_message(&operation->failure));
  if (operation->ops->ended)
    operation->ops->ended(operation);
  (void)pslite_ticket_complete(operation->ticket, status, status == PSLITE_OK ? NULL : error.text);
}

/* Ends a subrequest with `status`, whose message is in `error`. Returns a successor that the caller
 * must send, or NULL.
 *
 * An operation with more to send always has one subrequest in flight, even if the window is full.
 * So a small operation never waits behind a large one, and a deadline or a cancel always has a
 * request to act on. */
static struct subrequest *end_subrequest(struct subrequest *subrequest, pslite_status status,
                                         struct error *error) {
  struct operation *operation = subrequest->operation;
  pslite_group *group = operation->group;
  struct subrequest *successor = NULL;
  pthread_mutex_lock(&group->lock);
  operation->awaits_stream &=
      status != PSLITE_OK || subrequest->continues || !subrequest->awaits_stream;
  bool is_last = operation->subrequests.next == operation->subrequests.previous;
  bool continues = subrequest->continues && operation->failure.status == PSLITE_OK;
  if (status == PSLITE_OK && (continues || has_more_to_send(operation))) {
    if (operation->state == OPERATION_CANCELLED)
      status = FAIL(error, PSLITE_CANCELLED, "it was cancelled");
    else if ((continues || is_last) && !(successor = continues ? create_continuation(subrequest)
                                                               : create_subrequest(operation)))
      status = FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  }
  if (record_failure(operation, status, error->text)) {
    pthread_mutex_unlock(&group->lock);
    abort_on_servers(
        group, &(struct failed_operation){operation->id, operation->is_round, operation->failure});
    pthread_mutex_lock(&group->lock);
    if (operation->has_commit && (status == PSLITE_TIMED_OUT || status == PSLITE_CANCELLED))
      cancel_subrequests(operation, true);
  }
  remove_subrequest(group, subrequest);
  bool has_ended = list_empty(&operation->subrequests);
  pthread_mutex_unlock(&group->lock);
  if (has_ended)
    complete(operation);
  return successor;
}

static struct subrequest *create_within_window(pslite_group *group) {
  pthread_mutex_lock(&group->lock);
  struct operation *oldest =
      list_empty(&group->queue) ? NULL : CONTAINER_OF(group->queue.next, struct operation, entry);
  bool has_room = oldest && oldest->state != OPERATION_CANCELLED && !oldest->awaits_stream &&
                  group->in_flight < oldest->window;
  struct subrequest *subrequest = has_room ? create_subrequest(oldest) : NULL;
  /* Other operations try again when a subrequest ends. Those of a round only end together. */
  if (has_room && !subrequest && oldest->is_round)
    resign_for_lack_of_memory(group->node);
  pthread_mutex_unlock(&group->lock);
  return subrequest;
}

/* Sends `subrequest` unless it is NULL, and then as many more as the window allows. */
static void fill_window(pslite_group *group, struct subrequest *subrequest) {
  struct error error;
  while (subrequest || (subrequest = create_within_window(group))) {
    pslite_status status = send_subrequest(group, subrequest, &error);
    subrequest = status == PSLITE_OK ? NULL : end_subrequest(subrequest, status, &error);
  }
}

static void subrequest_ended(void *context, pslite_ticket *ticket, pslite_status status) {
  struct subrequest *subrequest = context;
  const struct operation *operation = subrequest->operation;
  pslite_group *group = operation->group;
  struct error error;
  status = operation->ops->answered(subrequest, ticket, public_result(status, &error), &error);
  fill_window(group, end_subrequest(subrequest, status, &error));
}

void operation_extend(struct operation *operation, size_t count) {
  pthread_mutex_lock(&operation->group->lock);
  operation->subrequest_count += count;
  enqueue(operation);
  pthread_mutex_unlock(&operation->group->lock);
}

void operation_repeat(struct operation *operation, size_t count, bool has_commit) {
  pthread_mutex_lock(&operation->group->lock);
  operation->has_commit = has_commit;
  operation->first_of_attempt = operation->subrequest_count;
  pthread_mutex_unlock(&operation->group->lock);
  operation_extend(operation, count);
}

void operation_commit(struct operation *operation, size_t count) {
  pslite_group *group = operation->group;
  pthread_mutex_lock(&group->lock);
  operation->subrequest_count += count;
  change_state(operation, OPERATION_COMMITTED);
  enqueue(operation);
  pthread_mutex_unlock(&group->lock);
}

static void run_callback(void *context, pslite_ticket *ticket, pslite_status status) {
  const struct operation *operation = context;
  if (operation->callback)
    operation->callback(operation->context, ticket, status);
}

static void cancel(void *context) {
  struct operation *operation = context;
  pthread_mutex_lock(&operation->group->lock);
  change_state(operation, OPERATION_CANCELLED);
  cancel_subrequests(operation, false);
  pthread_mutex_unlock(&operation->group->lock);
}

static void free_operation(void *context) {
  struct operation *operation = context;
  failure_clear(&operation->failure);
  free(operation);
}

/* The caller holds the group's lock. */
static void discard_unsent(pslite_group *group, struct subrequest *subrequest) {
  if (!subrequest)
    return;
  release_subrequest(group, subrequest);
  remove_subrequest(group, subrequest);
}

/* The operation joins the queue only after its first subrequest has been sent, so that a refused
 * call has sent nothing.
 *
 * Only the caller's thread may send a subrequest that awaits a stream. The first one need not await
 * it, and may end at once. So `*second` is created before, for the caller to send. */
static pslite_status send_first(struct operation *operation, struct subrequest **second,
                                struct error *error) {
  pslite_group *group = operation->group;
  pthread_mutex_lock(&group->lock);
  struct subrequest *first = create_subrequest(operation);
  if (first && operation->awaits_stream && has_more_to_send(operation) &&
      !(*second = create_subrequest(operation))) {
    discard_unsent(group, first);
    first = NULL;
  }
  pthread_mutex_unlock(&group->lock);
  if (!first)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  pslite_status status = send_subrequest(group, first, error);
  pthread_mutex_lock(&group->lock);
  if (status != PSLITE_OK) {
    remove_subrequest(group, first);
    discard_unsent(group, *second);
  } else {
    enqueue(operation);
  }
  pthread_mutex_unlock(&group->lock);
  return status;
}

/* Sends a window of subrequests at once, if the operation awaits a stream. */
static void send_first_window(struct operation *operation) {
  pslite_group *group = operation->group;
  for (;;) {
    pthread_mutex_lock(&group->lock);
    bool has_room = operation->awaits_stream && has_more_to_send(operation) &&
                    operation->next_index < operation->window;
    struct subrequest *subrequest = has_room ? create_subrequest(operation) : NULL;
    pthread_mutex_unlock(&group->lock);
    if (!subrequest)
      return;
    fill_window(group, subrequest);
  }
}

pslite_status operation_start(struct operation *operation, double deadline, pslite_ticket **ticket,
                              struct error *error) {
  pslite_group *group = operation->group;
  operation->deadline = deadline > 0 ? clock_after(deadline) : NEVER;
  operation->is_cancellable = ticket || operation->is_round;
  list_init(&operation->entry);
  list_init(&operation->subrequests);
  pslite_ticket_options options = {.struct_size = sizeof options,
                                   .flags = group->options.flags,
                                   .callback = operation->callback ? run_callback : NULL,
                                   .cancel = cancel,
                                   .destroy = free_operation,
                                   .context = operation};
  pslite_status status =
      public_result(pslite_ticket_open(group->node, &options, &operation->ticket), error);
  if (status != PSLITE_OK) {
    free(operation);
    return status;
  }
  pslite_ticket *handle = operation->ticket;
  if (ticket)
    *ticket = handle;
  struct subrequest *second = NULL;
  status = send_first(operation, &second, error);
  if (status == PSLITE_OK) {
    if (second)
      fill_window(group, second);
    send_first_window(operation);
    fill_window(group, NULL);
  } else {
    operation->callback = NULL;
    (void)pslite_ticket_complete(handle, PSLITE_OK, NULL);
    if (ticket)
      *ticket = NULL;
  }
  if (!ticket || status != PSLITE_OK)
    pslite_release(handle);
  return status;
}
