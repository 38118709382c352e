#include "control/scripted_job.h"

#include "base/text.h"
#include "control/query.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

struct scripted_job scripted;
static struct error error;

/* ---- Connections ---- */

static void send_packet(struct connection *connection, struct packet *packet) {
  if (connection->state == CONNECTION_QUERYING)
    assert_int_equal(query_read_report(packet->bytes, packet->size, "", &scripted.report, &error),
                     PSLITE_OK);
  else
    list_append(&CONTAINER_OF(connection, struct scripted_node, connection)->inbox,
                &codec_share(packet)->link);
}

static void set_member(struct connection *connection, bool is_member) {
  assert_int_equal(connection_may_last(connection), is_member);
}

static void disconnect(struct connection *connection) {
  fail_msg("the scheduler has closed a connection in state %d", connection->state);
}

static const struct connection_operations operations = {send_packet, set_member, disconnect};

static void connect_node(struct scripted_node *node) {
  node->connection =
      (struct connection){.operations = &operations, .is_local = node == scripted.own};
  node->is_connected = true;
  client_on_connected(&node->client, 1);
}

/* Returns whether anything has happened. */
static bool run_node(struct scripted_node *node) {
  struct list outbox;
  if (client_take_outbox(&node->client, &outbox) == CLIENT_REPLACING)
    client_set_phase(&node->client, CLIENT_RUNNING);
  bool is_busy = !list_empty(&outbox) || !list_empty(&node->inbox);
  for (struct packet *packet; (packet = codec_pop(&outbox)); codec_free(packet))
    scheduler_receive(scripted.scheduler, &node->connection, packet->bytes, packet->size);
  for (struct packet *packet; (packet = codec_pop(&node->inbox)); codec_free(packet))
    client_on_message(&node->client, packet->bytes, packet->size);
  assert_int_not_equal(node->client.outcome.status, PSLITE_PROTOCOL);
  if (!node->withholds_epoch && node->settings.roles == PSLITE_WORKER)
    shards_report_epoch(&node->client, cluster_shard_map(node->cluster)->epoch);
  return is_busy || !list_empty(&node->client.outbox);
}

static bool is_running(const struct scripted_node *node) {
  return node->is_connected && !node->is_frozen;
}

void scripted_settle(void) {
  int turns = 0;
  for (bool is_busy = true; is_busy; assert_in_range(turns++, 0, 200)) {
    is_busy = false;
    for (size_t i = 0; i < scripted.node_count; i++)
      is_busy |= is_running(scripted.nodes[i]) && run_node(scripted.nodes[i]);
  }
}

void scripted_wait(int64_t duration) {
  for (int64_t end = scripted.now + duration; scripted.now < end; scripted_settle()) {
    scripted.now += LONGEST_TICK;
    scheduler_tick(scripted.scheduler, scripted.now, scripted.now);
    for (size_t i = 0; i < scripted.node_count; i++)
      if (is_running(scripted.nodes[i]))
        client_on_tick(&scripted.nodes[i]->client, scripted.now, scripted.now);
  }
}

/* ---- Events ---- */

static void report(struct scripted_node *server, enum shard_report_kind kind, uint32_t follower,
                   const char *text) {
  shards_report(&server->client,
                &(struct shard_report){kind, server->plan->version, follower, text});
}

static void on_plan(void *context, struct shard_plan *plan) {
  struct scripted_node *node = context;
  free(node->plan);
  node->plan = plan;
  bool must_copy = false;
  for (uint32_t shard = 0; shard < plan->map->shard_count; shard++) {
    for (size_t i = 0; i < MAX_FOLLOWERS; i++) {
      const struct follower *follower = &plan->followers[shard][i];
      must_copy |= (int)plan->map->servers[shard] == node->job->self.server_rank &&
                   follower->server != NO_SERVER && !follower->is_complete;
    }
  }
  if (must_copy && !node->withholds_copies)
    report(node, REPORT_COPIED, NO_SERVER, "");
  if (plan->is_sealed && !node->withholds_seal)
    report(node, REPORT_SEALED, NO_SERVER, "");
}

static void on_resumed(void *context) {
  ((struct scripted_node *)context)->resumptions++;
}

static pslite_status on_counted(void *context, int server_count, int worker_count, bool encrypt,
                                struct error *failure) {
  struct scripted_node *node = context;
  node->settings.server_count = server_count;
  node->settings.worker_count = worker_count;
  node->settings.encrypt = encrypt;
  return cluster_set_counts(node->cluster, server_count, worker_count, failure);
}

static void on_change(void *context, const struct member *member, enum member_change change) {
  ((struct scripted_node *)context)->losses +=
      change == CHANGE_LOST && member->role != PSLITE_GUEST;
}

static void on_drain_refused(void *context, const char *reason) {
  text_append(((struct scripted_node *)context)->drain_refusal, ERROR_CAPACITY, "%s", reason);
}

static const struct control_events events = {
    .plan = on_plan, .resumed = on_resumed, .counted = on_counted};

/* ---- Nodes ---- */

struct scripted_node *scripted_make(unsigned roles) {
  assert_in_range(scripted.node_count, 0, COUNT_OF(scripted.nodes) - 1);
  struct scripted_node *node = calloc(1, sizeof *node);
  assert_non_null(node);
  scripted.nodes[scripted.node_count++] = node;
  node->settings = scripted.settings;
  node->settings.roles = roles;
  text_append(node->hosts.advertised, HOST_CAPACITY, "192.0.2.%zu", scripted.node_count);
  list_init(&node->inbox);
  return node;
}

struct scripted_node *scripted_join(struct scripted_node *node) {
  if (settings_lack_counts(&node->settings))
    node->settings.server_count = node->settings.worker_count = 0;
  assert_false(cluster_create(&node->settings, &node->hosts,
                              (struct cluster_observer){on_change, node}, &node->cluster, &error));
  const struct control_config config = {.settings = &node->settings,
                                        .hosts = &node->hosts,
                                        .log = scripted.log,
                                        .cluster = node->cluster,
                                        .events = &events,
                                        .context = node};
  assert_false(client_init(&node->client, &config, &error));
  assert_false(client_prepare_join(&node->client, "", NULL, &error));
  node->client.job_result = &node->job;
  node->client.deadline = node->client.notice_at = NEVER;
  node->client.awake_time = scripted.now;
  client_set_phase(&node->client, CLIENT_JOINING);
  connect_node(node);
  scripted_settle();
  return node;
}

struct scripted_node *scripted_add_server(void) {
  struct scripted_node *node = scripted_make(PSLITE_SERVER);
  node->settings.joins = true;
  return scripted_join(node);
}

static void start_scheduler(void) {
  scripted.own = scripted_make(PSLITE_SCHEDULER);
  assert_false(scheduler_create(&scripted.settings, &scripted.own->hosts, scripted.log,
                                scripted.now, &scripted.scheduler, &error));
  scheduler_tick(scripted.scheduler, scripted.now, scripted.now);
  scripted_join(scripted.own);
}

static void send_ready(struct scripted_node *node) {
  Ctl__Empty ready = CTL__EMPTY__INIT;
  assert_true(client_try_send(&node->client, TO_SCHEDULER(READY, ready, &ready)));
}

void scripted_start(int server_count, int replicas) {
  assert_true(sodium_init() >= 0);
  scripted.settings = (struct settings){.server_count = server_count,
                                        .worker_count = COUNT_OF(scripted.workers),
                                        .rank = -1,
                                        .replicas = replicas,
                                        .threads = 1,
                                        .max_guests = 4,
                                        .job_id = "scripted",
                                        .peer_timeout = SCRIPTED_PEER_TIMEOUT,
                                        .rejoin_timeout = 3 * SCRIPTED_PEER_TIMEOUT};
  scripted.log = log_create(NULL, NULL);
  log_set_level(scripted.log, PSLITE_LOG_ERROR);
  start_scheduler();
  for (int rank = 0; rank < server_count; rank++)
    scripted.servers[rank] = scripted_join(scripted_make(PSLITE_SERVER));
  for (size_t rank = 0; rank < COUNT_OF(scripted.workers); rank++)
    scripted.workers[rank] = scripted_join(scripted_make(PSLITE_WORKER));
  for (size_t i = 0; i < scripted.node_count; i++)
    send_ready(scripted.nodes[i]);
  scripted_settle();
  assert_int_equal(scripted.workers[1]->client.phase, CLIENT_RUNNING);
}

int scripted_end(void **state) {
  (void)state;
  scheduler_destroy(scripted.scheduler);
  for (size_t i = 0; i < scripted.node_count; i++) {
    struct scripted_node *node = scripted.nodes[i];
    codec_free_all(&node->inbox);
    client_destroy(&node->client);
    cluster_destroy(node->cluster);
    free(node->plan);
    free(node);
  }
  query_free_report(scripted.report);
  log_destroy(scripted.log);
  scripted = (struct scripted_job){0};
  return 0;
}

void scripted_kill(struct scripted_node *node) {
  node->is_connected = false;
  node->is_dead = true;
  scheduler_closed(scripted.scheduler, &node->connection);
  scripted_settle();
}

void scripted_restart_scheduler(void) {
  scheduler_destroy(scripted.scheduler);
  scripted.own->is_dead = true;
  for (size_t i = 0; i < scripted.node_count; i++) {
    struct scripted_node *node = scripted.nodes[i];
    codec_free_all(&node->inbox);
    node->is_connected = node->is_frozen = false;
    if (!node->is_dead)
      client_on_closed(&node->client);
  }
  start_scheduler();
  for (size_t i = 0; i < scripted.node_count; i++)
    if (!scripted.nodes[i]->is_dead && client_wants_session(&scripted.nodes[i]->client) &&
        scripted.nodes[i] != scripted.own)
      connect_node(scripted.nodes[i]);
  scripted_settle();
  scripted_wait(SECOND);
}

/* ---- What nodes say ---- */

void scripted_report(struct scripted_node *server, enum shard_report_kind kind, uint32_t follower,
                     const char *text) {
  report(server, kind, follower, text);
  scripted_settle();
}

void scripted_drain(struct scripted_node *server) {
  shards_begin_own_drain(&server->client, (struct drain_listener){on_drain_refused, server});
  scripted_settle();
}

void scripted_cut(struct scripted_node *reporter, unsigned role, int rank) {
  Ctl__Cut cut = CTL__CUT__INIT;
  cut.role = role;
  cut.rank = rank;
  cut.text = (char *)"the link broke";
  cluster_set_gone(reporter->cluster, role, rank, 0, MEMBER_LOST, cut.text);
  cut.awaits_verdict = cluster_member(reporter->cluster, role, rank).awaits_verdict;
  client_notify(&reporter->client, TO_SCHEDULER(CUT, cut, &cut));
  scripted_settle();
}

const char *scripted_declare(struct scripted_node *worker, uint32_t app, const char *placement) {
  struct client_question *question = &worker->client.declaration;
  Ctl__Declaration message = CTL__DECLARATION__INIT;
  message.app = app;
  message.placement = (char *)placement;
  worker->client.placement = placement;
  failure_clear(&question->failure);
  assert_false(client_ask(&worker->client, question,
                          TO_SCHEDULER(DECLARATION, declaration, &message), &error));
  scripted_settle();
  assert_int_equal(question->state, QUESTION_ANSWERED);
  return question->failure.message;
}

const pslite_job_report *scripted_status(void) {
  query_free_report(scripted.report);
  scripted.report = NULL;
  struct connection connection = {.operations = &operations};
  Ctl__Query query = CTL__QUERY__INIT;
  query.magic = CONTROL_MAGIC;
  struct packet *packet = codec_encode(TO_SCHEDULER(QUERY, query, &query));
  scheduler_receive(scripted.scheduler, &connection, packet->bytes, packet->size);
  codec_free(packet);
  for (scripted_settle(); !scripted.report;)
    scripted_wait(LONGEST_TICK);
  return scripted.report;
}
