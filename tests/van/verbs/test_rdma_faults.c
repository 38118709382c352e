/* Fails each verbs and rdmacm call that a job makes, in turn: test_rdma_faults [--full] [CALL].
 * Every job must work, or end in an error that names the call, and leak nothing. Needs a device.
 *
 * Each call fails in one job. --full fails it on each side, at each of its first uses and some
 * later ones, once and for good, with and without another van to take. */
#include "van/verbs/cluster.h"

#include <stdio.h>
#include <string.h>

#define AT_ONCE 3 /* jobs, since they mostly wait */
#define EVERY_USE_UP_TO 4

struct sweep {
  struct cluster *running[AT_ONCE];
  unsigned started, worked, refused, wrong, missed;
};

static const struct cluster_plan healthy = {.servers = 1,
                                            .workers = 1,
                                            .memlock = MIB,
                                            .value_size = 100 * KIB,
                                            .rounds = 1,
                                            .buffers = BUFFERS_REGISTERED,
                                            .settings = {"PSLITE_RDMA_TRAFFIC_CLASS=0",
                                                         "PSLITE_START_TIMEOUT=120",
                                                         "PSLITE_PEER_TIMEOUT=15"},
                                            .device = {.profile = &mlx5_profile}};

static bool anyone_names(const struct cluster *job, const char *call) {
  for (int i = 0; i < job->node_count; i++)
    if (strstr(job->nodes[i].error, call) || strstr(job->nodes[i].log, call))
      return true;
  return false;
}

static void conclude(struct sweep *sweep, struct cluster *job) {
  const struct mock_options *fault = &job->plan.device;
  const char *call = mock_call_name(fault->failing);
  bool on_server = job->plan.device_roles == PSLITE_SERVER;
  const char *trouble = cluster_wait(job);
  bool worked = cluster_succeeded(job);
  bool reached = job->nodes[on_server ? 1 : 2].calls[fault->failing] >= fault->occurrence;
  if (!trouble && !worked && !anyone_names(job, call))
    trouble = "no message names the call";
  if (!trouble && !reached && fault->occurrence == 1)
    trouble = "the call was never made";
  printf("%s %u%s on the %s, PSLITE_VAN=%s: %s%s\n", call, fault->occurrence,
         fault->lasting ? " and later" : "", on_server ? "server" : "worker", job->plan.vans,
         trouble ? "FAILED: " : "",
         trouble    ? trouble
         : !reached ? "not reached this time"
         : worked   ? "works"
                    : "a clear error");
  if (trouble)
    cluster_print(job);
  ++*(trouble    ? &sweep->wrong
      : !reached ? &sweep->missed
      : worked   ? &sweep->worked
                 : &sweep->refused);
  cluster_free(job);
}

static void inject(struct sweep *sweep, unsigned role, struct mock_options fault,
                   const char *vans) {
  struct cluster **place = &sweep->running[sweep->started++ % AT_ONCE];
  if (*place)
    conclude(sweep, *place);
  struct cluster_plan plan = healthy;
  plan.vans = vans;
  plan.device_roles = role;
  plan.device = fault;
  plan.device.profile = healthy.device.profile;
  *place = cluster_start(&plan);
}

static void sweep_fully(struct sweep *sweep, unsigned role, enum call call, unsigned uses) {
  for (unsigned use = 1; use <= uses;
       use = use < EVERY_USE_UP_TO || uses <= 8 ? use + 1 : use * 4) {
    inject(sweep, role, (struct mock_options){.failing = call, .occurrence = use}, "rdma");
    inject(sweep, role, (struct mock_options){.failing = call, .occurrence = use, .lasting = true},
           use == 1 ? "rdma,tcp" : "rdma");
  }
}

int main(int count, char **arguments) {
  bool full = count > 1 && strcmp(arguments[1], "--full") == 0;
  const char *only = count > 1 + full ? arguments[1 + full] : NULL;
  setvbuf(stdout, NULL, _IOLBF, 0);
  struct cluster_plan patient = healthy;
  patient.settings[1] = NULL;
  struct cluster *clean = cluster_start(&patient);
  if (cluster_wait(clean) || !cluster_succeeded(clean)) {
    cluster_print(clean);
    return 1;
  }
  struct sweep sweep = {0};
  for (enum call call = NO_CALL + 1; call < CALL_COUNT; call++) {
    unsigned by_server = clean->nodes[1].calls[call];
    unsigned by_worker = clean->nodes[2].calls[call];
    if (only && strcmp(only, mock_call_name(call)) != 0)
      continue;
    if (full) {
      sweep_fully(&sweep, PSLITE_SERVER, call, by_server);
      sweep_fully(&sweep, PSLITE_WORKER, call, by_worker);
    } else if (by_server || by_worker) {
      bool on_server = !by_worker || (by_server && call % 2);
      unsigned uses = on_server ? by_server : by_worker;
      struct mock_options fault = {
          .failing = call, .occurrence = (unsigned)min_size(uses, 2), .lasting = true};
      inject(&sweep, on_server ? PSLITE_SERVER : PSLITE_WORKER, fault, "rdma");
    }
  }
  for (unsigned i = 0; i < AT_ONCE; i++)
    if (sweep.running[(sweep.started + i) % AT_ONCE])
      conclude(&sweep, sweep.running[(sweep.started + i) % AT_ONCE]);
  cluster_free(clean);
  printf("%u faults: %u jobs worked, %u gave a clear error, %u never met theirs, %u FAILED\n",
         sweep.started, sweep.worked, sweep.refused, sweep.missed, sweep.wrong);
  return sweep.wrong > 0 || sweep.started == 0;
}
