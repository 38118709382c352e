/* A trial of GPUDirect RDMA. On some hosts a GPU buffer can be registered, but transfers then hang
 * or drop their data. So before GPUDirect is used, the network adapter must carry a pattern from
 * one half of a scratch buffer to the other, over a link to itself. */
#ifndef PSLITE_TRANSPORT_GPU_TRIAL_H
#define PSLITE_TRANSPORT_GPU_TRIAL_H

#include "van/vans.h"

/* The `run` of a struct direct_trial whose context is the node's struct vans. It blocks. */
pslite_status gpu_trial_run(void *vans, int device, struct span scratch, struct error *error);

#endif
