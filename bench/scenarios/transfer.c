#include "scenario.h"

#include <stdio.h>
#include <stdlib.h>

const char scenario_about[] =
    "Moves one value of --size at a time to or from the summing server, after a first push. Gives\n"
    "the time in round trips of a small request, and the server's peak memory.\n";
const bool scenario_takes_chunks = false;

#define SMALL_REQUESTS 3

void scenario_serve(struct job *job) {
  pslite_aggregate_options options = {
      .struct_size = sizeof options, .app = SCENARIO_APP, .type = PSLITE_INT32};
  require(pslite_aggregate(job->node, &options));
}

static double time_request(pslite_worker *worker, enum mode mode, uint64_t key, void *buffer,
                           size_t size) {
  int64_t start = latency_now();
  return (double)job_finish(job_issue(worker, mode, &key, buffer, size), start);
}

static double time_round_trip(pslite_worker *worker) {
  double least = 0;
  for (int i = 0; i < SMALL_REQUESTS; i++) {
    int32_t number = 0;
    double time = time_request(worker, MODE_PULL, 1, &number, sizeof number);
    least = i && least < time ? least : time;
  }
  return least;
}

static void verify(const uint32_t *values, size_t count, uint32_t expected) {
  for (size_t i = 0; i < count; i++) {
    if (values[i] != expected) {
      fprintf(stderr, "scenario: number %zu is %u, not %u\n", i, values[i], expected);
      _Exit(EXIT_FAILURE);
    }
  }
}

void scenario_run(struct job *job) {
  const struct work *work = &job->work;
  pslite_worker *worker = job_open_scenario_app(job);
  uint32_t *values = job_buffer(job, work->size), sum = values[0];
  double round_trip = time_round_trip(worker);
  double first = time_request(worker, MODE_PUSH, 0, values, work->size);
  static struct histogram times;
  int64_t end = latency_deadline(work->seconds);
  do {
    sum += work->mode == MODE_PULL ? 0 : values[0];
    histogram_add(&times, (int64_t)time_request(worker, work->mode, 0, values, work->size));
  } while (latency_now() < end);
  time_request(worker, MODE_PULL, 0, values, work->size);
  verify(values, work->size / sizeof *values, sum);
  job_report(job, "p50_us", histogram_quantile(&times, 0.5));
  job_report(job, "round_trip_us", round_trip / 1000);
  job_report(job, "round_trips", 1000 * histogram_quantile(&times, 0.5) / round_trip);
  job_report(job, "first_push_round_trips", first / round_trip);
  job_report(job, "server_peak_gib", usage_of_servers(job).peak_resident_bytes / (1 << 30));
}
