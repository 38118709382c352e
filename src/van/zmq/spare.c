#include "van/zmq/spare.h"

#include "base/clock.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#define SPARE_PAUSE (100 * MILLISECOND)

void zeromq_release_spare(struct zeromq_endpoint *endpoint) {
  struct zeromq_listener *listener = &endpoint->listener;
  listener->lacks_descriptors = false;
  if (sockets_make_room(&endpoint->base, endpoint->van->config.log, EMFILE, &endpoint->warned))
    return;
  if (listener->spare >= 0)
    close(listener->spare);
  listener->spare = -1;
  listener->spare_closed_at = clock_now();
}

void zeromq_restore_spare(struct zeromq_endpoint *endpoint) {
  struct zeromq_listener *listener = &endpoint->listener;
  if (listener->spare < 0 && clock_now() - listener->spare_closed_at > SPARE_PAUSE)
    listener->spare = fcntl(endpoint->wakeup_fd, F_DUPFD_CLOEXEC, 0);
}
