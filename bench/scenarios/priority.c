#include "scenario.h"

#include <unistd.h>

const char scenario_about[] =
    "Times urgent pushes of 4 KiB while --inflight pushes of --size fill the link.\n";
const bool scenario_takes_chunks = true;

#define URGENT_SIZE 4096
#define PAUSE_MICROSECONDS 2000

void scenario_run(struct job *job) {
  const uint64_t key = job->work.inflight;
  pslite_transfer urgent = job_transfer(&key, job_buffer(job, URGENT_SIZE), URGENT_SIZE);
  urgent.priority = 1;
  static struct histogram times;
  struct stream stream;
  stream_start(&stream, job, 0);
  int64_t end = latency_deadline(job->work.seconds);
  do {
    usleep(PAUSE_MICROSECONDS);
    histogram_add(&times, job_time_push(job, &urgent));
  } while (latency_now() < end);
  double large_us = 1e6 / stream_stop(&stream);
  job_report(job, "large_us", large_us);
  job_report(job, "p50_us", histogram_quantile(&times, 0.5));
  job_report(job, "p99_us", histogram_quantile(&times, 0.99));
  job_report(job, "urgent_percent", 100 * histogram_quantile(&times, 0.5) / large_us);
}
