/* Barriers, of which there is one for each set of roles, and the finish. The scheduler keeps counts
 * of the nodes, so that one arrival costs the same in a job of any size. */
#include "control/scheduler/job.h"

static unsigned bit_of(unsigned roles) {
  return 1U << roles;
}

static pslite_status report_loss(const struct scheduler *scheduler,
                                 const struct member_record *record, struct error *error) {
  failure_report(&record->loss, error);
  if (scheduler->rejoin_timeout && !record->node.departed)
    error_set(error, "%s\n  No replacement came within %s (PSLITE_REJOIN_TIMEOUT).", error->text,
              duration_text(scheduler->rejoin_timeout).text);
  return PSLITE_PEER_LOST;
}

/* Returns the roles that a barrier waits for. A scheduler that has called pslite_finish is not
 * waited for, because most schedulers run no program that could enter the barrier. */
static unsigned awaited_roles(const struct scheduler *scheduler, unsigned roles) {
  const struct member_record *own = scheduler->records[0];
  return own->state == RECORD_FINISHING && !(own->barriers & bit_of(roles)) ? roles & JOINT_ROLES
                                                                            : roles;
}

/* Returns a member in `state` that has not entered the barrier, or NULL. It prefers the one that
 * was lost first, because one loss often causes others. Added servers count only for the finish. */
static const struct member_record *find_absent(const struct scheduler *scheduler, unsigned roles,
                                               enum record_state state, bool is_finish) {
  const struct member_record *found = NULL;
  unsigned awaited = awaited_roles(scheduler, roles);
  if (!scheduler->sets[awaited].in_state[state])
    return NULL;
  for (uint32_t index = 0; index < scheduler->record_count; index++) {
    const struct member_record *record = scheduler->records[index];
    if (record->state == state && (record->node.roles & awaited) &&
        (is_finish || !record->node.is_added) && !(record->barriers & bit_of(roles)) &&
        (!found || record->loss_order < found->loss_order))
      found = record;
  }
  return found;
}

/* Returns PSLITE_PENDING while the barrier has neither passed nor failed. */
static pslite_status check_barrier(const struct scheduler *scheduler, unsigned roles,
                                   struct error *error) {
  if (scheduler->sets[roles].at_barrier ==
      scheduler->sets[awaited_roles(scheduler, roles)].barrier_size)
    return PSLITE_OK;
  const struct member_record *absent = find_absent(scheduler, roles, RECORD_LOST, false);
  if (absent)
    return report_loss(scheduler, absent, error);
  absent = find_absent(scheduler, roles, RECORD_FINISHING, false);
  if (absent)
    return FAIL(error, PSLITE_DEADLOCK,
                "%s has called pslite_finish, so it will never come.\n"
                "  Every node of a barrier's roles must call it equally often.",
                node_info_name(&absent->node).text);
  return PSLITE_PENDING;
}

static void settle(struct scheduler *scheduler, unsigned roles) {
  struct error error = {0};
  pslite_status status = check_barrier(scheduler, roles, &error);
  if (status == PSLITE_PENDING)
    return;
  Ctl__Barrier answer = CTL__BARRIER__INIT;
  answer.roles = roles;
  answer.status = status;
  if (status)
    answer.text = error.text;
  else if (roles & PSLITE_WORKER)
    answer.restart_count = scheduler->restart_count += scheduler->sets[roles].asks_restart;
  struct packet *packet = codec_encode(TO_NODE(BARRIER, barrier, &answer));
  for (uint32_t index = 0; index < scheduler->record_count; index++) {
    struct member_record *record = scheduler->records[index];
    if (record->barriers & bit_of(roles))
      job_send_packet(scheduler, record, packet);
    record->barriers &= ~bit_of(roles);
  }
  scheduler->sets[roles].at_barrier = 0;
  scheduler->sets[roles].passes += status == PSLITE_OK;
  scheduler->sets[roles].asks_restart = false;
  codec_free(packet);
}

bool barriers_enter(struct scheduler *scheduler, struct member_record *record,
                    const Ctl__Barrier *arrival) {
  unsigned roles = arrival->roles;
  if (roles >= ROLE_SETS || !(record->node.roles & roles) || (record->barriers & bit_of(roles)) ||
      record->node.is_added)
    return false;
  record->barriers |= bit_of(roles);
  record->waits_since = scheduler->now;
  scheduler->sets[roles].at_barrier++;
  scheduler->sets[roles].asks_restart |= arrival->asks_restart != 0;
  settle(scheduler, roles);
  return true;
}

void barriers_withdraw(struct scheduler *scheduler, struct member_record *record) {
  for (unsigned roles = 1; roles < ROLE_SETS; roles++)
    if (record->barriers & bit_of(roles))
      scheduler->sets[roles].at_barrier--;
  record->barriers = 0;
}

void barriers_settle(struct scheduler *scheduler) {
  if (scheduler->phase == JOB_ENDED)
    return;
  for (unsigned roles = 1; roles < ROLE_SETS; roles++)
    if (scheduler->sets[roles].at_barrier)
      settle(scheduler, roles);

  const struct role_set *everyone = job_all_members(scheduler);
  if (everyone->in_state[RECORD_FINISHING] + everyone->in_state[RECORD_LOST] < everyone->size)
    return;
  const struct member_record *lost = find_absent(scheduler, EVERY_ROLE, RECORD_LOST, true);
  struct error error = {0};
  pslite_status status =
      lost && !lost->node.departed ? report_loss(scheduler, lost, &error) : PSLITE_OK;
  job_end(scheduler, ENDING_FINISHED, status, "%s", error.text);
}
