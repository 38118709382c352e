#include "doctor/files.h"

#include "base/file.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct short_text files_line(const char *format, ...) {
  char path[PATH_MAX];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(path, sizeof path, format, arguments);
  va_end(arguments);
  struct short_text raw = file_first_line("%s", path), line;
  text_escape(line.text, sizeof line.text, raw.text, strlen(raw.text));
  return line;
}

size_t files_number(struct short_text line) {
  return line.text[0] >= '0' && line.text[0] <= '9' ? strtoull(line.text, NULL, 0) : SIZE_MAX;
}

glob_t files_matching(const char *format, ...) {
  char pattern[PATH_MAX];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(pattern, sizeof pattern, format, arguments);
  va_end(arguments);
  glob_t found = {0};
  glob(pattern, 0, NULL, &found);
  return found;
}

const char *files_name(const char *path) {
  const char *slash = strrchr(path, '/');
  return slash ? slash + 1 : path;
}
