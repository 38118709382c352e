// For programs that include the dmlc/logging.h that comes with ps-lite. dmlc-core's own header
// takes its place wherever that lies on the include path.
#pragma GCC system_header

#if (!defined(PSLITE_USE_DMLC_CORE) || PSLITE_USE_DMLC_CORE) && __has_include_next(<dmlc/logging.h>)
#include_next <dmlc/logging.h>
#else
#include "ps/internal/log_macros.h"
#endif
