/* The scheduler's state machine with no sockets, at full size and on a clock of the test's. */
#include "base/text.h"
#include "cluster/node_info.h"
#include "control/protocol/heartbeat.h"
#include "control/query.h"
#include "control/scheduler/scheduler.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { SERVERS = 256, WORKERS = 4096, NODES = 1 + SERVERS + WORKERS };

struct peer {
  struct connection connection;
  size_t received;
  struct packet *latest;
  bool expects_disconnect;
};

struct bench {
  struct settings settings;
  struct hosts hosts;
  struct log *log;
  struct scheduler *scheduler;
  struct peer peers[NODES];
};

static void keep_packet(struct connection *connection, struct packet *packet) {
  struct peer *peer = CONTAINER_OF(connection, struct peer, connection);
  peer->received++;
  codec_free(peer->latest);
  peer->latest = codec_share(packet);
}

static void ignore_membership(struct connection *connection, bool is_member) {
  (void)connection;
  (void)is_member;
}

static void check_disconnect(struct connection *connection) {
  if (!CONTAINER_OF(connection, struct peer, connection)->expects_disconnect)
    fail_msg("hung up on a caller in state %d", connection->state);
}

static const struct connection_operations operations = {keep_packet, ignore_membership,
                                                        check_disconnect};

static void tell(struct bench *bench, size_t first, size_t end, const ProtobufCMessage *message) {
  struct packet *packet = codec_encode(message);
  for (size_t index = first; index < end; index++)
    scheduler_receive(bench->scheduler, &bench->peers[index].connection, packet->bytes,
                      packet->size);
  codec_free(packet);
}

/* Checks how many messages every remote node has had since the last check. */
static void expect_each_received(struct bench *bench, size_t least, size_t most) {
  for (size_t index = 1; index < NODES; index++) {
    assert_in_range(bench->peers[index].received, least, most);
    bench->peers[index].received = 0;
  }
}

static const Ctl__ToNode *read_latest(struct peer *peer, struct decoding *decoding) {
  const struct packet *frame = peer->latest;
  const Ctl__ToNode *message = codec_read_to_node(decoding, frame->bytes, frame->size);
  assert_non_null(message);
  return message;
}

static void join(struct bench *bench, size_t index) {
  char host[HOST_CAPACITY];
  (void)snprintf(host, sizeof host, "2001:db8::%zx", index / 8);
  Ctl__Join message = CTL__JOIN__INIT;
  message.magic = CONTROL_MAGIC;
  message.version = CONTROL_VERSION;
  message.roles = index <= SERVERS ? PSLITE_SERVER : PSLITE_WORKER;
  message.rank = message.host_position = -1;
  message.server_count = SERVERS;
  message.worker_count = WORKERS;
  message.host = host;
  message.machine = (char *)"01234567-89ab-cdef-0123-456789abcdef";
  message.addresses = (char *)"a server's addresses";
  bench->peers[index].connection =
      (struct connection){.operations = &operations, .is_local = index == 0};
  tell(bench, index, index + 1, TO_SCHEDULER(JOIN, join, &message));
}

static int gather(void **state) {
  struct bench *bench = calloc(1, sizeof *bench);
  assert_non_null(bench);
  bench->settings.server_count = SERVERS;
  bench->settings.worker_count = WORKERS;
  bench->settings.peer_timeout = 60 * SECOND;
  text_append(bench->hosts.advertised, HOST_CAPACITY, "2001:db8::");
  bench->log = log_create(NULL, NULL);
  assert_int_equal(scheduler_create(&bench->settings, &bench->hosts, bench->log, 0,
                                    &bench->scheduler, &thread_error),
                   PSLITE_OK);
  for (size_t index = 0; index < NODES; index++)
    join(bench, index);
  *state = bench;
  return 0;
}

static int dissolve(void **state) {
  struct bench *bench = *state;
  scheduler_destroy(bench->scheduler);
  for (size_t index = 0; index < NODES; index++)
    codec_free(bench->peers[index].latest);
  log_destroy(bench->log);
  free(bench);
  return 0;
}

static void tell_all_ready(struct bench *bench) {
  Ctl__Empty empty = CTL__EMPTY__INIT;
  tell(bench, 0, NODES, TO_SCHEDULER(READY, ready, &empty));
}

static void the_roster_is_small_shared_and_complete(void **state) {
  struct bench *bench = *state;
  struct peer *worker = &bench->peers[NODES - 1];
  assert_ptr_equal(worker->latest->bytes, bench->peers[SERVERS + 1].latest->bytes);
  assert_in_range(worker->latest->size, NODES, 20 * NODES);
  struct decoding decoding;
  const Ctl__ToNode *message = read_latest(worker, &decoding);
  assert_int_equal(message->kind_case, CTL__TO_NODE__KIND_ROSTER);
  const Ctl__Roster *roster = message->roster;
  assert_int_equal(roster->n_members, NODES);
  int server_rank_sum = 0, worker_rank_sum = 0;
  for (size_t index = 1; index < NODES; index++) {
    const Ctl__Member *member = roster->members[index];
    bool is_server = member->server_rank >= 0;
    assert_string_equal(member->addresses, is_server ? "a server's addresses" : "");
    server_rank_sum += member->server_rank + 1;
    worker_rank_sum += member->worker_rank + 1;
  }
  assert_int_equal(server_rank_sum, SERVERS * (SERVERS + 1) / 2);
  assert_int_equal(worker_rank_sum, WORKERS * (WORKERS + 1) / 2);
  codec_release(&decoding);
}

static void each_node_costs_a_fixed_number_of_messages(void **state) {
  struct bench *bench = *state;
  tell_all_ready(bench);
  expect_each_received(bench, 3, 4);

  Ctl__Barrier barrier = CTL__BARRIER__INIT;
  barrier.roles = PSLITE_SERVER | PSLITE_WORKER;
  tell(bench, 1, NODES, TO_SCHEDULER(BARRIER, barrier, &barrier));
  expect_each_received(bench, 1, 1);

  Ctl__Ping ping = CTL__PING__INIT;
  for (int64_t now = SECOND; now <= 60 * SECOND; now += SECOND) {
    scheduler_tick(bench->scheduler, now, now);
    if (now % (12 * SECOND) == 0)
      tell(bench, 1, NODES, TO_SCHEDULER(PING, ping, &ping));
  }
  expect_each_received(bench, PINGS_PER_TIMEOUT, PINGS_PER_TIMEOUT);

  Ctl__Empty empty = CTL__EMPTY__INIT;
  tell(bench, 0, NODES, TO_SCHEDULER(FINISH, finish, &empty));
  expect_each_received(bench, 1, 1);
  assert_false(scheduler_is_done(bench->scheduler));
  tell(bench, 0, NODES, TO_SCHEDULER(GOODBYE, goodbye, &empty));
  assert_true(scheduler_is_done(bench->scheduler));
}

/* A node that is disconnected without an answer connects again. */
static void a_finished_scheduler_does_not_refuse_a_node_of_the_next_job(void **state) {
  struct bench *bench = *state;
  struct peer *quickest = &bench->peers[NODES - 1];
  Ctl__Empty empty = CTL__EMPTY__INIT;
  tell_all_ready(bench);
  tell(bench, 0, NODES, TO_SCHEDULER(FINISH, finish, &empty));
  quickest->expects_disconnect = true;
  tell(bench, NODES - 1, NODES, TO_SCHEDULER(GOODBYE, goodbye, &empty));
  quickest->received = 0;
  join(bench, NODES - 1);
  assert_int_equal(quickest->connection.state, CONNECTION_DONE);
  assert_int_equal(quickest->received, 0);
}

static void a_silent_node_is_lost_within_the_timeout_and_not_long_before(void **state) {
  struct bench *bench = *state;
  tell_all_ready(bench);
  Ctl__Ping ping = CTL__PING__INIT;
  scheduler_tick(bench->scheduler, 59 * SECOND, 59 * SECOND);
  tell(bench, 2, NODES, TO_SCHEDULER(PING, ping, &ping));
  assert_int_equal(bench->peers[1].connection.state, CONNECTION_MEMBER);
  scheduler_tick(bench->scheduler, 3600 * SECOND, 59 * SECOND + LONGEST_TICK);
  assert_int_equal(bench->peers[1].connection.state, CONNECTION_MEMBER);
  scheduler_tick(bench->scheduler, 3601 * SECOND, 60 * SECOND - LONGEST_TICK);
  assert_int_equal(bench->peers[1].connection.state, CONNECTION_DONE);
  assert_int_equal(bench->peers[2].connection.state, CONNECTION_MEMBER);
}

static void unanswered_commands_are_bounded(void **state) {
  struct bench *bench = *state;
  tell_all_ready(bench);
  expect_each_received(bench, 3, 4);
  Ctl__Command command = CTL__COMMAND__INIT;
  command.role = PSLITE_SERVER;
  command.body = (ProtobufCBinaryData){PSLITE_MAX_COMMAND_SIZE, calloc(1, PSLITE_MAX_COMMAND_SIZE)};
  struct peer *worker = &bench->peers[NODES - 1];
  size_t count = 0;
  for (; !worker->received && count < 100; count++)
    tell(bench, NODES - 1, NODES, TO_SCHEDULER(COMMAND, command, &command));
  free(command.body.data);
  assert_int_equal(count, GIB / PSLITE_MAX_COMMAND_SIZE);
  struct decoding decoding;
  const Ctl__ToNode *message = read_latest(worker, &decoding);
  assert_int_equal(message->kind_case, CTL__TO_NODE__KIND_REPLY);
  assert_int_equal(message->reply->status, PSLITE_LIMIT);
  assert_true(message->reply->last);
  codec_release(&decoding);
}

static void a_node_that_breaks_the_protocol_is_the_only_one_lost(void **state) {
  struct bench *bench = *state;
  tell_all_ready(bench);
  Ctl__Command command = CTL__COMMAND__INIT;
  command.role = PSLITE_SERVER;
  command.rank = SERVERS;
  tell(bench, 1, 2, TO_SCHEDULER(COMMAND, command, &command));
  struct decoding decoding;
  const Ctl__ToNode *message = read_latest(&bench->peers[2], &decoding);
  assert_int_equal(message->kind_case, CTL__TO_NODE__KIND_LOST);
  assert_non_null(strstr(message->lost->text, "server 0 at 2001:db8::0 was lost: it broke"));
  codec_release(&decoding);
}

static void a_message_of_tiny_fields_is_refused_within_its_budget(void **state) {
  (void)state;
  uint8_t *bytes = malloc(MIB);
  assert_non_null(bytes);
  for (size_t index = 0; index < MIB; index++)
    bytes[index] = index % 2 ? 0 : 0x78; /* field 15, a zero */
  struct decoding decoding;
  assert_non_null(codec_read_to_scheduler(&decoding, bytes, 8));
  codec_release(&decoding);
  assert_null(codec_read_to_scheduler(&decoding, bytes, MIB));
  codec_release(&decoding);
  free(bytes);
}

static void a_host_is_found_in_every_form_of_list(void **state) {
  (void)state;
  static const char list[] = "10.0.0.12:80, 10.0.0.1,[::1]:80,2001:db8::1,Node7:9";
  assert_int_equal(find_host_position(list, "10.0.0.1", ""), 1);
  assert_int_equal(find_host_position(list, "::1", ""), 2);
  assert_int_equal(find_host_position(list, "2001:db8::1", ""), 3);
  assert_int_equal(find_host_position(list, "10.0.0.7", "node7"), 4);
  assert_int_equal(find_host_position(list, "10.0.0.2", ""), -1);
}

#define BENCH_TEST(name) cmocka_unit_test_setup_teardown(name, gather, dissolve)

static void queries_share_a_survey_that_outlasts_a_silent_node(void **state) {
  struct bench *bench = *state;
  struct peer askers[3] = {0};
  Ctl__Query query = CTL__QUERY__INIT;
  query.magic = CONTROL_MAGIC;
  struct packet *packet = codec_encode(TO_SCHEDULER(QUERY, query, &query));
  expect_each_received(bench, 0, SIZE_MAX);
  for (size_t i = 0; i < COUNT_OF(askers); i++) {
    askers[i].connection.operations = &operations;
    scheduler_receive(bench->scheduler, &askers[i].connection, packet->bytes, packet->size);
  }
  codec_free(packet);
  expect_each_received(bench, 1, 1);
  scheduler_closed(bench->scheduler, &askers[1].connection);

  Ctl__Report report = CTL__REPORT__INIT;
  report.n_steps = 1;
  report.steps = (char *[]){(char *)"\x1b[2J"};
  packet = codec_encode(&report.base);
  ProtobufCBinaryData bytes = {packet->size, packet->bytes};
  tell(bench, 2, NODES, TO_SCHEDULER(REPORT, report, bytes));
  codec_free(packet);
  assert_int_equal(askers[0].received, 0);
  scheduler_tick(bench->scheduler, SECOND, SECOND);
  assert_int_equal(askers[1].received, 0);
  assert_int_equal(askers[2].received, 1);

  pslite_job_report *job = NULL;
  const struct packet *frame = askers[0].latest;
  assert_int_equal(query_read_report(frame->bytes, frame->size, "", &job, &thread_error),
                   PSLITE_OK);
  assert_int_equal(job->node_count, NODES);
  size_t silent = 0;
  for (size_t index = 1; index < NODES; index++) {
    const pslite_node_report *node = job->nodes[index];
    silent += node->silence > 0;
    assert_int_equal(node->worker_rank, index <= WORKERS ? (int)index - 1 : -1);
    if (node->silence == 0)
      assert_string_equal(node->steps[0], "\\x1b[2J");
  }
  assert_int_equal(silent, 1);
  query_free_report(job);
  codec_free(askers[0].latest);
  codec_free(askers[2].latest);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test_setup_teardown(queries_share_a_survey_that_outlasts_a_silent_node, gather,
                                      dissolve),
      BENCH_TEST(the_roster_is_small_shared_and_complete),
      BENCH_TEST(each_node_costs_a_fixed_number_of_messages),
      BENCH_TEST(a_silent_node_is_lost_within_the_timeout_and_not_long_before),
      BENCH_TEST(a_finished_scheduler_does_not_refuse_a_node_of_the_next_job),
      BENCH_TEST(unanswered_commands_are_bounded),
      BENCH_TEST(a_node_that_breaks_the_protocol_is_the_only_one_lost),
      cmocka_unit_test(a_message_of_tiny_fields_is_refused_within_its_budget),
      cmocka_unit_test(a_host_is_found_in_every_form_of_list),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
