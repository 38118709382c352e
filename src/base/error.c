#include "base/error.h"

#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

/* Keep the default TLS model: initial-exec has no room for this in a library loaded by dlopen. */
static _Thread_local char latest[ERROR_CAPACITY];

const char *pslite_last_error(void) {
  return latest;
}

const char *pslite_status_name(pslite_status status) {
  switch (status) {
#define NAME_CASE(name, number, text)                                                              \
  case PSLITE_##name:                                                                              \
    return #name;
    PSLITE_STATUS_LIST(NAME_CASE)
#undef NAME_CASE
  default:
    return "UNKNOWN";
  }
}

/* Goes through a copy, because an argument may be the message itself. */
PRINTF_LIKE(1, 0) static void format_latest(const char *format, va_list arguments) {
  char message[ERROR_CAPACITY] = "";
  (void)vsnprintf(message, sizeof message, format, arguments);
  memcpy(latest, message, sizeof latest);
}

void error_set(const char *format, ...) {
  int saved = errno;
  va_list arguments;
  va_start(arguments, format);
  format_latest(format, arguments);
  va_end(arguments);
  errno = saved;
}

static void explain_descriptors(int number) {
  struct rlimit limit;
  if (number == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0)
    text_append(latest, sizeof latest,
                ".\n  RLIMIT_NOFILE allows %llu file descriptors (hard limit %llu).\n  %s",
                (unsigned long long)limit.rlim_cur, (unsigned long long)limit.rlim_max,
                ERROR_DESCRIPTOR_FIX);
  if (number == ENFILE)
    text_append(latest, sizeof latest,
                ".\n  The whole host is out of file descriptors: raise the sysctl fs.file-max.");
}

void error_set_errno(int number, const char *format, ...) {
  int saved = errno;
  va_list arguments;
  va_start(arguments, format);
  format_latest(format, arguments);
  va_end(arguments);
  text_append(latest, sizeof latest, ": %s", errno_text(number).text);
  explain_descriptors(number);
  errno = saved;
}

void failure_record(struct failure *failure, pslite_status status) {
  if (failure->status != PSLITE_OK || status == PSLITE_OK)
    return;
  failure->status = status;
  failure->message = strdup(latest);
}

pslite_status failure_report(const struct failure *failure) {
  if (failure->status == PSLITE_OK)
    return PSLITE_OK;
  if (failure->message)
    return FAIL(failure->status, "%s", failure->message);
  return FAIL(failure->status, "failed with %s; there was no memory to keep the details",
              pslite_status_name(failure->status));
}

void failure_clear(struct failure *failure) {
  free(failure->message);
  *failure = (struct failure){0};
}
