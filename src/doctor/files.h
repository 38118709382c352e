/* Reads the small files of /proc and /sys. */
#ifndef PSLITE_DOCTOR_FILES_H
#define PSLITE_DOCTOR_FILES_H

#include "base/text.h"

#include <glob.h>

/* Returns the escaped first line of the file at the formatted path, or "" if it cannot be read. */
struct short_text files_line(const char *format, ...) PRINTF_LIKE(1, 2);

/* Returns the decimal or 0x number that `line` begins with. Returns SIZE_MAX if there is none or it
 * is negative. */
size_t files_number(struct short_text line);

/* Returns the sorted paths that match the formatted pattern. Free them with globfree. */
glob_t files_matching(const char *format, ...) PRINTF_LIKE(1, 2);

/* Returns the part of `path` after its last slash. */
const char *files_name(const char *path);

#endif
