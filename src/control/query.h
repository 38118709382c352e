/* A question to a scheduler, from a program that is not a node of its job. */
#ifndef PSLITE_CONTROL_QUERY_H
#define PSLITE_CONTROL_QUERY_H

#include "base/error.h"
#include "config/settings.h"
#include "pslite/inspect.h"

/* Blocks until `deadline` at most. Free the report with query_free_report. */
pslite_status query_job(const struct settings *settings, struct log *log, int64_t deadline,
                        pslite_job_report **report, struct error *error);

/* query_report.c: the scheduler's answer as the public structs. */
pslite_status query_read_report(const void *bytes, size_t size, const char *scheduler,
                                pslite_job_report **report, struct error *error);
void query_free_report(pslite_job_report *report);

#endif
