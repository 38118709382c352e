#include "simulation/faults.h"

#include "kv/server.h"
#include "shards/keeper.h"
#include "simulation/collectives.h"
#include "simulation/counters.h"
#include "simulation/model.h"

#include <string.h>

#define MAX_SERVERS 6
#define MAX_FAULTS 10
#define SHORT_PAUSE (PEER_TIMEOUT / 4) /* no node is given up for it */

static struct {
  struct process *director;
  /* A shard may be down to one copy, until the job has settled. */
  bool is_at_risk;
  int64_t calm_at; /* by then, every fault so far has shown its effects */
} faults;

static void hurry(void) {
  counters_hurry();
  collectives_hurry();
}

/* A new plan is the most interesting time for requests, and for the next fault. */
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names
REPLACE(void, keeper_take_plan, (struct keeper * keeper, struct shard_plan *plan)) {
  world_trace(1, "takes plan %d, of epoch %d, with %u owners%s", (int)plan->version,
              (int)plan->map->epoch, plan->map->owner_count, plan->is_sealed ? ", sealed" : "");
  hurry();
  if (faults.director)
    world_wake(faults.director, &faults);
  REAL(keeper_take_plan)(keeper, plan);
}

/* ---- Nodes ---- */

static int count_alive(unsigned roles) {
  int count = 0;
  EACH_NODE(node)
  count += (node->role & roles) && node_is_alive(node);
  return count;
}

/* With fewer than two of these, the job gives up its replicas. */
static int count_staying_servers(void) {
  int count = 0;
  EACH_NODE(node)
  count += node->role == PSLITE_SERVER && node_is_alive(node) && node->node && !node->may_drain;
  return count;
}

/* Returns NULL if there is none. */
static struct node *pick(unsigned roles) {
  struct node *chosen = NULL;
  uint64_t count = 0;
  EACH_NODE(node)
  if ((node->role & roles) && node_is_alive(node) && world_one_in(++count))
    chosen = node;
  return chosen;
}

static void await_effects(int64_t time) {
  if (faults.calm_at < world_now() + time)
    faults.calm_at = world_now() + time;
}

static void thaw(struct event *event) {
  world_thaw(&CONTAINER_OF(event, struct node, thaw)->process);
}

static void freeze(struct node *node, int64_t time) {
  world_trace(1, "FREEZES %s for %.3f s", node->process.name, (double)time / SECOND);
  node->process.is_frozen = true;
  node->thaw.fire = thaw;
  world_set_event(&node->thaw, world_now() + time);
}

static void cut_off(struct node *node, int64_t time) {
  world_trace(1, "CUTS %s off for %.3f s", node->process.name, (double)time / SECOND);
  for (unsigned host = 0; host < MAX_HOSTS; host++) {
    network_cut(host, node->process.host, world_now() + time);
    network_cut(node->process.host, host, world_now() + time);
  }
}

static void kill_node(struct node *node) {
  world_trace(1, "KILLS %s", node->process.name);
  node->process.is_killed = node->may_fail = true;
  network_kill(&node->process);
}

/* ---- Settling ---- */

static bool is_balanced(const pslite_job_report *report) {
  uint32_t most = 0, least = UINT32_MAX;
  int serving = 0;
  for (size_t i = 0; i < report->node_count; i++) {
    const pslite_node_report *node = report->nodes[i];
    if (!(node->roles & PSLITE_SERVER) || node->server_state == PSLITE_SERVER_VACANT)
      continue;
    if (node->server_state != PSLITE_SERVER_SERVING || node->phase == PSLITE_PHASE_LOST)
      return false;
    serving++;
    most = node->owned_shards > most ? node->owned_shards : most;
    least = node->owned_shards < least ? node->owned_shards : least;
  }
  return serving == count_alive(PSLITE_SERVER) && most <= least + 1 && !report->move_count &&
         (serving == 1 || !report->unreplicated_shards);
}

static bool has_settled(void) {
  pslite_job_report *report = NULL;
  if (pslite_inspect_job(job_operator_options(), 1, &report) != PSLITE_OK)
    return false;
  world_trace(1, "sees epoch %d, %zu moves, %u unreplicated and %u lost shards",
              (int)report->map_epoch, report->move_count, report->unreplicated_shards,
              report->lost_shards);
  CHECK(!report->lost_shards || job.may_lose_shards, "%u shards were lost", report->lost_shards);
  bool is_settled = report->lost_shards || is_balanced(report);
  pslite_free_report(report);
  return is_settled;
}

static void settle(void) {
  world_wait(NULL, faults.calm_at);
  int64_t deadline = world_now() + PATIENCE;
  for (int64_t pause = 50 * MILLISECOND; !has_settled(); pause *= 2) {
    CHECK(world_now() < deadline, "the job does not become balanced and fully replicated");
    world_sleep(clock_earlier(pause, 4 * SECOND));
  }
  EACH_NODE(node)
  node->may_drain = false;
  faults.is_at_risk = count_staying_servers() < 2;
}

/* ---- The faults ---- */

static void join_server(void) {
  if (count_alive(PSLITE_SERVER) == MAX_SERVERS)
    return;
  struct node *node = job_add_node(PSLITE_SERVER, true, 0);
  world_trace(1, "ADDS %s", node->process.name);
  totals.joins++;
}

static void note_refusal(void *context, const char *reason) {
  (void)context;
  world_trace(1, "is not drained: %s", reason);
}

static void *begin_drain(void *context) {
  struct node *node = context;
  if (node->node)
    (void)pslite_begin_drain(node->node, note_refusal, NULL);
  return NULL;
}

/* Either an operator asks for it, or the server itself does. */
static void drain_server(void) {
  struct node *node = pick(PSLITE_SERVER);
  if (!node || !node->node || node->drainer)
    return;
  /* The other server could die of an earlier fault just after it has become the only one. */
  if (count_staying_servers() == 2 && faults.is_at_risk && world_now() < faults.calm_at)
    return;
  node->may_drain = true;
  faults.is_at_risk |= count_staying_servers() < 2;
  world_trace(1, "DRAINS %s", node->process.name);
  await_effects(SECOND / 2);
  if (world_one_in(2))
    node->drainer = world_start_thread(&node->process, begin_drain, node);
  else if (pslite_request_drain(job_operator_options(), node->rank, 0.01) != PSLITE_OK)
    world_trace(1, "%s", pslite_last_error());
}

/* A server that pauses for about the peer timeout may or may not be given up. */
static void take_server_away(struct node *node) {
  int64_t time = PEER_TIMEOUT / 2 + (int64_t)world_random(2 * PEER_TIMEOUT);
  node->may_fail = faults.is_at_risk = job.may_lose_servers = true;
  totals.losses++;
  switch (world_random(6)) {
  case 0:
    freeze(node, time);
    break;
  case 1:
    cut_off(node, time);
    break;
  case 2: /* its host has crashed */
    cut_off(node, 2 * PEER_TIMEOUT);
    kill_node(node);
    return;
  default:
    kill_node(node);
    return;
  }
  await_effects(time + SECOND);
}

static bool await_replicas(void) {
  if (job.replicas > 1 && faults.is_at_risk)
    settle();
  return job.replicas > 1 && !faults.is_at_risk;
}

static void lose_server(void) {
  if (await_replicas())
    take_server_away(pick(PSLITE_SERVER));
}

/* Both still reach the scheduler, which may give up either. */
static void separate_servers(void) {
  struct node *one = await_replicas() ? pick(PSLITE_SERVER) : NULL, *other = pick(PSLITE_SERVER);
  if (!one || one == other)
    return;
  int64_t time = (int64_t)world_random(3 * PEER_TIMEOUT);
  world_trace(1, "SEPARATES %s and %s for %.3f s", one->process.name, other->process.name,
              (double)time / SECOND);
  network_cut(one->process.host, other->process.host, world_now() + time);
  if (world_one_in(2))
    network_cut(other->process.host, one->process.host, world_now() + time);
  one->may_fail = other->may_fail = faults.is_at_risk = job.may_lose_servers = true;
  await_effects(time + SECOND);
}

static bool is_any_exporting(void) {
  EACH_NODE(node)
  if (node->model && node_is_alive(node) && model_is_exporting(node->model))
    return true;
  return false;
}

/* Even without replicas, that loses nothing. */
static void kill_during_copy(void) {
  if (job.store != STORE_MODEL || job.replicas > 1 || count_alive(PSLITE_SERVER) == MAX_SERVERS)
    return;
  settle();
  join_server();
  for (int tries = 0; tries < 200; tries++) {
    world_sleep(world_random_time(4 * MILLISECOND));
    if (is_any_exporting()) {
      kill_node(&job.nodes[job.node_count - 1]);
      return;
    }
  }
}

static void restart_scheduler(void) {
  struct node *node = pick(PSLITE_SCHEDULER);
  int64_t delay = world_random_time(3 * SECOND);
  kill_node(node);
  job_add_node(PSLITE_SCHEDULER, false, delay);
  await_effects(delay + PEER_TIMEOUT);
  totals.restarts++;
}

static void pause_node(void) {
  struct node *node = pick(PSLITE_SCHEDULER | PSLITE_SERVER | PSLITE_WORKER);
  if (node->may_fail)
    return;
  int64_t time = world_random_time(SHORT_PAUSE);
  (world_one_in(2) ? freeze : cut_off)(node, time);
  world_sleep(2 * time);
}

/* A broken link fails a worker's requests, except for pushes and pulls in a job with replicas. */
static void reset_connections(void) {
  bool repeats = job.replicas > 1 && job.store != STORE_TABLE && !job.has_collectives;
  unsigned role = 1U << world_random(3);
  struct node *one = pick(role);
  struct node *other =
      pick(role == PSLITE_SCHEDULER ? PSLITE_SERVER | PSLITE_WORKER : PSLITE_SERVER);
  if (!other || !one || (role == PSLITE_WORKER && !repeats) ||
      (role == PSLITE_SERVER && job.replicas > 1 && faults.is_at_risk))
    return;
  world_trace(1, "RESETS connections between %s and %s", one->process.name, other->process.name);
  unsigned hosts[] = {one->process.host, other->process.host}, first = (unsigned)world_random(2);
  totals.resets += network_reset(hosts[first], hosts[!first]);
  faults.is_at_risk |= role == PSLITE_SERVER;
  await_effects(SECOND);
}

static void await_moment(void) {
  if (world_one_in(6))
    settle();
  for (uint64_t plans = world_random(8); plans; plans--)
    world_wait(&faults, world_now() + 100 * MILLISECOND);
  hurry();
  world_sleep(world_random_time(20 * MILLISECOND));
}

/* These kills do not wait for copies. A server that was still joining would replace a lost one. */
static void risk_shards(void) {
  EACH_NODE(node)
  while (node_is_alive(node) && !node->node)
    world_sleep(MILLISECOND);
  job.may_lose_shards = job.may_lose_servers = true;
  for (int kills = 0; kills < job.replicas && count_alive(PSLITE_SERVER); kills++) {
    kill_node(pick(PSLITE_SERVER));
    world_sleep(world_random_time(SECOND));
  }
}

void faults_run(void) {
  static void (*const kinds[])(void) = {
      join_server, join_server,       drain_server,     drain_server,     lose_server,
      lose_server, lose_server,       separate_servers, kill_during_copy, restart_scheduler,
      pause_node,  reset_connections, reset_connections};
  memset(&faults, 0, sizeof faults);
  faults.director = world_process();
  faults.is_at_risk = job.server_count < 2;
  for (uint64_t count = 1 + world_random(MAX_FAULTS); count; count--) {
    await_moment();
    kinds[world_random(COUNT_OF(kinds))]();
  }
  if (world_one_in(8))
    risk_shards();
  settle();
}
