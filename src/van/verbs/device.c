/* Opening the device, finding out what it can do, and registering memory with it. */
#include "van/verbs/device.h"

#include "base/file.h"
#include "base/forking.h"
#include "van/verbs/fork.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct ibv_qp *rdma_device_create_pair(const struct rdma_device *device,
                                       struct ibv_qp_init_attr *attributes) {
  attributes->qp_type = IBV_QPT_RC;
  attributes->cap.max_send_sge = 1;
  attributes->cap.max_recv_sge = attributes->cap.max_recv_wr > 0;
  attributes->cap.max_inline_data = device->max_inline;
  if (!device->provider.needs_operations)
    return device->libraries.verbs.create_qp(device->domain, attributes);
#ifdef IBV_ACCESS_OPTIONAL_RANGE /* the headers are from rdma-core 28 or later */
  struct ibv_qp_init_attr_ex extended = {
      .qp_context = attributes->qp_context,
      .send_cq = attributes->send_cq,
      .recv_cq = attributes->recv_cq,
      .srq = attributes->srq,
      .cap = attributes->cap,
      .qp_type = attributes->qp_type,
      .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
      .pd = device->domain,
      .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_READ};
  return device->libraries.verbs.create_qp_ex(device->context, &extended);
#else
  errno = EOPNOTSUPP;
  return NULL;
#endif
}

int rdma_device_destroy_pair(const struct rdma_device *device, struct ibv_qp *pair) {
  return device->libraries.verbs.destroy_qp(pair) ? device->libraries.verbs.destroy_qp(pair) : 0;
}

pslite_status rdma_make_nonblocking(int fd, struct error *error) {
  int flags = fcntl(fd, F_GETFL);
  if (flags < 0 || fcntl(fd, F_SETFL, flags | O_NONBLOCK) < 0)
    return FAIL_ERRNO(error, errno, "can't make an RDMA event channel non-blocking");
  return PSLITE_OK;
}

pslite_status rdma_device_open_channel(const struct rdma_device *device,
                                       struct rdma_event_channel **channel, struct error *error) {
  *channel = device->libraries.cm.create_event_channel();
  if (!*channel) {
    int number = errno;
    error_set_errno(error, number, "rdma_create_event_channel failed");
    if (number == ENODEV || number == ENOENT || number == EACCES || number == EPERM)
      error_set(error,
                "%s.\n  It needs /dev/infiniband/rdma_cm: run `modprobe rdma_ucm`, and pass that "
                "device into a container.",
                error->text);
    return PSLITE_SYSTEM;
  }
  pslite_status status = rdma_make_nonblocking((*channel)->fd, error);
  if (status != PSLITE_OK) {
    device->libraries.cm.destroy_event_channel(*channel);
    *channel = NULL;
    return status;
  }
  forking_note((*channel)->fd);
  return PSLITE_OK;
}

void rdma_device_close_channel(const struct rdma_device *device,
                               struct rdma_event_channel *channel) {
  forking_forget(channel->fd);
  device->libraries.cm.destroy_event_channel(channel);
}

pslite_status rdma_device_refused(const struct rdma_device *device, struct memory *memory,
                                  const char *call, size_t size, int number, struct error *error) {
  char where[IBV_SYSFS_NAME_MAX + 64];
  char text[ERROR_CAPACITY];
  snprintf(where, sizeof where, "%s on %s", call, device->name);
  memory_explain_refusal(memory, device->memory_domain, where, size, number, text, sizeof text);
  return FAIL(error, PSLITE_SYSTEM, "%s", text);
}

static int access_for(const struct rdma_device *device, unsigned traits) {
  int access = traits & REGION_WRITABLE ? IBV_ACCESS_LOCAL_WRITE : 0;
  if (!(traits & REGION_PRIVATE)) {
    /* On iWARP the answer to a READ arrives as a remote write. */
    if (access && device->iwarp)
      access |= IBV_ACCESS_REMOTE_WRITE;
    access |= IBV_ACCESS_REMOTE_READ;
  }
  /* The van reads data only after its completion, which relaxed ordering does not pass. */
  return access | (device->has_relaxed_ordering ? ACCESS_RELAXED_ORDERING : 0);
}

static int pin(void *context, void *address, size_t size, unsigned traits, void **registration) {
  const struct rdma_device *device = context;
  int access = access_for(device, traits);
  const struct verbs_calls *verbs = &device->libraries.verbs;
  if (device->hides_from_children && ((uintptr_t)address | size) % (size_t)getpagesize())
    return EINVAL;
  errno = EIO;
  *registration =
      device->has_relaxed_ordering
          ? verbs->reg_mr_iova2(device->domain, address, size, (uintptr_t)address, (unsigned)access)
          : (verbs->reg_mr)(device->domain, address, size, access);
  return *registration ? 0 : errno;
}

/* Work requests then name the bytes by their addresses on the GPU. Those begin a page, as the
 * offset in the dma-buf does. */
static int pin_dmabuf(void *context, int fd, uint64_t offset, void *address, size_t size,
                      void **registration) {
  const struct rdma_device *device = context;
  errno = EIO;
  *registration = device->libraries.verbs.reg_dmabuf_mr(
      device->domain, offset, size, (uintptr_t)address, fd, access_for(device, REGION_WRITABLE));
  return *registration ? 0 : errno;
}

static void unpin(void *context, void *registration) {
  const struct rdma_device *device = context;
  device->libraries.verbs.dereg_mr(registration);
}

static int find_numa_node(const struct rdma_device *device) {
  struct short_text line =
      file_first_line("%s/device/numa_node", device->context->device->ibdev_path);
  return line.text[0] ? (int)strtol(line.text, NULL, 10) : -1;
}

static struct registrar make_registrar(struct rdma_device *device) {
  return (struct registrar){.context = device,
                            .adapter = device->name,
                            .call = device->registration_call,
                            .max_size = min_size(device->limits.max_mr_size, SSIZE_MAX),
                            .max_count = (size_t)device->limits.max_mr,
                            .numa_node = find_numa_node(device),
                            .takes_whole_pages = device->hides_from_children,
                            .pin = pin,
                            .unpin = unpin,
                            .pin_dmabuf = device->libraries.verbs.reg_dmabuf_mr ? pin_dmabuf : NULL,
                            .dmabuf_call = device->dmabuf_call};
}

static pslite_status open_context(struct rdma_device *device, struct ibv_device **list,
                                  struct error *error) {
  const struct verbs_calls *verbs = &device->libraries.verbs;
  while (*list && strcmp((*list)->name, device->name) != 0)
    list++;
  if (!*list)
    return FAIL(error, PSLITE_SYSTEM, "the RDMA device %s came or went while it was opened",
                device->name);
  device->context = verbs->open_device(*list);
  if (!device->context)
    return FAIL_ERRNO(error, errno, "ibv_open_device failed on %s", device->name);
  forking_note(device->context->cmd_fd);
  device->iwarp = (*list)->transport_type == IBV_TRANSPORT_IWARP;
  snprintf(device->registration_call, sizeof device->registration_call, "ibv_reg_mr on %s",
           device->name);
  snprintf(device->dmabuf_call, sizeof device->dmabuf_call, "ibv_reg_dmabuf_mr on %s",
           device->name);
  int number = verbs->query_device(device->context, &device->limits);
  if (number)
    return FAIL_ERRNO(error, number, "ibv_query_device failed on %s", device->name);
  device->domain = verbs->alloc_pd(device->context);
  if (!device->domain)
    return FAIL_ERRNO(error, errno, "ibv_alloc_pd failed on %s", device->name);
  return rdma_make_nonblocking(device->context->async_fd, error);
}

pslite_status rdma_device_list(const struct rdma_device *device, struct ibv_device ***listed,
                               struct error *error) {
  const struct verbs_calls *verbs = &device->libraries.verbs;
  struct ibv_device **list = *listed = verbs->get_device_list(NULL);
  if (!list && errno != ENOSYS)
    return FAIL_ERRNO(error, errno, "ibv_get_device_list failed");
  pslite_status status = PSLITE_OK;
  if (!list || !list[0])
    status = FAIL(error, PSLITE_UNAVAILABLE,
                  "this host has no RDMA device.\n  If it should, check `rdma link`, install "
                  "ibverbs-providers, and pass /dev/infiniband into a container.");
  if (status == PSLITE_OK)
    (void)rdma_fork_protect(verbs);
  return status;
}

static pslite_status open_chosen(struct rdma_device *device, const struct van_config *config,
                                 struct error *error) {
  struct ibv_device **list = NULL;
  pslite_status status = rdma_device_list(device, &list, error);
  if (status == PSLITE_OK)
    status = rdma_interfaces_find(device, config, error);
  if (status == PSLITE_OK)
    status = open_context(device, list, error);
  if (list)
    device->libraries.verbs.free_device_list(list);
  return status;
}

static pslite_status unsupported(const struct rdma_device *device, const char *feature,
                                 struct error *error) {
  return FAIL(error, PSLITE_SYSTEM,
              "the RDMA device %s has no %s, which pslite needs.\n  Choose another with "
              "PSLITE_RDMA_DEVICE, or another van with PSLITE_VAN.",
              device->name, feature);
}

static pslite_status probe_pinning(struct rdma_device *device, struct memory *memory,
                                   struct error *error) {
  size_t size = (size_t)sysconf(_SC_PAGESIZE);
  void *page = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED)
    return FAIL_ERRNO(error, errno, "can't map a page to try RDMA with");
  void *registration = NULL;
  int number = pin(device, page, size, REGION_WRITABLE | REGION_PRIVATE, &registration);
  if (!number)
    unpin(device, registration);
  munmap(page, size);
  return number ? rdma_device_refused(device, memory, "ibv_reg_mr", size, number, error)
                : PSLITE_OK;
}

/* No query tells how much a device can send inline. Most providers refuse too large a size, but hns
 * grants less. */
static struct ibv_qp *create_widest_pair(struct rdma_device *device, struct ibv_cq *queue) {
  static const uint32_t inline_sizes[] = {MAX_INLINE, 96, 48, 0};
  struct ibv_qp_init_attr attributes = {
      .send_cq = queue, .recv_cq = queue, .cap = {.max_send_wr = 1, .max_recv_wr = 1}};
  struct ibv_qp *pair = NULL;
  for (size_t i = 0; !pair && i < COUNT_OF(inline_sizes); i++) {
    device->max_inline = inline_sizes[i];
    pair = rdma_device_create_pair(device, &attributes);
  }
  device->max_inline = (uint32_t)min_size(device->max_inline, attributes.cap.max_inline_data);
  return pair;
}

/* No query tells whether a device has reliable connections. */
static pslite_status probe_queue_pair(struct rdma_device *device, struct memory *memory,
                                      struct error *error) {
  const struct verbs_calls *verbs = &device->libraries.verbs;
  struct ibv_cq *queue = verbs->create_cq(device->context, 2, NULL, NULL, 0);
  if (!queue)
    return rdma_device_refused(device, memory, "ibv_create_cq", 4 * KIB, errno, error);
  struct ibv_qp *pair = create_widest_pair(device, queue);
  if (!pair && device->provider.needs_operations) {
    device->provider.needs_operations = false;
    device->provider.costs.send_entry *= 2;
    pair = create_widest_pair(device, queue);
  }
  int number = errno;
  pslite_status status = PSLITE_OK;
  if (pair)
    (void)rdma_device_destroy_pair(device, pair);
  else if (number == EOPNOTSUPP || number == ENOSYS || number == EINVAL)
    status = unsupported(device, "reliable connections (ibv_create_qp refuses type RC)", error);
  else
    status = rdma_device_refused(device, memory, "ibv_create_qp", 4 * KIB, number, error);
  verbs->destroy_cq(queue);
  return status;
}

/* On iWARP a SEND that finds no slot ends the connection, and only a queue for each link lets the
 * sender count the slots. */
static void choose_features(struct rdma_device *device, const struct settings *settings) {
  const struct verbs_calls *verbs = &device->libraries.verbs;
  device->provider = rdma_provider_find(device->limits.vendor_id);
  device->shares_receives = settings->rdma_srq && device->limits.max_srq > 0 &&
                            device->limits.max_srq_wr > 0 && !device->provider.has_unsafe_srq &&
                            !device->iwarp;
  device->has_relaxed_ordering = settings->rdma_relaxed_ordering && verbs->reg_mr_iova2;
  device->hides_from_children = rdma_fork_protect(verbs);
}

pslite_status rdma_device_open(struct rdma_device *device, const struct van_config *config,
                               struct error *error) {
  pslite_status status = rdma_libraries_load(&device->libraries, error);
  if (status == PSLITE_OK)
    status = open_chosen(device, config, error);
  if (status != PSLITE_OK)
    return status;
  choose_features(device, config->settings);
  if (device->limits.max_qp_rd_atom < 1 || device->limits.max_qp_init_rd_atom < 1)
    return unsupported(device, "RDMA READ", error);
  /* Attaching raises the limit, which the probes need. */
  struct registrar registrar = make_registrar(device);
  status = memory_attach(config->memory, &registrar, &device->memory_domain, error);
  if (status != PSLITE_OK)
    return status;
  status = probe_pinning(device, config->memory, error);
  if (status == PSLITE_OK)
    status = probe_queue_pair(device, config->memory, error);
  if (status != PSLITE_OK)
    memory_detach(config->memory, device->memory_domain);
  return status;
}

void rdma_device_close(struct rdma_device *device) {
  if (device->domain)
    device->libraries.verbs.dealloc_pd(device->domain);
  if (device->context) {
    forking_forget(device->context->cmd_fd);
    device->libraries.verbs.close_device(device->context);
  }
  rdma_libraries_unload(&device->libraries);
}
