/* Rebuilds a running job from what recovery.c has gathered. The job first becomes what the latest
 * view shows, and the nodes are told of that. The members that have not returned are then lost in
 * the usual way. */
#include "control/scheduler/job.h"

#include "control/protocol/roster.h"
#include "control/protocol/shard_messages.h"
#include "van/addresses.h"

#include <stdlib.h>
#include <string.h>

/* The ids of relayed commands begin with the scheduler's incarnation, so that a late reply to a
 * command of an earlier scheduler matches none. */
#define RELAY_ID_BITS 44

/* The old scheduler may have admitted guests of which no other node has heard. */
#define SKIPPED_GUEST_NUMBERS MAX_RANKS

/* Likewise, it may have told a node that has not returned of later plans and maps. A plan's version
 * begins with the scheduler's incarnation. */
#define PLAN_VERSION_BITS 32
#define SKIPPED_EPOCHS 1000

struct member_record *restore_find_holder(struct scheduler *scheduler, const Ctl__Member *member) {
  struct member_record *holder = member->server_rank >= 0
                                     ? scheduler->servers.holders[member->server_rank]
                                     : scheduler->workers.holders[member->worker_rank];
  bool is_same = holder && holder->node.incarnation == member->incarnation &&
                 holder->node.server_rank == member->server_rank &&
                 holder->node.worker_rank == member->worker_rank;
  return is_same && !member->lost ? holder : NULL;
}

/* A worker that joins later makes its routes by the number of the server's lanes. */
static struct member_record *make_absent_record(const struct scheduler *scheduler,
                                                const Ctl__Member *member) {
  unsigned roles =
      (member->server_rank < 0 ? 0 : PSLITE_SERVER) | (member->worker_rank < 0 ? 0 : PSLITE_WORKER);
  char addresses[16] = "";
  if (roles & PSLITE_SERVER)
    addresses_write_lane_count(addresses, sizeof addresses, member->threads);
  const char *host = *member->host ? member->host : scheduler->records[0]->node.host;
  struct member_record *record =
      job_make_record(roles, host, "", addresses, scheduler->settings->job_id);
  if (record) {
    record->node.server_rank = member->server_rank < 0 ? -1 : member->server_rank;
    record->node.worker_rank = member->worker_rank < 0 ? -1 : member->worker_rank;
    record->node.incarnation = member->incarnation;
    record->node.threads = member->threads;
  }
  return record;
}

/* Fills `records` in the order of the view. Returns false when out of memory. */
static bool find_records(struct scheduler *scheduler) {
  const Ctl__Roster *view = scheduler->recovery.view;
  for (size_t index = 1; index < view->n_members; index++) {
    struct member_record *holder = restore_find_holder(scheduler, view->members[index]);
    scheduler->records[index] =
        holder ? holder : make_absent_record(scheduler, view->members[index]);
    if (scheduler->records[index])
      continue;
    while (--index)
      if (!scheduler->records[index]->connection)
        job_free_record(scheduler->records[index]);
    return false;
  }
  scheduler->record_count = (uint32_t)view->n_members;
  return true;
}

static void restore_member(struct scheduler *scheduler, uint32_t index, const Ctl__Member *member) {
  struct member_record *record = scheduler->records[index];
  record->node.joined_in = member->joined_in;
  record->node.host_id = member->host_id;
  record->node.is_added = member->is_added && record->node.roles == PSLITE_SERVER;
  record->node.lacks_values = member->lacks_values;
  record->node.finished = member->finished && member->worker_rank >= 0;
  record->node.departed = member->departed && member->lost;
  admission_admit(scheduler, record, index);
  if (member->joined_in > scheduler->epoch)
    scheduler->epoch = member->joined_in;
  if (record->returned.restart_count > scheduler->restart_count)
    scheduler->restart_count = record->returned.restart_count;
  for (size_t roles = 0; roles < ROLE_SETS; roles++)
    if (record->returned.passes[roles] > scheduler->sets[roles].passes)
      scheduler->sets[roles].passes = record->returned.passes[roles];
}

/* Takes the view's map and the latest plan. Returns false when out of memory. A plan that does not
 * fit the job gives no shard a follower. */
static bool restore_shards(struct scheduler *scheduler) {
  const struct recovery *recovery = &scheduler->recovery;
  struct planner *planner = &scheduler->moves.planner;
  uint32_t count = (uint32_t)roster_server_count(recovery->view, scheduler->settings);
  struct error ignored = {0};
  struct shard_map *map = NULL;
  if (recovery->view->map) {
    if (shard_messages_read_map(recovery->view->map, planner->map, count, &map, &ignored))
      return false;
    planner->map->epoch = map->epoch;
    memcpy(planner->map->servers, map->servers, map->shard_count * sizeof *map->servers);
    memcpy(planner->map->ranks, map->ranks, map->server_count * sizeof *map->ranks);
    free(map);
  }
  if (!recovery->plan)
    return true;
  struct decoding decoding;
  const Ctl__ToNode *message =
      codec_read_to_node(&decoding, recovery->plan->bytes, recovery->plan->size);
  struct shard_plan *plan = NULL;
  pslite_status status =
      message ? shard_messages_read_plan(message->plan, planner->map, count, &plan, &ignored)
              : PSLITE_NO_MEMORY;
  if (!status) {
    free(planner->plan);
    planner->plan = plan;
    scheduler->recovery.members_epoch = message->plan->members_epoch;
  }
  codec_release(&decoding);
  return status != PSLITE_NO_MEMORY;
}

/* Whether the holder of a rank is still the server that the restored plan means. */
static bool is_planned(const struct scheduler *scheduler, uint32_t rank) {
  const struct node_info *node = &scheduler->servers.holders[rank]->node;
  return !node->lost && node->joined_in <= scheduler->recovery.members_epoch;
}

/* Keeps only the complete followers. The next plan then cancels every copy, and lifts every seal.
 */
static void restore_moves(struct scheduler *scheduler) {
  struct moves *moves = &scheduler->moves;
  struct planner *planner = &moves->planner;
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++) {
    for (size_t i = 0; i < MAX_FOLLOWERS; i++) {
      struct follower *entry = &planner->plan->followers[shard][i];
      if (!entry->is_complete || !is_planned(scheduler, entry->server) ||
          !is_planned(scheduler, planner->map->servers[shard]))
        *entry = (struct follower){.server = NO_SERVER};
    }
  }
  planner_count(planner);
  moves->next_epoch = planner->map->epoch + SKIPPED_EPOCHS + planner->map->server_count;
  moves->changed_at = scheduler->awake_time;
  moves->is_plan_due = scheduler->recovery.plan || planner->replicas > 1 || planner->map->epoch;
  uint64_t least = (uint64_t)scheduler->records[0]->node.incarnation << PLAN_VERSION_BITS;
  if (moves->is_plan_due)
    planner->plan->version = max_size(scheduler->recovery.plan_version, least & INT64_MAX);
  for (size_t i = 0; i < scheduler->declarations.count; i++) {
    struct error ignored = {0};
    (void)move_rules_accept_placement(scheduler, scheduler->declarations.all[i].placement,
                                      &ignored);
  }
}

static void restore_members(struct scheduler *scheduler) {
  const Ctl__Roster *view = scheduler->recovery.view;
  scheduler->epoch = view->members[0]->joined_in;
  scheduler->servers.count = roster_server_count(view, scheduler->settings);
  scheduler->moves.planner.map->server_count = (uint32_t)scheduler->servers.count;
  scheduler->moves.planner.replicas = view->has_replicas ? 2 : 1;
  planner_count(&scheduler->moves.planner);
  for (uint32_t index = 1; index < scheduler->record_count; index++)
    restore_member(scheduler, index, view->members[index]);
  scheduler->servers.joined = scheduler->servers.count;
  scheduler->workers.joined = scheduler->workers.count;
  struct node_info *own = &scheduler->records[0]->node;
  own->incarnation = (uint32_t)min_size(view->members[0]->incarnation, UINT32_MAX - 1) + 1;
  own->joined_in = ++scheduler->epoch;
  scheduler->last_relay_id = (uint64_t)own->incarnation << RELAY_ID_BITS;
  job_set_phase(scheduler, JOB_LINKING);
  for (uint32_t index = 0; index < scheduler->record_count; index++) {
    struct member_record *record = scheduler->records[index];
    job_set_record_state(scheduler, record, RECORD_WORKING);
    if (index && view->members[index]->lost)
      liveness_record_loss(scheduler, record, view->members[index]->loss);
  }
  job_set_phase(scheduler, JOB_RUNNING);
}

/* The old scheduler may have told others of a drain's end, and died before the server heard. */
static bool was_drained(const struct scheduler *scheduler, const struct member_record *record) {
  return record->progress.is_draining && record->node.server_rank < scheduler->servers.count &&
         scheduler->servers.holders[record->node.server_rank]->state == RECORD_VACANT;
}

static void settle_other_returners(struct scheduler *scheduler) {
  size_t next_guest = (size_t)scheduler->guests.next_number + SKIPPED_GUEST_NUMBERS;
  scheduler->guests.next_number = (uint32_t)min_size(next_guest, (size_t)INT_MAX + 1);
  LIST_EACH (entry, &scheduler->recovery.returners) {
    struct member_record *record = CONTAINER_OF(entry, struct member_record, in_candidates);
    if (record->returned.stage == RETURN_NONE)
      job_set_connection_state(scheduler, record->connection, CONNECTION_CANDIDATE);
    else if (was_drained(scheduler, record))
      job_dismiss(scheduler, record->connection, CTL__DISMISSAL__CAUSE__DRAINED, PSLITE_OK, NULL);
    else if (record->returned.stage < RETURN_READY || !job_is_guest(record) ||
             !guests_restore(scheduler, record))
      job_dismiss(scheduler, record->connection, CTL__DISMISSAL__CAUSE__EXPELLED, PSLITE_PEER_LOST,
                  "the job has declared this node lost, before or during the scheduler's restart");
  }
}

/* Returns NULL when out of memory. */
static struct packet *encode_resumption(const struct scheduler *scheduler, bool with_guests) {
  const struct guests *guests = &scheduler->guests;
  Ctl__Resumption resumption = CTL__RESUMPTION__INIT;
  uint64_t passes[ROLE_SETS];
  for (resumption.passes = passes; resumption.n_passes < ROLE_SETS; resumption.n_passes++)
    passes[resumption.n_passes] = scheduler->sets[resumption.n_passes].passes;
  resumption.restart_count = scheduler->restart_count;
  resumption.next_guest = guests->next_number;
  resumption.n_guest_numbers = with_guests ? guests->slot_count : 0;
  resumption.guest_numbers = calloc(resumption.n_guest_numbers + 1, sizeof(uint32_t));
  if (!resumption.guest_numbers)
    return NULL;
  for (size_t slot = 0; slot < resumption.n_guest_numbers; slot++)
    if (guests->slots[slot])
      resumption.guest_numbers[slot] = guests->slots[slot]->node.incarnation;
  struct packet *packet = codec_encode(TO_NODE(RESUMPTION, resumption, &resumption));
  free(resumption.guest_numbers);
  return packet;
}

static void tell_nodes(struct scheduler *scheduler) {
  struct packet *packets[] = {encode_resumption(scheduler, false),
                              encode_resumption(scheduler, true)};
  startup_welcome(scheduler, scheduler->records[0]);
  for (uint32_t index = 1; index < scheduler->record_count; index++) {
    struct member_record *record = scheduler->records[index];
    bool is_server = record->node.roles & PSLITE_SERVER;
    startup_send_roster(scheduler, record);
    job_send_packet(scheduler, record, packets[is_server]);
    if (is_server)
      guests_introduce(scheduler, record);
  }
  for (uint32_t slot = 0; slot < scheduler->guests.slot_count; slot++) {
    if (!scheduler->guests.slots[slot])
      continue;
    startup_send_roster(scheduler, scheduler->guests.slots[slot]);
    job_send_packet(scheduler, scheduler->guests.slots[slot], packets[0]);
  }
  codec_free(packets[0]);
  codec_free(packets[1]);
}

/* A worker that had finished may have departed meanwhile, and the job needs nothing more of it. */
static void lose_absent_members(struct scheduler *scheduler) {
  for (uint32_t index = 1; index < scheduler->record_count && scheduler->phase == JOB_RUNNING;
       index++) {
    struct member_record *record = scheduler->records[index];
    if (record->connection || record->node.lost)
      continue;
    if (record->node.finished && record->node.roles == PSLITE_WORKER)
      liveness_on_departure(scheduler, record);
    else
      liveness_lose(scheduler, record,
                    "it did not return to the restarted scheduler.\n"
                    "  Its process has probably exited or been killed: see its own output.");
  }
}

void restore_job(struct scheduler *scheduler) {
  if (!restore_shards(scheduler) || !find_records(scheduler))
    return;
  restore_members(scheduler);
  restore_moves(scheduler);
  settle_other_returners(scheduler);
  tell_nodes(scheduler);
  lose_absent_members(scheduler);
  scheduler->moves.is_review_due = true;
}
