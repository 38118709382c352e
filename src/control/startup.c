/* The start of a job: progress, the roster, readiness, and the ways in which it fails. */
#include "control/job.h"

#include <stdlib.h>
#include <string.h>

#define PROGRESS_INTERVAL (2 * SECOND)
#define EVERY_ROLE (ROLE_SETS - 1)

struct progress_text {
  char text[256];
};

static void describe_linking(struct scheduler *scheduler, char *text, size_t capacity) {
  text_append(text, capacity, "%u of %u nodes have made their links",
              job_everyone(scheduler)->in_state[PLACE_WORKING], scheduler->place_count);
  for (uint32_t index = 0; index < scheduler->place_count; index++) {
    const struct place *place = scheduler->places[index];
    if (place->state == PLACE_STARTING) {
      text_append(text, capacity, "; %s has not", roster_name(&place->member).text);
      return;
    }
  }
}

/* The first rank of a role that is missing, where those who have come chose theirs; or -1. */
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
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    const struct ranks *ranks = job_ranks(scheduler, role);
    if (ranks->joined < ranks->count)
      text_append(progress.text, sizeof progress.text, "%s%d of %d %ss",
                  *progress.text ? " and " : "", ranks->joined, ranks->count, role_name(role));
  }
  if (!*progress.text)
    text_append(progress.text, sizeof progress.text, "all nodes%s",
                scheduler->places[0]->caller ? "" : " but the scheduler's own");
  text_append(progress.text, sizeof progress.text, " have joined");
  name_missing(scheduler, progress.text, sizeof progress.text);
  if (scheduler->is_on_loopback)
    text_append(progress.text, sizeof progress.text,
                "; the scheduler listens only on loopback, so no other host can reach it");
  return progress;
}

/* To everyone, if `place` is NULL. */
static void send_progress(struct scheduler *scheduler, struct place *place) {
  struct progress_text text = describe_progress(scheduler);
  Ctl__Progress progress = CTL__PROGRESS__INIT;
  progress.text = text.text;
  progress.peer_timeout = scheduler->settings->peer_timeout;
  const ProtobufCMessage *message = TO_NODE(PROGRESS, progress, &progress);
  if (place)
    job_send(scheduler, place, message);
  else
    job_broadcast(scheduler, EVERY_ROLE, message);
}

void startup_tell_progress(struct scheduler *scheduler) {
  if (scheduler->phase >= JOB_RUNNING || !scheduler->has_progressed ||
      scheduler->awake - scheduler->progress_told_at < PROGRESS_INTERVAL)
    return;
  scheduler->has_progressed = false;
  scheduler->progress_told_at = scheduler->awake;
  send_progress(scheduler, NULL);
}

static void write_member(Ctl__Member *message, const struct member *member,
                         const struct member *previous, bool with_addresses) {
  ctl__member__init(message);
  message->server_rank = member->server_rank;
  message->worker_rank = member->worker_rank;
  message->incarnation = member->incarnation;
  message->lost = member->lost;
  message->finished = member->finished;
  message->departed = member->departed;
  message->follows_scheduler = member->follows_scheduler;
  message->threads = member->threads;
  if (!previous || strcmp(previous->host, member->host) != 0 ||
      strcmp(previous->machine, member->machine) != 0) {
    message->host = (char *)member->host;
    message->machine = (char *)member->machine;
  }
  if (with_addresses)
    message->addresses = (char *)member->addresses;
}

static struct packet *encode_roster(const struct scheduler *scheduler, bool with_addresses) {
  Ctl__Roster roster = CTL__ROSTER__INIT;
  roster.n_members = scheduler->place_count;
  roster.members = calloc(roster.n_members, sizeof(Ctl__Member *));
  Ctl__Member *members = calloc(roster.n_members, sizeof *members);
  struct packet *packet = NULL;
  if (roster.members && members) {
    for (size_t index = 0; index < roster.n_members; index++) {
      roster.members[index] = &members[index];
      write_member(&members[index], &scheduler->places[index]->member,
                   index ? &scheduler->places[index - 1]->member : NULL, with_addresses);
    }
    packet = codec_encode(TO_NODE(ROSTER, roster, &roster));
  }
  free(members);
  free(roster.members);
  return packet;
}

static void welcome(struct scheduler *scheduler, struct place *place) {
  Ctl__Welcome message = CTL__WELCOME__INIT;
  message.index = place->index;
  message.secret = (ProtobufCBinaryData){sizeof scheduler->secret, scheduler->secret};
  message.peer_timeout = scheduler->shortest_timeout;
  if (place->caller)
    message.reached_at = place->caller->reached_at;
  job_send(scheduler, place, TO_NODE(WELCOME, welcome, &message));

  bool with_addresses = place->member.roles & PSLITE_WORKER;
  if (!scheduler->rosters[with_addresses])
    scheduler->rosters[with_addresses] = encode_roster(scheduler, with_addresses);
  job_send_packet(scheduler, place, scheduler->rosters[with_addresses]);
}

static void publish_roster(struct scheduler *scheduler) {
  ranks_assign(scheduler);
  scheduler->phase = JOB_LINKING;
  for (uint32_t index = 0; index < scheduler->place_count; index++) {
    for (unsigned roles = 1; roles < ROLE_SETS; roles++) {
      if (scheduler->places[index]->member.roles & roles) {
        scheduler->sets[roles].size++;
        scheduler->sets[roles].in_state[PLACE_STARTING]++;
      }
    }
    welcome(scheduler, scheduler->places[index]);
  }
}

/* A node whose connection has closed has probably died, and its place may soon be free. */
static bool is_everyone_present(const struct scheduler *scheduler) {
  if (!scheduler->places[0]->caller || scheduler->servers.joined < scheduler->servers.count ||
      scheduler->workers.joined < scheduler->workers.count)
    return false;
  for (uint32_t index = 1; index < scheduler->place_count; index++)
    if (scheduler->places[index]->caller->is_away)
      return false;
  return true;
}

void startup_review(struct scheduler *scheduler) {
  if (scheduler->phase == JOB_GATHERING && is_everyone_present(scheduler))
    publish_roster(scheduler);
}

void startup_seated(struct scheduler *scheduler, struct place *place) {
  scheduler->has_progressed = true;
  if (is_everyone_present(scheduler))
    publish_roster(scheduler);
  else
    send_progress(scheduler, place);
}

void startup_introduce_replacement(struct scheduler *scheduler, struct place *place) {
  job_forget_rosters(scheduler);
  welcome(scheduler, place);
  struct packet *packets[2];
  for (size_t with_addresses = 0; with_addresses < COUNT_OF(packets); with_addresses++) {
    Ctl__Member member;
    write_member(&member, &place->member, NULL, with_addresses);
    Ctl__Change change = CTL__CHANGE__INIT;
    change.index = place->index;
    change.member = &member;
    packets[with_addresses] = codec_encode(TO_NODE(REPLACED, replaced, &change));
  }
  for (uint32_t index = 0; index < scheduler->place_count; index++) {
    struct place *other = scheduler->places[index];
    if (other != place)
      job_send_packet(scheduler, other, packets[!!(other->member.roles & PSLITE_WORKER)]);
  }
  codec_free(packets[0]);
  codec_free(packets[1]);
}

void startup_ready(struct scheduler *scheduler, struct place *place) {
  job_set_state(scheduler, place, PLACE_WORKING);
  scheduler->has_progressed = true;
  if (job_everyone(scheduler)->in_state[PLACE_STARTING])
    return;
  scheduler->phase = JOB_RUNNING;
  Ctl__Empty started = CTL__EMPTY__INIT;
  job_broadcast(scheduler, EVERY_ROLE, TO_NODE(STARTED, started, &started));
}

void startup_fail(struct scheduler *scheduler, const struct place *place, const char *reason) {
  scheduler->awaits_latecomers = true;
  error_set(&thread_error, "%s could not start: %s", roster_name(&place->member).text, reason);
  job_end(scheduler, CTL__DISMISSAL__CAUSE__REFUSED, PSLITE_PEER_LOST);
}

void startup_time_out(struct scheduler *scheduler, int64_t timeout) {
  error_set(&thread_error,
            "the job did not start within %s: %s.\n"
            "  See the output of the missing nodes, or raise PSLITE_START_TIMEOUT.",
            duration_text(timeout > 0 ? timeout : 0).text, describe_progress(scheduler).text);
  job_end(scheduler, CTL__DISMISSAL__CAUSE__REFUSED, PSLITE_TIMED_OUT);
}
