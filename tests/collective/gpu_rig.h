/* What the tests of collectives on a GPU share. The GPU is a mock, whose memory the host can't
 * touch, or with PSLITE_TEST_GPU=real the host's own. */
#ifndef PSLITE_TESTS_COLLECTIVE_GPU_RIG_H
#define PSLITE_TESTS_COLLECTIVE_GPU_RIG_H

#include "collective/rig.h"
#include "gpu/depot.h"

/* More pieces than a window holds. */
#define SIZE (7 * MIB + 4)

/* Large enough that the hosts try to sum on their GPUs, with a short last piece. */
#define PARTIAL_SIZE (16 * MIB + 1000)

/* Starts a job in which each of two hosts has two joint nodes. */
#define HOST_WORKERS 4
struct job *start_two_hosts(void);

/* Seeds of patterns. */
enum { STALE = 1, FRESH = 2 };

/* Asserts that the workers' calls wait for `earlier`, and not for the work that is queued after
 * them, and that they then succeed. Ends `earlier`. */
void finish_after_stream(struct job *job, pslite_ticket **tickets, struct gpu_stall *earlier);

/* Just large enough to be summed on the job's GPUs, with parts of unequal size. */
size_t summed_size(const struct job *job);

/* Returns a copy that lies 8 bytes into its allocation. */
char *copy_to_gpu(struct job *job, const void *numbers, size_t size);

uint64_t bytes_served(struct job *job);

/* Runs an all-reduce of summed_size bytes on every worker. */
void reduce_all(const struct rig *rig, char **values, char **outs, pslite_type type,
                pslite_rule rule);

/* Cancels worker 0's all-reduce in one exchange or another, as it happens, and then overwrites its
 * tensor. Asserts that no other worker gets a wrong sum. A larger `step` makes fewer calls. */
void cancel_at_many_moments(const struct rig *rig, size_t step);

#endif
