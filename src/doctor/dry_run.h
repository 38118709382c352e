/* A dry run takes the first steps of a node's start with the real code, but joins no job. It shows
 * what a node would open and pin. One thread uses it. */
#ifndef PSLITE_DOCTOR_DRY_RUN_H
#define PSLITE_DOCTOR_DRY_RUN_H

#include "base/error.h"
#include "doctor/report.h"
#include "transport/server/server.h"

#define JOINT (PSLITE_SERVER | PSLITE_WORKER)

struct dry_run {
  struct settings settings;
  const struct hosts *hosts;
  struct log *log; /* prints nothing, but records the steps down */
  struct memory *memory;
  struct vans *vans;
  struct cluster *cluster;
  struct transport *server;
  struct wakeup wakeup;
  struct van_endpoint *endpoints[MAX_VANS * MAX_THREADS];
  size_t endpoint_count;
};

extern const struct hosts dry_run_loopback;

/* A log output that discards every message. */
void dry_run_discard_log(void *context, pslite_log_level level, const char *message);

/* Makes the memory and the list of vans of a node with `roles` in the job that `settings`
 * describes. `hosts` must outlive the dry run. Call dry_run_end even after a failure. */
pslite_status dry_run_begin(const struct settings *settings, const struct hosts *hosts,
                            unsigned roles, struct dry_run **begun, struct error *error);

/* `dry_run` may be NULL. */
void dry_run_end(struct dry_run *dry_run);

/* Listens on every van that opens, as a server does. */
pslite_status dry_run_listen(struct dry_run *dry_run, struct error *error);

/* Opens an endpoint of one van for each lane, as a worker does before it connects to `peer`. If
 * `peer` is NULL, the endpoints listen. Call it at most once for each van and role. */
pslite_status dry_run_open(struct dry_run *dry_run, unsigned van, const struct van_address *peer,
                           struct error *error);

/* Opens and closes the job's scheduler, on a free loopback port. */
pslite_status dry_run_schedule(const struct settings *settings, struct error *error);

#endif
