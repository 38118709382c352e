/* Decides which nodes may join. A node that asks for a rank that is taken may be the replacement of
 * a node whose death is not known yet. The scheduler therefore pings the holders, and refuses the
 * new node only when they have answered. */
#include "control/scheduler/job.h"

#include <limits.h>
#include <string.h>

static const char *count_setting(unsigned role) {
  return role == PSLITE_SERVER ? "DMLC_NUM_SERVER" : "DMLC_NUM_WORKER";
}

static void dismiss_refused(struct scheduler *scheduler, struct connection *connection,
                            const char *reason) {
  struct error error = {0};
  error_set(&error, "%s refused this node: %s", node_info_name(&scheduler->records[0]->node).text,
            reason);
  job_dismiss(scheduler, connection, CTL__DISMISSAL__CAUSE__REFUSED, PSLITE_REFUSED, error.text);
}

void admission_refuse(struct scheduler *scheduler, struct connection *connection, const char *host,
                      const char *reason) {
  log_write(scheduler->log, PSLITE_LOG_WARNING, "refused a node at %s: %s", host, reason);
  dismiss_refused(scheduler, connection, reason);
}

static bool is_well_formed(const Ctl__Join *join) {
  bool has_roles =
      join->roles == PSLITE_GUEST || (join->roles && !(join->roles & ~(unsigned)JOINT_ROLES));
  return has_roles && (!join->adds_server || join->roles == PSLITE_SERVER) && *join->host &&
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

/* A node that was started by hand has no job id, while the other nodes may have their
 * launcher's. */
static bool ids_agree(const Ctl__Join *join, const struct member_record *record) {
  if (!*join->job_id || !*record->job_id)
    return !join->names_job && !record->names_job;
  return strcmp(join->job_id, record->job_id) == 0;
}

/* If the scheduler has no job id, the nodes must agree with each other. A guest needs none. */
static pslite_status check_job_id(const struct scheduler *scheduler, const Ctl__Join *join,
                                  struct error *error) {
  const struct settings *settings = scheduler->settings;
  if (join->roles == PSLITE_GUEST && !*join->job_id)
    return PSLITE_OK;
  bool is_excused = !*join->job_id && !settings_name_job(settings);
  if (*settings->job_id)
    return is_excused || strcmp(join->job_id, settings->job_id) == 0
               ? PSLITE_OK
               : refuse_job_id(join->job_id, "the scheduler's", settings->job_id, error);
  for (uint32_t index = 1; index < scheduler->record_count; index++) {
    const struct member_record *record = scheduler->records[index];
    if (!ids_agree(join, record))
      return refuse_job_id(join->job_id, "that of the nodes before it", record->job_id, error);
  }
  return PSLITE_OK;
}

static bool asks_for_counts(const Ctl__Join *join) {
  return join->adds_server && !join->server_count;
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
  bool adopts_encryption = (join->roles == PSLITE_GUEST || asks_for_counts(join)) && !join->encrypt;
  if (join->encrypt != settings->encrypt && !adopts_encryption)
    return FAIL(error, PSLITE_REFUSED,
                "it has PSLITE_ENCRYPT=%d, and the scheduler has PSLITE_ENCRYPT=%d.\n"
                "  Set it alike on every node.",
                !!join->encrypt, settings->encrypt);
  if (join->replicas > (uint32_t)scheduler->moves.planner.replicas)
    return FAIL(error, PSLITE_REFUSED,
                "it has PSLITE_REPLICAS=%u, but the job keeps only one copy of each key.\n"
                "  Set it for the scheduler too, whose value applies to the whole job.",
                join->replicas);
  if (join->adds_server && !settings->server_count)
    return FAIL(error, PSLITE_REFUSED, "a job that began without servers cannot gain any");
  return PSLITE_OK;
}

static pslite_status check_counts(struct scheduler *scheduler, const Ctl__Join *join,
                                  struct error *error) {
  unsigned widest = 0;
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    uint32_t theirs = role == PSLITE_SERVER ? join->server_count : join->worker_count;
    int ours = role == PSLITE_SERVER ? scheduler->settings->server_count : scheduler->workers.count;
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
  if (!*list || join->roles == PSLITE_GUEST)
    return join->host_position < 0 ? UINT_MAX : (unsigned)join->host_position;
  int position = find_host_position(list, join->host, join->host_name);
  if (position >= 0)
    return (unsigned)position;
  log_write(scheduler->log, PSLITE_LOG_WARNING,
            "%s is not in BYTEPS_ORDERED_HOSTS: its node ranks after those of the listed hosts",
            join->host);
  return UINT_MAX;
}

/* A joint node gets the rank that it asks for in each of its roles that has such a rank. */
static struct member_record *make_candidate(struct scheduler *scheduler, const Ctl__Join *join) {
  struct member_record *record =
      job_make_record(join->roles, join->host, join->machine,
                      join->roles & PSLITE_SERVER ? join->addresses : "", join->job_id);
  if (!record)
    return NULL;
  if (join->rank >= 0 && (join->roles & PSLITE_SERVER) && join->rank < scheduler->servers.count)
    record->node.server_rank = join->rank;
  if (join->rank >= 0 && (join->roles & PSLITE_WORKER) && join->rank < scheduler->workers.count)
    record->node.worker_rank = join->rank;
  record->node.threads = join->threads;
  record->names_job = join->names_job;
  record->adds_server = join->adds_server;
  record->host_position = host_position(scheduler, join);
  record->arrival = ++scheduler->arrivals;
  record->rejoin_timeout = join->rejoin_timeout;
  heartbeat_start(&record->heartbeat, scheduler->awake_time, scheduler->settings->peer_timeout,
                  join->peer_timeout);
  return record;
}

/* Returns the holder of a rank that the candidate asks for, or NULL. */
static struct member_record *chosen_holder(struct scheduler *scheduler,
                                           const struct member_record *candidate) {
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    int rank = node_info_rank(&candidate->node, role);
    if (rank >= 0 && job_ranks(scheduler, role)->holders[rank])
      return job_ranks(scheduler, role)->holders[rank];
  }
  return NULL;
}

/* Returns one of the candidate's roles that already has all its nodes, or 0. */
static unsigned full_role(struct scheduler *scheduler, const struct member_record *candidate) {
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    const struct ranks *ranks = job_ranks(scheduler, role);
    if ((candidate->node.roles & role) && ranks->joined >= ranks->count)
      return role;
  }
  return 0;
}

static void count_joined(struct scheduler *scheduler, unsigned roles, int change) {
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1)
    if (roles & role)
      job_ranks(scheduler, role)->joined += change;
}

static void set_holder(struct scheduler *scheduler, const struct node_info *node,
                       struct member_record *holder) {
  if (node->server_rank >= 0)
    scheduler->servers.holders[node->server_rank] = holder;
  if (node->worker_rank >= 0)
    scheduler->workers.holders[node->worker_rank] = holder;
}

void admission_admit(struct scheduler *scheduler, struct member_record *record, uint32_t index) {
  record->index = index;
  record->heartbeat.heard_at = scheduler->awake_time;
  scheduler->records[index] = record;
  set_holder(scheduler, &record->node, record);
  if (!record->connection)
    return;
  job_set_connection_state(scheduler, record->connection, CONNECTION_MEMBER);
  if (index && record->heartbeat.shorter_timeout < scheduler->shortest_timeout)
    scheduler->shortest_timeout = record->heartbeat.shorter_timeout;
  if (record->rejoin_timeout > scheduler->rejoin_timeout)
    scheduler->rejoin_timeout = record->rejoin_timeout;
}

bool admission_is_replaceable(const struct scheduler *scheduler,
                              const struct member_record *record) {
  return record->names_job || settings_name_job(scheduler->settings);
}

void admission_remove(struct scheduler *scheduler, struct member_record *record) {
  struct member_record *last = scheduler->records[--scheduler->record_count];
  last->index = record->index;
  scheduler->records[last->index] = last;
  set_holder(scheduler, &record->node, NULL);
  count_joined(scheduler, record->node.roles, -1);
  scheduler->has_progressed = true;
  job_free_record(record);
}

static bool has_room(struct scheduler *scheduler, const struct member_record *candidate) {
  return scheduler->phase == JOB_JOINING && !candidate->adds_server &&
         !full_role(scheduler, candidate) && !chosen_holder(scheduler, candidate);
}

/* Pings the members whose ranks the candidate could take. Returns true once all have answered,
 * unless one of them is being drained. */
static bool holders_are_alive(struct scheduler *scheduler, const struct member_record *candidate) {
  const struct member_record *chosen = chosen_holder(scheduler, candidate);
  bool all_alive = true;
  for (uint32_t index = 1; index < scheduler->record_count; index++) {
    struct member_record *record = scheduler->records[index];
    if (record->connection && (record->node.roles & candidate->node.roles) &&
        (!chosen || record == chosen))
      all_alive &= job_has_answered(scheduler, record, candidate->arrival) &&
                   !(record->progress.is_draining && candidate->node.roles == PSLITE_SERVER);
  }
  return all_alive;
}

static void explain_no_room(struct scheduler *scheduler, const struct member_record *candidate,
                            struct error *error) {
  const struct member_record *holder = chosen_holder(scheduler, candidate);
  unsigned role = full_role(scheduler, candidate);
  if (holder && holder->node.lost)
    error_set(error,
              "it asks for the rank of %s, which only a node with the same roles can replace",
              node_info_name(&holder->node).text);
  else if (holder)
    error_set(error,
              "the rank that it asks for is already taken by %s.\n"
              "  Give each node of a role its own rank (PSLITE_RANK, DMLC_RANK or "
              "DMLC_WORKER_ID), or none.",
              node_info_name(&holder->node).text);
  else
    error_set(error,
              "it is one %s too many: the job already has its %d (%s).\n"
              "  Start fewer, or raise the count on every node.%s",
              role_name(role), job_ranks(scheduler, role)->count, count_setting(role),
              candidate->node.roles == PSLITE_SERVER
                  ? " To add a server to a running job, use pslite serve --join or PSLITE_JOIN=1."
                  : "");
}

/* A guest waits until the job has started. Only the first one that finds no room is a warning. */
static void review_guest(struct scheduler *scheduler, struct member_record *candidate) {
  struct error error = {0};
  if (scheduler->phase != JOB_RUNNING || guests_admit(scheduler, candidate, &error) == PSLITE_OK)
    return;
  log_write(scheduler->log, scheduler->guests.has_warned ? PSLITE_LOG_DEBUG : PSLITE_LOG_WARNING,
            "refused a guest at %s: %s", candidate->node.host, error.text);
  scheduler->guests.has_warned = true;
  dismiss_refused(scheduler, candidate->connection, error.text);
}

static void take_place(struct scheduler *scheduler, struct member_record *candidate) {
  struct error error = {0};
  if (scheduler->moves.planner.replicas > 1 &&
      move_rules_check_threads(scheduler, candidate, &error)) {
    admission_refuse(scheduler, candidate->connection, candidate->node.host, error.text);
    return;
  }
  count_joined(scheduler, candidate->node.roles, 1);
  admission_admit(scheduler, candidate, scheduler->record_count++);
  startup_on_admitted(scheduler, candidate);
}

static void review_candidate(struct scheduler *scheduler, struct member_record *candidate) {
  if (scheduler->phase == JOB_RECOVERING)
    return;
  if (job_is_guest(candidate)) {
    review_guest(scheduler, candidate);
    return;
  }
  struct error error = {0};
  bool is_running = scheduler->phase == JOB_RUNNING;
  if (candidate->adds_server && !is_running)
    return;
  struct member_record *predecessor =
      is_running
          ? succession_find_predecessor(scheduler, candidate, chosen_holder(scheduler, candidate))
          : NULL;
  if (predecessor || candidate->adds_server) {
    if (succession_admit(scheduler, predecessor, candidate, &error))
      admission_refuse(scheduler, candidate->connection, candidate->node.host, error.text);
  } else if (has_room(scheduler, candidate)) {
    take_place(scheduler, candidate);
  } else if (holders_are_alive(scheduler, candidate)) {
    explain_no_room(scheduler, candidate, &error);
    admission_refuse(scheduler, candidate->connection, candidate->node.host, error.text);
  }
}

void admission_review(struct scheduler *scheduler) {
  LIST_EACH (entry, &scheduler->candidates)
    review_candidate(scheduler, CONTAINER_OF(entry, struct member_record, in_candidates));
}

/* Handles a node that says that it cannot run. That fails the start only if the job would have
 * admitted the node. */
static void handle_failure(struct scheduler *scheduler, struct member_record *record,
                           const char *failure) {
  char reason[MAX_REASON_SIZE];
  text_escape_lines(reason, sizeof reason, failure, strlen(failure));
  if (record->connection->is_local || (!job_is_guest(record) && has_room(scheduler, record))) {
    count_joined(scheduler, record->node.roles, 1);
    startup_fail(scheduler, record, reason);
  } else {
    struct error error = {0};
    error_set(&error, "it could not start: %s", reason);
    admission_refuse(scheduler, record->connection, record->node.host, error.text);
  }
}

static struct member_record *receive_candidate(struct scheduler *scheduler,
                                               struct connection *connection,
                                               const Ctl__Join *join) {
  struct error error = {0};
  pslite_status status = check_job(scheduler, join, &error);
  if (!status && join->roles != PSLITE_GUEST)
    status = check_counts(scheduler, join, &error);
  struct member_record *record = status ? NULL : make_candidate(scheduler, join);
  if (record) {
    /* The scheduler checks the claim, because with ip_nonlocal_bind a node takes every address for
     * a local one. */
    record->node.follows_scheduler = join->follows_scheduler && connection->is_on_this_host;
    return record;
  }
  if (!status)
    error_set(&error, "the scheduler is out of memory");
  char host[HOST_CAPACITY];
  text_escape(host, sizeof host, join->host, strlen(join->host));
  admission_refuse(scheduler, connection, host, error.text);
  return NULL;
}

struct member_record *admission_read_join(struct scheduler *scheduler,
                                          struct connection *connection, const Ctl__Join *join) {
  struct member_record *record =
      connection->is_local ? scheduler->records[0] : receive_candidate(scheduler, connection, join);
  if (!record)
    return NULL;
  connection->record = record;
  record->connection = connection;
  struct process *process = &record->process;
  text_escape(process->host_name, sizeof process->host_name, join->own_name,
              strlen(join->own_name));
  text_escape(process->release, sizeof process->release, join->release, strlen(join->release));
  process->id = join->process_id;
  return record;
}

void admission_yield(struct scheduler *scheduler, const char *job_id) {
  if (scheduler->phase != JOB_JOINING)
    return;
  for (uint32_t index = 0; index < scheduler->record_count; index++) {
    const struct member_record *record = scheduler->records[index];
    if (admission_is_replaceable(scheduler, record) ||
        (*job_id && *record->job_id && strcmp(job_id, record->job_id) != 0))
      return;
  }
  job_end(scheduler, ENDING_YIELDED, PSLITE_REFUSED,
          "the job had not started when a second scheduler was started on its port, and the nodes "
          "of the two jobs can't be told apart.\n"
          "  Give each job its own DMLC_PS_ROOT_PORT or PSLITE_JOB_ID.");
}

/* A Join that the job would not accept gets the usual refusal instead. */
static bool answer_with_counts(struct scheduler *scheduler, struct connection *connection,
                               const Ctl__Join *join) {
  struct error ignored = {0};
  if (!asks_for_counts(join) || check_job(scheduler, join, &ignored))
    return false;
  Ctl__Counts counts = CTL__COUNTS__INIT;
  counts.server_count = (uint32_t)scheduler->settings->server_count;
  counts.worker_count = (uint32_t)scheduler->settings->worker_count;
  counts.encrypt = scheduler->settings->encrypt;
  struct packet *packet = codec_encode(TO_NODE(COUNTS, counts, &counts));
  job_deliver(connection, packet);
  codec_free(packet);
  return true;
}

void admission_on_join(struct scheduler *scheduler, struct connection *connection,
                       const Ctl__Join *join) {
  /* The node belongs to the next job on this port. After the disconnection it connects again, until
   * that job's scheduler has the port. */
  if ((scheduler->ending == ENDING_YIELDED && !connection->is_local) ||
      (scheduler->ending == ENDING_FINISHED && join->roles != PSLITE_GUEST && !join->adds_server)) {
    job_disconnect(scheduler, connection);
    return;
  }
  if (answer_with_counts(scheduler, connection, join))
    return;
  struct member_record *record = admission_read_join(scheduler, connection, join);
  if (!record)
    return;
  if (connection->is_local)
    admission_admit(scheduler, record, 0);
  else
    job_set_connection_state(scheduler, connection, CONNECTION_CANDIDATE);

  if (scheduler->phase == JOB_ENDED) {
    count_joined(scheduler, record->node.roles, 1);
    job_dismiss(scheduler, connection, CTL__DISMISSAL__CAUSE__REFUSED,
                scheduler->late_refusal.status, failure_message(&scheduler->late_refusal));
  } else if (*join->failure) {
    handle_failure(scheduler, record, join->failure);
  } else if (connection->is_local) {
    startup_on_admitted(scheduler, record);
  } else {
    review_candidate(scheduler, record);
  }
}
