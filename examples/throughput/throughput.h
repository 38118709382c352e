/* The parts of pslite-throughput. Functions that return bool have printed why they failed.
 *
 * Worker w has the keys from w * inflight on, one for each request in flight. Key k lives on server
 * k % servers, in place k / servers of its store. */
#ifndef THROUGHPUT_THROUGHPUT_H
#define THROUGHPUT_THROUGHPUT_H

#include "throughput/floats.h"
#include "throughput/gpu.h"
#include "throughput/latency.h"
#include "throughput/work.h"

#include <pslite/pslite.h>

/* Marks a push that the discarding handler must store, because it will be checked. */
#define COMMAND_CHECKED 1

/* Prints the library's message after a failure. */
bool succeeded(pslite_status status);

/* Zeroed values, one after another, of the kind that --buffers names. */
struct block {
  char *bytes;
  void *from_heap; /* to free once the node has gone */
  char *on_gpu;    /* their twins, which requests use in their place; or NULL */
};

bool block_open(struct block *block, pslite_node *node, const struct work *work, size_t count,
                enum memory memory);

/* What a request is given for some of `bytes`. */
static inline char *block_twin(const struct block *block, void *bytes) {
  return block->on_gpu ? block->on_gpu + ((char *)bytes - block->bytes) : bytes;
}

/* These copy to the twin and from it, if there is one. */
bool block_upload(const struct block *block, void *bytes, size_t size);
bool block_download(const struct block *block, void *bytes, size_t size);

struct server {
  const struct work *work;
  pslite_node *node;
  uint64_t server_count;
  uint64_t key_count; /* in the whole job */
  struct block store;
};

bool server_start(struct server *server, pslite_node *node, const struct work *work);

/* The sums of all servers' counters. */
bool server_fetch_stats(pslite_node *node, pslite_stats *total);

/* One key, and its one request in flight. It belongs to whichever thread completes that request. */
struct slot {
  _Alignas(CACHE_LINE) struct worker *worker;
  uint64_t key;
  float *values;
  float *out; /* apart from `values` only for a push-pull */
  pslite_transfer transfer;
  struct tally tally;
  struct stopwatch stopwatch;
  _Atomic uint64_t completed; /* others read it for the progress lines */
};

struct worker {
  const struct work *work;
  pslite_node *node;
  pslite_worker *handle;
  struct block buffers;
  struct slot *slots;
  atomic_bool stopping;
  atomic_bool failed;
  atomic_size_t busy_slots;
  struct histogram latencies;
};

bool worker_open(struct worker *worker, pslite_node *node, const struct work *work);

/* Warms up, measures, checks the sums and prints the result. */
bool worker_run(struct worker *worker);

/* Fills in a slot's transfer for requests of this mode. */
void traffic_prepare(struct slot *slot, enum mode mode);
pslite_status traffic_issue(struct slot *slot, enum mode mode, pslite_ticket **ticket);

/* Keeps every slot busy for `seconds`, at least once, and waits for the last request. Counts and
 * latencies start from nothing. */
bool traffic_run(struct worker *worker, double seconds, bool show_progress);
uint64_t traffic_completed(const struct worker *worker);

/* Counters on either side of the timed part. */
struct interval {
  pslite_stats before;
  pslite_stats after;
};

struct result {
  uint64_t requests;
  double seconds;
  struct interval worker;
  struct interval servers;
  bool verified;
};

void report_result(const struct worker *worker, const struct result *result);

#endif
