/* A node's log, and the record of its steps down. Any thread may write; an output that blocks holds
 * a writer up for a tenth of a second at most. */
#ifndef PSLITE_BASE_LOG_H
#define PSLITE_BASE_LOG_H

#include "base/util.h"
#include "pslite/node.h"

#define LOG_STEP_COUNT (PSLITE_STEP_GPU_STAGING + 1)

struct log;

typedef void (*log_output)(void *context, pslite_log_level level, const char *message);

/* With `output` NULL, messages go to stderr, one write each. Starts at PSLITE_LOG_WARNING. Returns
 * NULL when out of memory. */
struct log *log_create(log_output output, void *context);
void log_destroy(struct log *log);

/* Waits until the output has every message, and ends the thread that brings them there. It gives a
 * blocked stderr a second. No other thread may be writing. */
void log_flush(struct log *log);

void log_set_level(struct log *log, pslite_log_level level);

/* Messages begin "pslite NAME: ", as in "pslite worker 1: ". */
void log_set_name(struct log *log, const char *name);

/* Leaves this thread's error message and errno alone. */
void log_write(struct log *log, pslite_log_level level, const char *format, ...) PRINTF_LIKE(3, 4);

/* Logs a warning and records it the first time that `step` is taken; later ones log at debug. */
void log_step(struct log *log, pslite_step step, const char *format, ...) PRINTF_LIKE(3, 4);

/* What log_step recorded, or NULL. Valid until the log is destroyed. */
const char *log_step_message(struct log *log, pslite_step step);

#endif
