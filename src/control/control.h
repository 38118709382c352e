/* A node's control plane: joining the job, barriers, commands, noticing lost nodes, and finishing.
 * Every node has one connection, to the scheduler, and one control thread that serves it. On the
 * scheduler's node that thread also runs the scheduler, so every role uses the same functions. Any
 * thread may call them.
 *
 * While the node waits for a restarted scheduler, the calls that need the scheduler wait too.
 *
 * The folders below hold the parts: protocol/ the messages, scheduler/ the job's state machine,
 * client/ a node's state machine, and socket/ the connections between the two. */
#ifndef PSLITE_CONTROL_CONTROL_H
#define PSLITE_CONTROL_CONTROL_H

#include "base/error.h"
#include "control/client/config.h"

struct control;

/* Starts the control thread. On the scheduler's node it also opens the scheduler's port, and blocks
 * for a few seconds if that port is busy. */
pslite_status control_open(const struct control_config *config, struct control **result,
                           struct error *error);

/* For calls.c, which implements the calls that need only the client. */
struct client *control_client(struct control *control);

/* Returns the scheduler's port. Call it only on the scheduler's node, and before control_stop. */
int control_port(const struct control *control);

/* The first half of starting. Blocks until every node has joined, and logs every few seconds what
 * it is waiting for. It sets `*job`, which is valid until control_close, before it fills the
 * cluster.
 *
 * A node that already knows that it cannot run passes its message as `failure`; others pass NULL.
 * The node then tries for a few seconds to tell the scheduler, so that the other nodes fail with
 * that message instead of waiting. */
pslite_status control_join(struct control *control, const char *addresses, const char *failure,
                           const struct control_job **job, struct error *error);

/* The second half of starting. Blocks until every node has made its data links. With a `failure` it
 * returns at once, and the start of every other node fails with that message. A replacement does
 * not wait for the other nodes, and if it fails they only see it as lost. */
pslite_status control_ready(struct control *control, const char *failure, struct error *error);

/* Returns the failure that has ended the start since control_join, or PSLITE_OK. Does not block. */
pslite_status control_start_failure(struct control *control, struct error *error);

/* Blocks until every node of `roles` has called it. It fails, and names the node, if one of them is
 * lost and not replaced within the rejoin timeout. It returns PSLITE_DEADLOCK if one of them has
 * called control_finish instead. */
pslite_status control_barrier(struct control *control, unsigned roles, bool asks_restart,
                              struct error *error);

/* A barrier that includes the workers is a restart if any node has entered it with `asks_restart`.
 * Workers then count their rounds from the start again. This returns how many restarts the job had
 * had when this node last passed such a barrier. It takes no lock. */
uint32_t control_restart_count(struct control *control);

/* Declares how this worker places the keys of an application. Returns PSLITE_INVALID if a worker
 * has declared another placement. Unless this node already knows the application's placement, it
 * blocks until the scheduler answers or is lost. */
pslite_status control_declare(struct control *control, uint32_t app, const char *placement,
                              struct error *error);

/* Sends a cut to a peer through the scheduler, without blocking. The cut is held back until the job
 * has started, and is dropped if the scheduler is lost. */
void control_report_cut(struct control *control, const struct cut *cut);

/* These two do not block, and may be called under a lane's lock. A server's report on its shards is
 * dropped while the scheduler is absent; see `resumed`. With control_report_epoch, a worker or a
 * guest says that none of its calls from before that epoch of the shard map is still at a server
 * that gave shards away. The node repeats its highest epoch to a restarted scheduler. */
void control_report_shards(struct control *control, const struct shard_report *report);
void control_report_epoch(struct control *control, uint64_t epoch);

/* As pslite_drain and pslite_begin_drain. The caller has checked the rank, and its own role. */
pslite_status control_drain(struct control *control, int rank, struct error *error);
pslite_status control_begin_drain(struct control *control, struct drain_listener listener,
                                  struct error *error);

/* Whether this server has been drained. control_finish then succeeds at once. */
bool control_is_drained(struct control *control);

/* These send a command and a reply, without blocking. The caller has already checked the receivers
 * and the size of the body. */
pslite_status control_send(struct control *control, const struct control_message *command,
                           struct error *error);
pslite_status control_reply(struct control *control, const struct control_message *reply,
                            struct error *error);

/* Blocks until every node has called it or is lost. Events continue meanwhile. Returns
 * PSLITE_PEER_LOST if a node was lost and not replaced, and at once if the scheduler is lost.
 * Returns PSLITE_PENDING within one tick after `deadline`. */
pslite_status control_finish(struct control *control, int64_t deadline, struct error *error);

/* Ends the control thread, and blocks until it has ended. No event follows, and the other calls
 * fail with PSLITE_FINISHED. Unless control_finish has returned, the other nodes see this node as
 * lost. `reason` is for them, and may be NULL. */
void control_stop(struct control *control, const char *reason);

/* As control_stop, but the other nodes see no failure. Call it during control_finish, or after that
 * has returned PSLITE_PENDING. A guest calls it in place of control_finish. */
void control_depart(struct control *control);

/* Makes the control thread leave the job soon, and mark every member as lost, including this node.
 * It takes no lock, so events and the cluster's observer may call it. `reason` is not copied. */
void control_resign(struct control *control, const char *reason);

/* Stops the control plane if it is still running, and frees it. NULL is allowed. */
void control_close(struct control *control);

#endif
