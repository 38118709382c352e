#include "van/shm/events.h"

#include "base/clock.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

int shm_events_watch(struct shm_endpoint *endpoint, int operation, int fd, uint32_t events,
                     void *source) {
  struct epoll_event event = {.events = events, .data.ptr = source};
  return epoll_ctl(endpoint->base.fd, operation, fd, &event) == 0 ? 0 : errno;
}

void shm_events_set_timer(struct shm_endpoint *endpoint, int64_t time) {
  struct itimerspec setting = {.it_value = clock_timespec(time == NEVER ? 0 : time)};
  timerfd_settime(endpoint->timer, TFD_TIMER_ABSTIME, &setting, NULL);
  endpoint->next_tick = time;
}

void shm_events_schedule(struct shm_endpoint *endpoint, int64_t time) {
  if (time < endpoint->next_tick)
    shm_events_set_timer(endpoint, time);
}

void shm_events_retry_soon(struct shm_endpoint *endpoint) {
  shm_events_schedule(endpoint, clock_now() + SHM_RETRY_INTERVAL);
}
