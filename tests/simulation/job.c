#include "simulation/job.h"

#include "simulation/collectives.h"
#include "simulation/counters.h"
#include "simulation/faults.h"
#include "simulation/model.h"

#include <stdio.h>
#include <string.h>

#define TIME_LIMIT (900 * SECOND)
#define COMMON_SETTINGS                                                                            \
  "DMLC_PS_ROOT_URI=192.0.2.1", "DMLC_PS_ROOT_PORT=9000", "PSLITE_JOB_ID=simulation",              \
      "PSLITE_TOKEN=the-secret-of-a-simulated-job"

struct job job;
struct totals totals;

const pslite_options *job_operator_options(void) {
  static const char *const settings[] = {COMMON_SETTINGS, NULL};
  static const pslite_options options = {
      .struct_size = sizeof options, .settings = settings, .flags = PSLITE_IGNORE_ENVIRONMENT};
  return &options;
}

/* ---- The nodes' programs ---- */

static int is_killed(void *context) {
  return ((struct node *)context)->process.is_killed;
}

static void note_end(void *context) {
  struct node *node = context;
  node->node = NULL;
  if (node->drainer)
    world_join(node->drainer);
  node->drainer = NULL;
}

static pslite_status start_node(struct node *node) {
  char numbers[4][32];
  (void)snprintf(numbers[0], sizeof numbers[0], "DMLC_NUM_SERVER=%d", job.server_count);
  (void)snprintf(numbers[1], sizeof numbers[1], "DMLC_NUM_WORKER=%d", job.worker_count);
  (void)snprintf(numbers[2], sizeof numbers[2], "PSLITE_REPLICAS=%d", job.replicas);
  (void)snprintf(numbers[3], sizeof numbers[3], "PSLITE_THREADS=%d", job.lanes);
  const char *settings[] = {COMMON_SETTINGS,
                            numbers[0],
                            numbers[1],
                            numbers[2],
                            numbers[3],
                            node->role == PSLITE_SCHEDULER ? "DMLC_ROLE=scheduler"
                            : node->role == PSLITE_SERVER  ? "DMLC_ROLE=server"
                                                           : "DMLC_ROLE=worker",
                            "PSLITE_VAN=tcp",
                            "PSLITE_PEER_TIMEOUT=2",
                            "PSLITE_REJOIN_TIMEOUT=60",
                            "PSLITE_POOL_SIZE=1M",
                            "PSLITE_WINDOW=64K",
                            "PSLITE_TABLE_MEMORY=64M",
                            "PSLITE_LOG_LEVEL=info",
                            node->joins ? "PSLITE_JOIN=1" : NULL,
                            NULL};
  pslite_options options = {.struct_size = sizeof options,
                            .settings = settings,
                            .context = node,
                            .flags = PSLITE_IGNORE_ENVIRONMENT,
                            .interrupted = is_killed};
  pslite_node *started = NULL;
  pslite_status status = pslite_start(&options, &started);
  if (status != PSLITE_OK)
    return status;
  node->rank = pslite_rank(started, node->role);
  world_trace(1, "has started, with the rank %d", node->rank);
  CHECK(pslite_at_end(started, note_end, node) == PSLITE_OK, "%s", pslite_last_error());
  node->node = started;
  return PSLITE_OK;
}

/* A server that joins may get shards before it has its handler. */
static void serve(struct node *node) {
  pslite_aggregate_options options = {.struct_size = sizeof options, .type = PSLITE_INT32};
  world_sleep(world_random_time(20 * MILLISECOND));
  if (job.store == STORE_MODEL)
    node->model = model_serve(node->node);
  else
    CHECK(pslite_aggregate(node->node, &options) == PSLITE_OK || node->may_fail, "%s",
          pslite_last_error());
}

static void work(struct node *node) {
  struct thread *collectives =
      job.has_collectives ? world_start_thread(&node->process, collectives_run, node) : NULL;
  counters_run(node);
  if (collectives)
    world_join(collectives);
  while (!job.may_finish)
    world_sleep(10 * MILLISECOND);
}

/* A server that comes back from a pause may stay, in place of a server that has given it up. */
static bool may_be_expelled(const struct node *node) {
  return node->may_fail || (node->role == PSLITE_SERVER && job.may_lose_servers &&
                            strstr(pslite_last_error(), "cannot reach each other"));
}

static void *run_node(void *context) {
  struct node *node = context;
  world_wait(NULL, node->starts_at);
  pslite_status status = node->process.is_killed ? PSLITE_CANCELLED : start_node(node);
  if (status == PSLITE_OK && node->role == PSLITE_SERVER)
    serve(node);
  if (status == PSLITE_OK && node->role == PSLITE_WORKER)
    work(node);
  if (status == PSLITE_OK)
    status = pslite_finish(node->node);
  world_trace(1, "has ended: %s", status == PSLITE_OK ? "OK" : pslite_last_error());
  CHECK(status == PSLITE_OK || may_be_expelled(node) || job.may_lose_shards, "%s",
        pslite_last_error());
  totals.drains += status == PSLITE_OK && !job.may_finish && !node->process.is_killed;
  model_destroy(node->model);
  node->model = NULL;
  node->has_ended = true;
  return NULL;
}

struct node *job_add_node(unsigned role, bool joins, int64_t delay) {
  CHECK(job.node_count + SCHEDULER_HOST < MAX_HOSTS, "the job has too many nodes");
  struct node *node = &job.nodes[job.node_count++];
  unsigned host = role == PSLITE_SCHEDULER ? SCHEDULER_HOST : job.node_count;
  *node = (struct node){.process = {.id = (int)job.node_count, .host = host},
                        .role = role,
                        .joins = joins,
                        .starts_at = world_now() + delay};
  (void)snprintf(node->process.name, sizeof node->process.name, "%s@%u",
                 role == PSLITE_SCHEDULER ? "scheduler"
                 : role == PSLITE_SERVER  ? "server"
                                          : "worker",
                 host);
  node->thread = world_start_thread(&node->process, run_node, node);
  return node;
}

/* ---- A run ---- */

static void choose_job(void) {
  memset(&job, 0, sizeof job);
  job.store = world_one_in(2) ? STORE_MODEL : world_one_in(2) ? STORE_SUMS : STORE_TABLE;
  job.has_collectives = job.store != STORE_MODEL && !world_one_in(3);
  job.server_count = 1 + (int)world_random(4);
  job.worker_count = 1 + (int)world_random(MAX_WORKERS);
  job.replicas = world_one_in(4) ? 1 : 2;
  job.lanes = 1 + (int)world_random(2);
  job.width = world_one_in(6) ? 4096 : MAX_WORKERS + 1;
  world_trace(1,
              "store %d, collectives %d, %d servers, %d workers, %d replicas, %d lanes, width %zu",
              job.store, job.has_collectives, job.server_count, job.worker_count, job.replicas,
              job.lanes, job.width);
}

static void *direct(void *context) {
  (void)context;
  network_begin();
  choose_job();
  counters_begin();
  collectives_begin();
  job_add_node(PSLITE_SCHEDULER, false, 0);
  for (int i = 0; i < job.server_count + job.worker_count; i++)
    job_add_node(i < job.server_count ? PSLITE_SERVER : PSLITE_WORKER, false,
                 world_random_time(10 * MILLISECOND));
  EACH_NODE(node)
  while (!node->node)
    world_sleep(MILLISECOND);

  faults_run();
  job.is_stopping = true;
  counters_await_end();
  collectives_await_end();
  if (job.store == STORE_MODEL && !job.may_lose_shards)
    counters_compare_copies();

  job.may_finish = true;
  EACH_NODE(node) {
    world_join(node->thread);
    CHECK(!node->process.threads, "%s has left a thread behind", node->process.name);
  }
  return NULL;
}

uint64_t job_run(unsigned seed) {
  static struct process director = {.name = "director", .id = MAX_HOSTS + 1};
  uint64_t hash = world_run(seed, TIME_LIMIT, &director, direct);
  network_end();
  return hash;
}
