/* Memory that travels without being copied. Any other memory works too, through a copy. */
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
 * copied through the pool, and the node reports PSLITE_STEP_STAGING. */
PSLITE_API pslite_status pslite_register(pslite_node *node, const void *address, size_t size);

/* Undoes one pslite_register with the same arguments. No request may still be using the range. */
PSLITE_API pslite_status pslite_deregister(pslite_node *node, const void *address, size_t size);

#ifdef __cplusplus
}
#endif
#endif
