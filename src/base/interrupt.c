#include "base/interrupt.h"

#define INTERVAL (50 * MILLISECOND)

static _Thread_local struct interrupt *current;

void interrupt_begin(struct interrupt *interrupt) {
  interrupt->outer = current;
  current = interrupt->ask ? interrupt : NULL;
}

void interrupt_end(struct interrupt *interrupt) {
  current = interrupt->outer;
}

bool interrupted(void) {
  struct interrupt *interrupt = current;
  if (interrupt && !interrupt->has_come) {
    current = NULL;
    interrupt->has_come = interrupt->ask(interrupt->context) != 0;
    current = interrupt;
  }
  return interrupt && interrupt->has_come;
}

int64_t interrupt_deadline(int64_t deadline) {
  return current ? clock_earlier(deadline, clock_now() + INTERVAL) : deadline;
}

bool interruptible_wait(pthread_cond_t *condition, pthread_mutex_t *mutex) {
  if (!current) {
    pthread_cond_wait(condition, mutex);
    return true;
  }
  if (current->has_come)
    return false;
  struct timespec until = clock_timespec(interrupt_deadline(NEVER));
  if (pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &until) == 0)
    return true;
  pthread_mutex_unlock(mutex);
  bool goes_on = !interrupted();
  pthread_mutex_lock(mutex);
  return goes_on;
}

bool interruptible_sleep(int64_t time) {
  while (!interrupted()) {
    if (clock_now() >= time)
      return true;
    struct timespec until = clock_timespec(interrupt_deadline(time));
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
  }
  return false;
}
