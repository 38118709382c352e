/* Sets the environment variables from which the nodes learn their job and their role. */
#include "run/run.h"

#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/socket.h>

#define TOKEN_BYTES 32
#define JOB_ID_BYTES 8

static bool set_number(const char *name, int number) {
  char text[16];
  snprintf(text, sizeof text, "%d", number);
  return setenv(name, text, 1) == 0;
}

static bool set_random(const char *name, size_t size) {
  unsigned char bytes[TOKEN_BYTES];
  char text[2 * TOKEN_BYTES + 1] = "";
  if (getrandom(bytes, size, 0) != (ssize_t)size)
    return false;
  for (size_t i = 0; i < size; i++)
    snprintf(text + 2 * i, 3, "%02x", bytes[i]);
  return setenv(name, text, 1) == 0;
}

/* Reserves a free port by binding a socket that stays open. The kernel then gives that port to no
 * other program. The socket never listens, so the scheduler can still bind the port by its number.
 * Returns the port, or -1. */
static int reserve_port(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t size = sizeof address;
  int reserving_socket = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (reserving_socket < 0 ||
      setsockopt(reserving_socket, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
      bind(reserving_socket, (struct sockaddr *)&address, size) != 0 ||
      getsockname(reserving_socket, (struct sockaddr *)&address, &size) != 0)
    return -1;
  return ntohs(address.sin_port);
}

bool environment_set_job(const struct run_options *options) {
  /* If these variables are inherited, they describe a node of some other job. */
  static const char *const stale[] = {
      "PSLITE_TOKEN_FILE", "PSLITE_RANK",          "DMLC_RANK",
      "DMLC_WORKER_ID",    "BYTEPS_ORDERED_HOSTS", "PSLITE_EMBED_SCHEDULER"};
  for (size_t i = 0; i < sizeof stale / sizeof stale[0]; i++)
    unsetenv(stale[i]);
  int port = reserve_port();
  if (port < 0)
    return print_system_error("find a free port on 127.0.0.1");
  bool set = setenv("DMLC_PS_ROOT_URI", "127.0.0.1", 1) == 0 &&
             set_number("DMLC_PS_ROOT_PORT", port) &&
             set_number("DMLC_NUM_SERVER", options->servers + options->joints) &&
             set_number("DMLC_NUM_WORKER", options->workers + options->joints) &&
             set_random("PSLITE_TOKEN", TOKEN_BYTES) && set_random("PSLITE_JOB_ID", JOB_ID_BYTES);
  return set || print_system_error("set the job's environment");
}

bool environment_set_node(const struct job_node *node) {
  return setenv("DMLC_ROLE", node->role, 1) == 0 &&
         (node->rank < 0 || set_number("PSLITE_RANK", node->rank));
}
