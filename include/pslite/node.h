/* A node is one member of a job: the scheduler, a server, a worker, or a worker and a server
 * together. A process can hold several nodes. */
#ifndef PSLITE_NODE_H
#define PSLITE_NODE_H

#include "pslite/status.h"

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pslite_node pslite_node;

/* Roles are bits. A joint node has both PSLITE_SERVER and PSLITE_WORKER. */
enum { PSLITE_SCHEDULER = 1, PSLITE_SERVER = 2, PSLITE_WORKER = 4 };

typedef enum pslite_log_level {
  PSLITE_LOG_ERROR = 1,
  PSLITE_LOG_WARNING = 2,
  PSLITE_LOG_INFO = 3,
  PSLITE_LOG_DEBUG = 4
} pslite_log_level;

typedef enum pslite_peer_state {
  PSLITE_PEER_STATE_ALIVE = 0,
  PSLITE_PEER_STATE_LOST = 1,
  /* A worker is in pslite_finish and sends nothing more, which only servers learn; or a node has
   * departed in pslite_finish_within. */
  PSLITE_PEER_STATE_FINISHED = 2
} pslite_peer_state;

/* No two flags of the interface have the same value, so one in the wrong place is refused. */
enum {
  /* In pslite_options: take settings from `settings` alone. */
  PSLITE_IGNORE_ENVIRONMENT = 8,
  /* In the options of a worker or a server: run its callbacks or its handler on the node's callback
   * thread, one at a time, where they may block and wait. Costs a thread switch each. */
  PSLITE_CALLBACK_THREAD = 1
};

typedef struct pslite_options {
  size_t struct_size;
  /* "NAME=value" strings, ending with NULL, such as "DMLC_ROLE=worker". They override the
   * environment's. */
  const char *const *settings;
  /* Gets each message in place of stderr, from any thread. It must not call the library. If it
   * blocks, the node goes on and keeps some messages for it; only the node's end waits for it. */
  void (*log)(void *context, pslite_log_level level, const char *message);
  /* Told when a node is lost, and when a replacement takes its rank. Runs on the node's callback
   * thread, and may call the library. */
  void (*peer_changed)(void *context, unsigned role, int rank, pslite_peer_state state);
  void *context;
  uint32_t flags;
  /* Asked about 20 times a second by a thread that is blocked in pslite_start, pslite_barrier or
   * pslite_finish. If it returns non-zero, the node leaves the job and that call fails with
   * PSLITE_CANCELLED. After a barrier, free the node with pslite_leave. A push or a pull that is
   * held back asks too, and then just issues its request. */
  int (*interrupted)(void *context);
} pslite_options;

/* Joins the job, and returns when every node has joined and every worker has a link to every
 * server. `options` may be NULL. On failure `*node` is NULL and nothing is left to free. */
PSLITE_API pslite_status pslite_start(const pslite_options *options, pslite_node **node);

/* Waits for this node's requests, then until every node has called pslite_finish; a server goes on
 * serving meanwhile. Then frees the node with all its workers, tickets, requests and memory,
 * whatever the status, except after PSLITE_DEADLOCK (called from a callback) and PSLITE_FORKED.
 * Fails if a node was lost and not replaced, or if a request failed that nobody watched. */
PSLITE_API pslite_status pslite_finish(pslite_node *node);

/* As pslite_finish, but waits for the other nodes for at most `seconds`. It then departs, which is
 * no failure: no node reports a loss, and their pslite_finish succeeds. Whatever needs this node
 * after that, or the scheduler that runs inside it, fails with PSLITE_PEER_LOST. */
PSLITE_API pslite_status pslite_finish_within(pslite_node *node, double seconds);

/* Leaves the job at once and frees the node, as pslite_finish would. The other nodes see it as
 * lost, with `reason` (which may be NULL) in their messages. Requests in flight fail. */
PSLITE_API pslite_status pslite_leave(pslite_node *node, const char *reason);

/* Has `function` called as the node is freed, after its last handler and callback: the place to
 * free what they use. The latest comes first. Of the library it may call only pslite_release,
 * pslite_free and pslite_deregister. */
PSLITE_API pslite_status pslite_at_end(pslite_node *node, void (*function)(void *context),
                                       void *context);

/* Returns when every node that has one of `roles` has called it with the same `roles`. This node
 * must be one of them. A joint node calls once. A scheduler that has called pslite_finish, as
 * pslite-scheduler does at once, counts as present. */
PSLITE_API pslite_status pslite_barrier(pslite_node *node, unsigned roles);

PSLITE_API unsigned pslite_roles(const pslite_node *node);

/* This node's rank in `role`, from 0, or -1 if it doesn't have that role. */
PSLITE_API int pslite_rank(const pslite_node *node, unsigned role);

/* How many nodes of the job have `role`. */
PSLITE_API int pslite_count(const pslite_node *node, unsigned role);

typedef struct pslite_peer_info {
  size_t struct_size;
  /* The van of the link to this peer; NULL where there is none. Static text. */
  const char *van;
  pslite_peer_state state;
  /* 0 for the rank's first holder, 1 for its first replacement, and so on. */
  uint32_t incarnation;
  char address[256]; /* by which the job knows its host */
} pslite_peer_info;

/* Describes any node of the job, this one too. */
PSLITE_API pslite_status pslite_get_peer(pslite_node *node, unsigned role, int rank,
                                         pslite_peer_info *info);

typedef struct pslite_stats {
  size_t struct_size;
  uint64_t pinned_bytes;   /* registered with a device now: the pool and the caller's memory */
  uint64_t pinned_regions; /* registrations held now */
  uint64_t held_bytes;     /* in the library's buffers now, for requests and replies */
  /* The rest count from the start. */
  uint64_t registrations;
  uint64_t requests; /* sent by a worker or received by a server; one for each server reached */
  uint64_t sent_bytes;
  uint64_t received_bytes;
  uint64_t copied_bytes;    /* of large values, copied into or out of the library's buffers */
  uint64_t work_requests;   /* posted to the send queues of an RDMA device */
  uint64_t doorbells;       /* calls that posted them */
  uint64_t completions;     /* polled from an RDMA device */
  uint64_t served_requests; /* the server's part of `requests` */
  uint64_t served_bytes;    /* the server's part of the bytes sent and received */
  /* These are of now again. */
  uint64_t requests_in_flight;  /* that the worker has issued, and that are not complete */
  uint64_t requests_open;       /* that have reached the server, until their replies have left */
  uint64_t requests_in_handler; /* whole requests whose handler has not returned */
  uint64_t pool_bytes;          /* the part of held_bytes that lies in the pool */
  uint64_t pool_size;           /* the most that the pool may take */
} pslite_stats;

PSLITE_API pslite_status pslite_get_stats(pslite_node *node, pslite_stats *stats);

/* The ways in which a node slows down rather than stop. */
typedef enum pslite_step {
  PSLITE_STEP_SMALLER_POOL = 0,
  PSLITE_STEP_SHALLOWER_QUEUES = 1,
  PSLITE_STEP_STAGING = 2, /* a buffer could not be registered, and is copied through the pool */
  PSLITE_STEP_NEXT_VAN = 3,
  PSLITE_STEP_GPU_STAGING =
      4 /* a GPU buffer is copied through the host, for want of a direct path */
} pslite_step;

/* The warning that was logged when this node first took `step`, or NULL if it has not. Valid until
 * the node is freed. */
PSLITE_API const char *pslite_get_step(pslite_node *node, pslite_step step);

#ifdef __cplusplus
}
#endif
#endif
