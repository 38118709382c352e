#include "base/error.h"

#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

/* Keep the default TLS model: initial-exec has no room for this in a library loaded by dlopen. */
_Thread_local struct error thread_error;

const char *pslite_last_error(void) {
  return thread_error.text;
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

/* Formats into a copy first, because an argument may be the message itself. */
PRINTF_LIKE(2, 0)
static void format_error(struct error *error, const char *format, va_list arguments) {
  struct error formatted = {""};
  (void)vsnprintf(formatted.text, sizeof formatted.text, format, arguments);
  *error = formatted;
}

void error_set(struct error *error, const char *format, ...) {
  int saved = errno;
  va_list arguments;
  va_start(arguments, format);
  format_error(error, format, arguments);
  va_end(arguments);
  errno = saved;
}

static void explain_descriptors(struct error *error, int number) {
  struct rlimit limit;
  if (number == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0)
    text_append(error->text, sizeof error->text,
                ".\n  RLIMIT_NOFILE allows %llu file descriptors (hard limit %llu).\n  %s",
                (unsigned long long)limit.rlim_cur, (unsigned long long)limit.rlim_max,
                ERROR_DESCRIPTOR_FIX);
  if (number == ENFILE)
    text_append(error->text, sizeof error->text,
                ".\n  The whole host is out of file descriptors: raise the sysctl fs.file-max.");
}

void error_set_errno(struct error *error, int number, const char *format, ...) {
  int saved = errno;
  va_list arguments;
  va_start(arguments, format);
  format_error(error, format, arguments);
  va_end(arguments);
  text_append(error->text, sizeof error->text, ": %s", errno_text(number).text);
  explain_descriptors(error, number);
  errno = saved;
}

void failure_record(struct failure *failure, pslite_status status, const char *message) {
  if (failure->status == PSLITE_OK && status != PSLITE_OK)
    *failure = (struct failure){status, strdup(message)};
}

void failure_format(struct failure *failure, pslite_status status, const char *format, ...) {
  struct error error;
  va_list arguments;
  va_start(arguments, format);
  format_error(&error, format, arguments);
  va_end(arguments);
  failure_record(failure, status, error.text);
}

const char *failure_message(const struct failure *failure) {
  return failure->message ? failure->message : "there was no memory to keep the failure's details";
}

pslite_status failure_report(const struct failure *failure, struct error *error) {
  if (failure->status != PSLITE_OK)
    error_set(error, "%s", failure_message(failure));
  return failure->status;
}

void failure_clear(struct failure *failure) {
  free(failure->message);
  *failure = (struct failure){0};
}
