#include "base/log.h"

#include "base/error.h"
#include "base/log_queue.h"
#include "base/text.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
  NAME_CAPACITY = 64,
  LINE_CAPACITY = 4096 /* a write of up to this size to a pipe is atomic */
};

struct log {
  struct log_queue *queue;
  atomic_int level;
  pthread_mutex_t lock; /* guards the rest; never held during output */
  char name[NAME_CAPACITY];
  char steps[LOG_STEP_COUNT][ERROR_CAPACITY]; /* each is written once */
};

struct log *log_create(log_output output, void *context) {
  struct log *log = calloc(1, sizeof *log);
  if (!log || !(log->queue = log_queue_create(output, context))) {
    free(log);
    return NULL;
  }
  atomic_init(&log->level, PSLITE_LOG_WARNING);
  pthread_mutex_init(&log->lock, NULL);
  return log;
}

void log_destroy(struct log *log) {
  if (!log)
    return;
  log_queue_destroy(log->queue);
  pthread_mutex_destroy(&log->lock);
  free(log);
}

void log_set_level(struct log *log, pslite_log_level level) {
  atomic_store(&log->level, level);
}

void log_set_name(struct log *log, const char *name) {
  pthread_mutex_lock(&log->lock);
  text_escape(log->name, sizeof log->name, name, strlen(name));
  pthread_mutex_unlock(&log->lock);
}

void log_flush(struct log *log) {
  log_queue_flush(log->queue);
}

PRINTF_LIKE(3, 0)
static void emit(struct log *log, pslite_log_level level, const char *format, va_list arguments) {
  char line[LINE_CAPACITY];
  pthread_mutex_lock(&log->lock);
  size_t size =
      (size_t)snprintf(line, sizeof line, "pslite%s%s: ", log->name[0] ? " " : "", log->name);
  pthread_mutex_unlock(&log->lock);
  (void)vsnprintf(line + size, sizeof line - size, format, arguments);
  log_queue_add(log->queue, level, line);
}

void log_write(struct log *log, pslite_log_level level, const char *format, ...) {
  if ((int)level > atomic_load(&log->level))
    return;
  int saved = errno;
  va_list arguments;
  va_start(arguments, format);
  emit(log, level, format, arguments);
  va_end(arguments);
  errno = saved;
}

void log_step(struct log *log, pslite_step step, const char *format, ...) {
  char message[ERROR_CAPACITY];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);

  pthread_mutex_lock(&log->lock);
  bool first = (unsigned)step < LOG_STEP_COUNT && !log->steps[step][0];
  if (first)
    memcpy(log->steps[step], message, strlen(message) + 1);
  pthread_mutex_unlock(&log->lock);
  log_write(log, first ? PSLITE_LOG_WARNING : PSLITE_LOG_DEBUG, "%s", message);
}

const char *log_step_message(struct log *log, pslite_step step) {
  pthread_mutex_lock(&log->lock);
  bool taken = (unsigned)step < LOG_STEP_COUNT && log->steps[step][0];
  pthread_mutex_unlock(&log->lock);
  return taken ? log->steps[step] : NULL;
}
