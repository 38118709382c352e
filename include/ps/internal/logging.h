// Chooses whose LOG and CHECK a program gets: those that it has already, else dmlc-core's if that
// can be included (-DPSLITE_USE_DMLC_CORE=0 says not to), else ours. The face itself uses none.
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
#include <dmlc/logging.h>
#endif

#endif
