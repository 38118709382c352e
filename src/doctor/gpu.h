/* Reports the host's GPUs, and predicts the paths that their buffers will take. */
#ifndef PSLITE_DOCTOR_GPU_H
#define PSLITE_DOCTOR_GPU_H

#include "base/error.h"
#include "doctor/report.h"
#include "gpu/probe.h"
#include "pslite/memory.h"
#include "van/van.h"

#define GPUS_STAGING_FORMAT "RDMA will copy GPU buffers through host memory: %s"

struct gpus {
  struct device_report probe;
  /* The path of the first GPU's buffers over RDMA. It is PSLITE_PATH_HOST until that has been
   * tried. */
  pslite_path rdma_path;
  char rdma_reason[ERROR_CAPACITY];
};

/* Fills a zeroed `gpus`. Reports the topic "gpu_driver" and the lists "gpus" and
 * "unused_gpus". */
void gpus_probe(struct report *report, struct gpus *gpus);

/* Reports the list "unused_gpus": the GPUs on the PCI bus that a job can't use, each with the
 * reason. `root` is the folder that holds sys: "" for the real one, or a test's folder. */
void gpus_report_unused(struct report *report, const char *root, const struct device_report *probe);

/* Tries GPUDirect as a request would, on a joint node whose link is on RDMA. */
void gpus_try_rdma(struct gpus *gpus, pslite_node *node);

/* The paths to peers on this host and on other hosts. A path is PSLITE_PATH_HOST if there is no GPU
 * or no such van. */
struct gpu_paths {
  pslite_path near, far;
};

/* Predicts the paths for links on the vans `near` and `far`. Reports a finding if a direct path
 * should be possible but fails. Fails if the settings require a direct path and peers on this host
 * have none. */
pslite_status gpus_forecast(struct report *report, const struct gpus *gpus,
                            const struct settings *settings, const struct van_ops *near,
                            const struct van_ops *far, struct gpu_paths *paths,
                            struct error *error);

#endif
