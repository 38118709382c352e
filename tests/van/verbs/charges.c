/* What mlx5 pins for its queues, pinned for real, so that RLIMIT_MEMLOCK applies on any device. */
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

static size_t ring_size(size_t entries, size_t entry_size) {
  size_t size = 64;
  while (size < entries * entry_size)
    size *= 2;
  return size;
}

size_t charge_for_completions(int entries) {
  return ring_size((size_t)entries + 1, 64);
}

size_t charge_for_receives(const struct ibv_srq_attr *attributes) {
  return ring_size(attributes->max_wr + 1, 16 + 16 * (size_t)attributes->max_sge);
}

/* A send entry has a control and an address segment, then its pieces or its inline bytes. */
size_t charge_for_pair(const struct ibv_qp_init_attr *attributes) {
  const struct ibv_qp_cap *cap = &attributes->cap;
  size_t data = max_size(16 * (size_t)cap->max_send_sge, round_up(4 + cap->max_inline_data, 16));
  size_t receives = attributes->srq ? 0 : ring_size(cap->max_recv_wr, 16);
  return ring_size(cap->max_send_wr, round_up(32 + data, 64)) + receives;
}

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
  if (!find(context, false)) {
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
