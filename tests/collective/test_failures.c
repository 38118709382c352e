/* What a group does when workers disagree, give up or go: it tells everyone, and never hangs. */
#include "collective/protocol.h"
#include "collective/rig.h"
#include "pslite/compose.h"

#define LARGE (12 * MIB)

static pslite_ticket *start_zeros(const struct rig *rig, int rank, size_t size) {
  void *tensor = test_memory(size);
  return start_reduce(rig, rank, COLLECTIVE(IN_PLACE(tensor, size)));
}

static void assert_still_works(const struct rig *rig) {
  float numbers[] = {1, 2}, before = pull_float(rig, 9);
  pslite_ticket *tickets[2];
  for (int rank = 0; rank < 2; rank++)
    tickets[rank] = start_reduce(rig, rank, COLLECTIVE(IN_PLACE(&numbers[rank], 4)));
  assert_all_succeed(tickets, 2);
  for (int rank = 0; rank < 2; rank++)
    tickets[rank] = start_round(rig, rank, TRANSFER(KEY(9), VALUES(&numbers[rank], 4)));
  assert_all_succeed(tickets, 2);
  assert_true(pull_float(rig, 9) == before + 6);
}

static void calls_that_differ_fail_for_both_workers(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  const struct {
    pslite_collective second;
    const char *words;
  } cases[] = {{{.size = LARGE - MIB}, "differ in size"},
               {{.size = 4}, "differ in size"},
               {{.size = LARGE, .type = PSLITE_INT32}, "int32"},
               {{.size = LARGE, .rule = PSLITE_AVERAGE}, "differ in rule: "},
               {{.size = LARGE, .block_size = 64}, "differ in block size"},
               {{.size = LARGE, .root = 1}, "differ in kind"}};
  void *tensors[] = {test_memory(LARGE), test_memory(LARGE)};
  for (size_t i = 0; i < COUNT(cases); i++) {
    pslite_collective second = cases[i].second;
    second.struct_size = sizeof second;
    second.values = second.out = tensors[1];
    pslite_ticket *tickets[] = {
        start_reduce(&rig, 0,
                     COLLECTIVE(IN_PLACE(tensors[0], LARGE), .block_size = 2 * second.block_size)),
        (second.root ? start_broadcast : start_reduce)(&rig, 1, &second)};
    for (int rank = 0; rank < 2; rank++)
      assert_fails(settle(tickets[rank]), PSLITE_REJECTED, cases[i].words);
  }
  pslite_ticket *roots[2];
  for (int rank = 0; rank < 2; rank++)
    roots[rank] = start_broadcast(&rig, rank, COLLECTIVE(IN_PLACE(tensors[rank], 8), .root = rank));
  for (int rank = 0; rank < 2; rank++)
    assert_fails(settle(roots[rank]), PSLITE_REJECTED, "differ in root");
  const char *const names[] = {"float32", "int32"};
  for (int rank = 0; rank < 2; rank++)
    roots[rank] = start_broadcast(&rig, rank,
                                  COLLECTIVE(IN_PLACE(tensors[rank], 8), .type_name = names[rank]));
  for (int rank = 0; rank < 2; rank++) {
    assert_fails(settle(roots[rank]), PSLITE_REJECTED, names[0]);
    assert_contains(pslite_last_error(), names[1]);
  }
  assert_still_works(&rig);
}

static void a_mismatch_names_both_workers_when_only_the_second_names_a_type(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  float numbers[2] = {0};
  pslite_ticket *first = start_broadcast(&rig, 0, COLLECTIVE(IN_PLACE(&numbers[0], 4)));
  rig_flush(&rig, 0);
  pslite_ticket *second = start_broadcast(
      &rig, 1, COLLECTIVE(IN_PLACE(&numbers[1], 4), .root = 1, .type_name = "float32"));
  assert_fails(settle(second), PSLITE_REJECTED, "workers 0 and 1 differ in root");
  assert_fails(settle(first), PSLITE_REJECTED, "workers 0 and 1 differ in root");
}

static void a_latecomer_learns_why_a_worker_gave_up(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  float *number = test_memory(4);
  *number = 1000;
  pslite_ticket *cancelled = start_zeros(&rig, 0, LARGE);
  assert_fails(settle(start_reduce(&rig, 0, COLLECTIVE(IN_PLACE(number, 4), .deadline = 0.02))),
               PSLITE_TIMED_OUT, "an all-reduce failed");
  assert_fails(settle(start_round(&rig, 0, TRANSFER(KEY(9), VALUES(number, 4), .deadline = 0.02))),
               PSLITE_TIMED_OUT, "a round failed");
  assert_pending(pslite_test(cancelled));
  rig_flush(&rig, 0);
  assert_ok(pslite_cancel(cancelled));
  assert_fails(settle(cancelled), PSLITE_CANCELLED, "cancelled");
  rig_flush(&rig, 0);
  assert_fails(settle(start_zeros(&rig, 1, LARGE)), PSLITE_REJECTED, "worker 0 gave up");
  assert_fails(settle(start_zeros(&rig, 1, 4)), PSLITE_REJECTED, "deadline passed");
  assert_fails(settle(start_round(&rig, 1, TRANSFER())), PSLITE_REJECTED, "worker 0 gave up");
  assert_true(pull_float(&rig, 9) == 0);
  assert_still_works(&rig);
}

static void a_latecomer_to_a_forgotten_failure_does_not_wait(void) {
  enum { MORE_THAN_ARE_REMEMBERED = 1030 };
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct rig rig = rig_open(job, SUMMING());
  float *number = test_memory(4);
  rig_flush(&rig, 0);
  for (int i = 0; i < MORE_THAN_ARE_REMEMBERED; i++) {
    pslite_ticket *ticket = start_reduce(&rig, 0, COLLECTIVE(IN_PLACE(number, 4)));
    assert_ok(pslite_cancel(ticket));
    assert_fails(settle(ticket), PSLITE_CANCELLED, "cancelled");
  }
  rig_flush(&rig, 0);
  for (int i = 0; i < MORE_THAN_ARE_REMEMBERED; i++)
    assert_fails(settle(start_reduce(&rig, 1, COLLECTIVE(IN_PLACE(number, 4)))), PSLITE_REJECTED,
                 i ? "" : "later calls have failed");
  assert_still_works(&rig);
  job_finish(job);
}

static void a_bad_share_fails_the_round_and_leaves_no_trace(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  const float numbers[] = {50, 60};
  pslite_ticket *good = start_round(&rig, 0, TRANSFER(KEY(9), VALUES(numbers, 4)));
  rig_flush(&rig, 0);
  assert_fails(settle(start_round(&rig, 1, TRANSFER(KEY(9), VALUES(numbers, 8)))), PSLITE_REJECTED,
               "in worker 1's share, the value of key 9 has 8 bytes");
  assert_fails(settle(good), PSLITE_REJECTED, "in worker 1's share");
  assert_true(pull_float(&rig, 9) == 0);
  assert_still_works(&rig);
}

static void a_lost_worker_fails_all_who_wait_until_it_is_replaced(void) {
  struct job *job =
      job_start(PLAN(.servers = 2, .workers = 2, .settings = {"PSLITE_REJOIN_TIMEOUT=60"}));
  struct rig rig = rig_open(job, SUMMING());
  const float number = 1000;
  assert_still_works(&rig);
  pslite_ticket *waiting[] = {start_zeros(&rig, 0, LARGE),
                              start_round(&rig, 0, TRANSFER(KEY(9), VALUES(&number, 4)))};
  rig_flush(&rig, 0);
  struct job_member *lost = job->workers[1];
  member_leave(lost, "a test");
  for (size_t i = 0; i < COUNT(waiting); i++)
    assert_fails(settle(waiting[i]), PSLITE_PEER_LOST, "worker 1 was lost");
  assert_fails(settle(start_zeros(&rig, 0, 4)), PSLITE_PEER_LOST, "worker 1 was lost");
  assert_true(pull_float(&rig, 9) == 6);

  lost->setting = "PSLITE_RANK=1";
  member_begin_start(lost);
  assert_ok(member_join(lost));
  for (int rank = 0; rank < 2; rank++)
    member_begin_barrier(job->workers[rank], PSLITE_WORKER);
  for (int rank = 0; rank < 2; rank++)
    assert_ok(member_join(job->workers[rank]));
  assert_fails(settle(start_zeros(&rig, 0, 4)), PSLITE_PEER_LOST, " was lost");
  for (int rank = 0; rank < 2; rank++)
    rig.groups[rank] = rig_open_group(&rig, job->workers[rank]->node, 0);
  assert_still_works(&rig);
  job_finish(job);
}

struct waiter {
  pslite_ticket *ticket;
  atomic_bool is_waiting, is_done;
};

static void wait_in_handler(void *context, pslite_message *command) {
  struct waiter *waiter = context;
  expect_ok(pslite_reply_command(command, NULL, 0));
  waiter->is_waiting = true;
  expect(pslite_wait(waiter->ticket, patience()) == PSLITE_PEER_LOST);
  waiter->is_done = true;
}

static void a_loss_ends_a_wait_on_the_servers_own_callback_thread(void) {
  struct job *job = job_start(PLAN(.joints = 1, .workers = 1));
  struct rig rig = rig_open(job, SUMMING());
  pslite_node *joint = job->servers[0]->node;
  int rank = pslite_rank(joint, PSLITE_WORKER);
  struct waiter *waiter = job_memory(job, sizeof *waiter);
  waiter->ticket = start_zeros(&rig, rank, 4);
  rig_flush(&rig, rank);
  assert_ok(pslite_serve_commands(joint, rig.app, wait_in_handler, waiter));
  pslite_command command = {.struct_size = sizeof command, .roles = PSLITE_SERVER, .app = rig.app};
  assert_ok(pslite_send_command(joint, &command, NULL));
  await(waiter->is_waiting);
  member_leave(job->workers[1 - rank], "a test");
  await(waiter->is_done);
  pslite_release(waiter->ticket);
  job_finish_with(job, PSLITE_PEER_LOST);
}

static void a_lost_server_fails_what_waits_on_the_others(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 2));
  struct rig rig = rig_open(job, SUMMING());
  pslite_ticket *waiting[] = {start_zeros(&rig, 0, LARGE), start_round(&rig, 0, TRANSFER())};
  member_leave(job->servers[1], "a test");
  for (size_t i = 0; i < COUNT(waiting); i++)
    assert_fails(settle(waiting[i]), PSLITE_PEER_LOST, "server 1");
  job_finish_with(job, PSLITE_PEER_LOST);
}

static void a_worker_that_finishes_early_is_named(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct rig rig = rig_open(job, SUMMING());
  pslite_ticket *waiting[] = {start_zeros(&rig, 0, MIB), start_round(&rig, 0, TRANSFER())};
  member_begin_finish(job->workers[1]);
  for (size_t i = 0; i < COUNT(waiting); i++)
    assert_fails(settle(waiting[i]), PSLITE_REJECTED, "worker 1 has called pslite_finish");
  job_finish(job);
}

static void leaving_completes_what_is_in_flight(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct rig rig = rig_open(job, SUMMING());
  struct outcome *outcome = test_memory(sizeof *outcome);
  for (int i = 0; i < 3; i++) {
    void *tensor = test_memory(LARGE);
    start_reduce(&rig, 0, COLLECTIVE(IN_PLACE(tensor, LARGE), NOTE(outcome)));
  }
  member_leave(job->workers[0], "a test");
  assert_true(outcome->calls == 3 && outcome->failures == 3);
  job_finish_with(job, PSLITE_PEER_LOST);
}

struct gambler {
  pslite_group *group;
  int rank;
  float *tensor;
  int successes;
};

enum { GAMBLES = 60, GAMBLED_COUNT = 400000 };

/* Rounds, dense and sparse all-reduces, of which it gives up some at a random moment. */
static void *gamble(void *context) {
  struct gambler *gambler = context;
  uint64_t state = test_seed() + (uint64_t)gambler->rank;
  float *tensor = gambler->tensor;
  const size_t size = GAMBLED_COUNT * sizeof *tensor;
  for (size_t turn = 0; turn < rounds(GAMBLES); turn++) {
    memset(tensor, 0, size);
    tensor[0] = tensor[GAMBLED_COUNT - 1] = (float)turn;
    pslite_ticket *ticket = NULL;
    const pslite_transfer *share = TRANSFER(KEYS(0, 4), VALUES(tensor, size), OUT(tensor, size));
    const pslite_collective *sum = COLLECTIVE(IN_PLACE(tensor, size), .block_size = turn % 2 * 64);
    expect_ok(turn % 3 ? pslite_all_reduce(gambler->group, sum, &ticket)
                       : pslite_push_round(gambler->group, share, &ticket));
    if (turn + 1 < rounds(GAMBLES) && next_random(&state) % 4 == 0) {
      (void)pslite_wait(ticket, (double)(next_random(&state) % 4) * 2e-4);
      expect_ok(pslite_cancel(ticket));
    }
    pslite_status status = settle(ticket);
    expect(status != PSLITE_PENDING);
    expect(status != PSLITE_OK ||
           (tensor[0] == (float)(3 * turn) && tensor[GAMBLED_COUNT - 1] == tensor[0]));
    gambler->successes += status == PSLITE_OK;
  }
  return NULL;
}

static void a_call_that_succeeds_among_cancelled_ones_is_right(void) {
  struct job *job = job_start(
      PLAN(.servers = 2, .workers = 3, .settings = {"PSLITE_THREADS=2", "PSLITE_WINDOW=128K"}));
  struct rig rig = rig_open(job, SUMMING(.rule = PSLITE_ASSIGN));
  struct gambler gamblers[3];
  for (int rank = 0; rank < 3; rank++)
    gamblers[rank] = (struct gambler){rig.groups[rank], rank, test_memory(4 * GAMBLED_COUNT), 0};
  run_threads(gamble, gamblers, sizeof *gamblers, 3);
  assert_true(gamblers[0].successes > 0);
  job_finish(job);
}

static void a_refused_call_sends_nothing_and_takes_no_turn(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  pslite_group *group = rig.groups[0];
  pslite_ticket *ticket = NULL;
  struct outcome outcome = {0};
  char bytes[16] = {0};
  const pslite_collective wrong[] = {*COLLECTIVE(IN_PLACE(bytes, 6)),
                                     *COLLECTIVE(IN_PLACE(bytes, 8), .type = (pslite_type)TYPES),
                                     *COLLECTIVE(IN_PLACE(bytes, 8), .rule = PSLITE_ASSIGN),
                                     *COLLECTIVE(IN_PLACE(bytes, 8), .block_size = 100),
                                     *COLLECTIVE(IN_PLACE(bytes, 8), .deadline = -1),
                                     *COLLECTIVE(.values = bytes, .size = 8),
                                     *COLLECTIVE(.values = bytes, .out = bytes + 4, .size = 8),
                                     {0}};
  for (size_t i = 0; i < COUNT(wrong); i++)
    assert_invalid(pslite_all_reduce(group, &wrong[i], &ticket));
  assert_invalid(pslite_all_reduce(NULL, COLLECTIVE(), &ticket));
  assert_invalid(pslite_all_reduce(group, NULL, &ticket));
  assert_invalid(pslite_all_reduce(group, COLLECTIVE(), NULL));
  assert_invalid(pslite_broadcast(group, COLLECTIVE(IN_PLACE(bytes, 8), .root = 2), &ticket));
  assert_invalid(
      pslite_push_round(group, TRANSFER(KEYS(0, 3), VALUES(bytes, 4), NOTE(&outcome)), &ticket));
  assert_true(!ticket && !outcome.calls);
  pslite_node *server = rig.job->servers[0]->node;
  assert_invalid(pslite_group_open(server, NULL, &group));
  assert_invalid(pslite_aggregate(rig.job->workers[0]->node, NULL));
  assert_invalid(pslite_aggregate(server, &SUMMING(.app = rig.app)));
  assert_invalid(pslite_aggregate(server, &SUMMING(.app = UINT32_C(1) << 31)));
  assert_invalid(pslite_aggregate(server, &SUMMING(.app = 900, .rule = (pslite_rule)3)));
  assert_still_works(&rig);
}

static void a_share_that_must_wait_counts_against_the_hold_limit(void) {
  struct job *job =
      job_start(PLAN(.servers = 1, .workers = 2, .server_settings = {"PSLITE_HOLD_LIMIT=1M"}));
  struct rig rig = rig_open(job, SUMMING(.flags = PSLITE_FIXED_ORDER));
  void *values = test_memory(2 * MIB);
  pslite_ticket *tickets[] = {start_round(&rig, 0, TRANSFER(KEY(1), VALUES(values, 2 * MIB))),
                              start_round(&rig, 1, TRANSFER())};
  for (size_t i = 0; i < COUNT(tickets); i++)
    assert_fails(settle(tickets[i]), PSLITE_REJECTED, "PSLITE_HOLD_LIMIT");
  assert_still_works(&rig);
  job_finish(job);
}

static void a_call_too_far_ahead_fails_for_the_latecomer_too(void) {
  enum { ALLOWED = 4096 };
  struct job *job =
      job_start(PLAN(.servers = 1, .workers = 2, .server_settings = {"PSLITE_HOLD_LIMIT=4M"}));
  struct rig rig = rig_open(job, SUMMING());
  pslite_ticket **early = test_memory(ALLOWED * sizeof(pslite_ticket *));
  for (size_t i = 0; i < ALLOWED; i++)
    early[i] = start_zeros(&rig, 0, 4);
  assert_fails(settle(start_zeros(&rig, 0, 4)), PSLITE_LIMIT, "PSLITE_HOLD_LIMIT");
  for (size_t i = 0; i < ALLOWED; i++)
    assert_ok(settle(start_zeros(&rig, 1, 4)));
  assert_all_succeed(early, ALLOWED);
  assert_fails(settle(start_zeros(&rig, 1, 4)), PSLITE_REJECTED, "worker 0 gave up");
  job_finish(job);
}

static void a_second_group_for_an_application_is_refused(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  pslite_worker_options options = {.struct_size = sizeof options, .app = rig.app};
  pslite_group *second = NULL;
  assert_fails(pslite_group_open(rig.job->workers[0]->node, &options, &second), PSLITE_INVALID,
               "already");
  assert_null(second);
  assert_still_works(&rig);
}

static void requests_that_no_group_would_send_are_rejected(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  pslite_worker *worker = job_open_worker(rig.job, 0, rig.app | GROUP_APP_BIT, 0);
  const struct piece_command commands[] = {
      {0},
      {.kind = (1 << KIND_BITS) - 1},
      {.kind = KIND_REDUCE},
      {.kind = KIND_REDUCE, .type = 7},
      {.kind = KIND_REDUCE, .block_shift = 3},
      {.kind = KIND_BROADCAST, .stage = STAGE_MEMBER},
      {.kind = KIND_BROADCAST, .stage = STAGE_RESULT, .other_workers = 1}};
  char *values = patterned(101, 1);
  for (size_t i = 0; i < COUNT(commands); i++)
    assert_fails(perform(pslite_push_pull, worker,
                         TRANSFER(KEY(i), VALUES(values, 101),
                                  .command = piece_command_encode(&commands[i]))),
                 PSLITE_REJECTED, "no group would");
}

/* Sends one float as a piece of an all-reduce, and returns once the server has handled it. Unlike a
 * group, it can name any epoch, and sends no abort when the piece fails. */
static pslite_ticket *send_piece(const struct rig *rig, int rank, uint64_t id, uint64_t piece,
                                 struct piece_command command, float *number) {
  pslite_worker *worker = job_open_worker(rig->job, rank, rig->app | GROUP_APP_BIT, 0);
  uint64_t *key = test_memory(sizeof *key);
  *key = piece_key(id, piece);
  command.kind = KIND_REDUCE;
  pslite_ticket *ticket = issue(pslite_push_pull, worker,
                                TRANSFER(.keys = key, .key_count = 1, VALUES(number, 4),
                                         OUT(number, 4), .command = piece_command_encode(&command),
                                         .tag = with_epoch(epoch_of(id), 4)));
  rig_flush(rig, rank);
  return ticket;
}

/* The server has not heard of a replacement, so only the later epoch tells it that there is one. */
static void a_piece_of_a_later_epoch_fails_the_older_call_in_either_order(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct rig rig = rig_open(job, SUMMING());
  const struct piece_command sum = {.type = PSLITE_FLOAT32};
  for (uint64_t call = 0; call < 2; call++) {
    float stale = 1000, numbers[] = {1, 2};
    pslite_ticket *older = call == 0 ? send_piece(&rig, 0, call, 0, sum, &stale) : NULL;
    pslite_ticket *later = send_piece(&rig, 1, with_epoch(1, call), 0, sum, &numbers[1]);
    if (!older)
      older = send_piece(&rig, 0, call, 0, sum, &stale);
    assert_fails(settle(older), PSLITE_PEER_LOST, "open a new group");
    assert_pending(pslite_test(later));
    assert_ok(settle(send_piece(&rig, 0, with_epoch(1, call), 0, sum, &numbers[0])));
    assert_ok(settle(later));
    assert_true(numbers[0] == 3 && numbers[1] == 3);
  }
  job_finish(job);
}

static void every_piece_of_a_call_reports_its_first_failure(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct rig rig = rig_open(job, SUMMING());
  const struct piece_command sum = {.type = PSLITE_FLOAT32};
  const struct piece_command mistakes[] = {{.type = PSLITE_INT32},
                                           {.type = PSLITE_FLOAT32, .averages = true}};
  float numbers[3] = {0};
  pslite_ticket *waiting[] = {send_piece(&rig, 0, 0, 0, sum, &numbers[0]),
                              send_piece(&rig, 0, 0, 1, sum, &numbers[1])};
  for (uint64_t piece = 0; piece < 2; piece++) {
    assert_fails(settle(send_piece(&rig, 1, 0, piece, mistakes[piece], &numbers[2])),
                 PSLITE_REJECTED, "differ in");
    assert_fails(settle(waiting[piece]), PSLITE_REJECTED, "differ in type");
  }
  job_finish(job);
}

/* A worker sends this abort to a server's replacement, which has seen none of the failures. */
static void an_abort_up_to_a_call_fails_the_earlier_calls_but_no_later_one(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct rig rig = rig_open(job, SUMMING());
  const struct piece_command sum = {.type = PSLITE_FLOAT32};
  const char status = PSLITE_PEER_LOST;
  const uint64_t key = piece_key(2, 0);
  float numbers[] = {1, 2, 3};
  pslite_ticket *earlier = send_piece(&rig, 0, 1, 0, sum, &numbers[0]);
  pslite_ticket *later = send_piece(&rig, 0, 3, 0, sum, &numbers[1]);
  assert_ok(perform(pslite_push, job_open_worker(job, 1, rig.app | GROUP_APP_BIT, 0),
                    TRANSFER(.keys = &key, .key_count = 1, VALUES(&status, 1),
                             .command = KIND_ABORT_UP_TO, .tag = 2)));
  assert_fails(settle(earlier), PSLITE_PEER_LOST, "has been replaced");
  assert_ok(settle(send_piece(&rig, 1, 3, 0, sum, &numbers[2])));
  assert_ok(settle(later));
  assert_true(numbers[1] == 5);
  job_finish(job);
}

static void *complete_soon(void *ticket) {
  sleep_for(A_MOMENT);
  expect_ok(pslite_ticket_complete(ticket, PSLITE_LIMIT, "its own words"));
  return NULL;
}

static void a_composed_ticket_completes_once_from_any_thread(void) {
  struct outcome outcome = {0};
  pslite_ticket_options options = {.struct_size = sizeof options, NOTE(&outcome)};
  pslite_ticket *ticket = NULL;
  assert_invalid(pslite_ticket_open(job_shared()->servers[0]->node, &options, &ticket));
  assert_ok(pslite_ticket_open(job_shared()->workers[0]->node, &options, &ticket));
  pthread_t thread = start_thread(complete_soon, ticket);
  assert_fails(pslite_wait(ticket, PSLITE_FOREVER), PSLITE_LIMIT, "its own words");
  pthread_join(thread, NULL);
  assert_invalid(pslite_ticket_complete(ticket, PSLITE_OK, NULL));
  assert_true(outcome.calls == 1 && outcome.status == PSLITE_LIMIT);
  pslite_release(ticket);
}

static void dawdle(void *has_begun) {
  *(atomic_bool *)has_begun = true;
  sleep_for(10 * A_MOMENT);
}

static void a_node_outlasts_a_thread_that_is_completing_a_ticket(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  atomic_bool has_begun = false;
  pslite_ticket_options options = {
      .struct_size = sizeof options, .destroy = dawdle, .context = &has_begun};
  pslite_ticket *ticket = NULL;
  assert_ok(pslite_ticket_open(job->workers[0]->node, &options, &ticket));
  pslite_release(ticket);
  pthread_t thread = start_thread(complete_soon, ticket);
  await(has_begun);
  member_leave(job->workers[0], "a test");
  pthread_join(thread, NULL);
  job_finish_with(job, PSLITE_PEER_LOST);
}

int main(int argc, char **argv) {
  const struct test tests[] = {
      TEST(calls_that_differ_fail_for_both_workers),
      TEST(a_mismatch_names_both_workers_when_only_the_second_names_a_type),
      TEST(a_latecomer_learns_why_a_worker_gave_up),
      TEST(a_latecomer_to_a_forgotten_failure_does_not_wait),
      TEST(a_bad_share_fails_the_round_and_leaves_no_trace),
      TEST(a_lost_worker_fails_all_who_wait_until_it_is_replaced),
      TEST(a_loss_ends_a_wait_on_the_servers_own_callback_thread),
      TEST(a_lost_server_fails_what_waits_on_the_others),
      TEST(a_worker_that_finishes_early_is_named),
      TEST(leaving_completes_what_is_in_flight),
      TEST(a_call_that_succeeds_among_cancelled_ones_is_right),
      TEST(a_refused_call_sends_nothing_and_takes_no_turn),
      TEST(a_share_that_must_wait_counts_against_the_hold_limit),
      TEST(a_call_too_far_ahead_fails_for_the_latecomer_too),
      TEST(a_second_group_for_an_application_is_refused),
      TEST(requests_that_no_group_would_send_are_rejected),
      TEST(a_piece_of_a_later_epoch_fails_the_older_call_in_either_order),
      TEST(every_piece_of_a_call_reports_its_first_failure),
      TEST(an_abort_up_to_a_call_fails_the_earlier_calls_but_no_later_one),
      TEST(a_composed_ticket_completes_once_from_any_thread),
      TEST(a_node_outlasts_a_thread_that_is_completing_a_ticket)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
