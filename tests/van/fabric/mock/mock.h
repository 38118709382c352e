/* A mock of libfabric with only the EFA provider, built as libfabric.so.1. It follows the
 * provider's source in libfabric 2.4, where that is hardest for a program:
 * - Completions come in any order, and so do messages.
 * - A post returns -FI_EAGAIN while a peer is in back-off, or has not had its handshake.
 * - A READ is emulated, so its target must poll. It never completes if the target dies.
 * - No event tells of a peer's death. Only a send to it fails.
 * - There is no wait descriptor, and remote addresses are virtual.
 * - It aborts where the provider does. It also aborts when a region that is in use is closed.
 * Its packets travel through Unix datagram sockets, so it works between processes. */
#ifndef PSLITE_TESTS_VAN_FABRIC_MOCK_H
#define PSLITE_TESTS_VAN_FABRIC_MOCK_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A test may change these while it has no van open. Zero is the usual case for each. */
struct efa_mock {
  uint32_t version;      /* of the library; 0: 2.4 */
  unsigned more_devices; /* beyond the first */
  bool has_old_kernel;   /* it does not copy pinned pages on fork */
  bool lacks_read;       /* the device has no RDMA READ */
  bool enforces_memlock; /* as for a process without CAP_IPC_LOCK */
  bool has_cuda;         /* the library was built with CUDA */
  bool lacks_gpudirect;
  bool lacks_dmabuf;

  /* This may change at any time. */
  _Atomic(const char *) failing_call; /* this call returns -FI_EIO */

  /* The mock writes these. */
  atomic_uint dmabuf_registrations, gpu_registrations;
  atomic_uint opened_devices; /* a bit for each */
};

#endif
