/* The scheduler's entry points. Each message is checked against the phase here, and is then passed
 * to the file that handles it. */
#include "control/scheduler/job.h"

#include "net/local.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

/* After the job has ended, the scheduler waits at most this long for two things: to tell late nodes
 * why the start failed, and for the goodbyes of the nodes that it has dismissed. */
#define LATE_NODE_TIMEOUT (3 * SECOND)
#define GOODBYE_TIMEOUT (5 * SECOND)

pslite_status scheduler_create(const struct settings *settings, const struct hosts *hosts,
                               struct log *log, int64_t now, struct scheduler **result,
                               struct error *error) {
  size_t most = (size_t)settings->server_count + (size_t)settings->worker_count + 1;
  struct scheduler *scheduler = malloc(sizeof *scheduler);
  if (!scheduler)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the scheduler");
  size_t pointer_size = sizeof(struct member_record *);
  *scheduler = (struct scheduler){
      .settings = settings,
      .log = log,
      .is_on_loopback = net_is_loopback(hosts->listening),
      .created_at = now,
      .now = now,
      .shortest_timeout = settings->peer_timeout,
      .rejoin_timeout = settings->rejoin_timeout,
      .records = calloc(most, pointer_size),
      .guests.next_number = (uint32_t)settings->worker_count,
      .relays_by_id = HASH_TABLE_OF(struct relay *),
      .servers = {calloc(most, pointer_size), settings->server_count, 0},
      .workers = {calloc(most, pointer_size), settings->worker_count, 0},
      .moves.next_epoch = 1,
  };
  list_init(&scheduler->candidates);
  list_init(&scheduler->recovery.returners);
  list_init(&scheduler->relays);
  list_init(&scheduler->survey.queries);
  list_init(&scheduler->moves.drain_requests);
  list_init(&scheduler->disputes);
  struct member_record *own = job_make_record(PSLITE_SCHEDULER, hosts->advertised,
                                              net_machine_id().text, "", settings->job_id);
  if (!own || !scheduler->records || !scheduler->servers.holders || !scheduler->workers.holders ||
      !planner_init(&scheduler->moves.planner, (uint32_t)settings->server_count,
                    settings->replicas > 1 ? 2 : 1)) {
    free(own);
    scheduler_destroy(scheduler);
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the scheduler of %zu nodes", most);
  }
  own->node.follows_scheduler = net_is_wildcard(hosts->listening);
  scheduler->records[scheduler->record_count++] = own;
  randombytes_buf(scheduler->secret, sizeof scheduler->secret);
  *result = scheduler;
  return PSLITE_OK;
}

void scheduler_destroy(struct scheduler *scheduler) {
  if (!scheduler)
    return;
  relay_clear(scheduler);
  guests_free(scheduler);
  recovery_clear(scheduler);
  list_move_all(&scheduler->candidates, &scheduler->recovery.returners);
  job_forget_rosters(scheduler);
  LIST_EACH (entry, &scheduler->candidates)
    job_free_record(CONTAINER_OF(entry, struct member_record, in_candidates));
  for (uint32_t index = 0; index < scheduler->record_count; index++)
    job_free_record(scheduler->records[index]);
  failure_clear(&scheduler->late_refusal);
  sodium_memzero(scheduler->secret, sizeof scheduler->secret);
  declarations_clear(&scheduler->declarations);
  disputes_forget(scheduler, NULL);
  planner_free(&scheduler->moves.planner);
  codec_free(scheduler->moves.plan);
  free(scheduler->servers.holders);
  free(scheduler->workers.holders);
  free(scheduler->records);
  free(scheduler);
}

static void on_leave(struct scheduler *scheduler, struct member_record *record,
                     const Ctl__Leave *leave) {
  char reason[MAX_REASON_SIZE];
  text_escape_lines(reason, sizeof reason, leave->reason, strlen(leave->reason));
  bool has_started = scheduler->phase == JOB_RUNNING;
  if (job_is_guest(record) && leave->cause == CTL__LEAVE__CAUSE__DEPARTED) {
    job_dismiss(scheduler, record->connection, CTL__DISMISSAL__CAUSE__REFUSED, PSLITE_OK, NULL);
    disputes_forget(scheduler, record);
    guests_remove(scheduler, record, true);
  } else if (leave->cause == CTL__LEAVE__CAUSE__TIMED_OUT && !has_started) {
    startup_time_out(scheduler, leave->start_timeout);
  } else if (leave->cause == CTL__LEAVE__CAUSE__FAILED && !has_started) {
    startup_fail(scheduler, record, reason);
  } else if (leave->cause == CTL__LEAVE__CAUSE__DEPARTED && has_started &&
             (record->state == RECORD_FINISHING || record->index == 0)) {
    liveness_on_departure(scheduler, record);
  } else if (record == scheduler->records[0]) {
    scheduler_leave(scheduler, reason);
  } else {
    job_dismiss(scheduler, record->connection, CTL__DISMISSAL__CAUSE__REFUSED, PSLITE_OK, NULL);
    liveness_lose(scheduler, record, "%s%s%s",
                  leave->cause == CTL__LEAVE__CAUSE__LEFT ||
                          leave->cause == CTL__LEAVE__CAUSE__DEPARTED
                      ? "it left the job"
                      : "it could not start",
                  *reason ? ": " : "", reason);
  }
}

static bool on_finish(struct scheduler *scheduler, struct member_record *record) {
  job_set_record_state(scheduler, record, RECORD_FINISHING);
  record->waits_since = scheduler->now;
  scheduler->has_new_finishers |= record->node.worker_rank >= 0;
  barriers_settle(scheduler);
  return true;
}

/* Returns false if the protocol does not allow the message now. */
static bool handle_member(struct scheduler *scheduler, struct member_record *record,
                          const Ctl__ToScheduler *message) {
  bool is_running = scheduler->phase == JOB_RUNNING;
  bool is_counted = is_running && !job_is_guest(record);
  record->heartbeat.heard_at = scheduler->awake_time;
  switch (message->kind_case) {
  case CTL__TO_SCHEDULER__KIND_PING:
    if (message->ping->number == record->last_ping)
      record->last_answered_ping = record->last_ping;
    if (message->ping->number)
      disputes_review(scheduler);
    if (message->ping->number && ((record->node.roles & PSLITE_SERVER) || record->plan_version))
      scheduler->moves.is_review_due = true; /* a drain or a plan may be waiting for it */
    return true;
  case CTL__TO_SCHEDULER__KIND_LEAVE:
    on_leave(scheduler, record, message->leave);
    return true;
  case CTL__TO_SCHEDULER__KIND_REPORT:
    return survey_on_report(scheduler, record, message->report);
  case CTL__TO_SCHEDULER__KIND_VIEW: /* another node's view has come first */
    return record->returned.stage == RETURN_RECALLED;
  case CTL__TO_SCHEDULER__KIND_READY:
    if (scheduler->phase != JOB_LINKING)
      return false;
    startup_ready(scheduler, record);
    return true;
  case CTL__TO_SCHEDULER__KIND_BARRIER:
    return is_counted && barriers_enter(scheduler, record, message->barrier);
  case CTL__TO_SCHEDULER__KIND_COMMAND:
    return is_counted && relay_command(scheduler, record, message->command);
  case CTL__TO_SCHEDULER__KIND_REPLY:
    return is_counted && relay_reply(scheduler, record, message->reply);
  case CTL__TO_SCHEDULER__KIND_CUT:
    return is_running && notices_relay_cut(scheduler, record, message->cut);
  case CTL__TO_SCHEDULER__KIND_DECLARATION:
    return is_running && notices_declare(scheduler, record, message->declaration);
  case CTL__TO_SCHEDULER__KIND_SHARD_REPORT:
    return is_running && moves_on_report(scheduler, record, message->shard_report);
  case CTL__TO_SCHEDULER__KIND_ROUTED_EPOCH:
    drains_on_epoch(scheduler, record, message->routed_epoch);
    return true;
  case CTL__TO_SCHEDULER__KIND_DRAIN:
    if (is_counted)
      drains_on_request(scheduler, record->connection, message->drain);
    return is_counted;
  case CTL__TO_SCHEDULER__KIND_FINISH:
    return is_counted && on_finish(scheduler, record);
  default:
    return false;
  }
}

static void handle_outsider(struct scheduler *scheduler, struct connection *connection,
                            const Ctl__ToScheduler *message) {
  Ctl__ToScheduler__KindCase kind = message ? message->kind_case : CTL__TO_SCHEDULER__KIND__NOT_SET;
  if (connection->state == CONNECTION_NEW && kind == CTL__TO_SCHEDULER__KIND_JOIN &&
      message->join->magic == CONTROL_MAGIC) {
    admission_on_join(scheduler, connection, message->join);
  } else if (connection->state == CONNECTION_NEW && kind == CTL__TO_SCHEDULER__KIND_REJOIN &&
             !connection->is_local) {
    recovery_on_rejoin(scheduler, connection, message->rejoin);
  } else if (connection->state == CONNECTION_NEW && kind == CTL__TO_SCHEDULER__KIND_QUERY &&
             message->query->magic == CONTROL_MAGIC) {
    survey_on_query(scheduler, connection);
  } else if (connection->state == CONNECTION_NEW && kind == CTL__TO_SCHEDULER__KIND_DRAIN) {
    drains_on_request(scheduler, connection, message->drain);
  } else if (connection->state == CONNECTION_NEW && kind == CTL__TO_SCHEDULER__KIND_SUCCESSOR) {
    admission_yield(scheduler, message->successor->job_id);
    job_disconnect(scheduler, connection);
  } else if (kind == CTL__TO_SCHEDULER__KIND_GOODBYE) {
    job_set_connection_state(scheduler, connection, CONNECTION_DONE);
  } else if (connection->state == CONNECTION_CANDIDATE && kind == CTL__TO_SCHEDULER__KIND_LEAVE) {
    job_dismiss(scheduler, connection, CTL__DISMISSAL__CAUSE__REFUSED, PSLITE_OK, NULL);
  } else if (connection->state == CONNECTION_NEW || kind == CTL__TO_SCHEDULER__KIND__NOT_SET) {
    log_write(scheduler->log, PSLITE_LOG_DEBUG, "closed a connection that is not a node's");
    job_disconnect(scheduler, connection);
  }
}

/* Every entry point ends with this, so that the shards move on without waiting for a tick. */
static void take_steps(struct scheduler *scheduler) {
  while (scheduler->moves.is_review_due) {
    moves_review(scheduler);
    drains_review(scheduler);
  }
}

void scheduler_receive(struct scheduler *scheduler, struct connection *connection,
                       const void *bytes, size_t size) {
  struct decoding decoding;
  const Ctl__ToScheduler *message = codec_read_to_scheduler(&decoding, bytes, size);
  if (connection->state == CONNECTION_RETURNING)
    recovery_on_message(scheduler, connection, message);
  else if (connection->state != CONNECTION_MEMBER)
    handle_outsider(scheduler, connection, message);
  else if (!message)
    liveness_lose(scheduler, connection->record, "the scheduler could not decode its message of %s",
                  size_text(size).text);
  else if (!handle_member(scheduler, connection->record, message))
    liveness_lose(scheduler, connection->record, "it broke the control protocol (message %d)",
                  (int)message->kind_case);
  codec_release(&decoding);
  take_steps(scheduler);
}

void scheduler_closed(struct scheduler *scheduler, struct connection *connection) {
  struct member_record *record = connection->state == CONNECTION_MEMBER ? connection->record : NULL;
  if (connection->state == CONNECTION_RETURNING)
    recovery_on_closed(scheduler, connection);
  job_set_connection_state(scheduler, connection, CONNECTION_DONE);
  if (record)
    liveness_lose_connection(scheduler, record);
  take_steps(scheduler);
}

void scheduler_tick(struct scheduler *scheduler, int64_t now, int64_t awake_time) {
  scheduler->now = now;
  scheduler->awake_time = awake_time;
  liveness_check(scheduler);
  recovery_review(scheduler);
  disputes_review(scheduler);
  moves_tick(scheduler);
  take_steps(scheduler);
  drains_review(scheduler);
  admission_review(scheduler);
  take_steps(scheduler);
  startup_review(scheduler);
  startup_tell_progress(scheduler);
  notices_tell_finishers(scheduler);
  survey_review(scheduler);
}

int64_t scheduler_shortest_timeout(const struct scheduler *scheduler) {
  return scheduler->shortest_timeout;
}

size_t scheduler_later_node_count(const struct scheduler *scheduler) {
  return scheduler->guests.count +
         (size_t)(scheduler->servers.count - scheduler->settings->server_count);
}

bool scheduler_is_done(const struct scheduler *scheduler) {
  if (scheduler->phase != JOB_ENDED)
    return false;
  int64_t waited = scheduler->now - scheduler->ended_at;
  if (scheduler->ending == ENDING_START_FAILED && waited < LATE_NODE_TIMEOUT &&
      (scheduler->servers.joined < scheduler->servers.count ||
       scheduler->workers.joined < scheduler->workers.count))
    return false;
  return !scheduler->awaited_goodbyes ||
         waited >= clock_earlier(GOODBYE_TIMEOUT, scheduler->settings->peer_timeout);
}
