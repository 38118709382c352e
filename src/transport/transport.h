/* A transport is one end of the data plane. It is either a client, which makes links to the servers
 * and sends requests (client/client.h), or a server, which accepts links and answers requests
 * (server/server.h). A joint node has one of each. This header has what the two have in common. Any
 * thread may call, and no call blocks unless its comment says so.
 *
 * The folders below this one are layers, the lowest first:
 *   loop     an event loop, and the choice of the thread that drives it
 *   link     one connection: its state, its credit and its single frames
 *   gpu      values that lie on a GPU
 *   message  whole requests and replies, cut into frames and joined again
 *   peer     routes to other nodes: dialling, accepting and greeting
 *   client   outgoing requests, and their way to other servers when shards move
 *   server   incoming requests
 *
 * A push goes down through client/call.c, message/send.c and link/frame_writer.h to the van. At the
 * server it comes up through message/receive.c and server/arrival.c to the handler. Its reply goes
 * down from server/answer.c in the same way, and comes up through client/reply.c. */
#ifndef PSLITE_TRANSPORT_TRANSPORT_H
#define PSLITE_TRANSPORT_TRANSPORT_H

#include "transport/link/shared.h"

/* For client_create and server_create, which pass the beginning of a zeroed allocation. Call
 * transport_destroy after a failure too. */
pslite_status transport_init(struct transport *transport, const struct transport_config *config,
                             const struct side *side, struct error *error);

/* Starts the lanes, once the cluster knows every member. A client begins to make its links. */
pslite_status transport_start(struct transport *transport, int rank, uint32_t incarnation,
                              const uint8_t *secret, struct error *error);

/* Has the transport read the cluster again. This may be called under the cluster's lock. */
void transport_read_cluster(struct transport *transport);

/* A peer has given this node up, so this node gives the peer up; or a client is in doubt. */
void transport_hear_cut(struct transport *transport, const struct cut *cut);

/* A thread that runs no handler must call this several times in each peer timeout. */
void transport_tick(struct transport *transport);

/* Blocks until `done` returns true, and drives the transport meanwhile if it can. Returns false if
 * `deadline` comes first. Whoever makes `done` true must raise the config's wakeup, and must also
 * call transport_wake_waiter unless it does so in a call's completion. */
bool transport_wait(struct transport *transport, bool (*done)(void *context), void *context,
                    int64_t deadline);
void transport_wake_waiter(struct transport *transport);

/* Drives the transport in place of its own thread, if it can, until `done` returns true at the
 * latest. See pslite_lend_thread and pslite_recall_threads. */
void transport_lend(struct transport *transport, bool (*done)(void *context), void *context);
void transport_recall(struct transport *transport);

/* Lets each lane of a server drive the same lane of a client, while that has calls in flight. Stop
 * the client only after the server. */
void transport_add_companion(struct transport *server, struct transport *client);

/* Does the work that is due now, unless another thread is doing it. */
void transport_poll(struct transport *transport);

/* Makes sure that the library's own threads are driving. */
void transport_urge(struct transport *transport);

/* Whether this thread is in a callback or a handler of any lane, where a wait would stop the lane.
 */
bool transport_in_callback(void);

/* Makes transport_in_callback true on this thread for good. It is for a thread of the library that
 * runs callbacks, and never drives a lane. */
void transport_mark_callback_thread(struct transport *transport);

/* Tells the peers that nothing new will come: no more handlers from a server, and no more requests
 * from a client, whose calls have all completed. */
void transport_finish(struct transport *transport);

/* The name of the van that leads to a peer, or NULL. */
const char *transport_van(struct transport *transport, unsigned role, int rank);

void transport_add_stats(struct transport *transport, pslite_stats *stats);

/* Ends every link and fails every call, now and from now on. Blocks until their completions have
 * run, and until the handlers that were running on the lanes have returned. */
void transport_close(struct transport *transport);

/* Ends the lanes' threads. Call it after transport_close, once the executor is idle. */
void transport_stop(struct transport *transport);

/* A transport that was started must have been stopped. NULL is allowed. */
void transport_destroy(struct transport *transport);

#endif
