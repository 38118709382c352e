/* Answers a query for the job's status. The scheduler asks every node for its report, waits a
 * moment for them, and passes them on unread. Queries that come meanwhile share that survey. */
#include "control/job.h"

#include "pslite/inspect.h"

#include <stdlib.h>
#include <string.h>

#define SURVEY_PATIENCE SECOND
#define MAX_REPORT_SIZE (32 * KIB)

static pslite_phase phase_of_job(const struct scheduler *scheduler) {
  static const pslite_phase phases[] = {[JOB_GATHERING] = PSLITE_PHASE_JOINING,
                                        [JOB_LINKING] = PSLITE_PHASE_LINKING,
                                        [JOB_RUNNING] = PSLITE_PHASE_RUNNING,
                                        [JOB_ENDED] = PSLITE_PHASE_FINISHING};
  return phases[scheduler->phase];
}

static pslite_phase phase_of_place(const struct scheduler *scheduler, const struct place *place) {
  if (place->member.departed)
    return PSLITE_PHASE_FINISHING;
  if (place->member.lost)
    return PSLITE_PHASE_LOST;
  if (place->state == PLACE_STARTING)
    return phase_of_job(scheduler);
  return place->state == PLACE_WORKING ? PSLITE_PHASE_RUNNING : PSLITE_PHASE_FINISHING;
}

static void describe(const struct scheduler *scheduler, struct place *place, Ctl__Standing *to) {
  ctl__standing__init(to);
  to->roles = place->member.roles;
  to->server_rank = place->member.server_rank;
  to->worker_rank = place->member.worker_rank;
  to->incarnation = place->member.incarnation;
  to->phase = phase_of_place(scheduler, place);
  to->host = (char *)place->member.host;
  to->host_name = place->process.host_name;
  to->process_id = place->process.id;
  to->release = place->process.release;
  if (place->loss.message)
    to->loss = place->loss.message;
  to->barriers = place->barriers;
  if (place->barriers || place->state == PLACE_FINISHING)
    to->waited = scheduler->now - place->waits_since;
  if (place->owed_survey && place->caller)
    to->silence = scheduler->awake - place->surveyed_at;
  if (place->report)
    to->report = (ProtobufCBinaryData){place->report->size, place->report->bytes};
}

static struct packet *encode_status(const struct scheduler *scheduler) {
  Ctl__Status status = CTL__STATUS__INIT;
  status.job_id = (char *)scheduler->settings->job_id;
  status.phase = phase_of_job(scheduler);
  status.age = scheduler->now - scheduler->created_at;
  status.server_count = (uint32_t)scheduler->servers.count;
  status.worker_count = (uint32_t)scheduler->workers.count;
  status.n_nodes = scheduler->place_count;
  status.nodes = calloc(status.n_nodes, sizeof(Ctl__Standing *));
  Ctl__Standing *nodes = calloc(status.n_nodes, sizeof *nodes);
  struct packet *packet = NULL;
  if (status.nodes && nodes) {
    for (size_t index = 0; index < status.n_nodes; index++) {
      status.nodes[index] = &nodes[index];
      describe(scheduler, scheduler->places[index], &nodes[index]);
    }
    packet = codec_encode(TO_NODE(STATUS, status, &status));
  }
  free(nodes);
  free(status.nodes);
  return packet;
}

static void forget_report(struct place *place) {
  codec_free(place->report);
  place->report = NULL;
}

void survey_review(struct scheduler *scheduler) {
  struct survey *survey = &scheduler->survey;
  if (list_empty(&survey->askers) ||
      (survey->awaited && scheduler->awake - survey->began_at < SURVEY_PATIENCE))
    return;
  struct packet *packet = encode_status(scheduler);
  LIST_EACH (entry, &survey->askers) {
    struct caller *caller = CONTAINER_OF(entry, struct caller, asking);
    job_deliver(caller, packet);
    job_release(scheduler, caller);
  }
  codec_free(packet);
  for (uint32_t index = 0; index < scheduler->place_count; index++)
    forget_report(scheduler->places[index]);
}

/* A node that still owes an earlier report is neither asked again nor waited for. */
static void begin(struct scheduler *scheduler) {
  struct survey *survey = &scheduler->survey;
  survey->number++;
  survey->began_at = scheduler->awake;
  survey->awaited = 0;
  Ctl__Empty empty = CTL__EMPTY__INIT;
  struct packet *packet = codec_encode(TO_NODE(SURVEY, survey, &empty));
  for (uint32_t index = 1; packet && index < scheduler->place_count; index++) {
    struct place *place = scheduler->places[index];
    forget_report(place);
    if (!place->caller || place->owed_survey)
      continue;
    place->owed_survey = survey->number;
    place->surveyed_at = scheduler->awake;
    survey->awaited++;
    job_send_packet(scheduler, place, packet);
  }
  codec_free(packet);
}

void survey_ask(struct scheduler *scheduler, struct caller *caller) {
  if (list_empty(&scheduler->survey.askers))
    begin(scheduler);
  caller->state = CALLER_ASKING;
  list_append(&scheduler->survey.askers, &caller->asking);
  survey_review(scheduler);
}

bool survey_hear(struct scheduler *scheduler, struct place *place, ProtobufCBinaryData report) {
  if (!place->owed_survey)
    return false;
  scheduler->survey.awaited -= place->owed_survey == scheduler->survey.number;
  place->owed_survey = 0;
  if (report.len && report.len <= MAX_REPORT_SIZE)
    place->report = codec_copy(report.data, report.len);
  survey_review(scheduler);
  return true;
}
