/* What the programs of the suite share for taking orders. */
#include "node.h"

#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

void obey(const struct order *orders, char *line) {
  long numbers[5];
  char *end_of_word = line + strcspn(line, " \n"), *rest = end_of_word;
  for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
    numbers[i] = strtol(rest, &rest, 10);
  *end_of_word = '\0';
  for (; orders->word; orders++)
    if (strcmp(orders->word, line) == 0) {
      orders->run(numbers);
      return;
    }
  report_violation("there is no order \"%s\"", line);
}

void answer(const char *order, pslite_status status) {
  report_begin(order);
  report_status(status);
  report_end();
}

static bool is_data_socket(int fd, long scheduler_port) {
  union {
    struct sockaddr any;
    struct sockaddr_in ip; /* the port lies at the same place for IPv6 */
    struct sockaddr_storage room;
  } peer = {0};
  socklen_t size = sizeof peer;
  if (getpeername(fd, &peer.any, &size) != 0)
    return false;
  if (peer.any.sa_family != AF_UNIX)
    return ntohs(peer.ip.sin_port) != scheduler_port;
  /* A socket pair within the process has no name at either end. */
  socklen_t own_size = sizeof peer;
  return size > sizeof(sa_family_t) ||
         (getsockname(fd, &peer.any, &own_size) == 0 && own_size > sizeof(sa_family_t));
}

void order_cut(const long *numbers) {
  int64_t count = 0;
  for (int fd = STDERR_FILENO + 1; fd < 1024; fd++)
    count += is_data_socket(fd, numbers[0]) && shutdown(fd, SHUT_RDWR) == 0;
  report_begin("cut");
  report_number("count", count);
  report_end();
}
