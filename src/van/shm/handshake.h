/* The steps of making a link that the listener and the dialer share.
 *
 * A listener is an abstract unix socket with a random name, so every process that reaches it is
 * on this host. Such sockets have no permissions, so each end checks the other's user id. The
 * dialer creates the rings and sends them with its hello, and the listener answers with a
 * welcome. A connection that sends nothing therefore costs the listener little. */
#ifndef PSLITE_VAN_SHM_HANDSHAKE_H
#define PSLITE_VAN_SHM_HANDSHAKE_H

#include "van/shm/shm.h"

/* Returns a new non-blocking socket, or -1 with errno set. */
int shm_handshake_socket(void);

/* Writes a new random address for a listener. */
pslite_status shm_handshake_choose_address(char *address, struct error *error);

/* The van's `parse_address` operation. */
bool shm_parse_address(struct van_address *parsed);

/* Fills in the socket name for an address, and returns its size. */
socklen_t shm_handshake_name(const char *address, struct sockaddr_un *name);

/* Sets `link->peer`. Fails with PSLITE_UNAVAILABLE if the peer belongs to another user. */
pslite_status shm_handshake_identify(struct shm_link *link, struct error *error);

/* Adds the link's socket to the endpoint's epoll set. */
pslite_status shm_handshake_watch(struct shm_link *link, struct error *error);

/* Maps the memfd `fd`, which stays the caller's, as the link's rings and signals. */
pslite_status shm_handshake_map_rings(struct shm_link *link, int fd, enum shm_side side,
                                      struct error *error);

/* Allocates the link's slots and views. `slot_count` is the number of slots that the peer
 * offers. */
pslite_status shm_handshake_make_tables(struct shm_link *link, uint32_t slot_count,
                                        struct error *error);

#endif
