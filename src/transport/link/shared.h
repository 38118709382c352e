/* What the lanes of one transport share. transport.c fills it in, and the lower layers read it. */
#ifndef PSLITE_TRANSPORT_LINK_SHARED_H
#define PSLITE_TRANSPORT_LINK_SHARED_H

#include "base/copy_threads.h"
#include "base/executor.h"
#include "base/hash_table.h"
#include "base/lock.h"
#include "cluster/cluster.h"
#include "transport/link/side.h"
#include "van/vans.h"

/* The pointers outlive the transport. */
struct transport_config {
  unsigned role; /* in which this node uses the transport: as a worker, a server or a guest */
  const struct settings *settings;
  struct log *log;
  struct trace *trace; /* may be NULL */
  struct memory *memory;
  struct vans *vans;
  struct cluster *cluster;
  struct executor *executor;      /* runs the handlers that have PSLITE_CALLBACK_THREAD */
  struct executor *peer_executor; /* runs the handlers' `worker_changed` */
  struct wakeup *wakeup;          /* of the threads that wait for the transport */
  pslite_node *node;              /* the transport only passes it on */
  /* Sends a cut through the scheduler. It may run under a lane's lock, and must not block. */
  void (*report_cut)(pslite_node *node, const struct cut *cut);
  /* Optional, and like `report_cut`. Says that a client routes by the map of this epoch, and has no
   * ordered call left at a server that gave up shards. */
  void (*report_epoch)(pslite_node *node, uint64_t epoch);
};

/* What the latest link with a peer has shown. */
struct peer_link {
  const struct van_ops *van; /* NULL if there has been no link */
  uint32_t incarnation;
  bool is_in_process;
};

/* A rank that links can lead to. Who holds the rank is recorded in the cluster, not here. */
struct peer {
  unsigned role;
  int rank;
  struct spinlock lock; /* guards `latest` */
  struct peer_link latest;
  atomic_bool ipc_fails; /* IPC between GPUs with it has failed, and has not worked since */
};

struct transport {
  struct transport_config config;
  const struct side *side;
  struct lane *lanes[MAX_THREADS];
  unsigned lane_count;
  struct peer *peers;    /* the initial servers, followed on a server by the workers */
  size_t expected_peers; /* that will have links: a client's servers, or a server's workers */
  pthread_mutex_t late_peers_lock; /* guards the table, and is held while taking no other lock */
  struct hash_table late_peers;    /* of struct peer *: guests, and servers that have joined */

  /* These are fixed by transport_start. */
  int rank;
  uint32_t incarnation;
  uint8_t secret[WIRE_SECRET_SIZE];

  /* Any thread may use these. */
  atomic_uint reach;            /* the union of van_ops.reach over the vans that have had links */
  atomic_uint reported_staging; /* a bit for each enum staging_cause */
  atomic_uint largest_window;   /* that any link has had, or may grow to */
  atomic_bool reported_socket_limit, reported_return;
  pthread_mutex_t finish_lock; /* is held while `is_finishing` is set */
  atomic_bool is_finishing;
  atomic_bool is_closing;
  struct copy_threads copy_threads; /* stage the large answers that a GPU fetches */
};

/* The peer of a guest's slot, or of a server that the job did not start with, is made on first use.
 * Only for those can the result be NULL, when there is no memory. Any thread may call. */
struct peer *transport_peer(struct transport *transport, unsigned role, int rank);

static inline struct peer_link peer_latest_link(struct peer *peer) {
  spinlock_take(&peer->lock);
  struct peer_link latest = peer->latest;
  spinlock_give(&peer->lock);
  return latest;
}

static inline struct member peer_member(const struct transport *transport,
                                        const struct peer *peer) {
  return cluster_member(transport->config.cluster, peer->role, peer->rank);
}

static inline struct member_name peer_name(const struct transport *transport,
                                           const struct peer *peer) {
  return cluster_member_name(transport->config.cluster, peer->role, peer->rank);
}

/* The van that leads to the peer. NULL if its holder has had no link, or is gone. */
static inline const struct van_ops *peer_van(const struct transport *transport, struct peer *peer) {
  struct peer_link latest = peer_latest_link(peer);
  bool is_gone =
      cluster_is_gone(transport->config.cluster, peer->role, peer->rank, latest.incarnation);
  return is_gone ? NULL : latest.van;
}

#endif
