#include "base/thread.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

pslite_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *context,
                           struct error *error) {
  /* These signals stay unblocked, so that a fault reaches the application's crash handler. */
  static const int synchronous[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGABRT};
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  for (size_t i = 0; i < COUNT_OF(synchronous); i++)
    sigdelset(&blocked, synchronous[i]);
  pthread_sigmask(SIG_SETMASK, &blocked, &previous);
  int number = pthread_create(thread, NULL, run, context);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  if (number != 0)
    return FAIL(error, PSLITE_SYSTEM,
                "could not start the thread %s: %s.\n  Check the limits on threads (ulimit -u, the "
                "cgroup's pids.max) and on memory (ulimit -v).",
                name, errno_text(number).text);

  char short_name[16] = ""; /* the kernel's limit on a thread's name */
  text_append(short_name, sizeof short_name, "%s", name);
  pthread_setname_np(*thread, short_name);
  return PSLITE_OK;
}

/* The sleeper first counts itself, and the kernel then compares the count. The waker first changes
 * the count, and then looks for sleepers. At least one of them therefore sees the other. */
void wakeup_sleep(struct wakeup *wakeup, unsigned count, int64_t deadline) {
  int saved = errno;
  struct timespec until = clock_timespec(deadline < 0 ? 0 : deadline);
  atomic_fetch_add(&wakeup->sleepers, 1);
  syscall(SYS_futex, &wakeup->count, FUTEX_WAIT_BITSET_PRIVATE, count,
          deadline == NEVER ? NULL : &until, NULL, FUTEX_BITSET_MATCH_ANY);
  atomic_fetch_sub(&wakeup->sleepers, 1);
  errno = saved;
}

void wakeup_all(struct wakeup *wakeup) {
  atomic_fetch_add(&wakeup->count, 1);
  if (atomic_load(&wakeup->sleepers) > 0)
    syscall(SYS_futex, &wakeup->count, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}
