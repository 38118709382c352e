/* A plain socket that connects to a van's listener and says what it likes. */
#ifndef PSLITE_TESTS_VAN_SOCKETS_RAW_CLIENT_H
#define PSLITE_TESTS_VAN_SOCKETS_RAW_CLIENT_H

#include "van/suite/harness.h"

/* A blocking socket of the harness's address family, not connected yet. */
int raw_client_socket(void);
void raw_client_dial(int fd);

/* Connects to the harness's server, and returns the socket once the sink has accepted it. */
int raw_client_connect(struct end **accepted);

void raw_client_write(int fd, const void *bytes, size_t size);

/* Drives the harness until the van has hung up on `fd`, and closes that. */
void raw_client_await_hang_up(int fd);

/* Sends frames of many shapes both ways, and checks that they all arrive. */
void expect_traffic(struct pair pair);

void expect_text(const char *text, const char *part);

/* As AWAIT, for a condition whose change wakes no endpoint. */
#define AWAIT_QUIETLY(condition)                                                                   \
  for (int64_t limit_ = clock_now() + TEST_PATIENCE; !(condition);                                 \
       harness_step(clock_now() + MILLISECOND))                                                    \
    if (clock_now() > limit_)                                                                      \
  fail_msg("timed out waiting for %s", #condition)

#endif
