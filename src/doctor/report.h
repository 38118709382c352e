/* Passes the facts of an examination to the caller's function. A finding is a problem that deserves
 * the user's attention; findings are collected and reported together at the end. */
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

/* `kind` must be a kind of heading. An empty text is passed as NULL. */
void report_heading(struct report *report, pslite_fact_kind kind, const char *name,
                    const char *format, ...) PRINTF_LIKE(4, 5);

/* Begins a list. If `count` is 0, the list's text is `if_empty`. */
void report_list(struct report *report, const char *name, size_t count, const char *if_empty);

/* An empty text is passed as NULL. */
void report_text(struct report *report, const char *name, const char *text);

/* SIZE_MAX means that the number is unknown or unlimited. */
void report_number(struct report *report, const char *name, size_t number);
void report_boolean(struct report *report, const char *name, bool value);

/* Collects a finding: something that slows a job or may surprise the user, with its fix. A repeated
 * finding is dropped. */
void report_finding(struct report *report, const char *format, ...) PRINTF_LIKE(2, 3);
void report_findings(struct report *report);

#endif
