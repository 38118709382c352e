/* What each node of a cluster does, through the public interface alone. */
#include "van/verbs/cluster.h"

#include "base/text.h"
#include "support/pattern.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define EVERY_ROLE (PSLITE_SCHEDULER | PSLITE_SERVER | PSLITE_WORKER)
#define MAX_BUFFERS (2 * CLUSTER_MAX_NODES)
#define SKEW 13 /* of an unaligned buffer */

struct run {
  const struct cluster_plan *plan;
  struct node_report *report;
  pthread_mutex_t log_lock;
  pslite_node *node;
  pslite_worker *worker;
  char *stored[CLUSTER_MAX_NODES]; /* a server's value for each worker */
  char *values, *out;              /* a worker's, for all servers */
  bool wrong;
  struct iovec mappings[MAX_BUFFERS];
  size_t mapping_count;
};

/* Returns from the function if the call fails. */
#define TRY(call)                                                                                  \
  do {                                                                                             \
    pslite_status tried = (call);                                                                  \
    if (tried != PSLITE_OK)                                                                        \
      return tried;                                                                                \
  } while (0)

static void keep_log(void *context, pslite_log_level level, const char *message) {
  struct run *run = context;
  (void)level;
  pthread_mutex_lock(&run->log_lock);
  text_append(run->report->log, sizeof run->report->log, "%s\n", message);
  pthread_mutex_unlock(&run->log_lock);
}

static pslite_status start(struct run *run, int port) {
  const struct cluster_plan *plan = run->plan;
  unsigned roles = run->report->roles;
  char made[5][64];
  snprintf(made[0], sizeof made[0], "DMLC_ROLE=%s",
           roles == (PSLITE_SERVER | PSLITE_WORKER) ? "joint" : role_name(roles));
  snprintf(made[1], sizeof made[1], "DMLC_NUM_SERVER=%d", plan->servers + plan->joints);
  snprintf(made[2], sizeof made[2], "DMLC_NUM_WORKER=%d", plan->workers + plan->joints);
  snprintf(made[3], sizeof made[3], "DMLC_PS_ROOT_PORT=%d", port);
  snprintf(made[4], sizeof made[4], "PSLITE_VAN=%s", plan->vans ? plan->vans : "rdma");
  const char *settings[] = {"DMLC_PS_ROOT_URI=127.0.0.1",
                            made[0],
                            made[1],
                            made[2],
                            made[3],
                            made[4],
                            plan->settings[0],
                            plan->settings[1],
                            plan->settings[2],
                            NULL};
  pslite_options options = {
      .struct_size = sizeof options, .settings = settings, .log = keep_log, .context = run};
  return pslite_start(&options, &run->node);
}

/* Overlapping ranges, none of which covers it all or begins on a page, and empty ones. */
static pslite_status register_awkwardly(struct run *run, char *buffer, size_t size) {
  TRY(pslite_register(run->node, buffer - SKEW, 0));
  TRY(pslite_register(run->node, buffer, 0));
  TRY(pslite_register(run->node, buffer, size / 3 * 2));
  return pslite_register(run->node, buffer + size / 3, size - size / 3);
}

static bool child_can_read_beside(const volatile char *buffer, size_t size) {
  pid_t child = fork();
  if (child == 0)
    _exit(buffer[-1] | buffer[size]);
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

static pslite_status make_buffer(struct run *run, size_t size, bool is_source, char **buffer) {
  enum buffers kind = run->plan->buffers;
  if (kind == BUFFERS_ALLOCATED) {
    TRY(pslite_alloc(run->node, size, (void **)buffer));
  } else {
    *buffer = mmap(NULL, size + SKEW, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    run->mappings[run->mapping_count++] = (struct iovec){*buffer, size + SKEW};
    *buffer += kind == BUFFERS_AWKWARD ? SKEW : 0;
  }
  if (is_source)
    pattern_fill(*buffer, size, (uint64_t)pslite_rank(run->node, PSLITE_WORKER) + 1);
  if (kind == BUFFERS_AWKWARD && is_source)
    mprotect(*buffer - SKEW, size + SKEW, PROT_READ);
  if (kind == BUFFERS_AWKWARD) {
    TRY(register_awkwardly(run, *buffer, size));
    run->wrong |= run->plan->forks && !child_can_read_beside(*buffer, size);
  }
  return kind == BUFFERS_REGISTERED ? pslite_register(run->node, *buffer, size) : PSLITE_OK;
}

/* ---- The server ---- */

static void *place(void *context, pslite_request *request) {
  const struct run *run = context;
  return run->stored[request->worker];
}

/* A worker waits for each pull before it pushes again, so the value can't change meanwhile. */
static void ignore_release(void *context) {
  (void)context;
}

static void handle(void *context, pslite_request *request) {
  const struct run *run = context;
  char *stored = run->stored[request->worker];
  if (request->values_size && request->values != stored)
    memcpy(stored, request->values, request->values_size);
  pslite_answer answer = {.struct_size = sizeof answer,
                          .values = stored,
                          .values_size = run->plan->value_size,
                          .released = ignore_release};
  pslite_reply(request, request->operation & PSLITE_PULL ? &answer : NULL);
}

static pslite_status serve(struct run *run) {
  for (int i = 0; i < pslite_count(run->node, PSLITE_WORKER); i++)
    TRY(make_buffer(run, run->plan->value_size, false, &run->stored[i]));
  pslite_server_options options = {.struct_size = sizeof options,
                                   .handle = handle,
                                   .place = run->plan->buffers == BUFFERS_HEAP ? NULL : place,
                                   .context = run};
  return pslite_serve(run->node, &options);
}

/* ---- The worker ---- */

static int place_at_key(void *context, uint64_t key, int server_count) {
  (void)context;
  return (int)(key % (uint64_t)server_count);
}

static size_t value_count(const struct run *run) {
  return run->plan->one_server_each ? 1 : (size_t)pslite_count(run->node, PSLITE_SERVER);
}

static size_t all_values_size(const struct run *run) {
  return run->plan->value_size * value_count(run);
}

static pslite_status open_worker(struct run *run) {
  TRY(make_buffer(run, all_values_size(run), true, &run->values));
  TRY(make_buffer(run, all_values_size(run), false, &run->out));
  pslite_worker_options options = {.struct_size = sizeof options, .placement = place_at_key};
  return pslite_worker_open(run->node, &options, &run->worker);
}

static pslite_status exchange(struct run *run) {
  static const uint64_t keys[] = {0, 1, 2, 3};
  size_t size = run->plan->value_size;
  memset(run->out, 0, all_values_size(run));
  int first = run->plan->one_server_each ? pslite_rank(run->node, PSLITE_WORKER) : 0;
  for (size_t i = 0; i < value_count(run); i++) {
    pslite_transfer push = {.struct_size = sizeof push, .keys = keys + first + i, .key_count = 1};
    pslite_transfer pull = push;
    push.values = run->values + i * size;
    push.values_size = size;
    pull.out = run->out + i * size;
    pull.out_size = size;
    TRY(pslite_push(run->worker, &push, NULL));
    TRY(pslite_pull(run->worker, &pull, NULL));
  }
  TRY(pslite_wait_all(run->worker, PSLITE_FOREVER));
  run->wrong |= memcmp(run->out, run->values, all_values_size(run)) != 0;
  return PSLITE_OK;
}

/* ---- Every node ---- */

/* Between two barriers, so that no request is under way anywhere. */
static pslite_status measure(struct run *run, pslite_stats *stats) {
  TRY(pslite_barrier(run->node, EVERY_ROLE));
  stats->struct_size = sizeof *stats;
  TRY(pslite_get_stats(run->node, stats));
  run->report->kernel_pinned = cluster_kernel_pinned();
  return pslite_barrier(run->node, EVERY_ROLE);
}

static pslite_status note_vans(struct run *run) {
  struct node_report *report = run->report;
  unsigned peers = report->roles & PSLITE_WORKER ? PSLITE_SERVER : PSLITE_WORKER;
  for (int rank = 0; rank < pslite_count(run->node, peers); rank++) {
    pslite_peer_info info = {.struct_size = sizeof info};
    TRY(pslite_get_peer(run->node, peers, rank, &info));
    const char *van = info.van ? info.van : "none";
    snprintf(report->van, sizeof report->van, "%s",
             rank == 0 || strcmp(report->van, van) == 0 ? van : "mixed");
  }
  for (int step = 0; step < CLUSTER_STEPS; step++)
    report->stepped[step] = pslite_get_step(run->node, (pslite_step)step) != NULL;
  return PSLITE_OK;
}

static pslite_status work(struct run *run) {
  struct node_report *report = run->report;
  TRY(measure(run, &report->started));
  if (report->roles & PSLITE_SERVER)
    TRY(serve(run));
  if (report->roles & PSLITE_WORKER)
    TRY(open_worker(run));
  for (unsigned round = 0; round <= run->plan->rounds; round++) {
    if (run->worker)
      TRY(exchange(run));
    if (round == 0 && run->plan->rounds > 0)
      TRY(measure(run, &report->warm));
  }
  report->verified = !run->wrong;
  TRY(note_vans(run));
  return measure(run, &report->after);
}

void cluster_run_node(const struct cluster *cluster, struct node_report *report) {
  struct run run = {
      .plan = &cluster->plan, .report = report, .log_lock = PTHREAD_MUTEX_INITIALIZER};
  report->status = start(&run, cluster->port);
  if (report->status == PSLITE_OK)
    report->status = work(&run);
  if (report->status == PSLITE_OK) {
    report->status = pslite_finish(run.node);
    run.node = NULL;
  }
  if (report->status != PSLITE_OK)
    snprintf(report->error, sizeof report->error, "%s", pslite_last_error());
  if (run.node)
    pslite_leave(run.node, report->error);
  for (size_t i = 0; i < run.mapping_count; i++)
    munmap(run.mappings[i].iov_base, run.mappings[i].iov_len);
  /* Wrong bytes are never excused by a later failure. */
  if (run.wrong) {
    report->status = PSLITE_OK;
    report->verified = false;
  }
}
