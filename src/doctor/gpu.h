/* The GPUs, and the paths that their buffers will take. */
#ifndef PSLITE_DOCTOR_GPU_H
#define PSLITE_DOCTOR_GPU_H

#include "base/error.h"
#include "doctor/report.h"
#include "gpu/probe.h"
#include "pslite/memory.h"
#include "van/van.h"

struct gpus {
  struct device_report probe;
  /* Of the first GPU over RDMA: PSLITE_PATH_HOST until it is tried. */
  pslite_path rdma_path;
  char rdma_reason[ERROR_CAPACITY];
};

/* Fills a zeroed `gpus`. Reports the topic "gpu_driver" and the list "gpus". */
void gpus_probe(struct report *report, struct gpus *gpus);

/* Tries GPUDirect as a request would, on a joint node whose link is on RDMA. */
void gpus_try_rdma(struct gpus *gpus, pslite_node *node);

/* Each is PSLITE_PATH_HOST without a GPU, or without that van. */
struct gpu_paths {
  pslite_path near, far;
};

/* For links on those vans. Makes a finding where a direct path is in reach but fails. Fails where
 * the settings demand a direct path, and this host's own peers would have none. */
pslite_status gpus_forecast(struct report *report, const struct gpus *gpus,
                            const struct settings *settings, const struct van_ops *near,
                            const struct van_ops *far, struct gpu_paths *paths,
                            struct error *error);

#endif
