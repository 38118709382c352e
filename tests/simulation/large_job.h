/* The control plane of a job that is too large for world.h, with no sockets, threads or transports.
 * The scheduler is real. So are the control client and the cluster of every server, and of the
 * first REAL_WORKERS workers. The other workers are stand-ins, which only answer the scheduler. A
 * stand-in for each server's keeper reports at once that it has done what a plan asks. */
#ifndef PSLITE_TESTS_SIMULATION_LARGE_JOB_H
#define PSLITE_TESTS_SIMULATION_LARGE_JOB_H

#include <stdint.h>

#define REAL_WORKERS 16

/* What the scheduler has done in one step. */
struct scheduler_work {
  uint64_t messages; /* that it has received or sent */
  uint64_t bytes;    /* of those */
  uint64_t longest;  /* message */
  int64_t cpu_time;
};

/* Each step runs until no message is left. It then checks that all real nodes have the same map,
 * that the servers have equal shares, and that each shard has one complete replica. */
struct scheduler_work large_job_start(int server_count, int worker_count);
struct scheduler_work large_job_add_server(void);
struct scheduler_work large_job_drain_server(void);
struct scheduler_work large_job_kill_server(void);
struct scheduler_work large_job_restart_scheduler(void);
void large_job_end(void);

#endif
