/* A shm link's state, and the signals that it exchanges with its peer. Nothing here calls the
 * sink. */
#ifndef PSLITE_VAN_SHM_LINK_H
#define PSLITE_VAN_SHM_LINK_H

#include "van/shm/packet.h"
#include "van/shm/shm.h"

/* Creates a link in its first state. It takes over `socket`, and closes it on failure. */
pslite_status shm_link_create(struct shm_endpoint *endpoint, int socket, enum shm_state state,
                              struct shm_link **created, struct error *error);

/* The only function that changes a link's state. It updates the endpoint's lists and the epoll
 * set to match. */
void shm_link_set_state(struct shm_link *link, enum shm_state state);

/* Ends the link's traffic with a message for users, unless it has ended already. The next tick
 * tells the sink. */
void shm_link_break(struct shm_link *link, const char *format, ...) PRINTF_LIKE(2, 3);

/* As shm_link_break, for a peer that has broken the protocol. The message says what the peer
 * did. */
void shm_link_reject(struct shm_link *link, const char *format, ...) PRINTF_LIKE(2, 3);

/* Sends a doorbell: a packet whose only purpose is to wake the peer. */
void shm_link_ring_doorbell(struct shm_link *link);

/* Reads one packet of an open link, as shm_packet_receive does, and breaks the link if the
 * packet is bad. A received packet is a doorbell or a change to a slot. */
enum shm_receipt shm_link_read_packet(struct shm_link *link, struct shm_packet *packet, int *fd);

/* Whether the peer has closed its end or died. */
bool shm_link_peer_has_closed(const struct shm_link *link);

/* The van's operations of the same names. */
bool shm_link_intact(struct van_link *base);
bool shm_link_peer_is_reading(struct van_link *base);
bool shm_link_stop(struct van_link *base);

/* Rings the doorbell if the peer is asleep. */
static inline void shm_link_wake_peer(struct shm_link *link) {
  if (UNLIKELY(atomic_load(&link->theirs->asleep)) && atomic_exchange(&link->theirs->asleep, 0))
    shm_link_ring_doorbell(link);
}

#endif
