/* Tries each van with a real transfer. A joint node, which is both server and worker, pushes a
 * value to itself and pulls it back. */
#ifndef PSLITE_DOCTOR_TRIAL_H
#define PSLITE_DOCTOR_TRIAL_H

#include "doctor/gpu.h"

enum outcome {
  OUTCOME_WORKS,
  OUTCOME_UNTRIED,  /* one end opens, but two do not fit in one process's memlock limit */
  OUTCOME_UNWANTED, /* the job would not load the van's library, so the doctor does not either */
  OUTCOME_ABSENT,   /* the host lacks the van's hardware or library */
  OUTCOME_CLOSED,   /* the van does not open */
  OUTCOME_UNLINKED, /* the van opens but makes no link, so a job skips it */
  OUTCOME_FAILS     /* the van makes a link, so a job uses it, but the transfer fails */
};

/* The trials are in the order of van_table. */
struct trials {
  struct trial {
    enum outcome outcome;
    char reason[ERROR_CAPACITY];
  } vans[MAX_VANS];
};

/* Tries every van, even one that `settings` excludes, and tries GPUDirect on RDMA. Reports the
 * topic "pinning" and the list "vans". */
void trials_run(struct report *report, const struct settings *settings, const struct hosts *hosts,
                struct gpus *gpus, struct trials *trials);

const struct trial *trials_find(const struct trials *trials, const struct van_ops *van);

#endif
