/* A log that is kept for inspection, and short ways to read settings. */
#ifndef PSLITE_TESTS_BASE_FIXTURE_H
#define PSLITE_TESTS_BASE_FIXTURE_H

#include "base/clock.h"
#include "base/error.h"
#include "config/settings.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

/* What a worker of a job with 2 servers and 4 workers must have. */
#define JOB                                                                                        \
  "DMLC_ROLE=worker", "DMLC_NUM_SERVER=2", "DMLC_NUM_WORKER=4", "DMLC_PS_ROOT_URI=127.0.0.1",      \
      "DMLC_PS_ROOT_PORT=9000"

extern char logged[16384]; /* every message, each with a newline */
extern struct settings parsed;

/* Empties `logged`, and returns a new log that writes there. */
struct log *recording_log(void);

/* Reads into `parsed`. */
pslite_status read_lists(const char *const *given, const char *const *environment);

/* With these entries in the environment, in front of JOB's. */
#define READ(...) read_lists(NULL, LIST(__VA_ARGS__, JOB))
#define assert_accepted(...) assert_success(READ(__VA_ARGS__))

#define assert_success(status)                                                                     \
  assert_string_equal((status) == PSLITE_OK ? "OK" : pslite_last_error(), "OK")

#define assert_contains(text, part)                                                                \
  assert_string_equal(strstr((text), (part)) ? (part) : (text), (part))
#define assert_error_says(part) assert_contains(pslite_last_error(), part)

/* Of the settings read last. Valid until the next call. */
const struct setting_description *described(const char *name);

#endif
