#include "van/zmq/context.h"

#include "base/clock.h"
#include "base/text.h"
#include "base/thread.h"

#include <errno.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SOCKETS_OF_A_LINK 3
#define SPARE_SOCKETS 1024 /* closed ones count until ZeroMQ has reaped them */

/* ZeroMQ needs two threads. The others leave room for threads that start meanwhile, in this
 * process or another. */
#define TRIAL_THREADS 8
/* The C library reserves this much to make a thread's heap, whose growth then needs no more. */
#define TRIAL_ADDRESS_SPACE (3 * 64 * MIB)

struct trial_thread {
  pthread_t handle;
  pthread_mutex_t *release;
  long id;
};

static void *wait_for_release(void *context) {
  struct trial_thread *thread = context;
  thread->id = syscall(SYS_gettid);
  pthread_mutex_lock(thread->release);
  pthread_mutex_unlock(thread->release);
  return NULL;
}

/* A thread counts against the limit for a moment after it has been joined. */
static void end_trial_thread(const struct trial_thread *thread) {
  pthread_join(thread->handle, NULL);
  for (int64_t deadline = clock_now() + SECOND;
       syscall(SYS_tgkill, getpid(), thread->id, 0) == 0 && clock_now() < deadline;)
    sched_yield();
}

static pslite_status try_address_space(struct error *error) {
  void *room = mmap(NULL, TRIAL_ADDRESS_SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED)
    return FAIL(error, PSLITE_NO_MEMORY,
                "it needs %s of free address space. Raise the limit (ulimit -v)",
                size_text(TRIAL_ADDRESS_SPACE).text);
  munmap(room, TRIAL_ADDRESS_SPACE);
  return PSLITE_OK;
}

static pslite_status try_threads_and_memory(struct error *error) {
  pthread_mutex_t release = PTHREAD_MUTEX_INITIALIZER;
  struct trial_thread threads[TRIAL_THREADS];
  pslite_status status = PSLITE_OK;
  size_t count = 0;
  pthread_mutex_lock(&release);
  while (count < TRIAL_THREADS && status == PSLITE_OK) {
    threads[count].release = &release;
    status = thread_start(&threads[count].handle, "pslite-trial", wait_for_release, &threads[count],
                          error);
    count += status == PSLITE_OK;
  }
  if (status == PSLITE_OK)
    status = try_address_space(error);
  pthread_mutex_unlock(&release);
  while (count)
    end_trial_thread(&threads[--count]);
  return status;
}

/* ZeroMQ starts its threads with the first socket. */
static pslite_status start(struct zeromq_endpoint *endpoint, struct error *error) {
  void *context = zmq_ctx_new(), *first = NULL;
  size_t sockets = SOCKETS_OF_A_LINK * endpoint->expected_links + SPARE_SOCKETS;
  if (context)
    sockets = min_size(sockets, (size_t)zmq_ctx_get(context, ZMQ_SOCKET_LIMIT));
  if (context && zmq_ctx_set(context, ZMQ_MAX_SOCKETS, (int)sockets) == 0)
    first = zmq_socket(context, ZMQ_PAIR);
  if (first) {
    zmq_close(first);
    endpoint->context = context;
    return PSLITE_OK;
  }
  pslite_status status = FAIL_ERRNO(error, errno, "it cannot make a socket");
  while (context && zmq_ctx_term(context) != 0 && errno == EINTR)
    continue;
  return status;
}

pslite_status zeromq_start_context(struct zeromq_endpoint *endpoint, struct error *error) {
  pslite_status status = net_reserve_descriptors(
      ZEROMQ_CONTEXT_DESCRIPTORS + ZEROMQ_LINK_DESCRIPTORS, "the zmq van", error);
  if (status == PSLITE_OK)
    status = try_threads_and_memory(error);
  if (status == PSLITE_OK)
    status = start(endpoint, error);
  return status == PSLITE_OK ? status : FAIL(error, status, "ZeroMQ cannot start: %s", error->text);
}
