/* The rounds and all-reduces that all workers run together, beside their pushes and pulls. */
#ifndef PSLITE_TESTS_SIMULATION_COLLECTIVES_H
#define PSLITE_TESTS_SIMULATION_COLLECTIVES_H

void collectives_begin(void);
/* A thread of a worker, whose struct node is `context`. It ends when the job is stopping. */
void *collectives_run(void *context);
/* The next few come quickly. */
void collectives_hurry(void);
void collectives_await_end(void);

#endif
