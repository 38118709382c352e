/* The descriptors of the world's processes, and the calls that wait for them. Their numbers are
 * higher than those of real files, and are not used twice in a run. */
#ifndef PSLITE_TESTS_SIMULATION_DESCRIPTORS_H
#define PSLITE_TESTS_SIMULATION_DESCRIPTORS_H

#include "simulation/world.h"

/* The beginning of an allocation, which lasts until descriptors_free. */
struct descriptor {
  struct process *process; /* NULL if it is not open */
  /* Returns what poll would report. */
  unsigned (*events)(struct descriptor *descriptor);
  void (*close)(struct descriptor *descriptor); /* optional */
};

/* Opens the descriptor in the calling process, and returns its number. */
int descriptor_open(struct descriptor *descriptor);
/* Fails the test unless the calling process has that descriptor open. */
void *descriptor_find(int number);
/* Wakes the threads of the process that wait for descriptors. NULL is allowed. */
void descriptors_announce(struct process *process);
/* After a run. Fails the test if a descriptor is still open. */
void descriptors_free(void);

#endif
