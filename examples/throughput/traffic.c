/* The timed loop: every slot issues its request again as soon as it completes. */
#include "throughput/throughput.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define PROGRESS_SECONDS 1.0

struct progress {
  bool shown;
  int64_t start;
  int64_t end;
  int64_t next; /* when to look again */
  int64_t last;
  uint64_t completed; /* at `last` */
};

void traffic_prepare(struct slot *slot, enum mode mode) {
  size_t size = slot->worker->work->size;
  slot->transfer = (pslite_transfer){
      .struct_size = sizeof slot->transfer, .keys = &slot->key, .key_count = 1, .context = slot};
  if (mode != MODE_PULL) {
    slot->transfer.values = block_twin(&slot->worker->buffers, slot->values);
    slot->transfer.values_size = size;
  }
  if (mode != MODE_PUSH) {
    slot->transfer.out = block_twin(&slot->worker->buffers, slot->out);
    slot->transfer.out_size = size;
  }
}

pslite_status traffic_issue(struct slot *slot, enum mode mode, pslite_ticket **ticket) {
  pslite_worker *handle = slot->worker->handle;
  if (mode == MODE_PUSH)
    return pslite_push(handle, &slot->transfer, ticket);
  if (mode == MODE_PULL)
    return pslite_pull(handle, &slot->transfer, ticket);
  return pslite_push_pull(handle, &slot->transfer, ticket);
}

uint64_t traffic_completed(const struct worker *worker) {
  uint64_t total = 0;
  for (size_t i = 0; i < worker->work->inflight; i++)
    total += worker->slots[i].completed;
  return total;
}

static pslite_status issue_timed(struct slot *slot, pslite_ticket **ticket) {
  const struct work *work = slot->worker->work;
  stopwatch_start(&slot->stopwatch, work->size);
  return traffic_issue(slot, work->mode, ticket);
}

/* Returns the time, or 0 if this request was not timed. */
static int64_t count_completion(struct slot *slot) {
  const struct work *work = slot->worker->work;
  int64_t now = stopwatch_stop(&slot->stopwatch, &slot->worker->latencies);
  bool was_falling = slot->tally.falling;
  if (work->mode != MODE_PULL && work->handler != HANDLER_DISCARD)
    tally_push(&slot->tally, slot->values, work->size);
  /* After a failure the sums will be wrong, which ends the run. */
  if (slot->tally.falling != was_falling)
    block_upload(&slot->worker->buffers, slot->values, work->size);
  /* Relaxed: it has one writer, and the final count is read after busy_slots has reached 0. */
  atomic_store_explicit(&slot->completed, slot->completed + 1, memory_order_relaxed);
  return now;
}

/* Returns whether time is left. */
static bool advance(struct progress *progress, const struct worker *worker, int64_t now) {
  if (now < progress->next)
    return true;
  if (now >= progress->end)
    return false;
  if (progress->shown && now > progress->last) {
    uint64_t completed = traffic_completed(worker);
    double rate = (double)(completed - progress->completed) * 1e9 / (double)(now - progress->last);
    fprintf(stderr, "%3.0f s  %7.2f Gbps  %9.0f requests/s\n",
            (double)(now - progress->start) / 1e9, work_gbps(worker->work, rate), rate);
    progress->completed = completed;
  }
  int64_t next = now + (int64_t)(PROGRESS_SECONDS * 1e9);
  progress->last = now;
  progress->next = next < progress->end ? next : progress->end;
  return true;
}

static bool run_one_at_a_time(struct worker *worker, struct progress *progress) {
  struct slot *slot = &worker->slots[0];
  do {
    pslite_ticket *ticket;
    if (!succeeded(issue_timed(slot, &ticket)))
      return false;
    bool answered = succeeded(pslite_wait(ticket, PSLITE_FOREVER));
    pslite_release(ticket);
    if (!answered)
      return false;
  } while (advance(progress, worker, count_completion(slot)));
  return true;
}

static void retire(struct worker *worker, pslite_status status) {
  if (status != PSLITE_OK && !atomic_exchange(&worker->failed, true)) {
    succeeded(status);
    worker->stopping = true;
  }
  worker->busy_slots--;
}

static void reissue(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  struct slot *slot = context;
  struct worker *worker = slot->worker;
  if (status == PSLITE_OK) {
    count_completion(slot);
    if (!worker->stopping) {
      status = issue_timed(slot, NULL);
      if (status == PSLITE_OK)
        return;
    }
  }
  retire(worker, status);
}

/* The callbacks run inside pslite_wait_all, so no other thread is woken. */
static bool run_from_callbacks(struct worker *worker, struct progress *progress) {
  worker->stopping = false;
  worker->busy_slots = worker->work->inflight;
  for (size_t i = 0; i < worker->work->inflight; i++) {
    worker->slots[i].transfer.callback = reissue;
    pslite_status status = issue_timed(&worker->slots[i], NULL);
    if (status != PSLITE_OK)
      retire(worker, status);
  }
  while (worker->busy_slots > 0) {
    int64_t now = latency_now();
    if (!advance(progress, worker, now))
      worker->stopping = true;
    double seconds = worker->stopping ? PSLITE_FOREVER : (double)(progress->next - now) / 1e9;
    pslite_status status = pslite_wait_all(worker->handle, seconds);
    if (status != PSLITE_PENDING && !succeeded(status))
      return false;
  }
  return !worker->failed;
}

bool traffic_run(struct worker *worker, double seconds, bool show_progress) {
  memset(&worker->latencies, 0, sizeof worker->latencies);
  for (size_t i = 0; i < worker->work->inflight; i++) {
    traffic_prepare(&worker->slots[i], worker->work->mode);
    worker->slots[i].stopwatch = (struct stopwatch){0};
    worker->slots[i].completed = 0;
  }
  int64_t now = latency_now();
  struct progress progress = {.shown = show_progress,
                              .start = now,
                              .end = latency_deadline(seconds),
                              .next = latency_deadline(fmin(seconds, PROGRESS_SECONDS)),
                              .last = now};
  if (worker->work->inflight == 1)
    return run_one_at_a_time(worker, &progress);
  return run_from_callbacks(worker, &progress);
}
