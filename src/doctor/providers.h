/* Reports which provider of libfabric a job would use, and why it passes over the others. */
#ifndef PSLITE_DOCTOR_PROVIDERS_H
#define PSLITE_DOCTOR_PROVIDERS_H

#include "doctor/report.h"
#include "net/net.h"

/* It loads libfabric only if the job would. */
void providers_report(struct report *report, const struct settings *settings,
                      const struct hosts *hosts);

#endif
