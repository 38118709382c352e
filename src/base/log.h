/* A node's log. It also records the node's steps down, which are the fallbacks to a slower way of
 * working (see pslite_step). Any thread may write. If the output blocks, a writer waits for at most
 * a tenth of a second. */
#ifndef PSLITE_BASE_LOG_H
#define PSLITE_BASE_LOG_H

#include "base/util.h"
#include "pslite/node.h"

#define LOG_STEP_COUNT (PSLITE_STEP_GPU_STAGING + 1)

struct log;

typedef void (*log_output)(void *context, pslite_log_level level, const char *message);

/* If `output` is NULL, each message goes to stderr in one write. The level starts as
 * PSLITE_LOG_WARNING. Returns NULL when out of memory. */
struct log *log_create(log_output output, void *context);
void log_destroy(struct log *log);

/* Waits until the output has every message, and ends the thread that writes them. If stderr is
 * blocked, this gives up after a second. No other thread may be writing to the log. */
void log_flush(struct log *log);

void log_set_level(struct log *log, pslite_log_level level);

/* Makes later messages begin with "pslite NAME: ", as in "pslite worker 1: ". */
void log_set_name(struct log *log, const char *name);

/* Preserves errno. */
void log_write(struct log *log, pslite_log_level level, const char *format, ...) PRINTF_LIKE(3, 4);

/* The first time that `step` is taken, logs a warning and records the message. Later calls for that
 * step log at the debug level. */
void log_step(struct log *log, pslite_step step, const char *format, ...) PRINTF_LIKE(3, 4);

/* Returns what log_step recorded, or NULL. The text is valid until the log is destroyed. */
const char *log_step_message(struct log *log, pslite_step step);

#endif
