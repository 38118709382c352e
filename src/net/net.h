/* Chooses a node's addresses, converts addresses to and from text, and reserves descriptors.
 * Everything here works with both IPv4 and IPv6. Any thread may call. */
#ifndef PSLITE_NET_NET_H
#define PSLITE_NET_NET_H

#include "base/error.h"
#include "config/settings.h"

#include <sys/socket.h>

#define HOST_CAPACITY 64 /* a numeric address, with its IPv6 scope */

/* The addresses that a node uses. All are numeric and have no brackets. */
struct hosts {
  char scheduler[HOST_CAPACITY];
  char advertised[HOST_CAPACITY]; /* where peers find this node */
  char listening[HOST_CAPACITY];  /* what this node's listeners bind, which may be a wildcard */
  /* This node is on the scheduler's host, and cannot know at which address other hosts reach that
   * host. It listens on all addresses, and each peer uses the address at which it reached the
   * scheduler. */
  bool follows_scheduler;
};

/* Resolves the scheduler's name, and chooses this node's addresses from its settings or else from
 * the route to the scheduler. While a name does not resolve, this logs that and retries until
 * `deadline`. */
pslite_status net_find_hosts(const struct settings *settings, struct log *log, int64_t deadline,
                             struct hosts *hosts, struct error *error);

/* Both return a text such as "192.0.2.1:80" or "[2001:db8::1]:80". */
struct address_text {
  char text[HOST_CAPACITY + 8];
};
struct address_text net_join(const char *host, int port);
struct address_text net_format(const struct sockaddr *address);

/* Writes the numeric host and returns the port, or -1 for another family. An IPv4 address that is
 * mapped into IPv6 comes out as IPv4. */
int net_split(const struct sockaddr *address, char host[HOST_CAPACITY]);

/* Parses a text that net_join has made. It accepts only numeric addresses, so it never blocks.
 * Returns false for any other text. */
bool net_parse(const char *text, struct sockaddr_storage *address, socklen_t *size);

/* Makes sure that `count` more descriptors can be opened, raising the soft limit only as far as
 * needed. The message of a failure names `purpose`, the limit and the fix. */
pslite_status net_reserve_descriptors(size_t count, const char *purpose, struct error *error);

/* Returns a text that is equal on two nodes that run under one kernel. This is only a hint: such
 * nodes may still be unable to share a socket. */
struct machine_id {
  char text[64];
};
struct machine_id net_machine_id(void);

#endif
