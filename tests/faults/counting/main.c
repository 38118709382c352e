/* The orders of the counting worker. */
#include "counting.h"

#include <pslite/inspect.h>

#include <stdio.h>
#include <stdlib.h>

#define STATUS_SECONDS 60

static pslite_node *node;
static struct stream streams[STREAM_KINDS]; /* one that runs has a `node` */

/* count KINDS PAUSE_MS SEED HAS_REPLICAS */
static void order_count(const long *numbers) {
  size_t rank = (size_t)pslite_rank(node, PSLITE_WORKER);
  for (enum stream_kind kind = 0; kind < STREAM_KINDS; kind++) {
    if (!(numbers[0] >> kind & 1))
      continue;
    struct stream *stream = &streams[kind];
    *stream = (struct stream){.kind = kind,
                              .node = node,
                              .rank = rank,
                              .workers = (size_t)pslite_count(node, PSLITE_WORKER),
                              .random = (uint64_t)numbers[2] << 16 | rank << 8 | kind,
                              .pause_ms = (unsigned)numbers[1],
                              .may_see_later_pushes = numbers[3] != 0};
    if (pthread_create(&stream->thread, NULL, kind < ROUNDS ? count_alone : count_together, stream))
      abort();
  }
  answer("count", PSLITE_OK);
}

/* progress HURRY_MS */
static void order_progress(const long *numbers) {
  hurry(numbers[0]);
  report_begin("progress");
  for (size_t kind = 0; kind < STREAM_KINDS; kind++)
    if (streams[kind].node)
      report_number(stream_names[kind], streams[kind].steps);
  report_end();
}

static void report_shards(const pslite_job_report *job) {
  report_number("epoch", (int64_t)job->map_epoch);
  report_number("unreplicated", job->unreplicated_shards);
  report_number("lost", job->lost_shards);
  report_number("moves", (int64_t)job->move_count);
  const char *separator = "";
  printf(",\"servers\":[");
  for (size_t i = 0; i < job->node_count; i++) {
    const pslite_node_report *server = job->nodes[i];
    if (server->roles != PSLITE_SERVER || server->server_state == PSLITE_SERVER_VACANT)
      continue;
    printf("%s{\"rank\":%d,\"pid\":%d,\"state\":%d,\"shards\":%u}", separator, server->server_rank,
           server->process_id, server->server_state, server->owned_shards);
    separator = ",";
  }
  putchar(']');
}

/* shards: a part of `pslite status`, without the cost of starting a process. */
static void order_shards(const long *numbers) {
  (void)numbers;
  pslite_job_report *job = NULL;
  pslite_status status = pslite_inspect_job(NULL, STATUS_SECONDS, &job);
  report_begin("shards");
  report_status(status);
  if (job)
    report_shards(job);
  report_end();
  pslite_free_report(job);
}

/* van SERVER */
static void order_van(const long *numbers) {
  pslite_peer_info info = {.struct_size = sizeof info};
  require_ok(pslite_get_peer(node, PSLITE_SERVER, (int)numbers[0], &info));
  report_begin("van");
  report_text("van", info.van ? info.van : "");
  report_end();
}

/* Each stream checks all of its counters before it ends. */
static void order_finish(const long *numbers) {
  (void)numbers;
  for (size_t kind = 0; kind < STREAM_KINDS; kind++)
    streams[kind].is_stopping = true;
  for (size_t kind = 0; kind < STREAM_KINDS; kind++)
    if (streams[kind].node)
      pthread_join(streams[kind].thread, NULL);
  answer("finish", pslite_finish(node));
  node = NULL;
}

int main(void) {
  static const struct order orders[] = {{"count", order_count},
                                        {"progress", order_progress},
                                        {"shards", order_shards},
                                        {"van", order_van},
                                        {"cut", order_cut},
                                        {"finish", order_finish},
                                        {0}};
  pslite_status status = pslite_start(NULL, &node);
  report_begin("start");
  report_status(status);
  report_number("rank", node ? pslite_rank(node, PSLITE_WORKER) : -1);
  report_end();
  for (char line[256]; node && fgets(line, sizeof line, stdin);)
    obey(orders, line);
  if (node)
    order_finish(NULL);
  return 0;
}
