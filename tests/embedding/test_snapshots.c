/* Saving and loading tables. */
#include "embedding/rig.h"
#include "embedding/server.h"
#include "snapshot/server/sources.h"
#include "transport/server/services.h"

#define ITEMS TABLE(COUNTING("items", 1))
#define SNAPSHOT(...)                                                                              \
  (&(pslite_snapshot_options){.struct_size = sizeof(pslite_snapshot_options), __VA_ARGS__})

static pslite_ticket *start_save(struct job *job, const char *folder) {
  pslite_ticket *ticket = NULL;
  assert_ok(
      pslite_save(job->workers[0]->node, SNAPSHOT(.path = folder, .table = "items"), &ticket));
  return ticket;
}

static pslite_status load(struct job *job, const char *folder) {
  pslite_ticket *ticket = NULL;
  assert_ok(
      pslite_load(job->workers[0]->node, SNAPSHOT(.path = folder, .table = "items"), &ticket));
  return settle(ticket);
}

enum { DIM = 5, ROWS = 400, NUMBERS = DIM * ROWS };

/* Each step leaves out some rows for long enough that they expire. Returns the rows. */
static void *train(pslite_table *table, size_t number_size, uint64_t first_step,
                   uint64_t end_step) {
  const size_t count = ROWS / 4;
  for (uint64_t step = first_step; step < end_step; step++) {
    uint64_t random = step + 1;
    void *gradients = test_memory(number_size * NUMBERS);
    for (size_t i = 0; i < count * DIM; i++)
      if (number_size == 8)
        ((double *)gradients)[i] = (double)random_below(&random, 100);
      else
        ((float *)gradients)[i] = (float)random_below(&random, 100);
    assert_ok(make_call(pslite_table_push, table,
                        CALL(IDS(id_range(step * step * 7 % 300, count), count),
                             VALUES(gradients, number_size * count * DIM))));
  }
  void *rows = test_memory(number_size * NUMBERS);
  assert_ok(make_call(pslite_table_pull, table,
                      CALL(IDS(id_range(0, ROWS), ROWS), OUT(rows, number_size * NUMBERS),
                           .flags = PSLITE_CREATE_NO_ROWS)));
  return rows;
}

/* The servers of the second job load before any worker has declared the table. */
static void training_goes_on_bit_for_bit_on_another_number_of_servers(void) {
  struct job *first = start_hosts(PLAN(.servers = 2, .workers = 1));
  struct job *second = start_hosts(PLAN(.servers = 3, .workers = 1));
  const char *folder = make_folder();
  for (int optimizer = PSLITE_SGD; optimizer <= PSLITE_ADAM; optimizer++) {
    const char name[] = {(char)('a' + optimizer), '\0'};
    size_t number_size = optimizer == PSLITE_ADAGRAD ? 8 : 4;
    const pslite_table_options *options =
        TABLE(.name = name, .dim = DIM, .type = number_size == 8 ? PSLITE_FLOAT64 : PSLITE_FLOAT32,
              .init = (pslite_initializer)(optimizer % 3), .std = 0.1, .low = -1.0 / 3, .high = 1,
              .optimizer = (pslite_optimizer)optimizer, .lr = 0.1, .lr_decay = 0.3,
              .initial_accumulator_value = 0.5, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8,
              .expire_after = optimizer >= PSLITE_ROWWISE_ADAGRAD ? 3 : 0);
    pslite_table *table = open_table(first, 0, options);
    train(table, number_size, 0, 6);
    pslite_ticket *ticket = NULL;
    assert_ok(
        pslite_save(first->workers[0]->node, SNAPSHOT(.path = folder, .table = name), &ticket));
    uint64_t saved_count = count_rows(table);
    void *expected = train(table, number_size, 6, 8);
    assert_ok(settle(ticket));
    assert_ok(
        pslite_load(second->workers[0]->node, SNAPSHOT(.path = folder, .table = name), &ticket));
    assert_ok(settle(ticket));
    pslite_table *loaded = open_table(second, 0, options);
    assert_int_equal(count_rows(loaded), saved_count);
    assert_memory_equal(train(loaded, number_size, 6, 8), expected, number_size * NUMBERS);
    assert_int_equal(count_rows(loaded), count_rows(table));
  }
  remove_folder(folder);
  job_finish(first);
  job_finish(second);
}

static void a_load_replaces_the_rows_or_is_refused_and_changes_nothing(void) {
  const char *folder = make_folder();
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 1));
  assert_ok(settle(start_ones(pslite_table_push, open_table(job, 0, ITEMS), 0, 1001)));
  assert_ok(settle(start_save(job, folder)));
  job_finish(job);

  const struct {
    const pslite_table_options *options;
    const char *setting;
    pslite_status status;
    const char *words;
  } cases[] = {
      {TABLE(COUNTING("items", 1), .optimizer = PSLITE_ADAGRAD, .eps = 1e-20), NULL, PSLITE_INVALID,
       "optimizer=\"SGD\" in the snapshot, but optimizer=\"Adagrad\""},
      {ITEMS, "PSLITE_TABLE_MEMORY=36000", PSLITE_LIMIT, "PSLITE_TABLE_MEMORY"},
      {TABLE(COUNTING("items", 1), .init = PSLITE_UNIFORM), NULL, PSLITE_OK, NULL},
  };
  for (size_t i = 0; i < COUNT(cases); i++) {
    job = start_hosts(PLAN(.servers = 1, .workers = 1, .settings = {cases[i].setting}));
    pslite_table *table = open_table(job, 0, cases[i].options);
    for (uint64_t count = 0; count <= 10; count += 10) {
      assert_ok(settle(start_ones(pslite_table_fill, table, 2000, count)));
      assert_fails(load(job, folder), cases[i].status, cases[i].words);
      assert_int_equal(count_rows(table), cases[i].status == PSLITE_OK ? 1001 : count);
      assert_rows_are(table, 2000, count, cases[i].status == PSLITE_OK ? 0 : 1);
      assert_rows_are(table, 0, 1001, cases[i].status == PSLITE_OK ? -1 : 0);
    }
    job_finish(job);
  }
  remove_folder(folder);
}

/* The snapshot's rows were last used at step 1, so at the table's step 3 they look expired. */
static void a_load_that_does_not_fit_drops_no_rows_to_make_room(void) {
  const char *folder = make_folder();
  const pslite_table_options *options = TABLE(COUNTING("items", 1024), .expire_after = 2);
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 1));
  size_t count = 200, size = 4096 * count;
  assert_ok(make_call(pslite_table_push, open_table(job, 0, options),
                      CALL(IDS(id_range(0, count), count), VALUES(test_memory(size), size))));
  assert_ok(settle(start_save(job, folder)));
  job_finish(job);
  job = start_hosts(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_TABLE_MEMORY=600K"}));
  pslite_table *table = open_table(job, 0, options);
  for (int step = 0; step < 3; step++)
    assert_ok(make_call(pslite_table_push, table, CALL()));
  assert_fails(load(job, folder), PSLITE_LIMIT, "PSLITE_TABLE_MEMORY");
  assert_int_equal(count_rows(table), 0);
  job_finish(job);
  remove_folder(folder);
}

static void tables_that_fit_only_one_by_one_are_refused_before_any_changes(void) {
  const char *folder = make_folder();
  const pslite_table_options *options[] = {ITEMS, TABLE(COUNTING("users", 1))};
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 1));
  for (size_t i = 0; i < COUNT(options); i++)
    assert_ok(settle(start_ones(pslite_table_push, open_table(job, 0, options[i]), 0, 600)));
  pslite_ticket *ticket = NULL;
  assert_ok(pslite_save(job->workers[0]->node, SNAPSHOT(.path = folder), &ticket));
  assert_ok(settle(ticket));
  job_finish(job);
  job = start_hosts(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_TABLE_MEMORY=36000"}));
  for (size_t i = 0; i < COUNT(options); i++)
    assert_ok(settle(start_ones(pslite_table_fill, open_table(job, 0, options[i]), 0, 10)));
  assert_ok(pslite_load(job->workers[0]->node, SNAPSHOT(.path = folder), &ticket));
  assert_fails(settle(ticket), PSLITE_LIMIT, "PSLITE_TABLE_MEMORY");
  for (size_t i = 0; i < COUNT(options); i++)
    assert_rows_are(open_table(job, 0, options[i]), 0, 10, 1);
  job_finish(job);
  remove_folder(folder);
}

/* Both the load and the replacement make the table from the snapshot's declaration. */
static void the_first_declaration_after_a_load_may_change_what_is_not_binding(void) {
  const char *folder = make_folder();
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 1));
  assert_ok(settle(start_ones(pslite_table_push, open_table(job, 0, ITEMS), 0, 100)));
  assert_ok(settle(start_save(job, folder)));
  job_finish(job);
  job = start_hosts(PLAN(.servers = 2, .workers = 1, REJOINING));
  assert_ok(load(job, folder));
  pslite_node *node = job->workers[0]->node;
  pslite_table *table = NULL;
  assert_fails(pslite_table_open(node, TABLE(COUNTING("items", 2)), &table, NULL), PSLITE_INVALID,
               "dim=1");
  assert_fails(
      pslite_table_open(node, TABLE(COUNTING("items", 1), .expire_after = 9), &table, NULL),
      PSLITE_INVALID, "expire_after=9");
  const pslite_table_options *changed =
      TABLE(.name = "items", .dim = 1, .lr = 2, .init = PSLITE_NORMAL, .mean = 7);
  table = open_table(job, 0, changed);
  assert_fails(pslite_table_open(node, ITEMS, &(pslite_table *){NULL}, NULL), PSLITE_INVALID,
               "lr=2");
  replace_member(job->servers[1], "PSLITE_RANK=1");
  pslite_aggregate_options loading = {.struct_size = sizeof loading, .snapshot = folder};
  assert_ok(pslite_aggregate(job->servers[1]->node, &loading));
  assert_ok(settle(start_ones(pslite_table_push, table, 0, 200)));
  assert_rows_are(table, 0, 100, -3);
  assert_rows_are(table, 100, 100, 5);
  assert_ok(settle(start_save(job, folder)));
  struct source *source = sources_find(job->servers[0]->node, "items", -1);
  assert_string_equal(fields_get(&source->declaration, "mean"), "7");
  job_finish(job);
  remove_folder(folder);
}

struct restarter {
  pslite_node *node;
  const char *folder;
};

static void *aggregate_from_snapshot(void *argument) {
  const struct restarter *restarter = argument;
  pslite_aggregate_options options = {.struct_size = sizeof options, .snapshot = restarter->folder};
  expect_ok(pslite_aggregate(restarter->node, &options));
  return NULL;
}

/* The push reaches the second replacement before that has loaded. */
static void a_replacement_loads_its_own_shards(void) {
  const char *folder = make_folder();
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 1, REJOINING));
  pslite_table *table = open_table(job, 0, ITEMS);
  assert_ok(settle(start_ones(pslite_table_push, table, 0, 5000)));
  assert_ok(settle(start_save(job, folder)));
  replace_member(job->servers[1], "PSLITE_RANK=1");
  assert_ok(pslite_aggregate(job->servers[1]->node, NULL));
  assert_fails(make_call(pslite_table_count, table, CALL()), PSLITE_VALUES_LOST, "server 1");
  pslite_ticket *ticket = NULL;
  pslite_status status =
      pslite_save(job->workers[0]->node, SNAPSHOT(.path = folder, .table = "items"), &ticket);
  assert_fails(status == PSLITE_OK ? settle(ticket) : status, PSLITE_VALUES_LOST, "lost");
  assert_ok(pslite_load_own_shards(job->servers[1]->node, SNAPSHOT(.path = folder)));
  assert_rows_are(table, 0, 5000, -1);

  replace_member(job->servers[0], "PSLITE_RANK=0");
  ticket = start_ones(pslite_table_push, table, 0, 5000);
  assert_pending(pslite_wait(ticket, A_MOMENT));
  pthread_t thread =
      start_thread(aggregate_from_snapshot, &(struct restarter){job->servers[0]->node, folder});
  expect_ok(settle(ticket));
  pthread_join(thread, NULL);
  assert_rows_are(table, 0, 5000, -2);
  remove_folder(folder);
  job_finish(job);
}

static void reject_request(void *context, pslite_request *request) {
  (void)context;
  (void)pslite_reject(request, "no request was expected");
}

/* The tables take the server's last application, so pslite_aggregate fails before it loads. */
static void requests_do_not_wait_for_a_load_that_never_began(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  pslite_node *node = job->servers[0]->node;
  pslite_server_options filler = {.struct_size = sizeof filler, .handle = reject_request};
  while (++filler.app < WIRE_MAX_APPS)
    assert_ok(pslite_serve(node, &filler));
  pslite_aggregate_options loading = {.struct_size = sizeof loading, .snapshot = "unread"};
  assert_int_equal(pslite_aggregate(node, &loading), PSLITE_LIMIT);
  pslite_table *table = open_table(job, 0, ITEMS);
  assert_int_equal(make_call(pslite_table_count, table, CALL()), PSLITE_VALUES_LOST);
  job_finish(job);
}

/* The replacement has counted 2 steps when the other server has counted 12. */
static void rows_keep_their_ages_when_servers_have_counted_different_steps(void) {
  const char *folder = make_folder();
  const pslite_table_options *options = TABLE(COUNTING("items", 1), .expire_after = 3);
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 1, REJOINING));
  pslite_table *table = open_table(job, 0, options);
  for (int step = 0; step < 10; step++)
    assert_ok(make_call(pslite_table_push, table, CALL()));
  replace_member(job->servers[1], "PSLITE_RANK=1");
  assert_ok(pslite_aggregate(job->servers[1]->node, NULL));
  assert_ok(make_call(pslite_table_accept_loss, table, CALL()));
  assert_ok(settle(start_ones(pslite_table_push, table, 0, 100)));
  assert_ok(settle(start_ones(pslite_table_push, table, 100, 50)));
  assert_ok(settle(start_save(job, folder)));
  job_finish(job);
  for (int servers = 1; servers <= 3; servers++) {
    job = start_hosts(PLAN(.servers = servers, .workers = 1));
    table = open_table(job, 0, options);
    assert_ok(load(job, folder));
    const uint64_t counts[] = {150, 150, 50, 0};
    for (size_t step = 0; step < COUNT(counts); step++) {
      assert_int_equal(count_rows(table), counts[step]);
      assert_ok(make_call(pslite_table_push, table, CALL()));
    }
    job_finish(job);
  }
  remove_folder(folder);
}

static void a_load_names_an_expiry_that_only_one_side_has(void) {
  const char *folder = make_folder();
  const pslite_table_options *options[] = {ITEMS, TABLE(COUNTING("items", 1), .expire_after = 3)};
  struct job *jobs[2];
  for (size_t i = 0; i < 2; i++)
    open_table(jobs[i] = start_hosts(PLAN(.servers = 1, .workers = 1)), 0, options[i]);
  assert_ok(settle(start_save(jobs[0], folder)));
  assert_fails(load(jobs[1], folder), PSLITE_INVALID, "`expire_after` in this job, but not in the");
  assert_ok(settle(start_save(jobs[1], folder)));
  assert_fails(load(jobs[0], folder), PSLITE_INVALID, "`expire_after` in the snapshot, but not in");
  job_finish(jobs[0]);
  job_finish(jobs[1]);
  remove_folder(folder);
}

/* ---- An export that is interleaved with changes ---- */

struct recording_sink {
  struct sink sink;
  float values[ROWS];
  int put_counts[ROWS];
};

static void record(struct sink *sink, const struct records *records) {
  struct recording_sink *recording = CONTAINER_OF(sink, struct recording_sink, sink);
  for (size_t i = 0; i < records->count; i++) {
    uint64_t id = ((const uint64_t *)records->columns[0])[i];
    if (!expect(id < ROWS))
      continue;
    recording->put_counts[id]++;
    memcpy(&recording->values[id], (const char *)records->columns[1] + i * records->strides[1], 4);
  }
}

static void an_export_has_the_rows_of_the_moment_at_which_it_began(void) {
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 1));
  pslite_table *table = open_table(job, 0, TABLE(COUNTING("items", 1), .expire_after = 5));
  struct source *source = sources_find(job->servers[0]->node, "items", -1);
  assert_ok(settle(start_ones(pslite_table_push_round, table, 0, ROWS)));
  struct recording_sink recording = {.sink.put = record};
  struct fields state = {0};
  struct error error;
  assert_int_equal(source->ops->begin_export(source, &(struct shard_set){0},
                                             (struct sink *[]){&recording.sink}, &state, &error),
                   PSLITE_OK);
  const table_function changes[] = {pslite_table_delete, pslite_table_push, pslite_table_fill,
                                    pslite_table_push_round};
  uint64_t random = test_seed();
  while (source->ops->export_piece(source, &error) == PSLITE_PENDING)
    assert_ok(settle(start_ones(changes[random_below(&random, COUNT(changes))], table,
                                random_below(&random, 2 * (size_t)ROWS), 40)));
  source->ops->end_export(source);
  assert_int_equal(recording.sink.count, ROWS);
  assert_string_equal(fields_get(&state, "step"), "1");
  for (size_t id = 0; id < ROWS; id++)
    assert_true(recording.put_counts[id] == 1 && recording.values[id] == -1);
  job_finish(job);
}

static void requests_wait_for_a_load_and_keep_their_order(void) {
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 1));
  pslite_table *table = open_table(job, 0, ITEMS);
  struct source *source = sources_find(job->servers[0]->node, "items", -1);
  assert_true(source->ops->begin_load(source, true));
  pslite_ticket *fill = start_ones(pslite_table_fill, table, 0, 20000);
  pslite_ticket *push = start_ones(pslite_table_push, table, 0, 20000);
  pslite_status early = pslite_wait(fill, A_MOMENT);
  assert_rows_are(open_table(job, 0, TABLE(COUNTING("other", 1))), 0, 10, 0);
  source->ops->end_load(source, LOAD_UNDONE, NULL);
  assert_int_equal(early, PSLITE_PENDING);
  assert_ok(settle(fill));
  assert_ok(settle(push));
  assert_rows_are(table, 0, 20000, 0);
  assert_int_equal(count_rows(table), 20000);
  job_finish(job);
}

/* A worker's load can take its turn as soon as the server's first load has ended. */
static void requests_wait_for_two_loads_in_a_row(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  pslite_node *server = job->servers[0]->node;
  struct error error;
  assert_int_equal(tables_host(server, false, true, &error), PSLITE_OK);
  pslite_table *table = open_table(job, 0, ITEMS);
  pslite_table *other = open_table(job, 0, TABLE(COUNTING("other", 1)));
  pslite_ticket *push = start_ones(pslite_table_push, table, 0, 10);
  pslite_ticket *other_push = start_ones(pslite_table_push, other, 0, 10);
  assert_pending(pslite_wait(other_push, A_MOMENT));
  struct source *source = sources_find(server, "items", -1);
  assert_true(source->ops->begin_load(source, true));
  tables_end_first_load(server, true);
  assert_ok(settle(other_push));
  source->ops->end_load(source, LOAD_UNDONE, NULL);
  assert_ok(settle(push));
  assert_rows_are(table, 0, 10, -1);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(training_goes_on_bit_for_bit_on_another_number_of_servers),
      TEST(a_load_replaces_the_rows_or_is_refused_and_changes_nothing),
      TEST(a_load_that_does_not_fit_drops_no_rows_to_make_room),
      TEST(tables_that_fit_only_one_by_one_are_refused_before_any_changes),
      TEST(the_first_declaration_after_a_load_may_change_what_is_not_binding),
      TEST(a_replacement_loads_its_own_shards),
      TEST(requests_do_not_wait_for_a_load_that_never_began),
      TEST(rows_keep_their_ages_when_servers_have_counted_different_steps),
      TEST(a_load_names_an_expiry_that_only_one_side_has),
      TEST(an_export_has_the_rows_of_the_moment_at_which_it_began),
      TEST(requests_wait_for_a_load_and_keep_their_order),
      TEST(requests_wait_for_two_loads_in_a_row),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
