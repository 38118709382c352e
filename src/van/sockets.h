/* What the vans over IP share: parsing addresses, listening, and the messages for failed
 * connections. */
#ifndef PSLITE_VAN_SOCKETS_H
#define PSLITE_VAN_SOCKETS_H

#include "base/error.h"
#include "van/van.h"

/* The `parse_address` operation for one IP address and port, or for several separated by commas.
 * It skips the parts that it cannot parse, and fails if none is left. */
bool sockets_parse_address(struct van_address *address);

/* Opens a non-blocking listener on hosts->listening, and writes its advertised address to
 * `endpoint`. Port 0 means any, as does a busy one if the settings let the port move. */
pslite_status sockets_listen(struct van_endpoint *endpoint, const struct van_config *config,
                             int port, int *fd, struct error *error);

/* Called after `accept` has failed with the errno value `number`. Returns true if raising the
 * descriptor limit has removed the cause. Otherwise it logs a warning, unless `*warned` is true,
 * and sets `*warned`. */
bool sockets_make_room(const struct van_endpoint *endpoint, struct log *log, int number,
                       bool *warned);

/* Causes of a link's end that are not errno values. */
enum { SOCKETS_CLOSED = -1, SOCKETS_GARBAGE = -2 };

struct sockets_reason {
  char text[512];
};

/* Returns the message for the sink's `failed`. `cause` is an errno value, SOCKETS_CLOSED or
 * SOCKETS_GARBAGE. */
struct sockets_reason sockets_explain(const struct van_ops *van, const char *peer, bool connected,
                                      int cause);

#endif
