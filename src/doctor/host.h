/* What the kernel says of this host. `root` is "" for the real /proc and /sys. */
#ifndef PSLITE_DOCTOR_HOST_H
#define PSLITE_DOCTOR_HOST_H

#include "doctor/report.h"

/* The topics "versions", "host" and "limits". Call it before anything raises a soft limit. */
void host_report(struct report *report, const char *root);

/* The list "rdma_ports". Returns how many there are. */
size_t ports_report(struct report *report, const char *root);

/* The topic "topology". The IOMMU and ACS are findings only where GPUs and RDMA meet. */
void topology_report(struct report *report, const char *root, bool has_gpu_and_rdma);

#endif
