/* Loads that fail halfway or lose a server, and a save that meets a load. */
#include "snapshot/format/manifest.h"
#include "snapshot/rig.h"

#include <errno.h>

static atomic_int calls_left;

static int fail_read_when_due(const char *call, const char *path) {
  return strcmp(call, "openat") == 0 && strstr(path, ".safetensors") && --calls_left == 0 ? EIO : 0;
}

static void a_load_that_fails_halfway_serves_no_zeros_for_the_rest(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  push_numbered(worker, 1, 1, 1);
  assert_ok(save(job, AT(folder)));
  calls_left = 3; /* the file is found, verified, and then imported */
  disk_watch(folder, fail_read_when_due);
  assert_fails(load(job, AT(folder)), PSLITE_SYSTEM, "Load it again");
  disk_watch(NULL, NULL);
  float value;
  assert_fails(perform(pslite_pull, worker, TRANSFER(KEY(0), OUT(&value, 4))), PSLITE_VALUES_LOST,
               "halfway");
  assert_ok(load(job, AT(folder)));
  assert_numbered(worker, 1, 1, 1);
  job_finish(job);
}

static void an_import_that_fails_does_not_stop_the_next(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  assert_ok(pslite_aggregate(job->servers[0]->node, &SUMMING(.app = 1)));
  pslite_worker *workers[] = {open_app(job, 0, 0, NULL), open_app(job, 0, 1, NULL)};
  for (size_t i = 0; i < 2; i++)
    push_numbered(workers[i], 1, 1, 1);
  assert_ok(save(job, AT(folder)));
  push_numbered(workers[1], 1, 1, 2);
  calls_left = 5; /* both files are found and verified, and then the first is imported */
  disk_watch(folder, fail_read_when_due);
  assert_fails(load(job, AT(folder)), PSLITE_SYSTEM, "only a part of application 0");
  disk_watch(NULL, NULL);
  assert_numbered(workers[1], 1, 1, 1);
  job_finish(job);
}

struct restart {
  struct job *job;
  const char *folder;
};

static void *serve_from_snapshot(void *context) {
  const struct restart *restart = context;
  expect_ok(
      pslite_aggregate(restart->job->servers[0]->node, &SUMMING(.snapshot = restart->folder)));
  return NULL;
}

static void *release_disk_soon(void *unused) {
  sleep_for(4 * A_MOMENT);
  release_disk();
  return unused;
}

static pslite_table *open_items(struct job *job) {
  pslite_table_options options = {
      .struct_size = sizeof options, .name = "items", .dim = 1, .lr = 1};
  pslite_table *table = NULL;
  assert_ok(pslite_table_open(job->workers[0]->node, &options, &table, NULL));
  return table;
}

static void a_save_waits_for_the_load_with_which_a_server_starts(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  const uint64_t id = 7;
  float row;
  pslite_table_call pull = {
      .struct_size = sizeof pull, .ids = &id, .id_count = 1, .out = &row, .out_size = sizeof row};
  pslite_ticket *ticket = NULL;
  assert_ok(pslite_table_pull(open_items(job), &pull, &ticket));
  assert_ok(settle(ticket));
  assert_ok(save(job, AT(folder, .table = "items")));
  job_finish(job);

  struct restart restart = {job_start(PLAN(.servers = 1, .workers = 1)), folder};
  hold_disk(folder, "openat");
  pthread_t serving = start_thread(serve_from_snapshot, &restart);
  await(disk_is_reached());
  open_items(restart.job);
  pthread_t releasing = start_thread(release_disk_soon, NULL);
  expect_ok(save(restart.job, AT(folder, .table = "items")));
  pthread_join(releasing, NULL);
  pthread_join(serving, NULL);
  job_finish(restart.job);
  json_t *manifest = json_load_file(path_in(folder, "manifest.json"), 0, NULL);
  size_t file_count =
      json_array_size(json_object_get(json_array_get(manifest_items(manifest), 0), "files"));
  json_decref(manifest);
  assert_int_equal(file_count, 1);
}

static void a_server_that_is_lost_during_a_load_fails_it_and_frees_the_others(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 2, .workers = 1), SUMMING());
  float value = 1;
  assert_ok(perform(pslite_push, open_app(job, 0, 0, pslite_place_by_range),
                    TRANSFER(KEY(0), VALUES(&value, 4))));
  assert_ok(save(job, AT(folder)));
  job_finish(job);
  job = summing_job(PLAN(.servers = 2, .workers = 1), SUMMING());
  pslite_worker *worker = open_app(job, 0, 0, pslite_place_by_range);
  hold_disk(folder, "pread");
  pslite_ticket *loading;
  assert_ok(pslite_load(job->workers[0]->node, AT(folder), &loading));
  await(disk_is_reached());
  pslite_ticket *pull = issue(pslite_pull, worker, TRANSFER(KEY(0), OUT(&value, 4)));
  member_leave(job->servers[1], "a test");
  assert_pending(pslite_wait(pull, A_MOMENT));
  release_disk();
  assert_fails(settle(loading), PSLITE_PEER_LOST, "server 1");
  assert_ok(settle(pull));
  assert_true(value == 0);
  job_finish_with(job, PSLITE_PEER_LOST);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_load_that_fails_halfway_serves_no_zeros_for_the_rest),
      TEST(an_import_that_fails_does_not_stop_the_next),
      TEST(a_save_waits_for_the_load_with_which_a_server_starts),
      TEST(a_server_that_is_lost_during_a_load_fails_it_and_frees_the_others),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
