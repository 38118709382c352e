/* A node's side of the control protocol, which is the same for every role. The client uses no
 * socket: the control thread passes it messages and ticks, and takes the messages that it queues.
 *
 * client.c moves the phase and keeps the deadlines, inbox.c handles the scheduler's messages,
 * membership.c writes the cluster, shards.c handles plans and drains, and rejoin.c waits for a
 * restarted scheduler. The node's own threads come in through control/calls.c. */
#ifndef PSLITE_CONTROL_CLIENT_CLIENT_H
#define PSLITE_CONTROL_CLIENT_CLIENT_H

#include "base/error.h"
#include "base/hash_table.h"
#include "control/client/config.h"
#include "control/protocol/codec.h"
#include "control/protocol/declarations.h"
#include "control/protocol/heartbeat.h"

#include <pthread.h>
#include <stdatomic.h>

/* A client only moves down this list, and may skip phases. */
enum client_phase {
  CLIENT_IDLE,
  CLIENT_JOINING,   /* it asks to join, and asks again if its connection closes */
  CLIENT_ADMITTED,  /* the scheduler has accepted it, and waits for the other nodes */
  CLIENT_LINKING,   /* it knows all members, and the job waits for everyone's data links */
  CLIENT_REPLACING, /* as CLIENT_LINKING, for a replacement or a guest: the job is running already
                     */
  CLIENT_RUNNING,
  CLIENT_LEAVING, /* it waits for the scheduler to confirm that it has heard why */
  CLIENT_ENDED,
  CLIENT_FINISHED /* it has ended because the whole job has finished */
};

/* How a node of a running job stands with its scheduler. rejoin.c moves it. */
enum client_contact {
  CONTACT_ATTACHED,
  CONTACT_SILENT,   /* its session is open, but has been silent for the peer timeout */
  CONTACT_SEEKING,  /* its session has ended, and it connects until a scheduler answers */
  CONTACT_REJOINING /* it has a new session, and waits for that scheduler to take the job up */
};

enum question_state { QUESTION_FREE, QUESTION_WAITING, QUESTION_ANSWERED };

/* A barrier, a declaration or a drain, which the scheduler has to answer. Only one thread at a time
 * may use a question; the others wait until it is free. */
struct client_question {
  enum question_state state;
  struct failure failure;
  struct packet *packet; /* of the latest question, for asking a restarted scheduler again */
};

enum drain_state { DRAIN_NONE, DRAIN_UNDER_WAY, DRAIN_COMPLETE };

struct client {
  struct control_config config;
  int wake_descriptor;             /* readable when the control thread has something to do */
  const char *_Atomic resignation; /* the reason of a client_resign that is not yet carried out */

  pthread_mutex_t lock; /* guards all the fields below */
  pthread_cond_t changed;
  enum client_phase phase;
  enum client_phase last_active_phase; /* the last phase before CLIENT_LEAVING */
  bool is_stopped;                     /* the node wants no more events, in whatever phase */
  struct failure outcome; /* why it is leaving or has ended; empty after a clean finish */
  int64_t deadline;       /* of the start, or of leaving */
  struct list outbox;     /* of packets */
  struct list early_cuts; /* packets that are held back until the job starts */

  /* Joining. */
  struct packet *join;
  bool is_late; /* the job had started when this node joined */
  bool is_connected;
  int scheduler_port;
  char progress[256]; /* what the start is waiting for */
  int64_t notice_at;  /* when to log `progress` next */
  uint32_t index;     /* of this node in the roster */
  /* The address at which this node reached the scheduler, or "" if that was on loopback. */
  char reached_at[HOST_CAPACITY];
  struct control_job job;
  const struct control_job **job_result; /* is set before any event, so that events can use it */

  /* Running. */
  int64_t awake_time; /* see heartbeat.h */
  struct heartbeat heartbeat;
  struct client_question barriers[ROLE_SETS];
  _Atomic uint32_t restart_count; /* is read without the lock; see control_restart_count */
  struct client_question declaration;
  const char *placement;            /* what the waiting `declaration` has declared */
  struct declarations declarations; /* those that this node has heard of */
  struct hash_table commands; /* the unanswered ones, as struct control_message without a body */
  uint64_t last_command_id;
  int64_t finish_deadline;
  bool has_scheduler_departed; /* then nobody can wait for the others, so finishing succeeds */
  bool has_job_finished;       /* for a guest or a drained server, and without a failure */
  uint32_t guest_room;         /* of a server: the guests for whose links it has descriptors */

  /* Shards. */
  uint64_t routed_epoch; /* the highest of control_report_epoch */
  struct packet *plan;   /* the latest, for a restarted scheduler */
  uint64_t plan_version;
  char fixed_placement[PLACEMENT_CAPACITY]; /* one other than "hash" that it may use, or "" */
  struct client_question drain;
  enum drain_state own_drain;
  struct drain_listener drain_listener;

  /* Outliving the scheduler. The first three are as in a Welcome. */
  int64_t restart_timeout;
  uint64_t passes[ROLE_SETS];
  uint32_t next_guest;
  enum client_contact contact;
  int64_t missed_since; /* in awake time */
  bool is_finishing;
  struct list held_commands; /* packets that wait for the restarted scheduler */
};

/* Call client_destroy even if this fails. */
pslite_status client_init(struct client *client, const struct control_config *config,
                          struct error *error);
void client_destroy(struct client *client);

/* Any thread may call these two, with or without the lock. */
void client_wake(struct client *client);
void client_resign(struct client *client, const char *reason);

/* ---- For the control thread. These take the lock themselves. ---- */

void client_on_connected(struct client *client, int port);

/* An attempt to connect has failed. `reason` completes the sentence "the scheduler at ADDRESS". */
void client_on_connect_failed(struct client *client, const char *reason);

void client_on_closed(struct client *client);
void client_on_tick(struct client *client, int64_t now, int64_t awake_time);

/* Returns false if the message shows that the other end is not a scheduler. */
bool client_on_message(struct client *client, const void *bytes, size_t size);

/* Carries out a client_resign, if there was one. */
void client_check_resignation(struct client *client);

/* Ends the client because it can no longer talk to the scheduler. */
void client_fail(struct client *client, pslite_status status, const char *message);

/* Moves the queued packets to `packets`, and returns the phase at that moment. */
enum client_phase client_take_outbox(struct client *client, struct list *packets);

/* Whether the client needs a new session: it is joining, or seeks a restarted scheduler. */
bool client_wants_session(struct client *client);

/* Whether the control thread has nothing more to do for the client. */
bool client_is_done(struct client *client);

/* The shortest peer timeout that the client knows of. It sets the rate of the ticks. */
int64_t client_shorter_timeout(struct client *client);

/* ---- The caller of these holds the lock. ---- */

/* The only function that changes the phase. It ignores a move up the list. */
void client_set_phase(struct client *client, enum client_phase phase);

/* These two stay true after the client has ended. */
static inline bool client_has_joined(const struct client *client) {
  return client->last_active_phase >= CLIENT_LINKING;
}

static inline bool client_has_started(const struct client *client) {
  return client->last_active_phase == CLIENT_RUNNING;
}

/* Whether the scheduler accepts barriers, commands and the like from this node now. */
static inline bool client_is_in_running_job(const struct client *client) {
  return client->phase == CLIENT_REPLACING || client->phase == CLIENT_RUNNING;
}

/* Whether the client has the session in which it was admitted or taken up again. */
static inline bool client_has_session(const struct client *client) {
  return client->contact < CONTACT_SEEKING;
}

/* Queues a packet for the scheduler, and takes it over. */
void client_queue(struct client *client, struct packet *packet);

/* Both queue a message for the scheduler, and fail only when out of memory. */
bool client_try_send(struct client *client, const ProtobufCMessage *message);
pslite_status client_send(struct client *client, const ProtobufCMessage *message,
                          struct error *error);

/* These three begin what the calls of control.h wait for, in a running job. Their messages go out
 * when the client has a session. They fail only when out of memory. */
pslite_status client_ask(struct client *client, struct client_question *question,
                         const ProtobufCMessage *message, struct error *error);
pslite_status client_send_command(struct client *client, Ctl__Command *command, uint64_t own_id,
                                  struct error *error);
pslite_status client_finish(struct client *client, struct error *error);

/* Sends a message that needs no answer. It is held back until the job has started, and is dropped
 * unless the scheduler is ready for it. Without memory, the node leaves the job. */
void client_notify(struct client *client, const ProtobufCMessage *message);

/* Makes `join` from the settings. The arguments are those of control_join. */
pslite_status client_prepare_join(struct client *client, const char *addresses, const char *failure,
                                  struct error *error);

/* Tells the scheduler that this node is leaving, unless it has left already. */
void client_leave(struct client *client, Ctl__Leave__Cause cause, const char *reason);

/* Leaves, ends every wait, and lets the control thread end. */
void client_stop(struct client *client, Ctl__Leave__Cause cause, const char *reason);

struct address_text client_scheduler_address(const struct client *client);

/* These three are for the control thread, and release the lock while they run events. client_end
 * moves to CLIENT_ENDED or CLIENT_FINISHED, and fails the unanswered commands. client_lose first
 * marks the members of `roles` as lost, except for this node. */
void client_fail_commands(struct client *client, pslite_status status, const char *message);
void client_end(struct client *client, enum client_phase phase, pslite_status status,
                const char *message);
void client_lose(struct client *client, unsigned roles, pslite_status status, const char *message);

#endif
