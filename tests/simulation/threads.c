/* Gives the library the world's threads, locks, clock and log in place of the system's. */
#include "simulation/world.h"

#include "base/error.h"
#include "base/log_queue.h"
#include "base/thread.h"

#include <errno.h>
#include <sys/resource.h>
#include <unistd.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names. */
extern const char __executable_start[], _end[];

static int64_t time_of(const struct timespec *time) {
  return time->tv_sec * SECOND + time->tv_nsec;
}

/* ---- Threads ---- */

REPLACE(pslite_status, thread_start,
        (pthread_t * thread, const char *name, void *(*run)(void *), void *context,
         struct error *error)) {
  (void)name, (void)error;
  *thread = (pthread_t)world_start_thread(world_process(), run, context);
  return PSLITE_OK;
}

REPLACE(int, pthread_join, (pthread_t thread, void **result)) {
  (void)result;
  world_join((struct thread *)thread); // NOLINT(performance-no-int-to-ptr)
  return 0;
}

REPLACE(pthread_t, pthread_self, (void)) {
  return (pthread_t)world_thread();
}

REPLACE(pid_t, getpid, (void)) {
  return world_process() ? world_process()->id : 0;
}

REPLACE(int, sched_yield, (void)) {
  world_sleep(world_random_time(4 * MILLISECOND));
  return 0;
}

/* A driver then believes that it shares its core, and polls only briefly. */
REPLACE(int, getrusage, (int who, struct rusage *usage)) {
  (void)who;
  *usage = (struct rusage){.ru_nivcsw = world_now()};
  return 0;
}

REPLACE(void, log_queue_add, (struct log_queue * queue, pslite_log_level level, const char *text)) {
  (void)queue, (void)level;
  world_trace(world_process()->is_killed ? 3 : 1, "%s", text);
}

/* ---- Locks and waits ---- */

/* All processes share a static lock here, so none may be frozen while it holds one. */
static bool is_static(const void *address) {
  return (uintptr_t)address >= (uintptr_t)__executable_start &&
         (uintptr_t)address < (uintptr_t)_end;
}

REPLACE(int, pthread_mutex_trylock, (pthread_mutex_t * mutex)) {
  int number = REAL(pthread_mutex_trylock)(mutex);
  if (!number && world_thread())
    world_forbid_preemption(is_static(mutex));
  return number;
}

REPLACE(int, pthread_mutex_lock, (pthread_mutex_t * mutex)) {
  if (world_thread())
    world_preempt();
  while (pthread_mutex_trylock(mutex) != 0)
    world_wait(mutex, NEVER);
  return 0;
}

REPLACE(int, pthread_mutex_unlock, (pthread_mutex_t * mutex)) {
  if (world_thread()) {
    world_forbid_preemption(-is_static(mutex));
    world_wake(world_process(), mutex);
  }
  return REAL(pthread_mutex_unlock)(mutex);
}

REPLACE(int, pthread_rwlock_rdlock, (pthread_rwlock_t * lock)) {
  while (pthread_rwlock_tryrdlock(lock) != 0)
    world_wait(lock, NEVER);
  world_forbid_preemption(is_static(lock));
  return 0;
}

REPLACE(int, pthread_rwlock_wrlock, (pthread_rwlock_t * lock)) {
  while (pthread_rwlock_trywrlock(lock) != 0)
    world_wait(lock, NEVER);
  world_forbid_preemption(is_static(lock));
  return 0;
}

REPLACE(int, pthread_rwlock_unlock, (pthread_rwlock_t * lock)) {
  world_forbid_preemption(-is_static(lock));
  world_wake(world_process(), lock);
  return REAL(pthread_rwlock_unlock)(lock);
}

static int await_condition(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline) {
  pthread_mutex_unlock(mutex);
  world_wait(condition, deadline);
  pthread_mutex_lock(mutex);
  return world_now() >= deadline ? ETIMEDOUT : 0;
}

REPLACE(int, pthread_cond_wait, (pthread_cond_t * condition, pthread_mutex_t *mutex)) {
  return await_condition(condition, mutex, NEVER);
}

REPLACE(int, pthread_cond_clockwait,
        (pthread_cond_t * condition, pthread_mutex_t *mutex, clockid_t clock,
         const struct timespec *until)) {
  (void)clock;
  return await_condition(condition, mutex, time_of(until));
}

REPLACE(int, pthread_cond_broadcast, (pthread_cond_t * condition)) {
  world_wake(world_process(), condition);
  return 0;
}

REPLACE(int, pthread_cond_signal, (pthread_cond_t * condition)) {
  return pthread_cond_broadcast(condition);
}

REPLACE(void, wakeup_sleep, (struct wakeup * wakeup, unsigned count, int64_t deadline)) {
  world_preempt();
  if (wakeup_count(wakeup) == count)
    world_wait(wakeup, deadline);
}

REPLACE(void, wakeup_all, (struct wakeup * wakeup)) {
  wakeup->count++;
  world_wake(world_process(), wakeup);
  world_preempt();
}

/* ---- The clock ---- */

REPLACE(int, clock_gettime, (clockid_t clock, struct timespec *time)) {
  if (!world_thread())
    return REAL(clock_gettime)(clock, time);
  world_preempt();
  *time = clock_timespec(world_now());
  return 0;
}

REPLACE(int, nanosleep, (const struct timespec *time, struct timespec *rest)) {
  (void)rest;
  world_sleep(time_of(time));
  return 0;
}

REPLACE(int, clock_nanosleep,
        (clockid_t clock, int flags, const struct timespec *time, struct timespec *rest)) {
  (void)clock, (void)rest;
  world_sleep(time_of(time) - (flags & TIMER_ABSTIME ? world_now() : 0));
  return 0;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
