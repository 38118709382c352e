/* Checks of the congestion control of a van whose links are TCP sockets. */
#ifndef PSLITE_TESTS_VAN_SOCKETS_BBR_H
#define PSLITE_TESTS_VAN_SOCKETS_BBR_H

#include "van/sockets/raw_client.h"

#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

static inline bool uses_bbr(int fd) {
  char name[17] = "";
  socklen_t size = sizeof name - 1;
  assert_int_equal(getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &size), 0);
  return strncmp(name, "bbr", 3) == 0;
}

/* Skips the test unless BBR is the host's congestion control. */
static inline void assert_bbr_only_after_widening(int (*socket_of)(struct van_link *link)) {
  int plain = socket(AF_INET, SOCK_STREAM, 0);
  bool is_preset = uses_bbr(plain);
  close(plain);
  if (!is_preset)
    skip();
  struct pair pair = harness_link();
  struct van_link *links[] = {pair.near->link, pair.far->link};
  for (size_t i = 0; i < COUNT_OF(links); i++) {
    assert_false(uses_bbr(socket_of(links[i])));
    harness.ops->widen(links[i], MIB);
    assert_true(uses_bbr(socket_of(links[i])));
  }
}

#endif
