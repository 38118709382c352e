/* Predicts which vans and how much memory a job will get on this host. Each role has a dry run of
 * its own, because in a job each role has its own process and therefore its own limits. */
#ifndef PSLITE_DOCTOR_FORECAST_H
#define PSLITE_DOCTOR_FORECAST_H

#include "base/error.h"
#include "doctor/trial.h"

#define FORECAST_STEPS (PSLITE_STEP_NEXT_VAN + 1)

struct role_forecast {
  unsigned roles;
  pslite_stats stats; /* just after the start */
  size_t pool_capacity;
  bool steps[FORECAST_STEPS];
};

struct forecast {
  const struct van_ops *near; /* the van to a peer on this host, or NULL */
  const struct van_ops *far;  /* the van to a peer on a similar host, or NULL */
  struct role_forecast roles[2];
  unsigned role_count;
};

/* Fills in a zeroed `forecast`, and reports each step down as a finding. Fails if the job would
 * fail, with the same message. */
pslite_status forecast_make(struct report *report, const struct settings *settings,
                            const struct hosts *hosts, const struct trials *trials,
                            struct forecast *forecast, struct error *error);

/* Reports the list "nodes". */
void forecast_report_nodes(struct report *report, const struct forecast *forecast);

#endif
