/* Runs a test program again in a network namespace of its own. */
#ifndef PSLITE_TESTS_NET_NAMESPACE_H
#define PSLITE_TESTS_NET_NAMESPACE_H

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* The shell runs `script` there with `self` as $0. It goes through unshare(1), because a
 * sanitizer's threads would make unshare(2) fail. Returns an exit status if it can't. */
static inline int run_in_namespace(char *self, const char *script) {
  // NOLINTNEXTLINE(cert-env33-c): a fixed command
  if (system("unshare --map-root-user --net true") != 0) {
    fputs("skipped: this user can't make a network namespace\n", stderr);
    return 77;
  }
  execlp("unshare", "unshare", "--map-root-user", "--net", "sh", "-c", script, self, (char *)NULL);
  perror("unshare");
  return 1;
}

#endif
