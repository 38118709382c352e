#include "van/fabric/queues.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <stdlib.h>

/* FI_OPT_CUDA_API_PERMITTED and FI_OPT_SHARED_MEMORY_PERMITTED, which older headers lack. */
#define MAY_CALL_CUDA 10
#define MAY_SHARE_MEMORY 11

#define DESCRIPTORS 24 /* that a provider may open for one endpoint */

#define RXM_BUFFER_SIZE (17 * KIB)
#define RXM_BLOCK 1024
#define RXM_RECEIVES 4096

static int open_completions(struct fabric_queues *queues, const struct fabric_domain *domain,
                            size_t size, enum fi_wait_obj wait) {
  struct fi_cq_attr attributes = {.size = size, .format = FI_CQ_FORMAT_MSG, .wait_obj = wait};
  struct fid_cq *made = NULL;
  int result = fi_cq_open(domain->handle, &attributes, &made, NULL);
  if (!result && wait == FI_WAIT_FD &&
      (result = fi_control(&made->fid, FI_GETWAIT, &queues->wait_fd)))
    fi_close(&made->fid);
  if (result || wait != FI_WAIT_FD)
    queues->wait_fd = -1;
  queues->completions = result ? NULL : made;
  return result;
}

/* The provider copies the shared `info`, and the lock of the signal handlers guards it meanwhile.
 */
static int open_handle(struct fabric_queues *queues, const struct fabric_domain *domain,
                       size_t packets) {
  struct fi_info *info = domain->provider.info;
  size_t sends = info->tx_attr->size, receives = info->rx_attr->size;
  if (fabric_provider_is(info, "efa")) {
    info->tx_attr->size = min_size(sends, packets);
    info->rx_attr->size = min_size(receives, packets);
  }
  struct fid_ep *made = NULL;
  int result = fi_endpoint(domain->handle, info, &made, NULL);
  info->tx_attr->size = sends;
  info->rx_attr->size = receives;
  queues->handle = result ? NULL : made;
  return result;
}

/* pslite has its own van for shared memory, and only pslite may call the GPU's driver. A provider
 * that does not know an option does neither by itself, or is too old to be told. */
static void set_options(const struct fabric_queues *queues, struct fabric_domain *domain) {
  static const bool no = false;
  const struct fabric_provider *provider = &domain->provider;
  if (provider->library.api < FI_VERSION(1, 18))
    return;
  if (fabric_provider_is(provider->info, "efa"))
    (void)fi_setopt(&queues->handle->fid, FI_OPT_ENDPOINT, MAY_SHARE_MEMORY, &no, sizeof no);
  if (provider->info->caps & FI_HMEM) {
    int result = fi_setopt(&queues->handle->fid, FI_OPT_ENDPOINT, MAY_CALL_CUDA, &no, sizeof no);
    if (result && result != -FI_ENOPROTOOPT)
      atomic_store(&domain->refuses_cuda, true);
  }
}

/* Returns the name of the call that failed, or NULL. Without an event queue, EFA aborts the process
 * on any error that belongs to no operation. */
static const char *open_all(struct fabric_queues *queues, struct fabric_domain *domain,
                            size_t operations, size_t packets, int *result) {
  struct fid_av *addresses = NULL;
  struct fid_eq *events = NULL;
  if (open_completions(queues, domain, operations, FI_WAIT_FD) &&
      (*result = open_completions(queues, domain, operations, FI_WAIT_NONE)))
    return "fi_cq_open";
  if ((*result = fi_eq_open(domain->fabric, &(struct fi_eq_attr){0}, &events, NULL)))
    return "fi_eq_open";
  queues->events = events;
  if ((*result =
           fi_av_open(domain->handle, &(struct fi_av_attr){.type = FI_AV_TABLE}, &addresses, NULL)))
    return "fi_av_open";
  queues->addresses = addresses;
  if ((*result = open_handle(queues, domain, packets)))
    return "fi_endpoint";
  set_options(queues, domain);
  if ((*result = fi_ep_bind(queues->handle, &addresses->fid, 0)) ||
      (*result = fi_ep_bind(queues->handle, &events->fid, 0)) ||
      (*result = fi_ep_bind(queues->handle, &queues->completions->fid, FI_TRANSMIT | FI_RECV)))
    return "fi_ep_bind";
  if ((*result = fi_enable(queues->handle))) {
    /* ofi_rxm has freed its buffers by now, and closing the endpoint would free them again. */
    if (fabric_provider_has_rxm(domain->provider.info))
      queues->handle = NULL;
    return "fi_enable";
  }
  queues->name_size = sizeof queues->name;
  *result = fi_getname(&queues->handle->fid, queues->name, &queues->name_size);
  return *result ? "fi_getname" : NULL;
}

/* On verbs, ofi_rxm pins its buffers in blocks: one for its sends, and enough for its receives. It
 * does not survive a refusal well, so the van asks first. */
static pslite_status check_room(const struct fabric_domain *domain, struct error *error) {
  const char *given =
      getenv("FI_OFI_RXM_MSG_RX_SIZE"); // NOLINT(concurrency-mt-unsafe): as rxm does
  size_t receives = given ? strtoul(given, NULL, 0) : 0;
  size_t blocks = 1 + (receives ? (receives - 1) / RXM_BLOCK + 1 : RXM_RECEIVES / RXM_BLOCK);
  size_t needed = blocks * RXM_BLOCK * RXM_BUFFER_SIZE;
  if (!fabric_provider_is(domain->provider.info, "verbs") ||
      memory_pin_room(domain->memory) >= needed)
    return PSLITE_OK;
  char limit[512];
  memory_describe_limit(limit, sizeof limit);
  return FAIL(error, PSLITE_SYSTEM, "%s needs to pin %s for its own buffers: %s.\n  %s",
              domain->name, size_text(needed).text, limit, memory_limit_fix());
}

pslite_status fabric_queues_open(struct fabric_queues *queues, struct fabric_domain *domain,
                                 size_t operations, size_t packets, struct error *error) {
  *queues = (struct fabric_queues){.wait_fd = -1};
  pslite_status status = net_reserve_descriptors(DESCRIPTORS, "the fabric van", error);
  if (status == PSLITE_OK)
    status = check_room(domain, error);
  if (status != PSLITE_OK)
    return status;
  struct signal_handlers handlers;
  int result = 0;
  fabric_save_handlers(&handlers);
  const char *failed = open_all(queues, domain, operations, packets, &result);
  fabric_restore_handlers(&domain->provider.library, &handlers);
  if (!failed) {
    status = fabric_tcp_sockets_find(&queues->sockets, &domain->provider, queues->wait_fd,
                                     queues->name, queues->name_size, error);
    if (status != PSLITE_OK)
      fabric_queues_close(queues);
    return status;
  }
  fabric_queues_close(queues);
  status = fabric_domain_failed(domain, failed, result, error);
  if (result == -FI_EINVAL && fabric_provider_is(domain->provider.info, "verbs"))
    error_set(error,
              "%s.\n  The provider sizes its queues for 1024 peers, which may be more than the "
              "device allows. Set FI_UNIVERSE_SIZE to the number of this node's peers.",
              error->text);
  return status;
}

void fabric_queues_close(struct fabric_queues *queues) {
  /* A leak is better than a crash. */
  if (!fabric_tcp_sockets_end(&queues->sockets, queues->completions))
    *queues = (struct fabric_queues){0};
  if (queues->handle)
    fi_close(&queues->handle->fid);
  if (queues->addresses)
    fi_close(&queues->addresses->fid);
  if (queues->completions)
    fi_close(&queues->completions->fid);
  if (queues->events)
    fi_close(&queues->events->fid);
  *queues = (struct fabric_queues){.wait_fd = -1};
}
