/* A scenario is a job with the options of pslite-throughput. job.c starts it, serves, checks that
 * every pushed byte reached a handler, and has worker 0 print one line of JSON. */
#ifndef BENCH_SCENARIO_H
#define BENCH_SCENARIO_H

#include "throughput/latency.h"
#include "throughput/work.h"

#include <pslite/pslite.h>

struct job {
  struct work work;
  pslite_node *node;
  pslite_worker *worker;
  _Atomic uint64_t pushed_bytes;
  char figures[512];
};

/* Each scenario defines these three. The last runs on every worker. */
extern const char scenario_about[];
extern const bool scenario_takes_chunks; /* else the handler gets whole values */
void scenario_run(struct job *job);

/* A scenario may define this too. It runs on every server, and serves SCENARIO_APP. */
__attribute__((weak)) void scenario_serve(struct job *job);
#define SCENARIO_APP 1

/* A failure ends the process, with the library's message. */
void require(pslite_status status);

/* Touched memory that lasts as long as the node. */
void *job_buffer(struct job *job, size_t size);

/* A push of one key. Its handler computes for `command` microseconds. */
pslite_transfer job_transfer(const uint64_t *key, const void *values, size_t size);

void job_push(struct job *job, const pslite_transfer *transfer, pslite_ticket **ticket);

/* Pushes and waits, and returns the nanoseconds that this took. */
int64_t job_time_push(struct job *job, const pslite_transfer *transfer);

pslite_worker *job_open_scenario_app(struct job *job);

/* Issues a request with one key, whose value is pushed from `buffer`, pulled into it, or both. */
pslite_ticket *job_issue(pslite_worker *worker, enum mode mode, const uint64_t *key, void *buffer,
                         size_t size);

/* Waits for a request, releases its ticket, and returns the nanoseconds since `start`. */
int64_t job_finish(pslite_ticket *ticket, int64_t start);

/* Pushes that are issued again as they complete, each with its own key. */
struct stream {
  struct job *job;
  atomic_bool stopping;
  _Atomic uint64_t completed;
  int64_t start;
};

void stream_start(struct stream *stream, struct job *job, int32_t command);

/* Waits for the last push, and returns how many completed in a second. */
double stream_stop(struct stream *stream);

void job_report(struct job *job, const char *name, double figure);

/* What a process has used. */
struct usage {
  double cpu_seconds;
  double resident_bytes, peak_resident_bytes;
  double descriptors;
  uint64_t handled_bytes;
};

struct usage usage_of_process(void);

/* The mean over the servers, except that `handled_bytes` is their sum. */
struct usage usage_of_servers(struct job *job);

void compute_until(int64_t time);

#endif
