/* The start of a collective. Each member announces its call to every other member, and compares
 * their announcements with its own call. No output is written unless all calls agree, and no member
 * succeeds before every member has called. */
#ifndef PSLITE_COMMUNICATOR_AGREEMENT_H
#define PSLITE_COMMUNICATOR_AGREEMENT_H

#include "communicator/state.h"

/* Starts the waiting collectives whose turn it is. Releases the lock for a while. */
void agreement_start_waiting(pslite_communicator *communicator);

/* Takes ownership of an announcement or an abort. Releases the lock for a while. */
void agreement_hear(pslite_communicator *communicator, struct notice *notice);

#endif
