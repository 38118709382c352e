#include "van/socket_path.h"

#include "base/clock.h"
#include "base/file.h"

#include <linux/tcp.h>
#include <netinet/in.h>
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
  struct short_text line = file_first_line("%s", path);
  const char *tab = strrchr(line.text, '\t');
  return line.text[0] ? strtoull(tab ? tab : line.text, NULL, 10) : unknown;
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

static bool is_bbr(const char *name) {
  return strncmp(name, "bbr", 3) == 0;
}

static bool set_algorithm(int fd, const char *name) {
  return setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, (socklen_t)strlen(name)) == 0;
}

void socket_avoid_bbr(int fd) {
  char own[17] = ""; /* the kernel's names have at most 16 bytes */
  socklen_t size = sizeof own - 1;
  if (getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, own, &size) == 0 && is_bbr(own) &&
      !set_algorithm(fd, "cubic"))
    (void)set_algorithm(fd, "reno");
}

void socket_restore_bbr(int fd) {
  struct short_text preset = file_first_line("/proc/sys/net/ipv4/tcp_congestion_control");
  if (is_bbr(preset.text))
    (void)set_algorithm(fd, preset.text);
}
