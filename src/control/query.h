/* Asks a scheduler for the status of its job or for a drain, from a program that is not one of the
 * job's nodes. */
#ifndef PSLITE_CONTROL_QUERY_H
#define PSLITE_CONTROL_QUERY_H

#include "base/error.h"
#include "config/settings.h"
#include "pslite/inspect.h"

/* Blocks until `deadline` at most. Free the report with query_free_report. */
pslite_status query_job(const struct settings *settings, struct log *log, int64_t deadline,
                        pslite_job_report **report, struct error *error);

/* Blocks until the server has left the job, or until `deadline`. */
pslite_status query_drain(const struct settings *settings, struct log *log, int64_t deadline,
                          int rank, struct error *error);

/* Converts the scheduler's answer to the public structs. `scheduler` is its address as text. */
pslite_status query_read_report(const void *bytes, size_t size, const char *scheduler,
                                pslite_job_report **report, struct error *error);
void query_free_report(pslite_job_report *report);

#endif
