/* Passes the facts of an examination to the caller, and keeps the findings for its end. */
#ifndef PSLITE_DOCTOR_REPORT_H
#define PSLITE_DOCTOR_REPORT_H

#include "base/error.h"
#include "pslite/examine.h"

#define MAX_FINDINGS 32

struct report {
  void (*tell)(void *context, const pslite_fact *fact);
  void *context;
  char findings[MAX_FINDINGS][ERROR_CAPACITY];
  unsigned finding_count;
};

/* `kind` is one of the headings. An empty text is none. */
void report_heading(struct report *report, pslite_fact_kind kind, const char *name,
                    const char *format, ...) PRINTF_LIKE(4, 5);

/* Begins a list. `if_empty` is its text where `count` is 0. */
void report_list(struct report *report, const char *name, size_t count, const char *if_empty);

/* NULL and "" are none. */
void report_text(struct report *report, const char *name, const char *text);

/* SIZE_MAX is unknown or unlimited. */
void report_number(struct report *report, const char *name, size_t number);
void report_boolean(struct report *report, const char *name, bool value);

/* Keeps something that slows a job or may surprise, with its fix, unless it is known already. */
void report_finding(struct report *report, const char *format, ...) PRINTF_LIKE(2, 3);
void report_findings(struct report *report);

#endif
