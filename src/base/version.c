#include "pslite/version.h"

#define DOTTED(major, minor, patch) #major "." #minor "." #patch
#define VERSION_TEXT(major, minor, patch) DOTTED(major, minor, patch)

const char *pslite_version(void) {
  return VERSION_TEXT(PSLITE_VERSION_MAJOR, PSLITE_VERSION_MINOR, PSLITE_VERSION_PATCH);
}
