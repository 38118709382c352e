/* The one RDMA device that a node uses: choosing it, opening it, and registering memory with it.
 * Read-only once open, so any thread may use it. */
#ifndef PSLITE_VAN_VERBS_DEVICE_H
#define PSLITE_VAN_VERBS_DEVICE_H

#include "base/error.h"
#include "van/van.h"
#include "van/verbs/library.h"
#include "van/verbs/provider.h"

#define MAX_INTERFACES 4
#define MAX_INLINE 216 /* keeps a work request within 256 bytes on mlx5 */

struct rdma_device {
  struct rdma_libraries libraries;
  /* The van opens its own context instead of using the one that librdmacm shares across the
   * process, so that it alone reads the asynchronous events. */
  struct ibv_context *context;
  struct ibv_pd *domain;
  unsigned memory_domain; /* the device's number in the node's memory; see region_registration */
  struct ibv_device_attr limits;
  const char *name;
  char registration_call[IBV_SYSFS_NAME_MAX + 16];
  char dmabuf_call[IBV_SYSFS_NAME_MAX + 32];
  struct rdma_provider provider;
  bool iwarp;
  bool shares_receives;      /* the links of an endpoint have one receive queue */
  bool has_relaxed_ordering; /* registrations ask for it */
  bool hides_from_children;  /* see fork.h */
  uint32_t max_message;      /* the port's limit */
  uint32_t max_inline;
  struct van_rail interfaces[MAX_INTERFACES]; /* the port's addresses, the preferred one first */
  unsigned interface_count;
};

/* Fills a zeroed struct, and proves that the device can pin a page and make a reliable connection's
 * queues. On success it is attached to the node's memory, where a region's registration is then a
 * struct ibv_mr; detach before closing. Close after a failure too. */
pslite_status rdma_device_open(struct rdma_device *device, const struct van_config *config,
                               struct error *error);
void rdma_device_close(struct rdma_device *device);

/* Lists the host's devices, and fails if there is none. Call it before any device is opened. Unless
 * `*list` is NULL the caller frees it, even after a failure. */
pslite_status rdma_device_list(const struct rdma_device *device, struct ibv_device ***list,
                               struct error *error);

/* Sets the message for a `call` that failed with `number` and would have pinned about `size` bytes.
 * Yields PSLITE_SYSTEM. */
pslite_status rdma_device_refused(const struct rdma_device *device, struct memory *memory,
                                  const char *call, size_t size, int number, struct error *error);

/* Makes a non-blocking channel for connection events. */
pslite_status rdma_device_open_channel(const struct rdma_device *device,
                                       struct rdma_event_channel **channel, struct error *error);
void rdma_device_close_channel(const struct rdma_device *device,
                               struct rdma_event_channel *channel);

/* Makes a reliable queue pair for SENDs and READs. Returns NULL and sets errno if it fails. The
 * provider may lower `attributes->cap.max_inline_data` instead of failing. */
struct ibv_qp *rdma_device_create_pair(const struct rdma_device *device,
                                       struct ibv_qp_init_attr *attributes);

/* Tries twice, because a pair that is not destroyed also keeps its queues and the protection
 * domain alive. Returns 0 or an errno value. */
int rdma_device_destroy_pair(const struct rdma_device *device, struct ibv_qp *pair);

pslite_status rdma_make_nonblocking(int fd, struct error *error);

/* ---- interface.c ---- */

/* The van's `find_rails`. */
pslite_status rdma_find_rails(const struct van_config *config, struct van_rail rails[VAN_MAX_RAILS],
                              unsigned *count, struct error *error);

/* Fills `name`, `max_message` and `interfaces` for `config->rail`. */
pslite_status rdma_interfaces_find(struct rdma_device *device, const struct van_config *config,
                                   struct error *error);

/* Chooses the two ends of a link to the listener at `peer`. */
pslite_status rdma_interfaces_route(const struct rdma_device *device,
                                    const struct van_address *peer, union ip_address *from,
                                    union ip_address *to, struct error *error);

#endif
