/* libibverbs and librdmacm, loaded at run time so that one binary runs on hosts without them. The
 * van makes every call through these two tables. A test wraps them by linking with
 * --wrap=rdma_libraries_load. */
#ifndef PSLITE_VAN_VERBS_LIBRARY_H
#define PSLITE_VAN_VERBS_LIBRARY_H

#include "base/error.h"

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

/* X(name) stands for ibv_name. */
#define VERBS_EXPORTED_CALLS(X)                                                                    \
  X(fork_init)                                                                                     \
  X(get_device_list)                                                                               \
  X(free_device_list)                                                                              \
  X(open_device)                                                                                   \
  X(close_device)                                                                                  \
  X(query_device)                                                                                  \
  X(query_port)                                                                                    \
  X(get_async_event)                                                                               \
  X(ack_async_event)                                                                               \
  X(alloc_pd)                                                                                      \
  X(dealloc_pd)                                                                                    \
  X(reg_mr)                                                                                        \
  X(dereg_mr)                                                                                      \
  X(create_comp_channel)                                                                           \
  X(destroy_comp_channel)                                                                          \
  X(create_cq)                                                                                     \
  X(resize_cq)                                                                                     \
  X(destroy_cq)                                                                                    \
  X(get_cq_event)                                                                                  \
  X(ack_cq_events)                                                                                 \
  X(create_srq)                                                                                    \
  X(destroy_srq)                                                                                   \
  X(create_qp)                                                                                     \
  X(modify_qp)                                                                                     \
  X(destroy_qp)                                                                                    \
  X(wc_status_str)                                                                                 \
  X(event_type_str)

/* These are defined in the header, and call the device's provider directly. */
#define VERBS_DATA_CALLS(X) X(post_send) X(post_recv) X(post_srq_recv) X(poll_cq) X(req_notify_cq)
#define VERBS_INLINE_CALLS(X) VERBS_DATA_CALLS(X) X(create_qp_ex)

/* X(name) stands for rdma_name. */
#define CM_CALLS(X)                                                                                \
  X(create_event_channel)                                                                          \
  X(destroy_event_channel)                                                                         \
  X(create_id)                                                                                     \
  X(destroy_id)                                                                                    \
  X(set_option)                                                                                    \
  X(bind_addr)                                                                                     \
  X(listen)                                                                                        \
  X(resolve_addr)                                                                                  \
  X(resolve_route)                                                                                 \
  X(init_qp_attr)                                                                                  \
  X(connect)                                                                                       \
  X(establish)                                                                                     \
  X(accept)                                                                                        \
  X(reject)                                                                                        \
  X(disconnect)                                                                                    \
  X(get_cm_event)                                                                                  \
  X(ack_cm_event)

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name being declared
#define VERBS_FIELD(name) __typeof__(ibv_##name) *name;
#define CM_FIELD(name) __typeof__(rdma_##name) *name;
// NOLINTEND(bugprone-macro-parentheses)

/* These are IBV_ACCESS_RELAXED_ORDERING and struct ibv_ece, which older headers lack. */
#define ACCESS_RELAXED_ORDERING (1 << 20)
struct vendor_options {
  uint32_t vendor;
  uint32_t options;
  uint32_t unused;
};

struct verbs_calls {
  VERBS_EXPORTED_CALLS(VERBS_FIELD)
  VERBS_INLINE_CALLS(VERBS_FIELD)
  int (*is_fork_initialized)(void); /* 0 if not; NULL before rdma-core 35 */
  /* NULL before rdma-core 34, whose header lacks it too. */
  struct ibv_mr *(*reg_dmabuf_mr)(struct ibv_pd *domain, uint64_t offset, size_t size,
                                  uint64_t address, int fd, int access);
  /* NULL before rdma-core 28. It drops the optional flags that the kernel lacks. */
  struct ibv_mr *(*reg_mr_iova2)(struct ibv_pd *domain, void *address, size_t size,
                                 uint64_t remote_address, unsigned access);
  /* Both are NULL before rdma-core 31. */
  int (*query_ece)(struct ibv_qp *pair, struct vendor_options *options);
  int (*set_ece)(struct ibv_qp *pair, struct vendor_options *options);
};

struct cm_calls {
  CM_CALLS(CM_FIELD)
  /* Both are NULL before rdma-core 31. */
  int (*set_local_ece)(struct rdma_cm_id *id, struct vendor_options *options);
  int (*get_remote_ece)(struct rdma_cm_id *id, struct vendor_options *options);
};

struct rdma_libraries {
  struct verbs_calls verbs;
  struct cm_calls cm;
  void *verbs_handle;
  void *cm_handle;
};

/* Fills a zeroed struct. PSLITE_UNAVAILABLE if a library is missing. Unload after a failure too. */
pslite_status rdma_libraries_load(struct rdma_libraries *libraries, struct error *error);
void rdma_libraries_unload(struct rdma_libraries *libraries);

#endif
