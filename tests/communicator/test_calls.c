/* Opening communicators, messages, callbacks, the paths of the bytes, and refused arguments. */
#include "communicator/team.h"

static const size_t message_sizes[] = {0, 5, LARGE_SIZE};

static void messages_keep_their_order_within_a_tag(void) {
  struct job *job = job_start(PLAN(.joints = 2));
  struct team team = team_open(job, "10", 0);
  for (size_t i = 0; i < 2 * COUNT(message_sizes); i++) {
    size_t size = message_sizes[i / 2];
    int receiver = (int)i % 2, tags[] = {7, 7, -3}, order[] = {2, 0, 1};
    pslite_ticket *sends[3];
    for (int n = 0; n < 3; n++)
      sends[n] = start(&team, 0,
                       OPERATION(PSLITE_SEND, INPUT(patterned(size + 1, (uint64_t)n), size),
                                 .peer = receiver, .tag = tags[n]));
    assert_pending(pslite_wait(sends[0], A_MOMENT / 5));
    for (int n = 0; n < 3; n++) {
      char *out = test_memory(size + 1);
      assert_ok(settle(start(&team, receiver,
                             OPERATION(PSLITE_RECEIVE, OUTPUT(out, size), .tag = tags[order[n]]))));
      assert_true(pattern_matches(out, size, (uint64_t)order[n]));
    }
    assert_all_succeed(sends, 3);
  }
  job_finish(job);
}

static void a_receive_from_any_member_names_the_sender(void) {
  struct job *job = job_start(PLAN(.joints = 3));
  struct team team = team_open(job, "201", 0);
  for (int rank = 1; rank < 3; rank++) {
    int32_t sender = -1;
    char *out = test_memory(LARGE_SIZE), *values = patterned(LARGE_SIZE, (uint64_t)rank);
    pslite_ticket *tickets[] = {
        start(&team, 0,
              OPERATION(PSLITE_RECEIVE, OUTPUT(out, LARGE_SIZE), .peer = PSLITE_ANY_MEMBER,
                        .sender = &sender)),
        start(&team, rank, OPERATION(PSLITE_SEND, INPUT(values, LARGE_SIZE)))};
    assert_all_succeed(tickets, 2);
    assert_int_equal(sender, rank);
    assert_true(pattern_matches(out, LARGE_SIZE, (uint64_t)rank));
  }
  job_finish(job);
}

/* In the first pass the late member has no communicator at all. */
static void a_member_may_open_after_the_others_have_called(void) {
  struct job *job = job_start(PLAN(.joints = 2));
  for (int pass = 0; pass < 2; pass++) {
    struct team team = team_describe(job, "01", 0);
    int32_t numbers[] = {3, 4, 5, 0};
    pslite_ticket *tickets[4];
    for (size_t rank = 0; rank < 2; rank++) {
      team_open_member(&team, (int)rank);
      tickets[2 * rank] = start(
          &team, (int)rank, OPERATION(PSLITE_ALL_REDUCE, BOTH(&numbers[rank], 4), .type = "int32"));
      tickets[2 * rank + 1] =
          start(&team, (int)rank,
                rank ? OPERATION(PSLITE_RECEIVE, OUTPUT(&numbers[3], 4))
                     : OPERATION(PSLITE_SEND, INPUT(&numbers[2], 4), .peer = 1));
      if (!rank)
        assert_pending(pslite_wait(tickets[0], A_MOMENT));
    }
    assert_all_succeed(tickets, 4);
    assert_true(numbers[0] == 7 && numbers[1] == 7 && numbers[3] == 5);
  }
  job_finish(job);
}

/* One member starts them all before the other starts any. */
static void many_are_in_flight_and_few_are_announced(void) {
  enum { CALLS = 100 };
  struct job *job = job_start(PLAN(.joints = 2));
  struct team team = team_open(job, "01", 0);
  struct outcome *outcome = test_memory(sizeof *outcome);
  int64_t(*numbers)[CALLS] = test_memory(2 * sizeof *numbers);
  for (int rank = 0; rank < 2; rank++) {
    for (int call = 0; call < CALLS; call++) {
      numbers[rank][call] = call << 8 * rank;
      assert_ok(pslite_communicate(team.members[rank],
                                   OPERATION(PSLITE_ALL_REDUCE, BOTH(&numbers[rank][call], 8),
                                             .type = "int64", NOTE(outcome)),
                                   NULL));
    }
    if (!rank) {
      await(member_stats(job->workers[1]).served_requests >= 16);
      assert_int_equal(member_stats(job->workers[0]).requests, 16);
    }
  }
  await(outcome->calls == 2 * CALLS);
  assert_int_equal(outcome->failures, 0);
  for (int call = 0; call < CALLS; call++)
    assert_true(numbers[0][call] == 257L * call && numbers[1][call] == 257L * call);
  job_finish(job);
}

struct caller {
  pthread_t thread;
  pslite_node *node;
  atomic_bool was_called;
};

static void try_to_finish(void *context, pslite_ticket *ticket, pslite_status status) {
  struct caller *caller = context;
  (void)ticket;
  expect_ok(status);
  expect(!pthread_equal(caller->thread, pthread_self()));
  expect_fails(pslite_finish(caller->node), PSLITE_DEADLOCK, "callback");
  caller->was_called = true;
}

/* With one member, nothing else would keep the operation from completing inside the call. */
static void a_callback_runs_outside_the_call_and_may_not_wait(void) {
  struct job *job = job_start(PLAN(.joints = 1));
  struct caller caller = {pthread_self(), job->workers[0]->node, false};
  pslite_communicator *communicator = NULL;
  assert_ok(pslite_communicator_open(caller.node, NULL, &communicator));
  assert_ok(pslite_communicate(
      communicator, OPERATION(PSLITE_BARRIER, .callback = try_to_finish, .context = &caller),
      NULL));
  await(caller.was_called);
  job_finish(job);
}

static uint64_t pushed_bytes(struct job_member *member) {
  pslite_stats stats = member_stats(member);
  return stats.sent_bytes + stats.received_bytes - stats.served_bytes;
}

static void no_member_sends_more_than_two_copies_of_a_broadcast(void) {
  struct job *job = job_start_on_hosts(PLAN(.joints = 6), "aaaabc");
  struct team team = team_open(job, "012345", 0);
  pslite_ticket *tickets[6];
  for (int rank = 0; rank < 6; rank++) {
    char *buffer = test_memory(4 * MIB);
    tickets[rank] =
        start(&team, rank,
              rank == 2 ? OPERATION(PSLITE_BROADCAST, INPUT(buffer, 4 * MIB), .peer = 2)
                        : OPERATION(PSLITE_BROADCAST, OUTPUT(buffer, 4 * MIB), .peer = 2));
  }
  assert_all_succeed(tickets, 6);
  for (int rank = 0; rank < 6; rank++)
    assert_in_range(pushed_bytes(job->workers[rank]), 0, 9 * MIB);
  job_finish(job);
}

/* A member that is alone on its host gets one partial sum from the three on the other host, and
 * sends its own block there once. */
static void a_block_crosses_between_two_hosts_once(void) {
  struct job *job = job_start_on_hosts(PLAN(.joints = 4), "aaab");
  struct team team = team_open(job, "0123", 0);
  pslite_ticket *tickets[4];
  for (int rank = 0; rank < 4; rank++) {
    char *buffer = test_memory(4 * MIB);
    tickets[rank] =
        start(&team, rank, OPERATION(PSLITE_ALL_REDUCE, BOTH(buffer, 4 * MIB), .type = "float32"));
  }
  assert_all_succeed(tickets, 4);
  assert_in_range(pushed_bytes(&job->members[4]), 4 * MIB, 4 * MIB + 64 * KIB);
  assert_in_range(member_stats(&job->members[4]).served_bytes, 4 * MIB, 4 * MIB + 64 * KIB);
  job_finish(job);
}

static void assert_open_fails(pslite_node *node, pslite_communicator_options options,
                              const char *words) {
  pslite_communicator *communicator = NULL;
  options.struct_size = sizeof options;
  assert_fails(pslite_communicator_open(node, &options, &communicator), PSLITE_INVALID, words);
  assert_null(communicator);
}

#define MEMBERS(...)                                                                               \
  (pslite_communicator_options) {                                                                  \
    .members = (int[]){__VA_ARGS__}, .member_count = COUNT(((int[]){__VA_ARGS__}))                 \
  }

static void wrong_members_and_names_are_refused(void) {
  struct job *job = job_start(PLAN(.workers = 1, .joints = 2));
  pslite_node *plain = job->members[1].node, *joint = job->members[2].node;
  int own = pslite_rank(joint, PSLITE_WORKER),
      other = pslite_rank(job->members[3].node, PSLITE_WORKER);
  assert_open_fails(plain, MEMBERS(0), "DMLC_ROLE=joint");
  assert_open_fails(joint, (pslite_communicator_options){0}, "is no server");
  assert_open_fails(joint, MEMBERS(own, 3), "workers are 0 to 2");
  assert_open_fails(joint, MEMBERS(own, own), "twice");
  assert_open_fails(joint, MEMBERS(other), "lacks this node");
  assert_open_fails(joint, (pslite_communicator_options){.timeout = -1}, "`timeout`");
  struct team team = team_open(job, (char[]){(char)('0' + own), 0}, 0);
  pslite_communicator_close(team.members[0]);
  assert_open_fails(
      joint, (pslite_communicator_options){.name = team.name, .members = &own, .member_count = 1},
      "Use a new name");
  assert_fails(perform(pslite_push, job_open_worker(job, own, PSLITE_COMMUNICATOR_APP, 0),
                       TRANSFER(KEY(pslite_rank(joint, PSLITE_SERVER)))),
               PSLITE_REJECTED, "no request of a communicator");
  job_finish(job);
}

static void ignore_request(void *context, pslite_request *request) {
  (void)context;
  (void)request;
}

static void ignore_command(void *context, pslite_message *command) {
  (void)context;
  (void)command;
}

/* The refusals don't depend on whether the node has used the number itself. */
static void reserved_applications_are_refused(void) {
  static const uint32_t apps[] = {0x7fff7ab1, 0xffff7ab1, 0x7fff9b11, 0xffff9b11,
                                  0x7fffc010, 0xffffc010, 0x7fffc011, 0xffffc011};
  static const char *const reasons[] = {"reserved for embedding tables", "reserved for publishing",
                                        "reserved for communicators", "reserved for communicators"};
  struct job *job = job_start(PLAN(.joints = 1));
  pslite_node *node = job->workers[0]->node;
  for (size_t i = 0; i < COUNT(apps); i++) {
    const char *words = reasons[i / 2];
    pslite_server_options server = {
        .struct_size = sizeof server, .app = apps[i], .handle = ignore_request};
    pslite_shard_options shards = {.struct_size = sizeof shards, .app = apps[i]};
    pslite_worker_options options = {.struct_size = sizeof options, .app = apps[i]};
    pslite_worker *worker;
    pslite_group *group;
    assert_fails(pslite_serve(node, &server), PSLITE_INVALID, words);
    assert_fails(pslite_serve_shards(node, &shards), PSLITE_INVALID, words);
    assert_fails(pslite_aggregate(node, &SUMMING(.app = apps[i] & INT32_MAX)), PSLITE_INVALID,
                 words);
    assert_fails(pslite_worker_open(node, &options, &worker), PSLITE_INVALID, words);
    assert_fails(pslite_group_open(node, &options, &group), PSLITE_INVALID, words);
    assert_fails(pslite_accept_loss(node, apps[i], 0), PSLITE_INVALID, words);
  }
  pslite_command command = {
      .struct_size = sizeof command, .roles = PSLITE_SERVER, .app = 0xffffff53};
  assert_fails(pslite_serve_commands(node, command.app, ignore_command, NULL), PSLITE_INVALID,
               "snapshots");
  assert_fails(pslite_send_command(node, &command, NULL), PSLITE_INVALID, "snapshots");
  struct team team = team_open(job, "0", 0);
  assert_team_works(&team);
  job_finish(job);
}

static void wrong_operations_are_refused_and_take_no_turn(void) {
  struct job *job = job_start(PLAN(.joints = 2));
  struct team team = team_open(job, "01", 0);
  char bytes[32];
  pslite_span halves[] = {{bytes, 8}, {bytes + 8, 8}};
  char *large = test_memory(3 * MIB);
  pslite_span shifted[] = {{large + 8, MIB}, {large, MIB}};
  const struct {
    const pslite_operation *operation;
    const char *words;
  } cases[] = {
      {OPERATION(0, .peer = 0), "`kind` is 0"},
      {OPERATION(PSLITE_BARRIER, .deadline = -1), "`deadline`"},
      {OPERATION(PSLITE_BROADCAST, INPUT(bytes, 8), .peer = 2), "ranks are 0 to 1"},
      {OPERATION(PSLITE_SEND, INPUT(bytes, 8), .peer = PSLITE_ANY_MEMBER), "`peer` is -1"},
      {OPERATION(PSLITE_SEND, INPUT(NULL, 8)), "NULL"},
      {OPERATION(PSLITE_SEND, INPUT(bytes, 8), .type = "two words"), "must be a word"},
      {OPERATION(PSLITE_ALL_GATHER, BOTH(bytes, 8)), "an all-gather takes 2"},
      {OPERATION(PSLITE_ALL_REDUCE, BOTH(bytes, 8)), "needs a type"},
      {OPERATION(PSLITE_ALL_REDUCE, BOTH(bytes, 6), .type = "int32"), "no whole number of int32"},
      {OPERATION(PSLITE_ALL_REDUCE, BOTH(bytes, 8), .type = "int32", .reduction = 99),
       "`reduction`"},
      {OPERATION(PSLITE_ALL_REDUCE, BOTH(bytes, 8), .type = "complex64",
                 .reduction = PSLITE_REDUCTION_MAX),
       "does not exist for complex64"},
      {OPERATION(PSLITE_ALL_REDUCE, INPUT(bytes, 8), OUTPUT(bytes + 16, 4), .type = "int8"),
       "own input has 8 bytes"},
      {OPERATION(PSLITE_ALL_REDUCE, INPUT(bytes, 8), OUTPUT(bytes + 4, 8), .type = "int8"),
       "overlap"},
      {OPERATION(PSLITE_ALL_TO_ALL, .inputs = halves, .input_count = 2, .outputs = halves,
                 .output_count = 2),
       "input 1 and output 1 overlap"},
      {OPERATION(PSLITE_ALL_GATHER, INPUT(large + 2 * MIB, MIB), .outputs = shifted,
                 .output_count = 2),
       "outputs 0 and 1 overlap"}};
  for (size_t i = 0; i < COUNT(cases); i++) {
    pslite_ticket *ticket = NULL;
    assert_fails(pslite_communicate(team.members[0], cases[i].operation, &ticket), PSLITE_INVALID,
                 cases[i].words);
    assert_null(ticket);
  }
  assert_fails(pslite_communicate(team.members[0], BARRIER, NULL), PSLITE_INVALID,
               "a ticket or a callback");
  assert_team_works(&team);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {TEST(messages_keep_their_order_within_a_tag),
                                      TEST(a_receive_from_any_member_names_the_sender),
                                      TEST(a_member_may_open_after_the_others_have_called),
                                      TEST(many_are_in_flight_and_few_are_announced),
                                      TEST(a_callback_runs_outside_the_call_and_may_not_wait),
                                      TEST(no_member_sends_more_than_two_copies_of_a_broadcast),
                                      TEST(a_block_crosses_between_two_hosts_once),
                                      TEST(wrong_members_and_names_are_refused),
                                      TEST(reserved_applications_are_refused),
                                      TEST(wrong_operations_are_refused_and_take_no_turn)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
