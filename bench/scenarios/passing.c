#include "scenario.h"

const char scenario_about[] =
    "Times a request of 4 KiB that directly follows one of --size, with equal priority and "
    "another\n"
    "key. With --handler sum the summing server answers; any other handler answers in place.\n";
const bool scenario_takes_chunks = false;

#define SMALL_SIZE 4096

static void keep_buffer(void *context) {
  (void)context;
}

static void answer_in_place(void *values, pslite_request *request) {
  require(pslite_reply(request, &(pslite_answer){.struct_size = sizeof(pslite_answer),
                                                 .values = values,
                                                 .values_size = request->pull_size,
                                                 .released = keep_buffer}));
}

void scenario_serve(struct job *job) {
  pslite_aggregate_options summing = {.struct_size = sizeof summing, .app = SCENARIO_APP};
  pslite_server_options own = {
      .struct_size = sizeof own, .app = SCENARIO_APP, .handle = answer_in_place};
  if (job->work.handler == HANDLER_SUM) {
    require(pslite_aggregate(job->node, &summing));
  } else {
    own.context = job_buffer(job, job->work.size);
    require(pslite_serve(job->node, &own));
  }
}

void scenario_run(struct job *job) {
  const struct work *work = &job->work;
  const uint64_t large_key = 0, small_key = 1;
  pslite_worker *worker = job_open_scenario_app(job);
  void *large = job_buffer(job, work->size), *small = job_buffer(job, SMALL_SIZE);
  job_finish(job_issue(worker, MODE_PUSH, &large_key, large, work->size), 0);
  static struct histogram large_times, small_times;
  int64_t end = latency_deadline(work->seconds);
  do {
    int64_t start = latency_now();
    pslite_ticket *first = job_issue(worker, work->mode, &large_key, large, work->size);
    pslite_ticket *second = job_issue(worker, work->mode, &small_key, small, SMALL_SIZE);
    histogram_add(&small_times, job_finish(second, start));
    histogram_add(&large_times, job_finish(first, start));
  } while (latency_now() < end);
  double large_us = histogram_quantile(&large_times, 0.5);
  double small_us = histogram_quantile(&small_times, 0.5);
  job_report(job, "large_us", large_us);
  job_report(job, "p50_us", small_us);
  job_report(job, "small_percent", 100 * small_us / large_us);
}
