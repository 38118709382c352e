/* Gives a node that comes to a running job its ranks: those of a lost member, a vacant rank, or a
 * new one. */
#include "control/scheduler/job.h"

#include "net/net.h"

#include <string.h>

#define DESCRIPTORS_PER_RANK 2 /* a connection, and the one that resumes it */

/* A rank whose shards are lost comes before a vacant one, and then one on the same host. */
struct member_record *succession_find_predecessor(struct scheduler *scheduler,
                                                  const struct member_record *candidate,
                                                  const struct member_record *chosen) {
  struct member_record *found = NULL;
  int best = -1;
  for (uint32_t index = 1; index < scheduler->record_count; index++) {
    struct member_record *record = scheduler->records[index];
    bool is_vacant = record->state == RECORD_VACANT;
    int rating = 2 * !is_vacant + (strcmp(record->node.host, candidate->node.host) == 0);
    if (record->node.lost && (is_vacant || !record->node.departed) &&
        record->node.roles == candidate->node.roles && (!chosen || record == chosen) &&
        rating > best) {
      found = record;
      best = rating;
    }
  }
  return found;
}

/* Only PSLITE_JOB_ID distinguishes a restarted node from a node of the next job on the same port. A
 * launcher's id may be the same for both jobs, for example within one Slurm allocation. */
static pslite_status check_identity(const struct scheduler *scheduler,
                                    const struct member_record *candidate,
                                    const struct member_record *predecessor, struct error *error) {
  if (candidate->names_job && admission_is_replaceable(scheduler, predecessor) &&
      strcmp(candidate->job_id, predecessor->job_id) == 0)
    return PSLITE_OK;
  return FAIL(error, PSLITE_REFUSED,
              "a job is running here, and has lost %s. This node may be one of a later job, and "
              "must not take that place.\n"
              "  To start a new job, end that one first, or use another DMLC_PS_ROOT_PORT. To have "
              "lost nodes replaced, start every node of a job with the same PSLITE_JOB_ID.%s",
              node_info_name(&predecessor->node).text,
              candidate->node.roles == PSLITE_SERVER
                  ? " To add this server to the job, use pslite serve --join or PSLITE_JOIN=1."
                  : "");
}

static pslite_status add_rank(struct scheduler *scheduler, struct member_record *record,
                              struct error *error) {
  int rank = scheduler->servers.count;
  if (rank == MAX_RANKS)
    return FAIL(error, PSLITE_REFUSED, "the job has %d servers, which is the most", rank);
  pslite_status status =
      net_reserve_descriptors(DESCRIPTORS_PER_RANK, "the scheduler's connection to it", error);
  if (status)
    return status;
  if (!job_grow_servers(scheduler, rank + 1))
    return FAIL(error, PSLITE_NO_MEMORY, "the scheduler is out of memory");
  scheduler->servers.joined++;
  record->node.server_rank = rank;
  record->node.is_added = true;
  admission_admit(scheduler, record, scheduler->record_count++);
  return PSLITE_OK;
}

static void replace(struct scheduler *scheduler, struct member_record *predecessor,
                    struct member_record *record) {
  record->node.server_rank = predecessor->node.server_rank;
  record->node.worker_rank = predecessor->node.worker_rank;
  record->node.incarnation = predecessor->node.incarnation + 1;
  record->node.lacks_values = job_owned_shards(scheduler, predecessor) > 0;
  record->node.is_added = predecessor->node.is_added || predecessor->state == RECORD_VACANT;
  if (!(record->node.roles & PSLITE_WORKER))
    record->node.host_id = predecessor->node.host_id;
  job_count_record(scheduler, predecessor, -1);
  admission_admit(scheduler, record, predecessor->index);
  job_free_record(predecessor);
}

pslite_status succession_admit(struct scheduler *scheduler, struct member_record *predecessor,
                               struct member_record *candidate, struct error *error) {
  bool needs_move = !predecessor || predecessor->state == RECORD_VACANT;
  pslite_status status = predecessor && !candidate->adds_server
                             ? check_identity(scheduler, candidate, predecessor, error)
                             : PSLITE_OK;
  if (!status && needs_move)
    status = move_rules_check_placement(scheduler, error);
  if (!status && (needs_move || scheduler->moves.planner.plan->version))
    status = move_rules_check_threads(scheduler, candidate, error);
  if (!status && !predecessor)
    status = add_rank(scheduler, candidate, error);
  if (status)
    return status;
  if (predecessor)
    replace(scheduler, predecessor, candidate);
  candidate->node.joined_in = ++scheduler->epoch;
  candidate->routed_epoch = scheduler->moves.planner.map->epoch;
  candidate->state = RECORD_WORKING;
  job_count_record(scheduler, candidate, 1);
  startup_introduce_replacement(scheduler, candidate);
  if (candidate->node.roles & PSLITE_SERVER) {
    guests_introduce(scheduler, candidate);
    plans_forget_all_failures(scheduler);
    scheduler->moves.is_review_due = true;
  }
  return PSLITE_OK;
}
