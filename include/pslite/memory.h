/* Memory that travels without being copied. Any other memory works too, through a copy. Values may
 * also lie on a GPU, which the library notices by itself. */
#ifndef PSLITE_MEMORY_H
#define PSLITE_MEMORY_H

#include "pslite/node.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Allocates from the node's pool: peers on this host read such memory in place, and RDMA moves it
 * directly. Where it can't be pinned, the call still succeeds and the node reports
 * PSLITE_STEP_STAGING. The memory is page-aligned, uninitialised, and freed with the node at the
 * latest. A forked child shares it with its parent. */
PSLITE_API pslite_status pslite_alloc(pslite_node *node, size_t size, void **address);

/* Frees what pslite_alloc or pslite_take_values gave. NULL is allowed. */
PSLITE_API pslite_status pslite_free(pslite_node *node, void *address);

/* Between these two calls, which nest, the node's end frees nothing that pslite_alloc and
 * pslite_take_values gave: for objects that may outlive it. After that end, the node serves only
 * for pslite_drop_memory. */
PSLITE_API pslite_status pslite_hold_memory(pslite_node *node);
PSLITE_API void pslite_drop_memory(pslite_node *node);

/* Lets RDMA move this range directly. It may be empty, unaligned, read-only, or overlap another.
 * It must stay mapped until it is deregistered. A refusal by the device is no failure: the range is
 * copied through the pool, and the node reports PSLITE_STEP_STAGING. Of a GPU's memory, only ranges
 * made with cuMemMap need it. */
PSLITE_API pslite_status pslite_register(pslite_node *node, const void *address, size_t size);

/* Undoes one pslite_register with the same arguments. No request may still be using the range. */
PSLITE_API pslite_status pslite_deregister(pslite_node *node, const void *address, size_t size);

/* As the `stream` of a transfer or an answer: the buffers on a GPU are ready now. */
#define PSLITE_NO_STREAM ((void *)-1)

/* How the bytes of a buffer travel. */
typedef enum pslite_path {
  PSLITE_PATH_HOST = 0,    /* it is not on a GPU */
  PSLITE_PATH_IPC = 1,     /* from GPU to GPU on this host, where the peer's buffer is on one too */
  PSLITE_PATH_DMABUF = 2,  /* GPUDirect RDMA, through dma-buf */
  PSLITE_PATH_PEERMEM = 3, /* GPUDirect RDMA, through nvidia-peermem */
  PSLITE_PATH_STAGED = 4,  /* in chunks, through pinned host memory */
  PSLITE_PATH_RESERVED = 0x7fffffff
} pslite_path;

/* What pslite_get_path tells. */
typedef struct pslite_path_info {
  size_t struct_size;
  pslite_path path;
  int device;        /* the GPU's number, or -1 */
  char reason[1024]; /* why it is staged, with the fix; otherwise empty */
} pslite_path_info;

/* The path that a buffer takes when it is sent to a server or a worker. The first call for a GPU
 * on RDMA blocks while GPUDirect is tried, as the first request would. */
PSLITE_API pslite_status pslite_get_path(pslite_node *node, unsigned role, int rank,
                                         const void *address, size_t size, pslite_path_info *info);

/* "host", "ipc", "dma-buf", "peermem" or "staged". Never NULL. */
PSLITE_API const char *pslite_path_name(pslite_path path);

#ifdef __cplusplus
}
#endif
#endif
