#include "collective/membership.h"

pslite_status membership_check(pslite_node *node, uint64_t epoch, struct error *error) {
  if (LIKELY(cluster_has_all_workers(node->cluster, epoch)))
    return PSLITE_OK;
  struct worker_summary workers = cluster_summarize_workers(node->cluster);
  if (workers.finished >= 0)
    return FAIL(error, PSLITE_FINISHED,
                "worker %d has called pslite_finish, and takes no part. Every worker must make the "
                "same calls on its group",
                workers.finished);
  /* The group knows of a replacement that this server has not been told of yet. */
  if (workers.epoch < epoch)
    return PSLITE_OK;
  if (workers.lost >= 0)
    return FAIL(error, PSLITE_PEER_LOST, "worker %d was lost, and every worker must take part",
                workers.lost);
  return workers.epoch == epoch ? PSLITE_OK : membership_refuse_old_group(error);
}

pslite_status membership_check_worker(pslite_node *node, uint64_t epoch, int rank,
                                      struct error *error) {
  struct member worker = cluster_member(node->cluster, PSLITE_WORKER, rank);
  bool takes_part =
      !member_counts_as_gone(&worker) && !worker.has_finished && worker.joined_in <= epoch;
  return takes_part ? PSLITE_OK : membership_check(node, epoch, error);
}
