/* A thread that runs tasks one at a time, in the order posted. Tasks may block. */
#ifndef PSLITE_BASE_EXECUTOR_H
#define PSLITE_BASE_EXECUTOR_H

#include "base/error.h"
#include "base/thread.h"

struct executor;

/* `name` is the thread's, as in thread_start. */
pslite_status executor_create(const char *name, struct executor **executor, struct error *error);

/* From any thread. Never blocks. */
void executor_post(struct executor *executor, struct task *task);

bool executor_is_current(const struct executor *executor);

/* Waits until no task is queued or running. Not from a task. */
void executor_drain(struct executor *executor);

/* Drains, ends the thread and frees. NULL is allowed. */
void executor_destroy(struct executor *executor);

#endif
