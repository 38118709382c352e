/* Answers a query for the job's status. The scheduler asks every node for its report, waits a
 * moment, and passes the reports on without decoding them. Queries that arrive meanwhile get the
 * same answer. */
#include "control/scheduler/job.h"

#include "pslite/inspect.h"

#include <stdlib.h>

#define SURVEY_TIMEOUT SECOND
#define MAX_REPORT_SIZE (32 * KIB)

static pslite_phase phase_of_job(const struct scheduler *scheduler) {
  static const pslite_phase phases[] = {[JOB_JOINING] = PSLITE_PHASE_JOINING,
                                        [JOB_RECOVERING] = PSLITE_PHASE_JOINING,
                                        [JOB_LINKING] = PSLITE_PHASE_LINKING,
                                        [JOB_RUNNING] = PSLITE_PHASE_RUNNING,
                                        [JOB_ENDED] = PSLITE_PHASE_FINISHING};
  return phases[scheduler->phase];
}

static pslite_phase phase_of_record(const struct scheduler *scheduler,
                                    const struct member_record *record) {
  if (record->node.departed)
    return PSLITE_PHASE_FINISHING;
  if (record->node.lost)
    return PSLITE_PHASE_LOST;
  if (record->state == RECORD_STARTING)
    return phase_of_job(scheduler);
  return record->state == RECORD_WORKING ? PSLITE_PHASE_RUNNING : PSLITE_PHASE_FINISHING;
}

static void describe(const struct scheduler *scheduler, struct member_record *record,
                     Ctl__NodeStatus *to) {
  ctl__node_status__init(to);
  to->roles = record->node.roles;
  to->server_rank = record->node.server_rank;
  to->worker_rank = record->node.worker_rank;
  to->incarnation = record->node.incarnation;
  to->phase = phase_of_record(scheduler, record);
  to->host = (char *)record->node.host;
  to->host_name = record->process.host_name;
  to->process_id = record->process.id;
  to->release = record->process.release;
  if (record->loss.message)
    to->loss = record->loss.message;
  to->barriers = record->barriers;
  if (record->barriers || record->state == RECORD_FINISHING)
    to->waited = scheduler->now - record->waits_since;
  if (record->owed_survey && record->connection)
    to->silence = scheduler->awake_time - record->surveyed_at;
  int64_t unheard = scheduler->awake_time - record->heartbeat.heard_at;
  if (job_is_guest(record) && unheard > record->heartbeat.shorter_timeout / 2)
    to->silence = unheard;
  if (record->node.server_rank >= 0 && scheduler->phase >= JOB_LINKING)
    shard_status_describe_server(scheduler, record, to);
  if (record->report)
    to->report = (ProtobufCBinaryData){record->report->size, record->report->bytes};
}

static struct packet *encode_status(const struct scheduler *scheduler) {
  Ctl__Status status = CTL__STATUS__INIT;
  status.job_id = (char *)scheduler->settings->job_id;
  status.phase = phase_of_job(scheduler);
  status.age = scheduler->now - scheduler->created_at;
  status.server_count = (uint32_t)scheduler->servers.count;
  status.worker_count = (uint32_t)scheduler->workers.count;
  status.n_nodes = scheduler->record_count;
  size_t count = status.n_nodes + scheduler->guests.count;
  status.nodes = calloc(count, sizeof(Ctl__NodeStatus *));
  Ctl__NodeStatus *nodes = calloc(count, sizeof *nodes);
  struct packet *packet = NULL;
  if (status.nodes && nodes && shard_status_describe_job(scheduler, &status)) {
    for (size_t index = 0; index < count; index++)
      status.nodes[index] = &nodes[index];
    for (size_t index = 0; index < status.n_nodes; index++)
      describe(scheduler, scheduler->records[index], &nodes[index]);
    status.guests = status.nodes + status.n_nodes;
    for (uint32_t slot = 0; slot < scheduler->guests.slot_count; slot++)
      if (scheduler->guests.slots[slot])
        describe(scheduler, scheduler->guests.slots[slot],
                 &nodes[status.n_nodes + status.n_guests++]);
    packet = codec_encode(TO_NODE(STATUS, status, &status));
  }
  free(nodes);
  free(status.nodes);
  free(status.moves);
  return packet;
}

static void forget_report(struct member_record *record) {
  codec_free(record->report);
  record->report = NULL;
}

void survey_review(struct scheduler *scheduler) {
  struct survey *survey = &scheduler->survey;
  if (list_empty(&survey->queries) ||
      (survey->awaited && scheduler->awake_time - survey->began_at < SURVEY_TIMEOUT))
    return;
  struct packet *packet = encode_status(scheduler);
  LIST_EACH (entry, &survey->queries) {
    struct connection *connection = CONTAINER_OF(entry, struct connection, in_queries);
    job_deliver(connection, packet);
    job_set_connection_state(scheduler, connection, CONNECTION_DONE);
  }
  codec_free(packet);
  for (uint32_t index = 0; index < scheduler->record_count; index++)
    forget_report(scheduler->records[index]);
}

/* Starts a survey. A node that has not answered an earlier one is neither asked again nor waited
 * for. */
static void begin(struct scheduler *scheduler) {
  struct survey *survey = &scheduler->survey;
  survey->number++;
  survey->began_at = scheduler->awake_time;
  survey->awaited = 0;
  Ctl__Empty empty = CTL__EMPTY__INIT;
  struct packet *packet = codec_encode(TO_NODE(SURVEY, survey, &empty));
  for (uint32_t index = 1; packet && index < scheduler->record_count; index++) {
    struct member_record *record = scheduler->records[index];
    forget_report(record);
    if (!record->connection || record->owed_survey)
      continue;
    record->owed_survey = survey->number;
    record->surveyed_at = scheduler->awake_time;
    survey->awaited++;
    job_send_packet(scheduler, record, packet);
  }
  codec_free(packet);
}

void survey_on_query(struct scheduler *scheduler, struct connection *connection) {
  if (list_empty(&scheduler->survey.queries))
    begin(scheduler);
  job_set_connection_state(scheduler, connection, CONNECTION_QUERYING);
  survey_review(scheduler);
}

bool survey_on_report(struct scheduler *scheduler, struct member_record *record,
                      ProtobufCBinaryData report) {
  if (!record->owed_survey)
    return false;
  scheduler->survey.awaited -= record->owed_survey == scheduler->survey.number;
  record->owed_survey = 0;
  if (report.len && report.len <= MAX_REPORT_SIZE)
    record->report = codec_copy(report.data, report.len);
  survey_review(scheduler);
  return true;
}
