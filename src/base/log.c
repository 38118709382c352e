#include "base/log.h"

#include "base/error.h"
#include "base/text.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
  NAME_CAPACITY = 64,
  LINE_CAPACITY = 4096 /* a pipe keeps a write of this size whole */
};

struct log {
  log_output output;
  void *context;
  atomic_int level;
  pthread_mutex_t lock; /* guards the rest; never held during output */
  char name[NAME_CAPACITY];
  char steps[LOG_STEP_COUNT][ERROR_CAPACITY]; /* each is written once */
};

struct log *log_create(log_output output, void *context) {
  struct log *log = calloc(1, sizeof *log);
  if (!log)
    return NULL;
  log->output = output;
  log->context = context;
  atomic_init(&log->level, PSLITE_LOG_WARNING);
  pthread_mutex_init(&log->lock, NULL);
  return log;
}

void log_destroy(struct log *log) {
  if (!log)
    return;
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

/* A reader of stderr that has gone must not end the process with SIGPIPE. */
static void write_stderr(const char *line, size_t size) {
  sigset_t pipe_signal;
  sigset_t previous;
  sigemptyset(&pipe_signal);
  sigaddset(&pipe_signal, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &pipe_signal, &previous);
  ssize_t written = 0;
  do
    written = write(STDERR_FILENO, line, size);
  while (written < 0 && errno == EINTR);
  if (written < 0 && errno == EPIPE && !sigismember(&previous, SIGPIPE))
    sigtimedwait(&pipe_signal, NULL, &(struct timespec){0});
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

PRINTF_LIKE(3, 0)
static void emit(struct log *log, pslite_log_level level, const char *format, va_list arguments) {
  char line[LINE_CAPACITY];
  pthread_mutex_lock(&log->lock);
  size_t size =
      (size_t)snprintf(line, sizeof line, "pslite%s%s: ", log->name[0] ? " " : "", log->name);
  pthread_mutex_unlock(&log->lock);
  (void)vsnprintf(line + size, sizeof line - size, format, arguments);
  if (log->output) {
    log->output(log->context, level, line);
    return;
  }
  size = strlen(line);
  line[size] = '\n';
  write_stderr(line, size + 1);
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
