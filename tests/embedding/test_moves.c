/* Tables whose servers join, drain and die while workers make calls. Most tests then make the same
 * calls in a job that never changes, and compare every result, bit for bit. */
#include "embedding/declaration.h"
#include "embedding/rig.h"
#include "embedding/server.h"

enum {
  DIM = 2,
  POOL = 400,
  BATCH = 60,
  LARGE_BATCH = TABLE_MAX_IDS + 2000,
  BURST = 8,
  MAX_WORKERS = 3
};

#define ADAM(...)                                                                                  \
  TABLE(.name = "adam", .dim = DIM, .init = PSLITE_NORMAL, .std = 1, .optimizer = PSLITE_ADAM,     \
        .lr = 0.1, .beta1 = 0.9, .beta2 = 0.9999, .eps = 1e-8, __VA_ARGS__)

struct call {
  pslite_ticket *ticket;
  uint64_t ids[BATCH], count, *listed;
  float rows[BATCH][DIM];
};

/* A worker's thread, which runs `burst` until it has done so `*end` times. */
struct trainer {
  pslite_table *table;
  void (*burst)(struct trainer *trainer);
  pthread_t thread;
  uint64_t random, digest;
  atomic_size_t burst_count;
  size_t *end;
  struct call calls[BURST];
  uint64_t large_ids[LARGE_BATCH];
  float large_rows[LARGE_BATCH][DIM];
};

struct run {
  struct job *job;
  size_t end;
  struct trainer trainers[MAX_WORKERS];
};

static pthread_mutex_t end_lock = PTHREAD_MUTEX_INITIALIZER;

static void start(struct trainer *trainer, struct call *call, table_function function,
                  uint32_t flags) {
  *call = (struct call){0};
  size_t count = random_below(&trainer->random, BATCH + 1);
  for (size_t i = 0; i < count; i++) {
    call->ids[i] = random_below(&trainer->random, POOL);
    for (size_t j = 0; j < DIM; j++)
      call->rows[i][j] = (float)random_below(&trainer->random, 9) - 4;
  }
  size_t size = count * sizeof call->rows[0];
  expect_ok(function(trainer->table,
                     CALL(IDS(call->ids, count), VALUES(call->rows, size), OUT(call->rows, size),
                          .flags = flags, .found_count = &call->count, .found_ids = &call->listed),
                     &call->ticket));
}

static void finish(struct trainer *trainer, struct call *call) {
  expect_ok(settle(call->ticket));
  uint64_t sum = call->count, bits = 0;
  for (size_t i = 0; call->listed && i < call->count; i++)
    sum += mix_bits(call->listed[i]);
  free(call->listed);
  trainer->digest = mix_bits(trainer->digest + sum);
  for (size_t i = 0; i < BATCH; i++) {
    memcpy(&bits, call->rows[i], sizeof bits);
    trainer->digest = mix_bits(trainer->digest + bits);
  }
}

static void make_any_calls(struct trainer *trainer) {
  static const table_function functions[] = {pslite_table_pull,  pslite_table_pull,
                                             pslite_table_fill,  pslite_table_delete,
                                             pslite_table_count, pslite_table_push_round};
  for (struct call *call = trainer->calls; call < trainer->calls + BURST; call++) {
    size_t kind = random_below(&trainer->random, 2 * COUNT(functions));
    table_function function = kind < COUNT(functions) ? functions[kind] : pslite_table_push;
    start(trainer, call, random_below(&trainer->random, 200) ? function : pslite_table_list, 0);
  }
  for (struct call *call = trainer->calls; call < trainer->calls + BURST; call++)
    finish(trainer, call);
}

/* The rows that are pulled lie in the second piece, and would expire in the push's own step. */
static void push_in_pieces(struct trainer *trainer) {
  for (size_t i = 0; i < LARGE_BATCH; i++) {
    trainer->large_ids[i] = LARGE_BATCH - 1 - i;
    trainer->large_rows[i][0] = (float)random_below(&trainer->random, 9);
  }
  pslite_ticket *ticket = NULL;
  expect_ok(pslite_table_push(trainer->table,
                              CALL(IDS(trainer->large_ids, LARGE_BATCH),
                                   VALUES(trainer->large_rows, sizeof trainer->large_rows)),
                              &ticket));
  start(trainer, trainer->calls, pslite_table_pull, PSLITE_CREATE_NO_ROWS);
  expect_ok(settle(ticket));
  finish(trainer, trainer->calls);
}

/* The next round needs this worker, so the pull sees exactly this one. */
static void make_round(struct trainer *trainer) {
  start(trainer, &trainer->calls[0], pslite_table_push_round, PSLITE_AVERAGE_GRADIENTS);
  start(trainer, &trainer->calls[1], pslite_table_pull, PSLITE_CREATE_NO_ROWS);
  finish(trainer, &trainer->calls[0]);
  finish(trainer, &trainer->calls[1]);
}

/* With SGD and whole numbers, the order of the workers' pushes does not matter. */
static void make_pushes(struct trainer *trainer) {
  for (size_t i = 0; i < BURST; i++)
    start(trainer, &trainer->calls[i], pslite_table_push, 0);
  for (size_t i = 0; i < BURST; i++)
    finish(trainer, &trainer->calls[i]);
}

static void *train(void *argument) {
  struct trainer *trainer = argument;
  for (;;) {
    pthread_mutex_lock(&end_lock);
    bool goes_on = trainer->burst_count < *trainer->end;
    trainer->burst_count += goes_on;
    pthread_mutex_unlock(&end_lock);
    if (!goes_on)
      return NULL;
    trainer->burst(trainer);
  }
}

static struct run *begin_run(const struct job_plan *plan, const pslite_table_options *options,
                             void (*burst)(struct trainer *), size_t end) {
  struct run *run = test_memory(sizeof *run);
  run->job = start_hosts(plan);
  run->end = end;
  for (int rank = 0; rank < plan->workers; rank++) {
    struct trainer *trainer = &run->trainers[rank];
    trainer->table = open_table(run->job, rank, options);
    trainer->burst = burst;
    trainer->random = test_seed() + (uint64_t)rank;
    trainer->end = &run->end;
    assert_int_equal(pthread_create(&trainer->thread, NULL, train, trainer), 0);
  }
  return run;
}

/* Returns a digest of every result, and of the final rows. */
static uint64_t end_run(struct run *run) {
  uint64_t digest = 0, *rows = id_range(0, POOL);
  for (int rank = 0; rank < run->job->worker_count; rank++) {
    pthread_join(run->trainers[rank].thread, NULL);
    digest = mix_bits(digest + run->trainers[rank].digest);
  }
  assert_ok(make_call(pslite_table_pull, run->trainers[0].table,
                      CALL(IDS(id_range(0, POOL), POOL), OUT(rows, POOL * sizeof *rows))));
  for (size_t i = 0; i < POOL; i++)
    digest = mix_bits(digest + rows[i]);
  job_finish(run->job);
  return digest;
}

static void await_calls(struct run *run) {
  size_t count = run->trainers[0].burst_count;
  await(run->trainers[0].burst_count > count + 1);
}

/* In the end, none of the first servers is left. */
static void compare_runs(const struct job_plan *plan, const pslite_table_options *options,
                         void (*burst)(struct trainer *),
                         void (*remove_server)(struct job *, int)) {
  struct run *run = begin_run(plan, options, burst, SIZE_MAX);
  for (int rank = 0; rank < plan->servers; rank++) {
    await_calls(run);
    add_host(run->job);
    job_await_shards(run->job);
    await_calls(run);
    remove_server(run->job, rank);
  }
  pthread_mutex_lock(&end_lock);
  size_t end = 0;
  for (int rank = 0; rank < plan->workers; rank++)
    end = max_size(end, run->trainers[rank].burst_count + 1);
  run->end = end;
  pthread_mutex_unlock(&end_lock);
  uint64_t digest = end_run(run);
  assert_int_equal(digest, end_run(begin_run(PLAN(.servers = 1, .workers = plan->workers), options,
                                             burst, end)));
}

#define REPLICATED .settings = {WITH_REPLICAS, "PSLITE_THREADS=2"}

static void joins_and_drains_change_no_result(void) {
  compare_runs(PLAN(.servers = 2, .workers = 1), ADAM(.expire_after = 12), make_any_calls,
               job_drain_server);
}

static void lost_servers_with_replicas_change_no_result(void) {
  compare_runs(PLAN(.servers = 3, .workers = 1, REPLICATED), ADAM(.expire_after = 12),
               make_any_calls, job_lose_server);
}

static void a_push_of_several_pieces_stays_one_step(void) {
  compare_runs(PLAN(.servers = 2, .workers = 1, REPLICATED), ADAM(.expire_after = 1),
               push_in_pieces, job_lose_server);
}

static void rounds_go_on_through_joins_and_drains(void) {
  compare_runs(PLAN(.servers = 1, .workers = MAX_WORKERS), ADAM(), make_round, job_drain_server);
}

static void rounds_go_on_through_lost_servers(void) {
  compare_runs(PLAN(.servers = 2, .workers = MAX_WORKERS, REPLICATED), ADAM(.expire_after = 5),
               make_round, job_lose_server);
}

static void the_pushes_of_several_workers_are_applied_once(void) {
  compare_runs(PLAN(.servers = 2, .workers = MAX_WORKERS, REPLICATED), TABLE(COUNTING("sums", DIM)),
               make_pushes, job_lose_server);
}

/* ---- Memory, declarations and snapshots ---- */

static uint64_t used_memory(struct job *job, int rank) {
  struct allowance *allowance = tables_allowance(job->servers[rank]->node);
  pthread_mutex_lock(&allowance->lock);
  uint64_t used = allowance->used;
  pthread_mutex_unlock(&allowance->lock);
  return used;
}

static void a_server_frees_the_rows_that_have_moved_away(void) {
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 1));
  pslite_table *table = open_table(job, 0, TABLE(COUNTING("items", 1)));
  assert_ok(settle(start_ones(pslite_table_push, table, 0, 5000)));
  uint64_t used = used_memory(job, 0);
  add_host(job);
  job_await_shards(job);
  assert_int_equal(count_rows(table), 5000);
  await(used_memory(job, 0) + used_memory(job, 1) == used);
  assert_true(used_memory(job, 0) < used);
  job_finish(job);
}

static void a_drain_is_refused_if_the_rows_do_not_fit(void) {
  struct job *job =
      start_hosts(PLAN(.servers = 2, .workers = 1, .settings = {"PSLITE_TABLE_MEMORY=128K"}));
  pslite_table *table = open_table(job, 0, TABLE(COUNTING("items", 1)));
  assert_ok(settle(start_ones(pslite_table_push, table, 0, 5000)));
  assert_fails(pslite_drain(job->members[0].node, 0), PSLITE_REFUSED, "PSLITE_TABLE_MEMORY");
  assert_rows_are(table, 0, 5000, -1);
  job_finish(job);
}

static void a_table_keeps_its_declaration_on_a_new_server(void) {
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 1));
  pslite_table *table = open_table(job, 0, TABLE(COUNTING("items", 1))), *other = NULL;
  add_host(job);
  job_drain_server(job, 0);
  assert_fails(pslite_table_open(job->workers[0]->node, TABLE(.name = "items", .dim = 1, .lr = 2),
                                 &other, NULL),
               PSLITE_INVALID, "another declaration");
  assert_ok(settle(start_ones(pslite_table_push, table, 0, 100)));
  assert_rows_are(table, 0, 100, -1);
  job_finish(job);
}

static void snapshot(pslite_status (*function)(pslite_node *, const pslite_snapshot_options *,
                                               pslite_ticket **),
                     struct job *job, const char *folder) {
  pslite_ticket *ticket = NULL;
  assert_ok(function(
      job->workers[0]->node,
      &(pslite_snapshot_options){.struct_size = sizeof(pslite_snapshot_options), .path = folder},
      &ticket));
  assert_ok(settle(ticket));
}

/* Adagrad moves a new row by the step size, which is 1 in step 1 and 1/2 in step 2. */
static void a_replica_has_the_rows_and_the_steps_of_a_load(void) {
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 1, REPLICATED));
  pslite_table *table = open_table(
      job, 0,
      TABLE(COUNTING("items", 1), .optimizer = PSLITE_ADAGRAD, .lr_decay = 1, .eps = 1e-20));
  const char *folder = make_folder();
  assert_ok(settle(start_ones(pslite_table_push, table, 0, 500)));
  add_host(job);
  job_await_shards(job);
  snapshot(pslite_save, job, folder);
  assert_ok(settle(start_ones(pslite_table_push, table, 0, 1000)));
  snapshot(pslite_load, job, folder);
  job_lose_server(job, 0);
  assert_int_equal(count_rows(table), 500);
  assert_rows_are(table, 0, 500, -1);
  assert_ok(settle(start_ones(pslite_table_push, table, 500, 500)));
  assert_rows_are(table, 500, 500, -0.5F);
  remove_folder(folder);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(joins_and_drains_change_no_result),
      TEST(lost_servers_with_replicas_change_no_result),
      TEST(a_push_of_several_pieces_stays_one_step),
      TEST(rounds_go_on_through_joins_and_drains),
      TEST(rounds_go_on_through_lost_servers),
      TEST(the_pushes_of_several_workers_are_applied_once),
      TEST(a_server_frees_the_rows_that_have_moved_away),
      TEST(a_drain_is_refused_if_the_rows_do_not_fit),
      TEST(a_table_keeps_its_declaration_on_a_new_server),
      TEST(a_replica_has_the_rows_and_the_steps_of_a_load),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
