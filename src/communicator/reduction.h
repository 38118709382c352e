/* Combines the operands of one piece, wherever they lie. A GPU sums them if it has them all, and
 * has a kernel for them. Otherwise the CPU combines them, and whatever lies on the GPU is copied.
 * The functions need no lock. */
#ifndef PSLITE_COMMUNICATOR_REDUCTION_H
#define PSLITE_COMMUNICATOR_REDUCTION_H

#include "communicator/state.h"

/* An operand or a result. `range` is as large as its form needs. */
struct reduced_range {
  struct range range;
  bool is_partial;
};

/* Settles `has_kernel` of a new exchange. The first call for a type compiles the kernel. */
void reduction_prepare(struct exchange *exchange);

/* Returns `size` bytes of the mailbox's GPU arena, or NULL if there is no room. */
char *reduction_take_gpu_buffer(const struct exchange *exchange, size_t size);

/* `size` counts the bytes of the values for which each operand stands. */
pslite_status reduction_run(const struct exchange *exchange, const struct reduced_range *operands,
                            size_t count, size_t size, struct reduced_range result,
                            struct error *error);

#endif
