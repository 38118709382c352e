/* A whole job as child processes, each with its own memlock limit and without CAP_IPC_LOCK. Every
 * worker pushes a value to every server and pulls it back. The caller has no other threads. */
#ifndef PSLITE_TESTS_VAN_RDMA_CLUSTER_H
#define PSLITE_TESTS_VAN_RDMA_CLUSTER_H

#include "pslite/pslite.h"
#include "van/verbs/mock.h"

#include <sys/resource.h>
#include <sys/types.h>

#define CLUSTER_MAX_NODES 19
#define CLUSTER_STEPS (PSLITE_STEP_NEXT_VAN + 1)

enum buffers {
  BUFFERS_HEAP,
  BUFFERS_REGISTERED, /* on servers too */
  BUFFERS_ALLOCATED,
  BUFFERS_AWKWARD /* the workers': empty, unaligned, overlapping and read-only ranges */
};

struct cluster_plan {
  int servers, workers, joints;
  rlim_t memlock;
  const char *vans; /* NULL: rdma alone */
  const char *settings[3];
  size_t value_size;
  bool one_server_each; /* a worker uses only the server of its own rank */
  unsigned rounds;      /* after the first */
  enum buffers buffers;
  bool forks; /* a child of each node reads the bytes beside its awkward buffers */
  struct mock_options device;
  unsigned device_roles; /* the nodes that get `device`; 0: all */
};

struct node_report {
  unsigned roles;
  pid_t process;
  int exit_status; /* of waitpid */
  pslite_status status;
  char error[ERROR_CAPACITY];
  char log[8 * KIB];

  bool verified;                     /* a worker has had every value back */
  char van[16];                      /* of all its links; "mixed" if they differ */
  pslite_stats started, warm, after; /* before any round, after the first, and after the last */
  size_t kernel_pinned;              /* VmPin, while every node was at work */
  bool stepped[CLUSTER_STEPS];

  /* Once the node is gone. */
  unsigned calls[CALL_COUNT];
  int leaked_objects;
  int leaked_descriptors;
  size_t leaked_pinned;
};

/* Lies in memory that the children share. */
struct cluster {
  struct cluster_plan plan;
  int port, port_holder;
  int node_count;
  struct node_report nodes[CLUSTER_MAX_NODES]; /* the scheduler, servers, workers, joint nodes */
};

struct cluster *cluster_start(const struct cluster_plan *plan);

/* Waits for every node. Returns what went wrong whatever the plan (a crash, a hang, a leak, a wrong
 * byte), or NULL. */
const char *cluster_wait(struct cluster *cluster);

/* What the doctor says of that job, in a process confined as its nodes are: a line for each
 * heading, with " NAME=VALUE" for each value. Valid until the next call. */
const char *cluster_forecast(const struct cluster_plan *plan);

bool cluster_succeeded(const struct cluster *cluster);
void cluster_print(const struct cluster *cluster);
void cluster_free(struct cluster *cluster);

/* What a child runs, from pslite_start to the node's end. */
void cluster_run_node(const struct cluster *cluster, struct node_report *report);

/* VmPin, in bytes. */
size_t cluster_kernel_pinned(void);

#endif
