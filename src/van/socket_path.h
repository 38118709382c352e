/* The `round_trip` and `widen` operations, for a van whose link is a connected TCP socket. */
#ifndef PSLITE_VAN_SOCKET_PATH_H
#define PSLITE_VAN_SOCKET_PATH_H

#include "base/util.h"

int64_t socket_round_trip(int fd);
size_t socket_widen(int fd, size_t size);

#endif
