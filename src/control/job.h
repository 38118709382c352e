/* The scheduler's state, shared by the files that make it up. */
#ifndef PSLITE_CONTROL_JOB_H
#define PSLITE_CONTROL_JOB_H

#include "base/text.h"
#include "control/declarations.h"
#include "control/handles.h"
#include "control/pulse.h"
#include "control/roster.h"
#include "control/scheduler.h"

#include <limits.h>

#define JOINT_ROLES (PSLITE_SERVER | PSLITE_WORKER)

enum job_phase {
  JOB_GATHERING,
  JOB_LINKING, /* the roster is out */
  JOB_RUNNING,
  JOB_ENDED
};

enum place_state {
  PLACE_STARTING,
  PLACE_WORKING,
  PLACE_FINISHING,
  PLACE_AWAITED,   /* lost; barriers and the finish wait for a replacement */
  PLACE_ABANDONED, /* lost; they don't, though one may still come */
  PLACE_STATES
};

/* What a node says of itself, for people. */
struct process {
  char host_name[HOST_NAME_MAX + 1];
  char release[32];
  int id;
};

/* A node that is in the job, was, or asks to be. */
struct place {
  struct member member;  /* until the roster, its ranks are those that it chose, or -1 */
  struct caller *caller; /* NULL once it is lost or dismissed */
  enum place_state state;
  uint32_t index;
  unsigned host_position; /* in the ordered hosts; the greatest number if it is not there */
  uint64_t arrival;
  struct list applying;

  struct pulse pulse;
  /* An applicant waits for its rivals to answer a ping whose number is at least its `arrival`. */
  uint64_t asked;
  uint64_t answered;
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
  struct place **holders;
  int count;
  int joined;
};

/* Counts of the places that have one of a set of roles. */
struct role_set {
  uint32_t size;
  uint32_t in_state[PLACE_STATES];
  uint32_t at_barrier;
};

/* It is under way while there are askers. */
struct survey {
  struct list askers;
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
  int64_t awake;
  int64_t shortest_timeout;
  int64_t rejoin_timeout; /* the longest that any node asks for */
  uint8_t secret[JOB_SECRET_SIZE];

  struct place **places; /* the scheduler's own is first */
  uint32_t place_count;
  struct ranks servers;
  struct ranks workers;
  struct list applicants;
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

static inline struct role_set *job_everyone(struct scheduler *scheduler) {
  return &scheduler->sets[ROLE_SETS - 1];
}

/* job.c. A place that is lost gets nothing. A NULL packet is one that there was no memory for: the
 * node is cut off rather than left waiting for it. */
void job_deliver(struct caller *caller, struct packet *packet);
void job_send_packet(struct scheduler *scheduler, struct place *place, struct packet *packet);
void job_send(struct scheduler *scheduler, struct place *place, const ProtobufCMessage *message);
void job_broadcast(struct scheduler *scheduler, unsigned roles, const ProtobufCMessage *message);

/* These two pass on this thread's error message, unless `status` is PSLITE_OK. */
void job_dismiss(struct scheduler *scheduler, struct caller *caller, Ctl__Dismissal__Cause cause,
                 pslite_status status);
void job_end(struct scheduler *scheduler, Ctl__Dismissal__Cause cause, pslite_status status);

/* Parts a caller from its place, if it has one. An applicant's is freed. */
void job_release(struct scheduler *scheduler, struct caller *caller);
void job_set_state(struct scheduler *scheduler, struct place *place, enum place_state state);
void job_forget_rosters(struct scheduler *scheduler);

/* NULL when out of memory. It has no ranks. */
struct place *job_make_place(unsigned roles, const char *host, const char *machine,
                             const char *addresses, const char *job_id);
void job_free_place(struct place *place);

/* admission.c: who gets a place. */
void admission_apply(struct scheduler *scheduler, struct caller *caller, const Ctl__Join *join);
/* Ends the start if it would admit the nodes of a later job, which has that launcher's id. */
void admission_yield(struct scheduler *scheduler, const char *job_id);
void admission_review(struct scheduler *scheduler);
/* Whether the job has a PSLITE_JOB_ID, by which a node can show that this place is meant for it. */
bool admission_may_refill(const struct scheduler *scheduler, const struct place *place);
void admission_vacate(struct scheduler *scheduler, struct place *place);

/* ranks.c */
void ranks_assign(struct scheduler *scheduler);

/* startup.c: from the first place to a running job. */
void startup_seated(struct scheduler *scheduler, struct place *place);
void startup_review(struct scheduler *scheduler);
void startup_introduce_replacement(struct scheduler *scheduler, struct place *place);
void startup_ready(struct scheduler *scheduler, struct place *place);
void startup_tell_progress(struct scheduler *scheduler);
void startup_fail(struct scheduler *scheduler, const struct place *place, const char *reason);
void startup_time_out(struct scheduler *scheduler, int64_t timeout);

/* barriers.c: barriers and the finish. The first returns false if the node broke the protocol. */
bool barriers_enter(struct scheduler *scheduler, struct place *place, unsigned roles);
void barriers_withdraw(struct scheduler *scheduler, struct place *place);
void barriers_settle(struct scheduler *scheduler);

/* relay.c: commands and replies. The first two return false if the node broke the protocol. */
bool relay_command(struct scheduler *scheduler, struct place *sender, const Ctl__Command *command);
bool relay_reply(struct scheduler *scheduler, struct place *replier, const Ctl__Command *reply);
void relay_forget(struct scheduler *scheduler, struct place *lost);
void relay_clear(struct scheduler *scheduler);

/* pairs.c: what one node has to tell or ask about others. The first two return false if the node
 * broke the protocol. */
bool pairs_relay_cut(struct scheduler *scheduler, struct place *origin, const Ctl__Cut *cut);
bool pairs_declare(struct scheduler *scheduler, struct place *worker,
                   const Ctl__Declaration *declaration);
void pairs_tell_finishers(struct scheduler *scheduler);

/* survey.c: the job's status. survey_hear returns false if the node broke the protocol. */
void survey_ask(struct scheduler *scheduler, struct caller *caller);
bool survey_hear(struct scheduler *scheduler, struct place *place, ProtobufCBinaryData report);
void survey_review(struct scheduler *scheduler);

/* liveness.c. The place may be freed. */
void liveness_lose(struct scheduler *scheduler, struct place *place, const char *format, ...)
    PRINTF_LIKE(3, 4);
void liveness_see_off(struct scheduler *scheduler, struct place *place); /* it has departed */
void liveness_lose_connection(struct scheduler *scheduler, struct place *place);
void liveness_check(struct scheduler *scheduler);
void liveness_ping(struct scheduler *scheduler, struct place *place, uint64_t number);

#endif
