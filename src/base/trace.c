#include "base/trace.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "base/thread.h"
#include "pslite/server.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define BATCH_SPANS 65536
#define WRITE_INTERVAL (200 * MILLISECOND)
#define TEXT_CAPACITY MIB
#define LONGEST_SPAN_TEXT KIB
/* The wait for the file's lock has a limit, because the node that holds it may be frozen. */
#define LOCK_TIMEOUT (5 * SECOND)
#define ENDING "\n]\n"
#define ENDING_SIZE (sizeof ENDING - 1)

struct batch {
  size_t count;
  struct trace_span spans[BATCH_SPANS];
};

struct trace {
  struct log *log;
  struct quoted_text path;
  int descriptor;
  pthread_t thread;
  bool has_thread;
  struct wakeup wakeup;
  atomic_bool closing;

  pthread_mutex_t lock; /* guards the next two fields and the batch that is filling */
  struct batch *filling;
  uint64_t left_out;

  /* After trace_start, only the trace's thread uses the fields below. */
  int server_rank;
  int worker_rank;
  int64_t epoch; /* added to a monotonic time, it gives the wall-clock time that hosts share */
  bool is_broken;
  size_t text_size;
  char text[TEXT_CAPACITY]; /* events, each after a comma */
  struct batch batches[2];
};

static void warn(struct trace *trace, const char *cause) {
  log_write(trace->log, PSLITE_LOG_WARNING,
            "PSLITE_TRACE is %s, which can't be written: %s.\n  The job continues without this "
            "node's trace.",
            trace->path.text, cause);
}

/* ---- The file ---- */

/* This function and the next return 0 or an errno. */
static int lock_file(int descriptor) {
  int64_t deadline = clock_now() + LOCK_TIMEOUT;
  while (flock(descriptor, LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK || clock_now() >= deadline)
      return errno;
    nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
  }
  return 0;
}

static int write_at(int descriptor, const char *bytes, size_t size, off_t offset) {
  for (size_t done = 0; done < size;) {
    ssize_t written = pwrite(descriptor, bytes + done, size - done, offset + (off_t)done);
    if (written < 0 && errno != EINTR)
      return errno;
    done += written < 0 ? 0 : (size_t)written;
  }
  return 0;
}

/* Overwrites the end of the JSON array with the new events and a new end. If the disk is full, the
 * file stays as it was. */
static int append_text(struct trace *trace) {
  int descriptor = trace->descriptor;
  struct stat file;
  if (fstat(descriptor, &file) != 0)
    return errno;
  off_t end = file.st_size > (off_t)ENDING_SIZE ? file.st_size - (off_t)ENDING_SIZE : 0;
  if (end == 0)
    trace->text[0] = '[';
  memcpy(trace->text + trace->text_size, ENDING, ENDING_SIZE);
  int number = write_at(descriptor, trace->text, trace->text_size + ENDING_SIZE, end);
  if (number && ftruncate(descriptor, end ? file.st_size : 0) == 0 && end)
    write_at(descriptor, ENDING, ENDING_SIZE, end);
  return number;
}

static void write_text(struct trace *trace) {
  if (trace->text_size && !trace->is_broken) {
    int number = lock_file(trace->descriptor);
    if (!number) {
      number = append_text(trace);
      flock(trace->descriptor, LOCK_UN);
    }
    trace->is_broken = number != 0;
    if (number)
      warn(trace,
           number == EWOULDBLOCK ? "another process keeps it locked" : errno_text(number).text);
  }
  trace->text_size = 0;
}

/* ---- The events ---- */

#define ADD_EVENT(trace, format, ...)                                                              \
  ((trace)->text_size += (size_t)snprintf((trace)->text + (trace)->text_size,                      \
                                          LONGEST_SPAN_TEXT / 2, ",\n{" format "}", __VA_ARGS__))

/* Returns the process id under which a role appears, so that workers sort before servers. Real ids
 * are not used, because two hosts may have the same one. */
static int process_of(const struct trace *trace, unsigned role) {
  return role == PSLITE_WORKER ? 100000 + trace->worker_rank : 200000 + trace->server_rank;
}

static void add_name(struct trace *trace, unsigned role, int rank) {
  if (rank >= 0)
    ADD_EVENT(trace,
              "\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,\"args\":{\"name\":\"%s %d\"}",
              process_of(trace, role), role_name(role), rank);
}

/* Requests overlap in time, so a span becomes asynchronous events. `id` is unique within the
 * node. */
static void add_span(struct trace *trace, const struct trace_span *span, uint64_t id) {
  const char *name = span->operation == PSLITE_PUSH   ? "push"
                     : span->operation == PSLITE_PULL ? "pull"
                                                      : "push-pull";
  int process = process_of(trace, span->role);
  char common[160];
  (void)snprintf(
      common, sizeof common,
      "\"cat\":\"pslite\",\"name\":\"%s\",\"pid\":%d,\"tid\":%d,\"id2\":{\"local\":\"0x%" PRIx64
      "\"}",
      name, process, process, id);
  int64_t began = trace->epoch + span->began;
  int64_t ended = trace->epoch + span->ended;
  ADD_EVENT(trace,
            "\"ph\":\"b\",%s,\"ts\":%" PRId64 ".%03d,\"args\":{\"%s\":%d,\"app\":%" PRIu32
            ",\"priority\":%" PRId32 ",\"key\":\"%" PRIu64 "\",\"keys\":%" PRIu64
            ",\"pushed\":%" PRIu64 ",\"pulled\":%" PRIu64 ",\"status\":\"%s\"}",
            common, began / MICROSECOND, (int)(began % MICROSECOND),
            span->role == PSLITE_WORKER ? "server" : "worker", span->peer, span->app,
            span->priority, span->first_key, span->key_count, span->pushed_bytes,
            span->pulled_bytes, pslite_status_name(span->status));
  ADD_EVENT(trace, "\"ph\":\"e\",%s,\"ts\":%" PRId64 ".%03d", common, ended / MICROSECOND,
            (int)(ended % MICROSECOND));
}

static void write_batch(struct trace *trace, uint64_t *next_id) {
  pthread_mutex_lock(&trace->lock);
  struct batch *batch = trace->filling;
  trace->filling = &trace->batches[batch == &trace->batches[0]];
  pthread_mutex_unlock(&trace->lock);
  for (size_t i = 0; i < batch->count && !trace->is_broken; i++) {
    if (trace->text_size + LONGEST_SPAN_TEXT + ENDING_SIZE > TEXT_CAPACITY)
      write_text(trace);
    add_span(trace, &batch->spans[i], (*next_id)++);
  }
  batch->count = 0;
  write_text(trace);
}

/* The processes' names are written with the first span, or at the end. Before the job runs, another
 * node may still empty the file. */
static void *run(void *context) {
  struct trace *trace = context;
  uint64_t next_id = (uint64_t)(trace->epoch + clock_now()); /* above the ids of a replaced node */
  add_name(trace, PSLITE_WORKER, trace->worker_rank);
  add_name(trace, PSLITE_SERVER, trace->server_rank);
  for (bool is_last = false; !is_last;) {
    unsigned count = wakeup_count(&trace->wakeup);
    is_last = atomic_load(&trace->closing);
    pthread_mutex_lock(&trace->lock);
    bool has_spans = trace->filling->count > 0;
    pthread_mutex_unlock(&trace->lock);
    if (has_spans || is_last)
      write_batch(trace, &next_id);
    if (!is_last)
      wakeup_sleep(&trace->wakeup, count, clock_now() + WRITE_INTERVAL);
  }
  return NULL;
}

/* ---- For the node ---- */

struct trace *trace_open(const char *path, struct log *log) {
  struct trace *trace = *path ? calloc(1, sizeof *trace) : NULL;
  if (!trace) {
    if (*path)
      log_write(log, PSLITE_LOG_WARNING, "there is no memory for PSLITE_TRACE");
    return NULL;
  }
  trace->log = log;
  trace->path = text_quote(path);
  trace->filling = &trace->batches[0];
  pthread_mutex_init(&trace->lock, NULL);
  trace->descriptor = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666);
  struct stat file;
  if (trace->descriptor < 0 || fstat(trace->descriptor, &file) != 0)
    warn(trace, errno_text(errno).text);
  else if (!S_ISREG(file.st_mode))
    warn(trace, "it is not a plain file");
  else
    return trace;
  trace_close(trace);
  return NULL;
}

void trace_start(struct trace *trace, int server_rank, int worker_rank, bool empties) {
  if (!trace)
    return;
  struct timespec wall;
  clock_gettime(CLOCK_REALTIME, &wall);
  trace->epoch = wall.tv_sec * SECOND + wall.tv_nsec - clock_now();
  trace->server_rank = server_rank;
  trace->worker_rank = worker_rank;
  struct error error = {0};
  if (empties && ftruncate(trace->descriptor, 0) != 0)
    warn(trace, errno_text(errno).text);
  else if (thread_start(&trace->thread, "pslite-trace", run, trace, &error) != PSLITE_OK)
    warn(trace, error.text);
  else
    trace->has_thread = true;
}

void trace_record(struct trace *trace, const struct trace_span *span) {
  pthread_mutex_lock(&trace->lock);
  struct batch *batch = trace->filling;
  if (batch->count < BATCH_SPANS)
    batch->spans[batch->count++] = *span;
  else
    trace->left_out++;
  bool is_time_to_write = batch->count == BATCH_SPANS / 4;
  pthread_mutex_unlock(&trace->lock);
  if (is_time_to_write)
    wakeup_all(&trace->wakeup);
}

void trace_close(struct trace *trace) {
  if (!trace)
    return;
  if (trace->has_thread) {
    atomic_store(&trace->closing, true);
    wakeup_all(&trace->wakeup);
    pthread_join(trace->thread, NULL);
  }
  if (trace->has_thread && trace->left_out)
    log_write(trace->log, PSLITE_LOG_WARNING,
              "the trace lacks %" PRIu64 " requests, which came faster than %s could be written",
              trace->left_out, trace->path.text);
  if (trace->descriptor >= 0)
    close(trace->descriptor);
  pthread_mutex_destroy(&trace->lock);
  free(trace);
}
