/* The scheduler: a state machine that takes messages and ticks, and sends messages. It knows no
 * socket and reads no clock. For the control thread only. */
#ifndef PSLITE_CONTROL_SCHEDULER_SCHEDULER_H
#define PSLITE_CONTROL_SCHEDULER_SCHEDULER_H

#include "base/error.h"
#include "control/protocol/codec.h"
#include "control/protocol/node_info.h"

struct scheduler;
struct connection;

/* None may call the scheduler. */
struct connection_operations {
  /* Doesn't take the packet. */
  void (*send)(struct connection *connection, struct packet *packet);
  /* The connection is a member's, and so may stay as long as it likes; or it no longer is. */
  void (*set_member)(struct connection *connection, bool is_member);
  /* scheduler_closed follows, later. */
  void (*disconnect)(struct connection *connection);
};

enum connection_state {
  CONNECTION_NEW,
  CONNECTION_CANDIDATE, /* it has asked for a place that is taken, perhaps by a dead node */
  CONNECTION_MEMBER,
  CONNECTION_QUERYING,  /* it is no node, and waits for the job's status */
  CONNECTION_DISMISSED, /* its goodbye is awaited */
  CONNECTION_DONE
};

/* The other end of a connection, embedded in it. It starts as zeros but for the first five fields,
 * and lives until scheduler_closed or scheduler_destroy. */
struct connection {
  const struct connection_operations *operations;
  bool is_local;                  /* the scheduler's own node */
  bool is_on_this_host;           /* as far as the connection's addresses show */
  bool is_disconnected;           /* its connection has closed, and may yet be made again */
  char reached_at[HOST_CAPACITY]; /* the scheduler's end of the connection, or "" */
  enum connection_state state;
  struct member_record *record;
  struct list in_queries;
};

/* Keeps the pointers in `config`. */
pslite_status scheduler_create(const struct settings *settings, const struct hosts *hosts,
                               struct log *log, int64_t now, struct scheduler **result,
                               struct error *error);
void scheduler_destroy(struct scheduler *scheduler);

void scheduler_receive(struct scheduler *scheduler, struct connection *connection,
                       const void *bytes, size_t size);
void scheduler_closed(struct scheduler *scheduler, struct connection *connection);

/* `awake` is the waking clock of pulse.h. */
void scheduler_tick(struct scheduler *scheduler, int64_t now, int64_t awake_time);

/* The shortest peer timeout in the job, which sets the pace of the ticks. */
int64_t scheduler_shortest_timeout(const struct scheduler *scheduler);

/* Unless the job has ended, tells every node that the scheduler is leaving. `reason` may be "". */
void scheduler_leave(struct scheduler *scheduler, const char *reason);

/* The job has ended and every node knows, or has had its time to find out. */
bool scheduler_is_done(const struct scheduler *scheduler);

#endif
