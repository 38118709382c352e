/* Whether every worker can still take part in what a group starts. For any thread. */
#ifndef PSLITE_COLLECTIVE_MEMBERSHIP_H
#define PSLITE_COLLECTIVE_MEMBERSHIP_H

#include "base/error.h"
#include "collective/protocol.h"

#include <pthread.h>
#include <stdatomic.h>

struct roster {
  pslite_node *node;
  int worker_count;
  _Atomic int64_t sound_epoch; /* the current one, or -1 while a worker is missing */
  pthread_mutex_t lock;        /* so that news is not overwritten by an older survey */
};

/* The job's workers as this node knows them. */
struct survey {
  uint64_t epoch;
  int lost, finished; /* the rank of one that is, or -1 */
};

struct survey roster_survey(pslite_node *node);

void roster_init(struct roster *roster, pslite_node *node);
void roster_destroy(struct roster *roster);

/* A worker's state has changed. */
void roster_hear(struct roster *roster);

/* Fails, with the reason, if a call of a group of this epoch could never complete. */
pslite_status roster_check(struct roster *roster, uint64_t epoch, struct error *error);

/* Returns the failure of a call whose group was opened before a worker was replaced. */
pslite_status membership_refuse_old_group(struct error *error);

#endif
