#include "scenario.h"

const char scenario_about[] =
    "Issues a push of --size, computes for a few times its length, and looks if it is done.\n";
const bool scenario_takes_chunks = true;

/* The push shares the cores with the computation. */
#define COMPUTED_PUSHES 4
#define MIN_COMPUTATION 2000000 /* nanoseconds */

static void note_done(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  require(status);
  atomic_store((atomic_bool *)context, true);
}

void scenario_run(struct job *job) {
  const uint64_t key = 0;
  pslite_transfer transfer = job_transfer(&key, job_buffer(job, job->work.size), job->work.size);
  job_time_push(job, &transfer);
  int64_t computation = COMPUTED_PUSHES * job_time_push(job, &transfer) + MIN_COMPUTATION;
  atomic_bool done;
  transfer.callback = note_done;
  transfer.context = &done;
  int rounds = 0, finished = 0;
  for (int64_t end = latency_deadline(job->work.seconds); !rounds || latency_now() < end;
       rounds++) {
    atomic_store(&done, false);
    pslite_ticket *ticket;
    job_push(job, &transfer, &ticket);
    compute_until(latency_now() + computation);
    finished += atomic_load(&done);
    require(pslite_wait(ticket, PSLITE_FOREVER));
    pslite_release(ticket);
  }
  job_report(job, "finished_percent", 100.0 * finished / rounds);
}
