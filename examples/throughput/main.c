/* pslite-throughput: measures pushes and pulls, and checks every sum. */
#include "throughput/throughput.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char about[] =
    "Measures pushes and pulls of floats, and checks the sums. Its role comes from the\n"
    "environment; give every node the same options. On one host:\n"
    "  pslite run -s 1 -w 1 -- pslite-throughput --size 64K\n";

bool succeeded(pslite_status status) {
  if (status != PSLITE_OK)
    fprintf(stderr, "pslite-throughput: %s\n", pslite_last_error());
  return status == PSLITE_OK;
}

static bool play_roles(pslite_node *node, const struct work *work, struct server *server,
                       struct worker *worker) {
  unsigned roles = pslite_roles(node);
  if (roles & PSLITE_SERVER && !server_start(server, node, work))
    return false;
  return !(roles & PSLITE_WORKER) || (worker_open(worker, node, work) && worker_run(worker));
}

/* A node that will need a GPU fails before it joins, and can then choose the adapter nearest it. */
static bool will_use_gpu(const struct work *work) {
  const char *role = getenv("DMLC_ROLE");
  bool serves = !role || strcmp(role, "server") == 0 || strcmp(role, "joint") == 0;
  bool works = !role || strcmp(role, "worker") == 0 || strcmp(role, "joint") == 0;
  return (works && work->memory == MEMORY_CUDA) || (serves && work->server_memory == MEMORY_CUDA);
}

int main(int argc, char **argv) {
  struct work work;
  work_parse(argc, argv, about, &work);
  pslite_node *node;
  if ((will_use_gpu(&work) && !gpu_open()) || !succeeded(pslite_start(NULL, &node)))
    return EXIT_FAILURE;

  struct server server = {0};
  struct worker worker = {0};
  bool done = play_roles(node, &work, &server, &worker);
  if (done)
    done = succeeded(pslite_finish(node));
  else
    pslite_leave(node, "pslite-throughput failed there");
  free(server.store.from_heap);
  free(worker.buffers.from_heap);
  free(worker.slots);
  return done ? EXIT_SUCCESS : EXIT_FAILURE;
}
