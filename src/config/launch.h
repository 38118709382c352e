/* What srun, mpirun or torchrun tells a task about its launch. */
#ifndef PSLITE_CONFIG_LAUNCH_H
#define PSLITE_CONFIG_LAUNCH_H

#include "base/error.h"
#include "config/settings.h"

struct launch {
  const char *launcher; /* NULL: there is none */
  const char *advice;   /* how to give the scheduler's host under it */
  int task;
  int task_count;
  char host[SETTING_TEXT_CAPACITY]; /* of task 0; "" if the launcher doesn't say */
  int port;                         /* the same for every task, and seldom for two launches */
  uint64_t id;                      /* the same for every task, and never 0 */
  bool is_on_one_host;
};

/* Fails if a launcher's variables make no sense. */
pslite_status launch_find(const char *const *environment, struct launch *launch,
                          struct error *error);

/* The host and the port that follow from MASTER_ADDR and MASTER_PORT, where those are set. */
void launch_find_master(const char *const *environment, struct launch *launch);

#endif
