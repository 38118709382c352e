/* Copies outgoing values from a GPU to the endpoint's staging room, several bodies ahead of the one
 * that is being sent. On shm the peer reads that room in place. See link.h for the rules. */
#ifndef PSLITE_TRANSPORT_GPU_SEND_H
#define PSLITE_TRANSPORT_GPU_SEND_H

#include "transport/gpu/link.h"

/* Returns the staged body that begins at `offset` in the message's values. It stays this module's
 * until gpu_send_commit. An empty piece means that there is no room, or that the link has broken.
 */
struct piece gpu_send_stage(struct link *link, struct outgoing *message, uint64_t offset);
void gpu_send_commit(struct link *link);

/* Copies the message's next `size` bytes into a head. Returns false after a failure. */
bool gpu_send_inline(struct link *link, struct outgoing *message, char *to, size_t size);

/* Drops the staged bodies that have not been sent: those of `message`, or any if that is NULL. */
void gpu_send_discard(struct link *link, const struct outgoing *message);

#endif
