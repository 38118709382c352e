/* The mock's exported functions, its fabric and domain, and the registration of memory. */
#include "van/fabric/mock/internal.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wmissing-prototypes"

#define REQUIRED_MODES (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
#define DMABUF (UINT64_C(1) << 40)

struct efa_mock efa_mock;
pthread_mutex_t mock_lock = PTHREAD_MUTEX_INITIALIZER;
static size_t pinned;

void require(bool holds, const char *rule) {
  if (holds)
    return;
  fprintf(stderr, "the mock of EFA aborts, because this does not hold: %s\n", rule);
  abort();
}

bool is_failing(const char *call) {
  const char *failing = efa_mock.failing_call;
  return failing && strcmp(failing, call) == 0;
}

int charge(size_t size) {
  struct rlimit limit;
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (efa_mock.enforces_memlock && pinned + size > limit.rlim_cur)
    return limit.rlim_cur ? -FI_ENOMEM : -FI_EPERM;
  pinned += size;
  return 0;
}

void discharge(size_t size) {
  pinned -= size;
}

static void on_signal(int number) {
  _exit(1);
}

void install_handlers(void) {
  signal(SIGINT, on_signal);
  signal(SIGTERM, on_signal);
}

/* As libinfinipath does, which Debian's libfabric links. */
__attribute__((constructor)) static void on_load(void) {
  install_handlers();
}

/* ---- What the provider has from rdma-core ---- */

EXPORT int ibv_is_fork_initialized(void) {
  return efa_mock.has_old_kernel ? 0 : 2;
}

EXPORT void **ibv_get_device_list(int *count) {
  void **list = (void **)calloc(2, sizeof *list);
  list[0] = &efa_mock;
  return list;
}

EXPORT void ibv_free_device_list(void **list) {
  free((void *)list);
}

EXPORT void *ibv_open_device(void *device) {
  return device;
}

EXPORT int ibv_close_device(void *context) {
  return 0;
}

EXPORT int efadv_query_device(void *context, char *attributes, uint32_t size) {
  require(size >= 32, "struct efadv_device_attr has 32 bytes");
  memcpy(attributes + 24, &(uint32_t){!efa_mock.lacks_read}, sizeof(uint32_t));
  return 0;
}

/* ---- Memory ---- */

static int close_region(struct fid *fid) {
  struct mock_region *region = (struct mock_region *)fid;
  pthread_mutex_lock(&mock_lock);
  require(!region->users, "no transfer uses a region that is closed");
  list_remove(&region->entry);
  discharge(region->charge);
  pthread_mutex_unlock(&mock_lock);
  free(region);
  return 0;
}

/* Where the mock of the CUDA driver keeps the bytes of a GPU's address, or NULL. */
static char *gpu_backing(const void *address) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void *symbol = driver ? dlsym(driver, "cuda_mock_backing") : NULL;
  void *(*backing)(const void *) = NULL;
  memcpy((void *)&backing, (const void *)&symbol, sizeof symbol);
  return backing ? backing(address) : NULL;
}

static int describe_region(struct mock_region *region, const struct fi_mr_attr *attributes,
                           uint64_t flags) {
  if (flags & ~(region->domain->api >= FI_VERSION(1, 20) ? DMABUF : 0))
    return -FI_EBADFLAGS;
  if (flags & DMABUF) {
    const struct {
      int fd;
      uint64_t offset;
      size_t size;
      char *base;
    } *range = (const void *)attributes->mr_iov;
    region->address = range->base + range->offset;
    region->size = range->size;
  } else {
    region->address = attributes->mr_iov->iov_base;
    region->size = attributes->mr_iov->iov_len;
  }
  region->backing = gpu_backing(region->address);
  require(!region->backing == (attributes->iface == FI_HMEM_SYSTEM),
          "`iface` tells GPU memory from host memory");
  if (!region->backing) {
    size_t page = (size_t)getpagesize();
    region->backing = region->address;
    region->charge = round_up((uintptr_t)region->address % page + region->size, page);
    return 0;
  }
  if (!(region->domain->capabilities & FI_HMEM))
    return -FI_ENOSYS;
  if (flags & DMABUF && efa_mock.lacks_dmabuf)
    return -FI_EOPNOTSUPP;
  ++*(flags & DMABUF ? &efa_mock.dmabuf_registrations : &efa_mock.gpu_registrations);
  return 0;
}

static int register_region(struct fid *fid, const struct fi_mr_attr *attributes, uint64_t flags,
                           struct fid_mr **registered) {
  static struct fi_ops ops = {.size = sizeof ops, .close = close_region};
  static uint32_t last_key;
  struct mock_region *region = calloc(1, sizeof *region);
  region->base.fid.ops = &ops;
  region->base.mem_desc = region;
  region->domain = (struct domain *)fid;
  region->access = attributes->access;
  int result = is_failing("fi_mr_regattr") ? -FI_EIO : describe_region(region, attributes, flags);
  pthread_mutex_lock(&mock_lock);
  if (!result && !(result = charge(region->charge))) {
    region->base.key = ++last_key;
    list_append(&region->domain->regions, &region->entry);
    *registered = &region->base;
  }
  pthread_mutex_unlock(&mock_lock);
  if (result)
    free(region);
  return result;
}

/* ---- The fabric and the domain ---- */

static int close_plain(struct fid *fid) {
  free(fid);
  return 0;
}

static struct fi_ops plain_ops = {.size = sizeof plain_ops, .close = close_plain};

static int close_domain(struct fid *fid) {
  struct domain *domain = (struct domain *)fid;
  require(list_empty(&domain->regions) && !domain->children, "a domain is closed last");
  return close_plain(fid);
}

static void abort_on_fork(void) {
  require(false, "the kernel copies pinned pages on fork, or FI_EFA_FORK_SAFE is set");
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **opened,
                       void *context) {
  static struct fi_ops ops = {.size = sizeof ops, .close = close_domain};
  static struct fi_ops_mr regions = {.size = sizeof regions, .regattr = register_region};
  static struct fi_ops_domain children = {.size = sizeof children,
                                          .av_open = open_addresses,
                                          .cq_open = open_completions,
                                          .endpoint = open_endpoint};
  if (is_failing("fi_domain"))
    return -FI_EIO;
  if (efa_mock.has_old_kernel && !getenv("FI_EFA_FORK_SAFE"))
    pthread_atfork(abort_on_fork, NULL, NULL);
  struct domain *domain = malloc(sizeof *domain);
  *domain = (struct domain){.base = {.fid.ops = &ops, .ops = &children, .mr = &regions},
                            .api = fabric->api_version,
                            .capabilities = info->caps};
  list_init(&domain->regions);
  efa_mock.opened_devices |= 1U << (info->domain_attr->name[strlen("mock_efa")] - '0');
  *opened = &domain->base;
  return 0;
}

static ssize_t read_event(struct fid_eq *queue, uint32_t *event, void *entry, size_t size,
                          uint64_t flags) {
  return ((struct event_queue *)queue)->errors ? -FI_EAVAIL : -FI_EAGAIN;
}

static ssize_t read_event_error(struct fid_eq *queue, struct fi_eq_err_entry *entry,
                                uint64_t flags) {
  ((struct event_queue *)queue)->errors--;
  *entry = (struct fi_eq_err_entry){.err = FI_EHOSTUNREACH};
  return sizeof *entry;
}

static int open_events(struct fid_fabric *fabric, struct fi_eq_attr *attributes,
                       struct fid_eq **opened, void *context) {
  static struct fi_ops_eq ops = {
      .size = sizeof ops, .read = read_event, .readerr = read_event_error};
  if (is_failing("fi_eq_open"))
    return -FI_EIO;
  struct event_queue *queue = calloc(1, sizeof *queue);
  queue->base = (struct fid_eq){.fid = {.fclass = FI_CLASS_EQ, .ops = &plain_ops}, .ops = &ops};
  *opened = &queue->base;
  return 0;
}

EXPORT int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
  static struct fi_ops_fabric ops = {
      .size = sizeof ops, .domain = open_domain, .eq_open = open_events};
  require(strcmp(attr->name, "efa") == 0, "the program takes the fabric efa, not efa-direct");
  if (is_failing("fi_fabric"))
    return -FI_EIO;
  *fabric = malloc(sizeof **fabric);
  **fabric =
      (struct fid_fabric){.fid.ops = &plain_ops, .ops = &ops, .api_version = attr->api_version};
  return 0;
}

/* ---- Discovery ---- */

EXPORT uint32_t fi_version(void) {
  return efa_mock.version ? efa_mock.version : FI_VERSION(2, 4);
}

EXPORT const char *fi_strerror(int errnum) {
  return "an error of the mock";
}

struct offer {
  struct fi_info info;
  struct fi_tx_attr sending;
  struct fi_rx_attr receiving;
  struct fi_ep_attr endpoint;
  struct fi_domain_attr domain;
  struct fi_fabric_attr fabric;
  char name[32];
};

static void prepend_offer(struct fi_info **list, const char *fabric, unsigned device, uint32_t api,
                          const struct fi_info *hints) {
  struct offer *offer = malloc(sizeof *offer);
  int optional = hints ? hints->domain_attr->mr_mode & FI_MR_LOCAL : 0;
  uint64_t capabilities = hints ? hints->caps : FI_MSG | FI_RMA;
  *offer = (struct offer){
      .info = {.next = *list,
               .caps = capabilities,
               .addr_format = FI_ADDR_EFA,
               .tx_attr = &offer->sending,
               .rx_attr = &offer->receiving,
               .ep_attr = &offer->endpoint,
               .domain_attr = &offer->domain,
               .fabric_attr = &offer->fabric},
      .sending.size = 4096,
      .receiving.size = 8192,
      .endpoint = {.type = FI_EP_RDM, .max_msg_size = GIB},
      .domain = {.name = offer->name,
                 .mr_mode = REQUIRED_MODES | optional | (capabilities & FI_HMEM ? FI_MR_HMEM : 0),
                 .mr_key_size = 4,
                 .mr_cnt = 262144},
      .fabric = {.name = (char *)fabric, .prov_name = (char *)"efa", .api_version = api}};
  snprintf(offer->name, sizeof offer->name, "mock_efa%u-rdm", device);
  *list = &offer->info;
}

static void check_environment(void) {
  const char *reading = getenv("FI_EFA_USE_DEVICE_RDMA"), *devices = getenv("FI_EFA_IFACE"),
             *credits = getenv("FI_EFA_TX_MIN_CREDITS");
  require(!getenv("FI_EFA_MTU_SIZE"), "FI_EFA_MTU_SIZE is not set");
  require(!devices || devices[0], "FI_EFA_IFACE is not empty");
  require(!credits || strtol(credits, NULL, 0) > 0, "FI_EFA_TX_MIN_CREDITS is positive");
  require(!reading || strcmp(reading, "0") == 0 ||
              (strcmp(reading, "1") == 0 && !efa_mock.lacks_read),
          "FI_EFA_USE_DEVICE_RDMA is 0, or is 1 on a device with READ");
  require(!efa_mock.has_old_kernel || !getenv("FI_EFA_FORK_SAFE") ||
              !getenv("FI_EFA_USE_HUGE_PAGE"),
          "huge pages are not asked for together with support for fork");
}

EXPORT int get_info(uint32_t api, const char *node, const char *service, uint64_t flags,
                    const struct fi_info *hints, struct fi_info **list) {
  check_environment();
  require(api >= FI_VERSION(1, 18) || api == fi_version(), "the program asks for version 1.18");
  const char *provider = getenv("FI_PROVIDER");
  *list = NULL;
  if (api > fi_version())
    return -FI_ENOSYS;
  if (is_failing("fi_getinfo"))
    return -FI_EIO;
  if (provider && strcmp(provider, "efa") != 0)
    return -FI_ENODATA;
  if (hints && ((hints->domain_attr->mr_mode & REQUIRED_MODES) != REQUIRED_MODES ||
                (hints->caps & FI_HMEM &&
                 (!efa_mock.has_cuda || !(hints->domain_attr->mr_mode & FI_MR_HMEM)))))
    return -FI_ENODATA;
  for (unsigned device = efa_mock.more_devices + 1; device-- > 0;)
    prepend_offer(list, "efa", device, api, hints);
  for (unsigned device = efa_mock.more_devices + 1; device-- > 0;)
    prepend_offer(list, "efa-direct", device, api, hints);
  return 0;
}
__asm__(".symver get_info, fi_getinfo@FABRIC_1.3");

/* The default version would read past the end of the hints. */
EXPORT void get_newest_info(void) {
  require(false, "fi_getinfo is loaded with the version of the program's structs");
}
__asm__(".symver get_newest_info, fi_getinfo@@FABRIC_1.8");

EXPORT void fi_freeinfo(struct fi_info *info) {
  for (struct fi_info *next; info; info = next) {
    next = info->next;
    free(info);
  }
}
