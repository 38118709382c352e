/* What the collectives on tensors have in common on a worker. The tensor is cut into pieces, and
 * each piece is one subrequest. A public function calls collective_read, checks the arguments that
 * only it has, and calls collective_start. */
#ifndef PSLITE_COLLECTIVE_WORKER_PIECES_H
#define PSLITE_COLLECTIVE_WORKER_PIECES_H

#include "collective/worker_operation.h"
#include "gpu/device.h"
#include "reduce/blocks.h"

/* When a leader waits for the default stream of `out`, in a call that names no stream. Its first
 * request does not pull into `out`, and by itself waits only for the stream of `values`. */
enum out_wait {
  OUT_WAITS_WITH_VALUES, /* `out` has no stream of its own */
  OUT_WAITS_EARLY,       /* `values` has no stream, so the first request takes that of `out` */
  OUT_WAITS_LATE         /* each has its own, so the request that pulls into `out` waits too */
};

struct collective {
  struct operation operation;
  pslite_collective call;
  uint64_t number; /* of the call in its group; 0 leaves it to the group to count the call */
  struct piece_command command;
  size_t piece_size;
  size_t first_index; /* of the subrequest that carries the first piece */
  enum out_wait out_wait;
  struct device_buffer out_buffer; /* where `out` lies */
};

static inline const struct collective *collective_of(const struct subrequest *subrequest) {
  return CONTAINER_OF(subrequest->operation, struct collective, operation);
}

/* Returns the part of the tensor that a subrequest carries. */
static inline struct extent extent_of_piece(const struct subrequest *subrequest) {
  const struct collective *collective = collective_of(subrequest);
  size_t offset = (subrequest->index - collective->first_index) * collective->piece_size;
  return (struct extent){offset, min_size(collective->piece_size, collective->call.size - offset)};
}

/* Copies the caller's arguments to `call`, and checks those that every call on a group has. */
pslite_status collective_read(const pslite_group *group, const pslite_collective *given,
                              pslite_collective *call, pslite_ticket **ticket, struct error *error);

/* Starts the collective. Each piece is sent by `ops`, with `command`. */
pslite_status collective_start(pslite_group *group, const struct operation_ops *ops,
                               struct piece_command command, const pslite_collective *call,
                               pslite_ticket **ticket, struct error *error);

/* The two halves of collective_start, for a caller whose struct of `size` bytes begins with the
 * collective. collective_issue takes ownership of the collective. */
pslite_status collective_create(pslite_group *group, struct piece_command command,
                                const pslite_collective *call, size_t size,
                                struct collective **created, struct error *error);
pslite_status collective_issue(struct collective *collective, const struct operation_ops *ops,
                               pslite_ticket **ticket, struct error *error);

/* Whether the subrequest is a leader's, and carries its host's partial sum to the piece's server.
 */
static inline bool is_forwarding(const struct subrequest *subrequest) {
  return subrequest->state.command.stage == STAGE_FINAL && subrequest->state.command.other_workers;
}

/* Sets the subrequest's key, and its command for the first stage. */
void begin_piece(struct subrequest *subrequest);

/* Calls begin_piece, unless the subrequest is a continuation. Fills in the transfer's key,
 * tag and stream, and gives it the piece's part of both tensors. */
void describe_piece(struct subrequest *subrequest, pslite_transfer *transfer);

/* Sends the transfer with the subrequest's command. `operation` has PSLITE_PUSH, PSLITE_PULL or
 * both. */
pslite_status send_piece(struct subrequest *subrequest, unsigned operation,
                         pslite_transfer *transfer, pslite_ticket **ticket, struct error *error);

/* Sends a push-pull in host memory that waits for the call's stream as one for `buffer` would. */
pslite_status send_piece_after_stream(struct subrequest *subrequest,
                                      const struct device_buffer *buffer, pslite_transfer *transfer,
                                      pslite_ticket **ticket, struct error *error);

/* An `answered` for operation_ops. It continues a piece that has a further stage. */
pslite_status advance_piece(struct subrequest *subrequest, pslite_ticket *ticket,
                            pslite_status status, struct error *error);

#endif
