/* The scheduler is the state machine of the whole job. It takes messages and ticks, and sends
 * messages. It uses no socket and reads no clock. Only the control thread may call it. */
#ifndef PSLITE_CONTROL_SCHEDULER_SCHEDULER_H
#define PSLITE_CONTROL_SCHEDULER_SCHEDULER_H

#include "base/error.h"
#include "cluster/node_info.h"
#include "control/protocol/codec.h"

struct scheduler;
struct connection;

/* How the scheduler acts on a connection. These functions must not call the scheduler. */
struct connection_operations {
  /* Queues a message. The scheduler still owns the packet afterwards. */
  void (*send)(struct connection *connection, struct packet *packet);
  /* Says whether connection_may_last now holds. Only such a connection may stay open for long. */
  void (*set_member)(struct connection *connection, bool is_member);
  /* Closes the connection. Its owner calls scheduler_closed later. */
  void (*disconnect)(struct connection *connection);
};

enum connection_state {
  CONNECTION_NEW,
  CONNECTION_CANDIDATE, /* it has asked to join, and has no answer yet */
  CONNECTION_RETURNING, /* it waits for a restarted scheduler to take the job up */
  CONNECTION_MEMBER,
  CONNECTION_QUERYING,  /* it is not a node, and waits for the job's status */
  CONNECTION_DRAINING,  /* it is not a node, and waits for a server to be drained */
  CONNECTION_DISMISSED, /* the scheduler waits for its goodbye */
  CONNECTION_DONE
};

/* The scheduler's view of one connection. The connection's owner embeds it, sets the first five
 * fields, and leaves the others zero. It must live until scheduler_closed or scheduler_destroy. */
struct connection {
  const struct connection_operations *operations;
  bool is_local;                  /* it comes from the scheduler's own node */
  bool is_on_this_host;           /* as far as the connection's addresses show */
  bool is_disconnected;           /* it has closed, but the node may still resume it */
  char reached_at[HOST_CAPACITY]; /* the scheduler's end of the connection, or "" */
  enum connection_state state;
  struct member_record *record;
  struct list in_queries;                    /* or among the requests for drains */
  const struct member_record *awaited_drain; /* in CONNECTION_DRAINING */
};

static inline bool connection_may_last(const struct connection *connection) {
  return connection->state == CONNECTION_MEMBER || connection->state == CONNECTION_RETURNING ||
         connection->state == CONNECTION_DRAINING;
}

/* `settings` and `log` must outlive the scheduler. */
pslite_status scheduler_create(const struct settings *settings, const struct hosts *hosts,
                               struct log *log, int64_t now, struct scheduler **result,
                               struct error *error);
void scheduler_destroy(struct scheduler *scheduler);

void scheduler_receive(struct scheduler *scheduler, struct connection *connection,
                       const void *bytes, size_t size);
void scheduler_closed(struct scheduler *scheduler, struct connection *connection);

/* heartbeat.h explains `awake_time`. */
void scheduler_tick(struct scheduler *scheduler, int64_t now, int64_t awake_time);

/* Returns the shortest peer timeout in the job, which sets the rate of the ticks. */
int64_t scheduler_shortest_timeout(const struct scheduler *scheduler);

/* How many guests and added ranks the job has, beyond the nodes that it began with. */
size_t scheduler_later_node_count(const struct scheduler *scheduler);

/* Unless the job has ended, tells every node that the scheduler is leaving. `reason` may be "". */
void scheduler_leave(struct scheduler *scheduler, const char *reason);

/* Whether the job has ended, and every node has heard of that or has had time to. */
bool scheduler_is_done(const struct scheduler *scheduler);

#endif
