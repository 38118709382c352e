/* An executor is a thread that runs tasks one at a time, in the order in which they were posted. A
 * task may block. */
#ifndef PSLITE_BASE_EXECUTOR_H
#define PSLITE_BASE_EXECUTOR_H

#include "base/error.h"
#include "base/thread.h"

struct executor;

/* Starts the executor's thread, and gives it the name `name`. */
pslite_status executor_create(const char *name, struct executor **executor, struct error *error);

/* Queues a task, which must stay valid until it runs. Any thread may call. Never blocks. */
void executor_post(struct executor *executor, struct task *task);

bool executor_is_current(const struct executor *executor);

/* Blocks until no task is queued or running. A task must not call this. */
void executor_drain(struct executor *executor);

/* Runs the remaining tasks, and ends the thread. `executor` may be NULL. */
void executor_stop(struct executor *executor);

/* Stops the executor unless it has stopped, and frees it. `executor` may be NULL. */
void executor_destroy(struct executor *executor);

#endif
