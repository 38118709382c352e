/* Failures as values. A function that can fail returns a status and takes a `struct error *` as its
 * last argument, into which it writes the failure's message. It leaves that argument alone when it
 * succeeds. A caller that handles the failure itself passes a variable of its own. */
#ifndef PSLITE_BASE_ERROR_H
#define PSLITE_BASE_ERROR_H

#include "base/util.h"
#include "pslite/status.h"

#define ERROR_CAPACITY 2048

#define ERROR_DESCRIPTOR_FIX                                                                       \
  "To raise it: ulimit -n in a shell, LimitNOFILE= in systemd, --ulimit nofile= in Docker."

struct error {
  char text[ERROR_CAPACITY];
};

/* What pslite_last_error returns. Only the public functions (pslite_*) may name it. */
extern _Thread_local struct error thread_error;

/* Sets the message. An argument may be `error->text` itself, to add context. Preserves errno. */
COLD void error_set(struct error *error, const char *format, ...) PRINTF_LIKE(2, 3);

/* Sets the message and yields `status`: return FAIL(error, PSLITE_INVALID, "...", ...). */
#define FAIL(error, status, ...) (error_set((error), __VA_ARGS__), (status))

/* As error_set, followed by ": " and errno_text(number). Where the cause is a lack of file
 * descriptors, it adds the limit and the fix. */
COLD void error_set_errno(struct error *error, int number, const char *format, ...)
    PRINTF_LIKE(3, 4);
#define FAIL_ERRNO(error, number, ...)                                                             \
  (error_set_errno((error), (number), __VA_ARGS__), PSLITE_SYSTEM)

/* A failure that is stored to be reported later, perhaps on another thread. A zeroed one holds no
 * failure. */
struct failure {
  pslite_status status;
  char *message; /* owned; NULL if there was no memory for it */
};

/* Both store `status` with a copy of the message. They do nothing if `status` is PSLITE_OK, or if
 * `failure` holds an earlier failure. */
void failure_record(struct failure *failure, pslite_status status, const char *message);
COLD void failure_format(struct failure *failure, pslite_status status, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* The message of a stored failure. Never NULL. */
const char *failure_message(const struct failure *failure);

/* Returns the stored status, and copies a failure's message to `error`. */
pslite_status failure_report(const struct failure *failure, struct error *error);

void failure_clear(struct failure *failure);

#endif
