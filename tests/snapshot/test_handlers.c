/* Snapshots of a handler that has the three shard operations. */
#include "snapshot/handler.h"

static void a_handler_moves_to_other_servers_and_threads(void) {
  const char *folder = new_folder();
  const struct job_plan plans[] = {
      {.servers = 2, .workers = 1, .server_settings = {"PSLITE_THREADS=2"}},
      {.servers = 3, .workers = 1, .server_settings = {"PSLITE_THREADS=3"}},
      {.joints = 2, .settings = {"PSLITE_THREADS=2"}},
      {.servers = 1, .workers = 1}};
  for (size_t i = 0; i < COUNT(plans); i++) {
    struct job *job = job_start(&plans[i]);
    for (int rank = 0; rank < job->server_count; rank++)
      serve(job, rank, i == 2 ? PSLITE_CALLBACK_THREAD : 0, "width=3", i == 3 ? folder : NULL);
    pslite_worker *worker = open_app(job, 0, 0, NULL);
    if (i < 3)
      push_numbered(worker, KEY_COUNT - !i, WIDTH, i ? 50 : 1);
    if (i == 1 || i == 2)
      assert_ok(load(job, AT(folder)));
    assert_numbered(worker, KEY_COUNT - 1, WIDTH, 1);
    uint64_t key = spread_key(KEY_COUNT - 1);
    float last[WIDTH];
    assert_ok(perform(pslite_pull, worker,
                      TRANSFER(.keys = &key, .key_count = 1, OUT(last, sizeof last))));
    assert_true(last[0] == 0);
    assert_ok(save(job, AT(folder)));
    job_finish(job);
  }
}

static void a_handler_without_the_operations_is_refused_by_their_names(void) {
  const char *folder = new_folder(), *names = "export_shards, import_shards and drop_shards";
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING(.app = 1));
  assert_ok(save(job, AT(folder)));
  job_finish(job);
  job = job_start(PLAN(.servers = 1, .workers = 1));
  pslite_shard_options partial = {.struct_size = sizeof partial, .export_shards = export_shards};
  assert_fails(pslite_serve_shards(job->servers[0]->node, &partial), PSLITE_INVALID,
               "missing: import_shards drop_shards");
  job_serve(job, (pslite_server_options){.handle = handle});
  assert_int_equal(job->last_app, 1);
  assert_fails(save(job, AT(folder)), PSLITE_INVALID, names);
  assert_fails(save(job, AT(folder, .app = &job->last_app)), PSLITE_INVALID, names);
  assert_fails(load(job, AT(folder)), PSLITE_INVALID, names);
  job_finish(job);
}

static void a_load_waits_for_the_handler_and_compares_its_declaration(void) {
  const char *folder = new_folder();
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  serve(job, 0, 0, "width=3", NULL);
  assert_ok(save(job, AT(folder)));
  job_finish(job);
  job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING(.app = 1));
  pslite_ticket *ticket;
  assert_ok(pslite_load(job->workers[0]->node, AT(folder), &ticket));
  assert_pending(pslite_wait(ticket, A_MOMENT));
  serve(job, 0, 0, "width=4", NULL);
  assert_fails(settle(ticket), PSLITE_INVALID,
               "\"width=3\" in the snapshot, but declaration=\"width=4\"");
  job_finish(job);
}

static void an_export_that_fails_or_is_cancelled_leaves_nothing(void) {
  const char *folder = new_folder();
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct values *values = serve(job, 0, 0, NULL, NULL);
  push_numbered(open_app(job, 0, 0, NULL), KEY_COUNT, WIDTH, 1);
  values->fails = true;
  assert_fails(save(job, AT(folder)), PSLITE_REJECTED, "export_shards failed: the cat");
  assert_int_equal(values->abandoned, 0);
  values->never_ends = true;
  pslite_ticket *ticket = start_save(job, AT(folder));
  assert_ok(pslite_cancel(ticket));
  assert_fails(settle(ticket), PSLITE_CANCELLED, "cancelled");
  await(values->abandoned == 1 && count_matches(folder, "*") == 0);
  job_finish(job);
}

static void an_export_fails_if_it_has_ignored_that_a_piece_was_refused(void) {
  const char *folder = new_folder();
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct values *values = serve(job, 0, 0, NULL, NULL);
  values->ignores_a_refusal = true;
  assert_fails(save(job, AT(folder)), PSLITE_REJECTED, "has 11 bytes");
  values->ignores_a_refusal = false;
  assert_ok(save(job, AT(folder)));
  job_finish(job);
}

static void a_handler_whose_load_failed_halfway_is_not_saved(void) {
  const char *folder = new_folder();
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct values *values = serve(job, 0, 0, NULL, NULL);
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  push_numbered(worker, KEY_COUNT, WIDTH, 1);
  assert_ok(save(job, AT(folder)));
  values->fails = true;
  assert_fails(load(job, AT(folder)), PSLITE_REJECTED, "import_shards failed: the cat");
  values->fails = false;
  assert_fails(save(job, AT(folder)), PSLITE_VALUES_LOST, "halfway");
  assert_ok(load(job, AT(folder)));
  assert_numbered(worker, KEY_COUNT, WIDTH, 1);
  assert_ok(save(job, AT(folder)));
  job_finish(job);
}

static void a_replacement_is_saved_only_after_a_load_or_if_it_accepts_the_loss(void) {
  const char *folder = new_folder();
  struct job *job =
      job_start(PLAN(.servers = 2, .workers = 1, .settings = {"PSLITE_REJOIN_TIMEOUT=60"}));
  for (int rank = 0; rank < 2; rank++)
    serve(job, rank, 0, NULL, NULL);
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  push_numbered(worker, KEY_COUNT, WIDTH, 1);
  assert_ok(save(job, AT(folder)));
  replace_server_1(job);
  serve(job, 1, 0, NULL, NULL);
  assert_fails(save(job, AT(folder)), PSLITE_VALUES_LOST, "PSLITE_ACCEPT_LOSS");
  assert_ok(pslite_load_own_shards(job->servers[1]->node, AT(folder)));
  assert_numbered(worker, KEY_COUNT, WIDTH, 1);
  assert_ok(save(job, AT(folder)));
  replace_server_1(job);
  serve(job, 1, PSLITE_ACCEPT_LOSS, NULL, NULL);
  assert_ok(save(job, AT(folder)));
  job_finish(job);
}

static void a_node_that_is_lost_during_a_save_ends_it_everywhere(void) {
  for (int victim = 0; victim < 4; victim++) {
    struct job *job = job_start(PLAN(.servers = 2, .workers = 1));
    struct values *values[] = {serve(job, 0, 0, NULL, NULL), serve(job, 1, 0, NULL, NULL)};
    values[0]->never_ends = values[1]->never_ends = true;
    struct outcome *outcome = job_memory(job, sizeof *outcome);
    assert_ok(pslite_save(job->workers[0]->node, AT(new_folder(), NOTE(outcome)), NULL));
    member_leave(&job->members[victim], "a test");
    await(outcome->calls == 1 && values[0]->abandoned == 1 && values[1]->abandoned == 1);
    assert_int_equal(outcome->failures, 1);
    for (int i = 0; i < job->member_count; i++)
      if (job->members[i].node)
        member_leave(&job->members[i], "a test");
    job_finish(job);
  }
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_handler_moves_to_other_servers_and_threads),
      TEST(a_handler_without_the_operations_is_refused_by_their_names),
      TEST(a_load_waits_for_the_handler_and_compares_its_declaration),
      TEST(an_export_that_fails_or_is_cancelled_leaves_nothing),
      TEST(an_export_fails_if_it_has_ignored_that_a_piece_was_refused),
      TEST(a_handler_whose_load_failed_halfway_is_not_saved),
      TEST(a_replacement_is_saved_only_after_a_load_or_if_it_accepts_the_loss),
      TEST(a_node_that_is_lost_during_a_save_ends_it_everywhere),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
