/* Values on a GPU, as their owner hands them to the transport, and the path that they take to a
 * peer. No lane's lock may be held, except where a comment allows it. */
#ifndef PSLITE_TRANSPORT_GPU_VALUES_H
#define PSLITE_TRANSPORT_GPU_VALUES_H

#include "gpu/device.h"
#include "pslite/memory.h"
#include "transport/link/shared.h"

/* A zeroed or closed one stands for values in host memory. */
struct gpu_values {
  struct device_buffer buffer;
  struct span span; /* has a region, which is held, if the node's network adapter can reach it */
};

static inline bool gpu_values_are_used(const struct gpu_values *values) {
  return values->buffer.kind != DEVICE_NONE;
}

/* Finds out where a buffer lies. If that is a GPU and `reach` has REGION_PINNED, it also tries to
 * register the buffer for GPUDirect RDMA. */
pslite_status gpu_values_open(struct transport *transport, const void *address, size_t size,
                              unsigned reach, struct gpu_values *values, struct error *error);
void gpu_values_close(struct gpu_values *values);

/* Registers open values for GPUDirect RDMA, and returns a reference to their region. The first
 * registration blocks for a trial transfer. */
pslite_status gpu_values_register(struct transport *transport, const struct gpu_values *values,
                                  struct region **region, struct error *error);

/* Describes the path on which the values would be sent to a peer. */
void gpu_values_describe_path(struct transport *transport, struct peer *peer,
                              const struct gpu_values *values, pslite_path_info *info);

/* Fails if the settings demand a direct path to or from the peer, and there is none. */
pslite_status gpu_values_check_path(struct transport *transport, struct peer *peer,
                                    const struct gpu_values *values, bool are_sent,
                                    struct error *error);

/* ---- With or without a lane's lock ---- */

/* A smaller piece is staged in less time than an offer of IPC takes. */
#define GPU_LEAST_OFFER (64 * KIB)

/* Writes why memory of that kind can't be sent by IPC, and what to use instead. */
void gpu_explain_unshared(enum device_kind kind, struct error *error);

/* Turns the cause of a failure to map or read another process's memory into a whole message.
 * `subject` names that memory, up to the name of its `owner`. */
void gpu_explain_unreadable(const char *subject, const char *owner, struct error *error);

enum staging_cause {
  STAGING_NO_RDMA,
  STAGING_KIND_NO_RDMA,
  STAGING_NO_IPC,
  STAGING_NO_PIN,
  STAGING_NO_SUM
};

/* Warns that values take a slower path, once for each cause. */
void gpu_report_staging(struct transport *transport, enum staging_cause cause, const char *reason);

static inline enum gpu_direct gpu_direct_setting(const struct transport *transport) {
  return transport->config.settings->gpu_direct;
}

#endif
