/* Finds out what the host's GPUs can do, for the report of pslite doctor. */
#ifndef PSLITE_GPU_PROBE_H
#define PSLITE_GPU_PROBE_H

#include "gpu/device.h"

#define DEVICE_MOST_PROBED 16

/* If the feature works, `text` says what was found. Otherwise it gives the cause and the fix. */
struct device_finding {
  bool works;
  char text[400];
};

struct device_report {
  struct device_driver_report {
    const struct device_terms *terms;
    struct device_finding driver;
    struct device_finding peermem; /* whether the kernel module for peer memory is loaded */
  } drivers[DEVICE_VENDOR_COUNT];  /* NVIDIA's first */
  int gpu_count;
  struct device_gpu_report {
    const struct device_terms *terms;
    int number; /* among the GPUs of its vendor */
    char name[128];
    char bus[DEVICE_BUS_CAPACITY];
    /* Whether a buffer can be exported in these ways. No peer or adapter takes part. */
    struct device_finding ipc, dmabuf;
  } gpus[DEVICE_MOST_PROBED];
};

/* Loads and initialises the drivers. That takes seconds, and a child that is forked afterwards
 * cannot use them. Unless the process already uses a vendor's GPUs, device_allocate then uses the
 * vendor of the report's first GPU. */
void device_probe(struct device_report *report);

#endif
