#include "base/copy_threads.h"

#include <sched.h>
#include <string.h>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#define MIN_SLICE_SIZE (32 * KIB)

/* Copies come in quick succession, and one takes less time than waking a thread does. */
#define POLL_TIME (100 * MICROSECOND)

/* Ordinary stores first read each line of the destination, and a device then has to fetch the lines
 * from the caches of several cores. */
void copy_uncached(char *to, const char *from, size_t size) {
  size_t done = 0;
#ifdef __SSE2__
  for (; (uintptr_t)to % sizeof(__m128i) == 0 && done + CACHE_LINE <= size; done += CACHE_LINE) {
    /* The processor's own prefetcher stops at the end of each page. */
    __builtin_prefetch((const void *)((uintptr_t)from + done + 4 * KIB), 0, 1);
    for (size_t at = done; at < done + CACHE_LINE; at += sizeof(__m128i))
      _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
  }
  _mm_sfence();
#endif
  memcpy(to + done, from + done, size - done);
}

/* Returns false if no slice is left. */
static bool copy_slice(struct copy_threads *threads) {
  unsigned left = atomic_load(&threads->unclaimed);
  while (left && !atomic_compare_exchange_weak(&threads->unclaimed, &left, left - 1)) {
  }
  if (!left)
    return false;
  size_t offset = (left - 1) * threads->slice_size;
  copy_uncached(threads->to + offset, threads->from + offset,
                min_size(threads->slice_size, threads->size - offset));
  atomic_fetch_sub(&threads->unfinished, 1);
  return true;
}

static void *run(void *context) {
  struct copy_threads *threads = context;
  for (int64_t busy_at = 0;;) {
    unsigned count = wakeup_count(&threads->wakeup);
    if (atomic_load(&threads->is_stopping))
      return NULL;
    if (copy_slice(threads))
      busy_at = clock_now();
    else if (clock_now() - busy_at < POLL_TIME)
      cpu_relax();
    else
      wakeup_sleep(&threads->wakeup, count, NEVER);
  }
}

/* A thread that cannot be started only makes the copies slower. */
void copy_threads_start(struct copy_threads *threads, unsigned count) {
  struct error ignored;
  threads->has_started = true;
  while (threads->count < min_size(count, MAX_COPY_THREADS) &&
         thread_start(&threads->threads[threads->count], "pslite-copy", run, threads, &ignored) ==
             PSLITE_OK)
    threads->count++;
}

/* Together with the caller, the threads take at most half of its cores. */
static unsigned suitable_count(void) {
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 0;
  return cores < 2 ? 0 : (unsigned)cores / 2 - 1;
}

static void share_copy(struct copy_threads *threads, void *to, const void *from, size_t size) {
  threads->to = to;
  threads->from = from;
  threads->size = size;
  threads->slice_size = round_up((size - 1) / (threads->count + 1) + 1, MIN_SLICE_SIZE);
  unsigned slice_count = (unsigned)((size - 1) / threads->slice_size + 1);
  atomic_store(&threads->unfinished, slice_count);
  atomic_store(&threads->unclaimed, slice_count);
  wakeup_all(&threads->wakeup);
  while (copy_slice(threads)) {
  }
  /* The thread that has the last slice may be waiting for this core. */
  for (unsigned tries = 1; atomic_load(&threads->unfinished); tries++) {
    if (tries % 1024)
      cpu_relax();
    else
      sched_yield();
  }
}

void copy_threads_copy(struct copy_threads *threads, void *to, const void *from, size_t size) {
  if (size <= MIN_SLICE_SIZE || !lock_try(&threads->lock)) {
    memcpy(to, from, size);
    return;
  }
  if (!threads->has_started)
    copy_threads_start(threads, suitable_count());
  if (threads->count)
    share_copy(threads, to, from, size);
  else
    memcpy(to, from, size);
  lock_give(&threads->lock);
}

void copy_threads_stop(struct copy_threads *threads) {
  atomic_store(&threads->is_stopping, true);
  wakeup_all(&threads->wakeup);
  while (threads->count)
    pthread_join(threads->threads[--threads->count], NULL);
}
