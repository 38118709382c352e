/* Relays the nodes' output in complete lines, so that the output of two nodes is never mixed within
 * a line. */
#include "run/run.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

#define FIRST_CAPACITY ((size_t)4096)
#define LONGEST_LINE ((size_t)64 << 20) /* a longer line is written in pieces */

static volatile sig_atomic_t retries_stopped;

void relay_stop_retrying(void) {
  retries_stopped = 1;
}

/* Programs buffer their stdout unless it is a terminal. So if the frontend's stdout is a terminal,
 * each node gets a pseudo-terminal. */
static bool open_terminal(int target, int ends[2]) {
  struct termios modes;
  struct winsize size = {0};
  if (target != STDOUT_FILENO || tcgetattr(target, &modes) != 0)
    return false;
  modes.c_oflag &= ~(tcflag_t)OPOST;
  ioctl(target, TIOCGWINSZ, &size);
  if (openpty(&ends[0], &ends[1], NULL, &modes, &size) != 0)
    return false;
  fcntl(ends[0], F_SETFD, FD_CLOEXEC);
  fcntl(ends[1], F_SETFD, FD_CLOEXEC);
  return true;
}

bool relay_open(struct stream *stream, int target, const char *label) {
  int ends[2];
  if (!open_terminal(target, ends) && pipe2(ends, O_CLOEXEC) != 0)
    return false;
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  *stream = (struct stream){.source = ends[0], .sink = ends[1], .target = target};
  if (label)
    snprintf(stream->label, sizeof stream->label, "[%s] ", label);
  return true;
}

void relay_close(int *end) {
  if (*end >= 0)
    close(*end);
  *end = -1;
}

static bool write_all(int target, const char *bytes, size_t size) {
  while (size > 0) {
    ssize_t written = write(target, bytes, size);
    if (written >= 0) {
      bytes += written;
      size -= (size_t)written;
    } else if (errno == EAGAIN) {
      poll(&(struct pollfd){.fd = target, .events = POLLOUT}, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
    if (size > 0 && retries_stopped)
      return false;
  }
  return true;
}

static bool emit(const struct stream *stream, const char *line, size_t size) {
  return write_all(stream->target, stream->label, strlen(stream->label)) &&
         write_all(stream->target, line, size);
}

/* In a labelled stream a carriage return without a newline also ends a line, because progress bars
 * redraw their line that way. */
static bool ends_line(const struct stream *stream, size_t at) {
  const char *text = stream->line;
  return text[at] == '\n' ||
         (text[at] == '\r' && stream->label[0] && at + 1 < stream->used && text[at + 1] != '\n');
}

static bool emit_whole_lines(struct stream *stream, size_t unseen) {
  size_t start = 0;
  bool written = true;
  for (size_t at = unseen; at < stream->used; at++) {
    if (!ends_line(stream, at))
      continue;
    written = written && emit(stream, stream->line + start, at + 1 - start);
    start = at + 1;
  }
  stream->used -= start;
  if (start > 0)
    memmove(stream->line, stream->line + start, stream->used);
  return written;
}

static bool emit_rest(struct stream *stream, const char *ending) {
  size_t size = stream->used;
  stream->used = 0;
  return size == 0 ||
         (emit(stream, stream->line, size) && write_all(stream->target, ending, strlen(ending)));
}

static bool grow_buffer(struct stream *stream) {
  if (stream->used < stream->capacity)
    return true;
  size_t capacity = stream->capacity ? 2 * stream->capacity : FIRST_CAPACITY;
  char *line = capacity <= LONGEST_LINE ? realloc(stream->line, capacity) : NULL;
  if (!line)
    return stream->line && emit_rest(stream, "");
  stream->line = line;
  stream->capacity = capacity;
  return true;
}

ssize_t relay_read(struct stream *stream) {
  if (!grow_buffer(stream))
    return -1;
  size_t seen = stream->used;
  ssize_t size = read(stream->source, stream->line + seen, stream->capacity - seen);
  if (size < 0 && errno == EAGAIN)
    return 0;
  if (size <= 0) {
    relay_close(&stream->source);
    return emit_rest(stream, "\n") ? 0 : -1;
  }
  stream->used += (size_t)size;
  return emit_whole_lines(stream, seen ? seen - 1 : 0) ? size : -1;
}

bool relay_finish(struct stream *stream) {
  ssize_t size = 1;
  while (stream->source >= 0 && size > 0)
    size = relay_read(stream);
  bool written = size >= 0 && emit_rest(stream, "\n");
  relay_close(&stream->source);
  free(stream->line);
  stream->line = NULL;
  return written;
}
