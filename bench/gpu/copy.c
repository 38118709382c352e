/* The bare limits of a GPU: one blocking copy after another. */
#include "throughput/gpu.h"
#include "throughput/latency.h"
#include "throughput/work.h"

#include <stdio.h>
#include <stdlib.h>

static const char about[] =
    "Times copies of --size bytes, and prints JSON. A push copies from the GPU to pinned host\n"
    "memory and a pull copies back; with --server-memory cuda both stay on the GPU.\n";

/* Gigabits a second, or 0 after a failure. */
static double time_copies(char *to, const char *from, size_t size, double seconds) {
  int64_t start = latency_now();
  double copies = 0;
  do {
    if (!gpu_copy(to, from, size))
      return 0;
    copies++;
  } while (latency_seconds_since(start) < seconds);
  return copies * (double)size * 8 / 1e9 / latency_seconds_since(start);
}

int main(int argc, char **argv) {
  struct work work;
  work_parse(argc, argv, about, &work);
  if (!gpu_open())
    return EXIT_FAILURE;
  char *worker = gpu_allocate(work.size);
  char *host = worker ? gpu_allocate_pinned(work.size) : NULL;
  char *server = host && work.server_memory == MEMORY_CUDA ? gpu_allocate(work.size) : host;
  if (!server)
    return EXIT_FAILURE;
  for (size_t i = 0; i < work.size; i++)
    host[i] = (char)(i % 251);
  char *to = work.mode == MODE_PULL ? worker : server;
  char *from = work.mode == MODE_PULL ? server : worker;
  if (!gpu_copy(worker, host, work.size) || !gpu_copy(server, worker, work.size) ||
      time_copies(to, from, work.size, work.warm_up) == 0)
    return EXIT_FAILURE;
  double gbps = time_copies(to, from, work.size, work.seconds);
  printf("{\"gbps\": %g}\n", gbps);
  return gbps > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
