#include "collective/server_buffers.h"

#include "base/error.h"
#include "pslite/memory.h"

#include <stdlib.h>

#define MIN_SIZE_SHIFT 12
#define MAX_SPARE_SIZE (64 * MIB)

void shelf_init(struct shelf *shelf, pslite_node *node) {
  *shelf = (struct shelf){.node = node};
  pthread_mutex_init(&shelf->lock, NULL);
}

static void free_tray(struct tray *tray) {
  (void)pslite_free(tray->shelf->node, tray->bytes);
  free(tray);
}

void shelf_destroy(struct shelf *shelf) {
  for (size_t i = 0; i < COUNT_OF(shelf->spares); i++)
    for (struct tray *tray = shelf->spares[i], *next; tray; tray = next) {
      next = tray->next_spare;
      free_tray(tray);
    }
  pthread_mutex_destroy(&shelf->lock);
}

static struct tray *make_tray(struct shelf *shelf, unsigned size_shift) {
  void *bytes = NULL;
  if (pslite_alloc(shelf->node, (size_t)1 << size_shift, &bytes) != PSLITE_OK)
    return NULL;
  struct tray *tray = malloc(sizeof *tray);
  if (!tray) {
    (void)pslite_free(shelf->node, bytes);
    error_set(&thread_error, "there is no memory to sum a piece in");
    return NULL;
  }
  *tray = (struct tray){.bytes = bytes, .shelf = shelf, .size_shift = size_shift};
  return tray;
}

struct tray *shelf_take(struct shelf *shelf, size_t size) {
  unsigned size_shift = MIN_SIZE_SHIFT;
  while ((size_t)1 << size_shift < size)
    size_shift++;
  pthread_mutex_lock(&shelf->lock);
  struct tray *tray = shelf->spares[size_shift];
  if (tray) {
    shelf->spares[size_shift] = tray->next_spare;
    shelf->spare_size -= (size_t)1 << size_shift;
  }
  pthread_mutex_unlock(&shelf->lock);
  if (!tray)
    tray = make_tray(shelf, size_shift);
  if (tray)
    atomic_store(&tray->references, 1);
  return tray;
}

void tray_drop(void *context) {
  struct tray *tray = context;
  if (!tray || atomic_fetch_sub(&tray->references, 1) != 1)
    return;
  struct shelf *shelf = tray->shelf;
  pthread_mutex_lock(&shelf->lock);
  bool keeps = shelf->spare_size < MAX_SPARE_SIZE;
  if (keeps) {
    tray->next_spare = shelf->spares[tray->size_shift];
    shelf->spares[tray->size_shift] = tray;
    shelf->spare_size += (size_t)1 << tray->size_shift;
  }
  pthread_mutex_unlock(&shelf->lock);
  if (!keeps)
    free_tray(tray);
}
