/* An all-reduce that the workers of each host sum on their GPUs. worker_gpu_tensors.h has the work
 * on the GPUs, and this module has all workers of the job agree on each step of it. If the job has
 * several hosts, each worker sends its part of its host's partial sum to the pieces' servers.
 *
 * The workers agree in exchanges. An exchange is a small request whose values a server adds up like
 * a piece. So an exchange ends when every worker has sent it, and it is cancelled, times out and
 * fails as a piece does. */
#ifndef PSLITE_COLLECTIVE_WORKER_GPU_H
#define PSLITE_COLLECTIVE_WORKER_GPU_H

#include "collective/worker_pieces.h"

/* Whether the call must begin with an exchange. The result is the same on every worker, wherever
 * their tensors lie. */
bool gpu_reduction_is_possible(const pslite_group *group, const pslite_collective *call);

/* Starts such a call, like collective_start. If any worker cannot sum on its GPU, all of them send
 * their pieces with `piece_ops`. `number` is as in struct collective. */
pslite_status gpu_reduction_start(pslite_group *group, const struct operation_ops *piece_ops,
                                  struct piece_command command, const pslite_collective *call,
                                  uint64_t number, pslite_ticket **ticket, struct error *error);

#endif
