#include "simulation/large_job.h"

#include "base/text.h"
#include "control/client/shards.h"
#include "control/scheduler/scheduler.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define TICK (50 * MILLISECOND)
#define DRAINED_RANK 1
#define KILLED_RANK 3

struct real_node {
  struct settings settings;
  struct hosts hosts;
  struct cluster *cluster;
  struct client client;
  const struct control_job *job;
  struct shard_plan *plan;
  bool is_ready, has_new_plan;
};

struct node {
  struct connection connection;
  struct list inbox;
  bool is_alive, must_close;
  struct real_node *real; /* NULL for a stand-in */
  int rank;               /* of a stand-in */
};

static struct {
  int server_count, worker_count;
  /* The scheduler, the servers, the workers, and then the server that joins. */
  struct node *nodes;
  int node_count, live_servers;
  struct log *log;
  struct scheduler *scheduler;
  int64_t now;
  struct scheduler_work work;
} job;

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name being declared
#define EACH_LIVE_NODE(name)                                                                       \
  for (struct node *name = job.nodes; (name) < job.nodes + job.node_count; (name)++)               \
    if ((name)->is_alive)
// NOLINTEND(bugprone-macro-parentheses)

/* ---- The scheduler's side ---- */

static int64_t cpu_time(void) {
  struct timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * SECOND + time.tv_nsec;
}

#define TIMED(call) (job.work.cpu_time -= cpu_time(), (call), job.work.cpu_time += cpu_time())

static void count_message(const struct packet *packet) {
  job.work.messages++;
  job.work.bytes += packet->size;
  job.work.longest = max_size(job.work.longest, packet->size);
}

static void send_to_node(struct connection *connection, struct packet *packet) {
  count_message(packet);
  list_append(&CONTAINER_OF(connection, struct node, connection)->inbox,
              &codec_share(packet)->link);
}

static void set_member(struct connection *connection, bool is_member) {
  (void)connection, (void)is_member;
}

static void disconnect(struct connection *connection) {
  CONTAINER_OF(connection, struct node, connection)->must_close = true;
}

static void connect_node(struct node *node) {
  static const struct connection_operations operations = {send_to_node, set_member, disconnect};
  node->connection = (struct connection){.operations = &operations, .is_local = node == job.nodes};
  node->is_alive = true;
  node->must_close = false;
  list_init(&node->inbox);
  if (node->real)
    client_on_connected(&node->real->client, 1);
}

static void send_to_scheduler(struct node *node, struct packet *packet) {
  count_message(packet);
  TIMED(scheduler_receive(job.scheduler, &node->connection, packet->bytes, packet->size));
  codec_free(packet);
}

/* ---- The stand-ins, which copy the first real worker's Join ---- */

static struct real_node *first_worker(void) {
  return job.nodes[1 + job.server_count].real;
}

static struct packet *encode_join(const struct node *node) {
  struct decoding decoding;
  const struct packet *model = first_worker()->client.join;
  Ctl__Join join = *codec_read_to_scheduler(&decoding, model->bytes, model->size)->join;
  char host[HOST_CAPACITY] = "";
  text_append(host, sizeof host, "2001:db8::1:%x", (unsigned)node->rank);
  join.rank = node->rank;
  join.host = host;
  struct packet *packet = codec_encode(TO_SCHEDULER(JOIN, join, &join));
  codec_release(&decoding);
  return packet;
}

static void send_ready(struct node *node) {
  Ctl__Empty ready = CTL__EMPTY__INIT;
  send_to_scheduler(node, codec_encode(TO_SCHEDULER(READY, ready, &ready)));
}

/* It claims the oldest view of the members, so the scheduler does not ask for that. */
static void rejoin(struct node *node) {
  struct client *model = &first_worker()->client;
  struct packet *join = encode_join(node);
  Ctl__Rejoin message = CTL__REJOIN__INIT;
  message.join = (ProtobufCBinaryData){join->size, join->bytes};
  message.secret = (ProtobufCBinaryData){sizeof model->job.secret, model->job.secret};
  message.server_rank = -1;
  message.worker_rank = node->rank;
  message.n_passes = ROLE_SETS;
  message.passes = model->passes;
  send_to_scheduler(node, codec_encode(TO_SCHEDULER(REJOIN, rejoin, &message)));
  codec_free(join);
  send_ready(node);
}

/* Reading each roster would take most of the test's time, so this goes by the message's tag. */
static void answer(struct node *node, const struct packet *packet) {
  unsigned kind = ((packet->bytes[0] & 0x7fU) | (unsigned)packet->bytes[1] << 7) >> 3;
  assert_int_not_equal(kind, CTL__TO_NODE__KIND_DISMISSAL);
  if (kind == CTL__TO_NODE__KIND_ROSTER && first_worker()->client.phase != CLIENT_RUNNING)
    send_ready(node);
  if (kind != CTL__TO_NODE__KIND_MAP && kind != CTL__TO_NODE__KIND_PING)
    return;
  struct decoding decoding;
  const Ctl__ToNode *message = codec_read_to_node(&decoding, packet->bytes, packet->size);
  if (kind == CTL__TO_NODE__KIND_MAP)
    send_to_scheduler(node,
                      codec_encode(TO_SCHEDULER(ROUTED_EPOCH, routed_epoch, message->map->epoch)));
  else if (message->ping->number)
    send_to_scheduler(node, codec_encode(TO_SCHEDULER(PING, ping, message->ping)));
  codec_release(&decoding);
}

/* ---- The real nodes ---- */

static void take_plan(void *context, struct shard_plan *plan) {
  struct real_node *real = context;
  free(real->plan);
  real->plan = plan;
  real->has_new_plan = true;
}

static void carry_out_plan(struct real_node *real) {
  const struct shard_plan *plan = real->plan;
  bool has_copied = false;
  for (uint32_t shard = 0; shard < plan->map->shard_count; shard++)
    if (plan->map->servers[shard] == (uint32_t)real->job->self.server_rank)
      for (const struct follower *follower = plan->followers[shard];
           follower < plan->followers[shard] + MAX_FOLLOWERS; follower++)
        has_copied |= follower->server != NO_SERVER && !follower->is_complete;
  if (has_copied || plan->is_sealed)
    shards_report(&real->client,
                  &(struct shard_report){plan->is_sealed ? REPORT_SEALED : REPORT_COPIED,
                                         plan->version, NO_SERVER, ""});
  real->has_new_plan = false;
}

static void run_program(struct real_node *real) {
  struct client *client = &real->client;
  Ctl__Empty ready = CTL__EMPTY__INIT;
  pthread_mutex_lock(&client->lock);
  if (client->phase == CLIENT_LINKING && !real->is_ready)
    real->is_ready = client_try_send(client, TO_SCHEDULER(READY, ready, &ready));
  else if (client->phase == CLIENT_REPLACING)
    client_set_phase(client, CLIENT_RUNNING);
  if (client->phase == CLIENT_RUNNING && real->has_new_plan)
    carry_out_plan(real);
  if (client->phase == CLIENT_RUNNING && real->settings.roles == PSLITE_WORKER)
    shards_report_epoch(client, cluster_shard_map(real->cluster)->epoch);
  pthread_mutex_unlock(&client->lock);
}

static void launch(struct node *node, unsigned role, int rank) {
  static const struct control_events events = {.plan = take_plan};
  struct real_node *real = node->real = calloc(1, sizeof *real);
  real->settings = (struct settings){.roles = role,
                                     .rank = rank,
                                     .server_count = job.server_count,
                                     .worker_count = job.worker_count,
                                     .replicas = 2,
                                     .joins = role == PSLITE_SERVER && rank < 0,
                                     .threads = 1,
                                     .job_id = "large",
                                     .peer_timeout = 3600 * SECOND,
                                     .rejoin_timeout = 7200 * SECOND};
  text_append(real->hosts.advertised, HOST_CAPACITY, "2001:db8::%x", (unsigned)(node - job.nodes));
  char addresses[2 * HOST_CAPACITY] = "";
  if (role == PSLITE_SERVER)
    text_append(addresses, sizeof addresses, "1\ntcp 0 [%s]:40000\n", real->hosts.advertised);
  struct error error = {0};
  assert_false(cluster_create(&real->settings, &real->hosts, (struct cluster_observer){0},
                              &real->cluster, &error));
  struct control_config config = {&real->settings, &real->hosts, job.log, real->cluster,
                                  &events,         real,         NEVER,   false};
  assert_false(client_init(&real->client, &config, &error));
  assert_false(client_prepare_join(&real->client, addresses, NULL, &error));
  real->client.job_result = &real->job;
  real->client.deadline = real->client.notice_at = NEVER;
  client_set_phase(&real->client, CLIENT_JOINING);
  if (role == PSLITE_SCHEDULER)
    assert_false(
        scheduler_create(&real->settings, &real->hosts, job.log, job.now, &job.scheduler, &error));
  job.live_servers += role == PSLITE_SERVER;
  connect_node(node);
}

static void remove_node(struct node *node) {
  struct real_node *real = node->real;
  if (job.scheduler)
    TIMED(scheduler_closed(job.scheduler, &node->connection));
  node->is_alive = false;
  codec_free_all(&node->inbox);
  if (!real)
    return;
  job.live_servers -= real->settings.roles == PSLITE_SERVER;
  client_destroy(&real->client);
  cluster_destroy(real->cluster);
  free(real->plan);
  free(real);
}

/* ---- Steps ---- */

/* Returns whether there were any. Only a server that has been drained may end. */
static bool move_messages(struct node *node) {
  struct real_node *real = node->real;
  bool has_moved = !list_empty(&node->inbox);
  for (struct packet *packet; (packet = codec_pop(&node->inbox)); codec_free(packet))
    if (real)
      assert_true(client_on_message(&real->client, packet->bytes, packet->size));
    else
      answer(node, packet);
  if (!real)
    return has_moved;
  run_program(real);
  struct list outbox;
  enum client_phase phase = client_take_outbox(&real->client, &outbox);
  has_moved |= !list_empty(&outbox);
  for (struct packet *packet; (packet = codec_pop(&outbox));)
    send_to_scheduler(node, packet);
  if (real->client.own_drain == DRAIN_COMPLETE)
    remove_node(node);
  else if (phase > CLIENT_RUNNING || node->must_close)
    fail_msg("a node has ended: %s", failure_message(&real->client.outcome));
  return has_moved;
}

static void check_shards(const struct real_node *real, const struct shard_map *wanted) {
  const struct shard_map *map = cluster_shard_map(real->cluster);
  assert_int_equal(real->client.phase, CLIENT_RUNNING);
  assert_int_equal(real->client.contact, CONTACT_ATTACHED);
  assert_int_equal(map->epoch, wanted->epoch);
  assert_true(memcmp(map->servers, wanted->servers, map->shard_count * sizeof *map->servers) == 0);
  if (real->settings.roles != PSLITE_SERVER)
    return;
  uint32_t rank = (uint32_t)real->job->self.server_rank;
  uint32_t share = map->shard_count / (uint32_t)job.live_servers;
  assert_in_range(map->ranks[rank].shard_count, share, share + 1);
  assert_false(real->plan->is_sealed);
  for (uint32_t shard = 0; shard < map->shard_count; shard++) {
    if (map->servers[shard] != rank)
      continue;
    const struct follower *both = real->plan->followers[shard];
    const struct follower *replica = &both[both[0].server == NO_SERVER];
    assert_true(both[0].server == NO_SERVER || both[1].server == NO_SERVER);
    assert_true(replica->is_complete && replica->server != rank);
    assert_int_equal(cluster_member(real->cluster, PSLITE_SERVER, (int)replica->server).state,
                     MEMBER_ALIVE);
  }
}

static struct scheduler_work end_step(void) {
  for (int quiet_ticks = 0; quiet_ticks < 10; quiet_ticks++) {
    for (bool has_moved = true; has_moved;) {
      has_moved = false;
      EACH_LIVE_NODE(node) has_moved |= move_messages(node);
      quiet_ticks = has_moved ? 0 : quiet_ticks;
    }
    job.now += TICK;
    TIMED(scheduler_tick(job.scheduler, job.now, job.now));
  }
  const struct shard_map *map = cluster_shard_map(job.nodes[0].real->cluster);
  assert_int_equal(map->owner_count, job.live_servers);
  EACH_LIVE_NODE(node) {
    if (node->real)
      check_shards(node->real, map);
  }
  struct scheduler_work work = job.work;
  job.work = (struct scheduler_work){0};
  return work;
}

static void discard_log(void *context, pslite_log_level level, const char *message) {
  (void)context, (void)level, (void)message;
}

struct scheduler_work large_job_start(int server_count, int worker_count) {
  memset(&job, 0, sizeof job);
  job.server_count = server_count;
  job.worker_count = worker_count;
  job.node_count = server_count + worker_count + 2;
  job.nodes = calloc((size_t)job.node_count, sizeof *job.nodes);
  job.log = log_create(discard_log, NULL);
  log_set_level(job.log, PSLITE_LOG_ERROR);
  launch(job.nodes, PSLITE_SCHEDULER, -1);
  move_messages(job.nodes);
  for (int rank = 0; rank < server_count; rank++)
    launch(&job.nodes[1 + rank], PSLITE_SERVER, rank);
  for (int rank = 0; rank < worker_count; rank++) {
    struct node *node = &job.nodes[1 + server_count + rank];
    node->rank = rank;
    if (rank < REAL_WORKERS) {
      launch(node, PSLITE_WORKER, rank);
    } else {
      connect_node(node);
      send_to_scheduler(node, encode_join(node));
    }
  }
  return end_step();
}

struct scheduler_work large_job_add_server(void) {
  launch(&job.nodes[job.node_count - 1], PSLITE_SERVER, -1);
  return end_step();
}

struct scheduler_work large_job_drain_server(void) {
  struct node *node = &job.nodes[1 + DRAINED_RANK];
  pthread_mutex_lock(&node->real->client.lock);
  shards_begin_own_drain(&node->real->client, (struct drain_listener){0});
  pthread_mutex_unlock(&node->real->client.lock);
  struct scheduler_work work = end_step();
  assert_false(node->is_alive);
  return work;
}

struct scheduler_work large_job_kill_server(void) {
  remove_node(&job.nodes[1 + KILLED_RANK]);
  return end_step();
}

static void kill_scheduler(void) {
  scheduler_destroy(job.scheduler);
  job.scheduler = NULL;
  remove_node(job.nodes);
}

struct scheduler_work large_job_restart_scheduler(void) {
  kill_scheduler();
  launch(job.nodes, PSLITE_SCHEDULER, -1);
  move_messages(job.nodes);
  EACH_LIVE_NODE(node) {
    if (node == job.nodes)
      continue;
    if (node->real)
      client_on_closed(&node->real->client);
    connect_node(node);
    if (!node->real)
      rejoin(node);
  }
  return end_step();
}

void large_job_end(void) {
  kill_scheduler();
  EACH_LIVE_NODE(node) remove_node(node);
  log_destroy(job.log);
  free(job.nodes);
}
