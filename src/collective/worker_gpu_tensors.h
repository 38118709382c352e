/* The work on the GPUs for one all-reduce. Each worker maps the tensors of all the others. The
 * tensor is cut into one part for each worker. A worker first sums its part of all `values` into
 * its own `out`, and later copies every other part from the `out` of the worker that summed it.
 *
 * A worker thus writes only to its own `out`, and needs no other memory on the GPU. The functions
 * block until the GPU is done. One thread at a time may use a struct. */
#ifndef PSLITE_COLLECTIVE_WORKER_GPU_TENSORS_H
#define PSLITE_COLLECTIVE_WORKER_GPU_TENSORS_H

#include "collective/worker_group.h"
#include "gpu/device.h"

/* What the other workers need to reach a worker's tensors. It has no padding. */
struct gpu_description {
  struct gpu_location {
    struct device_origin origin;
    uint64_t offset;
  } values, out;
  uint64_t serial; /* tells the calls of one process apart */
};

/* Another worker's tensor, as this process reaches it. */
struct gpu_view {
  const char *address;
  struct device_mapping *mapping; /* NULL if the tensor is in this process */
};

/* It starts zeroed. */
struct gpu_tensors {
  const pslite_collective *call;
  size_t number_size;
  int rank, worker_count;
  bool is_prepared;            /* gpu_tensors_prepare has been called */
  struct device_buffer values; /* this worker's */
  struct {
    struct gpu_view values, out;
    uint64_t serial; /* 0 if the worker is in another process */
  } workers[DEVICE_MAX_ADDENDS];

  /* These are shared with the other workers of this process, under the module's lock. */
  struct list entry;
  unsigned reader_count;
};

/* Describes this worker's tensors, or fails with the reason why they cannot be summed on a GPU. If
 * both are in host memory, it only sets the kind of `tensors->values` to DEVICE_NONE. */
pslite_status gpu_tensors_open(struct gpu_tensors *tensors, const pslite_group *group,
                               const pslite_collective *call, struct gpu_description *description,
                               struct error *error);

/* Does all that the driver may refuse, and writes to no tensor. `descriptions` is indexed by rank.
 */
pslite_status gpu_tensors_prepare(struct gpu_tensors *tensors,
                                  const struct gpu_description *descriptions, struct error *error);

pslite_status gpu_tensors_sum(const struct gpu_tensors *tensors, struct error *error);

/* Every worker must have summed its part. */
pslite_status gpu_tensors_gather(const struct gpu_tensors *tensors, struct error *error);

/* Needed only after gpu_tensors_prepare, even if that has failed. Once it has returned, no worker
 * of this process reads the tensors. */
void gpu_tensors_close(struct gpu_tensors *tensors);

#endif
