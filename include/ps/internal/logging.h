// Chooses the LOG and CHECK macros that a program gets. If it has defined them already, it keeps
// them. Otherwise it gets dmlc-core's if that header is found and PSLITE_USE_DMLC_CORE is not 0, or
// else those of log_macros.h. The other headers here use none of these macros.
#ifndef PS_INTERNAL_LOGGING_H_
#define PS_INTERNAL_LOGGING_H_

#if !defined(PSLITE_USE_DMLC_CORE) && defined(__has_include)
#if __has_include(<dmlc/logging.h>)
#define PSLITE_USE_DMLC_CORE 1
#endif
#endif

#if !defined(PSLITE_USE_DMLC_CORE) || !PSLITE_USE_DMLC_CORE
#include "ps/internal/log_macros.h"
#elif !defined(LOG)
#include "ps/internal/unprintable.h"

#include <dmlc/logging.h>
#endif

#endif
