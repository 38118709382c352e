#include "doctor/report.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void tell(struct report *report, pslite_fact_kind kind, const char *name, const char *text,
                 double number) {
  pslite_fact fact = {kind, name, text && text[0] ? text : NULL, number};
  report->tell(report->context, &fact);
}

void report_heading(struct report *report, pslite_fact_kind kind, const char *name,
                    const char *format, ...) {
  char text[2 * ERROR_CAPACITY];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  tell(report, kind, name, text, NAN);
}

void report_list(struct report *report, const char *name, size_t count, const char *if_empty) {
  tell(report, PSLITE_FACT_LIST, name, count ? NULL : if_empty, NAN);
}

void report_text(struct report *report, const char *name, const char *text) {
  tell(report, PSLITE_FACT_TEXT, name, text, NAN);
}

void report_number(struct report *report, const char *name, size_t number) {
  tell(report, PSLITE_FACT_NUMBER, name, NULL, number == SIZE_MAX ? NAN : (double)number);
}

void report_boolean(struct report *report, const char *name, bool value) {
  tell(report, PSLITE_FACT_BOOLEAN, name, NULL, value);
}

void report_finding(struct report *report, const char *format, ...) {
  if (report->finding_count == MAX_FINDINGS)
    return;
  char *text = report->findings[report->finding_count];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, ERROR_CAPACITY, format, arguments);
  va_end(arguments);
  for (unsigned i = 0; i < report->finding_count; i++)
    if (strcmp(report->findings[i], text) == 0)
      return;
  report->finding_count++;
}

void report_findings(struct report *report) {
  report_list(report, "findings", report->finding_count, "none");
  for (unsigned i = 0; i < report->finding_count; i++) {
    report_heading(report, PSLITE_FACT_ITEM, "findings", "%s", report->findings[i]);
    report_text(report, "message", report->findings[i]);
  }
}
