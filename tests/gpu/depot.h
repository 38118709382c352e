/* An application whose values stay on a GPU: each key has a slot there, which a push is placed in
 * and a pull is answered from. Its requests have one key, below DEPOT_SLOTS. */
#ifndef PSLITE_TESTS_GPU_DEPOT_H
#define PSLITE_TESTS_GPU_DEPOT_H

#include "support/gpu.h"
#include "support/store.h"

#define DEPOT_SLOTS 4
#define DEPOT_SLOT_SIZE (6 * MIB)

/* A size that takes several bodies, and ends with a part of one. */
#define LARGE (5 * MIB + 13)

struct depot {
  struct gpu_memory memory;
  size_t sizes[DEPOT_SLOTS];
  _Atomic(void *) stream; /* for the answers */
  atomic_int released;
  pslite_worker *worker;
};

pslite_server_options depot_options(struct depot *depot);

/* Serves it on the job's one server, and opens it on worker 0. It ends with the job. */
struct depot *depot_open(struct job *job, enum gpu_kind kind);

/* Odd, so that no transfer is aligned. */
char *depot_slot(const struct depot *depot, uint64_t key);

/* Memory that is freed with the job. */
char *job_gpu_memory(struct job *job, enum gpu_kind kind, size_t size);

/* Asserts that a pattern pushed from such memory to key 0 comes back into it. */
void assert_round_trip(pslite_worker *worker, char *buffer, size_t size, uint64_t seed);

pslite_path_info path_to_server(struct job_member *worker, const void *address, size_t size);

#endif
