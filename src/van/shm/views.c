#include "van/shm/views.h"

#include "base/text.h"
#include "van/shm/link.h"
#include "van/shm/memfd.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_QUEUED_PACKETS 65536 /* far more than a socket's buffer holds */
#define MIN_WINDOW (64 * KIB)

static void *map_zeros(void *address, size_t size) {
  return mmap(address, size, PROT_READ,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
}

static pslite_status take_window(struct shm_link *link, size_t size, struct shm_window **taken,
                                 struct error *error) {
  size_t capacity = MIN_WINDOW;
  while (capacity < size)
    capacity *= 2;
  struct shm_window *window = link->windows;
  while (window && (window->taken || window->capacity != capacity))
    window = window->next;
  if (!window) {
    window = malloc(sizeof *window);
    void *address = window ? map_zeros(NULL, capacity) : MAP_FAILED;
    if (address == MAP_FAILED) {
      int number = errno;
      free(window);
      return FAIL_ERRNO(error, number, "cannot find %s of address space", size_text(capacity).text);
    }
    *window = (struct shm_window){.next = link->windows, .address = address, .capacity = capacity};
    link->windows = window;
  }
  window->taken = true;
  *taken = window;
  return PSLITE_OK;
}

static void unpin(const struct shm_view *view) {
  if (view->pin == SHM_PINNED)
    device_unpin(view->device, view->address);
}

static pslite_status clear_view(struct shm_view *view, struct error *error) {
  unpin(view);
  struct shm_window *window = view->window;
  *view = (struct shm_view){0};
  if (!window)
    return PSLITE_OK;
  if (map_zeros(window->address, window->capacity) == MAP_FAILED)
    return FAIL_ERRNO(error, errno, "cannot replace a mapping of %s",
                      size_text(window->capacity).text);
  window->taken = false;
  return PSLITE_OK;
}

static pslite_status fill_view(struct shm_link *link, struct shm_view *view, int fd, size_t size,
                               struct error *error) {
  pslite_status status = take_window(link, size, &view->window, error);
  void *address;
  if (status == PSLITE_OK)
    status = shm_memfd_map(fd, size, PROT_READ, view->window->address, &address, error);
  if (status != PSLITE_OK)
    return status;
  view->address = address;
  view->size = size;
  return PSLITE_OK;
}

static bool check_packet(struct shm_link *link, const struct shm_packet *packet, int fd) {
  struct error error = {0};
  if (packet->slot >= link->endpoint->view_count)
    shm_link_reject(link, "it names slot %" PRIu32 " of %u", packet->slot,
                    link->endpoint->view_count);
  else if (fd >= 0 && (packet->size == 0 || packet->size > SHM_MAX_REGION))
    shm_link_reject(link, "it passes a region of %" PRIu64 " bytes", packet->size);
  else if (fd >= 0 && shm_memfd_check(fd, packet->size, &error) != PSLITE_OK)
    shm_link_reject(link, "%s", error.text);
  return link->state == SHM_OPEN;
}

static void replace_view(struct shm_link *link, const struct shm_packet *packet, int fd) {
  struct error error = {0};
  struct shm_view *view = &link->views[packet->slot];
  pslite_status status = clear_view(view, &error);
  if (status == PSLITE_OK && fd >= 0)
    status = fill_view(link, view, fd, packet->size, &error);
  view->generation = (uint16_t)packet->generation;
  if (status != PSLITE_OK) {
    shm_link_break(link,
                   "cannot read the memory of %s: %s. Check `ulimit -v` and the sysctl "
                   "vm.max_map_count, or leave shm out of PSLITE_VAN",
                   link->peer, error.text);
  }
}

void shm_views_update(struct shm_link *link, const struct shm_packet *packet, int fd) {
  if (check_packet(link, packet, fd))
    replace_view(link, packet, fd);
  if (fd >= 0)
    close(fd);
}

/* Reads packets until the slot has that generation, and returns false if the link broke. It never
 * waits, because the peer sends a packet before it publishes the first frame that needs it. */
static bool await_slot(struct shm_link *link, unsigned slot, uint16_t generation) {
  for (int i = 0; i < MAX_QUEUED_PACKETS && link->state == SHM_OPEN; i++) {
    struct shm_packet packet;
    int fd;
    if (shm_link_read_packet(link, &packet, &fd) != SHM_RECEIVED)
      break;
    if (packet.kind != SHM_PACKET_DOORBELL)
      shm_views_update(link, &packet, fd);
    if (link->state == SHM_OPEN && link->views[slot].generation == generation)
      return true;
  }
  shm_link_reject(link, "it lends from a region that it has not passed, in slot %u", slot);
  return false;
}

const char *shm_views_find(struct shm_link *link, const struct shm_body *body) {
  if (UNLIKELY(body->slot >= link->endpoint->view_count)) {
    shm_link_reject(link, "it lends from slot %u of %u", body->slot, link->endpoint->view_count);
    return NULL;
  }
  const struct shm_view *view = &link->views[body->slot];
  if (UNLIKELY(view->generation != body->generation) &&
      !await_slot(link, body->slot, body->generation))
    return NULL;
  if (UNLIKELY(body->size == 0 || body->size > VAN_MAX_BODY || body->offset > view->size ||
               body->size > view->size - body->offset)) {
    shm_link_reject(link, "it lends %" PRIu32 " bytes at offset %" PRIu64 " of a region of %zu",
                    body->size, body->offset, view->size);
    return NULL;
  }
  return view->address + body->offset;
}

/* A region keeps its pages for as long as the peer lends from it, so one pin serves all its
 * bodies. */
pslite_status shm_views_pin(struct van_link *base, const void *body, int device,
                            struct error *error) {
  struct shm_view *view = shm_link_of(base)->views;
  while ((uintptr_t)body - (uintptr_t)view->address >= view->size)
    view++;
  if (view->pin != SHM_UNPINNED)
    return view->pin == SHM_PINNED ? PSLITE_OK : PSLITE_UNAVAILABLE;
  pslite_status status = device_pin(device, view->address, view->size, true, error);
  view->pin = status == PSLITE_OK ? SHM_PINNED : SHM_PIN_REFUSED;
  view->device = device;
  return status;
}

void shm_views_unmap(struct shm_link *link) {
  for (unsigned i = 0; link->views && i < link->endpoint->view_count; i++)
    unpin(&link->views[i]);
  while (link->windows) {
    struct shm_window *window = link->windows;
    link->windows = window->next;
    munmap(window->address, window->capacity);
    free(window);
  }
}
