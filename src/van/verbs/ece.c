#include "van/verbs/ece.h"

#include <errno.h>

static bool query(const struct rdma_link *link, struct vendor_options *ours) {
  const struct rdma_endpoint *endpoint = link->endpoint;
  *ours = (struct vendor_options){0};
  return endpoint->verbs->query_ece && endpoint->cm->set_local_ece &&
         endpoint->verbs->query_ece(link->pair, ours) == 0 && ours->vendor;
}

pslite_status rdma_ece_offer(const struct rdma_link *link, struct error *error) {
  struct vendor_options ours;
  if (query(link, &ours) && link->endpoint->cm->set_local_ece(link->id, &ours))
    return FAIL_ERRNO(error, errno, "rdma_set_local_ece failed");
  return PSLITE_OK;
}

pslite_status rdma_ece_adopt(const struct rdma_link *link, struct error *error) {
  struct vendor_options ours;
  struct vendor_options theirs = {0};
  if (!query(link, &ours))
    return PSLITE_OK;
  if (link->endpoint->cm->get_remote_ece(link->id, &theirs))
    return FAIL_ERRNO(error, errno, "rdma_get_remote_ece failed");
  ours.options = theirs.vendor == ours.vendor ? theirs.options : 0;
  int number = link->endpoint->verbs->set_ece(link->pair, &ours);
  return number && number != EOPNOTSUPP ? FAIL_ERRNO(error, number, "ibv_set_ece failed")
                                        : PSLITE_OK;
}
