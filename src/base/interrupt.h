/* Lets the application interrupt a blocking call, through pslite_options.interrupted. A public
 * function that may block for long calls interrupt_begin and interrupt_end. Between the two, the
 * waits on that thread regularly ask the application's function whether to stop. At other times
 * nothing is interrupted. */
#ifndef PSLITE_BASE_INTERRUPT_H
#define PSLITE_BASE_INTERRUPT_H

#include "base/clock.h"

#include <pthread.h>
#include <stdbool.h>

struct interrupt {
  int (*ask)(void *context); /* the application's function, or NULL */
  void *context;
  bool has_come;
  struct interrupt *outer;
};

void interrupt_begin(struct interrupt *interrupt);
void interrupt_end(struct interrupt *interrupt);

/* Whether the current call is interrupted. Once true, the answer stays true. This runs the
 * application's code, so the caller must hold no lock. */
bool interrupted(void);

/* Returns `deadline`, or an earlier time at which a wait should call `interrupted` again. */
int64_t interrupt_deadline(int64_t deadline);

/* As pthread_cond_wait, but returns false if the current call is interrupted. */
bool interruptible_wait(pthread_cond_t *condition, pthread_mutex_t *mutex);

/* Sleeps until `time`. Returns false if the current call is interrupted. */
bool interruptible_sleep(int64_t time);

#endif
