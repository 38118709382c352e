/* Moves values from GPU to GPU within one host, beside any van. See link.h for the rules.
 *
 * The sender sends an OFFER of a piece of its values. If the receiver's buffer is on a GPU, the
 * receiver copies the piece. Either way it sends a VERDICT. The copied bytes count only when the
 * sender has confirmed them with FETCHED, which shows that they did not change while they were
 * read. After any other verdict the sender goes on with ordinary frames. A link has at most one
 * open offer in each direction. */
#ifndef PSLITE_TRANSPORT_GPU_IPC_H
#define PSLITE_TRANSPORT_GPU_IPC_H

#include "transport/gpu/link.h"
#include "transport/link/frame_writer.h"

/* Whether the message's values from `offset` in them are to be offered, rather than sent. */
bool gpu_ipc_is_due(struct link *link, struct outgoing *message, uint64_t offset);

/* Sends such a message's next OFFER or FETCHED. */
enum send_result gpu_ipc_send(struct link *link, struct outgoing *message);

/* Sends a VERDICT if one is due. Returns false if the van is full. */
bool gpu_ipc_send_verdict(struct link *link);

/* Takes an OFFER, a VERDICT or a FETCHED. Returns the message if more of it has now arrived. */
struct incoming *gpu_ipc_receive(struct link *link, const struct van_frame *from,
                                 const struct wire_head *head);

/* The link, which has a `gpu`, has stopped. */
void gpu_ipc_end(struct link *link);

#endif
