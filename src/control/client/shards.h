/* A node's part in moving shards: taking maps and plans, reporting on them, and drains. The caller
 * holds the client's lock, which is released for events. */
#ifndef PSLITE_CONTROL_CLIENT_SHARDS_H
#define PSLITE_CONTROL_CLIENT_SHARDS_H

#include "control/client/client.h"

/* See control_report_shards, control_report_epoch and control_begin_drain. */
void shards_report(struct client *client, const struct shard_report *report);
void shards_report_epoch(struct client *client, uint64_t epoch);
void shards_begin_own_drain(struct client *client, struct drain_listener listener);

/* Returns the request to drain the present holder of a rank that the job has. */
Ctl__Drain shards_write_drain(struct client *client, int rank, bool wants_outcome);

/* ---- For the control thread. These return PSLITE_PROTOCOL for a malformed message. ---- */

/* `message` may be NULL, which stands for the job's first map. */
pslite_status shards_on_map(struct client *client, const Ctl__ShardMap *message,
                            struct error *error);
pslite_status shards_on_plan(struct client *client, const Ctl__ToNode *message,
                             struct error *error);
pslite_status shards_on_drained(struct client *client, const Ctl__Outcome *outcome,
                                struct error *error);
void shards_on_draining(struct client *client, const Ctl__Outcome *outcome);

/* Tells the listener, if this server is being drained. */
void shards_fail_own_drain(struct client *client, const char *reason);

/* Repeats to a restarted scheduler what it may have missed. */
void shards_resume(struct client *client);

#endif
