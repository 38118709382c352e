/* What the scheduler knows of one node, and how messages for people name it. */
#ifndef PSLITE_CLUSTER_NODE_INFO_H
#define PSLITE_CLUSTER_NODE_INFO_H

#include "net/net.h"

#define EVERY_ROLE (PSLITE_SCHEDULER | PSLITE_SERVER | PSLITE_WORKER)
#define JOINT_ROLES (PSLITE_SERVER | PSLITE_WORKER)
#define JOB_SECRET_SIZE 32

/* The struct does not own its strings. */
struct node_info {
  unsigned roles;
  int server_rank; /* -1 if the node lacks the role, or has no rank yet */
  int worker_rank;
  uint32_t incarnation; /* 0 for a rank's first holder, and higher for each replacement */
  uint64_t joined_in;   /* the epoch that began when the node took its ranks */
  bool lost;
  bool departed;     /* it is lost, but that is no failure of the job; see MEMBER_DEPARTED */
  bool finished;     /* it is a worker, and has called pslite_finish */
  bool lacks_values; /* see struct member */
  /* It is a server that took a vacant or a new rank, or replaces one. It is part of no barrier. */
  bool is_added;
  bool follows_scheduler; /* see struct hosts */
  unsigned threads;
  /* The same for the nodes that have one machine and one address. A server that is no worker keeps
   * that of its predecessor, so workers agree on it whenever they read it. */
  uint64_t host_id;
  const char *host;      /* a numeric address */
  const char *machine;   /* its net_machine_id */
  const char *addresses; /* of a server's vans, as text. */
};

/* "server 1 at 192.0.2.1", "server 0 and worker 0 at ...", or without ranks "a worker at ...". */
struct node_name {
  char text[64 + HOST_CAPACITY];
};
struct node_name node_info_name(const struct node_info *node);

/* Returns the node's rank in one role, or -1 if it lacks the role. The scheduler's rank is 0. */
int node_info_rank(const struct node_info *node, unsigned role);

/* Returns the position of a host in a list such as BYTEPS_ORDERED_HOSTS, or -1. The list may give
 * either the host's address or its name. */
int find_host_position(const char *list, const char *host, const char *host_name);

#endif
