/* Encryption with ZeroMQ's CURVE mechanism. Every node derives the same two key pairs from the
 * token, so each end of a connection knows that the other holds the token. */
#ifndef PSLITE_VAN_ZMQ_CURVE_H
#define PSLITE_VAN_ZMQ_CURVE_H

#include "van/zmq/zeromq.h"

/* Fills in the van's two key pairs. */
pslite_status zeromq_derive_keys(struct zeromq *van, const char *token, struct error *error);

/* These set a socket's keys if the van encrypts. On failure they return false and set errno. */
bool zeromq_secure_listener(const struct zeromq *van, void *socket);
bool zeromq_secure_connector(const struct zeromq *van, void *socket);

/* Whether a peer may connect that has proved to hold this public key. `key` is NULL if the peer
 * has none. */
bool zeromq_admits(const struct zeromq *van, zmq_msg_t *key);

#endif
