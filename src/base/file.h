/* Reads the small files of /proc and /sys. */
#ifndef PSLITE_BASE_FILE_H
#define PSLITE_BASE_FILE_H

#include "base/text.h"

/* Returns the start of the first line of the file at the formatted path, without the newline.
 * Returns "" if the file cannot be read. */
struct short_text file_first_line(const char *format, ...) PRINTF_LIKE(1, 2);

#endif
