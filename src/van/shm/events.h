/* The epoll set and the timer of a shm endpoint. A tick is a run of the timer, in which every
 * link retries what it could not do earlier. */
#ifndef PSLITE_VAN_SHM_EVENTS_H
#define PSLITE_VAN_SHM_EVENTS_H

#include "van/shm/shm.h"

#define SHM_RETRY_INTERVAL (20 * MILLISECOND)

/* Calls epoll_ctl on the endpoint's set. `source` comes back with each event. Returns 0 or an
 * errno value. */
int shm_events_watch(struct shm_endpoint *endpoint, int operation, int fd, uint32_t events,
                     void *source);

/* Sets the time of the next tick, which may be NEVER. */
void shm_events_set_timer(struct shm_endpoint *endpoint, int64_t time);

/* Makes sure that a tick comes by `time`. The tick wakes a sleeping lane. */
void shm_events_schedule(struct shm_endpoint *endpoint, int64_t time);

/* Schedules a tick after a short pause, for a system call that may succeed later. */
void shm_events_retry_soon(struct shm_endpoint *endpoint);

#endif
