/* A scheduler does not know that it has been restarted until a node of the running job returns to
 * it. From then on it gathers the job's nodes, and asks the one that has heard the latest news for
 * its view of the members. restore.c then rebuilds the job. client/rejoin.h is a node's side. */
#include "control/scheduler/job.h"

#include "control/protocol/roster.h"
#include "control/protocol/shard_messages.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* How long the scheduler waits for the nodes that probably will not come, or that the job does not
 * need. A node whose old connection has only fallen silent tries a new one every three seconds. */
#define SHORT_WAIT (4 * SECOND)

static struct member_record *returner_of(struct list *entry) {
  return CONTAINER_OF(entry, struct member_record, in_candidates);
}

static void forget_holders(struct scheduler *scheduler) {
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    struct ranks *ranks = job_ranks(scheduler, role);
    memset(ranks->holders, 0, (size_t)ranks->count * sizeof(struct member_record *));
  }
}

void recovery_clear(struct scheduler *scheduler) {
  struct recovery *recovery = &scheduler->recovery;
  codec_release(&recovery->decoding);
  free(recovery->suspected_below);
  codec_free(recovery->plan);
  recovery->plan = NULL;
  recovery->view = NULL;
  recovery->suspected_below = NULL;
}

/* ---- A node returns ---- */

/* The nodes that have joined so far can only be replacements. Returns false when out of memory. */
static bool begin(struct scheduler *scheduler, const uint8_t *secret) {
  struct recovery *recovery = &scheduler->recovery;
  size_t rank_count = (size_t)scheduler->workers.count + MAX_RANKS;
  recovery->suspected_below = calloc(rank_count, sizeof *recovery->suspected_below);
  if (!recovery->suspected_below)
    return false;
  recovery->began_at = scheduler->awake_time;
  memcpy(scheduler->secret, secret, sizeof scheduler->secret);
  job_set_phase(scheduler, JOB_RECOVERING);
  for (uint32_t index = 1; index < scheduler->record_count; index++)
    job_set_connection_state(scheduler, scheduler->records[index]->connection,
                             CONNECTION_RETURNING);
  scheduler->record_count = 1;
  scheduler->servers.joined = scheduler->workers.joined = 0;
  scheduler->has_progressed = true;
  forget_holders(scheduler);
  log_write(scheduler->log, PSLITE_LOG_WARNING,
            "a job with this PSLITE_JOB_ID is running, and has lost its scheduler. This one waits "
            "for its nodes, and takes it up");
  return true;
}

/* The job may have gained servers. */
static bool is_rank_valid(struct scheduler *scheduler, unsigned roles, unsigned role, int rank) {
  int count = role == PSLITE_SERVER ? MAX_RANKS : scheduler->workers.count;
  return roles & role ? rank >= 0 && rank < count : rank == -1;
}

static bool is_well_formed(struct scheduler *scheduler, const Ctl__Rejoin *rejoin, unsigned roles) {
  return rejoin->secret.len == JOB_SECRET_SIZE && rejoin->n_passes == ROLE_SETS &&
         rejoin->guest_slot < MAX_RANKS && rejoin->incarnation <= INT_MAX &&
         text_is_word(rejoin->fixed_placement, PLACEMENT_CAPACITY) &&
         is_rank_valid(scheduler, roles, PSLITE_SERVER, rejoin->server_rank) &&
         is_rank_valid(scheduler, roles, PSLITE_WORKER, rejoin->worker_rank);
}

/* Returns why the node is not of a job that this scheduler has or may take up, or NULL. */
static const char *find_fault(struct scheduler *scheduler, const Ctl__Rejoin *rejoin,
                              unsigned roles) {
  if (!is_well_formed(scheduler, rejoin, roles))
    return "its request to join again is malformed";
  if (!settings_name_job(scheduler->settings) || scheduler->settings->embed_scheduler)
    return "it belongs to a job that is running. Only a scheduler that has the job's "
           "PSLITE_JOB_ID, in a process of its own, can take that job up";
  if (scheduler->phase != JOB_JOINING &&
      sodium_memcmp(rejoin->secret.data, scheduler->secret, JOB_SECRET_SIZE) != 0)
    return "it belongs to an earlier job with the same PSLITE_JOB_ID";
  if (scheduler->phase == JOB_JOINING && !begin(scheduler, rejoin->secret.data))
    return "the scheduler is out of memory";
  return NULL;
}

static void take_report(struct scheduler *scheduler, struct member_record *record,
                        const Ctl__Rejoin *rejoin) {
  record->node.server_rank = rejoin->server_rank;
  record->node.worker_rank = rejoin->worker_rank;
  record->node.incarnation = rejoin->incarnation;
  record->index = rejoin->guest_slot;
  record->returned = (struct return_report){
      .stage = RETURN_TELLING,
      .version = {rejoin->scheduler_incarnation, rejoin->epoch, rejoin->gone_count,
                  rejoin->map_epoch, rejoin->server_rank >= 0}};
  record->progress.is_draining = rejoin->is_draining && record->node.roles == PSLITE_SERVER;
  if (*rejoin->fixed_placement)
    (void)snprintf(scheduler->moves.fixed_placement, PLACEMENT_CAPACITY, "%s",
                   rejoin->fixed_placement);
  record->returned.restart_count = rejoin->restart_count;
  memcpy(record->returned.passes, rejoin->passes, sizeof record->returned.passes);
  if (rejoin->next_guest > scheduler->guests.next_number)
    scheduler->guests.next_number = rejoin->next_guest;
  if (rejoin->guest_count > scheduler->recovery.guest_count)
    scheduler->recovery.guest_count = rejoin->guest_count;
}

static void receive(struct scheduler *scheduler, struct connection *connection,
                    const Ctl__Rejoin *rejoin, const Ctl__Join *join) {
  struct member_record *record = admission_read_join(scheduler, connection, join);
  if (!record)
    return;
  job_set_connection_state(scheduler, connection, CONNECTION_RETURNING);
  const char *fault = find_fault(scheduler, rejoin, join->roles);
  if (fault)
    admission_refuse(scheduler, connection, record->node.host, fault);
  else if (scheduler->phase == JOB_RECOVERING)
    take_report(scheduler, record, rejoin);
  else
    job_dismiss(scheduler, connection, CTL__DISMISSAL__CAUSE__EXPELLED, PSLITE_PEER_LOST,
                "the job has declared this node lost: it was out of touch with the scheduler for "
                "too long");
}

/* A node that is disconnected tries again. A guest has no job id, so only another node can show
 * that this scheduler is the job's. A scheduler whose own start has failed may be restarted. */
void recovery_on_rejoin(struct scheduler *scheduler, struct connection *connection,
                        const Ctl__Rejoin *rejoin) {
  struct decoding decoding;
  const Ctl__ToScheduler *first =
      codec_read_to_scheduler(&decoding, rejoin->join.data, rejoin->join.len);
  if (!first || first->kind_case != CTL__TO_SCHEDULER__KIND_JOIN ||
      (first->join->roles == PSLITE_GUEST && scheduler->phase == JOB_JOINING) ||
      (scheduler->phase == JOB_ENDED && scheduler->ending != ENDING_FINISHED))
    job_disconnect(scheduler, connection);
  else
    receive(scheduler, connection, rejoin, first->join);
  codec_release(&decoding);
}

/* ---- What it knows ---- */

static uint64_t *suspicion_of(struct scheduler *scheduler, unsigned role, int rank) {
  int first = role == PSLITE_SERVER ? scheduler->workers.count : 0;
  return &scheduler->recovery.suspected_below[first + rank];
}

static void suspect(struct scheduler *scheduler, unsigned role, int rank, uint32_t incarnation) {
  if ((role == PSLITE_SERVER || role == PSLITE_WORKER) &&
      is_rank_valid(scheduler, role, role, rank) &&
      incarnation >= *suspicion_of(scheduler, role, rank))
    *suspicion_of(scheduler, role, rank) = (uint64_t)incarnation + 1;
}

void recovery_on_closed(struct scheduler *scheduler, const struct connection *connection) {
  const struct node_info *node = &connection->record->node;
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1)
    if (connection->record->returned.stage != RETURN_NONE)
      suspect(scheduler, role, node_info_rank(node, role), node->incarnation);
}

static bool is_later(const struct view_version *a, const struct view_version *b) {
  if (a->scheduler_incarnation != b->scheduler_incarnation)
    return a->scheduler_incarnation > b->scheduler_incarnation;
  if (a->epoch != b->epoch)
    return a->epoch > b->epoch;
  if (a->gone_count != b->gone_count)
    return a->gone_count > b->gone_count;
  return a->map_epoch != b->map_epoch ? a->map_epoch > b->map_epoch
                                      : a->is_of_server > b->is_of_server;
}

static bool would_bring_news(const struct recovery *recovery, const struct member_record *record) {
  return !recovery->view || is_later(&record->returned.version, &recovery->version);
}

static bool has_valid_map(const struct scheduler *scheduler, const Ctl__Roster *view) {
  struct shard_map *map = NULL;
  struct error ignored = {0};
  if (view->map && shard_messages_read_map(view->map, scheduler->moves.planner.map,
                                           (uint32_t)roster_server_count(view, scheduler->settings),
                                           &map, &ignored))
    return false;
  free(map);
  return true;
}

static bool take_plan(struct recovery *recovery, ProtobufCBinaryData bytes) {
  struct decoding decoding;
  const Ctl__ToNode *message = codec_read_to_node(&decoding, bytes.data, bytes.len);
  bool is_valid = message && message->kind_case == CTL__TO_NODE__KIND_PLAN &&
                  message->plan->version <= INT64_MAX;
  uint64_t version = is_valid ? message->plan->version : 0;
  codec_release(&decoding);
  if (version <= recovery->plan_version)
    return is_valid;
  struct packet *plan = codec_copy(bytes.data, bytes.len);
  if (plan) {
    codec_free(recovery->plan);
    recovery->plan = plan;
    recovery->plan_version = version;
  }
  return plan != NULL;
}

static bool take_view(struct scheduler *scheduler, const struct member_record *record,
                      ProtobufCBinaryData bytes) {
  struct recovery *recovery = &scheduler->recovery;
  struct decoding decoding;
  struct error ignored = {0};
  const Ctl__ToNode *view = codec_read_to_node(&decoding, bytes.data, bytes.len);
  bool is_valid =
      view && view->kind_case == CTL__TO_NODE__KIND_ROSTER &&
      roster_check(view->roster, scheduler->settings, &ignored) == PSLITE_OK &&
      has_valid_map(scheduler, view->roster) &&
      job_grow_servers(scheduler, roster_server_count(view->roster, scheduler->settings));
  if (is_valid && would_bring_news(recovery, record)) {
    codec_release(&recovery->decoding);
    recovery->decoding = decoding;
    recovery->view = view->roster;
    recovery->version = record->returned.version;
  } else {
    codec_release(&decoding);
  }
  return is_valid;
}

static bool take_declaration(struct scheduler *scheduler, const Ctl__Declaration *declaration) {
  return text_is_word(declaration->placement, PLACEMENT_CAPACITY) &&
         declarations_add(&scheduler->declarations, declaration->app, declaration->worker_rank,
                          declaration->placement);
}

/* Returns false if the protocol does not allow the message now. */
static bool handle(struct scheduler *scheduler, struct member_record *record,
                   const Ctl__ToScheduler *message) {
  enum return_stage stage = record->returned.stage;
  record->heartbeat.heard_at = scheduler->awake_time;
  switch (message->kind_case) {
  case CTL__TO_SCHEDULER__KIND_PING:
    if (message->ping->number == record->last_ping)
      record->last_answered_ping = record->last_ping;
    return true;
  case CTL__TO_SCHEDULER__KIND_REPORT:
    record->owed_survey = 0;
    return true;
  case CTL__TO_SCHEDULER__KIND_DECLARATION:
    return stage == RETURN_TELLING && take_declaration(scheduler, message->declaration);
  case CTL__TO_SCHEDULER__KIND_PLAN:
    return stage == RETURN_TELLING && take_plan(&scheduler->recovery, message->plan);
  case CTL__TO_SCHEDULER__KIND_CUT:
    if (!message->cut->is_doubt && !job_is_guest(record))
      suspect(scheduler, message->cut->role, message->cut->rank, message->cut->incarnation);
    return true;
  case CTL__TO_SCHEDULER__KIND_READY:
    record->returned.stage = stage == RETURN_TELLING ? RETURN_READY : stage;
    return stage == RETURN_TELLING;
  case CTL__TO_SCHEDULER__KIND_VIEW:
    return stage == RETURN_RECALLED && take_view(scheduler, record, message->view);
  default:
    return false;
  }
}

void recovery_on_message(struct scheduler *scheduler, struct connection *connection,
                         const Ctl__ToScheduler *message) {
  if (message && handle(scheduler, connection->record, message))
    return;
  recovery_on_closed(scheduler, connection);
  if (message && message->kind_case == CTL__TO_SCHEDULER__KIND_LEAVE)
    job_dismiss(scheduler, connection, CTL__DISMISSAL__CAUSE__REFUSED, PSLITE_OK, NULL);
  else
    job_disconnect(scheduler, connection);
}

/* ---- Waiting for the others ---- */

static void check_heartbeats(struct scheduler *scheduler) {
  LIST_EACH (entry, &scheduler->recovery.returners) {
    struct member_record *record = returner_of(entry);
    if (heartbeat_has_timed_out(&record->heartbeat, scheduler->awake_time,
                                scheduler->settings->peer_timeout))
      job_disconnect(scheduler, record->connection);
    else if (heartbeat_needs_ping(&record->heartbeat, scheduler->awake_time))
      job_ping(scheduler, record, 0);
  }
}

static bool is_ready_member(const struct member_record *record) {
  return record->returned.stage >= RETURN_READY && !job_is_guest(record);
}

/* Returns whether the view is the latest of any node that has returned, and otherwise asks for it.
 */
static bool has_latest_view(struct scheduler *scheduler) {
  struct recovery *recovery = &scheduler->recovery;
  struct member_record *best = NULL;
  LIST_EACH (entry, &recovery->returners) {
    struct member_record *record = returner_of(entry);
    if (is_ready_member(record) && would_bring_news(recovery, record) &&
        (!best || is_later(&record->returned.version, &best->returned.version)))
      best = record;
  }
  if (best && best->returned.stage == RETURN_READY) {
    Ctl__Empty recall = CTL__EMPTY__INIT;
    best->returned.stage = RETURN_RECALLED;
    job_send(scheduler, best, TO_NODE(RECALL, recall, &recall));
  }
  return !best && recovery->view;
}

/* Of two that claim one rank, the higher incarnation wins, and then the later connection. */
static void choose_holders(struct scheduler *scheduler) {
  LIST_EACH (entry, &scheduler->recovery.returners) {
    struct member_record *record = returner_of(entry);
    for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
      if (!is_ready_member(record) || !(record->node.roles & role) ||
          node_info_rank(&record->node, role) >= job_ranks(scheduler, role)->count)
        continue;
      struct member_record **holder =
          &job_ranks(scheduler, role)->holders[node_info_rank(&record->node, role)];
      if (!*holder || (*holder)->node.incarnation <= record->node.incarnation)
        *holder = record;
    }
  }
}

static bool is_suspected(struct scheduler *scheduler, const Ctl__Member *member) {
  return (member->server_rank >= 0 &&
          member->incarnation < *suspicion_of(scheduler, PSLITE_SERVER, member->server_rank)) ||
         (member->worker_rank >= 0 &&
          member->incarnation < *suspicion_of(scheduler, PSLITE_WORKER, member->worker_rank));
}

/* A lost member counts as well, because it may have a replacement that only the old scheduler knew.
 */
static int64_t time_to_wait(struct scheduler *scheduler) {
  const struct recovery *recovery = &scheduler->recovery;
  int64_t longest = scheduler->settings->peer_timeout;
  uint32_t guest_count = 0;
  LIST_EACH (entry, &recovery->returners)
    guest_count +=
        job_is_guest(returner_of(entry)) && returner_of(entry)->returned.stage >= RETURN_READY;
  bool lacks_any = guest_count < recovery->guest_count;
  for (size_t index = 1; index < recovery->view->n_members; index++) {
    const Ctl__Member *member = recovery->view->members[index];
    if (member->departed || restore_find_holder(scheduler, member))
      continue;
    if (!member->lost && !is_suspected(scheduler, member))
      return longest;
    lacks_any = true;
  }
  return lacks_any ? clock_earlier(SHORT_WAIT, longest) : 0;
}

void recovery_review(struct scheduler *scheduler) {
  if (scheduler->phase != JOB_RECOVERING)
    return;
  check_heartbeats(scheduler);
  if (!has_latest_view(scheduler) || !scheduler->records[0]->connection)
    return;
  choose_holders(scheduler);
  if (scheduler->awake_time - scheduler->recovery.began_at >= time_to_wait(scheduler))
    restore_job(scheduler);
  if (scheduler->phase == JOB_RECOVERING)
    forget_holders(scheduler);
  else
    recovery_clear(scheduler);
}
