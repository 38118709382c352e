/* The scheduler's state, shared by the files that make it up. */
#ifndef PSLITE_CONTROL_SCHEDULER_JOB_H
#define PSLITE_CONTROL_SCHEDULER_JOB_H

#include "base/text.h"
#include "control/protocol/declarations.h"
#include "control/protocol/handles.h"
#include "control/protocol/heartbeat.h"
#include "control/protocol/node_info.h"
#include "control/scheduler/scheduler.h"

#include <limits.h>

#define JOINT_ROLES (PSLITE_SERVER | PSLITE_WORKER)

enum job_phase {
  JOB_JOINING,
  JOB_LINKING, /* the roster is out */
  JOB_RUNNING,
  JOB_ENDED
};

enum record_state {
  RECORD_STARTING,
  RECORD_WORKING,
  RECORD_FINISHING,
  RECORD_AWAITING_REPLACEMENT, /* lost; barriers and the finish wait for a replacement */
  RECORD_LOST,                 /* lost; they don't, though one may still come */
  RECORD_STATE_COUNT
};

/* What a node says of itself, for people. */
struct process {
  char host_name[HOST_NAME_MAX + 1];
  char release[32];
  int id;
};

/* A node that is in the job, was, or asks to be. */
struct member_record {
  struct node_info node;         /* until the roster, its ranks are those that it chose, or -1 */
  struct connection *connection; /* NULL once it is lost or dismissed */
  enum record_state state;
  uint32_t index;
  unsigned host_position; /* in the ordered hosts; the greatest number if it is not there */
  uint64_t arrival;
  struct list in_candidates;

  struct heartbeat heartbeat;
  /* An applicant waits for its rivals to answer a ping whose number is at least its `arrival`. */
  uint64_t last_ping;
  uint64_t last_answered_ping;
  int64_t rejoin_timeout;
  int64_t lost_at; /* the first tick after its loss, or 0 */
  uint64_t loss_order;
  struct failure loss;

  unsigned barriers;   /* a bit for each set of roles that it waits with */
  int64_t waits_since; /* at a barrier or the finish */
  size_t relayed_bytes;

  struct process process;
  char *job_id; /* in `text` */
  bool names_job;
  uint64_t owed_survey; /* the number of the one that it has yet to answer, or 0 */
  int64_t surveyed_at;
  struct packet *report; /* its answer, or NULL */
  char text[];
};

/* The holders of one role's ranks. */
struct ranks {
  struct member_record **holders;
  int count;
  int joined;
};

/* Counts of the places that have one of a set of roles. */
struct role_set {
  uint32_t size;
  uint32_t in_state[RECORD_STATE_COUNT];
  uint32_t at_barrier;
};

/* It is under way while there are askers. */
struct survey {
  struct list queries;
  uint64_t number;
  int64_t began_at; /* on the waking clock */
  uint32_t awaited;
};

struct scheduler {
  const struct settings *settings;
  struct log *log;
  enum job_phase phase;
  int64_t created_at;
  int64_t now;
  int64_t awake_time;
  int64_t shortest_timeout;
  int64_t rejoin_timeout; /* the longest that any node asks for */
  uint8_t secret[JOB_SECRET_SIZE];

  struct member_record **records; /* the scheduler's own is first */
  uint32_t record_count;
  struct ranks servers;
  struct ranks workers;
  struct list candidates;
  uint64_t epoch; /* starts at 0, and rises with each replacement */
  uint64_t arrivals;
  uint64_t losses;
  struct packet *rosters[2]; /* without and with addresses; NULL when out of date */
  bool is_on_loopback;
  bool has_new_finishers;
  bool has_progressed;
  int64_t progress_told_at;

  struct role_set sets[ROLE_SETS]; /* from the roster on */
  struct handles relays;
  struct survey survey;
  struct declarations declarations;

  struct failure ending; /* what latecomers are told */
  int64_t ended_at;
  bool has_finished;
  bool has_yielded;
  bool awaits_latecomers;
  size_t awaited_goodbyes;
};

static inline struct ranks *job_ranks(struct scheduler *scheduler, unsigned role) {
  return role == PSLITE_SERVER ? &scheduler->servers : &scheduler->workers;
}

static inline struct role_set *job_all_members(struct scheduler *scheduler) {
  return &scheduler->sets[ROLE_SETS - 1];
}

/* job.c. A place that is lost gets nothing. A NULL packet is one that there was no memory for: the
 * node is cut off rather than left waiting for it. */
void job_deliver(struct connection *connection, struct packet *packet);
void job_send_packet(struct scheduler *scheduler, struct member_record *record,
                     struct packet *packet);
void job_send(struct scheduler *scheduler, struct member_record *record,
              const ProtobufCMessage *message);
void job_broadcast(struct scheduler *scheduler, unsigned roles, const ProtobufCMessage *message);

/* These two pass on this thread's error message, unless `status` is PSLITE_OK. */
void job_dismiss(struct scheduler *scheduler, struct connection *connection,
                 Ctl__Dismissal__Cause cause, pslite_status status);
void job_end(struct scheduler *scheduler, Ctl__Dismissal__Cause cause, pslite_status status);

/* Parts a caller from its place, if it has one. An applicant's is freed. */
void job_release(struct scheduler *scheduler, struct connection *connection);
void job_set_record_state(struct scheduler *scheduler, struct member_record *record,
                          enum record_state state);
void job_forget_rosters(struct scheduler *scheduler);

/* NULL when out of memory. It has no ranks. */
struct member_record *job_make_record(unsigned roles, const char *host, const char *machine,
                                      const char *addresses, const char *job_id);
void job_free_record(struct member_record *record);

/* admission.c: who gets a place. */
void admission_on_join(struct scheduler *scheduler, struct connection *connection,
                       const Ctl__Join *join);
/* Ends the start if it would admit the nodes of a later job, which has that launcher's id. */
void admission_yield(struct scheduler *scheduler, const char *job_id);
void admission_review(struct scheduler *scheduler);
/* Whether the job has a PSLITE_JOB_ID, by which a node can show that this place is meant for it. */
bool admission_is_replaceable(const struct scheduler *scheduler,
                              const struct member_record *record);
void admission_remove(struct scheduler *scheduler, struct member_record *record);

/* ranks.c */
void ranks_assign(struct scheduler *scheduler);

/* startup.c: from the first place to a running job. */
void startup_on_admitted(struct scheduler *scheduler, struct member_record *record);
void startup_review(struct scheduler *scheduler);
void startup_introduce_replacement(struct scheduler *scheduler, struct member_record *record);
void startup_ready(struct scheduler *scheduler, struct member_record *record);
void startup_tell_progress(struct scheduler *scheduler);
void startup_fail(struct scheduler *scheduler, const struct member_record *record,
                  const char *reason);
void startup_time_out(struct scheduler *scheduler, int64_t timeout);

/* barriers.c: barriers and the finish. The first returns false if the node broke the protocol. */
bool barriers_enter(struct scheduler *scheduler, struct member_record *record, unsigned roles);
void barriers_withdraw(struct scheduler *scheduler, struct member_record *record);
void barriers_settle(struct scheduler *scheduler);

/* relay.c: commands and replies. The first two return false if the node broke the protocol. */
bool relay_command(struct scheduler *scheduler, struct member_record *sender,
                   const Ctl__Command *command);
bool relay_reply(struct scheduler *scheduler, struct member_record *replier,
                 const Ctl__Command *reply);
void relay_forget(struct scheduler *scheduler, struct member_record *lost);
void relay_clear(struct scheduler *scheduler);

/* pairs.c: what one node has to tell or ask about others. The first two return false if the node
 * broke the protocol. */
bool notices_relay_cut(struct scheduler *scheduler, struct member_record *origin,
                       const Ctl__Cut *cut);
bool notices_declare(struct scheduler *scheduler, struct member_record *worker,
                     const Ctl__Declaration *declaration);
void notices_tell_finishers(struct scheduler *scheduler);

/* survey.c: the job's status. survey_hear returns false if the node broke the protocol. */
void survey_on_query(struct scheduler *scheduler, struct connection *connection);
bool survey_on_report(struct scheduler *scheduler, struct member_record *record,
                      ProtobufCBinaryData report);
void survey_review(struct scheduler *scheduler);

/* liveness.c. The place may be freed. */
void liveness_lose(struct scheduler *scheduler, struct member_record *record, const char *format,
                   ...) PRINTF_LIKE(3, 4);
void liveness_on_departure(struct scheduler *scheduler,
                           struct member_record *record); /* it has departed */
void liveness_lose_connection(struct scheduler *scheduler, struct member_record *record);
void liveness_check(struct scheduler *scheduler);
void liveness_ping(struct scheduler *scheduler, struct member_record *record, uint64_t number);

#endif
