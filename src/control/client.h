/* A node's side of the control protocol, the same for every role. It knows no socket. The control
 * thread feeds it (client.c, inbox.c), and the application's threads wait on it (calls.c). */
#ifndef PSLITE_CONTROL_CLIENT_H
#define PSLITE_CONTROL_CLIENT_H

#include "base/error.h"
#include "control/declarations.h"
#include "control/handles.h"
#include "control/pulse.h"
#include "control/roster.h"

#include <pthread.h>
#include <stdatomic.h>

enum client_phase {
  CLIENT_IDLE,
  CLIENT_KNOCKING, /* it has no place yet, and a closed connection is made again */
  CLIENT_SEATED,
  CLIENT_LINKING, /* it has the roster */
  CLIENT_RUNNING,
  CLIENT_LEAVING, /* it waits for the scheduler to have heard why */
  CLIENT_ENDED
};

enum question_state { QUESTION_FREE, QUESTION_WAITING, QUESTION_ANSWERED };

/* A barrier or a declaration. Threads that have the same one to ask take turns. */
struct client_question {
  enum question_state state;
  struct failure failure;
};

struct client {
  struct control_config config;
  int wake_descriptor;             /* readable when the control thread has something to do */
  const char *_Atomic resignation; /* the reason, from control_resign until it is heeded */

  pthread_mutex_t lock; /* of all the rest. Only the control thread changes the roster. */
  pthread_cond_t changed;
  enum client_phase phase;
  struct list outbox;
  struct list early_cuts; /* packets that wait for the job to start */
  struct failure outcome; /* why it is leaving or has ended; none after a clean finish */
  int64_t deadline;       /* of the start, or of leaving */

  struct packet *join;
  bool is_connected;
  int scheduler_port;
  int64_t notice_at;
  char progress[256];
  uint32_t index;
  struct control_job job;
  const struct control_job **job_result; /* set before any event, so that events can use it */
  struct roster roster;

  /* How far it got; the phase doesn't say, once it has ended. */
  bool has_joined;
  bool has_started;
  bool has_finished;
  bool is_stopped;

  int64_t awake;
  struct pulse pulse;
  struct client_question barriers[ROLE_SETS];
  struct client_question declaration;
  const char *placement;            /* of that declaration, while it is waiting */
  struct declarations declarations; /* those that it has heard of */
  int64_t finish_deadline;
  struct handles commands; /* of struct control_message, without bodies */
};

pslite_status client_init(struct client *client, const struct control_config *config,
                          struct error *error);
void client_destroy(struct client *client);

struct client *control_client(struct control *control);

/* For the control thread, which doesn't hold the lock. */
void client_on_connected(struct client *client, int port);
/* While it is knocking: "the scheduler at ..." and `reason` say what it waits for. */
void client_on_absence(struct client *client, const char *reason);
void client_on_closed(struct client *client);
void client_heed_resignation(struct client *client);
void client_on_tick(struct client *client, int64_t now, int64_t awake);
/* Returns false if the other end has turned out to be no scheduler. */
bool client_on_message(struct client *client, const void *bytes, size_t size);
/* Ends it with this thread's error message. */
void client_fail(struct client *client, pslite_status status);
/* Fills `packets`, and returns the phase that they were sent up to. */
enum client_phase client_take_outbox(struct client *client, struct list *packets);
/* True when the thread has nothing more to do for it. */
bool client_is_done(struct client *client);
int64_t client_shorter_timeout(struct client *client);

/* The rest need the lock. */
void client_wake(struct client *client);
void client_queue(struct client *client, struct packet *packet);
pslite_status client_send(struct client *client, const ProtobufCMessage *message,
                          struct error *error);
void client_leave(struct client *client, Ctl__Leave__Cause cause, const char *reason);
/* Leaves for good, and ends every wait. */
void client_stop(struct client *client, Ctl__Leave__Cause cause, const char *reason);
struct address_text client_scheduler_address(const struct client *client);

/* These run events, and so are for the control thread; they let go of the lock meanwhile. The first
 * two take this thread's error message. */
void client_end(struct client *client, pslite_status status);
void client_lose_scheduler(struct client *client, pslite_status status, bool and_everyone);
void client_lose_member(struct client *client, uint32_t index, const char *message);

#endif
