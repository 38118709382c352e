/* Calls that differ, and members that are late, stalled, lost or finished. */
#include "communicator/team.h"
#include "support/probe.h"

/* Long enough for the members to tell each other whom they wait for. */
static double short_timeout(void) {
  return patience() / 60;
}

static void assert_all_fail(pslite_ticket **tickets, int count, pslite_status status,
                            const char *words) {
  for (int i = 0; i < count; i++)
    assert_fails(settle(tickets[i]), status, words);
}

/* Ranks 0 and 1 make the first call of each pair, and rank 2 the second. */
static void different_calls_fail_on_every_member(void) {
  struct job *job = job_start(PLAN(.joints = 3));
  struct team team = team_open(job, "012", 0);
  char *in = patterned(LARGE_SIZE, 1), *out = test_memory(LARGE_SIZE),
       *zeros = test_memory(LARGE_SIZE);
#define SUM(size, ...) OPERATION(PSLITE_ALL_REDUCE, INPUT(in, size), OUTPUT(out, size), __VA_ARGS__)
  const struct {
    const pslite_operation *usual, *odd;
    const char *words;
  } cases[] = {{SUM(8, .type = "int32"), BARRIER,
                "called an all-reduce (sum) of 8 bytes of int32, but rank 2 called a barrier"},
               {SUM(8, .type = "int32"), SUM(8, .type = "float32"),
                "of int32, but rank 2 called an all-reduce (sum) of 8 bytes of float32"},
               {SUM(LARGE_SIZE, .type = "int8"), SUM(MIB, .type = "int8"),
                "rank 2 called an all-reduce (sum) of 1048576 bytes"},
               {SUM(LARGE_SIZE, .type = "int8"),
                SUM(LARGE_SIZE, .type = "int8", .reduction = PSLITE_REDUCTION_MAX),
                "rank 2 called an all-reduce (max)"},
               {OPERATION(PSLITE_BROADCAST, OUTPUT(out, 8), .peer = 2),
                OPERATION(PSLITE_BROADCAST, OUTPUT(out, 8), .peer = 1),
                "with root 2, but rank 2 called a broadcast of 8 bytes with root 1"},
               {OPERATION(PSLITE_GATHER, INPUT(in, 8), .peer = 2),
                OPERATION(PSLITE_BROADCAST, INPUT(in, 8), .peer = 2),
                "called a gather of 8 bytes with root 2, but rank 2 called a broadcast"}};
  for (size_t i = 0; i < COUNT(cases); i++) {
    pslite_ticket *tickets[3];
    for (int rank = 0; rank < 3; rank++)
      tickets[rank] = start(&team, rank, rank == 2 ? cases[i].odd : cases[i].usual);
    assert_all_fail(tickets, 3, PSLITE_REJECTED, cases[i].words);
    assert_true(memcmp(out, zeros, LARGE_SIZE) == 0);
    assert_team_works(&team);
  }
  job_finish(job);
}

/* Rank 1 agrees with both other members. */
static void a_wrong_size_between_two_members_fails_the_third(void) {
  struct job *job = job_start(PLAN(.joints = 3));
  struct team team = team_open(job, "012", 0);
  char bytes[3][8] = {{0}};
  pslite_ticket *tickets[] = {start(&team, 1, OPERATION(PSLITE_BROADCAST, OUTPUT(bytes[1], 8))),
                              start(&team, 2, OPERATION(PSLITE_BROADCAST, OUTPUT(bytes[2], 4))),
                              start(&team, 0, OPERATION(PSLITE_BROADCAST, INPUT(bytes[0], 8)))};
  assert_all_fail(tickets, 3, PSLITE_REJECTED, "Rank 0 has 8 bytes for rank 2, which expects 4");
  tickets[0] = start(&team, 0, OPERATION(PSLITE_SEND, INPUT(bytes[0], 8), .peer = 1));
  tickets[1] = start(&team, 1, OPERATION(PSLITE_RECEIVE, OUTPUT(bytes[1], 4)));
  assert_all_fail(tickets, 2, PSLITE_REJECTED,
                  "a send of 8 bytes with tag 0, but rank 1 called a receive of 4");
  struct team ours = team_describe(job, "01", 0), theirs = ours;
  theirs.workers[0] = 1;
  theirs.workers[1] = 0;
  team_open_member(&ours, 0);
  team_open_member(&theirs, 0);
  tickets[0] = start(&ours, 0, BARRIER);
  tickets[1] = start(&theirs, 0, BARRIER);
  assert_all_fail(tickets, 2, PSLITE_REJECTED, "different lists of members");
  job_finish(job);
}

static void a_timeout_names_the_member_that_has_not_called(void) {
  struct job *job = job_start(PLAN(.joints = 3));
  struct team team = team_open(job, "120", 0);
  pslite_ticket *tickets[] = {
      start(&team, 2, BARRIER),
      start(&team, 0, OPERATION(PSLITE_BARRIER, .deadline = short_timeout()))};
  assert_all_fail(tickets, 2, PSLITE_TIMED_OUT, "because rank 1 (worker 2 at ");
  /* This message follows the news of the failure. Without that news, the barrier would succeed. */
  pslite_ticket *sent = start(&team, 0, OPERATION(PSLITE_SEND, INPUT(NULL, 0), .peer = 1));
  assert_ok(settle(start(&team, 1, OPERATION(PSLITE_RECEIVE, OUTPUT(NULL, 0)))));
  assert_ok(settle(sent));
  assert_fails(settle(start(&team, 1, BARRIER)), PSLITE_TIMED_OUT, "has not called it");
  assert_team_works(&team);
  job_finish(job);
}

/* Worker 1 is late only because it waits for worker 2 in another communicator. */
static void a_timeout_looks_past_a_member_that_waits_too(void) {
  struct job *job = job_start(PLAN(.joints = 3));
  struct team first = team_open(job, "01", short_timeout()), second = team_open(job, "12", 0);
  pslite_ticket *waiting = start(&second, 0, OPERATION(PSLITE_RECEIVE, OUTPUT(NULL, 0), .peer = 1));
  assert_fails(settle(start(&first, 0, BARRIER)), PSLITE_TIMED_OUT, "because worker 2 at ");
  assert_ok(settle(start(&second, 1, OPERATION(PSLITE_SEND, INPUT(NULL, 0)))));
  assert_ok(settle(waiting));
  job_finish(job);
}

/* The last rank has called, but then takes no pieces. The middle rank only passes them on. */
static void a_timeout_names_a_member_that_has_stalled(void) {
  struct job *job = job_start(PLAN(.joints = 3));
  struct probe *probe = probe_open(job);
  struct team team = team_open(job, "012", 0);
  assert_team_works(&team);
  pslite_ticket *blocker = probe_block(probe, pslite_rank(job->workers[2]->node, PSLITE_SERVER));
  char *buffers[3];
  pslite_ticket *tickets[3];
  for (int rank = 2; rank >= 0; rank--) {
    char *buffer = buffers[rank] = must_allocate(LARGE_SIZE);
    tickets[rank] = start(
        &team, rank,
        rank ? OPERATION(PSLITE_BROADCAST, OUTPUT(buffer, LARGE_SIZE))
             : OPERATION(PSLITE_BROADCAST, INPUT(buffer, LARGE_SIZE), .deadline = short_timeout()));
  }
  for (int rank = 0; rank < 3; rank++) {
    probe->open = rank == 2;
    assert_fails(settle(tickets[rank]), PSLITE_TIMED_OUT, "because rank 2 (worker 2 at ");
    assert_contains(pslite_last_error(), "does not answer");
    free(buffers[rank]);
  }
  (void)settle(blocker);
  job_finish(job);
}

/* Stops a worker's thread once the worker has sent part of a message. */
struct stall {
  struct job_member *member;
  pslite_worker *worker;
  uint64_t key;
  atomic_bool has_begun, is_over;
};

static void stall_when_sending(void *context, pslite_ticket *ticket, pslite_status status) {
  struct stall *stall = context;
  (void)ticket;
  (void)status;
  pslite_stats stats = {.struct_size = sizeof stats};
  expect_ok(pslite_get_stats(stall->member->node, &stats));
  if (stats.sent_bytes < 200 * KIB) {
    expect_ok(pslite_push(
        stall->worker, TRANSFER(KEY(stall->key), .callback = stall_when_sending, .context = stall),
        NULL));
    return;
  }
  stall->has_begun = true;
  wait_at_gate(&stall->is_over);
}

static void a_buffer_comes_back_from_a_sender_that_stalls_within_a_piece(void) {
  const size_t size = 7 * MIB;
  struct job *job = job_start(PLAN(.joints = 2, .settings = {"PSLITE_WINDOW=64K"}));
  struct team team = team_open(job, "01", 0);
  struct stall stall = {job->workers[0], probe_open(job)->worker,
                        (uint64_t)pslite_rank(job->workers[1]->node, PSLITE_SERVER), false, false};
  char *out = must_allocate(size), *values = test_memory(size);
  pslite_ticket *receive = start(&team, 1, OPERATION(PSLITE_RECEIVE, OUTPUT(out, size)));
  stall_when_sending(&stall, NULL, PSLITE_OK);
  pslite_ticket *send = start(&team, 0, OPERATION(PSLITE_SEND, INPUT(values, size), .peer = 1));
  await(stall.has_begun);
  assert_ok(pslite_cancel(receive));
  assert_fails(settle(receive), PSLITE_CANCELLED, "");
  free(out);
  stall.is_over = true;
  assert_int_not_equal(settle(send), PSLITE_OK);
  assert_team_works(&team);
  job_finish(job);
}

static void a_loss_fails_only_what_needs_the_lost_member(void) {
  struct job *job = job_start(PLAN(.joints = 3));
  struct team all = team_open(job, "012", 0), pair = team_open(job, "10", 0);
  struct outcome *outcome = test_memory(sizeof *outcome);
  assert_ok(pslite_communicate(
      all.members[2], OPERATION(PSLITE_RECEIVE, OUTPUT(NULL, 0), .tag = 1, NOTE(outcome)), NULL));
  pslite_ticket *tickets[] = {
      start(&all, 0, BARRIER), start(&all, 1, BARRIER),
      start(&all, 0, OPERATION(PSLITE_SEND, INPUT(NULL, 0), .peer = 2)),
      start(&all, 1, OPERATION(PSLITE_RECEIVE, OUTPUT(NULL, 0), .peer = 2)),
      start(&all, 1, OPERATION(PSLITE_RECEIVE, OUTPUT(NULL, 0), .peer = PSLITE_ANY_MEMBER))};
  pslite_ticket *unaffected = start(&all, 0, OPERATION(PSLITE_RECEIVE, OUTPUT(NULL, 0), .peer = 1));
  member_leave(job->workers[2], "it has had enough");
  assert_true(outcome->calls == 1 && outcome->status == PSLITE_FINISHED);
  for (size_t i = 0; i < COUNT(tickets); i++) {
    assert_int_not_equal(settle(tickets[i]), PSLITE_OK);
    assert_contains(pslite_last_error(), "rank 2");
  }
  assert_fails(settle(start(&all, 0, BARRIER)), PSLITE_PEER_LOST, "rank 2 is gone");
  assert_ok(settle(start(&all, 1, OPERATION(PSLITE_SEND, INPUT(NULL, 0)))));
  assert_ok(settle(unaffected));
  assert_team_works(&pair);
  job_finish_with(job, PSLITE_PEER_LOST);
}

/* The member that finishes has opened a communicator in only one of the passes. */
static void a_member_that_finishes_fails_what_waits_for_it(void) {
  for (int has_opened = 0; has_opened < 2; has_opened++) {
    struct job *job = job_start(PLAN(.joints = 2));
    struct team team = team_describe(job, "01", 0);
    for (int rank = 0; rank <= has_opened; rank++)
      team_open_member(&team, rank);
    pslite_ticket *tickets[] = {
        start(&team, 0, BARRIER),
        start(&team, 0, OPERATION(PSLITE_SEND, INPUT(NULL, 0), .peer = 1)),
        start(&team, 0, OPERATION(PSLITE_RECEIVE, OUTPUT(NULL, 0), .peer = 1)),
        start(&team, 0, OPERATION(PSLITE_RECEIVE, OUTPUT(NULL, 0), .peer = PSLITE_ANY_MEMBER))};
    member_begin_finish(job->workers[1]);
    for (size_t i = 0; i < COUNT(tickets); i++) {
      assert_int_not_equal(settle(tickets[i]), PSLITE_OK);
      assert_contains(pslite_last_error(), "finish");
    }
    job_finish(job);
  }
}

static void closing_fails_the_operations_of_both_sides(void) {
  struct job *job = job_start(PLAN(.joints = 2));
  struct team team = team_open(job, "01", 0);
  pslite_ticket *own = start(&team, 1, OPERATION(PSLITE_RECEIVE, OUTPUT(NULL, 0), .tag = 1));
  pslite_ticket *tickets[] = {start(&team, 0, BARRIER),
                              start(&team, 0, OPERATION(PSLITE_SEND, INPUT(NULL, 0), .peer = 1)),
                              NULL};
  assert_pending(pslite_wait(tickets[0], A_MOMENT));
  pslite_communicator_close(team.members[1]);
  tickets[2] = start(&team, 0, BARRIER);
  assert_fails(settle(own), PSLITE_CANCELLED, "closed");
  assert_all_fail(tickets, 3, PSLITE_REJECTED, "it has closed the communicator");
  job_finish(job);
}

static void a_send_that_has_timed_out_is_not_received(void) {
  struct job *job = job_start(PLAN(.joints = 2));
  struct team team = team_open(job, "01", 0);
  char bytes[] = {1, 2, 0};
  assert_fails(
      settle(start(&team, 0,
                   OPERATION(PSLITE_SEND, INPUT(bytes, 1), .peer = 1, .deadline = A_MOMENT))),
      PSLITE_TIMED_OUT, "has not received the message");
  assert_team_works(&team);
  pslite_ticket *tickets[] = {
      start(&team, 0, OPERATION(PSLITE_SEND, INPUT(bytes + 1, 1), .peer = 1)),
      start(&team, 1, OPERATION(PSLITE_RECEIVE, OUTPUT(bytes + 2, 1)))};
  assert_all_succeed(tickets, 2);
  assert_int_equal(bytes[2], 2);
  job_finish(job);
}

/* Rank 0 cancels, or at last leaves, at some moment. Each member then frees its tensor at once. */
static void a_member_that_gives_up_causes_no_wrong_sum(void) {
  struct job *job = job_start_on_hosts(PLAN(.joints = 4), "aabb");
  struct team team = team_open(job, "0123", 0);
  uint64_t random = test_seed();
  for (size_t left = rounds(20); left--;) {
    char *tensors[4];
    pslite_ticket *tickets[4];
    for (int rank = 0; rank < 4; rank++)
      tensors[rank] = memset(must_allocate(LARGE_SIZE), 1 << rank, LARGE_SIZE);
    for (int rank = 0; rank < 4; rank++)
      tickets[rank] =
          start(&team, rank,
                OPERATION(PSLITE_ALL_REDUCE, BOTH(tensors[rank], LARGE_SIZE), .type = "int8"));
    sleep_for(1e-5 * (double)(1 << random_below(&random, 11)));
    if (left)
      assert_ok(pslite_cancel(tickets[0]));
    else
      member_leave(job->workers[0], NULL);
    for (int rank = 0; rank < 4; rank++) {
      char *tensor = tensors[rank];
      if ((left || rank) && settle(tickets[rank]) == PSLITE_OK)
        assert_true(tensor[0] == 15 && memcmp(tensor, tensor + 1, LARGE_SIZE - 1) == 0);
      free(memset(tensor, 0x70, LARGE_SIZE));
    }
  }
  job_finish_with(job, PSLITE_PEER_LOST);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(different_calls_fail_on_every_member),
      TEST(a_wrong_size_between_two_members_fails_the_third),
      TEST(a_timeout_names_the_member_that_has_not_called),
      TEST(a_timeout_looks_past_a_member_that_waits_too),
      TEST(a_timeout_names_a_member_that_has_stalled),
      TEST(a_buffer_comes_back_from_a_sender_that_stalls_within_a_piece),
      TEST(a_loss_fails_only_what_needs_the_lost_member),
      TEST(a_member_that_finishes_fails_what_waits_for_it),
      TEST(closing_fails_the_operations_of_both_sides),
      TEST(a_send_that_has_timed_out_is_not_received),
      TEST(a_member_that_gives_up_causes_no_wrong_sum)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
