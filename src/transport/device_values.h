/* Values on a GPU, as their owner hands them to the transport, and the path that they take. No
 * lane's lock may be held. */
#ifndef PSLITE_TRANSPORT_DEVICE_VALUES_H
#define PSLITE_TRANSPORT_DEVICE_VALUES_H

#include "base/error.h"
#include "gpu/device.h"
#include "pslite/memory.h"
#include "transport/transport.h"

/* Zero, or a closed one, stands for values on the host. */
struct device_values {
  struct device_buffer buffer;
  struct span span; /* with a region, which is held, if the node's adapter can reach it */
};

static inline bool device_values_are_used(const struct device_values *values) {
  return values->buffer.kind != DEVICE_NONE;
}

/* Finds out where a buffer lies. If that is a GPU and `reach` has REGION_PINNED, it tries
 * GPUDirect, which blocks for a trial the first time. */
pslite_status device_values_open(struct transport *transport, const void *address, size_t size,
                                 unsigned reach, struct device_values *values, struct error *error);
void device_values_close(struct device_values *values);

/* The path of values that are sent to a peer, or else received from it. */
void device_values_path(struct transport *transport, int rank, const struct device_values *values,
                        bool sent, pslite_path_info *info);

/* Fails if that path is staged, and the settings demand a direct one. */
pslite_status device_values_check(struct transport *transport, int rank,
                                  const struct device_values *values, bool sent,
                                  struct error *error);

/* ---- Within the transport ---- */

/* A smaller piece is staged in less time than an offer of CUDA IPC takes. */
#define DEVICE_LEAST_OFFER (64 * KIB)

enum staging_cause { STAGING_NO_RDMA, STAGING_KIND_NO_RDMA, STAGING_NO_IPC, STAGING_NO_PIN };

/* Warns, once for each cause, with this thread's message as the reason. */
void device_report_staging(struct transport *transport, enum staging_cause cause);

/* Sets the message for memory that other processes can't map. */
void device_explain_unshared(const struct device_buffer *buffer);

/* device_trial.c: a `run` of struct direct_trial, whose context is the transport. */
pslite_status device_trial(void *transport, int device, struct span scratch, struct error *error);

#endif
