/* A worker's result, for people or as JSON. */
#include "throughput/throughput.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define VANS_CAPACITY 128

/* Such as "shm", or "shm+rdma" where the servers are reached in several ways. */
static void name_vans(pslite_node *node, char names[VANS_CAPACITY]) {
  names[0] = '\0';
  for (int rank = 0; rank < pslite_count(node, PSLITE_SERVER); rank++) {
    pslite_peer_info peer = {.struct_size = sizeof peer};
    if (pslite_get_peer(node, PSLITE_SERVER, rank, &peer) != PSLITE_OK || !peer.van ||
        strstr(names, peer.van))
      continue;
    size_t used = strlen(names);
    snprintf(names + used, VANS_CAPACITY - used, "%s%s", used ? "+" : "", peer.van);
  }
}

/* What is pinned at the end, and the other counters for each request. */
static void print_costs(const struct interval *interval, uint64_t request_count) {
  const pslite_stats *before = &interval->before, *after = &interval->after;
  double requests = request_count ? (double)request_count : 1;
  printf("\"pinned_bytes\": %" PRIu64 ", \"pinned_regions\": %" PRIu64 ", \"work_requests\": %g, "
         "\"doorbells\": %g, \"completions\": %g, \"copied_bytes\": %.9g, \"registrations\": %g",
         after->pinned_bytes, after->pinned_regions,
         (double)(after->work_requests - before->work_requests) / requests,
         (double)(after->doorbells - before->doorbells) / requests,
         (double)(after->completions - before->completions) / requests,
         (double)(after->copied_bytes - before->copied_bytes) / requests,
         (double)(after->registrations - before->registrations) / requests);
}

static void print_json(const struct worker *worker, const struct result *result, const char *vans) {
  const struct work *work = worker->work;
  double rate = (double)result->requests / result->seconds;
  printf("{\"worker\": %d, \"van\": \"%s\", \"mode\": \"%s\", \"size\": %zu, \"inflight\": %zu, "
         "\"buffers\": \"%s\", \"handler\": \"%s\", ",
         pslite_rank(worker->node, PSLITE_WORKER), vans, work_mode_names[work->mode], work->size,
         work->inflight, work_buffers_names[work->buffers], work_handler_names[work->handler]);
  printf("\"memory\": \"%s\", \"server_memory\": \"%s\", ", work_memory_names[work->memory],
         work_memory_names[work->server_memory]);
  printf("\"requests\": %" PRIu64 ", \"seconds\": %g, \"gbps\": %g, \"ops_per_s\": %.9g, "
         "\"p50_us\": %g, \"p99_us\": %g, \"verified\": %s, ",
         result->requests, result->seconds, work_gbps(work, rate), rate,
         histogram_quantile(&worker->latencies, 0.5), histogram_quantile(&worker->latencies, 0.99),
         result->verified ? "true" : "false");
  print_costs(&result->worker, result->requests);
  printf(", \"servers\": {");
  print_costs(&result->servers, result->servers.after.requests - result->servers.before.requests);
  printf("}}\n");
}

static void print_size(uint64_t bytes) {
  static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
  double size = (double)bytes;
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < sizeof units / sizeof units[0]; unit++)
    size /= 1024;
  printf("%.4g %s", size, units[unit]);
}

static void print_text(const struct worker *worker, const struct result *result, const char *vans) {
  const struct work *work = worker->work;
  double rate = (double)result->requests / result->seconds;
  printf("%s: %s of ", vans, work_mode_names[work->mode]);
  print_size(work->size);
  if (work->memory == MEMORY_CUDA)
    printf(" on a GPU");
  printf(", %zu in flight: %.3g Gbps, %.*f requests/s, median %.1f us, p99 %.1f us, ",
         work->inflight, work_gbps(work, rate), rate < 100 ? 1 : 0, rate,
         histogram_quantile(&worker->latencies, 0.5), histogram_quantile(&worker->latencies, 0.99));
  if (result->worker.after.pinned_bytes) {
    print_size(result->worker.after.pinned_bytes);
    printf(" pinned, ");
  }
  puts(result->verified ? "verified" : "WRONG VALUES");
}

void report_result(const struct worker *worker, const struct result *result) {
  char vans[VANS_CAPACITY];
  name_vans(worker->node, vans);
  if (worker->work->json)
    print_json(worker, result, vans);
  else
    print_text(worker, result, vans);
  fflush(stdout);
}
