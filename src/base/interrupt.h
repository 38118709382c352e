/* pslite_options.interrupted. A public call that may block for long puts it in force on its thread,
 * and the waits beneath that call ask it. Elsewhere these functions change nothing. */
#ifndef PSLITE_BASE_INTERRUPT_H
#define PSLITE_BASE_INTERRUPT_H

#include "base/clock.h"

#include <pthread.h>
#include <stdbool.h>

struct interrupt {
  int (*ask)(void *context); /* may be NULL */
  void *context;
  bool has_come;
  struct interrupt *outer;
};

void interrupt_begin(struct interrupt *interrupt);
void interrupt_end(struct interrupt *interrupt);

/* Runs the caller's code: hold no lock. Once true, it stays so. */
bool interrupted(void);

/* `deadline`, or an earlier time at which to ask again. */
int64_t interrupt_deadline(int64_t deadline);

/* As pthread_cond_wait, but false once interrupted. */
bool interruptible_wait(pthread_cond_t *condition, pthread_mutex_t *mutex);

/* Until `time`. False once interrupted. */
bool interruptible_sleep(int64_t time);

#endif
