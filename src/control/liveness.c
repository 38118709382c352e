/* Finds the nodes that have fallen silent, and deals with every kind of loss. */
#include "control/job.h"

#include "net/local.h"

#include <stdarg.h>
#include <stdio.h>

void liveness_ping(struct scheduler *scheduler, struct place *place, uint64_t number) {
  Ctl__Ping ping = CTL__PING__INIT;
  ping.number = number;
  job_send(scheduler, place, TO_NODE(PING, ping, &ping));
}

static void announce_loss(struct scheduler *scheduler, struct place *place) {
  failure_record(&place->loss, PSLITE_PEER_LOST, pslite_last_error());
  place->member.lost = true;
  bool has_departed = place->member.departed;
  place->loss_order = has_departed ? UINT64_MAX : ++scheduler->losses;
  job_set_state(scheduler, place,
                scheduler->rejoin_timeout && !has_departed ? PLACE_AWAITED : PLACE_ABANDONED);
  job_forget_rosters(scheduler);

  Ctl__Change change = CTL__CHANGE__INIT;
  change.index = place->index;
  change.departed = has_departed;
  change.text = (char *)pslite_last_error();
  job_broadcast(scheduler, ROLE_SETS - 1, TO_NODE(LOST, lost, &change));
  relay_forget(scheduler, place);
  barriers_withdraw(scheduler, place);
  barriers_settle(scheduler);
}

void liveness_lose(struct scheduler *scheduler, struct place *place, const char *format, ...) {
  char reason[ERROR_CAPACITY];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  if (place->index == 0) {
    scheduler_leave(scheduler, reason);
    return;
  }
  struct member_name name = roster_name(&place->member);
  if (place->caller) {
    error_set(&thread_error, "the job has declared this node, %s, lost: %s", name.text, reason);
    job_dismiss(scheduler, place->caller, CTL__DISMISSAL__CAUSE__EXPELLED, PSLITE_PEER_LOST);
  }

  error_set(&thread_error, "%s was lost: %s", name.text, reason);
  if (scheduler->phase == JOB_GATHERING && !admission_may_refill(scheduler, place)) {
    error_set(&thread_error,
              "%s\n  The job can't start, since a node of a later job could take that place. To "
              "keep such places open, start every node of a job with the same PSLITE_JOB_ID.",
              pslite_last_error());
    scheduler->awaits_latecomers = true;
    job_end(scheduler, CTL__DISMISSAL__CAUSE__REFUSED, PSLITE_PEER_LOST);
  } else if (scheduler->phase == JOB_GATHERING) {
    log_write(scheduler->log, PSLITE_LOG_WARNING, "%s\n  Its place is free again.",
              pslite_last_error());
    admission_vacate(scheduler, place);
  } else if (scheduler->phase == JOB_LINKING) {
    job_end(scheduler, CTL__DISMISSAL__CAUSE__REFUSED, PSLITE_PEER_LOST);
  } else {
    announce_loss(scheduler, place);
  }
}

void liveness_lose_connection(struct scheduler *scheduler, struct place *place) {
  liveness_lose(scheduler, place,
                "its connection to the scheduler closed.\n"
                "  Its process has probably exited or been killed: see its own output.");
}

void liveness_see_off(struct scheduler *scheduler, struct place *place) {
  if (place->index)
    job_dismiss(scheduler, place->caller, CTL__DISMISSAL__CAUSE__DEPARTED, PSLITE_OK);
  else
    pairs_tell_finishers(scheduler);
  error_set(&thread_error, "%s has finished, and has left without waiting for the other nodes",
            roster_name(&place->member).text);
  place->member.departed = true;
  place->member.finished = place->member.worker_rank >= 0;
  if (place->index)
    announce_loss(scheduler, place);
  else
    job_end(scheduler, CTL__DISMISSAL__CAUSE__DEPARTED, PSLITE_PEER_LOST);
}

static void check_place(struct scheduler *scheduler, struct place *place) {
  int64_t timeout = scheduler->settings->peer_timeout;
  if (place->state == PLACE_AWAITED && !place->lost_at) {
    place->lost_at = scheduler->now;
  } else if (place->state == PLACE_AWAITED &&
             scheduler->now - place->lost_at >= scheduler->rejoin_timeout) {
    job_set_state(scheduler, place, PLACE_ABANDONED);
    barriers_settle(scheduler);
  } else if (place->caller && pulse_has_stopped(&place->pulse, scheduler->awake, timeout)) {
    liveness_lose(scheduler, place,
                  "the scheduler heard nothing from it for %s.\n"
                  "  It was frozen or cut off. If such pauses are normal, raise "
                  "PSLITE_PEER_TIMEOUT.%s",
                  duration_text(timeout).text, net_advise_on_mtu(place->member.host).text);
  } else if (place->caller && pulse_needs_ping(&place->pulse, scheduler->awake)) {
    liveness_ping(scheduler, place, 0);
  }
}

/* Backwards, because a vacated place is filled with the last. */
void liveness_check(struct scheduler *scheduler) {
  for (uint32_t index = scheduler->place_count - 1; index && scheduler->phase != JOB_ENDED; index--)
    check_place(scheduler, scheduler->places[index]);
}
