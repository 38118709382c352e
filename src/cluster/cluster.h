/* A node's one view of its job: who holds each rank, who is lost or has finished, and which server
 * holds each shard. The control plane writes what the scheduler says, and the transports write what
 * their links find. Everything else only reads the view, and keeps no copy of it.
 *
 * A guest holds a slot, which later guests use again. Here, and in the transport, a guest's `rank`
 * is its slot, and its `incarnation` is the rank that programs see, which rises with each guest of
 * the job. Only servers know of guests.
 *
 * Any thread may call, and no call blocks. A caller may hold any lock that the observer does not
 * take. */
#ifndef PSLITE_CLUSTER_CLUSTER_H
#define PSLITE_CLUSTER_CLUSTER_H

#include "cluster/node_info.h"
#include "cluster/shard_map.h"
#include "van/addresses.h"

struct cluster;

enum member_state {
  MEMBER_ALIVE,
  MEMBER_LOST,
  /* It is gone, but that is no failure of the job: it had finished, or it is a server that has left
   * no shard behind. */
  MEMBER_DEPARTED
};

/* The current holder of one rank. A joint node is two members. The scheduler's rank is 0. */
struct member {
  unsigned role;
  int rank;
  uint32_t incarnation; /* 0 for a rank's first holder, and higher for each replacement */
  uint64_t joined_in;   /* the epoch that began when it took the rank */
  enum member_state state;
  /* What the scheduler has said. It differs from `state` when a link found the loss first. */
  enum member_state reported_state;
  /* A link has given it up, but that is no failure until the scheduler says so, or is itself gone.
   * That holds for servers and workers if the job has replicas, and for a server that owns no shard
   * or to which this node sends no requests. */
  bool awaits_verdict;
  bool is_added;     /* see struct node_info */
  bool has_finished; /* of a worker: it has called pslite_finish */
  /* Of a server: it was given shards of which every copy was lost. That is not so for a server that
   * took a new or a vacant rank. */
  bool lacks_values;
  bool is_on_this_machine;
  uint64_t host_id; /* see struct node_info */
  unsigned threads;
  char host[HOST_CAPACITY]; /* numeric */
};

static inline bool member_counts_as_gone(const struct member *member) {
  return member->state != MEMBER_ALIVE && !member->awaits_verdict;
}

enum member_change {
  CHANGE_LOST,
  CHANGE_DEPARTED,
  CHANGE_REPLACED,
  CHANGE_FINISHED,
  CHANGE_SUSPECTED, /* see `awaits_verdict`; CHANGE_LOST or CHANGE_DEPARTED follows */
  CHANGE_JOINED,    /* a server has taken a vacant or a new rank */
  CHANGE_MAP,       /* there is a new shard map; the member is the scheduler */
  CHANGE_ABSENCE    /* the scheduler has become absent, or has returned */
};

/* Hears each change once, in order. It runs under the cluster's lock, on the thread that made the
 * change, so it must not block or call the cluster. A thread that it wakes sees the whole change,
 * including both members of a joint node. */
struct cluster_observer {
  void (*changed)(void *context, const struct member *member, enum member_change change);
  void *context;
};

/* A message from one end of a data link to the other, sent through the scheduler because the link
 * cannot be made. */
struct cut {
  unsigned role; /* these three name the receiver when sending, and the sender when receiving */
  int rank;
  uint32_t incarnation;
  const char *reason;
  /* False: the sender has given the receiver up. True: the sender, which dials the link, goes on
   * trying, and leaves the decision to the server. */
  bool is_doubt;
  unsigned link_index; /* of a doubt: the link, and the attempt that last made it */
  uint32_t attempt;
  bool is_between_servers; /* the link leads from an owner to its follower */
};

/* The pointers outlive the cluster, and `hosts` is filled in before cluster_set_node is called.
 * Every member starts out alive, with no host. */
pslite_status cluster_create(const struct settings *settings, const struct hosts *hosts,
                             struct cluster_observer observer, struct cluster **created,
                             struct error *error);

/* NULL is allowed. */
void cluster_destroy(struct cluster *cluster);

/* Raises the count of a role to `count`. The new members are alive and have no host, except that
 * the slots of guests are empty. The shard map stays as it is. */
pslite_status cluster_grow(struct cluster *cluster, unsigned role, int count, struct error *error);

/* For a guest, whose cluster was created empty: sets the counts, and makes the job's first shard
 * map. Nothing may have read the shard map yet. */
pslite_status cluster_set_counts(struct cluster *cluster, int server_count, int worker_count,
                                 struct error *error);

/* ---- Reading. Every rank that is passed must be below cluster_count of its role. ---- */

/* Returns 0 unless `role` is exactly one role. A count never falls. For guests it counts slots. */
int cluster_count(const struct cluster *cluster, unsigned role);

/* How many guests are present, and whether one is. `number` is the rank that programs see. Both
 * look at every slot. */
int cluster_count_guests(struct cluster *cluster);
bool cluster_has_guest(struct cluster *cluster, int number);

/* The number of the view. The scheduler starts it at 0 and raises it whenever a rank gets a new
 * holder, so it is the same on all nodes that have heard the same news. */
uint64_t cluster_epoch(struct cluster *cluster);

/* The latest epoch in which a worker was replaced, or a server that lacks values joined. It never
 * falls, and other changes of the servers leave it as it is. */
uint64_t cluster_loss_epoch(struct cluster *cluster);

/* The state of all workers together. */
struct worker_summary {
  uint64_t epoch; /* the highest `joined_in` of any worker, which a new server does not change */
  int lost, finished; /* the lowest rank of such a worker, or -1 if there is none */
};
struct worker_summary cluster_summarize_workers(struct cluster *cluster);

/* Whether the summary has this epoch, and no worker is lost or has finished. The call is a single
 * atomic load, so it may be made for each request. */
bool cluster_has_all_workers(struct cluster *cluster, uint64_t epoch);

/* The job's PSLITE_REPLICAS. It is fixed before the transports start. */
int cluster_replicas(const struct cluster *cluster);

/* The latest map. Every map is valid until the cluster is destroyed. */
const struct shard_map *cluster_shard_map(const struct cluster *cluster);

struct member cluster_member(struct cluster *cluster, unsigned role, int rank);

/* Returns the server's rank of a joint node, or -1 if that worker is no server. */
int cluster_server_of_worker(struct cluster *cluster, int worker);

/* "server 1 at 192.0.2.7". */
struct member_name {
  char text[HOST_CAPACITY + 32];
};
struct member_name cluster_member_name(struct cluster *cluster, unsigned role, int rank);

/* Whether that holder of the rank is lost, has departed or has been replaced. The view need not
 * know the holder yet: a replacement's links can come before the scheduler's news of it. The
 * scheduler is gone, whatever the incarnation, once this node no longer waits for it. */
bool cluster_is_gone(struct cluster *cluster, unsigned role, int rank, uint32_t incarnation);

/* Whether this node has resigned, or has been declared lost. It then counts all others as lost,
 * which says nothing about them. The call takes no lock. */
bool cluster_has_left(const struct cluster *cluster);

/* Whether a scheduler watches the members at the moment. It is neither gone nor absent. */
bool cluster_has_scheduler(struct cluster *cluster);

/* Whether that holder of a worker's rank has called pslite_finish. */
bool cluster_has_finished(struct cluster *cluster, int worker, uint32_t incarnation);

/* Returns PSLITE_PEER_LOST, with the message of the rank's latest loss. After cluster_end_job it
 * returns PSLITE_FINISHED. */
pslite_status cluster_explain_loss(struct cluster *cluster, unsigned role, int rank,
                                   struct error *error);

/* Does the same for a member in the state MEMBER_LOST that has one of `roles`, if there is one. */
pslite_status cluster_check(struct cluster *cluster, unsigned roles, struct error *error);

/* The most threads that any member has had. */
unsigned cluster_most_threads(struct cluster *cluster);

/* The number of a server's lanes; 0 if this node has not been told its addresses. */
unsigned cluster_lane_count(struct cluster *cluster, int server);

/* Copies the address of one lane of a server. Returns false if the lane does not use that van. */
bool cluster_find_address(struct cluster *cluster, int server, const struct van_ops *van,
                          unsigned lane, struct van_address *address);

/* ---- Writing. News that the view has already, or that is out of date, is ignored. ---- */

/* Records that a node holds its ranks, and whether it has finished. The observer hears of it if the
 * view knew earlier holders, or if it is an added server. The count of servers grows as needed. */
pslite_status cluster_set_node(struct cluster *cluster, const struct node_info *node,
                               struct error *error);

/* Records that a guest holds a slot, which ends the slot's earlier guest. `node` may be NULL if
 * only the guest's link is known so far. */
pslite_status cluster_set_guest(struct cluster *cluster, int slot, uint32_t incarnation,
                                const struct node_info *node, struct error *error);

void cluster_set_replicas(struct cluster *cluster, int replicas);

/* Makes `map` the latest, and takes it over. It is ignored unless its epoch is higher. Returns the
 * latest map. The cluster has every rank that the map names. */
const struct shard_map *cluster_set_shard_map(struct cluster *cluster, struct shard_map *map);

void cluster_set_left(struct cluster *cluster);

/* The scheduler is absent while this node waits for it to be restarted. */
void cluster_set_scheduler_absent(struct cluster *cluster, bool is_absent);

/* For a guest: records that the members are about to go because the job has finished. */
void cluster_end_job(struct cluster *cluster);

/* Records that a holder is gone. `state` is MEMBER_LOST or MEMBER_DEPARTED, and `message` says who,
 * where and why. Returns whether that was news. */
bool cluster_set_gone(struct cluster *cluster, unsigned role, int rank, uint32_t incarnation,
                      enum member_state state, const char *message);

/* As cluster_set_gone, for the scheduler's report on the node that now holds the rank. Both members
 * of a joint node are then gone. A server that owns no shard becomes MEMBER_DEPARTED. A NULL
 * `message` stands for a node that was gone before this node joined, and that this node never
 * needed: the observer and cluster_check ignore it. */
void cluster_set_reported_gone(struct cluster *cluster, unsigned role, int rank,
                               enum member_state state, const char *message);

/* Records that a worker has called pslite_finish. */
void cluster_set_finished(struct cluster *cluster, int worker, uint32_t incarnation);

#endif
