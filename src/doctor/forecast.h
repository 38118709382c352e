/* What a job will get on this host. Each role is rehearsed alone, as each has its own process and
 * so its own limits. */
#ifndef PSLITE_DOCTOR_FORECAST_H
#define PSLITE_DOCTOR_FORECAST_H

#include "base/error.h"
#include "doctor/trial.h"

#define FORECAST_STEPS (PSLITE_STEP_NEXT_VAN + 1)

struct role_forecast {
  unsigned roles;
  pslite_stats stats; /* once it has started */
  size_t pool_capacity;
  bool steps[FORECAST_STEPS];
};

struct forecast {
  const struct van_ops *near; /* to a peer on this host; NULL: none */
  const struct van_ops *far;  /* to one on another host like it */
  struct role_forecast roles[2];
  unsigned role_count;
};

/* Fills a zeroed `forecast`, and makes a finding of each step down. Fails as the job would. */
pslite_status forecast_make(struct report *report, const struct settings *settings,
                            const struct hosts *hosts, const struct trials *trials,
                            struct forecast *forecast, struct error *error);

/* The list "nodes". */
void forecast_report_nodes(struct report *report, const struct forecast *forecast);

#endif
