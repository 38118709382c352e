/* What the collectives on tensors have in common on a worker. The tensor is cut into pieces, and
 * each piece is one subrequest. A public function calls collective_read, checks the arguments that
 * only it has, and calls collective_start. */
#ifndef PSLITE_COLLECTIVE_WORKER_PIECES_H
#define PSLITE_COLLECTIVE_WORKER_PIECES_H

#include "collective/worker_operation.h"
#include "reduce/blocks.h"

struct collective {
  struct operation operation;
  pslite_collective call;
  union piece_command command;
  size_t piece_size;
};

static inline const struct collective *collective_of(const struct subrequest *subrequest) {
  return CONTAINER_OF(subrequest->operation, struct collective, operation);
}

/* Returns the part of the tensor that a subrequest carries. */
static inline struct extent extent_of_piece(const struct subrequest *subrequest) {
  const struct collective *collective = collective_of(subrequest);
  size_t offset = subrequest->index * collective->piece_size;
  return (struct extent){offset, min_size(collective->piece_size, collective->call.size - offset)};
}

/* Copies the caller's arguments to `call`, and checks those that every call on a group has. */
pslite_status collective_read(const pslite_group *group, const pslite_collective *given,
                              pslite_collective *call, pslite_ticket **ticket, struct error *error);

/* Starts the collective. Each piece is sent by `ops`, with `command`. */
pslite_status collective_start(pslite_group *group, const struct operation_ops *ops,
                               union piece_command command, pslite_collective *call,
                               pslite_ticket **ticket, struct error *error);

/* Fills in the key, tag, command, stream and buffers of the transfer for one piece. */
void describe_piece(struct subrequest *subrequest, pslite_transfer *transfer);

#endif
