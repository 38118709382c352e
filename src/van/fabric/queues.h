/* A libfabric endpoint with the objects that are bound to it. The van calls these its queues,
 * because it has endpoints of its own. Closing them ends every transfer in both directions. */
#ifndef PSLITE_VAN_FABRIC_QUEUES_H
#define PSLITE_VAN_FABRIC_QUEUES_H

#include "van/fabric/domain.h"
#include "van/fabric/tcp_sockets.h"
#include "van/fabric/wire.h"

#include <rdma/fi_endpoint.h>

struct fabric_queues {
  struct fid_ep *handle; /* NULL while closed */
  struct fid_cq *completions;
  struct fid_eq *events;
  struct fid_av *addresses;
  int wait_fd; /* -1 if the provider has none */
  struct fabric_tcp_sockets sockets;
  size_t name_size;
  uint8_t name[FABRIC_NAME_CAPACITY];
};

/* `operations` is the most that will be in flight. EFA gets `packets` buffers of its own for each
 * direction. The call may block briefly, and leaves the queues closed when it fails. */
pslite_status fabric_queues_open(struct fabric_queues *queues, struct fabric_domain *domain,
                                 size_t operations, size_t packets, struct error *error);

/* Does nothing for queues that are closed or zeroed. Posted buffers are in use until it returns. */
void fabric_queues_close(struct fabric_queues *queues);

#endif
