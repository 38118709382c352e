/* The work on the GPUs for one all-reduce. Each worker maps the tensors of the others on its host.
 * The tensor is cut into one part for each of these workers. A worker first sums its part of all
 * `values`, and later copies every other part from the `out` of the worker that summed it. If the
 * job has one host, the sum goes straight to `out`. Otherwise it is a partial sum, and the caller
 * brings the result to `out`.
 *
 * A worker thus never writes to another's memory. The functions block until the GPU is done. One
 * thread at a time may use a struct. */
#ifndef PSLITE_COLLECTIVE_WORKER_GPU_TENSORS_H
#define PSLITE_COLLECTIVE_WORKER_GPU_TENSORS_H

#include "collective/worker_group.h"
#include "gpu/device.h"
#include "reduce/blocks.h"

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
  const int *ranks;            /* of the host's workers, in the order of `workers` */
  int index, worker_count;     /* this worker's place among them, and their number */
  size_t part_unit;            /* each part starts at a multiple of this */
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
 * both are in host memory, it only sets the kind of `tensors->values` to DEVICE_NONE. The tensor
 * must have at least one `part_unit` for each worker of the host. */
pslite_status gpu_tensors_open(struct gpu_tensors *tensors, const pslite_group *group,
                               const pslite_collective *call, size_t part_unit,
                               struct gpu_description *description, struct error *error);

/* Does all that the driver may refuse, and writes to no tensor. `descriptions` is indexed by rank.
 */
pslite_status gpu_tensors_prepare(struct gpu_tensors *tensors,
                                  const struct gpu_description *descriptions, struct error *error);

struct extent gpu_tensors_own_part(const struct gpu_tensors *tensors);

pslite_status gpu_tensors_sum(const struct gpu_tensors *tensors, struct error *error);

/* Writes the partial sum of this worker's part to `partial`, and changes no tensor. `divisor` is
 * what the result will be divided by. `flag` is a word on the GPU for the kernel's use. */
pslite_status gpu_tensors_sum_partially(const struct gpu_tensors *tensors, uint32_t divisor,
                                        char *partial, char *flag, bool *has_overflowed,
                                        struct error *error);

/* Every worker of the host must have the result of its part in `out`. */
pslite_status gpu_tensors_gather(const struct gpu_tensors *tensors, struct error *error);

/* Needed only after gpu_tensors_prepare, even if that has failed. Once it has returned, no worker
 * of this process reads the tensors. */
void gpu_tensors_close(struct gpu_tensors *tensors);

#endif
