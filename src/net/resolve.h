/* Turns the host that a setting names into a numeric address. */
#ifndef PSLITE_NET_RESOLVE_H
#define PSLITE_NET_RESOLVE_H

#include "base/error.h"
#include "net/net.h"

struct resolved {
  char host[HOST_CAPACITY]; /* the best of the host's addresses */
  bool is_name; /* the text was a name, and not a name of loopback such as "localhost" */
  bool several; /* the name has further addresses */
  /* The text is a name of this host that /etc/hosts maps to loopback, as Debian does with
   * 127.0.1.1. Unlike "localhost", that name resolves to another address on other hosts. */
  bool loopback_here_only;
};

/* Resolves `name`, which came from the setting `variable`. It tries at least once, and logs and
 * retries until `deadline`. It prefers an address with a route, then one that is not loopback, then
 * one of `family`. */
pslite_status net_resolve(const char *variable, const char *name, int family, struct log *log,
                          int64_t deadline, struct resolved *resolved, struct error *error);

#endif
