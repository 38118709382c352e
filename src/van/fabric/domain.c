#include "van/fabric/domain.h"

#include "base/file.h"
#include "van/fabric/aborts.h"

#include <errno.h>
#include <rdma/fi_errno.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

/* FI_MR_DMABUF and its struct, which the headers have from version 1.20. */
#define REGISTER_DMABUF (UINT64_C(1) << 40)
struct dmabuf_range {
  int fd;
  uint64_t offset;
  size_t size;
  char *base;
};

/* The verbs provider keeps a closed registration in a cache, pinned and open to peers, unless it
 * gets this flag of its own (OFI_MR_NOCACHE). */
#define VERBS_UNCACHED (UINT64_C(1) << 60)

/* The most that a provider is thought to pin at once for its own queues. */
#define PROVIDER_QUEUES (32 * MIB)

/* A later library reads fields that the headers may not have. */
union registration_request {
  char zeros[256];
  struct fi_mr_attr attributes;
};

pslite_status fabric_domain_failed(const struct fabric_domain *domain, const char *call, int result,
                                   struct error *error) {
  char where[256];
  snprintf(where, sizeof where, "%s on %s", call, domain->name);
  int number = abs(result);
  if (domain->memory && (number == ENOMEM || number == EPERM))
    memory_explain_refusal(domain->memory, domain->memory_domain, where, PROVIDER_QUEUES, number,
                           error->text, sizeof error->text);
  else if (number < FI_ERRNO_OFFSET)
    error_set_errno(error, number, "%s failed", where);
  else
    error_set(error, "%s failed: %s", where,
              fabric_error_text(&domain->provider.library, number).text);
  return PSLITE_SYSTEM;
}

/* Where the provider lets the van choose a key, the key is too long and random to be guessed. */
static uint64_t choose_key(const struct fi_info *info) {
  uint64_t key;
  randombytes_buf(&key, sizeof key);
  size_t size = info->domain_attr->mr_key_size;
  return size && size < sizeof key ? key >> 8 * (sizeof key - size) : key >> 1;
}

/* Returns 0 or an errno. A provider that is not told of GPU memory would touch it as host memory.
 */
static int describe_memory(const struct fabric_domain *domain, const void *address,
                           struct fi_mr_attr *attributes) {
  struct device_buffer buffer;
  struct error ignored;
  if (device_locate(address, 1, &buffer, &ignored) != PSLITE_OK)
    return EFAULT;
  if (buffer.kind == DEVICE_NONE)
    return 0;
  bool is_cuda = strcmp(device_terms()->platform, "CUDA") == 0;
  if (!(domain->provider.info->caps & FI_HMEM) || (is_cuda && atomic_load(&domain->refuses_cuda)))
    return EOPNOTSUPP;
  attributes->iface = is_cuda ? FI_HMEM_CUDA : FI_HMEM_ROCR;
  attributes->device.cuda = buffer.device; /* the member for ROCr is the same int */
  return 0;
}

static int register_range(const struct fabric_domain *domain, const void *address,
                          const void *range, unsigned traits, uint64_t flags, void **registration) {
  const struct fi_info *info = domain->provider.info;
  union registration_request request = {{0}};
  struct fi_mr_attr *attributes = &request.attributes;
  attributes->mr_iov = range;
  attributes->iov_count = 1;
  attributes->requested_key = choose_key(info);
  if (traits & REGION_PRIVATE)
    attributes->access = FI_SEND | FI_RECV;
  else
    attributes->access = FI_SEND | FI_REMOTE_READ | (traits & REGION_WRITABLE ? FI_READ : 0);
  int number = describe_memory(domain, address, attributes);
  if (number)
    return number;
  struct fid_mr *made = NULL;
  number = -fi_mr_regattr(domain->handle, attributes,
                          flags | (fabric_provider_is(info, "verbs") ? VERBS_UNCACHED : 0), &made);
  *registration = made;
  return number >= 0 && number < FI_ERRNO_OFFSET ? number : EIO;
}

static int pin(void *context, void *address, size_t size, unsigned traits, void **registration) {
  return register_range(context, address, &(struct iovec){address, size}, traits, 0, registration);
}

static int pin_dmabuf(void *context, int fd, uint64_t offset, void *address, size_t size,
                      void **registration) {
  struct dmabuf_range range = {fd, offset, size, (char *)address - offset};
  return register_range(context, address, &range, REGION_WRITABLE, REGISTER_DMABUF, registration);
}

static void unpin(void *context, void *registration) {
  (void)context;
  fi_close(&((struct fid_mr *)registration)->fid);
}

static pslite_status attach(struct fabric_domain *domain, struct memory *memory,
                            struct error *error) {
  snprintf(domain->registration_call, sizeof domain->registration_call, "fi_mr_regattr on %s",
           domain->name);
  snprintf(domain->dmabuf_call, sizeof domain->dmabuf_call, "fi_mr_regattr (dma-buf) on %s",
           domain->name);
  const struct fabric_provider *provider = &domain->provider;
  struct short_text node =
      file_first_line("/sys/class/infiniband/%s/device/numa_node", provider->device);
  bool has_dmabuf = provider->library.api >= FI_VERSION(1, 20);
  struct registrar registrar = {.context = domain,
                                .adapter = provider->device,
                                .call = domain->registration_call,
                                .max_count = provider->info->domain_attr->mr_cnt,
                                .numa_node = node.text[0] ? (int)strtol(node.text, NULL, 10) : -1,
                                .takes_whole_pages =
                                    fabric_provider_has_rdma_device(provider->info) &&
                                    !fabric_kernel_copies_on_fork(&provider->library),
                                .pin = pin,
                                .unpin = unpin,
                                .pin_dmabuf = has_dmabuf ? pin_dmabuf : NULL,
                                .dmabuf_call = domain->dmabuf_call};
  pslite_status status = memory_attach(memory, &registrar, &domain->memory_domain, error);
  if (status == PSLITE_OK)
    domain->memory = memory;
  return status;
}

pslite_status fabric_domain_open(struct fabric_domain *domain, const struct van_config *config,
                                 struct error *error) {
  pslite_status status = fabric_provider_choose(&domain->provider, config, error);
  if (status != PSLITE_OK)
    return status;
  if (sodium_init() < 0)
    return FAIL(error, PSLITE_SYSTEM, "libsodium cannot start");
  struct fi_info *info = domain->provider.info;
  domain->max_receives = info->rx_attr->size;
  snprintf(domain->name, sizeof domain->name, "%s (%s)", info->domain_attr->name,
           info->fabric_attr->prov_name);
  struct signal_handlers handlers;
  fabric_save_handlers(&handlers);
  int result = domain->provider.library.fabric(info->fabric_attr, &domain->fabric, NULL);
  if (result)
    domain->fabric = NULL;
  else if ((result = fi_domain(domain->fabric, info, &domain->handle, NULL)))
    domain->handle = NULL;
  fabric_restore_handlers(&domain->provider.library, &handlers);
  if (result)
    return fabric_domain_failed(domain, domain->fabric ? "fi_domain" : "fi_fabric", result, error);
  return attach(domain, config->memory, error);
}

void fabric_domain_close(struct fabric_domain *domain) {
  if (domain->memory)
    memory_detach(domain->memory, domain->memory_domain);
  if (domain->handle)
    fi_close(&domain->handle->fid);
  if (domain->fabric)
    fi_close(&domain->fabric->fid);
  fabric_provider_release(&domain->provider);
}
