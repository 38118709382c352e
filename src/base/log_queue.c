#include "base/log_queue.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/list.h"
#include "base/thread.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#define MAX_QUEUED_BYTES (256 * KIB)
/* An output that takes longer than this for one line counts as stalled, until the queue is
 * empty. */
#define STALL_TIME (100 * MILLISECOND)
/* A line that takes this long is slow. After consecutive slow lines have taken STALL_TIME, callers
 * stop waiting for the output. */
#define SLOW_LINE_TIME MILLISECOND
#define FLUSH_TIME SECOND

struct line {
  struct list entry;
  pslite_log_level level;
  char text[];
};

enum writer_state { WRITER_NONE, WRITER_RUNNING, WRITER_ENDING };

struct log_queue {
  log_output output;
  void *context;
  pthread_mutex_t lock; /* guards the fields below; never held during output */
  pthread_cond_t changed;
  enum writer_state writer;
  pthread_t thread;
  struct list lines;
  size_t queued_bytes, dropped;
  uint64_t added, written;
  int64_t slow_time; /* the time that the latest consecutive slow lines took */
  bool is_stalled;
  bool is_orphaned; /* the owner has gone, so the writer frees the queue when stderr unblocks */
};

struct log_queue *log_queue_create(log_output output, void *context) {
  struct log_queue *queue = malloc(sizeof *queue);
  if (!queue)
    return NULL;
  *queue = (struct log_queue){.output = output,
                              .context = context,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER};
  list_init(&queue->lines);
  return queue;
}

static void free_queue(struct log_queue *queue) {
  LIST_EACH (entry, &queue->lines)
    free(CONTAINER_OF(entry, struct line, entry));
  pthread_cond_destroy(&queue->changed);
  pthread_mutex_destroy(&queue->lock);
  free(queue);
}

static bool stderr_has_room(int milliseconds) {
  return poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, milliseconds) == 1;
}

/* Writes a line to stderr, and waits for room even if stderr is non-blocking. Returns 0 or an
 * errno. */
static int write_whole(const char *line) {
  size_t size = strlen(line);
  for (size_t done = 0; done <= size;) {
    struct iovec parts[] = {{(char *)line + done, size - done}, {(char *)"\n", 1}};
    ssize_t written = writev(STDERR_FILENO, parts, COUNT_OF(parts));
    if (written > 0)
      done += (size_t)written;
    else if (written == 0)
      return EIO;
    else if (errno == EAGAIN)
      (void)stderr_has_room(-1);
    else if (errno != EINTR)
      return errno;
  }
  return 0;
}

/* Blocks SIGPIPE during the write, so that a closed pipe on stderr does not end the process. */
static void write_stderr(const char *line) {
  sigset_t pipe_signal;
  sigset_t previous;
  sigemptyset(&pipe_signal);
  sigaddset(&pipe_signal, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &pipe_signal, &previous);
  if (write_whole(line) == EPIPE && !sigismember(&previous, SIGPIPE))
    sigtimedwait(&pipe_signal, NULL, &(struct timespec){0});
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

/* Releases the queue's lock during the write. */
static void write_line(struct log_queue *queue, pslite_log_level level, const char *line) {
  pthread_mutex_unlock(&queue->lock);
  if (queue->output)
    queue->output(queue->context, level, line);
  else
    write_stderr(line);
  pthread_mutex_lock(&queue->lock);
}

static void write_next(struct log_queue *queue) {
  struct line *line = CONTAINER_OF(queue->lines.next, struct line, entry);
  list_remove(&line->entry);
  queue->queued_bytes -= strlen(line->text);
  int64_t began_at = clock_now();
  write_line(queue, line->level, line->text);
  int64_t took = clock_now() - began_at;
  queue->slow_time = took < SLOW_LINE_TIME ? 0 : queue->slow_time + took;
  free(line);
  if (list_empty(&queue->lines) && queue->dropped) {
    char notice[128];
    (void)snprintf(notice, sizeof notice,
                   "pslite: %zu messages were dropped while the log's output was blocked",
                   queue->dropped);
    queue->dropped = 0;
    write_line(queue, PSLITE_LOG_WARNING, notice);
  }
  queue->written++;
  queue->is_stalled &= !list_empty(&queue->lines);
  pthread_cond_broadcast(&queue->changed);
}

static void *run_writer(void *context) {
  struct log_queue *queue = context;
  pthread_mutex_lock(&queue->lock);
  while (!queue->is_orphaned && (queue->writer == WRITER_RUNNING || !list_empty(&queue->lines))) {
    if (list_empty(&queue->lines))
      pthread_cond_wait(&queue->changed, &queue->lock);
    else
      write_next(queue);
  }
  bool is_orphaned = queue->is_orphaned;
  pthread_mutex_unlock(&queue->lock);
  if (is_orphaned)
    free_queue(queue);
  return NULL;
}

static bool start_writer(struct log_queue *queue) {
  if (queue->writer != WRITER_NONE)
    return queue->writer == WRITER_RUNNING;
  struct error ignored = {0};
  if (thread_start(&queue->thread, "pslite-log", run_writer, queue, &ignored) == PSLITE_OK)
    queue->writer = WRITER_RUNNING;
  return queue->writer == WRITER_RUNNING;
}

static bool await_written(struct log_queue *queue, uint64_t count, int64_t timeout) {
  struct timespec until = clock_timespec(clock_now() + timeout);
  while (queue->written < count &&
         pthread_cond_clockwait(&queue->changed, &queue->lock, CLOCK_MONOTONIC, &until) == 0)
    continue;
  return queue->written >= count;
}

void log_queue_add(struct log_queue *queue, pslite_log_level level, const char *text) {
  size_t size = strlen(text);
  pthread_mutex_lock(&queue->lock);
  bool has_room = queue->queued_bytes + size <= MAX_QUEUED_BYTES;
  struct line *line = has_room && start_writer(queue) ? malloc(sizeof *line + size + 1) : NULL;
  if (line) {
    line->level = level;
    memcpy(line->text, text, size + 1);
    list_append(&queue->lines, &line->entry);
    queue->queued_bytes += size;
    uint64_t count = ++queue->added;
    pthread_cond_broadcast(&queue->changed);
    if (!queue->is_stalled && queue->slow_time < STALL_TIME &&
        !await_written(queue, count, STALL_TIME))
      queue->is_stalled = true;
  } else if (queue->written == queue->added && (queue->output || stderr_has_room(0))) {
    /* The writer thread or the line could not be made. Write directly, because a process that is
     * out of threads or memory needs its messages most. */
    write_line(queue, level, text);
  } else {
    queue->dropped++;
  }
  pthread_mutex_unlock(&queue->lock);
}

/* Returns false if the writer is still blocked on stderr. For the application's own output function
 * the wait has no limit, because that function must not be called later. */
static bool end_writer(struct log_queue *queue) {
  if (queue->writer == WRITER_NONE)
    return true;
  if (!queue->output &&
      !await_written(queue, queue->added, queue->writer == WRITER_RUNNING ? FLUSH_TIME : 0)) {
    queue->writer = WRITER_ENDING;
    return false;
  }
  queue->writer = WRITER_ENDING;
  pthread_cond_broadcast(&queue->changed);
  pthread_mutex_unlock(&queue->lock);
  pthread_join(queue->thread, NULL);
  pthread_mutex_lock(&queue->lock);
  queue->writer = WRITER_NONE;
  return true;
}

void log_queue_flush(struct log_queue *queue) {
  pthread_mutex_lock(&queue->lock);
  (void)end_writer(queue);
  pthread_mutex_unlock(&queue->lock);
}

void log_queue_destroy(struct log_queue *queue) {
  pthread_mutex_lock(&queue->lock);
  bool has_ended = end_writer(queue);
  queue->is_orphaned = !has_ended;
  if (!has_ended)
    pthread_detach(queue->thread);
  pthread_mutex_unlock(&queue->lock);
  if (has_ended)
    free_queue(queue);
}
