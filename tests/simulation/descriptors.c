#include "simulation/descriptors.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#define FIRST_NUMBER (1 << 24)

static struct descriptor **table;
static size_t table_size;

int descriptor_open(struct descriptor *descriptor) {
  if (table_size % 256 == 0)
    table = realloc(table, (table_size + 256) * sizeof(void *));
  descriptor->process = world_process();
  table[table_size] = descriptor;
  return FIRST_NUMBER + (int)table_size++;
}

void *descriptor_find(int number) {
  size_t index = (size_t)(number - FIRST_NUMBER);
  CHECK(index < table_size && table[index]->process == world_process(),
        "the descriptor %d is not open", number);
  return table[index];
}

void descriptors_announce(struct process *process) {
  if (process)
    world_wake(process, &table);
}

void descriptors_free(void) {
  for (size_t i = 0; i < table_size; i++) {
    CHECK(!table[i]->process, "%s has left a descriptor open", table[i]->process->name);
    free(table[i]);
  }
  free(table);
  table = NULL;
  table_size = 0;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names. */
REPLACE(int, close, (int number)) {
  if (number < FIRST_NUMBER)
    return REAL(close)(number);
  struct descriptor *descriptor = descriptor_find(number);
  if (descriptor->close)
    descriptor->close(descriptor);
  descriptor->process = NULL;
  return 0;
}

/* ---- poll ---- */

static unsigned events_of(struct descriptor *descriptor, unsigned wanted) {
  return descriptor->process ? descriptor->events(descriptor) & (wanted | POLLERR | POLLHUP) : 0;
}

static int poll_until(struct pollfd *items, nfds_t count, int64_t deadline) {
  for (world_preempt();; world_wait(&table, deadline)) {
    int ready = 0;
    for (struct pollfd *item = items; item < items + count; item++) {
      item->revents =
          (short)(item->fd < 0 ? 0 : events_of(descriptor_find(item->fd), (unsigned)item->events));
      ready += item->revents != 0;
    }
    if (ready || world_now() >= deadline)
      return ready;
  }
}

REPLACE(int, poll, (struct pollfd * items, nfds_t count, int timeout)) {
  return poll_until(items, count, timeout < 0 ? NEVER : world_now() + timeout * MILLISECOND);
}

REPLACE(int, ppoll,
        (struct pollfd * items, nfds_t count, const struct timespec *timeout, const void *mask)) {
  (void)mask;
  return poll_until(items, count,
                    timeout ? world_now() + timeout->tv_sec * SECOND + timeout->tv_nsec : NEVER);
}

/* _FORTIFY_SOURCE calls this in place of ppoll. */
REPLACE(int, __ppoll_chk,
        (struct pollfd * items, nfds_t count, const struct timespec *timeout, const void *mask)) {
  return __wrap_ppoll(items, count, timeout, mask);
}

/* ---- eventfd and timerfd ---- */

struct counter {
  struct descriptor base;
  eventfd_t value;
};

static unsigned counter_events(struct descriptor *descriptor) {
  return ((struct counter *)descriptor)->value ? POLLIN : 0;
}

REPLACE(int, eventfd, (unsigned value, int flags)) {
  (void)flags;
  struct counter *counter = malloc(sizeof *counter);
  *counter = (struct counter){{.events = counter_events}, value};
  return descriptor_open(&counter->base);
}

REPLACE(int, eventfd_write, (int number, eventfd_t value)) {
  ((struct counter *)descriptor_find(number))->value += value;
  descriptors_announce(world_process());
  world_preempt();
  return 0;
}

REPLACE(int, eventfd_read, (int number, eventfd_t *value)) {
  struct counter *counter = descriptor_find(number);
  *value = counter->value;
  counter->value = 0;
  errno = EAGAIN;
  return *value ? 0 : -1;
}

/* The tcp van sets its timer only when it runs out of descriptors, which it does not here. */
REPLACE(int, timerfd_create, (int clock, int flags)) {
  (void)clock;
  return eventfd(0, flags);
}

/* ---- epoll ---- */

struct watch {
  struct list entry;
  struct descriptor *descriptor;
  struct epoll_event event;
};

struct watch_set {
  struct descriptor base;
  struct list watches;
};

static int find_ready(struct watch_set *set, struct epoll_event *ready, int capacity) {
  int count = 0;
  LIST_EACH (entry, &set->watches) {
    struct watch *watch = CONTAINER_OF(entry, struct watch, entry);
    unsigned events = events_of(watch->descriptor, watch->event.events);
    if (events && count < capacity)
      ready[count++] = (struct epoll_event){events, watch->event.data};
  }
  return count;
}

static unsigned set_events(struct descriptor *descriptor) {
  return find_ready((struct watch_set *)descriptor, &(struct epoll_event){0}, 1) ? POLLIN : 0;
}

static void close_set(struct descriptor *descriptor) {
  for (struct list *entry; (entry = list_pop(&((struct watch_set *)descriptor)->watches));)
    free(CONTAINER_OF(entry, struct watch, entry));
}

REPLACE(int, epoll_create1, (int flags)) {
  (void)flags;
  struct watch_set *set = malloc(sizeof *set);
  set->base = (struct descriptor){.events = set_events, .close = close_set};
  list_init(&set->watches);
  return descriptor_open(&set->base);
}

REPLACE(int, epoll_ctl, (int set_number, int operation, int number, struct epoll_event *event)) {
  struct watch_set *set = descriptor_find(set_number);
  struct descriptor *descriptor = descriptor_find(number);
  LIST_EACH (entry, &set->watches) {
    struct watch *watch = CONTAINER_OF(entry, struct watch, entry);
    if (watch->descriptor == descriptor || !watch->descriptor->process) {
      list_remove(entry);
      free(watch);
    }
  }
  if (operation != EPOLL_CTL_DEL) {
    struct watch *watch = malloc(sizeof *watch);
    *watch = (struct watch){.descriptor = descriptor, .event = *event};
    list_append(&set->watches, &watch->entry);
    descriptors_announce(world_process());
  }
  return 0;
}

REPLACE(int, epoll_wait, (int number, struct epoll_event *ready, int capacity, int timeout)) {
  CHECK(timeout == 0, "the simulation's epoll_wait cannot wait");
  return find_ready(descriptor_find(number), ready, capacity);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
