#include "base/file.h"

#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct short_text file_first_line(const char *format, ...) {
  char path[PATH_MAX];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(path, sizeof path, format, arguments);
  va_end(arguments);
  struct short_text line = {""};
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0)
    return line;
  if (read(file, line.text, sizeof line.text - 1) > 0)
    line.text[strcspn(line.text, "\n")] = '\0';
  close(file);
  return line;
}
