/* A node is one member of a job. It is the scheduler, a server, a worker, or a joint node, which is
 * a server and a worker at once. These functions start a node, describe it and end it. A process
 * can hold several nodes. */
#ifndef PSLITE_NODE_H
#define PSLITE_NODE_H

#include "pslite/status.h"

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pslite_node pslite_node;

/* Roles are bits that can be combined. A joint node has both PSLITE_SERVER and PSLITE_WORKER. A
 * node from pslite_connect has only PSLITE_GUEST, which is part of no barrier or command. */
enum { PSLITE_SCHEDULER = 1, PSLITE_SERVER = 2, PSLITE_WORKER = 4, PSLITE_GUEST = 8 };

typedef enum pslite_log_level {
  PSLITE_LOG_ERROR = 1,
  PSLITE_LOG_WARNING = 2,
  PSLITE_LOG_INFO = 3,
  PSLITE_LOG_DEBUG = 4
} pslite_log_level;

typedef enum pslite_peer_state {
  PSLITE_PEER_STATE_ALIVE = 0,
  PSLITE_PEER_STATE_LOST = 1,
  /* The peer has ended, and that is no failure. A worker has called pslite_finish and will
   * send nothing more; only servers learn of this. Or a node has departed in
   * pslite_finish_within. Or a server was drained, or was lost and has left no shard behind. */
  PSLITE_PEER_STATE_FINISHED = 2
} pslite_peer_state;

/* These are flags for the `flags` fields of option structs. Every flag of the interface has a
 * different value, so the library refuses a flag that is given to the wrong struct. */
enum {
  /* For pslite_options. The node ignores the environment, and reads only `settings`. */
  PSLITE_IGNORE_ENVIRONMENT = 8,
  /* For the options of a worker or a server. The worker's callbacks, or the server's handler, run
   * one at a time on the node's callback thread. There they may block, and may wait for requests.
   * Each call then costs a switch between threads. */
  PSLITE_CALLBACK_THREAD = 1
};

typedef struct pslite_options {
  size_t struct_size;
  /* An array of "NAME=value" strings, such as "DMLC_ROLE=worker", that ends with NULL. These
   * settings override the environment. */
  const char *const *settings;
  /* Optional. Receives each log message, which then doesn't go to stderr. Any thread may call this
   * function, and the function must not call the library. While it blocks, the node keeps working
   * and queues a limited number of messages. Only ending the node waits for it. */
  void (*log)(void *context, pslite_log_level level, const char *message);
  /* Optional. Called when a node is lost, and again when a replacement takes that node's rank. It
   * is not called for a server that joins, is drained, or is lost while its shards have replicas.
   * It runs on the node's callback thread, and may call the library. */
  void (*peer_changed)(void *context, unsigned role, int rank, pslite_peer_state state);
  void *context;
  uint32_t flags;
  /* Optional. A thread that is blocked in pslite_start, pslite_barrier or pslite_finish calls this
   * about 20 times a second. If it returns non-zero, the node leaves the job and the blocked call
   * fails with PSLITE_CANCELLED. After an interrupted barrier, free the node with pslite_leave.
   *
   * A push or a pull that is blocked because too many requests are unsent also calls this. There, a
   * non-zero result only ends the blocking, and the request is issued. */
  int (*interrupted)(void *context);
} pslite_options;

/* Creates a node and joins the job. Blocks until every node has joined and every worker has a link
 * to every server. `options` may be NULL. After a failure, `*node` is NULL and there is nothing to
 * free. */
PSLITE_API pslite_status pslite_start(const pslite_options *options, pslite_node **node);

/* Creates a guest, which is a node that joins a running job and may leave it at any time. The
 * settings need to give only the scheduler's address and the job's token. Blocks until the job has
 * started and the guest has a link to every server. The arguments are those of pslite_start.
 *
 * A guest pushes and pulls like a worker, but the job does not count it, and its death is no
 * failure. It takes no part in barriers, groups, rounds, communicators, commands and snapshots.
 * On a guest, pslite_finish waits only for the guest's own requests. When the job has finished, the
 * guest's requests fail with PSLITE_FINISHED. */
PSLITE_API pslite_status pslite_connect(const pslite_options *options, pslite_node **node);

/* Ends the node normally. The function first waits for this node's requests, and then until every
 * node has called pslite_finish. A server keeps serving during that time.
 *
 * The function then frees the node with all of its workers, tickets, requests and memory. It frees
 * them even if it fails, with two exceptions: PSLITE_DEADLOCK, which means that it was called from
 * a callback, and PSLITE_FORKED.
 *
 * The function fails if a node was lost and not replaced. It also fails if a request without a
 * ticket or a callback has failed, and pslite_wait_all has not reported that. */
PSLITE_API pslite_status pslite_finish(pslite_node *node);

/* Does the same as pslite_finish, but waits at most `seconds` for the other nodes. After that time
 * the node departs. A departure is not a failure: no node reports a loss, and pslite_finish
 * succeeds on the other nodes. A later call that needs the departed node, or a scheduler that ran
 * inside it, fails with PSLITE_PEER_LOST. */
PSLITE_API pslite_status pslite_finish_within(pslite_node *node, double seconds);

/* Leaves the job at once, and frees the node as pslite_finish does. Requests that are in flight
 * fail. The other nodes see this node as lost, and their messages quote `reason`. `reason` may be
 * NULL. */
PSLITE_API pslite_status pslite_leave(pslite_node *node, const char *reason);

/* Moves the shards of the server of `rank` to the other servers, and lets that server leave the
 * job. Blocks until it has left. Its pslite_finish then succeeds at once, and its rank is vacant
 * until another server joins. Any node but a guest may call this function, including that server.
 *
 * PSLITE_REFUSED means that the server cannot be drained, and goes on serving. The message says
 * why. For example, it is the last server, or it is a joint node. */
PSLITE_API pslite_status pslite_drain(pslite_node *node, int rank);

/* Begins to drain the calling server, and returns at once. If the drain is refused or fails,
 * `refused` is called once with the reason, and the server goes on serving. `refused` may be NULL.
 * It must not block, and must not call the library.
 *
 * Another thread may call this function while pslite_finish waits, up to the time when the
 * functions of pslite_at_end are called. It must not be called from a signal handler. */
PSLITE_API pslite_status pslite_begin_drain(pslite_node *node,
                                            void (*refused)(void *context, const char *reason),
                                            void *context);

/* Registers `function` to be called when the node is freed, after the node's last handler and
 * callback have returned. Use it to free what those handlers and callbacks use. The function that
 * was registered last is called first. `function` may call only pslite_release, pslite_free and
 * pslite_deregister from the library. */
PSLITE_API pslite_status pslite_at_end(pslite_node *node, void (*function)(void *context),
                                       void *context);

/* Blocks until every node that has one of `roles` has called pslite_barrier with the same `roles`.
 * The calling node must have one of these roles. A joint node calls the function once, not once for
 * each role. A scheduler that has called pslite_finish counts as having reached every barrier. The
 * program pslite-scheduler calls pslite_finish as soon as the job starts.
 *
 * No barrier waits for a vacant rank, or for a server that has taken a vacant or a new rank of a
 * running job. On such a server the function returns at once. */
PSLITE_API pslite_status pslite_barrier(pslite_node *node, unsigned roles);

/* Returns the bits of this node's roles. */
PSLITE_API unsigned pslite_roles(const pslite_node *node);

/* Returns this node's rank, which is its number among the nodes that have `role`. Ranks start at 0.
 * Returns -1 if the node doesn't have that role. The ranks of guests follow those of the workers,
 * and no two guests of a job ever have the same one. */
PSLITE_API int pslite_rank(const pslite_node *node, unsigned role);

/* Returns how many nodes of the job have `role`. Only a server knows how many guests are present at
 * the moment; other nodes count none. For servers it counts the ranks, including vacant ones. That
 * count grows when a server joins and finds no vacant rank. */
PSLITE_API int pslite_count(const pslite_node *node, unsigned role);

typedef struct pslite_peer_info {
  size_t struct_size;
  /* The name of the van (the transport) that the link to this peer uses, as static text. It is NULL
   * if there is no link. */
  const char *van;
  pslite_peer_state state;
  /* 0 for the first node that held this rank, 1 for its first replacement, and so on. */
  uint32_t incarnation;
  char address[256]; /* the address by which the job knows the peer's host */
  /* Not 0 for a server that started in place of one whose values were lost. It is 0 if the earlier
   * server was drained, or if replicas took its shards over. */
  int lacks_values;
} pslite_peer_info;

/* Fills `info` with a description of one node of the job. That node may be the calling node. */
PSLITE_API pslite_status pslite_get_peer(pslite_node *node, unsigned role, int rank,
                                         pslite_peer_info *info);

/* The counters of a node. Memory is pinned while it is registered with a device. */
typedef struct pslite_stats {
  size_t struct_size;
  uint64_t pinned_bytes;   /* pinned now, in the pool and in the caller's memory */
  uint64_t pinned_regions; /* registrations that the node holds now */
  uint64_t held_bytes;     /* in the library's buffers now, for requests and answers */
  /* The following fields are totals since the node started. */
  uint64_t registrations;
  /* Requests that the worker has sent or the server has received. A request counts once for each
   * server that it reaches. */
  uint64_t requests;
  uint64_t sent_bytes;
  uint64_t received_bytes;
  uint64_t copied_bytes;    /* bytes of large values copied into or out of library buffers */
  uint64_t work_requests;   /* posted to the send queues of an RDMA device */
  uint64_t doorbells;       /* calls that posted those work requests */
  uint64_t completions;     /* polled from an RDMA device */
  uint64_t served_requests; /* the server's part of `requests` */
  uint64_t served_bytes;    /* the server's part of the bytes sent and received */
  /* The following fields give the present state. */
  uint64_t requests_in_flight;  /* issued by the worker and not yet complete */
  uint64_t requests_open;       /* received by the server, whose answers have not yet left */
  uint64_t requests_in_handler; /* fully received, whose handler has not yet returned */
  uint64_t pool_bytes;          /* the part of held_bytes that lies in the pool */
  uint64_t pool_size;           /* the most bytes that the pool may take */
} pslite_stats;

/* Fills `stats` with the node's counters. */
PSLITE_API pslite_status pslite_get_stats(pslite_node *node, pslite_stats *stats);

/* A step down is a way in which a node slows down, so that it doesn't have to stop. */
typedef enum pslite_step {
  /* The pool of pinned memory is smaller than the node wanted. */
  PSLITE_STEP_SMALLER_POOL = 0,
  /* The RDMA queues hold fewer messages than the node wanted. */
  PSLITE_STEP_SHALLOWER_QUEUES = 1,
  /* A buffer could not be registered, so the node copies it through the pool. */
  PSLITE_STEP_STAGING = 2,
  /* A link could not use the preferred van, and uses a later one from PSLITE_VAN. */
  PSLITE_STEP_NEXT_VAN = 3,
  /* A GPU buffer has no direct path, so the node copies it through host memory. */
  PSLITE_STEP_GPU_STAGING = 4
} pslite_step;

/* Returns the warning that this node logged when it first took `step`, or NULL if it has never
 * taken that step. The text is valid until the node is freed. */
PSLITE_API const char *pslite_get_step(pslite_node *node, pslite_step step);

#ifdef __cplusplus
}
#endif
#endif
