/* Copies incoming values to a GPU while the next ones arrive. They are copied straight from the
 * peer's memory if the van lends that, and otherwise from pinned chunks. See link.h for the rules.
 */
#ifndef PSLITE_TRANSPORT_GPU_RECEIVE_H
#define PSLITE_TRANSPORT_GPU_RECEIVE_H

#include "transport/gpu/link.h"

/* Copies bytes of the frame that is being delivered to `offset` in the message's values. */
void gpu_receive_bytes(struct link *link, struct incoming *message, uint64_t offset,
                       const char *bytes, size_t size, bool is_body);

/* Call this before a body of `message` is delivered, because bodies must be settled in order. */
void gpu_receive_before_body(struct link *link, const struct incoming *message);

/* Returns a chunk for the van to put bytes in, or NULL. The chunk's size is that of its region. */
struct gpu_chunk *gpu_receive_take_chunk(struct link *link, int device);
void gpu_receive_put_chunk(struct link *link, struct gpu_chunk *chunk);

/* Copies bytes that the van has put in `chunk`, or in the endpoint's staging room if that is NULL.
 */
void gpu_receive_landed(struct link *link, int device, char *to, struct span from,
                        struct gpu_chunk *chunk);

/* Waits for the copies of all that has arrived. */
void gpu_receive_drain(struct link *link);

/* The same when a whole message has arrived. The GPU's kernels can then see its values. */
void gpu_receive_finish(struct link *link, const struct incoming *message);

#endif
