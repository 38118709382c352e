#include "transport/pair.h"

#include "transport/memory_van.h"

#include <string.h>

#define TICK_TIME (50 * MILLISECOND)

struct pair pair;
const char *pair_settings[2];
bool pair_has_replicas;

static struct log *pair_log;
static struct vans *vans;
static _Thread_local int64_t frozen_time; /* 0 on the log's thread, which needs the real clock */

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names. */
int __real_clock_gettime(clockid_t clock, struct timespec *time);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time) {
  if (!frozen_time || clock != CLOCK_MONOTONIC)
    return __real_clock_gettime(clock, time);
  *time = clock_timespec(frozen_time);
  return 0;
}

pslite_status __wrap_driver_start_thread(struct driver *driver, const char *name,
                                         struct error *error);
pslite_status __wrap_driver_start_thread(struct driver *driver, const char *name,
                                         struct error *error) {
  (void)driver, (void)name, (void)error;
  return PSLITE_OK;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void ignore_log(void *context, pslite_log_level level, const char *message) {
  (void)context, (void)level, (void)message;
}

static void note_cut(pslite_node *node, const struct cut *cut) {
  (void)node;
  pair.cut_count++;
  pair.latest_cut = *cut;
  pair.latest_cut.reason = NULL;
}

static void note_epoch(pslite_node *node, uint64_t epoch) {
  (void)node;
  pair.reported_epoch = epoch;
}

static void on_change(void *end, const struct member *member, enum member_change change) {
  (void)member, (void)change;
  transport_read_cluster(*(struct transport **)end);
}

/* The settings are read only once, since that takes longer than the rest of a fuzzer's run. */
static const struct settings *settings_for(bool van_lends) {
  static struct settings both[2];
  const char *given[] = {"DMLC_ROLE=joint",
                         "DMLC_NUM_SERVER=2",
                         "DMLC_NUM_WORKER=2",
                         "DMLC_PS_ROOT_URI=127.0.0.1",
                         "DMLC_PS_ROOT_PORT=1",
                         "PSLITE_WINDOW=64K",
                         "PSLITE_PEER_TIMEOUT=4",
                         "PSLITE_HOLD_LIMIT=32M",
                         "PSLITE_POOL_SIZE=1M",
                         van_lends ? "PSLITE_VAN=lending" : "PSLITE_VAN=stream",
                         pair_settings[0],
                         pair_settings[1],
                         NULL};
  struct error error;
  if (!both[van_lends].roles || pair_settings[0])
    REQUIRE(settings_read(&both[van_lends], given, NULL, pair_log, &error) == PSLITE_OK);
  return &both[van_lends];
}

void pair_set_member(struct transport *end, unsigned role, int rank, uint32_t incarnation) {
  struct node_info node = {.roles = role,
                           .server_rank = rank,
                           .worker_rank = rank,
                           .incarnation = incarnation,
                           .joined_in = incarnation,
                           .threads = 1,
                           .host = "192.0.2.1",
                           .machine = "",
                           .addresses =
                               server_addresses(rank == 2 ? pair.second_server : pair.server)};
  struct error error;
  REQUIRE(cluster_set_node(end->config.cluster, &node, &error) == PSLITE_OK);
}

static void start_end(struct transport_config config, struct transport **end, int rank) {
  static const uint8_t secret[WIRE_SECRET_SIZE];
  static const struct hosts hosts;
  struct error error;
  struct cluster_observer observer = {on_change, end};
  REQUIRE(cluster_create(config.settings, &hosts, observer, &config.cluster, &error) == PSLITE_OK);
  REQUIRE((end == &pair.client ? client_create : server_create)(&config, end, &error) == PSLITE_OK);
  REQUIRE(cluster_grow(config.cluster, PSLITE_SERVER, rank + 1, &error) == PSLITE_OK);
  cluster_set_replicas(config.cluster, end == &pair.client && pair_has_replicas ? 2 : 1);
  for (unsigned role = PSLITE_SCHEDULER; role <= PSLITE_WORKER; role <<= 1)
    for (int other = 0; other < cluster_count(config.cluster, role); other++)
      pair_set_member(*end, role, other, 0);
  /* Server 1 does not listen, so the client must not dial it. */
  if (end == &pair.client)
    cluster_set_gone(config.cluster, PSLITE_SERVER, 1, 0, MEMBER_DEPARTED, "it is not there");
  REQUIRE(transport_start(*end, rank, 0, secret, &error) == PSLITE_OK);
}

void pair_start(bool van_lends, unsigned client_role) {
  static const struct hosts hosts;
  static struct wakeup wakeup;
  struct error error;
  pair = (struct pair){0};
  memory_van = (struct memory_van_faults){0};
  frozen_time = 1000 * SECOND;
  pair_log = log_create(ignore_log, NULL);
  log_set_level(pair_log, PSLITE_LOG_ERROR);
  const struct settings *settings = settings_for(van_lends);
  REQUIRE(memory_create(settings, pair_log, &pair.memory, &error) == PSLITE_OK);
  REQUIRE(vans_create(settings, &hosts, pair_log, pair.memory, &vans, &error) == PSLITE_OK);
  struct transport_config config = {.role = PSLITE_SERVER,
                                    .settings = settings,
                                    .log = pair_log,
                                    .memory = pair.memory,
                                    .vans = vans,
                                    .wakeup = &wakeup,
                                    .report_cut = note_cut,
                                    .report_epoch = note_epoch};
  start_end(config, &pair.server, 0);
  config.role = client_role;
  start_end(config, &pair.client, client_role == PSLITE_SERVER);
}

void pair_add_server(void) {
  struct error error;
  start_end(pair.server->config, &pair.second_server, 2);
  REQUIRE(cluster_grow(pair.client->config.cluster, PSLITE_SERVER, 3, &error) == PSLITE_OK);
  pair_set_member(pair.client, PSLITE_SERVER, 2, 0);
  transport_read_cluster(pair.client);
}

void pair_end(void) {
  struct transport *ends[] = {pair.client, pair.server, pair.second_server};
  size_t count = pair.second_server ? 3 : 2;
  memory_van = (struct memory_van_faults){0};
  for (size_t i = 0; i < count; i++)
    transport_close(ends[i]);
  pair_settle();
  for (size_t i = 0; i < count; i++) {
    struct cluster *cluster = ends[i]->config.cluster;
    REQUIRE(ends[i]->lanes[0]->state == LANE_CLOSED);
    transport_stop(ends[i]);
    transport_destroy(ends[i]);
    cluster_destroy(cluster);
  }
  vans_destroy(vans);
  memory_destroy(pair.memory);
  frozen_time = 0;
  log_destroy(pair_log);
}

void pair_serve(unsigned client_role, pslite_server_options options) {
  struct error error;
  struct transport *servers[] = {pair.server, pair.second_server};
  for (size_t i = 0; i < COUNT_OF(servers) && servers[i]; i++)
    REQUIRE(services_add(servers[i], client_role, &options, &(struct wire_type_name){"bytes"},
                         &error) == PSLITE_OK);
}

void pair_cancel(struct call *call) {
  struct loop *loop = &pair.client->lanes[0]->loop;
  loop_lock(loop);
  call_cancel(call);
  loop_unlock(loop);
}

static bool pass(struct transport *end) {
  struct loop *loop = &end->lanes[0]->loop;
  loop_lock(loop);
  loop->next_thorough_poll = 0;
  bool worked = loop_pass(loop);
  loop_unlock(loop);
  return worked;
}

bool pair_pass(bool at_server) {
  bool worked = pass(at_server ? pair.server : pair.client);
  return (at_server && pair.second_server && pass(pair.second_server)) || worked;
}

void pair_settle(void) {
  for (bool worked = true; worked;) {
    worked = pair_pass(false);
    worked |= pair_pass(true);
  }
}

void pair_skip(int64_t time) {
  frozen_time += time;
}

void pair_advance(int64_t time) {
  for (int64_t end = frozen_time + time; frozen_time < end;) {
    frozen_time = clock_earlier(frozen_time + TICK_TIME, end);
    transport_tick(pair.client);
    transport_tick(pair.server);
    if (pair.second_server)
      transport_tick(pair.second_server);
    pair_settle();
  }
}

void pair_advance_client(int64_t time) {
  for (int64_t end = frozen_time + time; frozen_time < end;) {
    frozen_time = clock_earlier(frozen_time + TICK_TIME, end);
    transport_tick(pair.client);
    while (pair_pass(false)) {
    }
  }
}
