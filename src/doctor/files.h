/* Reads the small files of /proc and /sys. */
#ifndef PSLITE_DOCTOR_FILES_H
#define PSLITE_DOCTOR_FILES_H

#include "base/text.h"

#include <glob.h>

/* The first line of the file at that path, escaped; "" if it can't be read. */
struct short_text files_line(const char *format, ...) PRINTF_LIKE(1, 2);

/* The number that `line` begins with, in decimal or with 0x; SIZE_MAX if none, or negative. */
size_t files_number(struct short_text line);

/* The paths that match that pattern, sorted. Free them with globfree. */
glob_t files_matching(const char *format, ...) PRINTF_LIKE(1, 2);

/* What follows the last slash. */
const char *files_name(const char *path);

#endif
