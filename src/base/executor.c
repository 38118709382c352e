#include "base/executor.h"

#include "base/error.h"

#include <stdlib.h>

struct executor {
  pthread_t thread;
  pthread_mutex_t lock; /* guards the rest */
  pthread_cond_t posted;
  pthread_cond_t drained;
  struct task *first;
  struct task **end;
  bool running;
  bool stopping;
};

static void run_queued(struct executor *executor) {
  struct task *task = executor->first;
  executor->first = NULL;
  executor->end = &executor->first;
  executor->running = true;
  pthread_mutex_unlock(&executor->lock);
  while (task) {
    struct task *next = task->next; /* a task may free itself, or post itself again */
    task->run(task);
    task = next;
  }
  pthread_mutex_lock(&executor->lock);
  executor->running = false;
}

static void *run_executor(void *context) {
  struct executor *executor = context;
  pthread_mutex_lock(&executor->lock);
  while (executor->first || !executor->stopping) {
    if (executor->first) {
      run_queued(executor);
    } else {
      pthread_cond_broadcast(&executor->drained);
      pthread_cond_wait(&executor->posted, &executor->lock);
    }
  }
  pthread_mutex_unlock(&executor->lock);
  return NULL;
}

static void free_executor(struct executor *executor) {
  pthread_cond_destroy(&executor->drained);
  pthread_cond_destroy(&executor->posted);
  pthread_mutex_destroy(&executor->lock);
  free(executor);
}

pslite_status executor_create(const char *name, struct executor **executor, struct error *error) {
  *executor = NULL;
  struct executor *made = calloc(1, sizeof *made);
  if (!made)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the thread %s", name);
  made->end = &made->first;
  pthread_mutex_init(&made->lock, NULL);
  pthread_cond_init(&made->posted, NULL);
  pthread_cond_init(&made->drained, NULL);
  pslite_status status = thread_start(&made->thread, name, run_executor, made, error);
  if (status == PSLITE_OK)
    *executor = made;
  else
    free_executor(made);
  return status;
}

void executor_post(struct executor *executor, struct task *task) {
  task->next = NULL;
  pthread_mutex_lock(&executor->lock);
  *executor->end = task;
  executor->end = &task->next;
  pthread_cond_signal(&executor->posted);
  pthread_mutex_unlock(&executor->lock);
}

bool executor_is_current(const struct executor *executor) {
  return pthread_equal(pthread_self(), executor->thread) != 0;
}

void executor_drain(struct executor *executor) {
  pthread_mutex_lock(&executor->lock);
  while (executor->first || executor->running)
    pthread_cond_wait(&executor->drained, &executor->lock);
  pthread_mutex_unlock(&executor->lock);
}

void executor_stop(struct executor *executor) {
  if (!executor)
    return;
  pthread_mutex_lock(&executor->lock);
  bool was_stopped = executor->stopping;
  executor->stopping = true;
  pthread_cond_signal(&executor->posted);
  pthread_mutex_unlock(&executor->lock);
  if (!was_stopped)
    pthread_join(executor->thread, NULL);
}

void executor_destroy(struct executor *executor) {
  executor_stop(executor);
  if (executor)
    free_executor(executor);
}
