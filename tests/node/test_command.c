/* Small commands between nodes. */
#include "support/job.h"
#include "support/requests.h"

#define COMMAND(...) (&(pslite_command){.struct_size = sizeof(pslite_command), __VA_ARGS__})
#define TO(to_roles, to_rank, desk) .roles = (to_roles), .rank = (to_rank), .app = (desk)->app
#define COLLECT(replies) .replied = collect, .context = (replies)

enum { ECHO = 0, HOLD = -1, REJECT = -2, TWICE = -3 };

/* Every node of a job echoes the commands of one application. */
struct desk {
  uint32_t app;
  atomic_int received;
  atomic_int last_command, last_rank;
  atomic_uint last_role;
  _Atomic(pslite_message *) held;
};

struct replies {
  atomic_int count;
  atomic_uint ranks[PSLITE_WORKER + 1]; /* a bit for each rank that replied, by role */
  size_t size;                          /* of the pattern that each must hold */
  atomic_int count_at_callback;
};

static void handle(void *context, pslite_message *command) {
  struct desk *desk = context;
  int32_t number = command->command;
  expect(command->app == desk->app && ((const char *)command->body)[command->body_size] == '\0');
  expect(number <= 0 || number == desk->last_command + 1);
  desk->last_command = number;
  desk->last_role = command->role;
  desk->last_rank = command->rank;
  desk->received++;
  if (number == HOLD)
    desk->held = command;
  else if (number == REJECT)
    expect_ok(pslite_reject_command(command, "not today"));
  else
    expect_ok(pslite_reply_command(command, command->body, command->body_size));
  if (number == TWICE)
    expect_fails(pslite_reply_command(command, NULL, 0), PSLITE_INVALID, "");
}

static void collect(void *context, const pslite_message *reply) {
  struct replies *replies = context;
  expect(reply->body_size == replies->size && pattern_matches(reply->body, reply->body_size, 1));
  expect(((const char *)reply->body)[reply->body_size] == '\0');
  replies->ranks[reply->role] |= 1U << reply->rank;
  replies->count++;
}

static void after_replies(void *context, pslite_ticket *ticket, pslite_status status) {
  struct replies *replies = context;
  (void)ticket;
  expect_ok(status);
  replies->count_at_callback = replies->count;
}

static struct desk *make_desk(struct job *job) {
  struct desk *desk = job_memory(job, sizeof *desk);
  desk->app = ++job->last_app;
  return desk;
}

static struct desk *open_desk(struct job *job) {
  struct desk *desk = make_desk(job);
  for (int i = 0; i < job->member_count; i++)
    assert_ok(pslite_serve_commands(job->members[i].node, desk->app, handle, desk));
  return desk;
}

static pslite_ticket *send_from(struct job_member *member, const pslite_command *command) {
  pslite_ticket *ticket = NULL;
  assert_ok(pslite_send_command(member->node, command, &ticket));
  return ticket;
}

static void any_node_can_command_any_node(void) {
  struct job *job = job_shared();
  struct desk *desk = open_desk(job);
  for (int from = 0; from < job->member_count; from++)
    for (int to = 0; to < job->member_count; to++) {
      struct job_member *sender = &job->members[from];
      unsigned role = job->members[to].roles;
      int rank = pslite_rank(job->members[to].node, role);
      struct replies replies = {.size = 9};
      assert_ok(settle(send_from(sender, COMMAND(TO(role, rank, desk), .body = patterned(9, 1),
                                                 .body_size = 9, COLLECT(&replies)))));
      assert_true(replies.count == 1 && replies.ranks[role] == 1U << rank);
      assert_int_equal(desk->last_role, sender->roles);
      assert_int_equal(desk->last_rank, pslite_rank(sender->node, sender->roles));
    }
  assert_int_equal(desk->received, 25);
}

static void a_command_reaches_every_node_of_its_roles_once(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1, .joints = 1));
  struct desk *desk = open_desk(job);
  struct job_member *joint = &job->members[3];
  const int addressees[] = {0, 1, 2, 3, 2, 3, 3, 4};
  for (unsigned roles = 1; roles < COUNT(addressees); roles++) {
    struct replies replies = {0};
    desk->received = 0;
    assert_ok(settle(send_from(joint, COMMAND(TO(roles, PSLITE_EVERY_RANK, desk), COLLECT(&replies),
                                              .callback = after_replies))));
    assert_int_equal(desk->received, addressees[roles]);
    assert_int_equal(replies.count_at_callback, addressees[roles]);
    assert_int_equal(desk->last_role, PSLITE_WORKER);
    assert_int_equal(replies.ranks[PSLITE_WORKER], roles & PSLITE_WORKER ? 3 : 0);
    unsigned servers = roles & PSLITE_SERVER ? 3 : 0;
    if (roles & PSLITE_WORKER)
      servers &= ~(1U << pslite_rank(joint->node, PSLITE_SERVER));
    assert_int_equal(replies.ranks[PSLITE_SERVER], servers);
  }
  job_finish(job);
}

static void commands_wait_for_the_handler_and_keep_their_order(void) {
  struct job *job = job_shared();
  struct desk *desk = make_desk(job);
  int count = (int)rounds(200);
  pslite_ticket *first =
      send_from(job->workers[0], COMMAND(TO(PSLITE_SERVER, 1, desk), .command = 1));
  assert_pending(pslite_wait(first, A_MOMENT));
  for (int number = 2; number <= count; number++) {
    if (number == count / 2)
      assert_ok(pslite_serve_commands(job->servers[1]->node, desk->app, handle, desk));
    assert_ok(pslite_send_command(job->workers[0]->node,
                                  COMMAND(TO(PSLITE_SERVER, 1, desk), .command = number), NULL));
  }
  assert_ok(settle(first));
  assert_ok(settle(send_from(job->workers[0], COMMAND(TO(PSLITE_SERVER, 1, desk)))));
  assert_int_equal(desk->received, count + 1);
}

static void the_body_is_copied_and_may_be_answered_later(void) {
  struct job *job = job_shared();
  struct desk *desk = open_desk(job);
  struct replies replies = {.size = 1000};
  char *body = patterned(1000, 1);
  pslite_ticket *ticket =
      send_from(job->servers[0], COMMAND(TO(PSLITE_WORKER, 1, desk), .command = HOLD, .body = body,
                                         .body_size = 1000, COLLECT(&replies)));
  memset(body, 0, 1000);
  await(desk->held != NULL);
  assert_pending(pslite_wait(ticket, A_MOMENT));
  pslite_message *command = desk->held;
  assert_invalid(pslite_reply_command(command, NULL, 5));
  assert_ok(pslite_reply_command(command, command->body, command->body_size));
  assert_ok(settle(ticket));
  assert_int_equal(replies.count, 1);
}

static void a_rejection_fails_the_command(void) {
  struct job *job = job_shared();
  struct desk *desk = open_desk(job);
  pslite_ticket *ticket =
      send_from(job->workers[0], COMMAND(TO(PSLITE_SERVER, 1, desk), .command = REJECT));
  assert_fails(pslite_wait(ticket, patience()), PSLITE_REJECTED, "not today");
  assert_fails(settle(ticket), PSLITE_REJECTED, "server 1");
}

static void a_command_can_be_cancelled(void) {
  struct job *job = job_shared();
  struct desk *desk = open_desk(job);
  struct replies replies = {0};
  pslite_ticket *ticket = send_from(
      job->workers[0], COMMAND(TO(PSLITE_SERVER, 0, desk), .command = HOLD, COLLECT(&replies)));
  await(desk->held != NULL);
  assert_ok(pslite_cancel(ticket));
  assert_fails(settle(ticket), PSLITE_CANCELLED, "");
  assert_ok(pslite_reply_command(desk->held, NULL, 0));
  assert_ok(settle(send_from(job->workers[0], COMMAND(TO(PSLITE_SERVER, 0, desk)))));
  assert_int_equal(replies.count, 0);
}

static void a_body_may_be_as_large_as_the_limit(void) {
  struct job *job = job_shared();
  struct desk *desk = open_desk(job);
  struct replies replies = {.size = PSLITE_MAX_COMMAND_SIZE};
  pslite_command *command =
      COMMAND(TO(PSLITE_SERVER, 0, desk), .body = patterned(PSLITE_MAX_COMMAND_SIZE + 1, 1),
              .body_size = PSLITE_MAX_COMMAND_SIZE, COLLECT(&replies));
  assert_ok(settle(send_from(job->workers[0], command)));
  assert_int_equal(replies.count, 1);
  command->body_size++;
  assert_fails(pslite_send_command(job->workers[0]->node, command, NULL), PSLITE_LIMIT, "16");
}

static void wrong_command_calls_are_refused(void) {
  struct job *job = job_shared();
  struct desk *desk = open_desk(job);
  pslite_node *node = job->workers[0]->node;
  assert_invalid(pslite_send_command(NULL, COMMAND(TO(PSLITE_SERVER, 0, desk)), NULL));
  assert_invalid(pslite_send_command(node, NULL, NULL));
  assert_invalid(pslite_send_command(node, COMMAND(TO(0, 0, desk)), NULL));
  assert_invalid(pslite_send_command(node, COMMAND(TO(8, 0, desk)), NULL));
  assert_invalid(pslite_send_command(node, COMMAND(TO(JOINT, 0, desk)), NULL));
  assert_invalid(pslite_send_command(node, COMMAND(TO(PSLITE_SERVER, 2, desk)), NULL));
  assert_invalid(pslite_send_command(node, COMMAND(TO(PSLITE_SERVER, -2, desk)), NULL));
  assert_invalid(
      pslite_send_command(node, COMMAND(TO(PSLITE_SERVER, 0, desk), .body_size = 4), NULL));
  assert_invalid(pslite_serve_commands(node, desk->app, handle, desk));
  assert_invalid(pslite_serve_commands(node, 9999, NULL, NULL));
  assert_invalid(pslite_reply_command(NULL, NULL, 0));
  assert_invalid(pslite_reject_command(NULL, "no"));
  assert_ok(
      settle(send_from(job->workers[0], COMMAND(TO(PSLITE_SERVER, 0, desk), .command = TWICE))));
  assert_int_equal(desk->received, 1);
}

static void a_command_fails_if_its_addressee_finishes_without_a_handler(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  pslite_ticket *ticket = send_from(job->workers[0], COMMAND(TO(PSLITE_SERVER, 0, make_desk(job))));
  assert_pending(pslite_wait(ticket, A_MOMENT));
  member_begin_finish(job->servers[0]);
  assert_fails(settle(ticket), PSLITE_FINISHED, "server 0");
  job_finish(job);
}

static void a_command_completes_when_its_addressee_is_lost(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1));
  struct desk *desk = make_desk(job);
  struct replies replies = {0};
  assert_ok(pslite_serve_commands(job->servers[0]->node, desk->app, handle, desk));
  pslite_command *command = COMMAND(TO(PSLITE_SERVER, PSLITE_EVERY_RANK, desk), COLLECT(&replies));
  pslite_ticket *ticket = send_from(job->workers[0], command);
  await(replies.count == 1);
  member_leave(job->servers[1], NULL);
  assert_fails(settle(ticket), PSLITE_PEER_LOST, "server 1 at ");
  assert_fails(settle(send_from(job->workers[0], command)), PSLITE_PEER_LOST, "server 1 at ");
  assert_int_equal(replies.count, 2);
  job_finish_with(job, PSLITE_PEER_LOST);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(any_node_can_command_any_node),
      TEST(a_command_reaches_every_node_of_its_roles_once),
      TEST(commands_wait_for_the_handler_and_keep_their_order),
      TEST(the_body_is_copied_and_may_be_answered_later),
      TEST(a_rejection_fails_the_command),
      TEST(a_command_can_be_cancelled),
      TEST(a_body_may_be_as_large_as_the_limit),
      TEST(wrong_command_calls_are_refused),
      TEST(a_command_fails_if_its_addressee_finishes_without_a_handler),
      TEST(a_command_completes_when_its_addressee_is_lost),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
