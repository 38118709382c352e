/* Reports what the kernel says about this host. `root` is the folder that holds proc and sys: ""
 * for the real ones, or a test's folder. */
#ifndef PSLITE_DOCTOR_HOST_H
#define PSLITE_DOCTOR_HOST_H

#include "doctor/report.h"

/* Reports the topics "versions", "host" and "limits". Call it before anything raises a soft
 * limit. */
void host_report(struct report *report, const char *root);

/* Reports the topic "environment", which has the variables that libfabric and hwloc read. */
void host_report_environment(struct report *report);

/* Reports the list "rdma_ports", and returns the number of ports. */
size_t ports_report(struct report *report, const char *root);

/* Reports the topic "topology". The IOMMU and ACS become findings only if the host has both a GPU
 * and RDMA. */
void topology_report(struct report *report, const char *root, bool has_gpu_and_rdma);

#endif
