/* The real state machines of a scheduler and its nodes, with no sockets or threads. A seed decides
 * the order of all messages, when the scheduler and the workers die, and how many of a dying
 * scheduler's messages still arrive. PSLITE_TEST_SEEDS sets the number of runs, and
 * PSLITE_TEST_SEED the first seed. */
#include "base/text.h"
#include "control/client/client.h"
#include "control/scheduler/scheduler.h"

#include <setjmp.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { SERVERS = 2, WORKERS = 3, ROUNDS = 12, MOST_COMMANDS = 64, MOST_STEPS = 400000 };
enum { SCHEDULER, SERVER, JOINT, WORKER, OTHER_WORKER, GUEST, NODES };

#define CHECK(condition)                                                                           \
  do {                                                                                             \
    if (!(condition))                                                                              \
      fail_msg("seed %u: %s", sim.seed, #condition);                                               \
  } while (0)

enum wire { WIRE_NONE, WIRE_OPEN, WIRE_DEAD /* what is on its way to the node still arrives */ };

struct node {
  bool is_alive;
  struct settings settings;
  struct cluster *cluster;
  struct client client;
  const struct control_job *job;
  struct connection connection;
  enum wire wire;
  bool must_close;
  struct list up, down; /* packets on their way to and from the scheduler */

  bool is_ready;
  uint64_t passed; /* barriers of the workers */
  bool has_declared;
  bool awaits_command[MOST_COMMANDS];
  uint64_t held_id; /* a command that it answers later, or 0 */
  int held_number;
};

static struct {
  unsigned seed;
  uint64_t random;
  struct hosts hosts;
  struct log *log;
  struct scheduler *scheduler;
  int64_t now;
  struct node nodes[NODES];

  uint64_t entered[WORKERS]; /* the latest barrier that the rank's holder has entered */
  int command_count;
  int handled[MOST_COMMANDS];
  bool has_secret, has_declaration;
  uint8_t secret[JOB_SECRET_SIZE];
  uint32_t latest_guest;
  int scheduler_deaths, worker_deaths;
} sim;

static int barriers_caught_up; /* in all runs: passes that only a restarted scheduler announced */

static unsigned random_below(unsigned count) {
  sim.random = sim.random * 6364136223846793005U + 1442695040888963407U;
  return (unsigned)(sim.random >> 33) % count;
}

/* ---- The wires ---- */

static struct node *node_of(struct connection *connection) {
  return CONTAINER_OF(connection, struct node, connection);
}

static void send_packet(struct connection *connection, struct packet *packet) {
  list_append(&node_of(connection)->down, &codec_share(packet)->link);
}

static void set_member(struct connection *connection, bool is_member) {
  (void)connection;
  (void)is_member;
}

static void disconnect(struct connection *connection) {
  node_of(connection)->must_close = true;
}

static const struct connection_operations operations = {send_packet, set_member, disconnect};

static void close_wire(struct node *node) {
  if (node->wire == WIRE_OPEN && sim.scheduler)
    scheduler_closed(sim.scheduler, &node->connection);
  node->wire = node->wire == WIRE_OPEN ? WIRE_DEAD : node->wire;
  node->must_close = false;
  codec_free_all(&node->up);
}

static void move_messages(struct node *node) {
  struct list outbox;
  client_take_outbox(&node->client, &outbox);
  list_move_all(&node->up, &outbox);
  if (node->must_close || node->wire != WIRE_OPEN)
    close_wire(node);
  bool goes_up = random_below(2);
  struct packet *packet = codec_pop(goes_up ? &node->up : &node->down);
  if (packet && goes_up) {
    scheduler_receive(sim.scheduler, &node->connection, packet->bytes, packet->size);
  } else if (packet) {
    bool was_waiting = node->client.barriers[PSLITE_WORKER].state == QUESTION_WAITING &&
                       node->client.contact == CONTACT_REJOINING;
    CHECK(client_on_message(&node->client, packet->bytes, packet->size));
    barriers_caught_up +=
        was_waiting && node->client.barriers[PSLITE_WORKER].state == QUESTION_ANSWERED;
  } else if (node->wire == WIRE_DEAD && list_empty(&node->down)) {
    node->wire = WIRE_NONE;
    client_on_closed(&node->client);
  } else if (node->wire == WIRE_NONE && sim.scheduler && client_wants_session(&node->client)) {
    node->connection =
        (struct connection){.operations = &operations, .is_local = node == &sim.nodes[SCHEDULER]};
    node->wire = WIRE_OPEN;
    client_on_connected(&node->client, 1);
  }
  codec_free(packet);
}

/* ---- The nodes ---- */

/* The answer may come long after the scheduler that passed the command on has died. */
static void answer_command(struct node *node) {
  Ctl__Command reply = CTL__COMMAND__INIT;
  reply.id = node->held_id;
  reply.body = (ProtobufCBinaryData){1, &(uint8_t){(uint8_t)node->held_number}};
  if (client_has_session(&node->client))
    CHECK(client_try_send(&node->client, TO_SCHEDULER(REPLY, reply, &reply)));
  node->held_id = 0;
}

static void on_command(void *context, const struct control_message *command) {
  struct node *node = context;
  CHECK(sim.handled[command->command]++ == 0);
  if (node->held_id)
    answer_command(node);
  node->held_id = command->id;
  node->held_number = command->command;
}

static void on_reply(void *context, const struct control_message *reply, bool last) {
  struct node *node = context;
  CHECK(last && node->awaits_command[reply->id]);
  CHECK(reply->status ||
        (reply->body_size == 1 && *(const uint8_t *)reply->body == (uint8_t)reply->id));
  node->awaits_command[reply->id] = false;
}

static pslite_status on_counted(void *context, int servers, int workers, bool encrypt,
                                struct error *error) {
  struct node *node = context;
  (void)encrypt;
  node->settings.server_count = servers;
  node->settings.worker_count = workers;
  return cluster_set_counts(node->cluster, servers, workers, error);
}

static void discard_log(void *context, pslite_log_level level, const char *message) {
  (void)context;
  (void)level;
  (void)message;
}

static struct packet *encode_join(const struct node *node, int rank) {
  Ctl__Join join = CTL__JOIN__INIT;
  join.magic = CONTROL_MAGIC;
  join.version = CONTROL_VERSION;
  join.roles = node->settings.is_guest ? PSLITE_GUEST : node->settings.roles;
  join.rank = rank;
  join.server_count = SERVERS;
  join.worker_count = WORKERS;
  join.host = (char *)"192.0.2.1";
  join.job_id = (char *)node->settings.job_id;
  join.names_job = *join.job_id != '\0';
  join.peer_timeout = node->settings.peer_timeout;
  return codec_encode(TO_SCHEDULER(JOIN, join, &join));
}

static void launch(int index) {
  static const struct control_events events = {
      .command = on_command, .reply = on_reply, .counted = on_counted};
  static const unsigned roles[] = {PSLITE_SCHEDULER, PSLITE_SERVER, JOINT_ROLES,
                                   PSLITE_WORKER,    PSLITE_WORKER, PSLITE_WORKER};
  static const int ranks[] = {-1, 1, 0, 1, 2, -1};
  struct node *node = &sim.nodes[index];
  bool is_guest = index == GUEST;
  *node = (struct node){.is_alive = true,
                        .settings = {.roles = roles[index],
                                     .is_guest = is_guest,
                                     .server_count = is_guest ? 0 : SERVERS,
                                     .worker_count = is_guest ? 0 : WORKERS,
                                     .max_guests = 4,
                                     .peer_timeout = 15 * SECOND,
                                     .rejoin_timeout = 3600 * SECOND}};
  text_append(node->settings.job_id, sizeof node->settings.job_id, "%s", is_guest ? "" : "job");
  list_init(&node->up);
  list_init(&node->down);
  struct error error = {0};
  CHECK(!cluster_create(&node->settings, &sim.hosts, (struct cluster_observer){0}, &node->cluster,
                        &error));
  struct control_config config = {&node->settings, &sim.hosts, sim.log, node->cluster,
                                  &events,         node,       NEVER,   false};
  CHECK(!client_init(&node->client, &config, &error));
  client_on_tick(&node->client, sim.now, sim.now);
  node->client.join = encode_join(node, ranks[index]);
  node->client.job_result = &node->job;
  node->client.deadline = node->client.notice_at = NEVER;
  client_set_phase(&node->client, CLIENT_JOINING);
  if (index == SCHEDULER) {
    CHECK(!scheduler_create(&node->settings, &sim.hosts, sim.log, sim.now, &sim.scheduler, &error));
    scheduler_tick(sim.scheduler, sim.now, sim.now);
  }
}

static void kill_node(struct node *node) {
  if (!node->is_alive)
    return;
  close_wire(node);
  codec_free_all(&node->down);
  client_destroy(&node->client);
  cluster_destroy(node->cluster);
  node->is_alive = false;
  node->wire = WIRE_NONE;
}

static void kill_scheduler(void) {
  scheduler_destroy(sim.scheduler);
  sim.scheduler = NULL;
  kill_node(&sim.nodes[SCHEDULER]);
  for (struct node *node = &sim.nodes[SERVER]; node < sim.nodes + NODES; node++) {
    if (!node->is_alive)
      continue;
    close_wire(node);
    while (!list_empty(&node->down) && random_below(3)) {
      struct packet *last = CONTAINER_OF(node->down.previous, struct packet, link);
      list_remove(&last->link);
      codec_free(last);
    }
  }
}

/* ---- Their programs, which do what control/calls.c does without blocking ---- */

static void become_ready(struct node *node) {
  struct client *client = &node->client;
  Ctl__Empty ready = CTL__EMPTY__INIT;
  if (client->phase == CLIENT_LINKING)
    CHECK(client_try_send(client, TO_SCHEDULER(READY, ready, &ready)));
  else
    client_set_phase(client, CLIENT_RUNNING);
  node->is_ready = true;
  node->passed = client->passes[PSLITE_WORKER];
  /* A replacement repeats a barrier whose release had reached only its predecessor. */
  if (client->job.self.worker_rank >= 0) {
    CHECK(sim.entered[client->job.self.worker_rank] >= node->passed);
    sim.entered[client->job.self.worker_rank] = node->passed;
  }
  if (!sim.has_secret)
    memcpy(sim.secret, client->job.secret, sizeof sim.secret);
  sim.has_secret = true;
  CHECK(memcmp(sim.secret, client->job.secret, sizeof sim.secret) == 0);
  if (node->settings.is_guest) {
    CHECK(client->job.self.incarnation > sim.latest_guest);
    sim.latest_guest = client->job.self.incarnation;
  }
}

/* The joint node declares first, and never dies. Every later declaration differs. */
static void declare(struct node *node) {
  struct client *client = &node->client;
  bool is_first = node == &sim.nodes[JOINT];
  Ctl__Declaration message = CTL__DECLARATION__INIT;
  message.placement = (char *)(client->placement = is_first ? "hash" : "range");
  struct error error = {0};
  if (client->declaration.state == QUESTION_ANSWERED) {
    CHECK(client->declaration.failure.status == (is_first ? PSLITE_OK : PSLITE_INVALID));
    failure_clear(&client->declaration.failure);
    client->declaration.state = QUESTION_FREE;
    node->has_declared = sim.has_declaration = true;
  } else if (client->declaration.state == QUESTION_FREE && is_first != sim.has_declaration) {
    CHECK(!client_ask(client, &client->declaration,
                      TO_SCHEDULER(DECLARATION, declaration, &message), &error));
  }
}

static bool awaits_any_command(const struct node *node) {
  return memchr(node->awaits_command, true, sizeof node->awaits_command) != NULL;
}

static void send_command(struct node *node) {
  Ctl__Command command = CTL__COMMAND__INIT;
  command.role = PSLITE_SERVER;
  command.rank = 1;
  command.command = sim.command_count++;
  node->awaits_command[command.command] = true;
  struct error error = {0};
  CHECK(!client_send_command(&node->client, &command, (uint64_t)command.command, &error));
}

static void meet(struct node *node) {
  struct client_question *barrier = &node->client.barriers[PSLITE_WORKER];
  uint64_t *entered = &sim.entered[node->job->self.worker_rank];
  struct error error = {0};
  if (barrier->state == QUESTION_ANSWERED) {
    CHECK(barrier->failure.status == PSLITE_OK);
    barrier->state = QUESTION_FREE;
    node->passed++;
    CHECK(node->client.restart_count == node->passed);
    for (int rank = 0; rank < WORKERS; rank++)
      CHECK(sim.entered[rank] >= node->passed);
  } else if (barrier->state == QUESTION_FREE) {
    Ctl__Barrier arrival = CTL__BARRIER__INIT;
    arrival.roles = PSLITE_WORKER;
    arrival.asks_restart = true;
    CHECK(!client_ask(&node->client, barrier, TO_SCHEDULER(BARRIER, barrier, &arrival), &error));
    CHECK(*entered == node->passed);
    *entered = node->passed + 1;
  }
}

static void run_program(struct node *node) {
  struct client *client = &node->client;
  bool works = node->settings.roles & PSLITE_WORKER;
  struct error error = {0};
  if (!node->is_ready && client_has_joined(client))
    become_ready(node);
  else if (client->phase != CLIENT_RUNNING)
    return;
  else if (node->held_id && !random_below(40))
    answer_command(node);
  else if (works && !node->has_declared)
    declare(node);
  else if (node == &sim.nodes[JOINT] && node->passed < ROUNDS && !awaits_any_command(node) &&
           sim.command_count < MOST_COMMANDS)
    send_command(node);
  else if (works && !node->settings.is_guest && node->passed < ROUNDS)
    meet(node);
  else if (!client->is_finishing && !node->settings.is_guest && !awaits_any_command(node))
    CHECK(!client_finish(client, &error));
}

/* ---- A run ---- */

static void tick(void) {
  sim.now += LONGEST_TICK;
  if (sim.scheduler)
    scheduler_tick(sim.scheduler, sim.now, sim.now);
  for (struct node *node = sim.nodes; node < sim.nodes + NODES; node++)
    if (node->is_alive)
      client_on_tick(&node->client, sim.now, sim.now);
}

static bool has_ended(const struct node *node) {
  return node->is_alive && node->client.phase >= CLIENT_ENDED;
}

/* Only a guest, or a replacement that no scheduler has confirmed to the others, may be turned away.
 * It is then started again. */
static void restart_if_ended(int index) {
  struct node *node = &sim.nodes[index];
  if (!has_ended(node) || node->client.phase == CLIENT_FINISHED ||
      sim.nodes[SCHEDULER].client.phase == CLIENT_FINISHED)
    return;
  if (index != GUEST && node->job && !node->job->self.incarnation)
    fail_msg("seed %u: %s", sim.seed, failure_message(&node->client.outcome));
  kill_node(node);
}

static void step(bool allows_faults) {
  int index = (int)random_below(NODES);
  struct node *node = &sim.nodes[index];
  unsigned choice = random_below(1000);
  if (!node->is_alive) {
    if (choice < 100)
      launch(index);
  } else if (choice < 8) {
    tick();
  } else if (choice < 11 && allows_faults && sim.scheduler && sim.scheduler_deaths < 6) {
    sim.scheduler_deaths++;
    kill_scheduler();
  } else if (choice == 11 && allows_faults && index >= WORKER && sim.worker_deaths < 3) {
    sim.worker_deaths++;
    kill_node(node);
  } else if (choice < 250) {
    pthread_mutex_lock(&node->client.lock);
    run_program(node);
    pthread_mutex_unlock(&node->client.lock);
  } else {
    move_messages(node);
    restart_if_ended(index);
  }
}

static bool have_all(enum client_phase phase) {
  for (int index = 0; index < GUEST; index++)
    if (!sim.nodes[index].is_alive || sim.nodes[index].client.phase < phase)
      return false;
  return true;
}

static bool has_entered_last_round(void) {
  return sim.entered[0] == ROUNDS && sim.entered[1] == ROUNDS && sim.entered[2] == ROUNDS;
}

static void begin_run(unsigned seed) {
  memset(&sim, 0, sizeof sim);
  sim.random = sim.seed = seed;
  sim.log = log_create(discard_log, NULL);
  log_set_level(sim.log, PSLITE_LOG_ERROR);
  text_append(sim.hosts.advertised, HOST_CAPACITY, "192.0.2.0");
  for (int steps = 0; !have_all(CLIENT_RUNNING); steps++) {
    CHECK(steps < MOST_STEPS);
    step(false);
  }
}

static void end_run(void) {
  for (int index = NODES - 1; index >= 0; index--)
    kill_node(&sim.nodes[index]);
  scheduler_destroy(sim.scheduler);
  log_destroy(sim.log);
}

static void check_views_agree(void) {
  for (int index = SCHEDULER; index < GUEST; index++) {
    struct node *node = &sim.nodes[index];
    CHECK(node->client.phase == CLIENT_FINISHED && node->client.outcome.status == PSLITE_OK);
    CHECK(cluster_epoch(node->cluster) == cluster_epoch(sim.nodes[SCHEDULER].cluster));
    for (int other = JOINT; other < GUEST; other++) {
      const struct control_job *job = sim.nodes[other].job;
      struct member member = cluster_member(node->cluster, PSLITE_WORKER, job->self.worker_rank);
      CHECK(member.state == MEMBER_ALIVE && member.incarnation == job->self.incarnation);
    }
  }
  CHECK(cluster_count_guests(sim.nodes[SERVER].cluster) <= 1);
}

static unsigned from_environment(const char *name, unsigned preset) {
  const char *text = getenv(name);
  return text ? (unsigned)strtoul(text, NULL, 10) : preset;
}

static void a_job_outlives_its_schedulers_and_each_barrier_passes_once(void **state) {
  (void)state;
  unsigned first = from_environment("PSLITE_TEST_SEED", 1);
  unsigned count = from_environment("PSLITE_TEST_SEEDS", 100);
  for (unsigned seed = first; seed < first + count; seed++) {
    begin_run(seed);
    for (int steps = 0; !have_all(CLIENT_ENDED); steps++) {
      CHECK(steps < MOST_STEPS);
      step(!has_entered_last_round());
    }
    check_views_agree();
    end_run();
  }
  print_message("%d barriers were released by a restarted scheduler\n", barriers_caught_up);
  assert_true(count < 20 || barriers_caught_up > 0);
}

static void move_all_messages(void) {
  for (int steps = 0; steps < 2000; steps++)
    if (sim.nodes[steps % NODES].is_alive)
      move_messages(&sim.nodes[steps % NODES]);
}

static void assert_scheduler_lost(const char *words) {
  for (int index = SERVER; index < GUEST; index++) {
    const struct client *client = &sim.nodes[index].client;
    assert_int_equal(client->outcome.status, PSLITE_PEER_LOST);
    assert_non_null(strstr(failure_message(&client->outcome), words));
    assert_true(cluster_is_gone(sim.nodes[index].cluster, PSLITE_SCHEDULER, 0, 0));
    assert_false(cluster_is_gone(sim.nodes[index].cluster, PSLITE_SERVER, 1, 0));
  }
}

static void the_wait_for_a_scheduler_is_bounded(void **state) {
  (void)state;
  begin_run(1);
  kill_scheduler();
  move_all_messages();
  sim.now += 3599 * SECOND;
  tick();
  assert_int_equal(sim.nodes[WORKER].client.phase, CLIENT_RUNNING);
  assert_false(cluster_has_scheduler(sim.nodes[WORKER].cluster));
  sim.now += SECOND;
  tick();
  assert_scheduler_lost("not restarted within");
  end_run();
}

static void a_scheduler_that_has_left_is_not_awaited(void **state) {
  (void)state;
  begin_run(1);
  scheduler_leave(sim.scheduler, "it is tired");
  move_all_messages();
  assert_scheduler_lost("it is tired");
  end_run();
}

static void a_scheduler_of_another_job_takes_no_node(void **state) {
  (void)state;
  const char *const ids[] = {"other", ""};
  for (size_t i = 0; i < COUNT_OF(ids); i++) {
    begin_run(1);
    kill_scheduler();
    launch(SCHEDULER);
    memcpy(sim.nodes[SCHEDULER].settings.job_id, ids[i], strlen(ids[i]) + 1);
    move_all_messages();
    assert_scheduler_lost("PSLITE_JOB_ID");
    assert_int_equal(sim.nodes[SCHEDULER].client.phase, CLIENT_ADMITTED);
    end_run();
  }
}

int main(void) {
  if (sodium_init() < 0)
    return 1;
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_job_outlives_its_schedulers_and_each_barrier_passes_once),
      cmocka_unit_test(the_wait_for_a_scheduler_is_bounded),
      cmocka_unit_test(a_scheduler_that_has_left_is_not_awaited),
      cmocka_unit_test(a_scheduler_of_another_job_takes_no_node),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
