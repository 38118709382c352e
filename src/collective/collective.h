/* The operations that all workers do together (all-reduce, broadcast and rounds), and the summing
 * server that carries them out. They are built on the public pushes, pulls and handlers.
 *
 * The files worker_*.c run on a worker, and the files server*.c on a server. protocol.h describes
 * the requests between them. An all-reduce starts in worker_all_reduce.c. worker_pieces.c cuts the
 * tensor into pieces, and worker_operation.c sends a request for each. server.c passes each request
 * to server_pieces.c, which finds its piece. server_piece.c adds up the values of every worker, and
 * answers them all. If a piece must leave its host, worker_host.c chooses the nodes that first sum
 * it there. worker_gpu.c sums on the GPUs instead, where that is possible. A round goes from
 * worker_round.c to server_rounds.c, and its result to followers by server_round_replicas.c.
 *
 * The other collectives, and those of a subset of the workers, are in src/communicator. */
#ifndef PSLITE_COLLECTIVE_COLLECTIVE_H
#define PSLITE_COLLECTIVE_COLLECTIVE_H

#include "base/error.h"
#include "collective/protocol.h"
#include "pslite/compose.h"

/* Takes the status that a public function has just returned, or has just passed to a callback, and
 * returns it. If the status is a failure, its message is copied to `error`. */
static inline pslite_status public_result(pslite_status status, struct error *error) {
  return LIKELY(status == PSLITE_OK) ? status : FAIL(error, status, "%s", pslite_last_error());
}

/* Leaves the job, because the node has no memory for a request that other workers wait for. They
 * would otherwise wait for ever. Now they learn that this node is lost. */
static inline void resign_for_lack_of_memory(pslite_node *node) {
  pslite_resign(node, "there was no memory for a request that other workers wait for");
}

#endif
