#include "scenario.h"

const char scenario_about[] = "Times one push of unsorted ids with a float each: --size / 4 ids.\n";
const bool scenario_takes_chunks = false;

#define REPEATS 5

void scenario_run(struct job *job) {
  size_t count = job->work.size / sizeof(float);
  uint64_t *keys = job_buffer(job, count * sizeof *keys);
  uint64_t random = 1;
  for (size_t i = 0; i < count; i++) {
    random = random * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    keys[i] = random >> 24;
  }
  pslite_transfer transfer = job_transfer(keys, job_buffer(job, job->work.size), job->work.size);
  transfer.key_count = count;
  job_time_push(job, &transfer);
  static struct histogram times;
  for (int i = 0; i < REPEATS; i++)
    histogram_add(&times, job_time_push(job, &transfer));
  job_report(job, "seconds", histogram_quantile(&times, 0.5) / 1e6);
}
