/* Writes a log's lines to its output on a separate thread. An output that blocks, such as a full
 * pipe, therefore does not stop the node's threads. Any thread may call. */
#ifndef PSLITE_BASE_LOG_QUEUE_H
#define PSLITE_BASE_LOG_QUEUE_H

#include "base/log.h"

struct log_queue;

/* If `output` is NULL, lines go to stderr. Returns NULL when out of memory. */
struct log_queue *log_queue_create(log_output output, void *context);
void log_queue_destroy(struct log_queue *queue);

/* Waits until the line has been written, unless the output is stalled. If the queue is full, the
 * line is dropped, and a later line says how many were dropped. */
void log_queue_add(struct log_queue *queue, pslite_log_level level, const char *text);

/* See log_flush. */
void log_queue_flush(struct log_queue *queue);

#endif
