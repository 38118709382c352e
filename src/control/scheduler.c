#include "control/job.h"

#include "net/local.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

/* How long an ended job waits, at most: to tell nodes that are still on their way why the start
 * failed, and for the goodbyes of nodes that it has told. */
#define LATECOMER_PATIENCE (3 * SECOND)
#define GOODBYE_PATIENCE (5 * SECOND)

pslite_status scheduler_create(const struct control_config *config, int64_t now,
                               struct scheduler **result, struct error *error) {
  const struct settings *settings = config->settings;
  size_t most = (size_t)settings->server_count + (size_t)settings->worker_count + 1;
  struct scheduler *scheduler = malloc(sizeof *scheduler);
  struct place **places = calloc(2 * most, sizeof(struct place *)); /* then the ranks' holders */
  struct place *own = job_make_place(PSLITE_SCHEDULER, config->hosts->advertised,
                                     net_machine_id().text, "", settings->job_id);
  if (!scheduler || !places || !own) {
    free(scheduler);
    free(places);
    free(own);
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the scheduler of %zu nodes", most);
  }
  own->member.follows_scheduler = net_is_wildcard(config->hosts->listening);
  places[0] = own;
  *scheduler = (struct scheduler){
      .settings = settings,
      .log = config->log,
      .is_on_loopback = net_is_loopback(config->hosts->listening),
      .created_at = now,
      .now = now,
      .shortest_timeout = settings->peer_timeout,
      .rejoin_timeout = settings->rejoin_timeout,
      .places = places,
      .place_count = 1,
      .servers = {places + most, settings->server_count, 0},
      .workers = {places + most + settings->server_count, settings->worker_count, 0},
  };
  list_init(&scheduler->applicants);
  list_init(&scheduler->survey.askers);
  randombytes_buf(scheduler->secret, sizeof scheduler->secret);
  *result = scheduler;
  return PSLITE_OK;
}

void scheduler_destroy(struct scheduler *scheduler) {
  if (!scheduler)
    return;
  relay_clear(scheduler);
  job_forget_rosters(scheduler);
  LIST_EACH (entry, &scheduler->applicants)
    job_free_place(CONTAINER_OF(entry, struct place, applying));
  for (uint32_t index = 0; index < scheduler->place_count; index++)
    job_free_place(scheduler->places[index]);
  failure_clear(&scheduler->ending);
  sodium_memzero(scheduler->secret, sizeof scheduler->secret);
  declarations_clear(&scheduler->declarations);
  free(scheduler->places);
  free(scheduler);
}

void scheduler_leave(struct scheduler *scheduler, const char *reason) {
  if (scheduler->phase == JOB_ENDED)
    return;
  error_set(&thread_error, "%s was lost: it left the job%s%s",
            roster_name(&scheduler->places[0]->member).text, *reason ? ": " : "", reason);
  job_end(scheduler, CTL__DISMISSAL__CAUSE__ABANDONED, PSLITE_PEER_LOST);
}

static void on_leave(struct scheduler *scheduler, struct place *place, const Ctl__Leave *leave) {
  char reason[MAX_REASON_SIZE];
  text_escape_lines(reason, sizeof reason, leave->reason, strlen(leave->reason));
  bool has_started = scheduler->phase == JOB_RUNNING;
  if (leave->cause == CTL__LEAVE__CAUSE__TIMED_OUT && !has_started) {
    startup_time_out(scheduler, leave->start_timeout);
  } else if (leave->cause == CTL__LEAVE__CAUSE__FAILED && !has_started) {
    startup_fail(scheduler, place, reason);
  } else if (leave->cause == CTL__LEAVE__CAUSE__DEPARTED && has_started &&
             (place->state == PLACE_FINISHING || place->index == 0)) {
    liveness_see_off(scheduler, place);
  } else if (place->index == 0) {
    scheduler_leave(scheduler, reason);
  } else {
    job_dismiss(scheduler, place->caller, CTL__DISMISSAL__CAUSE__REFUSED, PSLITE_OK);
    liveness_lose(scheduler, place, "%s%s%s",
                  leave->cause == CTL__LEAVE__CAUSE__LEFT ||
                          leave->cause == CTL__LEAVE__CAUSE__DEPARTED
                      ? "it left the job"
                      : "it could not start",
                  *reason ? ": " : "", reason);
  }
}

static bool on_finish(struct scheduler *scheduler, struct place *place) {
  job_set_state(scheduler, place, PLACE_FINISHING);
  place->waits_since = scheduler->now;
  scheduler->has_new_finishers |= place->member.worker_rank >= 0;
  barriers_settle(scheduler);
  return true;
}

/* Returns false if the message has no place in the protocol now. */
static bool hear_member(struct scheduler *scheduler, struct place *place,
                        const Ctl__ToScheduler *message) {
  bool is_running = scheduler->phase == JOB_RUNNING;
  place->pulse.heard_at = scheduler->awake;
  switch (message->kind_case) {
  case CTL__TO_SCHEDULER__KIND_PING:
    if (message->ping->number == place->asked)
      place->answered = place->asked;
    return true;
  case CTL__TO_SCHEDULER__KIND_LEAVE:
    on_leave(scheduler, place, message->leave);
    return true;
  case CTL__TO_SCHEDULER__KIND_REPORT:
    return survey_hear(scheduler, place, message->report);
  case CTL__TO_SCHEDULER__KIND_READY:
    if (scheduler->phase != JOB_LINKING)
      return false;
    startup_ready(scheduler, place);
    return true;
  case CTL__TO_SCHEDULER__KIND_BARRIER:
    return is_running && barriers_enter(scheduler, place, message->barrier->roles);
  case CTL__TO_SCHEDULER__KIND_COMMAND:
    return is_running && relay_command(scheduler, place, message->command);
  case CTL__TO_SCHEDULER__KIND_REPLY:
    return is_running && relay_reply(scheduler, place, message->reply);
  case CTL__TO_SCHEDULER__KIND_CUT:
    return is_running && pairs_relay_cut(scheduler, place, message->cut);
  case CTL__TO_SCHEDULER__KIND_DECLARATION:
    return is_running && pairs_declare(scheduler, place, message->declaration);
  case CTL__TO_SCHEDULER__KIND_FINISH:
    return is_running && on_finish(scheduler, place);
  default:
    return false;
  }
}

static void hear_outsider(struct scheduler *scheduler, struct caller *caller,
                          const Ctl__ToScheduler *message) {
  Ctl__ToScheduler__KindCase kind = message ? message->kind_case : CTL__TO_SCHEDULER__KIND__NOT_SET;
  if (caller->state == CALLER_UNKNOWN && kind == CTL__TO_SCHEDULER__KIND_JOIN &&
      message->join->magic == CONTROL_MAGIC) {
    admission_apply(scheduler, caller, message->join);
  } else if (caller->state == CALLER_UNKNOWN && kind == CTL__TO_SCHEDULER__KIND_QUERY &&
             message->query->magic == CONTROL_MAGIC) {
    survey_ask(scheduler, caller);
  } else if (caller->state == CALLER_UNKNOWN && kind == CTL__TO_SCHEDULER__KIND_SUCCESSOR) {
    admission_yield(scheduler, message->successor->job_id);
    job_release(scheduler, caller);
    caller->operations->hang_up(caller);
  } else if (kind == CTL__TO_SCHEDULER__KIND_GOODBYE) {
    job_release(scheduler, caller);
  } else if (caller->state == CALLER_APPLYING && kind == CTL__TO_SCHEDULER__KIND_LEAVE) {
    job_dismiss(scheduler, caller, CTL__DISMISSAL__CAUSE__REFUSED, PSLITE_OK);
  } else if (caller->state == CALLER_UNKNOWN || kind == CTL__TO_SCHEDULER__KIND__NOT_SET) {
    log_write(scheduler->log, PSLITE_LOG_DEBUG, "closed a connection that is not a node's");
    job_release(scheduler, caller);
    caller->operations->hang_up(caller);
  }
}

void scheduler_receive(struct scheduler *scheduler, struct caller *caller, const void *bytes,
                       size_t size) {
  struct decoding decoding;
  const Ctl__ToScheduler *message = codec_read_to_scheduler(&decoding, bytes, size);
  if (caller->state != CALLER_MEMBER)
    hear_outsider(scheduler, caller, message);
  else if (!message)
    liveness_lose(scheduler, caller->place, "the scheduler could not decode its message of %s",
                  size_text(size).text);
  else if (!hear_member(scheduler, caller->place, message))
    liveness_lose(scheduler, caller->place, "it broke the control protocol (message %d)",
                  (int)message->kind_case);
  codec_release(&decoding);
}

void scheduler_closed(struct scheduler *scheduler, struct caller *caller) {
  struct place *place = caller->state == CALLER_MEMBER ? caller->place : NULL;
  job_release(scheduler, caller);
  if (place)
    liveness_lose_connection(scheduler, place);
}

void scheduler_tick(struct scheduler *scheduler, int64_t now, int64_t awake) {
  scheduler->now = now;
  scheduler->awake = awake;
  liveness_check(scheduler);
  admission_review(scheduler);
  startup_review(scheduler);
  startup_tell_progress(scheduler);
  pairs_tell_finishers(scheduler);
  survey_review(scheduler);
}

int64_t scheduler_shortest_timeout(const struct scheduler *scheduler) {
  return scheduler->shortest_timeout;
}

bool scheduler_is_done(const struct scheduler *scheduler) {
  if (scheduler->phase != JOB_ENDED)
    return false;
  int64_t waited = scheduler->now - scheduler->ended_at;
  if (scheduler->awaits_latecomers && waited < LATECOMER_PATIENCE &&
      (scheduler->servers.joined < scheduler->servers.count ||
       scheduler->workers.joined < scheduler->workers.count))
    return false;
  return !scheduler->awaited_goodbyes ||
         waited >= clock_earlier(GOODBYE_PATIENCE, scheduler->settings->peer_timeout);
}
