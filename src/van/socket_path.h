/* Fits a TCP socket to the length of its path. */
#ifndef PSLITE_VAN_SOCKET_PATH_H
#define PSLITE_VAN_SOCKET_PATH_H

#include "base/util.h"

/* The `round_trip` and `widen` operations, for a van whose link is a connected TCP socket. */
int64_t socket_round_trip(int fd);
size_t socket_widen(int fd, size_t size);

/* BBR paces a connection with timers, which on a short and fast path cost up to half of its speed.
 * The first function makes a socket that would use BBR use CUBIC, or Reno where the kernel does not
 * allow CUBIC. It must come before `connect` or `accept`, because pacing outlasts a later change.
 * The second returns to BBR, for a path that has turned out to be long. */
void socket_avoid_bbr(int fd);
void socket_restore_bbr(int fd);

#endif
