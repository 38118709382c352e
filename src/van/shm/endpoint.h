/* A shm endpoint. Every poll looks at the rings of its links. Only a thorough poll looks at
 * their sockets, the listener and the timer, which together form the endpoint's epoll set. */
#ifndef PSLITE_VAN_SHM_ENDPOINT_H
#define PSLITE_VAN_SHM_ENDPOINT_H

#include "van/shm/shm.h"

/* The van's `open_endpoint`, `close_endpoint`, `poll` and `arm` operations. */
pslite_status shm_endpoint_open(const struct van_ops *ops, const struct van_config *van_config,
                                const struct van_endpoint_config *config,
                                struct van_endpoint **opened, struct error *error);
void shm_endpoint_close(struct van_endpoint *base);
bool shm_endpoint_poll(struct van_endpoint *base, bool thorough);
bool shm_endpoint_arm(struct van_endpoint *base);

#endif
