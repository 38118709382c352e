/* Tells the system that has started the server that it serves. */
#include "serve/serve.h"

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* Sends the datagram of sd_notify(3). A name that starts with "@" is in the abstract namespace. */
static bool notify_systemd(const char *name) {
  static const char message[] = "READY=1";
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  size_t length = strlen(name);
  errno = ENAMETOOLONG;
  int fd = length < sizeof address.sun_path ? socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1;
  if (fd < 0)
    return false;
  memcpy(address.sun_path, name, length + 1);
  if (*name == '@')
    address.sun_path[0] = '\0';
  bool is_sent = sendto(fd, message, sizeof message - 1, MSG_NOSIGNAL, (struct sockaddr *)&address,
                        (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length)) >= 0;
  close(fd);
  return is_sent;
}

static bool create_file(const char *path) {
  int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
  return fd >= 0 && close(fd) == 0;
}

void readiness_announce(const char *file) {
  const char *socket_name = getenv("NOTIFY_SOCKET");
  if (socket_name && *socket_name && !notify_systemd(socket_name))
    fprintf(stderr, "pslite serve: cannot tell NOTIFY_SOCKET (%s) that the server is ready: %s\n",
            socket_name, strerror(errno));
  if (file && !create_file(file))
    fprintf(stderr, "pslite serve: cannot create the --ready-file %s: %s\n", file, strerror(errno));
}
