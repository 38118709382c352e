#include "van/shm/close.h"

#include "van/shm/events.h"
#include "van/shm/link.h"
#include "van/shm/views.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

static void release_memory(struct shm_link *link) {
  shm_views_unmap(link);
  free(link->views);
  free(link->slots.entries);
  if (link->shared)
    munmap(link->shared, sizeof *link->shared);
  if (link->shared_fd >= 0)
    close(link->shared_fd);
  link->views = NULL;
  link->slots.entries = NULL;
  link->shared = NULL;
  link->shared_fd = -1;
}

void shm_close_now(struct shm_link *link) {
  link->endpoint->ungreeted_count -= link->state == SHM_AWAITING_HELLO;
  release_memory(link);
  /* If a forked child also holds the socket, closing it would neither remove it from the epoll set
   * nor end the connection. */
  (void)shm_events_watch(link->endpoint, EPOLL_CTL_DEL, link->socket, 0, NULL);
  shutdown(link->socket, SHUT_RDWR);
  close(link->socket);
  list_remove(&link->poll_entry);
  list_remove(&link->entry);
  failure_clear(&link->failure);
  free(link);
}

bool shm_close_link(struct van_link *base) {
  struct shm_link *link = shm_link_of(base);
  if (!link->has_lent || shm_link_peer_has_closed(link)) {
    shm_close_now(link);
    return true;
  }
  release_memory(link);
  shutdown(link->socket, SHUT_WR);
  shm_link_set_state(link, SHM_LINGERING);
  return false;
}
