/* What the host's GPUs offer, for a report. */
#ifndef PSLITE_GPU_PROBE_H
#define PSLITE_GPU_PROBE_H

#include "gpu/device.h"

#define DEVICE_MOST_PROBED 16

/* What was found; or, if it doesn't work, the cause and the fix. */
struct device_finding {
  bool works;
  char text[400];
};

struct device_report {
  struct device_finding driver;
  struct device_finding peermem; /* whether the module is loaded */
  int gpu_count;
  struct device_gpu_report {
    char name[128];
    char bus[DEVICE_BUS_CAPACITY];
    /* Whether a buffer can be exported in these ways. No peer or adapter takes part. */
    struct device_finding ipc, dmabuf;
  } gpus[DEVICE_MOST_PROBED];
};

/* Loads and initialises the driver, which takes seconds, and makes it unusable in a forked child.
 */
void device_probe(struct device_report *report);

#endif
