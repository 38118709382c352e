/* The start of a job: telling the nodes what it waits for, sending them the roster (the list of all
 * members), and waiting until all have made their links. */
#include "control/protocol/roster.h"
#include "control/scheduler/job.h"

#include <stdlib.h>
#include <string.h>

#define PROGRESS_INTERVAL (2 * SECOND)

struct progress_text {
  char text[256];
};

static void describe_linking(struct scheduler *scheduler, char *text, size_t capacity) {
  text_append(text, capacity, "%u of %u nodes have made their links",
              job_all_members(scheduler)->in_state[RECORD_WORKING], scheduler->record_count);
  for (uint32_t index = 0; index < scheduler->record_count; index++) {
    const struct member_record *record = scheduler->records[index];
    if (record->state == RECORD_STARTING) {
      text_append(text, capacity, "; %s has not", node_info_name(&record->node).text);
      return;
    }
  }
}

/* Returns the lowest rank that has no holder. Returns -1 unless every node that has joined asked
 * for its rank, because only then is it known which node is missing. */
static int first_missing(const struct ranks *ranks) {
  int missing = -1;
  int held = 0;
  for (int rank = ranks->count - 1; rank >= 0; rank--) {
    held += ranks->holders[rank] != NULL;
    missing = ranks->holders[rank] ? missing : rank;
  }
  return held > 0 && held == ranks->joined ? missing : -1;
}

static void name_missing(struct scheduler *scheduler, char *text, size_t capacity) {
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    int rank = first_missing(job_ranks(scheduler, role));
    if (rank >= 0)
      text_append(text, capacity, "; %s %d has not", role_name(role), rank);
  }
}

static struct progress_text describe_progress(struct scheduler *scheduler) {
  struct progress_text progress = {""};
  if (scheduler->phase == JOB_LINKING) {
    describe_linking(scheduler, progress.text, sizeof progress.text);
    return progress;
  }
  if (scheduler->phase == JOB_RECOVERING)
    return (struct progress_text){"the nodes of a running job are returning to its scheduler"};
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    const struct ranks *ranks = job_ranks(scheduler, role);
    if (ranks->joined < ranks->count)
      text_append(progress.text, sizeof progress.text, "%s%d of %d %ss",
                  *progress.text ? " and " : "", ranks->joined, ranks->count, role_name(role));
  }
  if (!*progress.text)
    text_append(progress.text, sizeof progress.text, "all nodes%s",
                scheduler->records[0]->connection ? "" : " but the scheduler's own");
  text_append(progress.text, sizeof progress.text, " have joined");
  name_missing(scheduler, progress.text, sizeof progress.text);
  if (scheduler->is_on_loopback)
    text_append(progress.text, sizeof progress.text,
                "; the scheduler listens only on loopback, so no other host can reach it");
  return progress;
}

/* Sends to every member if `record` is NULL. */
static void send_progress(struct scheduler *scheduler, struct member_record *record) {
  struct progress_text text = describe_progress(scheduler);
  Ctl__Progress progress = CTL__PROGRESS__INIT;
  progress.text = text.text;
  progress.peer_timeout = scheduler->settings->peer_timeout;
  const ProtobufCMessage *message = TO_NODE(PROGRESS, progress, &progress);
  if (record)
    job_send(scheduler, record, message);
  else
    job_broadcast(scheduler, EVERY_ROLE, message);
}

void startup_tell_progress(struct scheduler *scheduler) {
  if (scheduler->phase >= JOB_RUNNING || !scheduler->has_progressed ||
      scheduler->awake_time - scheduler->progress_told_at < PROGRESS_INTERVAL)
    return;
  scheduler->has_progressed = false;
  scheduler->progress_told_at = scheduler->awake_time;
  send_progress(scheduler, NULL);
}

static void write_member(Ctl__Member *message, const struct node_info *node,
                         const struct node_info *previous, bool with_addresses) {
  ctl__member__init(message);
  message->server_rank = node->server_rank;
  message->worker_rank = node->worker_rank;
  message->incarnation = node->incarnation;
  message->joined_in = node->joined_in;
  message->lost = node->lost;
  message->finished = node->finished;
  message->departed = node->departed;
  message->is_added = node->is_added;
  message->lacks_values = node->lacks_values;
  message->follows_scheduler = node->follows_scheduler;
  message->threads = node->threads;
  if (!previous || previous->host_id != node->host_id || strcmp(previous->host, node->host) != 0 ||
      strcmp(previous->machine, node->machine) != 0) {
    message->host = (char *)node->host;
    message->machine = (char *)node->machine;
    message->host_id = node->host_id;
  }
  if (with_addresses)
    message->addresses = (char *)node->addresses;
}

static struct packet *encode_roster(const struct scheduler *scheduler, bool with_addresses) {
  Ctl__Roster roster = CTL__ROSTER__INIT;
  roster.n_members = scheduler->record_count;
  roster.members = calloc(roster.n_members, sizeof(Ctl__Member *));
  Ctl__Member *members = calloc(roster.n_members, sizeof *members);
  struct packet *packet = NULL;
  if (roster.members && members) {
    for (size_t index = 0; index < roster.n_members; index++) {
      roster.members[index] = &members[index];
      write_member(&members[index], &scheduler->records[index]->node,
                   index ? &scheduler->records[index - 1]->node : NULL, with_addresses);
      if (scheduler->records[index]->loss.message)
        members[index].loss = scheduler->records[index]->loss.message;
    }
    roster.added_ranks = (uint32_t)(scheduler->servers.count - scheduler->settings->server_count);
    packet =
        roster_encode(&roster, scheduler->moves.planner.map, scheduler->moves.planner.replicas);
  }
  free(members);
  free(roster.members);
  return packet;
}

void startup_send_roster(struct scheduler *scheduler, struct member_record *record) {
  bool with_addresses = record->node.roles != PSLITE_SCHEDULER;
  if (!scheduler->rosters[with_addresses])
    scheduler->rosters[with_addresses] = encode_roster(scheduler, with_addresses);
  job_send_packet(scheduler, record, scheduler->rosters[with_addresses]);
}

void startup_welcome(struct scheduler *scheduler, struct member_record *record) {
  Ctl__Welcome message = CTL__WELCOME__INIT;
  message.index = record->index;
  message.secret = (ProtobufCBinaryData){sizeof scheduler->secret, scheduler->secret};
  message.peer_timeout = scheduler->shortest_timeout;
  if (record->connection)
    message.reached_at = record->connection->reached_at;
  const struct settings *settings = scheduler->settings;
  if (settings_name_job(settings) && !settings->embed_scheduler)
    message.restart_timeout = scheduler->rejoin_timeout;
  uint64_t passes[ROLE_SETS];
  for (message.passes = passes; message.n_passes < ROLE_SETS; message.n_passes++)
    passes[message.n_passes] = scheduler->sets[message.n_passes].passes;
  message.next_guest = scheduler->guests.next_number;
  message.is_running = scheduler->phase == JOB_RUNNING && record != scheduler->records[0];
  if (job_is_guest(record)) {
    message.guest_number = record->node.incarnation;
    message.server_count = (uint32_t)settings->server_count;
    message.worker_count = (uint32_t)scheduler->workers.count;
    message.encrypt = scheduler->settings->encrypt;
  }
  job_send(scheduler, record, TO_NODE(WELCOME, welcome, &message));
  startup_send_roster(scheduler, record);
  plans_introduce(scheduler, record);
}

static void publish_roster(struct scheduler *scheduler) {
  ranks_assign(scheduler);
  job_set_phase(scheduler, JOB_LINKING);
  plans_start(scheduler);
  for (uint32_t index = 0; index < scheduler->record_count; index++)
    startup_welcome(scheduler, scheduler->records[index]);
}

/* A node whose connection has closed has probably died, so it does not count as present. */
static bool is_everyone_present(const struct scheduler *scheduler) {
  if (!scheduler->records[0]->connection || scheduler->servers.joined < scheduler->servers.count ||
      scheduler->workers.joined < scheduler->workers.count)
    return false;
  for (uint32_t index = 1; index < scheduler->record_count; index++)
    if (scheduler->records[index]->connection->is_disconnected)
      return false;
  return true;
}

void startup_review(struct scheduler *scheduler) {
  if (scheduler->phase == JOB_JOINING && is_everyone_present(scheduler))
    publish_roster(scheduler);
}

void startup_on_admitted(struct scheduler *scheduler, struct member_record *record) {
  scheduler->has_progressed = true;
  if (is_everyone_present(scheduler))
    publish_roster(scheduler);
  else
    send_progress(scheduler, record);
}

void startup_introduce_replacement(struct scheduler *scheduler, struct member_record *record) {
  job_forget_rosters(scheduler);
  startup_welcome(scheduler, record);
  Ctl__Member node;
  write_member(&node, &record->node, NULL, true);
  struct packet *packet = codec_encode(TO_NODE(REPLACED, replaced, &node));
  for (uint32_t index = 0; index < scheduler->record_count; index++)
    if (scheduler->records[index] != record)
      job_send_packet(scheduler, scheduler->records[index], packet);
  for (uint32_t slot = 0; slot < scheduler->guests.slot_count; slot++)
    if (scheduler->guests.slots[slot])
      job_send_packet(scheduler, scheduler->guests.slots[slot], packet);
  codec_free(packet);
}

void startup_ready(struct scheduler *scheduler, struct member_record *record) {
  job_set_record_state(scheduler, record, RECORD_WORKING);
  scheduler->has_progressed = true;
  if (job_all_members(scheduler)->in_state[RECORD_STARTING])
    return;
  job_set_phase(scheduler, JOB_RUNNING);
  Ctl__Empty started = CTL__EMPTY__INIT;
  job_broadcast(scheduler, EVERY_ROLE, TO_NODE(STARTED, started, &started));
}

void startup_fail(struct scheduler *scheduler, const struct member_record *record,
                  const char *reason) {
  job_end(scheduler, ENDING_START_FAILED, PSLITE_PEER_LOST, "%s could not start: %s",
          node_info_name(&record->node).text, reason);
}

void startup_time_out(struct scheduler *scheduler, int64_t timeout) {
  job_end(scheduler, ENDING_START_ABORTED, PSLITE_TIMED_OUT,
          "the job did not start within %s: %s.\n"
          "  See the output of the missing nodes, or raise PSLITE_START_TIMEOUT.",
          duration_text(timeout > 0 ? timeout : 0).text, describe_progress(scheduler).text);
}
