#include "collective/membership.h"

#include "base/error.h"

struct survey roster_survey(pslite_node *node) {
  struct survey survey = {.lost = -1, .finished = -1};
  for (int rank = pslite_count(node, PSLITE_WORKER) - 1; rank >= 0; rank--) {
    pslite_peer_info peer = {.struct_size = sizeof peer};
    if (pslite_get_peer(node, PSLITE_WORKER, rank, &peer) != PSLITE_OK)
      continue;
    survey.epoch += peer.incarnation;
    if (peer.state == PSLITE_PEER_STATE_LOST)
      survey.lost = rank;
    if (peer.state == PSLITE_PEER_STATE_FINISHED)
      survey.finished = rank;
  }
  return survey;
}

void roster_init(struct roster *roster, pslite_node *node) {
  roster->node = node;
  roster->worker_count = pslite_count(node, PSLITE_WORKER);
  atomic_init(&roster->sound_epoch, -1);
  pthread_mutex_init(&roster->lock, NULL);
}

void roster_destroy(struct roster *roster) {
  pthread_mutex_destroy(&roster->lock);
}

void roster_hear(struct roster *roster) {
  pthread_mutex_lock(&roster->lock);
  atomic_store(&roster->sound_epoch, -1);
  pthread_mutex_unlock(&roster->lock);
}

pslite_status membership_refuse_old_group(struct error *error) {
  return FAIL(error, PSLITE_PEER_LOST,
              "a worker was lost and has been replaced. Meet it at a "
              "barrier, and then open a new group on every worker");
}

static pslite_status check_afresh(struct roster *roster, uint64_t epoch, struct error *error) {
  struct survey survey = roster_survey(roster->node);
  if (survey.finished >= 0)
    return FAIL(error, PSLITE_FINISHED,
                "worker %d has called pslite_finish, and takes no part. Every worker must make the "
                "same calls on its group",
                survey.finished);
  /* The group knows of a replacement that this server has yet to hear of. */
  if (survey.epoch < epoch)
    return PSLITE_OK;
  if (survey.lost >= 0)
    return FAIL(error, PSLITE_PEER_LOST, "worker %d was lost, and every worker must take part",
                survey.lost);
  if (survey.epoch != epoch)
    return membership_refuse_old_group(error);
  atomic_store(&roster->sound_epoch, (int64_t)survey.epoch);
  return PSLITE_OK;
}

pslite_status roster_check(struct roster *roster, uint64_t epoch, struct error *error) {
  if (LIKELY(atomic_load(&roster->sound_epoch) == (int64_t)epoch))
    return PSLITE_OK;
  pthread_mutex_lock(&roster->lock);
  pslite_status status = check_afresh(roster, epoch, error);
  pthread_mutex_unlock(&roster->lock);
  return status;
}
