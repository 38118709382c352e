/* Sends and receives the packets on a link's unix socket, with their descriptors. Nothing here
 * blocks. */
#ifndef PSLITE_VAN_SHM_PACKET_H
#define PSLITE_VAN_SHM_PACKET_H

#include "base/error.h"
#include "van/shm/wire.h"

enum shm_receipt {
  SHM_RECEIVED,
  SHM_NOTHING_YET,
  SHM_HUNG_UP,
  SHM_GARBLED,       /* not a packet of this protocol */
  SHM_RECEIVE_FAILED /* a failure on this side; errno says which */
};

/* Sets the packet's `protocol` and sends it, with `fd` unless that is -1. Returns 0 or an errno
 * value. */
int shm_packet_send(int socket, struct shm_packet packet, int fd);

/* Whether a send's errno value means that the peer's end is gone. The socket then reports a
 * hang-up too, so the caller need not. */
bool shm_packet_peer_gone(int number);

/* Whether a send's errno value means that the same packet may be sent later. */
bool shm_packet_may_retry(int number);

/* If the result is SHM_RECEIVED and that kind of packet carries a descriptor, the caller owns
 * `*fd`. Otherwise `*fd` is -1. */
enum shm_receipt shm_packet_receive(int socket, struct shm_packet *packet, int *fd);

/* Writes the message for SHM_RECEIVE_FAILED with the errno value `number`. Returns
 * PSLITE_SYSTEM. */
pslite_status shm_packet_explain(int number, struct error *error);

#endif
