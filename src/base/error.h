/* The message of a thread's latest failure. A function that returns a failed status has set it. */
#ifndef PSLITE_BASE_ERROR_H
#define PSLITE_BASE_ERROR_H

#include "base/util.h"
#include "pslite/status.h"

#define ERROR_CAPACITY 2048

#define ERROR_DESCRIPTOR_FIX                                                                       \
  "To raise it: ulimit -n in a shell, LimitNOFILE= in systemd, --ulimit nofile= in Docker."

/* Sets this thread's message. The arguments may include pslite_last_error() itself, to add context.
 * Preserves errno. */
void error_set(const char *format, ...) PRINTF_LIKE(1, 2);

/* Sets the message and yields `status`: return FAIL(PSLITE_INVALID, "...", ...). */
#define FAIL(status, ...) (error_set(__VA_ARGS__), (status))

/* As error_set, followed by ": " and errno_text(number). Where the cause is a lack of file
 * descriptors, it adds the limit and the fix. */
void error_set_errno(int number, const char *format, ...) PRINTF_LIKE(2, 3);
#define FAIL_ERRNO(number, ...) (error_set_errno((number), __VA_ARGS__), PSLITE_SYSTEM)

/* A failure that is stored to be reported later, perhaps on another thread. Zero means none. */
struct failure {
  pslite_status status;
  char *message; /* owned; NULL if there was no memory for it */
};

/* Stores `status` with this thread's message, unless `failure` holds one already. */
void failure_record(struct failure *failure, pslite_status status);

/* Returns the stored status, and makes a failure's message this thread's. */
pslite_status failure_report(const struct failure *failure);

void failure_clear(struct failure *failure);

#endif
