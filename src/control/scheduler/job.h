/* The scheduler's state, and the functions that the files of this folder offer each other. It is
 * private to this folder, and only the control thread touches it. */
#ifndef PSLITE_CONTROL_SCHEDULER_JOB_H
#define PSLITE_CONTROL_SCHEDULER_JOB_H

#include "base/hash_table.h"
#include "base/text.h"
#include "control/protocol/declarations.h"
#include "control/protocol/heartbeat.h"
#include "control/scheduler/planner.h"
#include "control/scheduler/scheduler.h"

#include <limits.h>

/* A job only moves down this list. It can end in any phase, and usually skips JOB_RECOVERING. */
enum job_phase {
  JOB_JOINING,    /* it waits for all its nodes */
  JOB_RECOVERING, /* nodes of a running job have come, and it waits for the others */
  JOB_LINKING,    /* the nodes have the roster, and are making their data links */
  JOB_RUNNING,
  JOB_ENDED
};

enum job_ending {
  ENDING_NONE,
  ENDING_FINISHED,
  ENDING_START_FAILED,  /* a node failed early; the scheduler stays a while to tell later nodes */
  ENDING_START_ABORTED, /* the start timed out, or lost a node when all had joined */
  ENDING_YIELDED,       /* the scheduler has given its port up to a later job */
  ENDING_SCHEDULER_LEFT,
  ENDING_SCHEDULER_DEPARTED /* its node has finished, and does not wait for the others */
};

enum record_state {
  RECORD_STARTING,
  RECORD_WORKING,
  RECORD_FINISHING,            /* it has called pslite_finish */
  RECORD_AWAITING_REPLACEMENT, /* it is lost; barriers and the finish wait for a replacement */
  RECORD_LOST,                 /* nothing waits for it, but it can still be replaced */
  RECORD_VACANT, /* a server that is gone, and has left no shard behind; it is in no count */
  RECORD_STATE_COUNT
};

/* What a node says about its process. It is only shown to people. */
struct process {
  char host_name[HOST_NAME_MAX + 1];
  char release[32];
  int id;
};

/* How recent a node's view of the members is. A scheduler tells all nodes of the same changes in
 * the same order, so a view with a higher version includes those with lower ones. The fields are
 * compared in order. */
struct view_version {
  uint64_t scheduler_incarnation, epoch, gone_count, map_epoch;
  uint64_t is_of_server; /* only servers hear which workers have finished */
};

enum return_stage {
  RETURN_NONE,    /* it has asked to join as a new node */
  RETURN_TELLING, /* more of what it knows is coming */
  RETURN_READY,
  RETURN_RECALLED /* it has been asked for its view */
};

/* What a node has told a restarted scheduler. */
struct return_report {
  enum return_stage stage;
  struct view_version version;
  uint64_t passes[ROLE_SETS];
  uint32_t restart_count;
};

/* An owner's report that a replica has missed a change, on which the scheduler has not acted yet.
 */
struct missed_change {
  struct failure cause; /* empty if there is no such report */
  uint32_t follower;
  uint64_t version;
  int64_t reported_at; /* in awake time */
};

/* How a server's copies and handovers are going. */
struct server_progress {
  bool is_draining;
  uint64_t drain_arrival; /* the scheduler's `arrivals` when the drain was asked for */
  bool has_sealed;        /* as the latest plan asks */
  unsigned failures;      /* in a row */
  int64_t retry_at;       /* in awake time; 0 unless it is paused after a failure */
  struct failure refusal; /* why the scheduler has stopped asking it, or asks it only rarely */
  struct missed_change missed;
};

/* The scheduler's record of one node. The node is a member of the job, a lost member, a guest, or a
 * candidate, which has asked to join and has no answer yet. */
struct member_record {
  struct node_info node;         /* until ranks_assign, it has only the ranks that it asked for */
  struct connection *connection; /* NULL once it is lost or dismissed */
  enum record_state state;
  uint32_t index;            /* in the scheduler's `records`, or a guest's slot */
  unsigned host_position;    /* in BYTEPS_ORDERED_HOSTS; UINT_MAX if it is not listed */
  uint64_t arrival;          /* numbers the requests to join, from 1 */
  struct list in_candidates; /* or among the recovery's `returners` */
  struct return_report returned;

  struct heartbeat heartbeat;
  /* Numbered pings show whether this node was still alive after a candidate's `arrival`. */
  uint64_t last_ping;
  uint64_t last_answered_ping;
  int64_t rejoin_timeout;
  int64_t lost_at;     /* the first tick after its loss, or 0 */
  uint64_t loss_order; /* numbers the losses; a departure counts as last */
  struct failure loss;

  unsigned barriers;    /* has the bit 1 << roles for each barrier at which it waits */
  int64_t waits_since;  /* at a barrier or in the finish */
  size_t relayed_bytes; /* of its unanswered commands */

  /* The `host_id` of its own host. That in `node` may be its predecessor's. */
  uint64_t own_host_id;
  bool adds_server; /* it has PSLITE_JOIN */
  struct server_progress progress;
  uint64_t plan_version;                     /* of the latest plan that it has been sent */
  uint64_t plan_arrival;                     /* the scheduler's `arrivals` at that time */
  uint64_t routed_epoch;                     /* see control_report_epoch */
  const struct member_record *awaited_drain; /* the server whose drain it has asked for, or NULL */
  int64_t spared_until;                      /* a server was removed for its sake; see disputes.c */

  struct process process;
  char *job_id;
  bool names_job;       /* the user gave the job id; it is not a launcher's */
  uint64_t owed_survey; /* the number of the survey that it has not answered yet, or 0 */
  int64_t surveyed_at;
  struct packet *report; /* its answer to the survey, or NULL */
  char text[];           /* holds the strings of `node`, and `job_id` */
};

/* The holders of one role's ranks. */
struct ranks {
  struct member_record **holders; /* by rank; NULL where the rank is not given yet */
  int count;
  int joined;
};

/* Counts of the members that have at least one of a set of roles. */
struct role_set {
  uint32_t size;
  uint32_t barrier_size; /* leaves out the added servers */
  uint32_t in_state[RECORD_STATE_COUNT];
  uint32_t at_barrier;
  bool asks_restart; /* one of those at the barrier does */
  uint64_t passes;   /* how often its barrier has passed */
};

/* A round of asking every node for its status. It is under way while `queries` is not empty. */
struct survey {
  struct list queries; /* of the connections that wait for the result */
  uint64_t number;
  int64_t began_at; /* in awake time */
  uint32_t awaited; /* how many answers are missing */
};

/* A guest's `incarnation` is its number, which programs see as its rank. */
struct guests {
  struct member_record **slots; /* NULL where a slot is free */
  uint32_t slot_count;
  uint32_t count;
  uint32_t next_number;
  bool has_warned; /* of a guest that was refused for lack of room */
};

/* What a restarted scheduler gathers during JOB_RECOVERING. */
struct recovery {
  struct list returners;
  int64_t began_at;        /* in awake time */
  const Ctl__Roster *view; /* the latest so far, or NULL */
  struct decoding decoding;
  struct view_version version;
  struct packet *plan; /* the latest that a server has, or NULL */
  uint64_t plan_version;
  uint64_t members_epoch; /* of that plan */
  /* For each worker and then each server: the holders below this incarnation seem to be dead. */
  uint64_t *suspected_below;
  uint32_t guest_count; /* the most that any server has */
};

/* Where the shards are, and what the nodes have been told of that. */
struct moves {
  struct planner planner;
  struct packet *plan;   /* as last published; NULL while its version is 0 */
  bool is_plan_due;      /* the servers must hear of a change at once */
  bool has_news;         /* the servers should hear of a change by the next tick */
  uint64_t next_epoch;   /* of the map */
  int64_t changed_at;    /* when the map last changed, in awake time */
  uint64_t seal_version; /* of the plan that sealed the givers; 0 while they are not sealed */
  int64_t sealed_at;
  bool awaits_witness;                      /* a server has yet to be sent the plan */
  bool is_review_due;                       /* something has happened that may allow a step */
  bool has_warned;                          /* that there is no server for replicas */
  char fixed_placement[PLACEMENT_CAPACITY]; /* a declared one that rules moves out, or "" */
  struct list drain_requests; /* of the connections of programs that wait for a drain */
  const struct member_record *last_router; /* a node whose epoch a drain awaits; only compared */
};

struct relay;

struct scheduler {
  const struct settings *settings;
  struct log *log;
  enum job_phase phase;
  int64_t created_at;
  int64_t now;              /* as of the last tick */
  int64_t awake_time;       /* likewise; see heartbeat.h */
  int64_t shortest_timeout; /* the shortest peer timeout of any node */
  int64_t rejoin_timeout;   /* the longest that any node asks for */
  uint8_t secret[JOB_SECRET_SIZE];

  struct member_record **records; /* of the members; the scheduler's own node is first */
  uint32_t record_count;
  struct ranks servers;
  struct ranks workers;
  struct list candidates;
  struct guests guests;
  uint64_t epoch; /* starts at 0, and rises with each later member and each restart */
  uint64_t arrivals;
  uint64_t losses;
  uint32_t restart_count; /* see control_restart_count */
  /* The encoded roster, without and with the servers' addresses. NULL when out of date. */
  struct packet *rosters[2];
  bool is_on_loopback;
  bool has_new_finishers; /* a worker has finished, and the servers have not been told */
  bool has_progressed;    /* the start has advanced since `progress_told_at` */
  int64_t progress_told_at;

  struct role_set sets[ROLE_SETS]; /* by role bits; valid from JOB_LINKING on */
  struct list relays;              /* the unanswered commands, oldest first */
  struct hash_table relays_by_id;  /* of pointers to them */
  uint64_t last_relay_id;
  struct survey survey;
  struct recovery recovery;
  struct declarations declarations;
  struct moves moves;
  struct list disputes;

  enum job_ending ending;
  struct failure late_refusal; /* what a node is told that asks to join after the end */
  int64_t ended_at;
  size_t awaited_goodbyes;
};

static inline struct ranks *job_ranks(struct scheduler *scheduler, unsigned role) {
  return role == PSLITE_SERVER ? &scheduler->servers : &scheduler->workers;
}

static inline struct role_set *job_all_members(struct scheduler *scheduler) {
  return &scheduler->sets[EVERY_ROLE];
}

static inline bool job_is_guest(const struct member_record *record) {
  return record->node.roles == PSLITE_GUEST;
}

static inline uint32_t job_owned_shards(const struct scheduler *scheduler,
                                        const struct member_record *record) {
  return shard_map_owned(scheduler->moves.planner.map, record->node.server_rank);
}

/* Below, a function that handles a node's message and returns a bool returns false if the message
 * breaks the protocol. */

/* ---- job.c: the states, and sending ---- */

/* The only function that changes the job's phase. Use job_end to reach JOB_ENDED. */
void job_set_phase(struct scheduler *scheduler, enum job_phase phase);

/* The only function that changes a member's state. It keeps the counts in `sets` right. */
void job_set_record_state(struct scheduler *scheduler, struct member_record *record,
                          enum record_state state);

/* Adds a member to the counts in `sets` with a `change` of 1, and removes it with -1. */
void job_count_record(struct scheduler *scheduler, const struct member_record *record, int change);

/* Raises the count of the servers' ranks. The new ones have no holder. Returns false when out of
 * memory. */
bool job_grow_servers(struct scheduler *scheduler, int count);

/* The only function that changes a connection's state. Set `record` before moving to
 * CONNECTION_CANDIDATE, CONNECTION_RETURNING or CONNECTION_MEMBER. A move to any other state
 * separates the connection from its record, and frees the record unless it was a member's. */
void job_set_connection_state(struct scheduler *scheduler, struct connection *connection,
                              enum connection_state state);

/* Forgets a connection, and closes it. */
void job_disconnect(struct scheduler *scheduler, struct connection *connection);

/* These send nothing to a lost member. A NULL packet stands for one that there was no memory for:
 * the node is then disconnected, so that it does not wait for the message for ever. */
void job_deliver(struct connection *connection, struct packet *packet);
void job_send_packet(struct scheduler *scheduler, struct member_record *record,
                     struct packet *packet);
void job_send(struct scheduler *scheduler, struct member_record *record,
              const ProtobufCMessage *message);
void job_broadcast(struct scheduler *scheduler, unsigned roles, const ProtobufCMessage *message);

/* A `number` other than 0 asks the node to answer at once. */
void job_ping(struct scheduler *scheduler, struct member_record *record, uint64_t number);

/* Whether a node has shown that it was alive when `arrivals` reached `number`. If not, this pings
 * it. */
bool job_has_answered(struct scheduler *scheduler, struct member_record *record, uint64_t number);

/* Sends a node its last message, and releases its connection. `message` goes with a failure. */
void job_dismiss(struct scheduler *scheduler, struct connection *connection,
                 Ctl__Dismissal__Cause cause, pslite_status status, const char *message);

/* Ends the job, and dismisses every node with `status` and the message. */
void job_end(struct scheduler *scheduler, enum job_ending ending, pslite_status status,
             const char *format, ...) PRINTF_LIKE(4, 5);

/* Drops the encoded rosters. Call it whenever a member's `node` changes. */
void job_forget_rosters(struct scheduler *scheduler);

/* Returns a record without ranks, or NULL when out of memory. */
struct member_record *job_make_record(unsigned roles, const char *host, const char *machine,
                                      const char *addresses, const char *job_id);
void job_free_record(struct member_record *record);

/* ---- admission.c: which nodes may join ---- */

void admission_on_join(struct scheduler *scheduler, struct connection *connection,
                       const Ctl__Join *join);

/* Checks a Join, and returns a record for its node, which has the connection. If it refuses the
 * node, it returns NULL. */
struct member_record *admission_read_join(struct scheduler *scheduler,
                                          struct connection *connection, const Ctl__Join *join);
void admission_refuse(struct scheduler *scheduler, struct connection *connection, const char *host,
                      const char *reason);

/* Makes a record the holder of its ranks, and its connection, if it has one, a member's. */
void admission_admit(struct scheduler *scheduler, struct member_record *record, uint32_t index);

/* The scheduler of a later job, with the launcher's `job_id`, wants this port. Ends this job if it
 * has not started and would mistake the later job's nodes for its own. */
void admission_yield(struct scheduler *scheduler, const char *job_id);

/* Decides on each waiting candidate, if that is possible by now. */
void admission_review(struct scheduler *scheduler);

/* Whether the job has a PSLITE_JOB_ID, with which a new node can show that it replaces this one. */
bool admission_is_replaceable(const struct scheduler *scheduler,
                              const struct member_record *record);

/* Removes and frees a member that was lost during JOB_JOINING. */
void admission_remove(struct scheduler *scheduler, struct member_record *record);

/* ---- succession.c: nodes that come to a running job, other than guests ---- */

/* Returns the member that is gone and whose ranks the candidate would take, or NULL. `chosen` is
 * the holder of the rank that it asks for, or NULL. */
struct member_record *succession_find_predecessor(struct scheduler *scheduler,
                                                  const struct member_record *candidate,
                                                  const struct member_record *chosen);

/* Makes the candidate a member, or returns why not. Without a predecessor it gets a new rank. */
pslite_status succession_admit(struct scheduler *scheduler, struct member_record *predecessor,
                               struct member_record *candidate, struct error *error);

/* ---- move_rules.c ---- */

/* Fail unless shards can move in this job, or unless the servers all have `server`'s threads. */
pslite_status move_rules_check_placement(const struct scheduler *scheduler, struct error *error);
pslite_status move_rules_check_threads(const struct scheduler *scheduler,
                                       const struct member_record *server, struct error *error);

/* Notes a declared placement, or fails if it is too late for that one. */
pslite_status move_rules_accept_placement(struct scheduler *scheduler, const char *placement,
                                          struct error *error);

/* ---- plans.c: what the nodes are told of the shards ---- */

/* Makes the first plan of a job that has replicas. Call it before the first roster is sent. */
void plans_start(struct scheduler *scheduler);

/* Sends a server the current plan, if there is one. */
void plans_introduce(struct scheduler *scheduler, struct member_record *record);

/* A new map makes a new plan due. No server may be introduced between the two. */
void plans_publish_map(struct scheduler *scheduler);
void plans_publish_plan(struct scheduler *scheduler);

/* Sends the plan to the servers that had to wait for a witness, if there is one now. */
void plans_review_witnesses(struct scheduler *scheduler);

/* Tells the planner which servers it may use now. */
void plans_describe_servers(struct scheduler *scheduler);
void plans_warn_of_single_server(struct scheduler *scheduler);

/* Give servers that have failed to copy or to hand over another try at the next review. */
void plans_forget_failures(struct server_progress *progress);
void plans_forget_all_failures(struct scheduler *scheduler);

/* Takes a server that is gone out of the plan, and publishes the map if that has changed. Adds to
 * `message` what has become of its shards. */
void plans_remove_server(struct scheduler *scheduler, struct member_record *server,
                         struct error *message);

/* ---- moves.c: carrying the planner's decisions out. Each of these may dismiss a joiner. ---- */

bool moves_on_report(struct scheduler *scheduler, struct member_record *server,
                     const Ctl__ShardReport *report);
void moves_tick(struct scheduler *scheduler);

/* Takes every step that is due. scheduler.c calls it whenever `is_review_due` has been set. */
void moves_review(struct scheduler *scheduler);

/* ---- drains.c: servers that give their shards away and leave ---- */

/* `connection` belongs to a member, or to a program that is no node. */
void drains_on_request(struct scheduler *scheduler, struct connection *connection,
                       const Ctl__Drain *request);
void drains_on_epoch(struct scheduler *scheduler, struct member_record *record, uint64_t epoch);

/* Answers those that wait for a server that is now gone. */
void drains_on_loss(struct scheduler *scheduler, struct member_record *server);

/* Ends the drains that are complete, or that cannot be completed. */
void drains_review(struct scheduler *scheduler);

/* ---- disputes.c: which of two nodes that cannot reach each other leaves the job ---- */

void disputes_open(struct scheduler *scheduler, struct member_record *reporter,
                   struct member_record *other, const Ctl__Cut *cut);
void disputes_review(struct scheduler *scheduler);

/* Whether the node has given a peer up so lately that the scheduler may yet remove the node itself.
 */
bool disputes_await_evidence(struct scheduler *scheduler, const struct member_record *reporter);

/* Drops the disputes of a node that is gone. NULL stands for every node. */
void disputes_forget(struct scheduler *scheduler, const struct member_record *record);

/* ---- shard_status.c ---- */

void shard_status_describe_server(const struct scheduler *scheduler,
                                  const struct member_record *server, Ctl__NodeStatus *status);

/* Returns false when out of memory. The caller frees `status->moves`. */
bool shard_status_describe_job(const struct scheduler *scheduler, Ctl__Status *status);

/* ---- recovery.c: a restarted scheduler takes a running job up ---- */

void recovery_on_rejoin(struct scheduler *scheduler, struct connection *connection,
                        const Ctl__Rejoin *rejoin);

/* For a connection in CONNECTION_RETURNING. `message` is NULL if it could not be decoded. */
void recovery_on_message(struct scheduler *scheduler, struct connection *connection,
                         const Ctl__ToScheduler *message);
void recovery_on_closed(struct scheduler *scheduler, const struct connection *connection);

/* Keeps the returning nodes waiting, and takes the job up when it has waited enough. */
void recovery_review(struct scheduler *scheduler);
void recovery_clear(struct scheduler *scheduler);

/* ---- restore.c: the last step of a recovery ---- */

/* Returns the node that has returned for an entry of the view, or NULL. */
struct member_record *restore_find_holder(struct scheduler *scheduler, const Ctl__Member *member);

/* Rebuilds the job from the view and the holders, and tells the nodes. Changes nothing when out of
 * memory. */
void restore_job(struct scheduler *scheduler);

/* ---- ranks.c ---- */

/* Sorts the records by host, and gives out the ranks that no node asked for. */
void ranks_assign(struct scheduler *scheduler);

/* ---- startup.c: from the first member to a running job ---- */

void startup_on_admitted(struct scheduler *scheduler, struct member_record *record);
void startup_review(struct scheduler *scheduler);
void startup_welcome(struct scheduler *scheduler, struct member_record *record);
void startup_send_roster(struct scheduler *scheduler, struct member_record *record);
void startup_introduce_replacement(struct scheduler *scheduler, struct member_record *record);
void startup_ready(struct scheduler *scheduler, struct member_record *record);
void startup_tell_progress(struct scheduler *scheduler);
void startup_fail(struct scheduler *scheduler, const struct member_record *record,
                  const char *reason);
void startup_time_out(struct scheduler *scheduler, int64_t timeout);

/* ---- guests.c: the nodes that come and go ---- */

/* Makes a candidate a guest of the running job, or returns why not. */
pslite_status guests_admit(struct scheduler *scheduler, struct member_record *record,
                           struct error *error);

/* Gives a guest that has returned to a restarted scheduler its slot again. Returns false if a later
 * guest has that slot, or if there is no room. */
bool guests_restore(struct scheduler *scheduler, struct member_record *record);

/* Tells a new server of the guests that are present. */
void guests_introduce(struct scheduler *scheduler, struct member_record *server);

/* Tells the servers that a guest has gone, and frees its record. It has no connection and no
 * dispute any more. */
void guests_remove(struct scheduler *scheduler, struct member_record *record, bool has_finished);
void guests_free(struct scheduler *scheduler);

/* ---- barriers.c: barriers and the finish ---- */

bool barriers_enter(struct scheduler *scheduler, struct member_record *record,
                    const Ctl__Barrier *arrival);
void barriers_withdraw(struct scheduler *scheduler, struct member_record *record);

/* Answers each barrier that has passed or failed, and ends the job if every node has finished. */
void barriers_settle(struct scheduler *scheduler);

/* ---- relay.c: commands and replies ---- */

bool relay_command(struct scheduler *scheduler, struct member_record *sender,
                   const Ctl__Command *command);
bool relay_reply(struct scheduler *scheduler, struct member_record *replier,
                 const Ctl__Command *reply);

/* Fails the commands that a lost member had not answered, and drops those that it had sent. */
void relay_forget(struct scheduler *scheduler, struct member_record *lost);
void relay_clear(struct scheduler *scheduler);

/* ---- notices.c: what servers and workers tell each other through the scheduler ---- */

bool notices_relay_cut(struct scheduler *scheduler, struct member_record *origin,
                       const Ctl__Cut *cut);
bool notices_declare(struct scheduler *scheduler, struct member_record *worker,
                     const Ctl__Declaration *declaration);
void notices_tell_finishers(struct scheduler *scheduler);

/* ---- survey.c: the job's status ---- */

void survey_on_query(struct scheduler *scheduler, struct connection *connection);
bool survey_on_report(struct scheduler *scheduler, struct member_record *record,
                      ProtobufCBinaryData report);
void survey_review(struct scheduler *scheduler);

/* ---- liveness.c: lost nodes. Each of these may free records. ---- */

/* The text says why the node is lost. */
void liveness_lose(struct scheduler *scheduler, struct member_record *record, const char *format,
                   ...) PRINTF_LIKE(3, 4);
void liveness_lose_connection(struct scheduler *scheduler, struct member_record *record);

/* Records a loss, without telling any node. */
void liveness_record_loss(struct scheduler *scheduler, struct member_record *record,
                          const char *message);

/* The node has finished, and leaves without waiting for the others. */
void liveness_on_departure(struct scheduler *scheduler, struct member_record *record);

/* Dismisses a server that holds no copy of any shard, and tells the nodes that it has departed. */
void liveness_on_drained(struct scheduler *scheduler, struct member_record *record);

/* Sends the pings that are due, and applies the peer timeout and the rejoin timeout. */
void liveness_check(struct scheduler *scheduler);

#endif
