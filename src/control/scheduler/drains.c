/* A draining server is one that the planner gives no share. This file accepts and refuses drains,
 * lets a server go once nothing needs it, and answers those that wait for it. */
#include "control/scheduler/job.h"

static Ctl__Outcome make_outcome(pslite_status status, const char *text) {
  Ctl__Outcome outcome = CTL__OUTCOME__INIT;
  outcome.status = status;
  if (status)
    outcome.text = (char *)text;
  return outcome;
}

static void answer(struct scheduler *scheduler, struct connection *connection, pslite_status status,
                   const char *text) {
  Ctl__Outcome outcome = make_outcome(status, text);
  struct packet *packet = codec_encode(TO_NODE(DRAINED, drained, &outcome));
  job_deliver(connection, packet);
  codec_free(packet);
  if (connection->state == CONNECTION_MEMBER)
    connection->record->awaited_drain = NULL;
  else
    job_set_connection_state(scheduler, connection, CONNECTION_DONE);
}

static void answer_all(struct scheduler *scheduler, const struct member_record *server,
                       pslite_status status, const char *text) {
  for (uint32_t index = 0; index < scheduler->record_count; index++) {
    struct member_record *record = scheduler->records[index];
    if (record->awaited_drain == server && record->connection)
      answer(scheduler, record->connection, status, text);
  }
  LIST_EACH (entry, &scheduler->moves.drain_requests) {
    struct connection *connection = CONTAINER_OF(entry, struct connection, in_queries);
    if (connection->awaited_drain == server)
      answer(scheduler, connection, status, text);
  }
}

/* The server remembers its drain for a restarted scheduler. A `status` ends the drain. */
static void tell_server(struct scheduler *scheduler, struct member_record *server,
                        pslite_status status, const char *text) {
  Ctl__Outcome outcome = make_outcome(status, text);
  server->progress.is_draining = !status;
  job_send(scheduler, server, TO_NODE(DRAINING, draining, &outcome));
}

static void refuse(struct scheduler *scheduler, struct member_record *server, struct error *error) {
  error_set(error, "%s cannot be drained: %s", node_info_name(&server->node).text, error->text);
  log_write(scheduler->log, PSLITE_LOG_INFO, "%s", error->text);
  tell_server(scheduler, server, PSLITE_REFUSED, error->text);
  answer_all(scheduler, server, PSLITE_REFUSED, error->text);
}

static pslite_status check_other_servers(const struct scheduler *scheduler,
                                         const struct member_record *server, struct error *error) {
  bool has_taker = !job_owned_shards(scheduler, server);
  for (int rank = 0; rank < scheduler->servers.count; rank++) {
    const struct member_record *other = scheduler->servers.holders[rank];
    has_taker |= other != server && other->connection && !other->progress.is_draining;
    if (other->connection && other->progress.refusal.status &&
        planner_holds_copy(&scheduler->moves.planner, (uint32_t)server->node.server_rank,
                           (uint32_t)rank))
      return failure_report(&other->progress.refusal, error);
  }
  if (!has_taker)
    return FAIL(error, PSLITE_REFUSED,
                "it is the last server that could hold its shards.\n"
                "  Add another one first: pslite serve --join");
  return job_owned_shards(scheduler, server) ? move_rules_check_placement(scheduler, error)
                                             : PSLITE_OK;
}

static pslite_status check_request(struct scheduler *scheduler, const struct member_record *server,
                                   struct error *error) {
  if (server->node.roles & PSLITE_WORKER)
    return FAIL(
        error, PSLITE_REFUSED,
        "it is a worker too.\n  Run the servers that come and go as processes of their own.");
  const struct role_set *workers = &scheduler->sets[PSLITE_WORKER];
  if (workers->size &&
      workers->in_state[RECORD_FINISHING] + workers->in_state[RECORD_LOST] == workers->size)
    return FAIL(error, PSLITE_REFUSED, "the job is ending, since no worker is working any more");
  plans_forget_all_failures(scheduler);
  pslite_status status = move_rules_check_threads(scheduler, server, error);
  return status ? status : check_other_servers(scheduler, server, error);
}

/* Returns NULL if the request needs no drain, and then sets the answer. */
static struct member_record *find_server(struct scheduler *scheduler, const Ctl__Drain *request,
                                         bool is_member, pslite_status *status,
                                         struct error *error) {
  if (scheduler->phase != JOB_RUNNING) {
    *status = FAIL(error, PSLITE_REFUSED, "no server can be drained, because the job %s",
                   scheduler->phase == JOB_ENDED ? "has ended" : "is not running yet");
    return NULL;
  }
  if (request->rank < 0 || request->rank >= scheduler->servers.count) {
    *status = FAIL(error, PSLITE_INVALID, "the job has no server %d: it has %d, from rank 0",
                   request->rank, scheduler->servers.count);
    return NULL;
  }
  struct member_record *server = scheduler->servers.holders[request->rank];
  if (server->state == RECORD_VACANT ||
      (is_member && request->incarnation < server->node.incarnation && !server->node.lacks_values))
    return NULL;
  *status = failure_report(&server->loss, error);
  return *status ? NULL : server;
}

void drains_on_request(struct scheduler *scheduler, struct connection *connection,
                       const Ctl__Drain *request) {
  bool is_member = connection->state == CONNECTION_MEMBER;
  struct error error = {0};
  pslite_status status = PSLITE_OK;
  struct member_record *server = find_server(scheduler, request, is_member, &status, &error);
  if (!server) {
    if (request->wants_outcome || !is_member)
      answer(scheduler, connection, status, error.text);
    return;
  }
  if (!is_member) {
    connection->awaited_drain = server;
    job_set_connection_state(scheduler, connection, CONNECTION_DRAINING);
  } else if (request->wants_outcome) {
    connection->record->awaited_drain = server;
  }
  if (server->progress.is_draining)
    return;
  if (check_request(scheduler, server, &error)) {
    refuse(scheduler, server, &error);
  } else {
    log_write(scheduler->log, PSLITE_LOG_INFO, "draining %s", node_info_name(&server->node).text);
    server->progress.drain_arrival = ++scheduler->arrivals;
    tell_server(scheduler, server, PSLITE_OK, NULL);
  }
  scheduler->moves.is_review_due = true;
}

void drains_on_loss(struct scheduler *scheduler, struct member_record *server) {
  answer_all(scheduler, server, server->state == RECORD_VACANT ? PSLITE_OK : PSLITE_PEER_LOST,
             failure_message(&server->loss));
}

static bool may_send_to(const struct member_record *record, uint64_t epoch) {
  return record && record->connection && (record->node.roles & (PSLITE_WORKER | PSLITE_GUEST)) &&
         record->state != RECORD_FINISHING && record->routed_epoch < epoch;
}

/* Returns a node that may still have a call at a server that last gave shards away in `epoch`, or
 * NULL. It looks at the nodes that hear of a map last first, since they tend to report last. */
static const struct member_record *find_router(const struct scheduler *scheduler, uint64_t epoch) {
  for (uint32_t index = scheduler->record_count; --index;)
    if (may_send_to(scheduler->records[index], epoch))
      return scheduler->records[index];
  if (scheduler->awake_time - scheduler->moves.changed_at >= scheduler->settings->peer_timeout)
    return NULL;
  for (uint32_t slot = scheduler->guests.slot_count; slot--;)
    if (may_send_to(scheduler->guests.slots[slot], epoch))
      return scheduler->guests.slots[slot];
  return NULL;
}

void drains_on_epoch(struct scheduler *scheduler, struct member_record *record, uint64_t epoch) {
  if (epoch > record->routed_epoch)
    record->routed_epoch = epoch;
  if (record == scheduler->moves.last_router)
    drains_review(scheduler);
}

/* A server leaves only when the owners have heard that it follows none of their shards. */
static void review(struct scheduler *scheduler, struct member_record *server) {
  struct moves *moves = &scheduler->moves;
  int rank = server->node.server_rank;
  struct error error = {0};
  if (check_other_servers(scheduler, server, &error)) {
    refuse(scheduler, server, &error);
    moves->is_plan_due |= planner_withdraw(&moves->planner, (uint32_t)rank);
    moves->is_review_due = true;
    return;
  }
  if (job_owned_shards(scheduler, server) || moves->planner.servers[rank].followed ||
      moves->has_news || moves->is_plan_due)
    return;
  const struct member_record *router =
      find_router(scheduler, moves->planner.map->ranks[rank].oldest_epoch);
  if (router) {
    moves->last_router = router;
    return;
  }
  if (server->awaited_drain == server)
    answer(scheduler, server->connection, PSLITE_OK, NULL);
  liveness_on_drained(scheduler, server);
}

void drains_review(struct scheduler *scheduler) {
  for (int rank = 0; rank < scheduler->servers.count && scheduler->phase == JOB_RUNNING; rank++) {
    struct member_record *server = scheduler->servers.holders[rank];
    if (server->progress.is_draining && server->connection)
      review(scheduler, server);
  }
}
