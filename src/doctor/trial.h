/* A real transfer on each van, by a joint node that pushes to itself. */
#ifndef PSLITE_DOCTOR_TRIAL_H
#define PSLITE_DOCTOR_TRIAL_H

#include "doctor/gpu.h"

enum outcome {
  OUTCOME_WORKS,
  OUTCOME_UNTRIED,  /* one end opens, but two don't fit in one process's memlock limit */
  OUTCOME_ABSENT,   /* the host has no such thing */
  OUTCOME_CLOSED,   /* it doesn't open */
  OUTCOME_UNLINKED, /* it opens but makes no link, so a job passes it over */
  OUTCOME_FAILS     /* it makes a link, so a job takes it, but the transfer fails */
};

/* In the order of van_table. */
struct trials {
  struct trial {
    enum outcome outcome;
    char reason[ERROR_CAPACITY];
  } vans[MAX_VANS];
};

/* Tries every van, whether or not `settings` allows it, and the GPUs on RDMA. Reports the topic
 * "pinning" and the list "vans". */
void trials_run(struct report *report, const struct settings *settings, const struct hosts *hosts,
                struct gpus *gpus, struct trials *trials);

const struct trial *trials_find(const struct trials *trials, const struct van_ops *van);

#endif
