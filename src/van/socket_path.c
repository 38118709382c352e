#include "van/socket_path.h"

#include "base/clock.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int64_t socket_round_trip(int fd) {
  struct tcp_info info = {0};
  socklen_t size = sizeof info;
  bool is_known =
      getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 && info.tcpi_min_rtt != UINT32_MAX;
  return is_known ? info.tcpi_min_rtt * MICROSECOND : 0;
}

/* Returns the last number of a sysctl, or `unknown` if the file cannot be read. */
static size_t read_limit(const char *path, size_t unknown) {
  char line[128];
  FILE *file = fopen(path, "re");
  if (!file)
    return unknown;
  bool was_read = fgets(line, sizeof line, file) != NULL;
  (void)fclose(file);
  const char *tab = was_read ? strrchr(line, '\t') : NULL;
  return was_read ? strtoull(tab ? tab : line, NULL, 10) : unknown;
}

/* The kernel grows a send buffer by itself, up to tcp_wmem. A program can set a larger one, up to
 * twice wmem_max, or of any size if it has CAP_NET_ADMIN. The kernel doubles the size that is set.
 * A buffer takes memory only for the bytes that are in it. */
static size_t widen_send_buffer(int fd, size_t size) {
  size_t automatic = read_limit("/proc/sys/net/ipv4/tcp_wmem", SIZE_MAX);
  if (automatic >= size)
    return size;
  int wanted = (int)min_size(size, INT32_MAX / 2);
  if (setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &wanted, sizeof wanted) == 0)
    return size;
  size_t settable = 2 * read_limit("/proc/sys/net/core/wmem_max", 0);
  return settable > automatic && setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &wanted, sizeof wanted) == 0
             ? settable
             : automatic;
}

/* The receive buffer is left to the kernel. Setting it after the handshake would keep TCP's window
 * at its present size. */
size_t socket_widen(int fd, size_t size) {
  return min_size(widen_send_buffer(fd, size), read_limit("/proc/sys/net/ipv4/tcp_rmem", SIZE_MAX));
}
