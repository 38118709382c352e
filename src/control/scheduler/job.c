/* What every part of the scheduler needs: changing states, sending, and keeping the records. */
#include "control/scheduler/job.h"

#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void job_deliver(struct connection *connection, struct packet *packet) {
  if (packet)
    connection->operations->send(connection, packet);
  else
    connection->operations->disconnect(connection);
}

void job_send_packet(struct scheduler *scheduler, struct member_record *record,
                     struct packet *packet) {
  if (!record->connection)
    return;
  record->heartbeat.sent_at = scheduler->awake_time;
  job_deliver(record->connection, packet);
}

void job_send(struct scheduler *scheduler, struct member_record *record,
              const ProtobufCMessage *message) {
  struct packet *packet = codec_encode(message);
  job_send_packet(scheduler, record, packet);
  codec_free(packet);
}

void job_broadcast(struct scheduler *scheduler, unsigned roles, const ProtobufCMessage *message) {
  struct packet *packet = codec_encode(message);
  for (uint32_t index = 0; index < scheduler->record_count; index++)
    if (scheduler->records[index]->node.roles & roles)
      job_send_packet(scheduler, scheduler->records[index], packet);
  for (uint32_t slot = 0; (roles & PSLITE_GUEST) && slot < scheduler->guests.slot_count; slot++)
    if (scheduler->guests.slots[slot])
      job_send_packet(scheduler, scheduler->guests.slots[slot], packet);
  codec_free(packet);
}

void job_ping(struct scheduler *scheduler, struct member_record *record, uint64_t number) {
  Ctl__Ping ping = CTL__PING__INIT;
  ping.number = number;
  job_send(scheduler, record, TO_NODE(PING, ping, &ping));
}

bool job_has_answered(struct scheduler *scheduler, struct member_record *record, uint64_t number) {
  if (record->last_answered_ping >= number)
    return true;
  if (record->last_answered_ping == record->last_ping) {
    record->last_ping = scheduler->arrivals;
    job_ping(scheduler, record, record->last_ping);
  }
  return false;
}

static bool has_record(enum connection_state state) {
  return state == CONNECTION_CANDIDATE || state == CONNECTION_RETURNING ||
         state == CONNECTION_MEMBER;
}

void job_set_connection_state(struct scheduler *scheduler, struct connection *connection,
                              enum connection_state state) {
  struct member_record *record = connection->record;
  bool could_last = connection_may_last(connection);
  bool keeps_record = has_record(state);
  if (keeps_record)
    list_remove(&record->in_candidates);
  else if (connection->state == CONNECTION_CANDIDATE || connection->state == CONNECTION_RETURNING)
    job_free_record(record);
  else if (connection->state == CONNECTION_MEMBER)
    record->connection = NULL;
  else if (connection->state == CONNECTION_QUERYING || connection->state == CONNECTION_DRAINING)
    list_remove(&connection->in_queries);
  else if (connection->state == CONNECTION_DISMISSED)
    scheduler->awaited_goodbyes--;

  connection->state = state;
  if (could_last != connection_may_last(connection))
    connection->operations->set_member(connection, !could_last);
  if (!keeps_record)
    connection->record = NULL;
  if (state == CONNECTION_CANDIDATE)
    list_append(&scheduler->candidates, &connection->record->in_candidates);
  if (state == CONNECTION_RETURNING)
    list_append(&scheduler->recovery.returners, &connection->record->in_candidates);
  if (state == CONNECTION_QUERYING)
    list_append(&scheduler->survey.queries, &connection->in_queries);
  if (state == CONNECTION_DRAINING)
    list_append(&scheduler->moves.drain_requests, &connection->in_queries);
  if (state == CONNECTION_DISMISSED)
    scheduler->awaited_goodbyes++;
}

void job_disconnect(struct scheduler *scheduler, struct connection *connection) {
  job_set_connection_state(scheduler, connection, CONNECTION_DONE);
  connection->operations->disconnect(connection);
}

static bool belongs_to_guest(const struct connection *connection) {
  return has_record(connection->state) && job_is_guest(connection->record);
}

void job_dismiss(struct scheduler *scheduler, struct connection *connection,
                 Ctl__Dismissal__Cause cause, pslite_status status, const char *message) {
  Ctl__Dismissal dismissal = CTL__DISMISSAL__INIT;
  dismissal.cause = cause;
  dismissal.status = status;
  if (status)
    dismissal.text = (char *)message;
  struct packet *packet = codec_encode(TO_NODE(DISMISSAL, dismissal, &dismissal));
  job_deliver(connection, packet);
  codec_free(packet);
  /* The connection stays open until the node says goodbye. Closing it earlier could reset it, and
   * the dismissal would then be lost. The scheduler's end waits for no lost node or guest. */
  bool is_awaited = cause != CTL__DISMISSAL__CAUSE__EXPELLED && !belongs_to_guest(connection);
  job_set_connection_state(scheduler, connection,
                           is_awaited ? CONNECTION_DISMISSED : CONNECTION_DONE);
}

void job_set_phase(struct scheduler *scheduler, enum job_phase phase) {
  scheduler->phase = phase;
  if (phase == JOB_ENDED)
    scheduler->ended_at = scheduler->now;
  for (uint32_t index = 0; phase == JOB_LINKING && index < scheduler->record_count; index++)
    job_count_record(scheduler, scheduler->records[index], 1);
}

static Ctl__Dismissal__Cause dismissal_cause(enum job_ending ending) {
  switch (ending) {
  case ENDING_FINISHED:
    return CTL__DISMISSAL__CAUSE__FINISHED;
  case ENDING_SCHEDULER_LEFT:
    return CTL__DISMISSAL__CAUSE__ABANDONED;
  case ENDING_SCHEDULER_DEPARTED:
    return CTL__DISMISSAL__CAUSE__DEPARTED;
  default:
    return CTL__DISMISSAL__CAUSE__REFUSED;
  }
}

void job_end(struct scheduler *scheduler, enum job_ending ending, pslite_status status,
             const char *format, ...) {
  struct error error;
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(error.text, sizeof error.text, format, arguments);
  va_end(arguments);
  scheduler->ending = ending;
  job_set_phase(scheduler, JOB_ENDED);
  for (uint32_t slot = 0; slot < scheduler->guests.slot_count; slot++)
    if (scheduler->guests.slots[slot] && scheduler->guests.slots[slot]->connection)
      job_dismiss(scheduler, scheduler->guests.slots[slot]->connection, dismissal_cause(ending),
                  status, error.text);
  for (uint32_t index = 0; index < scheduler->record_count; index++)
    if (scheduler->records[index]->connection)
      job_dismiss(scheduler, scheduler->records[index]->connection, dismissal_cause(ending), status,
                  error.text);
  if (ending == ENDING_FINISHED)
    status = FAIL(&error, PSLITE_REFUSED, "the scheduler refused this node: its job has finished");
  failure_record(&scheduler->late_refusal, status, error.text);
  list_move_all(&scheduler->candidates, &scheduler->recovery.returners);
  LIST_EACH (entry, &scheduler->candidates)
    job_dismiss(scheduler, CONTAINER_OF(entry, struct member_record, in_candidates)->connection,
                CTL__DISMISSAL__CAUSE__REFUSED, status, error.text);
}

void scheduler_leave(struct scheduler *scheduler, const char *reason) {
  if (scheduler->phase != JOB_ENDED)
    job_end(scheduler, ENDING_SCHEDULER_LEFT, PSLITE_PEER_LOST, "%s was lost: it left the job%s%s",
            node_info_name(&scheduler->records[0]->node).text, *reason ? ": " : "", reason);
}

void job_count_record(struct scheduler *scheduler, const struct member_record *record, int change) {
  for (unsigned roles = 1; roles < ROLE_SETS && record->state != RECORD_VACANT; roles++) {
    struct role_set *set = &scheduler->sets[roles];
    if (!(record->node.roles & roles))
      continue;
    set->size += (uint32_t)change;
    set->barrier_size += record->node.is_added ? 0 : (uint32_t)change;
    set->in_state[record->state] += (uint32_t)change;
  }
}

void job_set_record_state(struct scheduler *scheduler, struct member_record *record,
                          enum record_state state) {
  job_count_record(scheduler, record, -1);
  record->state = state;
  record->node.lost = state >= RECORD_AWAITING_REPLACEMENT;
  job_count_record(scheduler, record, 1);
}

static bool resize(struct member_record ***array, size_t count) {
  struct member_record **resized = realloc((void *)*array, count * sizeof(struct member_record *));
  if (resized)
    *array = resized;
  return resized != NULL;
}

bool job_grow_servers(struct scheduler *scheduler, int count) {
  struct ranks *servers = &scheduler->servers;
  if (count <= servers->count)
    return true;
  if (!resize(&scheduler->records, 1 + (size_t)count + (size_t)scheduler->workers.count) ||
      !resize(&servers->holders, (size_t)count) ||
      !planner_grow(&scheduler->moves.planner, (uint32_t)count))
    return false;
  while (servers->count < count)
    servers->holders[servers->count++] = NULL;
  return true;
}

void job_forget_rosters(struct scheduler *scheduler) {
  for (size_t index = 0; index < COUNT_OF(scheduler->rosters); index++) {
    codec_free(scheduler->rosters[index]);
    scheduler->rosters[index] = NULL;
  }
}

struct member_record *job_make_record(unsigned roles, const char *host, const char *machine,
                                      const char *addresses, const char *job_id) {
  struct member_record *record = calloc(1, sizeof *record + strlen(host) + strlen(machine) +
                                               strlen(addresses) + strlen(job_id) + 4);
  if (!record)
    return NULL;
  char *machine_text = stpcpy(record->text, host) + 1;
  char *addresses_text = stpcpy(machine_text, machine) + 1;
  record->job_id = stpcpy(addresses_text, addresses) + 1;
  stpcpy(record->job_id, job_id);
  record->node = (struct node_info){.roles = roles,
                                    .server_rank = -1,
                                    .worker_rank = -1,
                                    .host = record->text,
                                    .machine = machine_text,
                                    .addresses = addresses_text};
  uint8_t hash[crypto_generichash_BYTES_MIN];
  crypto_generichash(hash, sizeof hash, (const uint8_t *)record->text,
                     (size_t)(addresses_text - record->text), NULL, 0);
  memcpy(&record->node.host_id, hash, sizeof record->node.host_id);
  record->own_host_id = record->node.host_id;
  list_init(&record->in_candidates);
  return record;
}

void job_free_record(struct member_record *record) {
  list_remove(&record->in_candidates);
  failure_clear(&record->loss);
  failure_clear(&record->progress.refusal);
  failure_clear(&record->progress.missed.cause);
  codec_free(record->report);
  free(record);
}
