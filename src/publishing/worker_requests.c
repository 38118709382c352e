/* The requests of an operation's steps, and their failures. */
#include "publishing/worker.h"

#include "base/text.h"
#include "transport/link/shared.h"

#include <stdlib.h>
#include <string.h>

#define SENDERS_PER_STRIPE 8

/* ---- Failures ---- */

void publishing_fail(struct publishing_operation *operation, pslite_status status,
                     const char *message) {
  if (status == PSLITE_OK)
    return;
  pthread_mutex_lock(&operation->client->lock);
  failure_record(&operation->failure, status, message);
  pthread_mutex_unlock(&operation->client->lock);
}

bool publishing_must_stop(struct publishing_operation *operation) {
  pthread_mutex_lock(&operation->client->lock);
  if (operation->is_cancelled && !operation->ignores_cancel)
    failure_record(&operation->failure, PSLITE_CANCELLED, "it was cancelled");
  if (operation->deadline != NEVER && clock_now() >= operation->deadline)
    failure_record(&operation->failure, PSLITE_TIMED_OUT, "its deadline passed");
  bool has_failed = operation->failure.status != PSLITE_OK;
  pthread_mutex_unlock(&operation->client->lock);
  return has_failed;
}

/* Takes the message of a request from pslite_last_error. The caller has made no push or pull, so
 * the words about those are left out. */
static void fail_by_request(struct publishing_operation *operation, pslite_status status) {
  if (status == PSLITE_OK)
    return;
  const char *message = pslite_last_error(), *server = strstr(message, "server ");
  struct error error;
  error_set(&error, "%s", server && strncmp(message, "a pu", 4) == 0 ? server : message);
  const char *cause = strstr(error.text, " failed");
  int server_length = cause ? (int)(cause - error.text) : 0;
  char *last_line = strrchr(error.text, '\n');
  if (last_line && strstr(last_line, " of this push's "))
    *last_line = '\0';
  if (status == PSLITE_FINISHED && strstr(error.text, "with no handler"))
    status = FAIL(&error, PSLITE_UNAVAILABLE,
                  "%.*s holds no published tensors: it has called pslite_finish.\n  %s",
                  server_length, error.text, PUBLISHING_HOSTING_FIX);
  else if (status == PSLITE_TIMED_OUT && operation->has_hosting_timeout)
    status = FAIL(&error, PSLITE_UNAVAILABLE,
                  "%.*s has not answered for %s (PSLITE_PEER_TIMEOUT).\n  " PUBLISHING_HOSTING_FIX,
                  server_length, error.text,
                  duration_text(node_hosting_timeout(operation->client->node)).text);
  publishing_fail(operation, status == PSLITE_REFUSED ? PSLITE_INVALID : status, error.text);
}

/* ---- What all requests share ---- */

void publishing_run_next_step(struct publishing_operation *operation) {
  atomic_store(&operation->unanswered, 1);
  operation->next_step(operation);
}

static void count_answer(struct publishing_operation *operation) {
  if (atomic_fetch_sub(&operation->unanswered, 1) == 1)
    publishing_run_next_step(operation);
}

static double seconds_until(int64_t deadline) {
  int64_t left = deadline == NEVER ? 0 : deadline - clock_now();
  return deadline == NEVER ? 0 : (double)(left > 0 ? left : 1) / SECOND;
}

typedef pslite_status (*request_function)(pslite_worker *, const pslite_transfer *,
                                          pslite_ticket **);

/* The caller still counts as unanswered, so the next step can't run before this returns. Returns
 * NULL after a failure. */
static pslite_ticket *issue(struct publishing_operation *operation, request_function function,
                            const pslite_transfer *transfer) {
  pslite_ticket *ticket = NULL;
  atomic_fetch_add(&operation->unanswered, 1);
  pslite_status status = function(operation->client->worker, transfer, &ticket);
  if (status != PSLITE_OK) {
    fail_by_request(operation, status);
    atomic_fetch_sub(&operation->unanswered, 1);
  }
  return ticket;
}

/* Stores a new ticket, which may be NULL, and returns the one that it replaces. The caller holds
 * the client's lock. */
static pslite_ticket *store_ticket(struct publishing_operation *operation, pslite_ticket **place,
                                   pslite_ticket *ticket) {
  pslite_ticket *previous = *place;
  *place = ticket;
  if (ticket && operation->is_cancelled && !operation->ignores_cancel)
    (void)pslite_cancel(ticket);
  return previous;
}

void publishing_cancel_requests(struct publishing_operation *operation) {
  operation->is_cancelled = true;
  if (operation->ignores_cancel)
    return;
  if (operation->order_ticket)
    (void)pslite_cancel(operation->order_ticket);
  for (size_t i = 0; i < operation->sender_count; i++)
    if (operation->senders[i].ticket)
      (void)pslite_cancel(operation->senders[i].ticket);
}

void publishing_release_requests(struct publishing_operation *operation) {
  pthread_mutex_lock(&operation->client->lock);
  pslite_release(store_ticket(operation, &operation->order_ticket, NULL));
  for (; operation->sender_count; operation->sender_count--)
    pslite_release(operation->senders[operation->sender_count - 1].ticket);
  pthread_mutex_unlock(&operation->client->lock);
}

/* ---- Orders ---- */

static void note_home_answer(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  fail_by_request(context, status);
  count_answer(context);
}

static void note_stripes_answer(void *context, pslite_ticket *ticket, pslite_status status) {
  struct publishing_operation *operation = context;
  if (status == PSLITE_OK)
    atomic_store(&operation->client->has_found_hosts, true);
  note_home_answer(operation, ticket, status);
}

static struct order make_order(const struct publishing_operation *operation, uint64_t number) {
  return (struct order){.call = operation->home_request->order.call,
                        .incarnation = operation->client->node->worker->incarnation,
                        .number = number,
                        .news = operation->news};
}

/* A request waits for its server's handler, which a server without pslite_aggregate never gets. */
static void send_order(struct publishing_operation *operation, pslite_transfer *transfer) {
  struct publishing_client *client = operation->client;
  int64_t timeout = transfer->command == HOME_WAIT || atomic_load(&client->has_found_hosts)
                        ? NEVER
                        : clock_now() + node_hosting_timeout(client->node);
  operation->has_hosting_timeout = timeout < operation->deadline;
  transfer->deadline = seconds_until(clock_earlier(timeout, operation->deadline));
  pslite_ticket *ticket = issue(operation, pslite_push_pull, transfer);
  pthread_mutex_lock(&client->lock);
  pslite_ticket *previous = store_ticket(operation, &operation->order_ticket, ticket);
  pthread_mutex_unlock(&client->lock);
  pslite_release(previous);
}

void publishing_send_to_home(struct publishing_operation *operation,
                             enum publishing_command command, uint64_t number) {
  size_t list_size = command == HOME_COMMIT ? operation->given.encoding_size : 0;
  operation->home_request->order = make_order(operation, number);
  pslite_transfer transfer = {.struct_size = sizeof transfer,
                              .keys = &operation->name->home_key,
                              .key_count = 1,
                              .values = operation->home_request,
                              .values_size = sizeof *operation->home_request + list_size,
                              .command = command,
                              .callback = note_home_answer,
                              .context = operation};
  send_order(operation, &transfer);
}

const struct home_reply *publishing_read_home_reply(struct publishing_operation *operation,
                                                    size_t *rest_size) {
  const void *values = NULL;
  size_t size = 0;
  if (pslite_get_pulled(operation->order_ticket, &values, &size, NULL) != PSLITE_OK)
    return NULL;
  const struct home_reply *reply = values;
  if (size < sizeof *reply) {
    publishing_fail(operation, PSLITE_PROTOCOL, "a server's answer is too short");
    return NULL;
  }
  operation->news = reply->news;
  if (rest_size)
    *rest_size = size - sizeof *reply;
  return reply;
}

void publishing_send_to_stripes(struct publishing_operation *operation,
                                enum publishing_command command, uint64_t number) {
  size_t count = operation->client->stripe_count;
  for (size_t stripe = 0; stripe < count; stripe++) {
    operation->orders[stripe] = make_order(operation, number);
    operation->orders[stripe].size = layout_stripe_size(operation->data_size, count, stripe);
  }
  operation->must_close_stripes = true;
  pslite_transfer transfer = {.struct_size = sizeof transfer,
                              .keys = operation->name->stripe_keys,
                              .key_count = count,
                              .values = operation->orders,
                              .values_size = count * sizeof *operation->orders,
                              .out = operation->stripe_replies,
                              .out_size = count * sizeof *operation->stripe_replies,
                              .command = command,
                              .callback = note_stripes_answer,
                              .context = operation};
  send_order(operation, &transfer);
}

/* ---- Pieces ---- */

static void send_piece(struct piece_sender *sender, size_t index);

static void note_piece_answer(void *context, pslite_ticket *ticket, pslite_status status) {
  struct piece_sender *sender = context;
  struct publishing_operation *operation = sender->operation;
  (void)ticket;
  fail_by_request(operation, status);
  const struct tensor_piece *piece = &operation->pieces[sender->piece];
  if (status == PSLITE_OK && piece->parts && !operation->is_publish)
    layout_scatter(piece, sender->joined_bytes);
  if (sender->piece + SENDERS_PER_STRIPE < sender->end && !publishing_must_stop(operation))
    send_piece(sender, sender->piece + SENDERS_PER_STRIPE);
  count_answer(operation);
}

/* Another thread may get the answer, and send the next piece, before the ticket is stored. */
static void send_piece(struct piece_sender *sender, size_t index) {
  struct publishing_operation *operation = sender->operation;
  const struct tensor_piece *piece = &operation->pieces[index];
  bool is_push = operation->is_publish;
  if (piece->parts && !sender->joined_bytes && !(sender->joined_bytes = malloc(MAX_JOINED_SIZE))) {
    publishing_fail(operation, PSLITE_NO_MEMORY, "out of memory");
    return;
  }
  char *address = piece->parts ? sender->joined_bytes : piece->address;
  if (piece->parts && is_push)
    layout_gather(piece, address);
  pslite_transfer transfer = {.struct_size = sizeof transfer,
                              .keys = &operation->name->stripe_keys[piece->stripe],
                              .key_count = 1,
                              .values = is_push ? address : NULL,
                              .values_size = is_push ? piece->size : 0,
                              .out = is_push ? NULL : address,
                              .out_size = is_push ? 0 : piece->size,
                              .command = (int32_t)(piece->offset / PIECE_ALIGNMENT),
                              .tag = operation->upload,
                              .deadline = seconds_until(operation->deadline),
                              .callback = note_piece_answer,
                              .context = sender,
                              .stream = operation->piece_stream};
  sender->piece = index;
  pslite_ticket *ticket = issue(operation, is_push ? pslite_push : pslite_pull, &transfer);
  pthread_mutex_lock(&operation->client->lock);
  if (index >= sender->ticket_piece) {
    sender->ticket_piece = index;
    ticket = store_ticket(operation, &sender->ticket, ticket);
  }
  pthread_mutex_unlock(&operation->client->lock);
  pslite_release(ticket);
}

/* Orders the senders so that every stripe gets its first piece before any gets its second. Returns
 * how many there are. */
static size_t plan_senders(struct publishing_operation *operation, struct piece_sender *senders) {
  const struct tensor_piece *pieces = operation->pieces;
  size_t count = 0;
  for (size_t place = 0; place < SENDERS_PER_STRIPE; place++)
    for (size_t first = 0, end = 0; first < operation->piece_count; first = end) {
      while (end < operation->piece_count && pieces[end].stripe == pieces[first].stripe)
        end++;
      if (first + place < end)
        senders[count++] =
            (struct piece_sender){.operation = operation, .piece = first + place, .end = end};
    }
  return count;
}

/* Pieces are joined only if every tensor is in host memory. */
static pslite_status make_pieces(struct publishing_operation *operation,
                                 const struct tensor_list *list, struct error *error) {
  pslite_status status = layout_cut(list, operation->client->stripe_count, &operation->pieces,
                                    &operation->piece_count, error);
  if (status != PSLITE_OK || operation->piece_stream)
    return status;
  operation->parts = operation->pieces;
  if (!(operation->pieces = malloc((operation->piece_count + 1) * sizeof *operation->pieces)))
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  operation->piece_count = layout_join(operation->parts, operation->piece_count, operation->pieces);
  return PSLITE_OK;
}

void publishing_send_pieces(struct publishing_operation *operation,
                            const struct tensor_list *list) {
  struct publishing_client *client = operation->client;
  struct error error;
  pslite_status status = make_pieces(operation, list, &error);
  size_t most = min_size(operation->piece_count, client->stripe_count * SENDERS_PER_STRIPE);
  struct piece_sender *senders = status == PSLITE_OK ? calloc(most + 1, sizeof *senders) : NULL;
  if (status == PSLITE_OK && !senders)
    status = FAIL(&error, PSLITE_NO_MEMORY, "out of memory");
  publishing_fail(operation, status, error.text);
  size_t count = senders ? plan_senders(operation, senders) : 0;
  operation->has_hosting_timeout = false;
  pthread_mutex_lock(&client->lock);
  operation->senders = senders;
  operation->sender_count = count;
  pthread_mutex_unlock(&client->lock);
  for (size_t i = 0; i < count && !publishing_must_stop(operation); i++)
    send_piece(&senders[i], senders[i].piece);
}
