/* Carries a log's lines to its output on a thread of its own, so that an output that blocks, such
 * as a full pipe, holds up none of the node's threads. Any thread may call. */
#ifndef PSLITE_BASE_LOG_QUEUE_H
#define PSLITE_BASE_LOG_QUEUE_H

#include "base/log.h"

struct log_queue;

/* With `output` NULL, lines go to stderr. Returns NULL when out of memory. */
struct log_queue *log_queue_create(log_output output, void *context);
void log_queue_destroy(struct log_queue *queue);

/* Returns once the line has been written, unless the output is stalled. Lines that find the queue
 * full are dropped, and counted in a later one. */
void log_queue_add(struct log_queue *queue, pslite_log_level level, const char *text);

/* As log_flush. */
void log_queue_flush(struct log_queue *queue);

#endif
