/* A peer that speaks the shm van's wire format by hand, so that it can get it wrong. It talks only
 * to the harness's server. */
#ifndef PSLITE_TESTS_VAN_SHM_IMPOSTOR_H
#define PSLITE_TESTS_VAN_SHM_IMPOSTOR_H

#include "van/shm/link.h"
#include "van/suite/harness.h"

struct impostor {
  int socket;
  struct shm_shared *shared;
  uint64_t position; /* in the ring that it writes */
  unsigned sent;
  struct end *end; /* the server's */
};

socklen_t socket_name(const char *address, struct sockaddr_un *name);

/* A connected socket on which nothing has been said. */
int impostor_dial(void);

int impostor_memfd(size_t size, bool sealed);

/* Closes `fd`, unless that is -1. */
void impostor_say(int socket, struct shm_packet packet, int fd);

bool impostor_was_dropped(int socket);

/* Makes a link in the proper way. */
struct impostor impostor_link(void);
void impostor_close(struct impostor *impostor);

/* Publishes a frame with the harness's next head, and rings the doorbell. `body` may be NULL. */
void impostor_send(struct impostor *impostor, size_t head_size, const struct shm_body *body);

/* Publishes a header alone, and rings the doorbell. */
void impostor_publish(struct impostor *impostor, unsigned kind, size_t head_size);

#endif
