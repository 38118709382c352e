#include "collective/worker.h"

#include "base/clock.h"
#include "base/sized.h"
#include "collective/membership.h"
#include "pslite/compose.h"

#include <stdlib.h>

/* ---- Flights; the group's lock is held, where they don't take it ---- */

static struct flight *flight_at(struct list *entry) {
  return CONTAINER_OF(entry, struct flight, entry);
}

static void let_go(pslite_group *group, struct flight *flight) {
  if (--flight->holders)
    return;
  pslite_release(flight->ticket);
  list_append(group->spare_flights.next, &flight->entry); /* first, while its buffer is in cache */
}

static bool has_more(const struct operation *operation) {
  return operation->failure.status == PSLITE_OK && operation->next_flight < operation->flight_count;
}

/* NULL if there is no memory. */
static struct flight *claim(struct operation *operation) {
  pslite_group *group = operation->group;
  struct list *spare = list_pop(&group->spare_flights);
  struct flight *flight = spare ? flight_at(spare) : calloc(1, sizeof *flight);
  if (!flight)
    return NULL;
  flight->operation = operation;
  flight->index = operation->next_flight++;
  flight->is_gated = operation->is_gated;
  flight->is_spared = operation->has_commit && (flight->index == 0 || operation->is_committed);
  flight->ticket = NULL;
  flight->holders = 2;
  list_append(&operation->flights, &flight->entry);
  group->in_the_air++;
  if (!has_more(operation))
    list_remove(&operation->entry);
  return flight;
}

static void take_down(pslite_group *group, struct flight *flight) {
  list_remove(&flight->entry);
  group->in_the_air--;
  let_go(group, flight);
}

/* The first failure stops the operation. Returns whether this was it. */
static bool note_failure(struct operation *operation, pslite_status status) {
  if (status == PSLITE_OK || operation->failure.status != PSLITE_OK)
    return false;
  failure_record(&operation->failure, status, pslite_last_error());
  list_remove(&operation->entry);
  return true;
}

static void on_landed(void *context, pslite_ticket *ticket, pslite_status status);

/* With no lock held. After success the operation may have ended, and after a failure the flight has
 * yet to be taken down. */
static pslite_status send_flight(pslite_group *group, struct flight *flight, struct error *error) {
  struct operation *operation = flight->operation;
  pslite_transfer transfer = {
      .struct_size = sizeof transfer, .callback = on_landed, .context = flight};
  if (operation->deadline != NEVER && !flight->is_spared) {
    int64_t left = operation->deadline - clock_now();
    transfer.deadline = (double)(left > 0 ? left : 1) / (double)SECOND;
  }
  pslite_ticket *ticket = NULL;
  pslite_status status =
      operation->kind->send(flight, &transfer, operation->is_cancellable ? &ticket : NULL, error);
  pthread_mutex_lock(&group->lock);
  flight->ticket = ticket;
  if (ticket && flight->holders == 2 && operation->is_cancelled)
    (void)pslite_cancel(ticket);
  let_go(group, flight);
  pthread_mutex_unlock(&group->lock);
  return status;
}

/* ---- Moving on ---- */

static void complete(struct operation *operation) {
  pslite_status status = failure_report(&operation->failure, &thread_error);
  if (status != PSLITE_OK)
    error_set(&thread_error, "%s failed: %s", operation->kind->name, pslite_last_error());
  if (operation->kind->ended)
    operation->kind->ended(operation);
  (void)pslite_ticket_complete(operation->ticket, status, pslite_last_error());
}

static void cancel_flights(struct operation *operation, bool and_spared) {
  LIST_EACH (entry, &operation->flights) {
    const struct flight *flight = flight_at(entry);
    if (flight->ticket && (and_spared || !flight->is_spared))
      (void)pslite_cancel(flight->ticket);
  }
}

/* An operation with flights to send always has one in the air, whatever the window: so a small one
 * never waits behind a large one, and a deadline or a cancel always has a request to act on.
 * Returns that flight, if it has yet to be sent. */
static struct flight *retire(struct flight *flight, pslite_status status) {
  struct operation *operation = flight->operation;
  pslite_group *group = operation->group;
  struct flight *successor = NULL;
  pthread_mutex_lock(&group->lock);
  operation->is_gated &= status != PSLITE_OK;
  bool is_last = operation->flights.next == operation->flights.previous;
  if (status == PSLITE_OK && has_more(operation)) {
    if (operation->is_cancelled)
      status = FAIL(&thread_error, PSLITE_CANCELLED, "it was cancelled");
    else if (is_last && !(successor = claim(operation)))
      status = FAIL(&thread_error, PSLITE_NO_MEMORY, "out of memory");
  }
  if (note_failure(operation, status)) {
    pthread_mutex_unlock(&group->lock);
    operation_abort(operation);
    pthread_mutex_lock(&group->lock);
    if (operation->has_commit && (status == PSLITE_TIMED_OUT || status == PSLITE_CANCELLED))
      cancel_flights(operation, true);
  }
  take_down(group, flight);
  bool has_ended = list_empty(&operation->flights);
  pthread_mutex_unlock(&group->lock);
  if (has_ended)
    complete(operation);
  return successor;
}

static struct flight *claim_within_window(pslite_group *group) {
  pthread_mutex_lock(&group->lock);
  struct operation *oldest =
      list_empty(&group->queue) ? NULL : CONTAINER_OF(group->queue.next, struct operation, entry);
  bool has_room =
      oldest && !oldest->is_cancelled && !oldest->is_gated && group->in_the_air < oldest->window;
  struct flight *flight = has_room ? claim(oldest) : NULL;
  /* A collective tries again when a flight lands, but those of a round land only together. */
  if (has_room && !flight && oldest->is_round)
    pslite_resign(group->node, "there was no memory to send the rest of its share of a round");
  pthread_mutex_unlock(&group->lock);
  return flight;
}

/* Sends `flight`, if there is one, and then what the window allows. */
static void fill_window(pslite_group *group, struct flight *flight) {
  while (flight || (flight = claim_within_window(group))) {
    pslite_status status = send_flight(group, flight, &thread_error);
    flight = status == PSLITE_OK ? NULL : retire(flight, status);
  }
}

static void on_landed(void *context, pslite_ticket *ticket, pslite_status status) {
  struct flight *flight = context;
  const struct operation *operation = flight->operation;
  pslite_group *group = operation->group;
  if (status == PSLITE_OK && operation->kind->landed)
    status = operation->kind->landed(flight, ticket, &thread_error);
  fill_window(group, retire(flight, status));
}

void operation_commit(struct operation *operation, size_t flight_count) {
  pslite_group *group = operation->group;
  pthread_mutex_lock(&group->lock);
  operation->flight_count += flight_count;
  operation->is_committed = !operation->is_cancelled;
  if (has_more(operation) && list_empty(&operation->entry))
    list_append(group->queue.next, &operation->entry);
  pthread_mutex_unlock(&group->lock);
}

/* ---- An operation's ticket ---- */

static void tell_caller(void *context, pslite_ticket *ticket, pslite_status status) {
  const struct operation *operation = context;
  if (operation->callback)
    operation->callback(operation->context, ticket, status);
}

static void cancel(void *context) {
  struct operation *operation = context;
  pthread_mutex_lock(&operation->group->lock);
  operation->is_cancelled = !operation->is_committed;
  cancel_flights(operation, false);
  pthread_mutex_unlock(&operation->group->lock);
}

static void free_operation(void *context) {
  struct operation *operation = context;
  failure_clear(&operation->failure);
  free(operation);
}

/* Only once its first flight has left does the operation join the queue, so that a call that is
 * refused has sent nothing. One that knows no window goes to the front. */
static pslite_status send_first(struct operation *operation, struct error *error) {
  pslite_group *group = operation->group;
  pthread_mutex_lock(&group->lock);
  struct flight *flight = claim(operation);
  pthread_mutex_unlock(&group->lock);
  if (!flight)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  pslite_status status = send_flight(group, flight, error);
  pthread_mutex_lock(&group->lock);
  if (status != PSLITE_OK)
    take_down(group, flight);
  else if (has_more(operation))
    list_append(operation->window == SIZE_MAX ? group->queue.next : &group->queue,
                &operation->entry);
  pthread_mutex_unlock(&group->lock);
  return status;
}

static void send_gated(struct operation *operation) {
  pslite_group *group = operation->group;
  for (;;) {
    pthread_mutex_lock(&group->lock);
    bool has_room =
        operation->is_gated && has_more(operation) && operation->next_flight < operation->window;
    struct flight *flight = has_room ? claim(operation) : NULL;
    pthread_mutex_unlock(&group->lock);
    if (!flight)
      return;
    fill_window(group, flight);
  }
}

pslite_status operation_start(struct operation *operation, double deadline, pslite_ticket **ticket,
                              struct error *error) {
  pslite_group *group = operation->group;
  operation->deadline = deadline > 0 ? clock_after(deadline) : NEVER;
  operation->is_cancellable = ticket || operation->has_commit;
  list_init(&operation->entry);
  list_init(&operation->flights);
  pslite_ticket_options options = {.struct_size = sizeof options,
                                   .flags = group->options.flags,
                                   .callback = operation->callback ? tell_caller : NULL,
                                   .cancel = cancel,
                                   .destroy = free_operation,
                                   .context = operation};
  pslite_status status = pslite_ticket_open(group->node, &options, &operation->ticket);
  if (status != PSLITE_OK) {
    free(operation);
    return status;
  }
  pslite_ticket *handle = operation->ticket;
  if (ticket)
    *ticket = handle;
  status = send_first(operation, error);
  if (status == PSLITE_OK) {
    send_gated(operation);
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

/* ---- The group ---- */

pslite_status group_check_call(const pslite_group *group, const void *arguments, double deadline,
                               pslite_callback callback, pslite_ticket **ticket,
                               struct error *error) {
  if (!group || !arguments)
    return FAIL(error, PSLITE_INVALID, "the %s argument is NULL", group ? "second" : "first");
  if (!(deadline >= 0))
    return FAIL(error, PSLITE_INVALID,
                "`deadline` is %g, but must be seconds from now, or 0 for none", deadline);
  if (!callback && !ticket)
    return FAIL(error, PSLITE_INVALID,
                "give a ticket or a callback, to learn when it has completed");
  return PSLITE_OK;
}

pslite_status group_make_id(const pslite_group *group, uint64_t number, uint64_t *id,
                            struct error *error) {
  *id = with_epoch(group->epoch, number);
  if (number >> NUMBER_BITS)
    return FAIL(error, PSLITE_LIMIT, "a group takes at most 2^%d calls. Use another application",
                NUMBER_BITS);
  return PSLITE_OK;
}

/* Of all the process's nodes, the latest for each application. */
static struct list groups = {&groups, &groups};
static pthread_mutex_t groups_lock = PTHREAD_MUTEX_INITIALIZER;

/* Two groups of one epoch would give their calls the same ids. */
static pslite_status enlist(pslite_group *group, struct error *error) {
  pthread_mutex_lock(&groups_lock);
  pslite_group *earlier = NULL;
  LIST_EACH (entry, &groups) {
    pslite_group *other = CONTAINER_OF(entry, pslite_group, entry);
    if (other->node == group->node && other->options.app == group->options.app)
      earlier = other;
  }
  bool is_repeated = earlier && earlier->epoch == group->epoch;
  if (earlier && !is_repeated)
    list_remove(&earlier->entry);
  if (!is_repeated)
    list_append(&groups, &group->entry);
  pthread_mutex_unlock(&groups_lock);
  if (!is_repeated)
    return PSLITE_OK;
  return FAIL(error, PSLITE_INVALID,
              "this node has a group for application %u already, and no worker has been replaced "
              "since. Go on with that one, or use another application",
              group->options.app);
}

static void delist(pslite_group *group) {
  pthread_mutex_lock(&groups_lock);
  list_remove(&group->entry);
  pthread_mutex_unlock(&groups_lock);
}

static void destroy_group(void *context) {
  pslite_group *group = context;
  delist(group);
  LIST_EACH (entry, &group->spare_flights) {
    free(flight_at(entry)->buffer);
    free(flight_at(entry));
  }
  for (size_t i = 0; i < COUNT_OF(group->latest_failed); i++)
    failure_clear(&group->latest_failed[i].failure);
  pthread_mutex_destroy(&group->lock);
  free(group);
}

static int place_piece(void *context, uint64_t key, int server_count) {
  (void)context;
  return piece_server(key, server_count);
}

/* Opening a worker makes the check. */
pslite_status group_declare_placement(pslite_group *group) {
  pslite_worker_options options = {.struct_size = sizeof options,
                                   .app = group->options.app,
                                   .placement = group->options.placement};
  pslite_worker *unused = NULL;
  pslite_status status = group->has_declared_placement
                             ? PSLITE_OK
                             : pslite_worker_open(group->node, &options, &unused);
  group->has_declared_placement = status == PSLITE_OK;
  return status;
}

static pslite_status open_group(pslite_node *node, const pslite_worker_options *options,
                                pslite_group *group, struct error *error) {
  if (options->app & GROUP_APP_BIT)
    return FAIL(error, PSLITE_INVALID, "`app` is %u, but must be below 2^31", options->app);
  if (options->flags & ~(uint32_t)PSLITE_CALLBACK_THREAD)
    return FAIL(error, PSLITE_INVALID, "unknown flags %#x", options->flags);
  group->node = node;
  group->options = *options;
  group->options.type = NULL;
  group->loops = loops_available(0);
  group->rank = pslite_rank(node, PSLITE_WORKER);
  group->worker_count = pslite_count(node, PSLITE_WORKER);
  group->server_count = pslite_count(node, PSLITE_SERVER);
  group->epoch = roster_survey(node).epoch;
  if (group->epoch >> EPOCH_BITS)
    return FAIL(error, PSLITE_LIMIT,
                "the job has replaced 2^%d workers, which is all that groups allow", EPOCH_BITS);
  pslite_worker_options by_key = *options;
  by_key.struct_size = sizeof by_key;
  by_key.app |= GROUP_APP_BIT;
  by_key.flags = PSLITE_FAIL_TOGETHER;
  pslite_worker_options by_piece = {.struct_size = sizeof by_piece,
                                    .app = by_key.app,
                                    .placement = place_piece,
                                    .server_changed = group_hear_of_server,
                                    .context = group};
  bool has_chosen = options->placement && options->placement != pslite_place_by_hash;
  pslite_status status = has_chosen ? group_declare_placement(group) : PSLITE_OK;
  if (status == PSLITE_OK)
    status = enlist(group, error);
  if (status == PSLITE_OK)
    status = pslite_worker_open(node, &by_key, &group->by_key);
  return status == PSLITE_OK ? pslite_worker_open(node, &by_piece, &group->by_piece) : status;
}

pslite_status pslite_group_open(pslite_node *node, const pslite_worker_options *given,
                                pslite_group **opened) {
  if (!opened)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_group_open: `group` is NULL");
  *opened = NULL;
  pslite_group *group = calloc(1, sizeof *group);
  if (!group)
    return FAIL(&thread_error, PSLITE_NO_MEMORY, "pslite_group_open: out of memory");
  pthread_mutex_init(&group->lock, NULL);
  list_init(&group->entry);
  list_init(&group->queue);
  list_init(&group->spare_flights);
  pslite_worker_options options;
  pslite_status status =
      sized_read(&options, sizeof options, given, "pslite_worker_options", &thread_error);
  if (status == PSLITE_OK)
    status = pslite_at_end(node, destroy_group, group);
  if (status != PSLITE_OK)
    destroy_group(group);
  else if ((status = open_group(node, &options, group, &thread_error)) != PSLITE_OK)
    delist(group);
  if (status != PSLITE_OK) {
    return FAIL(&thread_error, status, "pslite_group_open: %s", pslite_last_error());
  }
  *opened = group;
  return PSLITE_OK;
}
