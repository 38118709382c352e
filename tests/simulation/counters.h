/* The workers' pushes and pulls, and the checks of their answers. Each key holds a count of each
 * worker's pushes to it (see model.h). */
#ifndef PSLITE_TESTS_SIMULATION_COUNTERS_H
#define PSLITE_TESTS_SIMULATION_COUNTERS_H

#include "simulation/job.h"

/* A request that takes longer than this hangs. */
#define PATIENCE (40 * SECOND)

void counters_begin(void);
/* A worker's program. When the job is stopping, it reads each key once more and returns. */
void counters_run(struct node *node);
/* The workers are mostly slow, to save time. This makes their next requests come quickly. */
void counters_hurry(void);
void counters_await_end(void);
/* Checks that the right number of servers hold each key of STORE_MODEL, with the right value. */
void counters_compare_copies(void);

#endif
