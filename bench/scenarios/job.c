#include "scenario.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void require(pslite_status status) {
  if (status == PSLITE_OK)
    return;
  fprintf(stderr, "scenario: %s\n", pslite_last_error());
  _Exit(EXIT_FAILURE);
}

void compute_until(int64_t time) {
  while (latency_now() < time) {
  }
}

/* ---- The server ---- */

static void ignore_chunk(void *context, pslite_request *request, size_t offset, const void *bytes,
                         size_t size) {
  (void)context, (void)request, (void)offset, (void)bytes, (void)size;
}

static void handle(void *context, pslite_request *request) {
  atomic_fetch_add((_Atomic uint64_t *)context, request->values_size);
  if (request->command)
    compute_until(latency_now() + 1000 * (int64_t)request->command);
  require(pslite_reply(request, NULL));
}

static void tell_usage(void *context, pslite_message *command) {
  struct usage usage = usage_of_process();
  usage.handled_bytes = atomic_load((_Atomic uint64_t *)context);
  require(pslite_reply_command(command, &usage, sizeof usage));
}

static void serve(pslite_node *node) {
  static _Atomic uint64_t handled_bytes;
  pslite_server_options options = {.struct_size = sizeof options,
                                   .handle = handle,
                                   .chunk = scenario_takes_chunks ? ignore_chunk : NULL,
                                   .context = &handled_bytes};
  require(pslite_serve(node, &options));
  require(pslite_serve_commands(node, 0, tell_usage, &handled_bytes));
}

/* ---- The worker ---- */

void *job_buffer(struct job *job, size_t size) {
  void *buffer = NULL;
  if (job->work.buffers == BUFFERS_HEAP) {
    buffer = malloc(size);
    require(buffer ? pslite_at_end(job->node, free, buffer) : PSLITE_NO_MEMORY);
  } else {
    require(pslite_alloc(job->node, size, &buffer));
  }
  return memset(buffer, 1, size);
}

pslite_transfer job_transfer(const uint64_t *key, const void *values, size_t size) {
  return (pslite_transfer){.struct_size = sizeof(pslite_transfer),
                           .keys = key,
                           .key_count = 1,
                           .values = values,
                           .values_size = size};
}

void job_push(struct job *job, const pslite_transfer *transfer, pslite_ticket **ticket) {
  job->pushed_bytes += transfer->values_size;
  require(pslite_push(job->worker, transfer, ticket));
}

int64_t job_finish(pslite_ticket *ticket, int64_t start) {
  require(pslite_wait(ticket, PSLITE_FOREVER));
  pslite_release(ticket);
  return latency_now() - start;
}

int64_t job_time_push(struct job *job, const pslite_transfer *transfer) {
  int64_t start = latency_now();
  pslite_ticket *ticket;
  job_push(job, transfer, &ticket);
  return job_finish(ticket, start);
}

pslite_worker *job_open_scenario_app(struct job *job) {
  pslite_worker_options options = {.struct_size = sizeof options, .app = SCENARIO_APP};
  pslite_worker *worker;
  require(pslite_worker_open(job->node, &options, &worker));
  return worker;
}

pslite_ticket *job_issue(pslite_worker *worker, enum mode mode, const uint64_t *key, void *buffer,
                         size_t size) {
  pslite_transfer transfer = job_transfer(key, buffer, size);
  transfer.out = buffer;
  transfer.out_size = size;
  pslite_ticket *ticket;
  require((mode == MODE_PUSH   ? pslite_push
           : mode == MODE_PULL ? pslite_pull
                               : pslite_push_pull)(worker, &transfer, &ticket));
  return ticket;
}

struct slot {
  struct stream *stream;
  uint64_t key;
  pslite_transfer transfer;
};

static void push_again(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  struct slot *slot = context;
  require(status);
  slot->stream->completed++;
  if (!slot->stream->stopping)
    job_push(slot->stream->job, &slot->transfer, NULL);
}

void stream_start(struct stream *stream, struct job *job, int32_t command) {
  const struct work *work = &job->work;
  struct slot *slots = job_buffer(job, work->inflight * sizeof *slots);
  char *values = job_buffer(job, work->inflight * work->stride);
  *stream = (struct stream){.job = job, .start = latency_now()};
  for (size_t i = 0; i < work->inflight; i++) {
    struct slot *slot = &slots[i];
    *slot =
        (struct slot){stream, i, job_transfer(&slot->key, values + i * work->stride, work->size)};
    slot->transfer.command = command;
    slot->transfer.callback = push_again;
    slot->transfer.context = slot;
    job_push(job, &slot->transfer, NULL);
  }
}

double stream_stop(struct stream *stream) {
  stream->stopping = true;
  require(pslite_wait_all(stream->job->worker, PSLITE_FOREVER));
  return (double)stream->completed / latency_seconds_since(stream->start);
}

void job_report(struct job *job, const char *name, double figure) {
  size_t used = strlen(job->figures);
  snprintf(job->figures + used, sizeof job->figures - used, ", \"%s\": %g", name, figure);
}

/* Every worker pushes as much as worker 0. */
static bool conclude(struct job *job) {
  uint64_t expected = job->pushed_bytes * (uint64_t)pslite_count(job->node, PSLITE_WORKER);
  bool verified = usage_of_servers(job).handled_bytes == expected;
  pslite_peer_info server = {.struct_size = sizeof server};
  require(pslite_get_peer(job->node, PSLITE_SERVER, 0, &server));
  printf("{\"van\": \"%s\", \"verified\": %s%s}\n", server.van, verified ? "true" : "false",
         job->figures);
  return verified;
}

int main(int argc, char **argv) {
  struct job job = {0};
  work_parse(argc, argv, scenario_about, &job.work);
  require(pslite_start(NULL, &job.node));
  bool verified = true;
  if (pslite_roles(job.node) & PSLITE_SERVER)
    serve(job.node);
  if ((pslite_roles(job.node) & PSLITE_SERVER) && scenario_serve)
    scenario_serve(&job);
  if (pslite_roles(job.node) & PSLITE_WORKER) {
    require(pslite_worker_open(job.node, NULL, &job.worker));
    scenario_run(&job);
    require(pslite_barrier(job.node, PSLITE_WORKER));
    if (pslite_rank(job.node, PSLITE_WORKER) == 0)
      verified = conclude(&job);
  }
  require(pslite_finish(job.node));
  return verified ? EXIT_SUCCESS : EXIT_FAILURE;
}
