/* Barriers, one for each set of roles, and the finish. They go by counts, so that an arrival costs
 * the same in a job of any size. */
#include "control/job.h"

static unsigned bit_of(unsigned roles) {
  return 1U << roles;
}

static pslite_status report_loss(const struct scheduler *scheduler, const struct place *place,
                                 struct error *error) {
  failure_report(&place->loss, error);
  if (scheduler->rejoin_timeout && !place->member.departed)
    error_set(error, "%s\n  No replacement came within %s (PSLITE_REJOIN_TIMEOUT).", error->text,
              duration_text(scheduler->rejoin_timeout).text);
  return PSLITE_PEER_LOST;
}

/* A scheduler that has called pslite_finish counts as present: most run no program of their own. */
static unsigned awaited_roles(const struct scheduler *scheduler, unsigned roles) {
  const struct place *own = scheduler->places[0];
  return own->state == PLACE_FINISHING && !(own->barriers & bit_of(roles)) ? roles & JOINT_ROLES
                                                                           : roles;
}

/* Of the places in `state` that a barrier lacks, the one that was lost first, or else any: one loss
 * tends to cause others. */
static const struct place *find_absent(const struct scheduler *scheduler, unsigned roles,
                                       enum place_state state) {
  const struct place *found = NULL;
  unsigned awaited = awaited_roles(scheduler, roles);
  if (!scheduler->sets[awaited].in_state[state])
    return NULL;
  for (uint32_t index = 0; index < scheduler->place_count; index++) {
    const struct place *place = scheduler->places[index];
    if (place->state == state && (place->member.roles & awaited) &&
        !(place->barriers & bit_of(roles)) && (!found || place->loss_order < found->loss_order))
      found = place;
  }
  return found;
}

/* PSLITE_PENDING while it can still be passed. */
static pslite_status judge(const struct scheduler *scheduler, unsigned roles, struct error *error) {
  if (scheduler->sets[roles].at_barrier == scheduler->sets[awaited_roles(scheduler, roles)].size)
    return PSLITE_OK;
  const struct place *absent = find_absent(scheduler, roles, PLACE_ABANDONED);
  if (absent)
    return report_loss(scheduler, absent, error);
  absent = find_absent(scheduler, roles, PLACE_FINISHING);
  if (absent)
    return FAIL(error, PSLITE_DEADLOCK,
                "%s has called pslite_finish, so it will never come.\n"
                "  Every node of a barrier's roles must call it equally often.",
                roster_name(&absent->member).text);
  return PSLITE_PENDING;
}

static void settle(struct scheduler *scheduler, unsigned roles) {
  pslite_status status = judge(scheduler, roles, &thread_error);
  if (status == PSLITE_PENDING)
    return;
  Ctl__Barrier answer = CTL__BARRIER__INIT;
  answer.roles = roles;
  answer.status = status;
  if (status)
    answer.text = (char *)pslite_last_error();
  struct packet *packet = codec_encode(TO_NODE(BARRIER, barrier, &answer));
  for (uint32_t index = 0; index < scheduler->place_count; index++) {
    struct place *place = scheduler->places[index];
    if (place->barriers & bit_of(roles))
      job_send_packet(scheduler, place, packet);
    place->barriers &= ~bit_of(roles);
  }
  scheduler->sets[roles].at_barrier = 0;
  codec_free(packet);
}

bool barriers_enter(struct scheduler *scheduler, struct place *place, unsigned roles) {
  if (roles >= ROLE_SETS || !(place->member.roles & roles) || (place->barriers & bit_of(roles)))
    return false;
  place->barriers |= bit_of(roles);
  place->waits_since = scheduler->now;
  scheduler->sets[roles].at_barrier++;
  settle(scheduler, roles);
  return true;
}

void barriers_withdraw(struct scheduler *scheduler, struct place *place) {
  for (unsigned roles = 1; roles < ROLE_SETS; roles++)
    if (place->barriers & bit_of(roles))
      scheduler->sets[roles].at_barrier--;
  place->barriers = 0;
}

void barriers_settle(struct scheduler *scheduler) {
  for (unsigned roles = 1; roles < ROLE_SETS; roles++)
    if (scheduler->sets[roles].at_barrier)
      settle(scheduler, roles);

  const struct role_set *everyone = job_everyone(scheduler);
  if (everyone->in_state[PLACE_FINISHING] + everyone->in_state[PLACE_ABANDONED] < everyone->size)
    return;
  const struct place *lost = find_absent(scheduler, ROLE_SETS - 1, PLACE_ABANDONED);
  job_end(scheduler, CTL__DISMISSAL__CAUSE__FINISHED,
          lost && !lost->member.departed ? report_loss(scheduler, lost, &thread_error) : PSLITE_OK);
}
