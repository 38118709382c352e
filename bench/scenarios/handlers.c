#include "scenario.h"

const char scenario_about[] = "Keeps --inflight pushes going to a handler that computes.\n";
const bool scenario_takes_chunks = false;

#define HANDLER_MICROSECONDS 200

void scenario_run(struct job *job) {
  struct stream stream;
  stream_start(&stream, job, HANDLER_MICROSECONDS);
  pslite_status status = pslite_wait_all(job->worker, job->work.seconds);
  require(status == PSLITE_PENDING ? PSLITE_OK : status);
  job_report(job, "ops_per_s", stream_stop(&stream));
}
