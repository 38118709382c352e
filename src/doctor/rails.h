/* Reports the rails that a job would use on this host, and why it would pass over the others. It
 * watches dry runs of a server and of a worker on each GPU, so the real code makes every choice. */
#ifndef PSLITE_DOCTOR_RAILS_H
#define PSLITE_DOCTOR_RAILS_H

#include "doctor/gpu.h"

/* Reports the list "rails", and a finding for each GPU that is too far from its rails for
 * GPUDirect. If that is the first GPU, it corrects `gpus->rdma_path`. Warnings go to `log`.
 * `assumes_scheduler` says that the user has not set DMLC_PS_ROOT_URI. */
void rails_report(struct report *report, const struct settings *settings, const struct hosts *hosts,
                  bool assumes_scheduler, struct log *log, struct gpus *gpus);

#endif
