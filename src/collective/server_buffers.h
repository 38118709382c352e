/* Buffers in which pieces are summed, and from which they go to every worker without a copy. The
 * one that was used last is used next, while it is still in cache. For any thread. */
#ifndef PSLITE_COLLECTIVE_SERVER_BUFFERS_H
#define PSLITE_COLLECTIVE_SERVER_BUFFERS_H

#include "base/util.h"
#include "pslite/node.h"

#include <pthread.h>
#include <stdatomic.h>

struct tray {
  char *bytes;
  struct shelf *shelf;
  unsigned size_shift;
  atomic_uint references;
  struct tray *next_spare;
};

struct shelf {
  pslite_node *node;
  pthread_mutex_t lock;
  struct tray *spares[32]; /* by size_shift */
  size_t spare_size;
};

void shelf_init(struct shelf *shelf, pslite_node *node);
void shelf_destroy(struct shelf *shelf);

/* With one reference. NULL, with a message, if there is no memory. */
struct tray *shelf_take(struct shelf *shelf, size_t size);

/* Takes a `struct tray`, or NULL. */
void tray_drop(void *context);

#endif
