/* The scheduler's list of guests. A guest is in none of the counts of the job, and only the servers
 * are told of it. */
#include "control/scheduler/job.h"

#include <stdlib.h>
#include <string.h>

#define FIRST_SLOT_COUNT 16
#define SPARE_DESCRIPTORS 32

static Ctl__Guest describe(const struct member_record *record, Ctl__Guest__Change change) {
  Ctl__Guest guest = CTL__GUEST__INIT;
  guest.change = change;
  guest.slot = record->index;
  guest.number = record->node.incarnation;
  guest.host = (char *)record->node.host;
  guest.machine = (char *)record->node.machine;
  guest.threads = record->node.threads;
  return guest;
}

static void tell_servers(struct scheduler *scheduler, const struct member_record *record,
                         Ctl__Guest__Change change) {
  Ctl__Guest guest = describe(record, change);
  struct packet *packet = codec_encode(TO_NODE(GUEST, guest, &guest));
  for (int rank = 0; rank < scheduler->servers.count; rank++)
    job_send_packet(scheduler, scheduler->servers.holders[rank], packet);
  codec_free(packet);
}

/* Guests must not take the descriptors that the job's own nodes need to connect again. */
static pslite_status add_slots(struct guests *guests, struct error *error) {
  size_t added = max_size(guests->slot_count, FIRST_SLOT_COUNT);
  pslite_status status = net_reserve_descriptors(added + SPARE_DESCRIPTORS,
                                                 "the scheduler's connections to guests", error);
  if (status)
    return status;
  struct member_record **slots =
      realloc(guests->slots, (guests->slot_count + added) * sizeof(struct member_record *));
  if (!slots)
    return FAIL(error, PSLITE_NO_MEMORY, "the scheduler is out of memory");
  memset(slots + guests->slot_count, 0, added * sizeof(struct member_record *));
  guests->slots = slots;
  guests->slot_count += (uint32_t)added;
  return PSLITE_OK;
}

static pslite_status make_room(struct scheduler *scheduler, struct error *error) {
  struct guests *guests = &scheduler->guests;
  if (!scheduler->servers.count || !scheduler->workers.count)
    return FAIL(error, PSLITE_REFUSED, "only a job that has servers and workers takes guests");
  if (guests->count >= (uint32_t)scheduler->settings->max_guests)
    return FAIL(error, PSLITE_REFUSED,
                "the job has %u guests, which is all that it takes at one time.\n"
                "  Connect later, or start the scheduler with a higher PSLITE_MAX_GUESTS.",
                guests->count);
  if (guests->next_number > INT_MAX)
    return FAIL(error, PSLITE_REFUSED, "the job has used up the ranks for its guests");
  return guests->count < guests->slot_count ? PSLITE_OK : add_slots(guests, error);
}

static void take_slot(struct scheduler *scheduler, struct member_record *record) {
  scheduler->guests.slots[record->index] = record;
  scheduler->guests.count++;
  record->state = RECORD_WORKING;
  record->heartbeat.heard_at = scheduler->awake_time;
  job_set_connection_state(scheduler, record->connection, CONNECTION_MEMBER);
}

pslite_status guests_admit(struct scheduler *scheduler, struct member_record *record,
                           struct error *error) {
  struct guests *guests = &scheduler->guests;
  pslite_status status = make_room(scheduler, error);
  if (status)
    return status;
  for (record->index = 0; guests->slots[record->index];)
    record->index++;
  record->node.incarnation = guests->next_number++;
  record->routed_epoch = scheduler->moves.planner.map->epoch;
  take_slot(scheduler, record);
  log_write(scheduler->log, PSLITE_LOG_DEBUG, "%s has joined", node_info_name(&record->node).text);
  tell_servers(scheduler, record, CTL__GUEST__CHANGE__JOINED);
  startup_welcome(scheduler, record);
  return PSLITE_OK;
}

bool guests_restore(struct scheduler *scheduler, struct member_record *record) {
  struct guests *guests = &scheduler->guests;
  struct error ignored = {0};
  while (record->index >= guests->slot_count)
    if (add_slots(guests, &ignored))
      return false;
  struct member_record *earlier = guests->slots[record->index];
  if (earlier && earlier->node.incarnation > record->node.incarnation)
    return false;
  if (earlier) {
    job_dismiss(scheduler, earlier->connection, CTL__DISMISSAL__CAUSE__EXPELLED, PSLITE_PEER_LOST,
                "the job has declared this guest lost");
    job_free_record(earlier);
    guests->count--;
  }
  take_slot(scheduler, record);
  return true;
}

void guests_introduce(struct scheduler *scheduler, struct member_record *server) {
  for (uint32_t slot = 0; slot < scheduler->guests.slot_count; slot++) {
    if (!scheduler->guests.slots[slot])
      continue;
    Ctl__Guest guest = describe(scheduler->guests.slots[slot], CTL__GUEST__CHANGE__JOINED);
    job_send(scheduler, server, TO_NODE(GUEST, guest, &guest));
  }
}

void guests_remove(struct scheduler *scheduler, struct member_record *record, bool has_finished) {
  tell_servers(scheduler, record,
               has_finished ? CTL__GUEST__CHANGE__FINISHED : CTL__GUEST__CHANGE__LOST);
  scheduler->guests.slots[record->index] = NULL;
  scheduler->guests.count--;
  job_free_record(record);
}

void guests_free(struct scheduler *scheduler) {
  for (uint32_t slot = 0; slot < scheduler->guests.slot_count; slot++)
    if (scheduler->guests.slots[slot])
      job_free_record(scheduler->guests.slots[slot]);
  free(scheduler->guests.slots);
}
