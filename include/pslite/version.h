/* The versions of pslite and of the libraries under it. */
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

/* The running library's version, as "major.minor.patch". */
PSLITE_API const char *pslite_version(void);

/* Writes a line for each library that pslite uses, with the version found on this host or "not
 * found". The text is for people. Truncates and returns as snprintf does. */
PSLITE_API size_t pslite_describe_libraries(char *text, size_t capacity);

#ifdef __cplusplus
}
#endif
#endif
