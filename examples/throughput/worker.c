/* The worker's course: a first push of every key, warm-up, the timed part, and the check. */
#include "throughput/throughput.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A hash would spread so few keys unevenly. */
static int place_in_turn(void *context, uint64_t key, int server_count) {
  (void)context;
  return (int)(key % (uint64_t)server_count);
}

bool worker_open(struct worker *worker, pslite_node *node, const struct work *work) {
  worker->work = work;
  worker->node = node;
  size_t buffers_each = work->mode == MODE_PUSHPULL ? 2 : 1;
  if (!block_open(&worker->buffers, node, work, buffers_each * work->inflight, work->memory))
    return false;
  worker->slots = aligned_alloc(CACHE_LINE, work->inflight * sizeof *worker->slots);
  if (!worker->slots) {
    perror("pslite-throughput");
    return false;
  }
  uint64_t first_key = (uint64_t)pslite_rank(node, PSLITE_WORKER) * work->inflight;
  for (size_t i = 0; i < work->inflight; i++) {
    char *values = worker->buffers.bytes + i * buffers_each * work->stride;
    worker->slots[i] = (struct slot){.worker = worker,
                                     .key = first_key + i,
                                     .values = (float *)values,
                                     .out = (float *)(values + (buffers_each - 1) * work->stride)};
  }
  pslite_worker_options options = {.struct_size = sizeof options, .placement = place_in_turn};
  return succeeded(pslite_worker_open(node, &options, &worker->handle));
}

/* One untimed request for every key. */
static bool run_round(struct worker *worker, enum mode mode) {
  for (size_t i = 0; i < worker->work->inflight; i++) {
    traffic_prepare(&worker->slots[i], mode);
    worker->slots[i].transfer.command = COMMAND_CHECKED;
    if (!succeeded(traffic_issue(&worker->slots[i], mode, NULL)))
      return false;
  }
  return succeeded(pslite_wait_all(worker->handle, PSLITE_FOREVER));
}

/* For a store that is empty, or that pushes overwrite. */
static bool push_pattern(struct worker *worker, int multiple) {
  for (size_t i = 0; i < worker->work->inflight; i++) {
    struct slot *slot = &worker->slots[i];
    floats_fill(slot->values, worker->work->size, slot->key, multiple);
    slot->tally.multiple = multiple;
    if (!block_upload(&worker->buffers, slot->values, worker->work->size))
      return false;
  }
  return run_round(worker, MODE_PUSH);
}

static bool clear_answers(struct worker *worker) {
  for (size_t i = 0; i < worker->work->inflight; i++) {
    memset(worker->slots[i].out, 0, worker->work->size);
    if (!block_upload(&worker->buffers, worker->slots[i].out, worker->work->size))
      return false;
  }
  return true;
}

static bool answers_are_right(const struct worker *worker) {
  for (size_t i = 0; i < worker->work->inflight; i++) {
    const struct slot *slot = &worker->slots[i];
    if (!block_download(&worker->buffers, slot->out, worker->work->size) ||
        !floats_check(slot->out, worker->work->size, slot->key, slot->tally.multiple))
      return false;
  }
  return true;
}

/* Checks the last timed answers, then the store. Returns false only if a request fails. */
static bool verify(struct worker *worker, bool *verified) {
  *verified = worker->work->mode == MODE_PUSH || answers_are_right(worker);
  if (worker->work->handler == HANDLER_DISCARD && !push_pattern(worker, 2))
    return false;
  if (!clear_answers(worker) || !run_round(worker, MODE_PULL))
    return false;
  *verified = *verified && answers_are_right(worker);
  return true;
}

/* Between two barriers, so that every worker's traffic falls on the same side. */
static bool take_stats(struct worker *worker, pslite_stats *own, pslite_stats *servers) {
  own->struct_size = sizeof *own;
  return succeeded(pslite_barrier(worker->node, PSLITE_WORKER)) &&
         succeeded(pslite_get_stats(worker->node, own)) &&
         server_fetch_stats(worker->node, servers) &&
         succeeded(pslite_barrier(worker->node, PSLITE_WORKER));
}

static bool measure(struct worker *worker, struct result *result) {
  if (worker->work->mode != MODE_PUSH && !clear_answers(worker))
    return false;
  if (!take_stats(worker, &result->worker.before, &result->servers.before))
    return false;
  bool show_progress = pslite_rank(worker->node, PSLITE_WORKER) == 0;
  int64_t start = latency_now();
  if (!traffic_run(worker, worker->work->seconds, show_progress))
    return false;
  result->seconds = latency_seconds_since(start);
  result->requests = traffic_completed(worker);
  return take_stats(worker, &result->worker.after, &result->servers.after);
}

bool worker_run(struct worker *worker) {
  struct result result = {0};
  if (!push_pattern(worker, 1) || !traffic_run(worker, worker->work->warm_up, false) ||
      !measure(worker, &result) || !verify(worker, &result.verified))
    return false;
  report_result(worker, &result);
  return result.verified;
}
