/* TCP between the world's hosts, in memory. The bytes of one connection keep their order, but they
 * are late, come in pieces, and are lost when the connection is reset. No real socket is opened. */
#ifndef PSLITE_TESTS_SIMULATION_NETWORK_H
#define PSLITE_TESTS_SIMULATION_NETWORK_H

#include "simulation/world.h"

/* Host N has the address 192.0.2.N. */
#define MAX_HOSTS 64

/* The first chooses the network's speed. The second frees it, after the run. */
void network_begin(void);
void network_end(void);

/* What is sent from the one host to the other is held back until `time`. */
void network_cut(unsigned from, unsigned to, int64_t time);
/* Resets some of the connections between two hosts, and returns how many. */
unsigned network_reset(unsigned host, unsigned other);
/* Closes the connections of a process that has been killed. Its last bytes may be lost. */
void network_kill(struct process *process);

#endif
