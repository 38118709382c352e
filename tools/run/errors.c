#include "run/run.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

bool print_system_error(const char *what) {
  int error = errno;
  fprintf(stderr, "pslite run: cannot %s: %s\n", what, strerror(error));
  if (error == EMFILE)
    fputs("  It needs four descriptors for each node: raise the hard limit (ulimit -Hn).\n",
          stderr);
  return false;
}
