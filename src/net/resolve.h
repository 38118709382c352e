/* Turns the host that a setting names into a numeric address. */
#ifndef PSLITE_NET_RESOLVE_H
#define PSLITE_NET_RESOLVE_H

#include "base/error.h"
#include "net/net.h"

struct resolved {
  char host[HOST_CAPACITY]; /* the best of its addresses */
  bool is_name;             /* it was not numeric, nor a name of loopback such as "localhost" */
  bool several;             /* it has others */
  /* It is a name of this host that /etc/hosts maps to loopback, as Debian does with 127.0.1.1.
   * Unlike "localhost", it gives other hosts another address. */
  bool loopback_here_only;
};

/* Tries at least once, and again until `deadline`, saying so. `variable` is for messages. The best
 * address is one with a route, then one that is not loopback, then one of `family`. */
pslite_status net_resolve(const char *variable, const char *name, int family, struct log *log,
                          int64_t deadline, struct resolved *resolved, struct error *error);

#endif
