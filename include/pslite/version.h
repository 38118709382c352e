/* These functions report the version of pslite and the versions of the libraries that it uses. */
#ifndef PSLITE_VERSION_H
#define PSLITE_VERSION_H

#include "pslite/status.h"

#include <stddef.h>

#define PSLITE_VERSION_MAJOR 0
#define PSLITE_VERSION_MINOR 1
#define PSLITE_VERSION_PATCH 0

#ifdef __cplusplus
extern "C" {
#endif

/* Returns the version of the library that is running, as "major.minor.patch". */
PSLITE_API const char *pslite_version(void);

/* Writes one line for each library that pslite uses. The line gives the version that is installed
 * on this host, or "not found". The text is meant for people, not for parsing. Like snprintf, the
 * function truncates the text to `capacity` and returns its full length. */
PSLITE_API size_t pslite_describe_libraries(char *text, size_t capacity);

#ifdef __cplusplus
}
#endif
#endif
