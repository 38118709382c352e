/* Chooses among the providers and devices that libfabric offers. */
#ifndef PSLITE_VAN_FABRIC_PROVIDER_H
#define PSLITE_VAN_FABRIC_PROVIDER_H

#include "van/fabric/library.h"
#include "van/van.h"

#include <string.h>

struct fabric_provider {
  struct fabric_library library;
  struct fi_info *offers; /* the list that holds `info` */
  struct fi_info *info;
  char device[64]; /* the RDMA device or the network interface of `info` */
};

/* Loads libfabric and chooses; it may block for a second. Call fabric_provider_release afterwards,
 * even after a failure. `provider` must be zeroed. */
pslite_status fabric_provider_choose(struct fabric_provider *provider,
                                     const struct van_config *config, struct error *error);
void fabric_provider_release(struct fabric_provider *provider);

/* Whether the core provider of `info` has that name, as "verbs" in "verbs;ofi_rxm". */
bool fabric_provider_is(const struct fi_info *info, const char *name);

static inline bool fabric_provider_has_rdma_device(const struct fi_info *info) {
  return fabric_provider_is(info, "efa") || fabric_provider_is(info, "verbs");
}

static inline bool fabric_provider_has_rxm(const struct fi_info *info) {
  return strstr(info->fabric_attr->prov_name, ";ofi_rxm") != NULL;
}

#endif
