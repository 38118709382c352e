/* What a node and its control plane give each other: the configuration, the callbacks, and the
 * values that these pass. */
#ifndef PSLITE_CONTROL_CLIENT_CONFIG_H
#define PSLITE_CONTROL_CLIENT_CONFIG_H

#include "cluster/cluster.h"
#include "cluster/shard_plan.h"

/* A command or a reply. The body is valid only during the call that passes the message. */
struct control_message {
  /* The sender's own number for a command, which comes back in each reply. In a received command,
   * the number to put into the reply. */
  uint64_t id;
  unsigned role; /* with `rank`: the receivers when sending, and the sender when receiving */
  int rank;
  uint32_t app;
  int32_t command;
  pslite_status status; /* of a reply. If it is a failure, the body is the failure's message. */
  const void *body;
  size_t body_size;
};

/* What a node contributes to the output of `pslite status`. */
struct control_report {
  pslite_stats stats;
  pslite_stats earlier_stats;
  int64_t interval;    /* the time between the two sets of counters */
  int64_t worker_idle; /* how long the role has done no work */
  int64_t server_idle;
  size_t van_count;
  const char *vans[MAX_VANS];
  uint32_t van_peers[MAX_VANS]; /* how many peers are reached through each van */
};

/* The callbacks run on the control thread, with no lock held. They must not block, but may call the
 * control functions that do not block. Only `tick`, `report`, `counted` and `addresses` run before
 * the node has joined. */
struct control_events {
  /* Optional. A peer reports that it cannot make a data link to this node. */
  void (*cut)(void *context, const struct cut *cut);
  /* Optional, for a server. Hands over a plan, whose version is higher than any before it. The
   * cluster already has the plan's map, and the losses that caused it. The first plan may come as
   * soon as the node has joined, even before control_join has returned. A job that has no replicas
   * and has never changed has no plan. */
  void (*plan)(void *context, struct shard_plan *plan);
  /* Optional. A restarted scheduler has taken the job up. Reports on shards that the node made
   * before may not have reached it. */
  void (*resumed)(void *context);
  /* A command has arrived. Answer it with control_reply. */
  void (*command)(void *context, const struct control_message *command);
  /* One receiver has answered a command of this node's, or cannot answer it. `last` is true exactly
   * once for each command, even if the scheduler is lost. */
  void (*reply)(void *context, const struct control_message *reply, bool last);
  /* Optional. Runs about four times a second, and at least eight times in each peer timeout. */
  void (*tick)(void *context);
  /* Optional. Fills in this node's part of the job's status. `report` starts as zeros. */
  void (*report)(void *context, struct control_report *report);
  /* For a guest, and for a server with PSLITE_JOIN. Must put the job's counts, and whether it
   * encrypts, into the settings and the cluster. A failure ends the start. */
  pslite_status (*counted)(void *context, int server_count, int worker_count, bool encrypt,
                           struct error *error);
  /* Optional. After `counted`, returns the addresses that control_join could not be given yet. */
  const char *(*addresses)(void *context);
};

/* Hears why this server's drain has been refused or has failed. It runs as an event does. */
struct drain_listener {
  void (*refused)(void *context, const char *reason); /* may be NULL */
  void *context;
};

/* What the pointers refer to must outlive the control plane. */
struct control_config {
  const struct settings *settings;
  const struct hosts *hosts;
  struct log *log;
  /* The control thread writes into it who has joined, is lost, is replaced or has finished. It is
   * first used during control_join. */
  struct cluster *cluster;
  const struct control_events *events;
  void *context; /* is passed to the events */
  int64_t start_deadline;
  /* This is the scheduler inside worker 0. It does not log what that worker logs too. */
  bool is_embedded;
};

/* What the scheduler tells a node that has joined. It never changes afterwards. */
struct control_job {
  struct {
    unsigned roles;
    int server_rank; /* -1 if this node lacks the role */
    int worker_rank;
    uint32_t incarnation; /* of a guest, its number */
    int guest_slot;
  } self;
  uint8_t secret[JOB_SECRET_SIZE]; /* both ends of a data link must prove that they know it */
};

#endif
