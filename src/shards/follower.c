/* The follower's side of a change. follower_check decides, in the order of the owner's stream,
 * whether a message can be taken yet, and on which thread. follower_serve then applies it. */
#include "shards/state.h"
#include "transport/server/arrival.h"
#include "transport/transport.h"

#include <inttypes.h>

/* One lane's view of one owner's stream. */
struct stream_reader {
  uint64_t expected;                  /* the position of the next message */
  _Atomic uint64_t spoilt_generation; /* the latest in which this server has refused a message */
};

static void handle_nothing(void *context, pslite_request *request) {
  (void)context;
  (void)request;
}

/* Brings a message to the guard on the callback thread. */
static const struct service on_callback_thread = {
    .client_role = PSLITE_SERVER,
    .options = {.app = FOLLOWER_APP, .flags = PSLITE_CALLBACK_THREAD, .handle = handle_nothing}};

static const void *bytes_of(const struct served *served) {
  return served->incoming.view ? served->incoming.view : served->request.values;
}

static uint64_t position_of(const struct served *served) {
  return position_of_epoch(served->incoming.wire.extension.epoch);
}

/* ---- Deciding ---- */

static struct stream_reader *find_reader(struct keeper *keeper, const struct served *served) {
  struct hash_table *readers = &keeper->lanes[served->lane->index].readers;
  uint64_t key = (uint64_t)server_link_of(served->link)->client_incarnation << 32 |
                 (uint32_t)served->link->peer->rank;
  struct stream_reader **found = hash_table_find(readers, key);
  struct stream_reader *reader = found ? *found : calloc(1, sizeof *reader);
  if (!found && reader && !hash_table_put(readers, key, &reader)) {
    free(reader);
    return NULL;
  }
  return reader;
}

void follower_free(struct keeper *keeper) {
  for (size_t lane = 0; lane < COUNT_OF(keeper->lanes); lane++) {
    struct hash_table *readers = &keeper->lanes[lane].readers;
    size_t position = 0;
    for (struct stream_reader **reader; (reader = hash_table_next(readers, &position, NULL));)
      free(*reader);
    hash_table_clear(readers);
  }
}

static enum gate_verdict refuse(struct served *served, pslite_status status, const char *reason) {
  failure_record(&served->failure, status, reason);
  return GATE_REFUSE;
}

/* What is missing may still be added, unless the program has called pslite_finish. That is read
 * first, because everything has been added by then. */
static enum gate_verdict await(struct served *served, bool is_finishing, const char *what,
                               uint32_t app) {
  if (!is_finishing)
    return GATE_PARK;
  failure_format(&served->failure, PSLITE_REFUSED,
                 "that server has no %s for application %" PRIu32
                 ". Every server of the job must run the same program",
                 what, app);
  return GATE_REFUSE;
}

static enum gate_verdict check_push(struct served *served, bool is_finishing) {
  uint32_t app = served->request.app;
  const pslite_server_options *service = services_find(served->lane->transport, PSLITE_WORKER, app);
  if (!service)
    return await(served, is_finishing, "handler", app);
  if (service_of(service)->sharding.kind != SERVICE_REPEATED)
    return await(served, true, "shard operations", app);
  served->service = service;
  return GATE_PASS;
}

static enum gate_verdict check_change(struct keeper *keeper, struct served *served,
                                      bool is_finishing) {
  struct change_message message;
  if (!change_decode(bytes_of(served), served->request.values_size, keeper->shard_count, &message))
    return refuse(served, PSLITE_REFUSED, "the change is malformed");
  struct source *source = keeper_find_source(keeper, message.kind, message.name, message.app);
  if (source && source->follows_on_callback_thread)
    served->service = &on_callback_thread.options;
  if (source || (message.kind == SOURCE_TABLE && atomic_load(&keeper->make_table)))
    return GATE_PASS;
  if (message.kind != SOURCE_HANDLER)
    return await(served, is_finishing, "summing server", message.app);
  bool is_served = services_find(served->lane->transport, PSLITE_WORKER, message.app) &&
                   !keeper_find_source(keeper, message.kind, message.name, message.app);
  return await(served, is_finishing || is_served, "shard operations", message.app);
}

/* Without replicas, a shard is out of reach for a worker that cannot reach its owner. So a server
 * takes its first shards only when every worker has a link with it. A worker that cannot make one
 * tells the scheduler, which then sends this server away. */
static bool awaits_worker(const struct keeper *keeper) {
  if (keeper->has_replicas ||
      shard_map_owned(cluster_shard_map(keeper->cluster), (int)keeper->rank))
    return false;
  for (int rank = 0; rank < cluster_count(keeper->cluster, PSLITE_WORKER); rank++) {
    struct member worker = cluster_member(keeper->cluster, PSLITE_WORKER, rank);
    if (worker.state == MEMBER_ALIVE && !worker.has_finished &&
        !transport_van(keeper->config.server, PSLITE_WORKER, rank))
      return true;
  }
  return false;
}

enum gate_verdict follower_check(struct guard *guard, struct served *served) {
  struct keeper *keeper = CONTAINER_OF(guard, struct keeper, guard);
  struct stream_reader *reader = served->hold.reader = find_reader(keeper, served);
  if (!reader)
    return refuse(served, PSLITE_NO_MEMORY, "that server is out of memory");
  uint64_t position = position_of(served), generation = position_generation(position);
  bool restarts =
      position == position_first(generation) && generation > position_generation(reader->expected);
  if (position != reader->expected && !restarts)
    return refuse(served, PSLITE_REJECTED, "that server has missed an earlier change");
  bool is_finishing = atomic_load(&served->lane->transport->is_finishing);
  enum gate_verdict verdict = GATE_PASS;
  if (served->request.app != FOLLOWER_APP)
    verdict = check_push(served, is_finishing);
  else if (served->request.command == FOLLOW_CHANGE)
    verdict = check_change(keeper, served, is_finishing);
  else if (served->request.command == FOLLOW_CLEAR && awaits_worker(keeper))
    verdict = GATE_PARK;
  if (verdict == GATE_PASS)
    reader->expected = position_next(position);
  return verdict;
}

/* ---- Applying ---- */

static pslite_status refuse_malformed(struct error *error) {
  return FAIL(error, PSLITE_REFUSED, "the owner's message is malformed");
}

static pslite_status compare(const struct source *source, const struct fields *theirs,
                             struct error *error) {
  const struct fields *ours = &source->declaration;
  size_t count = source->binding_field_count ? source->binding_field_count : ours->count;
  for (size_t i = 0; i < count; i++) {
    const struct field *field = &ours->all[i];
    if (strcmp(field->value, fields_get(theirs, field->name)) != 0)
      return FAIL(error, PSLITE_REFUSED,
                  "%s %s has %s=%s there, but %s=%s on the owner. Start every server of the job "
                  "with the same options",
                  source->kind == SOURCE_TABLE ? "table" : "application", source->name, field->name,
                  field->value, field->name, fields_get(theirs, field->name));
  }
  return PSLITE_OK;
}

/* A table's declaration comes with each change, because the table may be new. Any other comes once,
 * before a copy, to be compared. */
static pslite_status find_source(struct keeper *keeper, const struct change_message *message,
                                 struct source **source, struct error *error) {
  *source = keeper_find_source(keeper, message->kind, message->name, message->app);
  if (*source && (message->kind == SOURCE_TABLE || !message->declaration_size))
    return PSLITE_OK;
  struct fields declaration;
  if (!change_read_fields(message->declaration, message->declaration_size, &declaration))
    return refuse_malformed(error);
  if (*source)
    return compare(*source, &declaration, error);
  pslite_status status =
      atomic_load(&keeper->make_table)(keeper->maker_context, message->name, &declaration, error);
  *source = keeper_find_source(keeper, message->kind, message->name, message->app);
  return status == PSLITE_OK && !*source ? refuse_malformed(error) : status;
}

static pslite_status add_note(struct keeper *keeper, const struct note *note, uint64_t settled,
                              struct error *error) {
  pthread_mutex_lock(&keeper->lock);
  bool is_added = ledger_add(&keeper->ledger, note, settled);
  pthread_mutex_unlock(&keeper->lock);
  return is_added ? PSLITE_OK : FAIL(error, PSLITE_NO_MEMORY, "that server is out of memory");
}

static pslite_status apply_change(struct keeper *keeper, struct served *served,
                                  struct error *error) {
  struct change_message message;
  struct source *source = NULL;
  struct fields state;
  if (!change_decode(bytes_of(served), served->request.values_size, keeper->shard_count,
                     &message) ||
      !change_read_fields(message.state, message.state_size, &state))
    return refuse_malformed(error);
  pslite_status status = find_source(keeper, &message, &source, error);
  if (status != PSLITE_OK)
    return status;
  if (message.records.count && !change_fit(bytes_of(served), source, &message.records))
    return refuse_malformed(error);
  struct source_change change = {
      served->lane->index,         message.records.count ? &message.records : NULL,
      message.removed_keys,        message.removed_count,
      state.count ? &state : NULL, message.extra,
      message.extra_size};
  if (change.records || change.removed_count || change.state || change.extra_size)
    status = source->ops->follow(source, &change, error);
  struct note note = {message.id.client, message.id.sequence, change.lane, 0, message.bits};
  return status == PSLITE_OK && note.sequence ? add_note(keeper, &note, message.id.settled, error)
                                              : status;
}

static pslite_status apply_notes(struct keeper *keeper, struct served *served,
                                 struct error *error) {
  const char *next = bytes_of(served);
  pslite_status status = PSLITE_OK;
  for (size_t rest = served->request.values_size; rest && status == PSLITE_OK;) {
    const struct note_head *head = (const void *)next;
    bool has_bits = rest >= sizeof *head && head->shard == SEVERAL_SHARDS;
    size_t size = sizeof *head + (has_bits ? bits_size(keeper->shard_count) : 0);
    if (rest < size || (!has_bits && head->shard >= keeper->shard_count))
      return refuse_malformed(error);
    struct note note = {head->client, head->sequence, head->lane, head->shard,
                        has_bits ? (const void *)(head + 1) : NULL};
    status = add_note(keeper, &note, 0, error);
    next += size;
    rest -= size;
  }
  return status;
}

/* Returns PSLITE_PENDING if the message is answered later. */
static pslite_status apply_own(struct keeper *keeper, struct served *served, struct error *error) {
  if (served->request.command == FOLLOW_CHANGE)
    return apply_change(keeper, served, error);
  if (served->request.command == FOLLOW_NOTES)
    return apply_notes(keeper, served, error);
  if (served->request.command != FOLLOW_CLEAR ||
      served->request.values_size != sizeof(uint64_t) + bits_size(keeper->shard_count))
    return refuse_malformed(error);
  pslite_status status = arrival_keep_view(served, 0, error);
  if (status != PSLITE_OK)
    return status;
  cleanup_queue_clear(keeper, served);
  return PSLITE_PENDING;
}

/* Returns whether the handler has rejected the push. */
static bool repeat_push(struct keeper *keeper, struct served *served) {
  const struct wire_extension *extension = &served->incoming.wire.extension;
  served->request.worker = (int)(extension->origin & INT32_MAX);
  atomic_store(&served->hold.events, 0);
  if (!arrival_run_handler(served))
    keeper_answer(served, served->failure.status, "");
  if (atomic_load(&served->hold.events))
    return true;
  if (extension->sequence) {
    pthread_mutex_lock(&keeper->lock);
    (void)owner_note_push(
        keeper, &served->request,
        (struct change_id){extension->origin, extension->sequence, extension->settled, false},
        shards_of_epoch(extension->epoch));
    pthread_mutex_unlock(&keeper->lock);
  }
  return false;
}

void follower_serve(struct keeper *keeper, struct served *served) {
  struct stream_reader *reader = served->hold.reader;
  uint64_t generation = position_generation(position_of(served));
  bool is_spoilt = atomic_load(&reader->spoilt_generation) == generation;
  if (is_spoilt) {
    keeper_answer(served, PSLITE_REJECTED, "that server has refused an earlier change");
  } else if (served->request.app != FOLLOWER_APP) {
    bool may_reject = served->incoming.wire.extension.epoch & POSITION_WAS_REJECTED;
    is_spoilt = repeat_push(keeper, served) != may_reject;
  } else {
    struct error error;
    pslite_status status = apply_own(keeper, served, &error);
    is_spoilt = status != PSLITE_OK && status != PSLITE_PENDING;
    if (status != PSLITE_PENDING)
      keeper_answer(served, status, is_spoilt ? error.text : "");
  }
  if (is_spoilt)
    atomic_store(&reader->spoilt_generation, generation);
}
