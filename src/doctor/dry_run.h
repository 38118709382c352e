/* The first steps of a node's start, made with start-up's own code, but with no job to join. */
#ifndef PSLITE_DOCTOR_DRY_RUN_H
#define PSLITE_DOCTOR_DRY_RUN_H

#include "base/error.h"
#include "doctor/report.h"
#include "transport/transport.h"

#define JOINT (PSLITE_SERVER | PSLITE_WORKER)

struct dry_run {
  struct settings settings;
  const struct hosts *hosts;
  struct log *log; /* shows nothing, but records the steps down */
  struct memory *memory;
  struct vans *vans;
  struct transport *server;
  struct wakeup wakeup;
  struct van_endpoint *endpoints[MAX_VANS * MAX_THREADS];
  size_t endpoint_count;
};

extern const struct hosts dry_run_loopback;

/* A log output that shows nothing. */
void dry_run_discard_log(void *context, pslite_log_level level, const char *message);

/* Makes a node's memory and list of vans, for `roles` in the job of `settings`. `hosts` outlives
 * it. End it after a failure too. */
pslite_status dry_run_begin(const struct settings *settings, const struct hosts *hosts,
                            unsigned roles, struct dry_run **begun, struct error *error);

/* NULL is allowed. */
void dry_run_end(struct dry_run *dry_run);

/* As a server does: listens on every van that opens. */
pslite_status dry_run_listen(struct dry_run *dry_run, struct error *error);

/* Opens a van of the list on each lane: as a worker does before it connects to `peer`, or with
 * `peer` NULL as a listener. Once for each van and role at most. */
pslite_status dry_run_open(struct dry_run *dry_run, unsigned van, const char *peer,
                           struct error *error);

/* Opens and closes the scheduler of that job, on a loopback port of the kernel's choosing. */
pslite_status dry_run_schedule(const struct settings *settings, struct error *error);

#endif
