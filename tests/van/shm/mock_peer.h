/* A peer that speaks the shm van's wire format by hand, so that it can get it wrong. It talks only
 * to the harness's server. */
#ifndef PSLITE_TESTS_VAN_SHM_MOCK_PEER_H
#define PSLITE_TESTS_VAN_SHM_MOCK_PEER_H

#include "van/shm/packet.h"
#include "van/shm/shm.h"
#include "van/suite/harness.h"

struct mock_peer {
  int socket;
  struct shm_shared *shared;
  uint64_t position; /* in the ring that it writes */
  unsigned sent;
  struct end *end; /* the server's */
};

socklen_t socket_name(const char *address, struct sockaddr_un *name);

/* A connected socket on which nothing has been said. */
int mock_peer_dial(void);

int mock_peer_memfd(size_t size, bool sealed);

/* Closes `fd`, unless that is -1. */
void mock_peer_send_packet(int socket, struct shm_packet packet, int fd);

bool mock_peer_was_dropped(int socket);

/* Makes a link in the proper way. */
struct mock_peer mock_peer_link(void);
void mock_peer_close(struct mock_peer *peer);

/* Publishes a frame with the harness's next head, and rings the doorbell. `body` may be NULL. */
void mock_peer_send(struct mock_peer *peer, size_t head_size, const struct shm_body *body);

/* Publishes a header alone, and rings the doorbell. */
void mock_peer_publish(struct mock_peer *peer, unsigned kind, size_t head_size);

#endif
