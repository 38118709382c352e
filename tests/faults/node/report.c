#include "node.h"

#include <stdarg.h>
#include <time.h>

void report_begin(const char *event) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  flockfile(stdout);
  printf("{\"time\":%lld.%09ld", (long long)now.tv_sec, now.tv_nsec);
  report_text("event", event);
}

void report_text(const char *name, const char *text) {
  printf(",\"%s\":\"", name);
  for (; *text; text++)
    if ((unsigned char)*text < ' ' || *text == '"' || *text == '\\')
      printf("\\u%04x", (unsigned)*text);
    else
      putchar(*text);
  putchar('"');
}

void report_number(const char *name, int64_t number) {
  printf(",\"%s\":%" PRId64, name, number);
}

void report_status(pslite_status status) {
  report_text("message", status == PSLITE_OK ? "" : pslite_last_error());
  report_text("status", pslite_status_name(status));
}

void report_end(void) {
  puts("}");
  fflush(stdout);
  funlockfile(stdout);
}

void report_violation(const char *format, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  report_begin("violation");
  report_text("message", text);
  report_end();
}

void require_ok(pslite_status status) {
  if (status != PSLITE_OK)
    report_violation("a call that must succeed failed: %s", pslite_last_error());
}
