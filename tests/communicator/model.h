/* Runs random collectives, and compares every buffer with a model that shares no code with the
 * library. */
#ifndef PSLITE_TESTS_COMMUNICATOR_MODEL_H
#define PSLITE_TESTS_COMMUNICATOR_MODEL_H

#include "communicator/team.h"

/* Where the buffers lie. */
struct model_memory {
  /* `choice` is random, and the same for all buffers of one member in one collective. */
  void *(*allocate)(size_t size, uint64_t choice);
  void (*copy)(void *to, const void *from, size_t size);
  void (*free_all)(void);
};

struct model {
  uint64_t random;
  const struct model_memory *memory; /* NULL for the heap */
  size_t large_size;                 /* about the size of the largest buffers */
  /* These are chosen at random if they are 0. */
  pslite_operation_kind kind;
  const char *type; /* with a type, every reduction is a sum or an average of a large buffer */
};

/* Runs `count` collectives, a few at a time. Each batch has a new team of random members. */
void model_run(struct model *model, struct job *job, size_t count);

#endif
