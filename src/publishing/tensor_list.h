/* A tensor list describes the tensors of a version, and gives each an offset in the version's
 * bytes. Tied tensors have the same offset. Servers store a list's encoding without reading it. The
 * functions keep no state. */
#ifndef PSLITE_PUBLISHING_TENSOR_LIST_H
#define PSLITE_PUBLISHING_TENSOR_LIST_H

#include "base/error.h"
#include "pslite/publish.h"

/* A zeroed one is empty. The tensors' names, types and shapes point into `encoding`. */
struct tensor_list {
  pslite_tensor *tensors;
  uint64_t *offsets;
  size_t count;
  uint64_t data_size; /* of the version's bytes, with padding */
  char *encoding;
  size_t encoding_size;
};

/* Checks and copies the caller's tensors. Messages call the array by the name `argument`. */
pslite_status tensor_list_make(const pslite_tensor *tensors, size_t count, const char *argument,
                               struct tensor_list *list, struct error *error);

/* Checks and copies an encoding. The tensors have no addresses. */
pslite_status tensor_list_read(const void *encoding, size_t size, struct tensor_list *list,
                               struct error *error);

/* Gives each tensor of `published` the address of its namesake in `out`. Fails with
 * PSLITE_WRONG_SIZE, and names the differences, unless both list the same tensors. */
pslite_status tensor_list_match(struct tensor_list *published, const struct tensor_list *out,
                                struct error *error);

/* Gives each tensor an address in new memory. `*allocated` is one block from malloc, which begins
 * with a copy of the tensors and holds all that they point to. */
pslite_status tensor_list_allocate(struct tensor_list *list, pslite_tensor **allocated,
                                   struct error *error);

void tensor_list_clear(struct tensor_list *list);

#endif
