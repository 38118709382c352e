/* What every part of the scheduler does: sending, dismissing, and keeping the places. */
#include "control/job.h"

#include <stdlib.h>
#include <string.h>

void job_deliver(struct caller *caller, struct packet *packet) {
  if (packet)
    caller->operations->send(caller, packet);
  else
    caller->operations->hang_up(caller);
}

void job_send_packet(struct scheduler *scheduler, struct place *place, struct packet *packet) {
  if (!place->caller)
    return;
  place->pulse.sent_at = scheduler->awake;
  job_deliver(place->caller, packet);
}

void job_send(struct scheduler *scheduler, struct place *place, const ProtobufCMessage *message) {
  struct packet *packet = codec_encode(message);
  job_send_packet(scheduler, place, packet);
  codec_free(packet);
}

void job_broadcast(struct scheduler *scheduler, unsigned roles, const ProtobufCMessage *message) {
  struct packet *packet = codec_encode(message);
  for (uint32_t index = 0; index < scheduler->place_count; index++)
    if (scheduler->places[index]->member.roles & roles)
      job_send_packet(scheduler, scheduler->places[index], packet);
  codec_free(packet);
}

void job_release(struct scheduler *scheduler, struct caller *caller) {
  switch (caller->state) {
  case CALLER_APPLYING:
    job_free_place(caller->place);
    break;
  case CALLER_MEMBER:
    caller->place->caller = NULL;
    caller->operations->set_member(caller, false);
    break;
  case CALLER_ASKING:
    list_remove(&caller->asking);
    break;
  case CALLER_DISMISSED:
    scheduler->awaited_goodbyes--;
    break;
  default:
    break;
  }
  caller->place = NULL;
  caller->state = CALLER_DONE;
}

void job_dismiss(struct scheduler *scheduler, struct caller *caller, Ctl__Dismissal__Cause cause,
                 pslite_status status) {
  Ctl__Dismissal dismissal = CTL__DISMISSAL__INIT;
  dismissal.cause = cause;
  dismissal.status = status;
  if (status)
    dismissal.text = (char *)pslite_last_error();
  struct packet *packet = codec_encode(TO_NODE(DISMISSAL, dismissal, &dismissal));
  job_deliver(caller, packet);
  codec_free(packet);
  job_release(scheduler, caller);
  /* Closing before the goodbye could reset the connection, and the dismissal with it. */
  if (cause != CTL__DISMISSAL__CAUSE__EXPELLED) {
    caller->state = CALLER_DISMISSED;
    scheduler->awaited_goodbyes++;
  }
}

void job_end(struct scheduler *scheduler, Ctl__Dismissal__Cause cause, pslite_status status) {
  scheduler->phase = JOB_ENDED;
  scheduler->ended_at = scheduler->now;
  for (uint32_t index = 0; index < scheduler->place_count; index++)
    if (scheduler->places[index]->caller)
      job_dismiss(scheduler, scheduler->places[index]->caller, cause, status);
  scheduler->has_finished = cause == CTL__DISMISSAL__CAUSE__FINISHED;
  if (scheduler->has_finished)
    status = FAIL(&thread_error, PSLITE_REFUSED,
                  "the scheduler refused this node: its job has finished");
  failure_record(&scheduler->ending, status, pslite_last_error());
  LIST_EACH (entry, &scheduler->applicants)
    job_dismiss(scheduler, CONTAINER_OF(entry, struct place, applying)->caller,
                CTL__DISMISSAL__CAUSE__REFUSED, status);
}

void job_set_state(struct scheduler *scheduler, struct place *place, enum place_state state) {
  for (unsigned roles = 1; roles < ROLE_SETS; roles++) {
    if (place->member.roles & roles) {
      scheduler->sets[roles].in_state[place->state]--;
      scheduler->sets[roles].in_state[state]++;
    }
  }
  place->state = state;
}

void job_forget_rosters(struct scheduler *scheduler) {
  for (size_t index = 0; index < COUNT_OF(scheduler->rosters); index++) {
    codec_free(scheduler->rosters[index]);
    scheduler->rosters[index] = NULL;
  }
}

struct place *job_make_place(unsigned roles, const char *host, const char *machine,
                             const char *addresses, const char *job_id) {
  struct place *place = calloc(1, sizeof *place + strlen(host) + strlen(machine) +
                                      strlen(addresses) + strlen(job_id) + 4);
  if (!place)
    return NULL;
  char *machine_text = stpcpy(place->text, host) + 1;
  char *addresses_text = stpcpy(machine_text, machine) + 1;
  place->job_id = stpcpy(addresses_text, addresses) + 1;
  stpcpy(place->job_id, job_id);
  place->member = (struct member){.roles = roles,
                                  .server_rank = -1,
                                  .worker_rank = -1,
                                  .host = place->text,
                                  .machine = machine_text,
                                  .addresses = addresses_text};
  list_init(&place->applying);
  return place;
}

void job_free_place(struct place *place) {
  list_remove(&place->applying);
  failure_clear(&place->loss);
  codec_free(place->report);
  free(place);
}
