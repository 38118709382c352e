/* Reads what a launcher (srun, mpirun or torchrun) tells a task about its launch. */
#ifndef PSLITE_CONFIG_LAUNCH_H
#define PSLITE_CONFIG_LAUNCH_H

#include "base/error.h"
#include "config/settings.h"

struct launch {
  const char *launcher; /* the launcher's name, or NULL if there is none */
  const char *advice;   /* how to set the scheduler's host under this launcher */
  int task;
  int task_count;
  char host[SETTING_TEXT_CAPACITY]; /* the host of task 0, or "" if the launcher does not say */
  int port;    /* the same for every task, and rarely the same for two launches */
  uint64_t id; /* the same for every task, and never 0 */
  bool is_on_one_host;
};

/* Finds the launcher from its variables. Fails if they are malformed or inconsistent. */
pslite_status launch_find(const char *const *environment, struct launch *launch,
                          struct error *error);

/* Returns the number of this task among those on its host, or -1 if no variable gives it. */
int launch_local_rank(const char *const *environment);

/* Sets the host and the port that follow from MASTER_ADDR and MASTER_PORT, if those are set. */
void launch_find_master(const char *const *environment, struct launch *launch);

#endif
