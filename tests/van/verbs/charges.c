/* Pins what a provider would for its queues, so that RLIMIT_MEMLOCK applies on any device. */
#include "van/verbs/mock.h"

#include "base/list.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

struct charge {
  struct list entry;
  const void *queue; /* for a doorbell page, the context */
  struct ibv_pd *domain;
  struct ibv_mr *registration;
  void *address;
  size_t size;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list charges = {&charges, &charges};

static void drop(struct charge *charge) {
  int error = errno;
  if (charge->registration)
    real.verbs.dereg_mr(charge->registration);
  if (charge->domain)
    real.verbs.dealloc_pd(charge->domain);
  munmap(charge->address, charge->size);
  free(charge);
  errno = error;
}

static struct charge *pin(struct ibv_context *context, size_t size) {
  struct charge *charge = calloc(1, sizeof *charge);
  charge->size = size;
  charge->address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  charge->domain = real.verbs.alloc_pd(context);
  charge->registration =
      (real.verbs.reg_mr)(charge->domain, charge->address, size, IBV_ACCESS_LOCAL_WRITE);
  if (charge->registration)
    return charge;
  drop(charge);
  return NULL;
}

static struct charge *find(const void *queue, bool remove) {
  struct charge *found = NULL;
  pthread_mutex_lock(&lock);
  LIST_EACH (entry, &charges)
    if (CONTAINER_OF(entry, struct charge, entry)->queue == queue)
      found = CONTAINER_OF(entry, struct charge, entry);
  if (found && remove)
    list_remove(&found->entry);
  pthread_mutex_unlock(&lock);
  return found;
}

struct charge *charge_take(struct ibv_context *context, size_t size) {
  if (mock_options.profile->has_doorbell_page && !find(context, false)) {
    struct charge *doorbells = pin(context, 1);
    if (!doorbells)
      return NULL;
    charge_assign(doorbells, context);
  }
  return pin(context, size);
}

void charge_assign(struct charge *charge, const void *queue) {
  if (!charge)
    return;
  if (!queue) {
    drop(charge);
    return;
  }
  charge->queue = queue;
  pthread_mutex_lock(&lock);
  list_append(&charges, &charge->entry);
  pthread_mutex_unlock(&lock);
}

void charge_refund(const void *queue) {
  struct charge *charge = find(queue, true);
  if (charge)
    drop(charge);
}
