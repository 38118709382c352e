/* Tells the servers that this worker has given up an operation, so that no other worker waits for
 * it. Call these without the group's lock. They do not wait for an answer. */
#ifndef PSLITE_COLLECTIVE_WORKER_ABORT_H
#define PSLITE_COLLECTIVE_WORKER_ABORT_H

#include "collective/worker_group.h"

/* Makes every server fail the operation. The function copies what it keeps of `failed`. */
void abort_on_servers(pslite_group *group, const struct failed_operation *failed);

/* Tells a server's replacement which calls have failed, because slower workers may still make those
 * calls. */
void abort_on_replacement(pslite_group *group, int rank);

#endif
