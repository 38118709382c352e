/* Lets a test set the message of a copy of src/base that it has loaded with dlopen. */
#include "base/error.h"

PSLITE_API void plugin_fail(const char *message);

void plugin_fail(const char *message) {
  error_set(&thread_error, "%s", message);
}
