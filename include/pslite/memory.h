/* These functions provide memory that the library can send without a copy. Any other memory also
 * works as a buffer, but the library copies it. Values may be in GPU memory too, which the library
 * detects by itself. */
#ifndef PSLITE_MEMORY_H
#define PSLITE_MEMORY_H

#include "pslite/node.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Allocates memory from the node's pool. Peers on this host read such memory in place, and RDMA
 * moves it directly. If the memory can't be pinned, the function still succeeds, and the node
 * reports PSLITE_STEP_STAGING.
 *
 * The memory is page-aligned and uninitialised. It is freed with the node, unless pslite_free frees
 * it earlier. A forked child shares the memory with its parent. */
PSLITE_API pslite_status pslite_alloc(pslite_node *node, size_t size, void **address);

/* Frees memory that came from pslite_alloc or pslite_take_values. `address` may be NULL. */
PSLITE_API pslite_status pslite_free(pslite_node *node, void *address);

/* These functions are for objects that may outlive their node. After pslite_hold_memory, ending the
 * node doesn't free the memory that came from pslite_alloc and pslite_take_values. That memory
 * stays valid until the matching pslite_drop_memory. The pairs of calls can be nested. Once the
 * node has ended, pslite_drop_memory is the only function that accepts it. */
PSLITE_API pslite_status pslite_hold_memory(pslite_node *node);
PSLITE_API void pslite_drop_memory(pslite_node *node);

/* Registers a range of the caller's memory, so that RDMA moves it directly. The range may be empty,
 * unaligned or read-only, and it may overlap another range. It must stay mapped until it is
 * deregistered.
 *
 * If the device refuses the range, the function still succeeds. The node then copies the range
 * through the pool, and reports PSLITE_STEP_STAGING. GPU memory needs to be registered only if it
 * was mapped with cuMemMap. */
PSLITE_API pslite_status pslite_register(pslite_node *node, const void *address, size_t size);

/* Undoes one call of pslite_register that had the same arguments. No request may still be using the
 * range. */
PSLITE_API pslite_status pslite_deregister(pslite_node *node, const void *address, size_t size);

/* Use this as the `stream` of a transfer or an answer whose GPU buffers are ready now. The library
 * then waits for no stream. */
#define PSLITE_NO_STREAM ((void *)-1)

/* A path is the way in which the bytes of a buffer travel to a peer. */
typedef enum pslite_path {
  PSLITE_PATH_HOST = 0,    /* the buffer is not on a GPU */
  PSLITE_PATH_IPC = 1,     /* GPU to GPU on one host, if the peer's buffer is on a GPU too */
  PSLITE_PATH_DMABUF = 2,  /* GPUDirect RDMA, through dma-buf */
  PSLITE_PATH_PEERMEM = 3, /* GPUDirect RDMA, through nvidia-peermem */
  PSLITE_PATH_STAGED = 4,  /* copied in chunks through pinned host memory */
  PSLITE_PATH_RESERVED = 0x7fffffff
} pslite_path;

/* The result of pslite_get_path. */
typedef struct pslite_path_info {
  size_t struct_size;
  pslite_path path;
  int device;        /* the number of the buffer's GPU, or -1 for host memory */
  char reason[1024]; /* why the buffer is staged and how to fix that; otherwise empty */
} pslite_path_info;

/* Tells which path a buffer takes when it is sent to the given server or worker. With RDMA, the
 * first call for each GPU blocks while the library tries GPUDirect, as the first request would. */
PSLITE_API pslite_status pslite_get_path(pslite_node *node, unsigned role, int rank,
                                         const void *address, size_t size, pslite_path_info *info);

/* Returns the name of a path: "host", "ipc", "dma-buf", "peermem" or "staged". The result is never
 * NULL. */
PSLITE_API const char *pslite_path_name(pslite_path path);

#ifdef __cplusplus
}
#endif
#endif
