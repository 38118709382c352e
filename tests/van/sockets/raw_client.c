#include "van/sockets/raw_client.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

int raw_client_socket(void) {
  const int on = 1;
  int fd = socket(strchr(harness.host, ':') ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  assert_int_equal(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), 0);
  return fd;
}

void raw_client_dial(int fd) {
  struct sockaddr_storage address;
  socklen_t size;
  assert_true(net_parse(harness.server->endpoint->address, &address, &size));
  assert_int_equal(connect(fd, (struct sockaddr *)&address, size), 0);
}

int raw_client_connect(struct end **accepted) {
  unsigned before = harness.server->accepted;
  int fd = raw_client_socket();
  raw_client_dial(fd);
  AWAIT(harness.server->accepted > before);
  *accepted = harness.server->newest;
  return fd;
}

void raw_client_write(int fd, const void *bytes, size_t size) {
  assert_int_equal(send(fd, bytes, size, MSG_NOSIGNAL), size);
}

static bool is_hung_up(int fd) {
  char bytes[4096];
  ssize_t size = recv(fd, bytes, sizeof bytes, MSG_DONTWAIT);
  return size == 0 || (size < 0 && errno == ECONNRESET);
}

void raw_client_await_hang_up(int fd) {
  AWAIT_QUIETLY(is_hung_up(fd));
  close(fd);
}

void expect_traffic(struct pair pair) {
  static const struct shape shapes[] = {{8, 0}, {64, 3}, {VAN_MAX_HEAD, 0}, {64, 200001}};
  end_send(pair.near, shapes, COUNT_OF(shapes), 12);
  end_send(pair.far, shapes, COUNT_OF(shapes), 12);
  AWAIT(pair.far->received == pair.near->wanted && pair.near->received == pair.far->wanted);
}

void expect_text(const char *text, const char *part) {
  if (!strstr(text, part))
    fail_msg("\"%s\" lacks \"%s\"", text, part);
}
