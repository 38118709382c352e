/* The device that a node has opened through libfabric, and the registration of memory with it. All
 * endpoints of the node share it. Any thread may call. */
#ifndef PSLITE_VAN_FABRIC_DOMAIN_H
#define PSLITE_VAN_FABRIC_DOMAIN_H

#include "van/fabric/provider.h"

#include <rdma/fi_domain.h>

struct fabric_domain {
  struct fabric_provider provider;
  struct fid_fabric *fabric;
  struct fid_domain *handle;
  struct memory *memory; /* NULL until the domain is attached to it */
  unsigned memory_domain;
  size_t max_receives; /* that one endpoint can have posted */
  /* The provider could move CUDA memory only by calling CUDA itself. */
  atomic_bool refuses_cuda;
  char name[128]; /* for messages, as in "rdmap0s6-rdm (efa)" */
  char registration_call[160], dmabuf_call[160];
};

/* `domain` must be zeroed. Call fabric_domain_close afterwards, even after a failure. */
pslite_status fabric_domain_open(struct fabric_domain *domain, const struct van_config *config,
                                 struct error *error);
void fabric_domain_close(struct fabric_domain *domain);

/* Explains that `call` has returned `result`. If the memlock limit may be the cause, the message
 * has the limit and its fix. Returns PSLITE_SYSTEM. */
pslite_status fabric_domain_failed(const struct fabric_domain *domain, const char *call, int result,
                                   struct error *error);

static inline struct fid_mr *fabric_registration(const struct fabric_domain *domain,
                                                 const struct region *region) {
  return region_registration(region, domain->memory_domain);
}

#endif
