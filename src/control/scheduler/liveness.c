/* Finds the nodes that have fallen silent, and handles every kind of loss. */
#include "control/scheduler/job.h"

#include "net/local.h"

#include <stdarg.h>
#include <stdio.h>

void liveness_record_loss(struct scheduler *scheduler, struct member_record *record,
                          const char *message) {
  failure_record(&record->loss, PSLITE_PEER_LOST, message);
  bool is_vacant = record->node.roles == PSLITE_SERVER && !job_owned_shards(scheduler, record);
  record->node.departed |= is_vacant;
  bool has_departed = record->node.departed;
  record->loss_order = has_departed ? UINT64_MAX : ++scheduler->losses;
  record->progress.is_draining = false;
  record->awaited_drain = NULL;
  job_set_record_state(scheduler, record,
                       is_vacant                                    ? RECORD_VACANT
                       : scheduler->rejoin_timeout && !has_departed ? RECORD_AWAITING_REPLACEMENT
                                                                    : RECORD_LOST);
  job_forget_rosters(scheduler);
}

/* The nodes hear of the new map first, then of the loss, and then the servers of the new plan. */
static void announce_loss(struct scheduler *scheduler, struct member_record *record,
                          struct error *message) {
  disputes_forget(scheduler, record);
  Ctl__Loss loss = CTL__LOSS__INIT;
  loss.is_unplanned = !record->node.departed;
  if (record->node.roles & PSLITE_SERVER)
    plans_remove_server(scheduler, record, message);
  liveness_record_loss(scheduler, record, message->text);
  loss.server_rank = record->node.server_rank;
  loss.worker_rank = record->node.worker_rank;
  loss.departed = record->node.departed;
  loss.text = message->text;
  job_broadcast(scheduler, EVERY_ROLE | PSLITE_GUEST, TO_NODE(LOST, lost, &loss));
  relay_forget(scheduler, record);
  barriers_withdraw(scheduler, record);
  if (record->node.roles & PSLITE_SERVER) {
    drains_on_loss(scheduler, record);
    scheduler->moves.is_review_due = true;
  }
  barriers_settle(scheduler);
}

void liveness_lose(struct scheduler *scheduler, struct member_record *record, const char *format,
                   ...) {
  char reason[ERROR_CAPACITY];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  if (record == scheduler->records[0]) {
    scheduler_leave(scheduler, reason);
    return;
  }
  disputes_forget(scheduler, record);
  struct node_name name = node_info_name(&record->node);
  struct error error = {0};
  if (record->connection) {
    error_set(&error, "the job has declared this node, %s, lost: %s", name.text, reason);
    job_dismiss(scheduler, record->connection, CTL__DISMISSAL__CAUSE__EXPELLED, PSLITE_PEER_LOST,
                error.text);
  }

  error_set(&error, "%s was lost: %s", name.text, reason);
  if (job_is_guest(record)) {
    log_write(scheduler->log, PSLITE_LOG_INFO, "%s", error.text);
    guests_remove(scheduler, record, false);
  } else if (scheduler->phase == JOB_JOINING && !admission_is_replaceable(scheduler, record)) {
    job_end(scheduler, ENDING_START_FAILED, PSLITE_PEER_LOST,
            "%s\n  The job can't start, since a node of a later job could take that place. To "
            "keep such places open, start every node of a job with the same PSLITE_JOB_ID.",
            error.text);
  } else if (scheduler->phase == JOB_JOINING) {
    log_write(scheduler->log, PSLITE_LOG_WARNING, "%s\n  Its place is free again.", error.text);
    admission_remove(scheduler, record);
  } else if (scheduler->phase == JOB_LINKING) {
    job_end(scheduler, ENDING_START_ABORTED, PSLITE_PEER_LOST, "%s", error.text);
  } else {
    announce_loss(scheduler, record, &error);
  }
}

void liveness_lose_connection(struct scheduler *scheduler, struct member_record *record) {
  liveness_lose(scheduler, record,
                "its connection to the scheduler closed.\n"
                "  Its process has probably exited or been killed: see its own output.");
}

void liveness_on_departure(struct scheduler *scheduler, struct member_record *record) {
  if (record->index == 0)
    notices_tell_finishers(scheduler);
  else if (record->connection)
    job_dismiss(scheduler, record->connection, CTL__DISMISSAL__CAUSE__DEPARTED, PSLITE_OK, NULL);
  struct error error = {0};
  error_set(&error, "%s has finished, and has left without waiting for the other nodes",
            node_info_name(&record->node).text);
  record->node.departed = true;
  record->node.finished = record->node.worker_rank >= 0;
  if (record->index)
    announce_loss(scheduler, record, &error);
  else
    job_end(scheduler, ENDING_SCHEDULER_DEPARTED, PSLITE_PEER_LOST, "%s", error.text);
}

void liveness_on_drained(struct scheduler *scheduler, struct member_record *record) {
  job_dismiss(scheduler, record->connection, CTL__DISMISSAL__CAUSE__DRAINED, PSLITE_OK, NULL);
  struct error error = {0};
  error_set(&error, "%s was drained, and has left the job", node_info_name(&record->node).text);
  record->node.departed = true;
  announce_loss(scheduler, record, &error);
}

static void check_record(struct scheduler *scheduler, struct member_record *record) {
  int64_t timeout = scheduler->settings->peer_timeout;
  if (record->state == RECORD_AWAITING_REPLACEMENT && !record->lost_at) {
    record->lost_at = scheduler->now;
  } else if (record->state == RECORD_AWAITING_REPLACEMENT &&
             scheduler->now - record->lost_at >= scheduler->rejoin_timeout) {
    job_set_record_state(scheduler, record, RECORD_LOST);
    barriers_settle(scheduler);
  } else if (record->connection &&
             heartbeat_has_timed_out(&record->heartbeat, scheduler->awake_time, timeout)) {
    liveness_lose(scheduler, record,
                  "the scheduler heard nothing from it for %s.\n"
                  "  It was frozen or cut off. If such pauses are normal, raise "
                  "PSLITE_PEER_TIMEOUT.%s",
                  duration_text(timeout).text, net_advise_on_mtu(record->node.host).text);
  } else if (record->connection &&
             heartbeat_needs_ping(&record->heartbeat, scheduler->awake_time)) {
    job_ping(scheduler, record, 0);
  }
}

/* The loop runs backwards, because admission_remove moves the last record into the gap. */
void liveness_check(struct scheduler *scheduler) {
  for (uint32_t index = scheduler->record_count - 1; index && scheduler->phase != JOB_ENDED;
       index--)
    check_record(scheduler, scheduler->records[index]);
  for (uint32_t slot = 0; slot < scheduler->guests.slot_count; slot++)
    if (scheduler->guests.slots[slot])
      check_record(scheduler, scheduler->guests.slots[slot]);
}
