#include "scenario.h"

#include <time.h>

const char scenario_about[] =
    "Pushes --size to every server, rests for --seconds, and says what the nodes use at rest.\n";
const bool scenario_takes_chunks = false;

static void push_to_every_server(struct job *job) {
  int servers = pslite_count(job->node, PSLITE_SERVER);
  uint64_t *keys = job_buffer(job, (size_t)servers * sizeof *keys);
  for (int server = 0; server < servers; server++)
    for (keys[server] = 0; pslite_place_by_hash(NULL, keys[server], servers) != server;)
      keys[server]++;
  size_t size = (size_t)servers * job->work.size;
  pslite_transfer transfer = job_transfer(keys, job_buffer(job, size), size);
  transfer.key_count = (size_t)servers;
  job_time_push(job, &transfer);
}

void scenario_run(struct job *job) {
  push_to_every_server(job);
  require(pslite_barrier(job->node, PSLITE_WORKER));
  if (pslite_rank(job->node, PSLITE_WORKER) != 0)
    return;
  double seconds = job->work.seconds;
  struct usage server_before = usage_of_servers(job), worker_before = usage_of_process();
  struct timespec rest = {(time_t)seconds, (long)(seconds * 1e9) % 1000000000};
  nanosleep(&rest, NULL);
  struct usage worker = usage_of_process(), server = usage_of_servers(job);
  double worker_cpu = worker.cpu_seconds - worker_before.cpu_seconds;
  double server_cpu = server.cpu_seconds - server_before.cpu_seconds;
  job_report(job, "cpu_percent",
             100 * (worker_cpu > server_cpu ? worker_cpu : server_cpu) / seconds);
  job_report(job, "worker_kib", worker.resident_bytes / 1024);
  job_report(job, "server_kib", server.resident_bytes / 1024);
  job_report(job, "worker_descriptors", worker.descriptors);
  job_report(job, "server_descriptors", server.descriptors);
}
