/* Handles the rare events of one shm link, according to its state. Only `poll` calls these
 * functions. Both may call the sink, and both may free the link. */
#ifndef PSLITE_VAN_SHM_PROGRESS_H
#define PSLITE_VAN_SHM_PROGRESS_H

#include "van/shm/shm.h"

/* Handles an event on the link's socket. */
void shm_progress_read_socket(struct shm_link *link);

/* Retries what the link could not do earlier, and tells the sink if the link has broken. */
void shm_progress_tick(struct shm_link *link, int64_t now);

#endif
