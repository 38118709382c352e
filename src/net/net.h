/* Addresses, routes and descriptors. IPv4 and IPv6 are equals here. */
#ifndef PSLITE_NET_NET_H
#define PSLITE_NET_NET_H

#include "base/error.h"
#include "config/settings.h"

#include <sys/socket.h>

#define HOST_CAPACITY 64 /* a numeric address, with its IPv6 scope */

/* Where a node is. All numeric, without brackets. */
struct hosts {
  char scheduler[HOST_CAPACITY];
  char advertised[HOST_CAPACITY]; /* where peers find this node */
  char listening[HOST_CAPACITY];  /* what its listeners bind, perhaps a wildcard */
  /* This node is on the scheduler's host, and can't know by which address other hosts reach that.
   * It listens on all, and each peer uses the one at which it reached the scheduler. */
  bool follows_scheduler;
};

/* Resolves the scheduler's name, trying again and saying so until `deadline`, and chooses this
 * node's addresses: from its settings, or else from the route to the scheduler. Blocks. */
pslite_status net_find_hosts(const struct settings *settings, struct log *log, int64_t deadline,
                             struct hosts *hosts, struct error *error);

/* "192.0.2.1:80" or "[2001:db8::1]:80". */
struct address_text {
  char text[HOST_CAPACITY + 8];
};
struct address_text net_join(const char *host, int port);
struct address_text net_format(const struct sockaddr *address);

/* Writes the numeric host and returns the port, or -1 for another family. An IPv4 address that is
 * mapped into IPv6 comes out as IPv4. */
int net_split(const struct sockaddr *address, char host[HOST_CAPACITY]);

/* Parses what net_join made. Numeric only, so it never blocks. */
pslite_status net_parse(const char *text, struct sockaddr_storage *address, socklen_t *size,
                        struct error *error);

/* Makes sure that `count` more descriptors can be opened, raising the soft limit only as far as
 * needed. The message of a failure names `purpose`, the limit and the fix. */
pslite_status net_reserve_descriptors(size_t count, const char *purpose, struct error *error);

/* Equal on two nodes that run under one kernel. A hint only: they may still not share a socket. */
struct machine_id {
  char text[64];
};
struct machine_id net_machine_id(void);

#endif
