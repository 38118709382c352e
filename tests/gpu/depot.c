#include "gpu/depot.h"

char *depot_slot(const struct depot *depot, uint64_t key) {
  return depot->memory.address + key * DEPOT_SLOT_SIZE + 3;
}

static void *place(void *context, pslite_request *request) {
  return depot_slot(context, request->keys[0]);
}

static void count_release(void *context) {
  ((struct depot *)context)->released++;
}

static void handle(void *context, pslite_request *request) {
  struct depot *depot = context;
  uint64_t key = request->keys[0];
  if (request->operation & PSLITE_PUSH)
    depot->sizes[key] = request->values_size;
  const pslite_answer *answer =
      ANSWER(VALUES(depot_slot(depot, key), depot->sizes[key]), .released = count_release,
             .context = depot, .stream = depot->stream);
  pslite_reply(request, request->operation & PSLITE_PULL ? answer : NULL);
}

pslite_server_options depot_options(struct depot *depot) {
  return (pslite_server_options){.struct_size = sizeof(pslite_server_options),
                                 .handle = handle,
                                 .place = place,
                                 .context = depot};
}

static void free_memory(void *memory) {
  gpu_free(*(struct gpu_memory *)memory);
}

struct depot *depot_open(struct job *job, enum gpu_kind kind) {
  struct depot *depot = job_memory(job, sizeof *depot);
  depot->memory = gpu_allocate(kind, DEPOT_SLOTS * DEPOT_SLOT_SIZE);
  job_defer(job, free_memory, &depot->memory);
  depot->worker = job_serve(job, depot_options(depot));
  return depot;
}

char *job_gpu_memory(struct job *job, enum gpu_kind kind, size_t size) {
  struct gpu_memory *memory = job_memory(job, sizeof *memory);
  *memory = gpu_allocate(kind, size);
  job_defer(job, free_memory, memory);
  return memory->address;
}

void assert_round_trip(pslite_worker *worker, char *buffer, size_t size, uint64_t seed) {
  gpu_fill(buffer, size, seed);
  assert_ok(perform(pslite_push, worker, TRANSFER(KEY(0), VALUES(buffer, size))));
  gpu_fill(buffer, size, ~seed);
  assert_ok(perform(pslite_pull, worker, TRANSFER(KEY(0), OUT(buffer, size))));
  assert_true(gpu_matches(buffer, size, seed));
}

pslite_path_info path_to_server(struct job_member *worker, const void *address, size_t size) {
  pslite_path_info info = {.struct_size = sizeof info};
  assert_ok(pslite_get_path(worker->node, PSLITE_SERVER, 0, address, size, &info));
  return info;
}
