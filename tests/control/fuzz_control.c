/* The input is a script for a small job: raw and well-formed messages to the scheduler, closed
 * connections and ticks. The scheduler's answers go to real clients, which get raw bytes too. A
 * client must accept everything that the scheduler alone has told it. */
#include "base/text.h"
#include "control/client/client.h"
#include "control/query.h"
#include "control/scheduler/scheduler.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

enum { SERVERS = 2, WORKERS = 2, PEERS = 8 };

enum step {
  STEP_RAW_TO_SCHEDULER,
  STEP_RAW_TO_NODE,
  STEP_JOIN,
  STEP_START_JOB,
  STEP_READY,
  STEP_BARRIER,
  STEP_COMMAND,
  STEP_REPLY,
  STEP_FINISH,
  STEP_DECLARE,
  STEP_CUT,
  STEP_LEAVE,
  STEP_CLOSE,
  STEP_TICK,
  STEP_QUERY,
  STEP_RAW_TO_ASKER,
  STEP_REPORT_SHARDS,
  STEP_DRAIN,
  STEP_REPORT_EPOCH,
  STEPS
};

struct peer {
  struct connection connection;
  struct settings settings;
  struct client client;
  const struct control_job *job;
  bool is_open;
  bool is_misled; /* by raw bytes, to it or in its name */
  uint64_t command;
};

struct script {
  const uint8_t *bytes;
  size_t size;
  struct settings settings;
  struct hosts hosts;
  struct log *log;
  struct scheduler *scheduler;
  int64_t now;
  struct peer peers[PEERS];
};

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static uint8_t take(struct script *script) {
  if (!script->size)
    return 0;
  script->size--;
  return *script->bytes++;
}

static void on_log(void *context, pslite_log_level level, const char *message) {
  (void)context;
  (void)level;
  (void)message;
}

static void on_command(void *context, const struct control_message *command) {
  ((struct peer *)context)->command = command->id;
}

static void on_reply(void *context, const struct control_message *reply, bool last) {
  (void)context;
  (void)last;
  char text[64];
  text_escape(text, sizeof text, reply->body, reply->body_size);
}

static void on_cut(void *context, const struct cut *cut) {
  (void)context;
  (void)cut;
}

static const struct control_events events = {
    .cut = on_cut, .command = on_command, .reply = on_reply};

static bool read_status(const void *bytes, size_t size) {
  pslite_job_report *report = NULL;
  bool is_read = query_read_report(bytes, size, "192.0.2.0:1", &report, &thread_error) == PSLITE_OK;
  query_free_report(report);
  return is_read;
}

static void send_packet(struct connection *connection, struct packet *packet) {
  if (connection->state == CONNECTION_QUERYING) {
    if (!read_status(packet->bytes, packet->size))
      abort();
    return;
  }
  struct peer *peer = CONTAINER_OF(connection, struct peer, connection);
  bool is_accepted = client_on_message(&peer->client, packet->bytes, packet->size);
  if (!peer->is_misled && (!is_accepted || peer->client.outcome.status == PSLITE_PROTOCOL))
    abort();
}

static void set_member(struct connection *connection, bool is_member) {
  (void)connection;
  (void)is_member;
}

static void disconnect(struct connection *connection) {
  (void)connection;
}

static const struct connection_operations operations = {send_packet, set_member, disconnect};

static void close_peer(struct script *script, struct peer *peer) {
  if (!peer->is_open)
    return;
  scheduler_closed(script->scheduler, &peer->connection);
  client_destroy(&peer->client);
  cluster_destroy(peer->client.config.cluster);
  peer->is_open = false;
}

static void flush(struct script *script, struct peer *peer) {
  struct list outbox;
  client_take_outbox(&peer->client, &outbox);
  for (struct packet *packet; (packet = codec_pop(&outbox)); codec_free(packet))
    scheduler_receive(script->scheduler, &peer->connection, packet->bytes, packet->size);
}

static void tell(struct script *script, struct peer *peer, const ProtobufCMessage *message) {
  if (!peer->is_open)
    return;
  (void)client_send(&peer->client, message, &thread_error);
  flush(script, peer);
}

static void open_peer(struct script *script, struct peer *peer, unsigned roles) {
  peer->connection =
      (struct connection){.operations = &operations, .is_local = peer == script->peers};
  peer->settings.roles = roles;
  peer->settings.server_count = SERVERS;
  peer->settings.worker_count = WORKERS;
  peer->settings.peer_timeout = script->settings.peer_timeout;
  struct cluster *cluster = NULL;
  if (cluster_create(&peer->settings, &script->hosts, (struct cluster_observer){0}, &cluster,
                     &thread_error))
    abort();
  const struct control_config config = {.settings = &peer->settings,
                                        .hosts = &script->hosts,
                                        .log = script->log,
                                        .cluster = cluster,
                                        .events = &events,
                                        .context = peer,
                                        .start_deadline = NEVER};
  if (client_init(&peer->client, &config, &thread_error))
    abort();
  client_set_phase(&peer->client, CLIENT_JOINING);
  peer->client.job_result = &peer->job;
  peer->is_open = true;
  peer->is_misled = false;
}

/* The bits of `variant` choose the rank, the host, a rejoin timeout, PSLITE_JOIN and a failure. */
static void join(struct script *script, struct peer *peer, unsigned roles, uint8_t variant) {
  if (peer->is_open)
    return;
  open_peer(script, peer, roles);
  Ctl__Join message = CTL__JOIN__INIT;
  message.magic = CONTROL_MAGIC;
  message.version = CONTROL_VERSION;
  message.roles = roles;
  message.rank = (variant & 3) - 1;
  message.server_count = SERVERS;
  message.worker_count = WORKERS;
  message.host = (char *)(variant & 4 ? "192.0.2.1" : "192.0.2.2");
  message.addresses = (char *)"vans";
  message.job_id = (char *)"job";
  message.names_job = true;
  message.rejoin_timeout = variant & 8 ? 20 * SECOND : 0;
  message.adds_server = (variant & 16) && roles == PSLITE_SERVER;
  message.failure = (char *)(variant >= 240 ? "it failed" : "");
  tell(script, peer, TO_SCHEDULER(JOIN, join, &message));
}

static void start_job(struct script *script) {
  static const unsigned roles[] = {PSLITE_SERVER, PSLITE_WORKER, PSLITE_SERVER | PSLITE_WORKER};
  Ctl__Empty empty = CTL__EMPTY__INIT;
  for (size_t index = 0; index < COUNT_OF(roles); index++)
    join(script, &script->peers[1 + index], roles[index], 0);
  for (size_t index = 0; index < PEERS; index++)
    if (script->peers[index].is_open && script->peers[index].client.phase == CLIENT_LINKING)
      tell(script, &script->peers[index], TO_SCHEDULER(READY, ready, &empty));
}

static void pass_raw(struct script *script, struct peer *peer, enum step step) {
  size_t size = take(script);
  size = min_size(size, script->size);
  peer->is_misled = true;
  if (step == STEP_RAW_TO_SCHEDULER)
    scheduler_receive(script->scheduler, &peer->connection, script->bytes, size);
  else if (step == STEP_RAW_TO_ASKER)
    (void)read_status(script->bytes, size);
  else
    client_on_message(&peer->client, script->bytes, size);
  script->bytes += size;
  script->size -= size;
}

static void pass_command(struct script *script, struct peer *peer, enum step step) {
  Ctl__Command command = CTL__COMMAND__INIT;
  command.body = (ProtobufCBinaryData){4, (uint8_t *)"body"};
  if (step == STEP_REPLY) {
    command.id = peer->command;
    command.status = take(script) & 1 ? PSLITE_REJECTED : PSLITE_OK;
    tell(script, peer, TO_SCHEDULER(REPLY, reply, &command));
    return;
  }
  command.role = take(script) % ROLE_SETS;
  command.rank = take(script) % 4 - 1;
  command.id = ++peer->client.last_command_id;
  if (!hash_table_put(&peer->client.commands, command.id, &(struct control_message){0}))
    abort();
  tell(script, peer, TO_SCHEDULER(COMMAND, command, &command));
}

static void declare(struct script *script, struct peer *peer) {
  Ctl__Declaration declaration = CTL__DECLARATION__INIT;
  declaration.app = take(script) % 3;
  peer->client.placement = take(script) & 1 ? "hash" : "range";
  declaration.placement = (char *)peer->client.placement;
  peer->client.declaration.state = QUESTION_WAITING;
  tell(script, peer, TO_SCHEDULER(DECLARATION, declaration, &declaration));
}

static void cut(struct script *script, struct peer *peer) {
  Ctl__Cut message = CTL__CUT__INIT;
  message.role = take(script) % ROLE_SETS;
  message.rank = take(script) % 4 - 1;
  message.is_doubt = take(script) & 1;
  tell(script, peer, TO_SCHEDULER(CUT, cut, &message));
}

static void report_shards(struct script *script, struct peer *peer) {
  Ctl__ShardReport report = CTL__SHARD_REPORT__INIT;
  report.kind = take(script) % 6;
  report.version = peer->client.plan_version - (take(script) & 1);
  report.follower = take(script) % 5 - 1U;
  tell(script, peer, TO_SCHEDULER(SHARD_REPORT, shard_report, &report));
}

static void drain(struct script *script, struct peer *peer) {
  Ctl__Drain request = CTL__DRAIN__INIT;
  request.rank = take(script) % 5 - 1;
  if (peer->connection.state == CONNECTION_MEMBER)
    tell(script, peer, TO_SCHEDULER(DRAIN, drain, &request));
}

static void act(struct script *script, struct peer *peer, enum step step) {
  Ctl__Empty empty = CTL__EMPTY__INIT;
  Ctl__Barrier barrier = CTL__BARRIER__INIT;
  Ctl__Leave leave = CTL__LEAVE__INIT;
  Ctl__Query query = CTL__QUERY__INIT;
  switch (step) {
  case STEP_QUERY:
    query.magic = CONTROL_MAGIC;
    tell(script, peer, TO_SCHEDULER(QUERY, query, &query));
    break;
  case STEP_READY:
    tell(script, peer, TO_SCHEDULER(READY, ready, &empty));
    break;
  case STEP_BARRIER:
    barrier.roles = take(script) % ROLE_SETS;
    peer->client.barriers[barrier.roles].state = QUESTION_WAITING;
    tell(script, peer, TO_SCHEDULER(BARRIER, barrier, &barrier));
    break;
  case STEP_COMMAND:
  case STEP_REPLY:
    pass_command(script, peer, step);
    break;
  case STEP_DECLARE:
    declare(script, peer);
    break;
  case STEP_CUT:
    cut(script, peer);
    break;
  case STEP_REPORT_SHARDS:
    report_shards(script, peer);
    break;
  case STEP_DRAIN:
    drain(script, peer);
    break;
  case STEP_REPORT_EPOCH:
    tell(script, peer, TO_SCHEDULER(ROUTED_EPOCH, routed_epoch, take(script)));
    break;
  case STEP_FINISH:
    tell(script, peer, TO_SCHEDULER(FINISH, finish, &empty));
    break;
  case STEP_LEAVE:
    leave.cause = (Ctl__Leave__Cause)(take(script) % 4);
    failure_record(&peer->client.outcome, PSLITE_REFUSED, "it is leaving");
    client_set_phase(&peer->client, CLIENT_LEAVING);
    tell(script, peer, TO_SCHEDULER(LEAVE, leave, &leave));
    break;
  default:
    pass_raw(script, peer, step);
  }
}

static void run_step(struct script *script) {
  static const unsigned roles[] = {PSLITE_SERVER, PSLITE_WORKER, PSLITE_SERVER | PSLITE_WORKER};
  uint8_t byte = take(script);
  enum step step = (enum step)(byte / PEERS % STEPS);
  struct peer *peer = &script->peers[byte % PEERS];
  if (step == STEP_START_JOB) {
    start_job(script);
  } else if (step == STEP_TICK) {
    script->now += take(script) * LONGEST_TICK;
    scheduler_tick(script->scheduler, script->now, script->now);
    if (peer->is_open)
      flush(script, peer);
  } else if (step == STEP_JOIN) {
    unsigned chosen = roles[take(script) % COUNT_OF(roles)];
    join(script, peer, chosen, take(script));
  } else if (step == STEP_CLOSE && peer != script->peers) {
    close_peer(script, peer);
  } else {
    if (!peer->is_open)
      open_peer(script, peer, PSLITE_WORKER);
    act(script, peer, step);
  }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
  struct script *script = calloc(1, sizeof *script);
  if (!script || sodium_init() < 0)
    abort();
  script->bytes = bytes;
  script->size = size;
  script->settings.server_count = SERVERS;
  script->settings.worker_count = WORKERS;
  script->settings.replicas = 1 + (int)(size % 2);
  script->settings.peer_timeout = 60 * SECOND;
  text_append(script->hosts.advertised, HOST_CAPACITY, "192.0.2.0");
  script->log = log_create(on_log, NULL);
  if (scheduler_create(&script->settings, &script->hosts, script->log, 0, &script->scheduler,
                       &thread_error))
    abort();
  join(script, script->peers, PSLITE_SCHEDULER, 0);
  while (script->size)
    run_step(script);
  for (size_t index = PEERS; index--;)
    close_peer(script, &script->peers[index]);
  if (!scheduler_is_done(script->scheduler)) {
    scheduler_tick(script->scheduler, script->now + 10 * SECOND, script->now + 10 * SECOND);
    if (!scheduler_is_done(script->scheduler))
      abort();
  }
  scheduler_destroy(script->scheduler);
  log_destroy(script->log);
  free(script);
  return 0;
}
