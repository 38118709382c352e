/* Wrong calls, malformed requests, and nodes that are lost, late or replaced. */
#include "cluster/shard_map.h"
#include "embedding/protocol.h"
#include "embedding/rig.h"

#include <math.h>

#define ITEMS TABLE(COUNTING("items", 1))

static pslite_status try_to_open(struct job *job, int rank, const pslite_table_options *options) {
  pslite_table *table = NULL;
  return pslite_table_open(job->workers[rank]->node, options, &table, NULL);
}

static void wrong_declarations_and_calls_are_refused(void) {
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 2));
  const struct {
    const pslite_table_options *options;
    const char *words;
  } cases[] = {
      {TABLE(.dim = 1), "name"},
      {TABLE(COUNTING("two words", 1)), "name"},
      {TABLE(COUNTING("a", 0)), "`dim`"},
      {TABLE(COUNTING("a", ((size_t)1 << 32) + 1)), "`dim`"},
      {TABLE(COUNTING("a", 1), .type = PSLITE_INT32), "type"},
      {TABLE(COUNTING("a", 1), .init = PSLITE_NORMAL, .std = NAN), "`std`"},
      {TABLE(COUNTING("a", 1), .init = PSLITE_UNIFORM, .low = 1), "`high`"},
      {TABLE(COUNTING("a", 1), .optimizer = PSLITE_ADAGRAD), "`eps`"},
      {TABLE(COUNTING("a", 1), .optimizer = PSLITE_ADAM, .beta1 = 1, .eps = 1), "betas"},
      {TABLE(COUNTING("a", 1), .expire_after = UINT64_C(1) << 32), "`expire_after`"},
      {TABLE(COUNTING("items", 2)), "has: dim=1, dtype=float32, init=Zeros(), optimizer=SGD(lr=1)"},
      {TABLE(COUNTING("items", 1), .type = PSLITE_FLOAT16), "worker has: dim=1, dtype=float16"},
  };
  pslite_table *table = open_table(job, 0, ITEMS);
  for (size_t i = 0; i < COUNT(cases); i++)
    assert_fails(try_to_open(job, (int)i % 2, cases[i].options), PSLITE_INVALID, cases[i].words);
  assert_ptr_equal(open_table(job, 0, TABLE(COUNTING("items", 1), .std = 5)), table);

  const uint64_t ids[] = {1, 2};
  float rows[4];
  assert_fails(make_call(pslite_table_push, table, CALL(IDS(ids, 2), VALUES(rows, 16))),
               PSLITE_INVALID, "is 16, but 2 rows of table \"items\", which has the width 1");
  assert_fails(make_call(pslite_table_pull, table, CALL(IDS(NULL, 2), OUT(rows, 8))),
               PSLITE_INVALID, "`ids`");
  assert_fails(make_call(pslite_table_pull, table, CALL(IDS(ids, 2), OUT(NULL, 8))), PSLITE_INVALID,
               "`out`");
  assert_fails(make_call(pslite_table_push, table, CALL(.flags = PSLITE_CREATE_NO_ROWS)),
               PSLITE_INVALID, "flags");
  assert_invalid(make_call(pslite_table_list, table, CALL()));
  assert_invalid(make_call(pslite_table_count, NULL, CALL()));
  assert_invalid(pslite_table_count(table, CALL(), NULL));
  assert_int_equal(count_rows(table), 0);
  job_finish(job);
}

static void a_server_without_tables_is_named(void) {
  struct job *job =
      job_start(PLAN(.servers = 2, .workers = 1, .worker_settings = {"PSLITE_PEER_TIMEOUT=1"}));
  assert_ok(pslite_aggregate(job->servers[0]->node, NULL));
  assert_fails(try_to_open(job, 0, ITEMS), PSLITE_UNAVAILABLE, "has not answered for 1 s");
  member_begin_finish(job->servers[1]);
  assert_fails(try_to_open(job, 0, ITEMS), PSLITE_UNAVAILABLE, "hosts no tables: it has called");
  assert_fails(try_to_open(job, 0, ITEMS), PSLITE_UNAVAILABLE, "server 1");
  job_finish(job);
  job = job_start(PLAN(.joints = 1));
  assert_fails(try_to_open(job, 0, ITEMS), PSLITE_UNAVAILABLE, "this node is a server too");
  job_finish(job);
}

/* A valid request has one byte changed, or another command or size. Whatever the server makes of
 * it, it answers, and the other table stays as it was. */
static void malformed_requests_are_answered(void) {
  struct job *job =
      start_hosts(PLAN(.servers = 2, .workers = 1, .settings = {"PSLITE_TABLE_MEMORY=1M"}));
  pslite_table *bystander = open_table(job, 0, TABLE(COUNTING("bystander", 1)));
  assert_ok(settle(start_ones(pslite_table_push, bystander, 0, 100)));
  pslite_worker *worker = job_open_worker(job, 0, TABLE_APP, 0);
  struct {
    struct table_request head;
    uint64_t ids[8];
    float rows[8];
  } valid = {.head = {.lr = 1, .id_count = 8}}, message;
  struct error error;
  assert_int_equal(declaration_make(ITEMS, &valid.head.declaration, &error), PSLITE_OK);
  for (uint64_t id = 0, count = 0; count < 8; id++)
    if (pslite_place_by_hash(NULL, id, 2) == 0)
      valid.ids[count++] = id / 4 * 4 == id ? id : valid.ids[0];
  assert_ok(perform(pslite_push, worker,
                    TRANSFER(KEY(0), VALUES(&valid, sizeof valid), .command = TABLE_PUSH)));
  assert_fails(perform(pslite_push, worker,
                       TRANSFER(KEY(1), VALUES(&valid, sizeof valid), .command = TABLE_PUSH)),
               PSLITE_REFUSED, "belongs to another server");
  assert_fails(perform(pslite_pull, worker, TRANSFER(KEY(0), .command = TABLE_PULL)),
               PSLITE_REFUSED, "malformed");
  message = valid;
  assert_int_equal(
      declaration_make(TABLE(COUNTING("wide", MIB)), &message.head.declaration, &error), PSLITE_OK);
  size_t wide_size = table_request_size(&message.head.declaration, TABLE_PEEK, 8, 0);
  assert_fails(perform(pslite_push_pull, worker,
                       TRANSFER(KEY(0), VALUES(&message, wide_size), .command = TABLE_PEEK)),
               PSLITE_REFUSED, "malformed");
  uint64_t random = test_seed();
  for (size_t i = 0; i < rounds(1500); i++) {
    message = valid;
    message.head.id_count = random_below(&random, 2) ? 8 : 0;
    message.head.number = i / 4;
    message.head.flags = (uint16_t)random_next(&random);
    int32_t command = (int32_t)random_below(&random, TABLE_COMMAND_END + 1);
    size_t size = table_request_size(&valid.head.declaration, (enum table_command)command,
                                     message.head.id_count, 0);
    /* A changed dim could ask for gigabytes, which is valid but slow. */
    size_t at = random_below(&random, 2 * sizeof message);
    if (at < sizeof message && at / 4 != offsetof(struct declaration, dim) / 4)
      ((unsigned char *)&message)[at] = (unsigned char)random_next(&random);
    size = random_below(&random, 8) ? size : random_below(&random, sizeof message);
    pslite_status status =
        perform(i % 2 ? pslite_push : pslite_push_pull, worker,
                TRANSFER(KEY(0), VALUES(&message, size), .command = command, .deadline = 0.02));
    assert_true(status == PSLITE_OK || status == PSLITE_REFUSED || status == PSLITE_REJECTED ||
                status == PSLITE_LIMIT || status == PSLITE_TIMED_OUT);
  }
  assert_rows_are(bystander, 0, 100, -1);
  job_finish(job);
}

/* ---- Rounds ---- */

struct trio {
  struct job *job;
  pslite_table *tables[3];
};

static struct trio start_trio(const struct job_plan *plan) {
  struct trio trio = {.job = start_hosts(plan)};
  for (int rank = 0; rank < 3; rank++)
    trio.tables[rank] = open_table(trio.job, rank, ITEMS);
  return trio;
}

static void assert_round_works(const struct trio *trio) {
  pslite_ticket *tickets[3];
  for (size_t rank = 0; rank < 3; rank++)
    tickets[rank] = start_ones(pslite_table_push_round, trio->tables[rank], 0, rank ? 50 : 0);
  for (size_t rank = 0; rank < 3; rank++)
    assert_ok(settle(tickets[rank]));
}

static void a_stalled_worker_fails_the_round_by_name(void) {
  for (int servers = 1; servers <= 2; servers++) {
    struct trio trio = start_trio(PLAN(.servers = servers, .workers = 3));
    pslite_ticket *patient = start_ones(pslite_table_push_round, trio.tables[1], 0, 50);
    pslite_ticket *queued = start_ones(pslite_table_push, trio.tables[1], 0, 50);
    assert_pending(pslite_wait(queued, A_MOMENT));
    assert_ok(pslite_cancel(queued));
    assert_fails(settle(queued), PSLITE_CANCELLED, "pushing to table \"items\"");
    assert_fails(make_call(pslite_table_push_round, trio.tables[0], CALL(.deadline = A_MOMENT)),
                 PSLITE_TIMED_OUT, "worker 2");
    assert_fails(settle(patient), PSLITE_REJECTED,
                 "worker 0 gave up the round, which was waiting for");
    assert_fails(settle(start_ones(pslite_table_push_round, trio.tables[2], 0, 50)),
                 PSLITE_REJECTED, "worker 0 gave up");
    assert_int_equal(count_rows(trio.tables[0]), 0);
    assert_round_works(&trio);
    assert_rows_are(trio.tables[0], 0, 50, -2);

    pslite_ticket *cancelled = start_ones(pslite_table_push_round, trio.tables[0], 0, 50);
    assert_ok(pslite_cancel(cancelled));
    assert_fails(settle(cancelled), PSLITE_CANCELLED, "waiting for worker 1, worker 2");
    job_finish(trio.job);
  }
}

static void meet(const struct trio *trio) {
  for (size_t rank = 0; rank < 3; rank++)
    member_begin_barrier(trio->job->workers[rank], PSLITE_WORKER);
  for (size_t rank = 0; rank < 3; rank++)
    assert_ok(member_join(trio->job->workers[rank]));
}

static pslite_status push_briefly(pslite_table *table) {
  return make_call(pslite_table_push_round, table, CALL(.deadline = A_MOMENT));
}

/* Worker 0 is the only one in the rounds of the first step, and goes to the barrier as soon as one
 * of them has failed. Its share of the other must not be added to those of the next step. */
static void a_barrier_after_a_failed_round_puts_the_workers_in_step(void) {
  for (int servers = 1; servers <= 2; servers++) {
    struct trio items = start_trio(PLAN(.servers = servers, .workers = 3)), users = items;
    const pslite_table_options *options = TABLE(COUNTING("users", 1));
    users.tables[0] = open_table(items.job, 0, options);
    pslite_ticket *stale = start_ones(pslite_table_push_round, users.tables[0], 0, 50);
    assert_fails(push_briefly(items.tables[0]), PSLITE_TIMED_OUT, "node.barrier()");
    meet(&items);
    for (int rank = 1; rank < 3; rank++)
      users.tables[rank] = open_table(items.job, rank, options);
    assert_round_works(&items);
    assert_round_works(&users);
    assert_fails(settle(stale), PSLITE_REJECTED, "a later round");
    assert_rows_are(items.tables[0], 0, 50, -2);
    assert_rows_are(users.tables[0], 0, 50, -2);
    job_finish(items.job);
  }
}

static void a_worker_that_is_a_round_behind_is_not_said_to_be_absent(void) {
  struct trio trio = start_trio(PLAN(.servers = 2, .workers = 3));
  assert_fails(push_briefly(trio.tables[0]), PSLITE_TIMED_OUT, "waiting for worker 1, worker 2");
  assert_fails(make_call(pslite_table_push_round, trio.tables[1], CALL()), PSLITE_REJECTED,
               "this share came after its round had failed");
  assert_fails(push_briefly(trio.tables[0]), PSLITE_TIMED_OUT,
               "waiting for worker 2. An earlier round got the latest share of worker 1");
  assert_fails(make_call(pslite_table_push_round, trio.tables[2], CALL()), PSLITE_REJECTED,
               "node.barrier()");
  meet(&trio);
  assert_fails(push_briefly(trio.tables[0]), PSLITE_TIMED_OUT, "waiting for worker 1, worker 2");
  meet(&trio);
  assert_round_works(&trio);
  job_finish(trio.job);
}

/* The first `early` workers push before the barrier, and the others after it. */
static void assert_round_works_across_a_barrier(const struct trio *trio, size_t early) {
  pslite_ticket *tickets[3];
  for (size_t rank = 0; rank < 3; rank++) {
    if (rank == early)
      meet(trio);
    tickets[rank] = start_ones(pslite_table_push_round, trio->tables[rank], 0, 50);
  }
  for (size_t rank = 0; rank < 3; rank++)
    assert_ok(settle(tickets[rank]));
}

/* The failure is forgotten once a round of its table has worked. */
static void a_round_may_be_in_flight_across_a_barrier(void) {
  struct trio trio = start_trio(PLAN(.servers = 2, .workers = 3));
  assert_round_works_across_a_barrier(&trio, 1);
  assert_fails(push_briefly(trio.tables[0]), PSLITE_TIMED_OUT, "worker 2");
  meet(&trio);
  assert_round_works_across_a_barrier(&trio, 2);
  for (size_t rank = 0; rank < 3; rank++)
    assert_fails(make_call(pslite_table_push_round, trio.tables[rank],
                           CALL(.deadline = rank ? 0 : A_MOMENT)),
                 rank ? PSLITE_REJECTED : PSLITE_TIMED_OUT, "worker 0 gave up");
  assert_round_works(&trio);
  assert_round_works_across_a_barrier(&trio, 1);
  assert_rows_are(trio.tables[0], 0, 50, -11);
  job_finish(trio.job);
}

static void a_finished_worker_fails_the_round_by_name(void) {
  struct trio trio = start_trio(PLAN(.servers = 2, .workers = 3));
  pslite_ticket *ticket = start_ones(pslite_table_push_round, trio.tables[0], 0, 50);
  assert_pending(pslite_wait(ticket, A_MOMENT));
  member_begin_finish(trio.job->workers[2]);
  assert_fails(settle(ticket), PSLITE_REJECTED, "worker 2 has finished");
  job_finish(trio.job);
}

static void rounds_fail_with_a_lost_worker_and_go_on_with_its_replacement(void) {
  struct trio trio = start_trio(PLAN(.servers = 2, .workers = 3, REJOINING));
  assert_round_works(&trio);
  pslite_ticket *ticket = start_ones(pslite_table_push_round, trio.tables[0], 0, 50);
  assert_pending(pslite_wait(ticket, A_MOMENT));
  member_leave(trio.job->workers[2], "a test");
  assert_fails(settle(ticket), PSLITE_PEER_LOST, "worker 2 was lost");
  replace_member(trio.job->workers[2], "PSLITE_RANK=2");
  trio.tables[2] = open_table(trio.job, 2, ITEMS);
  assert_round_works(&trio);
  assert_rows_are(trio.tables[2], 0, 50, -4);
  job_finish(trio.job);
}

/* Worker 0 is alone in the round, because the others have learnt of the loss in other calls. */
static void rounds_fail_with_a_lost_server_and_go_on_with_its_replacement(void) {
  struct trio trio = start_trio(PLAN(.servers = 2, .workers = 3, REJOINING));
  assert_round_works(&trio);
  pslite_ticket *ticket = start_ones(pslite_table_push_round, trio.tables[0], 0, 50);
  assert_pending(pslite_wait(ticket, A_MOMENT));
  member_leave(trio.job->servers[1], "a test");
  assert_fails(settle(ticket), PSLITE_PEER_LOST, "server 1");
  assert_fails(make_call(pslite_table_push_round, trio.tables[0], CALL()), PSLITE_PEER_LOST,
               "server 1");
  replace_member(trio.job->servers[1], "PSLITE_RANK=1");
  assert_ok(pslite_aggregate(trio.job->servers[1]->node, NULL));
  assert_ok(make_call(pslite_table_accept_loss, trio.tables[0], CALL()));
  assert_round_works(&trio);
  job_finish(trio.job);
}

/* Worker 1 gives up the first round too late, as one does that was frozen past its deadline. */
static void a_late_abort_learns_that_its_round_was_applied(void) {
  struct trio trio = start_trio(PLAN(.servers = 1, .workers = 3));
  assert_round_works(&trio);
  assert_fails(make_call(pslite_table_push_round, trio.tables[0], CALL(.deadline = A_MOMENT)),
               PSLITE_TIMED_OUT, "worker 2");
  struct {
    struct table_request head;
    struct shard_run runs[CACHE_LINE / sizeof(struct shard_run)];
  } late = {{.number = 1, .run_count = 1}, {{0, SHARDS_PER_SERVER}}};
  struct table_reply reply = {0};
  struct error error;
  assert_int_equal(declaration_make(ITEMS, &late.head.declaration, &error), PSLITE_OK);
  assert_ok(perform(pslite_push_pull, job_open_worker(trio.job, 1, TABLE_APP, 0),
                    TRANSFER(KEY(0), VALUES(&late, sizeof late), OUT(&reply, sizeof reply),
                             .command = TABLE_ABORT)));
  assert_int_equal(reply.count, SHARDS_PER_SERVER);
  job_finish(trio.job);
}

static void a_node_that_leaves_completes_its_waiting_calls(void) {
  struct trio trio = start_trio(PLAN(.servers = 2, .workers = 3));
  struct outcome outcome = {0};
  assert_ok(pslite_table_push_round(trio.tables[0], CALL(NOTE(&outcome)), NULL));
  for (int i = 0; i < 2000; i++)
    assert_ok(pslite_table_count(trio.tables[0], CALL(NOTE(&outcome)), NULL));
  member_leave(trio.job->workers[0], "a test");
  assert_int_equal(outcome.failures, 2001);
  job_finish_with(trio.job, PSLITE_PEER_LOST);
}

/* ---- Servers that are replaced ---- */

static void a_replacement_gives_no_fresh_rows_for_lost_ones(void) {
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 2, REJOINING));
  pslite_table *table = open_table(job, 0, ITEMS);
  assert_ok(settle(start_ones(pslite_table_push, table, 0, 50)));
  replace_member(job->servers[0], "PSLITE_RANK=0");
  assert_ok(pslite_aggregate(job->servers[0]->node, NULL));
  assert_fails(settle(start_ones(pslite_table_push, table, 0, 50)), PSLITE_VALUES_LOST, "server 0");
  pslite_table *late = open_table(job, 1, ITEMS);
  const pslite_table_call *peek =
      CALL(IDS(id_range(0, 50), 50), OUT(same_numbers(0, 50), 200), .flags = PSLITE_CREATE_NO_ROWS);
  assert_fails(make_call(pslite_table_pull, late, peek), PSLITE_VALUES_LOST, "the row of id");
  assert_fails(make_call(pslite_table_count, late, CALL()), PSLITE_VALUES_LOST, "server 0");
  assert_fails(try_to_open(job, 1, TABLE(COUNTING("items", 2))), PSLITE_INVALID, "dim=1");
  assert_rows_are(open_table(job, 1, TABLE(COUNTING("new", 1))), 0, 50, 0);

  assert_ok(settle(start_ones(pslite_table_fill, late, 0, 20)));
  assert_rows_are(table, 0, 20, 1);
  assert_ok(make_call(pslite_table_accept_loss, late, CALL()));
  for (uint64_t id = 20; id < 50; id++)
    assert_rows_are(table, id, 1, pslite_place_by_hash(NULL, id, 2) ? -1 : 0);

  replace_member(job->servers[1], "PSLITE_RANK=1");
  pslite_aggregate_options accepting = {.struct_size = sizeof accepting,
                                        .flags = PSLITE_ACCEPT_LOSS};
  assert_ok(pslite_aggregate(job->servers[1]->node, &accepting));
  assert_rows_are(table, 20, 30, 0);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(wrong_declarations_and_calls_are_refused),
      TEST(a_server_without_tables_is_named),
      TEST(malformed_requests_are_answered),
      TEST(a_stalled_worker_fails_the_round_by_name),
      TEST(a_barrier_after_a_failed_round_puts_the_workers_in_step),
      TEST(a_worker_that_is_a_round_behind_is_not_said_to_be_absent),
      TEST(a_round_may_be_in_flight_across_a_barrier),
      TEST(a_finished_worker_fails_the_round_by_name),
      TEST(rounds_fail_with_a_lost_worker_and_go_on_with_its_replacement),
      TEST(rounds_fail_with_a_lost_server_and_go_on_with_its_replacement),
      TEST(a_late_abort_learns_that_its_round_was_applied),
      TEST(a_node_that_leaves_completes_its_waiting_calls),
      TEST(a_replacement_gives_no_fresh_rows_for_lost_ones),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
