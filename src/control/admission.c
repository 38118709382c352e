/* Who gets a place. A node that asks for one that is taken may be replacing a node whose death is
 * not known yet. So it is refused only when the holders have answered a ping sent after it came. */
#include "control/job.h"

#include <limits.h>
#include <string.h>

static const char *count_setting(unsigned role) {
  return role == PSLITE_SERVER ? "DMLC_NUM_SERVER" : "DMLC_NUM_WORKER";
}

static void refuse(struct scheduler *scheduler, struct caller *caller, const char *host) {
  log_write(scheduler->log, PSLITE_LOG_WARNING, "refused a node at %s: %s", host,
            pslite_last_error());
  error_set(&thread_error, "%s refused this node: %s",
            roster_name(&scheduler->places[0]->member).text, pslite_last_error());
  job_dismiss(scheduler, caller, CTL__DISMISSAL__CAUSE__REFUSED, PSLITE_REFUSED);
}

static bool is_well_formed(const Ctl__Join *join) {
  return join->roles && !(join->roles & ~(unsigned)JOINT_ROLES) && *join->host &&
         text_is_word(join->host, HOST_CAPACITY) &&
         text_is_word(join->machine, sizeof(struct machine_id)) &&
         strlen(join->addresses) <= CONTROL_MAX_ADDRESSES &&
         strlen(join->job_id) < SETTING_TEXT_CAPACITY;
}

static pslite_status refuse_job_id(const char *id, const char *whose, const char *other_id,
                                   struct error *error) {
  char theirs[SETTING_TEXT_CAPACITY];
  char ours[SETTING_TEXT_CAPACITY];
  text_escape(theirs, sizeof theirs, id, strlen(id));
  text_escape(ours, sizeof ours, other_id, strlen(other_id));
  return FAIL(error, PSLITE_REFUSED,
              "its job id is \"%s\", and %s is \"%s\".\n"
              "  It may be left over from another job. If not, give every node the same "
              "PSLITE_JOB_ID.",
              theirs, whose, ours);
}

/* A node started by hand has no id, while its peers may have their launcher's. */
static bool ids_agree(const Ctl__Join *join, const struct place *place) {
  if (!*join->job_id || !*place->job_id)
    return !join->names_job && !place->names_job;
  return strcmp(join->job_id, place->job_id) == 0;
}

/* Where the scheduler has no id, the nodes must agree among themselves. */
static pslite_status check_job_id(const struct scheduler *scheduler, const Ctl__Join *join,
                                  struct error *error) {
  const struct settings *settings = scheduler->settings;
  bool is_excused = !*join->job_id && !settings_name_job(settings);
  if (*settings->job_id)
    return is_excused || strcmp(join->job_id, settings->job_id) == 0
               ? PSLITE_OK
               : refuse_job_id(join->job_id, "the scheduler's", settings->job_id, error);
  for (uint32_t index = 1; index < scheduler->place_count; index++) {
    const struct place *place = scheduler->places[index];
    if (!ids_agree(join, place))
      return refuse_job_id(join->job_id, "that of the nodes before it", place->job_id, error);
  }
  return PSLITE_OK;
}

static pslite_status check_job(const struct scheduler *scheduler, const Ctl__Join *join,
                               struct error *error) {
  const struct settings *settings = scheduler->settings;
  if (join->version != CONTROL_VERSION)
    return FAIL(error, PSLITE_REFUSED,
                "it speaks protocol version %u, and the scheduler version %d.\n"
                "  Run the same release of pslite on every node.",
                join->version, CONTROL_VERSION);
  if (!is_well_formed(join))
    return FAIL(error, PSLITE_REFUSED, "its request to join is malformed");
  if (check_job_id(scheduler, join, error) != PSLITE_OK)
    return PSLITE_REFUSED;
  if (join->encrypt != settings->encrypt)
    return FAIL(error, PSLITE_REFUSED,
                "it has PSLITE_ENCRYPT=%d, and the scheduler has PSLITE_ENCRYPT=%d.\n"
                "  Set it alike on every node.",
                !!join->encrypt, settings->encrypt);
  return PSLITE_OK;
}

static pslite_status check_counts(struct scheduler *scheduler, const Ctl__Join *join,
                                  struct error *error) {
  unsigned widest = 0;
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    uint32_t theirs = role == PSLITE_SERVER ? join->server_count : join->worker_count;
    int ours = job_ranks(scheduler, role)->count;
    if (theirs != (uint32_t)ours)
      return FAIL(error, PSLITE_REFUSED,
                  "it has %s=%u, and the scheduler has %s=%d.\n  Set it alike on every node.",
                  count_setting(role), theirs, count_setting(role), ours);
    if ((join->roles & role) && (!widest || ours > job_ranks(scheduler, widest)->count))
      widest = role;
  }
  if (join->rank >= job_ranks(scheduler, widest)->count)
    return FAIL(error, PSLITE_REFUSED, "it asks for rank %d, but ranks start at 0 and %s is %d",
                join->rank, count_setting(widest), job_ranks(scheduler, widest)->count);
  return PSLITE_OK;
}

static unsigned host_position(struct scheduler *scheduler, const Ctl__Join *join) {
  const char *list = scheduler->settings->ordered_hosts;
  if (!*list)
    return join->host_position < 0 ? UINT_MAX : (unsigned)join->host_position;
  int position = roster_host_position(list, join->host, join->host_name);
  if (position >= 0)
    return (unsigned)position;
  log_write(scheduler->log, PSLITE_LOG_WARNING,
            "%s is not in BYTEPS_ORDERED_HOSTS: its node ranks after those of the listed hosts",
            join->host);
  return UINT_MAX;
}

/* A joint node's chosen rank holds in each role that has so many. */
static struct place *make_applicant(struct scheduler *scheduler, const Ctl__Join *join) {
  struct place *place =
      job_make_place(join->roles, join->host, join->machine,
                     join->roles & PSLITE_SERVER ? join->addresses : "", join->job_id);
  if (!place)
    return NULL;
  if (join->rank >= 0 && (join->roles & PSLITE_SERVER) && join->rank < scheduler->servers.count)
    place->member.server_rank = join->rank;
  if (join->rank >= 0 && (join->roles & PSLITE_WORKER) && join->rank < scheduler->workers.count)
    place->member.worker_rank = join->rank;
  place->member.threads = join->threads;
  place->names_job = join->names_job;
  place->host_position = host_position(scheduler, join);
  place->arrival = ++scheduler->arrivals;
  place->rejoin_timeout = join->rejoin_timeout;
  pulse_start(&place->pulse, scheduler->awake, scheduler->settings->peer_timeout,
              join->peer_timeout);
  return place;
}

/* The holder of a rank that the applicant has chosen, or NULL. */
static struct place *chosen_holder(struct scheduler *scheduler, const struct place *applicant) {
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    int rank = roster_rank(&applicant->member, role);
    if (rank >= 0 && job_ranks(scheduler, role)->holders[rank])
      return job_ranks(scheduler, role)->holders[rank];
  }
  return NULL;
}

/* One of the applicant's roles that has all its nodes, or 0. */
static unsigned full_role(struct scheduler *scheduler, const struct place *applicant) {
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    const struct ranks *ranks = job_ranks(scheduler, role);
    if ((applicant->member.roles & role) && ranks->joined >= ranks->count)
      return role;
  }
  return 0;
}

static void count_joined(struct scheduler *scheduler, unsigned roles, int change) {
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1)
    if (roles & role)
      job_ranks(scheduler, role)->joined += change;
}

static void set_holder(struct scheduler *scheduler, const struct member *member,
                       struct place *holder) {
  if (member->server_rank >= 0)
    scheduler->servers.holders[member->server_rank] = holder;
  if (member->worker_rank >= 0)
    scheduler->workers.holders[member->worker_rank] = holder;
}

static void seat(struct scheduler *scheduler, struct place *place, uint32_t index) {
  list_remove(&place->applying);
  place->index = index;
  place->pulse.heard_at = scheduler->awake;
  scheduler->places[index] = place;
  set_holder(scheduler, &place->member, place);
  place->caller->state = CALLER_MEMBER;
  place->caller->operations->set_member(place->caller, true);
  if (index && place->pulse.shorter_timeout < scheduler->shortest_timeout)
    scheduler->shortest_timeout = place->pulse.shorter_timeout;
  if (place->rejoin_timeout > scheduler->rejoin_timeout)
    scheduler->rejoin_timeout = place->rejoin_timeout;
}

bool admission_may_refill(const struct scheduler *scheduler, const struct place *place) {
  return place->names_job || settings_name_job(scheduler->settings);
}

void admission_vacate(struct scheduler *scheduler, struct place *place) {
  struct place *last = scheduler->places[--scheduler->place_count];
  last->index = place->index;
  scheduler->places[last->index] = last;
  set_holder(scheduler, &place->member, NULL);
  count_joined(scheduler, place->member.roles, -1);
  scheduler->has_progressed = true;
  job_free_place(place);
}

/* The lost node that the applicant can replace, if possible one from its own host. */
static struct place *find_predecessor(struct scheduler *scheduler, const struct place *applicant) {
  const struct place *chosen = chosen_holder(scheduler, applicant);
  struct place *found = NULL;
  for (uint32_t index = 1; index < scheduler->place_count; index++) {
    struct place *place = scheduler->places[index];
    if (!place->member.lost || place->member.departed ||
        place->member.roles != applicant->member.roles || (chosen && place != chosen))
      continue;
    if (!strcmp(place->member.host, applicant->member.host))
      return place;
    if (!found)
      found = place;
  }
  return found;
}

/* Only PSLITE_JOB_ID tells a restarted node from one of the next job on the same port. A launcher's
 * id may be the same for both, as within one Slurm allocation. */
static bool shares_identity(const struct scheduler *scheduler, const struct place *applicant,
                            const struct place *predecessor) {
  return applicant->names_job && admission_may_refill(scheduler, predecessor) &&
         strcmp(applicant->job_id, predecessor->job_id) == 0;
}

static void replace(struct scheduler *scheduler, struct place *predecessor, struct place *place) {
  place->member.server_rank = predecessor->member.server_rank;
  place->member.worker_rank = predecessor->member.worker_rank;
  place->member.incarnation = predecessor->member.incarnation + 1;
  place->state = predecessor->state;
  seat(scheduler, place, predecessor->index);
  job_set_state(scheduler, place, PLACE_WORKING);
  job_free_place(predecessor);
  startup_introduce_replacement(scheduler, place);
}

static bool has_room(struct scheduler *scheduler, const struct place *applicant) {
  return scheduler->phase == JOB_GATHERING && !full_role(scheduler, applicant) &&
         !chosen_holder(scheduler, applicant);
}

/* Pings the nodes that stand in the applicant's way. True when all have answered. */
static bool rivals_are_alive(struct scheduler *scheduler, const struct place *applicant) {
  const struct place *chosen = chosen_holder(scheduler, applicant);
  bool all_alive = true;
  for (uint32_t index = 1; index < scheduler->place_count; index++) {
    struct place *place = scheduler->places[index];
    if (!place->caller || !(place->member.roles & applicant->member.roles) ||
        (chosen && place != chosen) || place->answered >= applicant->arrival)
      continue;
    all_alive = false;
    if (place->answered == place->asked) {
      place->asked = scheduler->arrivals;
      liveness_ping(scheduler, place, place->asked);
    }
  }
  return all_alive;
}

static void explain_no_room(struct scheduler *scheduler, const struct place *applicant) {
  const struct place *holder = chosen_holder(scheduler, applicant);
  unsigned role = full_role(scheduler, applicant);
  if (holder && holder->member.lost)
    error_set(&thread_error,
              "it asks for the rank of %s, which only a node with the same roles can replace",
              roster_name(&holder->member).text);
  else if (holder)
    error_set(&thread_error,
              "the rank that it asks for is already taken by %s.\n"
              "  Give each node of a role its own rank (PSLITE_RANK, DMLC_RANK or "
              "DMLC_WORKER_ID), or none.",
              roster_name(&holder->member).text);
  else
    error_set(&thread_error,
              "it is one %s too many: the job already has its %d (%s).\n"
              "  Start fewer, or raise the count on every node.",
              role_name(role), job_ranks(scheduler, role)->count, count_setting(role));
}

static void consider(struct scheduler *scheduler, struct place *applicant) {
  struct place *predecessor =
      scheduler->phase == JOB_RUNNING ? find_predecessor(scheduler, applicant) : NULL;
  if (predecessor && !shares_identity(scheduler, applicant, predecessor)) {
    error_set(&thread_error,
              "a job is running here, and has lost %s. This node may be one of a later job, and "
              "must not take that place.\n"
              "  To start a new job, end that one first, or use another DMLC_PS_ROOT_PORT. To have "
              "lost nodes replaced, start every node of a job with the same PSLITE_JOB_ID.",
              roster_name(&predecessor->member).text);
    refuse(scheduler, applicant->caller, applicant->member.host);
  } else if (predecessor) {
    replace(scheduler, predecessor, applicant);
  } else if (has_room(scheduler, applicant)) {
    count_joined(scheduler, applicant->member.roles, 1);
    seat(scheduler, applicant, scheduler->place_count++);
    startup_seated(scheduler, applicant);
  } else if (rivals_are_alive(scheduler, applicant)) {
    explain_no_room(scheduler, applicant);
    refuse(scheduler, applicant->caller, applicant->member.host);
  }
}

void admission_review(struct scheduler *scheduler) {
  LIST_EACH (entry, &scheduler->applicants)
    consider(scheduler, CONTAINER_OF(entry, struct place, applying));
}

/* It fails the start only if the job would have had it. */
static void hear_failure(struct scheduler *scheduler, struct place *place, const char *failure) {
  char reason[MAX_REASON_SIZE];
  text_escape_lines(reason, sizeof reason, failure, strlen(failure));
  if (place->caller->is_local || has_room(scheduler, place)) {
    count_joined(scheduler, place->member.roles, 1);
    startup_fail(scheduler, place, reason);
  } else {
    error_set(&thread_error, "it could not start: %s", reason);
    refuse(scheduler, place->caller, place->member.host);
  }
}

static struct place *receive_applicant(struct scheduler *scheduler, struct caller *caller,
                                       const Ctl__Join *join) {
  pslite_status status = check_job(scheduler, join, &thread_error);
  if (!status)
    status = check_counts(scheduler, join, &thread_error);
  struct place *place = status ? NULL : make_applicant(scheduler, join);
  if (place) {
    /* With ip_nonlocal_bind, a node takes every address for one of its own host's. */
    place->member.follows_scheduler = join->follows_scheduler && caller->is_on_this_host;
    caller->state = CALLER_APPLYING;
    list_append(&scheduler->applicants, &place->applying);
    return place;
  }
  if (!status)
    error_set(&thread_error, "the scheduler is out of memory");
  char host[HOST_CAPACITY];
  text_escape(host, sizeof host, join->host, strlen(join->host));
  refuse(scheduler, caller, host);
  return NULL;
}

void admission_yield(struct scheduler *scheduler, const char *job_id) {
  if (scheduler->phase != JOB_GATHERING)
    return;
  for (uint32_t index = 0; index < scheduler->place_count; index++) {
    const struct place *place = scheduler->places[index];
    if (admission_may_refill(scheduler, place) ||
        (*job_id && *place->job_id && strcmp(job_id, place->job_id) != 0))
      return;
  }
  scheduler->has_yielded = true;
  error_set(
      &thread_error,
      "the job had not started when a second scheduler was started on its port, and the nodes "
      "of the two jobs can't be told apart.\n"
      "  Give each job its own DMLC_PS_ROOT_PORT or PSLITE_JOB_ID.");
  job_end(scheduler, CTL__DISMISSAL__CAUSE__REFUSED, PSLITE_REFUSED);
}

void admission_apply(struct scheduler *scheduler, struct caller *caller, const Ctl__Join *join) {
  /* Another job follows, as in a launch that runs several: the node knocks again, until the next
   * scheduler has the port. */
  if ((scheduler->has_yielded && !caller->is_local) ||
      (scheduler->has_finished && scheduler->settings->embed_scheduler)) {
    job_release(scheduler, caller);
    caller->operations->hang_up(caller);
    return;
  }
  struct place *place =
      caller->is_local ? scheduler->places[0] : receive_applicant(scheduler, caller, join);
  if (!place)
    return;
  caller->place = place;
  place->caller = caller;
  struct process *process = &place->process;
  text_escape(process->host_name, sizeof process->host_name, join->own_name,
              strlen(join->own_name));
  text_escape(process->release, sizeof process->release, join->release, strlen(join->release));
  process->id = join->process_id;
  if (caller->is_local)
    seat(scheduler, place, 0);

  if (scheduler->phase == JOB_ENDED) {
    count_joined(scheduler, place->member.roles, 1);
    job_dismiss(scheduler, caller, CTL__DISMISSAL__CAUSE__REFUSED,
                failure_report(&scheduler->ending, &thread_error));
  } else if (*join->failure) {
    hear_failure(scheduler, place, join->failure);
  } else if (caller->is_local) {
    startup_seated(scheduler, place);
  } else {
    consider(scheduler, place);
  }
}
