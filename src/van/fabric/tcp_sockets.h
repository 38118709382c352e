/* Ends the connections of libfabric's tcp provider before its endpoint is closed. The provider
 * copes with a connection that ends at any moment, but not with fi_close in these two states:
 *
 * - Version 1.17 frees a READ twice if a part of its data has arrived. It also reports the READ
 *   twice, and ofi_rxm crashes on the second report, which has no context.
 * - Later versions keep a connection that they have accepted if its request has not arrived. When
 *   the request comes, they use the freed endpoint.
 *
 * No call of libfabric ends a connection of such an endpoint. So this module finds the sockets in
 * the provider's epoll set, which /proc lists, and shuts them down. The provider closes them. */
#ifndef PSLITE_VAN_FABRIC_TCP_SOCKETS_H
#define PSLITE_VAN_FABRIC_TCP_SOCKETS_H

#include "van/fabric/provider.h"

#include <stdio.h>

struct fabric_tcp_sockets {
  FILE *set;      /* the fdinfo of the epoll set; NULL if the provider needs no help */
  bool is_shared; /* the set also has the sockets of the domain's other endpoints */
  int listener;
  union ip_address name; /* of the endpoint */
};

/* Call this for a new endpoint, with the descriptor of its completion queue. `sockets` must be
 * zeroed. It fails if the endpoint could not be closed safely once it has been used. */
pslite_status fabric_tcp_sockets_find(struct fabric_tcp_sockets *sockets,
                                      const struct fabric_provider *provider, int wait_fd,
                                      const void *name, size_t name_size, struct error *error);

/* Polls the provider until it has dropped the connections, without waiting for any peer. READs may
 * write their buffers meanwhile, and their completions are lost. Returns false if closing the
 * endpoint could still crash. The endpoint then does nothing unless it is polled again. */
bool fabric_tcp_sockets_end(struct fabric_tcp_sockets *sockets, struct fid_cq *completions);

#endif
