#include "communicator/mailbox.h"

#include "base/text.h"
#include "communicator/agreement.h"
#include "communicator/blame.h"
#include "communicator/helper.h"
#include "communicator/messages.h"
#include "communicator/pieces.h"
#include "kv/server.h"
#include "kv/worker.h"

#include <stdlib.h>
#include <string.h>

#define FINISHED_REASON "it has finished, or is leaving the job"

pslite_communicator *mailbox_find(struct mailbox *mailbox, uint64_t id) {
  pslite_communicator **found = hash_table_find(&mailbox->communicators, id);
  if (found)
    return *found;
  pslite_communicator *communicator = calloc(1, sizeof *communicator);
  if (!communicator || !hash_table_put(&mailbox->communicators, id, &communicator)) {
    free(communicator);
    return NULL;
  }
  communicator->mailbox = mailbox;
  communicator->id = id;
  list_init(&communicator->collectives.waiting);
  list_init(&communicator->collectives.started);
  list_init(&communicator->messages.waiting);
  list_init(&communicator->messages.started);
  list_init(&communicator->early_notices);
  list_init(&communicator->offers);
  list_init(&communicator->startable_entry);
  return communicator;
}

/* ---- The handler. Its functions are called without the lock. ---- */

static bool is_piece(const pslite_request *request) {
  return request_type_of(request) >= REQUEST_COPY && request_type_of(request) <= REQUEST_MESSAGE &&
         request->operation == PSLITE_PUSH && request->key_count == 1;
}

static bool reports_failure(const pslite_request *request) {
  return request_type_of(request) == REQUEST_ABORT || request_type_of(request) == REQUEST_WITHDRAW;
}

/* An offer may wait for long, so its copy counts against PSLITE_HOLD_LIMIT. */
static pslite_status read_notice(pslite_request *request, struct notice **read,
                                 struct error *error) {
  size_t payload_size = request->values_size - sizeof(struct announcement);
  size_t size = sizeof(struct notice) + payload_size + 1;
  bool is_offer = request_type_of(request) == REQUEST_OFFER;
  void *room = is_offer ? NULL : malloc(size);
  if (is_offer && public_result(pslite_scratch_buffer(request, size, &room), error) != PSLITE_OK)
    return PSLITE_LIMIT;
  if (!room)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  struct notice *notice = *read = room;
  *notice = (struct notice){.request = is_offer ? request : NULL,
                            .type = request_type_of(request),
                            .worker = request->worker,
                            .payload_size = payload_size};
  memcpy(&notice->call, request->values, sizeof notice->call);
  memcpy(notice->payload, (const char *)request->values + sizeof notice->call, payload_size);
  notice->payload[payload_size] = '\0';
  if (reports_failure(request) && notice->call.status <= PSLITE_PENDING)
    notice->call.status = PSLITE_PROTOCOL;
  return PSLITE_OK;
}

/* A replacement has the worker's rank of a lost member, but numbers its operations from 0. */
static bool is_from_replacement(const pslite_communicator *communicator,
                                const struct notice *notice) {
  const struct member_table *members = &communicator->members;
  int rank =
      communicator->state == COMMUNICATOR_OPEN ? members->rank_of_worker[notice->worker] : -1;
  return rank >= 0 && member_is_gone(members, communicator->mailbox->node->cluster, rank);
}

/* Returns why the notice is refused, or NULL if it has been taken. */
static const char *deliver_notice(struct mailbox *mailbox, uint64_t id, struct notice *notice) {
  pslite_communicator *communicator = mailbox_find(mailbox, id);
  if (!communicator)
    return "out of memory";
  if (mailbox->has_finished)
    return FINISHED_REASON;
  if (communicator->state == COMMUNICATOR_CLOSED)
    return CLOSED_REASON;
  if (is_from_replacement(communicator, notice))
    return "it opened the communicator before this node replaced a lost one. Open one with a new "
           "name on all members";
  if (notice->type == REQUEST_ANNOUNCE || notice->type == REQUEST_ABORT)
    agreement_hear(communicator, notice);
  else
    messages_hear(communicator, notice);
  return NULL;
}

/* The answer comes after the notice has had its effect, because its sender may then finish. It
 * comes before any ticket completes, because this process may then exit. */
static void handle_notice(struct mailbox *mailbox, pslite_request *request) {
  bool is_offer = request_type_of(request) == REQUEST_OFFER;
  struct notice *notice = NULL;
  struct error error;
  if (read_notice(request, &notice, &error) != PSLITE_OK) {
    if (reports_failure(request))
      resign_for_lack_of_memory(mailbox->node);
    (void)pslite_reject(request, error.text);
    return;
  }
  mailbox_lock(mailbox);
  const char *refusal = deliver_notice(mailbox, request->tag, notice);
  if (refusal && !is_offer)
    free(notice);
  if (refusal)
    (void)pslite_reject(request, refusal);
  else if (!is_offer)
    (void)pslite_reply(request, NULL);
  mailbox_unlock(mailbox);
}

static void handle_probe(struct mailbox *mailbox, pslite_request *request) {
  mailbox_lock(mailbox);
  int32_t worker = blame_find_awaited_worker(mailbox);
  mailbox_unlock(mailbox);
  (void)pslite_reply(request, &(pslite_answer){.struct_size = sizeof(pslite_answer),
                                               .values = &worker,
                                               .values_size = sizeof worker});
}

static void handle(void *context, pslite_request *request) {
  enum request_type type = request_type_of(request);
  bool is_push = request->operation == PSLITE_PUSH;
  if (is_piece(request))
    pieces_handle(context, request);
  else if (is_push && type >= REQUEST_ANNOUNCE && type <= REQUEST_WITHDRAW &&
           request->values_size >= sizeof(struct announcement))
    handle_notice(context, request);
  else if (request->operation == PSLITE_PULL && type == REQUEST_PROBE && request->key_count == 1)
    handle_probe(context, request);
  else if (is_push && type == REQUEST_NOTHING)
    (void)pslite_reply(request, NULL);
  else
    (void)pslite_reject(request, "it is no request of a communicator");
}

static void *place(void *context, pslite_request *request) {
  return is_piece(request) ? pieces_place(context, request) : NULL;
}

static void abandon(void *context, pslite_request *request) {
  pieces_abandon(context, request);
}

/* ---- Ending ---- */

static void refuse_offers(struct mailbox *mailbox) {
  mailbox->has_finished = true;
  size_t position = 0;
  for (pslite_communicator **next;
       (next = hash_table_next(&mailbox->communicators, &position, NULL));)
    messages_reject_offers(*next, FINISHED_REASON);
}

static void worker_changed(void *context, int rank, pslite_peer_state state) {
  struct mailbox *mailbox = context;
  mailbox_lock(mailbox);
  if (state == PSLITE_PEER_STATE_FINISHED && rank == pslite_rank(mailbox->node, PSLITE_WORKER))
    refuse_offers(mailbox);
  LIST_EACH (entry, &mailbox->exchanges) {
    exchange_check_members(CONTAINER_OF(entry, struct exchange, entry));
  }
  mailbox_unlock(mailbox);
}

/* An exchange that still has users ends when the transports close. */
static void stop_mailbox(struct node_part *part) {
  struct mailbox *mailbox = CONTAINER_OF(part, struct mailbox, part);
  mailbox_lock(mailbox);
  refuse_offers(mailbox);
  LIST_EACH (entry, &mailbox->exchanges) {
    exchange_fail(CONTAINER_OF(entry, struct exchange, entry), PSLITE_FINISHED,
                  "this node is leaving the job");
  }
  mailbox->is_stopping = true;
  mailbox_unlock_in_call(mailbox);
  wakeup_all(&mailbox->wakeup);
  if (mailbox->has_helper)
    pthread_join(mailbox->helper, NULL);
}

static void free_communicator(pslite_communicator *communicator) {
  LIST_EACH (entry, &communicator->early_notices) {
    free(notice_at(entry));
  }
  members_free(&communicator->members);
  free(communicator->probes);
  free(communicator->name);
  free(communicator);
}

static void destroy_mailbox(struct node_part *part) {
  struct mailbox *mailbox = CONTAINER_OF(part, struct mailbox, part);
  size_t position = 0;
  for (pslite_communicator **next;
       (next = hash_table_next(&mailbox->communicators, &position, NULL));)
    free_communicator(*next);
  hash_table_clear(&mailbox->communicators);
  gpu_arena_destroy(&mailbox->gpu_arena);
  pthread_mutex_destroy(&mailbox->lock);
  free(mailbox);
}

/* ---- Starting ---- */

/* Two threads may each give the node a mailbox. Both then use the one that it got first. */
static struct mailbox *find_first_mailbox(pslite_node *node) {
  struct mailbox *first = NULL;
  for (struct node_part *part = atomic_load(&node->parts); part; part = part->next)
    if (part->destroy == destroy_mailbox)
      first = CONTAINER_OF(part, struct mailbox, part);
  return first;
}

static void add_mailbox(pslite_node *node) {
  struct mailbox *mailbox = malloc(sizeof *mailbox);
  if (!mailbox)
    return;
  *mailbox = (struct mailbox){.part = {.stop = stop_mailbox, .destroy = destroy_mailbox},
                              .node = node,
                              .communicators = HASH_TABLE_OF(pslite_communicator *),
                              .next_alarm = NEVER};
  gpu_arena_init(&mailbox->gpu_arena);
  pthread_mutex_init(&mailbox->lock, NULL);
  list_init(&mailbox->exchanges);
  list_init(&mailbox->ended);
  list_init(&mailbox->copying);
  list_init(&mailbox->startable);
  node_adopt(node, &mailbox->part);
}

static int place_key(void *context, uint64_t key, int server_count) {
  (void)context;
  (void)server_count;
  return server_of_key(key);
}

/* Does the steps that an earlier call has not done. */
static pslite_status start_mailbox(struct mailbox *mailbox, struct error *error) {
  pslite_worker_options worker = {
      .struct_size = sizeof worker, .app = PSLITE_COMMUNICATOR_APP, .placement = place_key};
  pslite_server_options server = {.struct_size = sizeof server,
                                  .app = PSLITE_COMMUNICATOR_APP,
                                  .handle = handle,
                                  .place = place,
                                  .abandon = abandon,
                                  .worker_changed = worker_changed,
                                  .context = mailbox};
  pslite_status status = PSLITE_OK;
  if (!mailbox->worker)
    status = worker_open(mailbox->node, &worker, &mailbox->worker, error);
  if (status == PSLITE_OK && !mailbox->has_helper) {
    status = thread_start(&mailbox->helper, "pslite-helper", helper_run, mailbox, error);
    mailbox->has_helper = status == PSLITE_OK;
  }
  if (status == PSLITE_OK && !mailbox->is_serving) {
    status = handler_add(mailbox->node, &server, error);
    mailbox->is_serving = status == PSLITE_OK;
  }
  return status;
}

pslite_status mailbox_open(pslite_node *node, struct mailbox **opened, struct error *error) {
  if (atomic_load(&node->takes_no_requests))
    return FAIL(error, PSLITE_FINISHED, "this node has finished");
  if (!find_first_mailbox(node))
    add_mailbox(node);
  struct mailbox *mailbox = *opened = find_first_mailbox(node);
  if (!mailbox)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  mailbox_lock(mailbox);
  pslite_status status = start_mailbox(mailbox, error);
  mailbox_unlock_in_call(mailbox);
  return status;
}
